//! Work in the background. No limit and no period depends on it running.

use std::time::{Duration, Instant};

use tokio::task::JoinSet;

use super::Services;
use crate::auth;
use crate::ledger::NO_JOURNAL;
use crate::load::SAMPLE_EVERY;
use crate::platform::changes::{self, Change};
use crate::platform::jobs::repeat;
use crate::platform::problem::Fatal;
use crate::platform::{Result, db, installation};

/// Reports flush first, so this only bounds what a lost data directory would take with it.
const FLUSH_EVERY: Duration = Duration::from_secs(4);
const COMPACT_EVERY: Duration = Duration::from_secs(20);
const CLEAN_EVERY: Duration = Duration::from_secs(600);
const CONFIRM_EVERY: Duration = Duration::from_millis(500);

/// The jobs end when the set is dropped.
pub fn spawn(services: &Services) -> JoinSet<()> {
    let mut jobs = JoinSet::new();
    jobs.spawn(repeat(services.clone(), Duration::ZERO, "follow changes", follow_changes));
    jobs.spawn(repeat(services.clone(), FLUSH_EVERY, "flush usage to the ledger", async |services| {
        services.ledger.flush().await?;
        Ok(services.admission.credentials.keys.save_last_use().await?)
    }));
    jobs.spawn(repeat(services.clone(), COMPACT_EVERY, "compact the journal", async |services| {
        Ok(services.ledger.tidy(services.core.clock.now()).await?)
    }));
    jobs.spawn(repeat(services.clone(), Duration::from_secs(1), "keep up the metrics", async |services| {
        services.metrics.run_upkeep();
        Ok(())
    }));
    jobs.spawn(repeat(services.clone(), CLEAN_EVERY, "clean up", async |Services { core, ledger, signer, .. }| {
        auth::forget_old_replies(&core).await?;
        changes::prune(&core.db.writer).await?;
        ledger.drop_ended_quotas(core.clock.now()).await?;
        signer.rotate_if_due(&core).await
    }));
    jobs.spawn(sample_load(services.clone()));
    jobs
}

async fn follow_changes(services: Services) -> Result<()> {
    let Services { core, tokens, catalogs, signer, issuers, admission, .. } = &services;
    core.feed.wait().await;
    let (changes, revision) = core.feed.unapplied(&core.db.reader).await?;
    let mut keys = Vec::new();
    for change in changes {
        match change {
            Change::Product(id) => catalogs.reload(&core.db, id).await?,
            Change::Tenant(id) => admission.credentials.tenants.forget(id),
            Change::Key(id) => keys.push(id),
            Change::Tokens => tokens.reload(&core.db).await?,
            Change::Issuers => issuers.reload(&core.db).await?,
            Change::SigningKeys => signer.reload(core).await?,
            Change::Clock => installation::read(&core.db.reader)
                .await?
                .test_now
                .into_iter()
                .for_each(|now| core.clock.set(db::time(now))),
        }
    }
    admission.credentials.keys.refresh(&keys).await?;
    core.feed.mark_applied(revision);
    Ok(())
}

async fn sample_load(services: Services) {
    let (mut system, mut read_at) = (sysinfo::System::new(), None::<Instant>);
    loop {
        tokio::time::sleep(SAMPLE_EVERY).await;
        services.admission.loads.sample(&services.catalogs, || {
            let system = system.as_mut().ok()?;
            if read_at.is_none_or(|at| at.elapsed() >= sysinfo::MINIMUM_CPU_UPDATE_INTERVAL) {
                system.refresh_cpu_usage();
                read_at = Some(Instant::now());
            }
            Some(f64::from(system.global_cpu_usage()) / 100.0)
        });
        if let Some(cluster) = &services.cluster {
            let loads = &services.admission.loads;
            loads.hear(&cluster.exchange_load(loads.report(&services.catalogs)));
        }
    }
}

/// Keeps confirming this node's claim. It ends only when the node's state is past bringing up to date.
pub async fn guard_claim(services: Services) -> Fatal {
    let journal = if services.claim.shared { NO_JOURNAL } else { services.ledger.journal.id };
    loop {
        tokio::time::sleep(CONFIRM_EVERY).await;
        if let Ok(Ok(false)) = tokio::time::timeout(CONFIRM_EVERY * 10, services.claim.confirm(journal)).await {
            return Fatal::new("another node has taken over this database, so this one's limit state is out of date");
        }
        if services.core.feed.is_lost(Instant::now()) {
            return Fatal::new(
                "the database has been away for a day, so this node's caches cannot catch up; start it again",
            );
        }
    }
}
