//! Which nodes are alive. Each renews its row in PostgreSQL, by PostgreSQL's clock.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use sea_orm::sea_query::{Expr, ExprTrait};
use sea_orm::{ColumnTrait, ConnectionTrait, DbBackend, DbErr, EntityTrait, QueryFilter, Statement};

use super::Cluster;
use crate::platform::db::{Db, table};

/// A node that has been silent for this long is taken for dead.
pub const SILENCE: Duration = Duration::from_secs(4);
const NOW: &str = "(extract(epoch FROM clock_timestamp()) * 1e6)::bigint";

table!(pub mod row = "nodes" {
    #[sea_orm(primary_key, auto_increment = false)]
    pub id: i64,
    pub journal: i64,
    pub acknowledged_epoch: i64,
    pub flushed_revision: i64,
    /// What the node has measured of each product's load.
    pub load: String,
    pub seen_at: i64,
});

#[derive(Default)]
pub struct Presence {
    last_beat: Option<Instant>,
    /// After this node was cut off, the others may have been too, and get until then to come back.
    doubt_until: Option<Instant>,
    own_load: String,
    others_load: Vec<String>,
}

pub struct Roll {
    pub live: Vec<row::Model>,
    /// Whether a node that is not in `live` can be taken for dead.
    pub complete: bool,
}

pub async fn live(db: &Db) -> Result<Vec<row::Model>, DbErr> {
    let recently = Expr::cust(format!("{NOW} - {}", SILENCE.as_micros()));
    row::Entity::find().filter(Expr::col(row::Column::SeenAt).gt(recently)).all(&db.reader).await
}

/// Forgets the node that used `journal`, and any that has been silent for a day.
pub async fn remove(db: &Db, journal: i64) -> Result<(), DbErr> {
    let long_gone = Expr::col(row::Column::SeenAt).lt(Expr::cust(format!("{NOW} - 86400000000")));
    row::Entity::delete_many().filter(row::Column::Journal.eq(journal).or(long_gone)).exec(&db.writer).await.map(drop)
}

impl Cluster {
    /// Renews this node's row, and reads everyone's.
    pub(super) async fn beat(&self) -> Result<Roll, DbErr> {
        let sql = format!(
            "INSERT INTO nodes (id, journal, acknowledged_epoch, flushed_revision, load, seen_at) VALUES ($1, $2, $3, $4, $5, {NOW}) \
             ON CONFLICT (id) DO UPDATE SET acknowledged_epoch = $3, flushed_revision = $4, load = $5, seen_at = excluded.seen_at"
        );
        let numbers = [
            self.node,
            self.ledger.journal.id,
            self.acknowledged.load(Ordering::SeqCst),
            self.flushed_revision.load(Ordering::SeqCst),
        ];
        let values = numbers.map(Into::into).into_iter().chain([self.presence.lock().own_load.clone().into()]);
        self.core.db.writer.execute_raw(Statement::from_sql_and_values(DbBackend::Postgres, sql, values)).await?;
        let live = live(&self.core.db).await?;

        let (mut presence, now) = (self.presence.lock(), Instant::now());
        if presence.last_beat.replace(now).is_some_and(|last| now - last > SILENCE / 2) {
            presence.doubt_until = Some(now + SILENCE);
        }
        presence.others_load = live.iter().filter(|node| node.id != self.node).map(|node| node.load.clone()).collect();
        let complete = presence.doubt_until.is_none_or(|until| until <= now);
        if complete {
            self.limiters.set_node_count(live.len());
        }
        Ok(Roll { live, complete })
    }

    /// Publishes this node's measurements with its next beat, and gives the other nodes' while they are fresh.
    pub fn exchange_load(&self, own: String) -> Vec<String> {
        let mut presence = self.presence.lock();
        presence.own_load = own;
        if presence.last_beat.is_some_and(|last| last.elapsed() < SILENCE) {
            presence.others_load.clone()
        } else {
            Vec::new()
        }
    }
}
