//! Rebuilding the shared state. Whenever it may be wrong, a new epoch begins: every node stops committing and
//! flushes, one of them sets quotas and penalties from the ledger, and all go on.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use quota_engine::store::{Gate, REBUILD_PATIENCE};
use sea_orm::sea_query::Expr;
use sea_orm::{ColumnTrait, DbErr, EntityTrait, QueryFilter, TransactionTrait};

use super::{Cluster, partition_of, spawn_limiter};
use crate::ledger;
use crate::platform::db::{self, Db, table};
use crate::platform::{Result, ids};

table!(pub mod row = "epochs" {
    #[sea_orm(primary_key, auto_increment = false)]
    pub id: i64,
    pub epoch: i64,
    /// The latest epoch whose state has been rebuilt.
    pub rebuilt: i64,
});

/// Calls that cannot wait out a long rebuild go to the fallback, whose quota use asks for another rebuild.
/// That one is put off, so that rebuilds take a twentieth of the time at most.
#[derive(Default)]
pub struct Pause {
    began: Option<Instant>,
    rests_until: Option<Instant>,
}

impl Pause {
    fn end(&mut self, now: Instant) {
        let long = self.began.take().map(|began| now - began).filter(|length| *length >= REBUILD_PATIENCE);
        self.rests_until = long.map(|length| now + length * 19);
    }

    pub fn allows_another(&self, now: Instant) -> bool {
        self.rests_until.is_none_or(|until| until <= now)
    }
}

pub async fn current(db: &Db) -> Result<row::Model, DbErr> {
    row::Entity::find().one(&db.reader).await?.ok_or_else(|| db::unreadable("the epoch is missing"))
}

/// Begins the epoch after `epoch`, unless another node has.
pub async fn begin_next(db: &Db, epoch: i64) -> Result<(), DbErr> {
    let next = row::Entity::update_many().col_expr(row::Column::Epoch, Expr::value(epoch + 1));
    next.filter(row::Column::Epoch.eq(epoch)).exec(&db.writer).await.map(drop)
}

impl Cluster {
    /// Takes this node's next step towards an open gate, if it has one to take.
    pub(super) async fn follow_epoch(&self) -> Result<()> {
        let (state, acknowledged) = (current(&self.core.db).await?, self.acknowledged.load(Ordering::SeqCst));
        if state.epoch != acknowledged {
            self.gate.close().await;
            self.pause.lock().began.get_or_insert_with(Instant::now);
            self.ledger.flush().await?;
            self.acknowledged.store(state.epoch, Ordering::SeqCst);
            self.beat().await?;
        } else if state.rebuilt < state.epoch {
            let roll = self.beat().await?;
            if roll.complete && roll.live.iter().all(|node| node.acknowledged_epoch == state.epoch) {
                self.rebuild(state.epoch).await?;
            }
        } else if self.gate.wants_rebuild() {
            tracing::warn!("the limit state in Redis may be out of date; rebuilding quotas from the ledger");
            begin_next(&self.core.db, state.epoch).await?;
        } else if self.gate.epoch().is_none() {
            self.pause.lock().end(Instant::now());
            self.gate.open(state.epoch);
        }
        Ok(())
    }

    async fn rebuild(&self, epoch: i64) -> Result<()> {
        let lock = self.core.db.writer.begin().await?;
        let locked = db::try_lock(&lock, "pg_try_advisory_xact_lock", "tallygate rebuild").await?;
        if !locked || current(&self.core.db).await?.rebuilt >= epoch {
            return Ok(());
        }
        // An epoch that only this attempt knows. It fences nodes that were wrongly taken for dead, and earlier attempts.
        let (private, gate) = (ids::next(), Arc::new(Gate::default()));
        for (partition, _) in &self.partitions {
            partition.set_epoch(-private, None).await?;
        }
        self.replay_dead_writers().await?;
        gate.open(-private);
        let spawn =
            |(partition, _): &_| spawn_limiter(&self.core, partition, (private, Arc::default()), &gate, usize::MAX);
        let limiters: Vec<_> = self.partitions.iter().map(spawn).collect();
        ledger::restore(&self.core, |product| &limiters[partition_of(product, limiters.len())]).await?;
        for (partition, _) in &self.partitions {
            partition.set_epoch(epoch, Some(-private)).await?;
        }
        row::Entity::update_many().col_expr(row::Column::Rebuilt, Expr::value(epoch)).exec(&lock).await?;
        lock.commit().await?;
        metrics::counter!("tallygate_rebuilds_total").increment(1);
        tracing::info!(epoch, "the limit state in Redis is up to date");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_a_long_rebuild_puts_off_the_next() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let after = |seconds| {
            let mut pause = Pause { began: Some(start), rests_until: None };
            pause.end(at(seconds));
            pause
        };
        assert!(after(1).allows_another(at(1)));
        assert!(!after(10).allows_another(at(199)) && after(10).allows_another(at(200)));
    }
}
