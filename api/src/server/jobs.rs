//! Work in the background. No limit and no period depends on it running.

use std::time::Duration;

use tokio::task::JoinSet;

use super::Services;
use crate::auth;
use crate::load::SAMPLE_EVERY;
use crate::platform::changes::Change;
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
    every(&mut jobs, services, Duration::ZERO, "follow changes", follow_changes);
    every(&mut jobs, services, FLUSH_EVERY, "flush usage to the ledger", async |services| {
        services.ledger.flush().await?;
        Ok(services.admission.credentials.keys.save_last_use().await?)
    });
    every(&mut jobs, services, COMPACT_EVERY, "compact the journal", async |services| {
        Ok(services.ledger.tidy(services.core.clock.now()).await?)
    });
    every(&mut jobs, services, Duration::from_secs(1), "keep up the metrics", async |services| {
        services.metrics.run_upkeep();
        Ok(())
    });
    every(&mut jobs, services, CLEAN_EVERY, "clean up", async |Services { core, ledger, signer, .. }| {
        auth::forget_old_replies(&core).await?;
        core.feed.prune(&core.db.writer).await?;
        ledger.drop_ended_quotas(core.clock.now()).await?;
        signer.rotate_if_due(&core).await
    });
    jobs.spawn(sample_load(services.clone()));
    jobs
}

fn every<F: Future<Output = Result<()>> + Send>(
    jobs: &mut JoinSet<()>,
    services: &Services,
    pause: Duration,
    job: &'static str,
    work: impl Fn(Services) -> F + Send + 'static,
) {
    let services = services.clone();
    jobs.spawn(async move {
        loop {
            if !pause.is_zero() {
                tokio::time::sleep(pause).await;
            }
            if let Err(error) = work(services.clone()).await {
                metrics::counter!("tallygate_job_failures_total", "job" => job).increment(1);
                tracing::warn!(%error, "cannot {job}; will try again");
            }
        }
    });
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
    let (mut system, mut read_at) = (sysinfo::System::new(), None::<std::time::Instant>);
    loop {
        tokio::time::sleep(SAMPLE_EVERY).await;
        services.admission.loads.sample(&services.catalogs, || {
            let system = system.as_mut().ok()?;
            if read_at.is_none_or(|at| at.elapsed() >= sysinfo::MINIMUM_CPU_UPDATE_INTERVAL) {
                system.refresh_cpu_usage();
                read_at = Some(std::time::Instant::now());
            }
            Some(f64::from(system.global_cpu_usage()) / 100.0)
        });
    }
}

/// Keeps confirming that this is the only node. It ends only if another has served the same records meanwhile.
pub async fn guard_sole_node(services: &Services) -> Fatal {
    loop {
        tokio::time::sleep(CONFIRM_EVERY).await;
        if let Ok(Ok(false)) =
            tokio::time::timeout(CONFIRM_EVERY * 10, services.sole_node.confirm(Some(services.journal))).await
        {
            return Fatal::new("another node has taken over this database, so this one's limit state is out of date");
        }
    }
}
