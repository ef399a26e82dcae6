//! The change feed: every write says what it changed, and the caches follow.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use quota_engine::{Span, Timestamp};
use sea_orm::{
    ColumnTrait, ConnectionTrait, DatabaseTransaction, DbErr, EntityTrait, ExprTrait, QueryFilter, QueryOrder,
    sea_query::Expr,
};
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};

use super::db::{self, Row, table};
use super::{Problem, Result, installation};

/// The feed is also polled, since another process may write to it.
const POLL_EVERY: Duration = Duration::from_millis(250);
/// A node that cannot read the feed goes on deciding for this long. After that it would miss too many revocations.
const LONGEST_SILENCE: Duration = Duration::from_secs(15 * 60);
/// Changes are kept for this long, and a node that has been cut off for half of it must start afresh.
const MEMORY: Span = Span::days(2);

table!(mod row = "changes" {
    #[sea_orm(primary_key, auto_increment = false)]
    pub revision: i64,
    #[sea_orm(primary_key, auto_increment = false)]
    pub position: i64,
    pub change: String,
    pub made_at: i64,
});

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    /// Its settings, routes, plans, meters, blocks or pushed load.
    Product(i64),
    Tenant(i64),
    Key(i64),
    Tokens,
    Issuers,
    SigningKeys,
    Clock,
}

/// Takes the next revision. Its row lock makes writers take turns, so revisions commit in order and
/// what a writer reads stays true until it commits.
pub async fn begin(transaction: &DatabaseTransaction) -> Result<i64, DbErr> {
    db::limit_idling(transaction).await?;
    let column = installation::row::Column::Revision;
    installation::set(transaction, column, Expr::col(column).add(1)).await?;
    Ok(installation::read(transaction).await?.revision)
}

pub async fn publish(transaction: &DatabaseTransaction, revision: i64, changes: &[Change]) -> Result<(), DbErr> {
    let made_at = Timestamp::system().micros();
    let row = |(position, change)| row::Model { revision, position, change: db::to_json(change), made_at };
    Row::save_all(&(0..).zip(changes).map(row).collect::<Vec<_>>(), transaction).await
}

/// How far this node's caches have followed the feed.
pub struct Feed {
    applied: watch::Sender<i64>,
    written: Notify,
    started: Instant,
    /// Seconds from `started` to the last time that the caches were current.
    current_at: AtomicU64,
}

impl Feed {
    pub fn starting_at(revision: i64) -> Self {
        Self {
            applied: watch::Sender::new(revision),
            written: Notify::new(),
            started: Instant::now(),
            current_at: AtomicU64::new(0),
        }
    }

    /// Waits until the caches show `revision`, so that a change applies by the time it is answered.
    pub async fn reach(&self, revision: i64) -> Result<()> {
        self.written.notify_one();
        let mut applied = self.applied.subscribe();
        let reached = tokio::time::timeout(Duration::from_secs(30), applied.wait_for(|&applied| applied >= revision));
        reached
            .await
            .map(drop)
            .map_err(|_| Problem::new(503, "store_unavailable", "the change is saved, but not yet in force"))
    }

    pub async fn wait(&self) {
        let _ = tokio::time::timeout(POLL_EVERY, self.written.notified()).await;
    }

    /// The changes not yet applied, and the revision to pass to [`Self::mark_applied`] afterwards.
    pub async fn unapplied(&self, db: &impl ConnectionTrait) -> Result<(Vec<Change>, i64), DbErr> {
        let applied = self.applied();
        let rows = row::Entity::find()
            .filter(row::Column::Revision.gt(applied))
            .order_by_asc(row::Column::Revision)
            .all(db)
            .await?;
        let mut seen = foldhash::HashSet::default();
        let mut changes = rows.iter().map(|row| db::from_json(&row.change)).collect::<Result<Vec<Change>, _>>()?;
        changes.retain(|&change| seen.insert(change));
        Ok((changes, rows.last().map_or(applied, |row| row.revision)))
    }

    pub fn applied(&self) -> i64 {
        *self.applied.borrow()
    }

    pub fn mark_applied(&self, revision: i64) {
        self.applied.send_replace(revision);
        self.current_at.store(self.started.elapsed().as_secs(), Ordering::Relaxed);
    }

    /// Whether the caches are still fit to decide by.
    pub fn is_fresh(&self, now: Instant) -> bool {
        self.silence(now) <= LONGEST_SILENCE
    }

    /// Whether changes that this node has not seen may have been pruned.
    pub fn is_lost(&self, now: Instant) -> bool {
        self.silence(now) > Duration::from(MEMORY) / 2
    }

    fn silence(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.started + Duration::from_secs(self.current_at.load(Ordering::Relaxed)))
    }
}

pub async fn prune(db: &impl ConnectionTrait) -> Result<(), DbErr> {
    let old = row::Column::MadeAt.lt((Timestamp::system() - MEMORY).micros());
    row::Entity::delete_many().filter(old).exec(db).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_that_cannot_read_the_feed_decides_for_fifteen_minutes_and_gives_up_after_a_day() {
        let feed = Feed::starting_at(0);
        let after = |minutes: u64| feed.started + Duration::from_secs(minutes * 60);
        assert!(feed.is_fresh(after(15)) && !feed.is_fresh(after(16)));
        assert!(!feed.is_lost(after(24 * 60)) && feed.is_lost(after(24 * 60 + 1)));
    }
}
