//! Starting up: limit state comes back from the journal or, if that is lost or stale, from the ledger.

use std::sync::Arc;

use futures_util::future::try_join_all;
use quota_engine::{Limiter, Page, Penalty, Span, Start, Table};
use sea_orm::QueryOrder;

use super::claim::{CONFIDENCE, Claim};
use super::flush::{Ledger, Writer};
use super::journal::{Journal, JournalStore};
use super::tables::{penalty_row, quota_row};
use crate::platform::problem::Fatal;
use crate::platform::{Core, Result, db, installation};

/// As the installation's journal, it says that no journal has the limit state: Redis does, or a restore is under way.
pub const NO_JOURNAL: i64 = 0;
/// A period that has just ended here may still be open by another node's clock.
pub(super) const CLOCK_MARGIN: Span = Span::seconds(10);
const RESTORED_AT_ONCE: usize = 10_000;

/// Opens the node's journal, flushes what it has left over, and starts a limiter on it.
pub async fn open(core: &Core, claim: Arc<Claim>, max_addresses: usize) -> Result<(Limiter, Ledger), Fatal> {
    let journal = Journal::open(&Journal::path(&claim.directory, core.installation)).await?;
    let mark = super::mark(&core.db.writer, journal.id).await?;
    let (writer, mut table) = (Writer::new(journal.id, mark), Table::new(max_addresses));
    let unflushed = |page: Page| {
        if page.sequence > mark && !page.entries.is_empty() {
            writer.backlog.push(page);
        }
    };
    let last = journal.replay(&mut table, unflushed).await?;
    let ledger = Ledger::new(core.db.clone(), journal.clone(), writer.clone());
    ledger.flush().await?;

    let previous = installation::read(&core.db.writer).await?.journal;
    let stale = !claim.shared && (previous.is_some_and(|id| id != journal.id) || last < mark);
    if stale {
        tracing::warn!(
            "the journal in the data directory is new or out of date; restoring quotas and penalties from the ledger"
        );
        // Set first, so that a crash before the restore is done repeats it.
        installation::set(&core.db.writer, installation::row::Column::Journal, NO_JOURNAL).await?;
        tokio::time::sleep(CONFIDENCE).await;
        journal.clear_states().await?;
        table = Table::new(max_addresses);
    }
    let start =
        Start { clock: core.clock.clone(), table, sequence: last.max(mark), backlog: Some(writer.backlog.clone()) };
    let limiter = Limiter::spawn(JournalStore::new(journal.clone(), claim.clone()), start);
    if stale {
        let stay_certain = async {
            while claim.confirm(NO_JOURNAL).await? {
                tokio::time::sleep(CONFIDENCE / 4).await;
            }
            Err(Fatal::new("another node has taken over this database"))
        };
        claim.confirm(NO_JOURNAL).await?;
        tokio::select! {
            restored = restore(core, |_| &limiter) => restored?,
            lost = stay_certain => return lost,
        }
    }
    if !claim.shared {
        installation::set(&core.db.writer, installation::row::Column::Journal, journal.id).await?;
        claim.confirm(journal.id).await?;
    }
    Ok((limiter, ledger))
}

/// Sets every running quota and penalty, in each product's limiter, to what the ledger has.
pub async fn restore<'l>(core: &Core, limiter_of: impl Fn(i64) -> &'l Limiter) -> Result<()> {
    let now = core.clock.now();
    for rows in quota_row::Entity::running(now - CLOCK_MARGIN).all(&core.db.reader).await?.chunks(RESTORED_AT_ONCE) {
        let mut restores = Vec::new();
        for row in rows {
            let (key, used) = (row.key()?, row.used.max(0) as u64);
            restores.push(limiter_of(key.subject.product).run(move |transaction| transaction.restore_quota(key, used)));
        }
        try_join_all(restores).await?;
    }
    let in_force = penalty_row::Entity::in_force(now).order_by_asc(penalty_row::Column::Id);
    for rows in in_force.all(&core.db.reader).await?.chunks(RESTORED_AT_ONCE) {
        let mut restores = Vec::new();
        for row in rows {
            let (subject, penalty) =
                (row.subject()?, Penalty { kind: db::from_json(&row.kind)?, until: db::time(row.ends_at) });
            restores.push(
                limiter_of(subject.product).run(move |transaction| transaction.restore_penalty(subject, penalty)),
            );
        }
        try_join_all(restores).await?;
    }
    Ok(())
}
