//! The change feed: every write says what it changed, and the caches follow.

use std::time::Duration;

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

table!(mod row = "changes" {
    #[sea_orm(primary_key, auto_increment = false)]
    pub revision: i64,
    #[sea_orm(primary_key, auto_increment = false)]
    pub position: i64,
    pub change: String,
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
    let column = installation::row::Column::Revision;
    installation::set(transaction, column, Expr::col(column).add(1)).await?;
    Ok(installation::read(transaction).await?.revision)
}

pub async fn publish(transaction: &DatabaseTransaction, revision: i64, changes: &[Change]) -> Result<(), DbErr> {
    let row = |(position, change)| row::Model { revision, position, change: db::to_json(change) };
    Row::save_all(&(0..).zip(changes).map(row).collect::<Vec<_>>(), transaction).await
}

/// How far this node's caches have followed the feed.
pub struct Feed {
    applied: watch::Sender<i64>,
    written: Notify,
}

impl Feed {
    pub fn starting_at(revision: i64) -> Self {
        Self { applied: watch::Sender::new(revision), written: Notify::new() }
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
        let applied = *self.applied.borrow();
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
    }

    pub async fn prune(&self, db: &impl ConnectionTrait) -> Result<(), DbErr> {
        let applied = *self.applied.borrow();
        row::Entity::delete_many().filter(row::Column::Revision.lte(applied)).exec(db).await.map(drop)
    }
}
