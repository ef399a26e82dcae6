//! Starting up: limit state comes back from the journal or, if that is lost or stale, from the ledger.

use std::sync::Arc;

use futures_util::future::try_join_all;
use quota_engine::{Backlog, Interval, Limiter, Penalty, QuotaKey, Start, Table, Timestamp, codec};
use sea_orm::{ColumnTrait, EntityTrait, QueryFilter, QueryOrder};

use super::flush::{self, Ledger};
use super::journal::{Journal, JournalStore};
use super::sole_node::{CONFIDENCE, SoleNode};
use super::tables::{penalty_row, quota_row};
use crate::platform::config::Config;
use crate::platform::problem::Fatal;
use crate::platform::{Core, db, installation};

const RESTORED_AT_ONCE: usize = 10_000;

/// Also gives the journal's id, which the installation now names as current.
pub async fn open(core: &Core, config: &Config, sole_node: Arc<SoleNode>) -> Result<(Limiter, Ledger, i64), Fatal> {
    // Named for its records, so that one directory never mixes the state of two databases.
    let journal =
        Journal::open(&config.stores.data_dir.join(format!("journal-{:x}.sqlite", core.installation))).await?;
    let mark = flush::mark(&core.db.writer, journal.id).await?;
    let (backlog, mut table) = (Arc::new(Backlog::default()), Table::new(config.max_addresses));
    let unflushed = |page: quota_engine::Page| {
        if page.sequence > mark && !page.entries.is_empty() {
            backlog.push(page);
        }
    };
    let last = journal.replay(&mut table, unflushed).await?;
    let ledger = Ledger::new(core.db.clone(), journal.clone(), backlog.clone(), mark);
    ledger.flush().await?;

    let previous = installation::read(&core.db.writer).await?.journal;
    let stale = previous.is_some_and(|id| id != journal.id) || last < mark;
    if stale {
        tracing::warn!(
            "the journal in the data directory is new or out of date; restoring quotas and penalties from the ledger"
        );
        // Marked as nobody's until the restore is done, so that a crash in between repeats it.
        installation::set(&core.db.writer, installation::row::Column::Journal, 0i64).await?;
        tokio::time::sleep(CONFIDENCE).await;
        journal.clear_states().await?;
        table = Table::new(config.max_addresses);
    }
    let start = Start { clock: core.clock.clone(), table, sequence: last.max(mark), backlog: Some(backlog) };
    let limiter = Limiter::spawn(JournalStore::new(journal.clone(), sole_node.clone()), start);
    if stale {
        restore(core, &limiter, &sole_node, core.clock.now()).await?;
    }
    installation::set(&core.db.writer, installation::row::Column::Journal, journal.id).await?;
    sole_node.confirm(Some(journal.id)).await?;
    Ok((limiter, ledger, journal.id))
}

async fn restore(core: &Core, limiter: &Limiter, sole_node: &SoleNode, now: Timestamp) -> Result<(), Fatal> {
    let running = quota_row::Entity::find().filter(quota_row::Column::PeriodEnd.gt(now.micros()));
    for rows in running.all(&core.db.reader).await?.chunks(RESTORED_AT_ONCE) {
        sole_node.confirm(Some(0)).await?;
        let mut restores = Vec::new();
        for row in rows {
            let period = Interval { start: db::time(row.period_start), end: db::time(row.period_end) };
            let key = QuotaKey { subject: codec::decode(&row.subject)?, counter: row.counter as u64, period };
            let used = row.used.max(0) as u64;
            restores.push(limiter.run(move |transaction| transaction.restore_quota(key, used)));
        }
        try_join_all(restores).await?;
    }
    let in_force = penalty_row::Entity::in_force(now).order_by_asc(penalty_row::Column::Id);
    for rows in in_force.all(&core.db.reader).await?.chunks(RESTORED_AT_ONCE) {
        sole_node.confirm(Some(0)).await?;
        let mut restores = Vec::new();
        for row in rows {
            let (subject, penalty) =
                (row.subject()?, Penalty { kind: db::from_json(&row.kind)?, until: db::time(row.ends_at) });
            restores.push(limiter.run(move |transaction| transaction.restore_penalty(subject, penalty)));
        }
        try_join_all(restores).await?;
    }
    Ok(())
}
