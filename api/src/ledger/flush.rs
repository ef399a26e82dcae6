//! Flushing this node's commits to the ledger, from memory.

use std::sync::Arc;

use quota_engine::{Backlog, Timestamp};
use sea_orm::{ColumnTrait, DbErr, EntityTrait, QueryFilter};
use tokio::sync::Mutex;

use super::journal::Journal;
use super::recovery::CLOCK_MARGIN;
use super::tables::quota_row;
use crate::platform::db::Db;

/// Bounds the memory and the length of one transaction.
const BYTES_PER_TRANSACTION: usize = 64 << 20;

/// A source of numbered pages: the journal file, or this process on one partition of Redis.
pub struct Writer {
    pub id: i64,
    pub backlog: Arc<Backlog>,
    /// The last page that the ledger is known to have. Its lock makes flushes take turns.
    flushed: Mutex<u64>,
}

impl Writer {
    pub fn new(id: i64, flushed: u64) -> Arc<Self> {
        Arc::new(Self { id, backlog: Arc::default(), flushed: Mutex::new(flushed) })
    }

    pub async fn flushed(&self) -> u64 {
        *self.flushed.lock().await
    }

    async fn flush(&self, db: &Db) -> Result<(), DbErr> {
        let Some(target) = self.backlog.last_sequence() else { return Ok(()) };
        let mut flushed = self.flushed.lock().await;
        // Another node may have replayed pages that only now reach the backlog.
        self.backlog.forget_through(*flushed);
        while *flushed < target {
            *flushed = super::absorb(db, self.id, self.backlog.oldest(BYTES_PER_TRANSACTION)).await?;
            self.backlog.forget_through(*flushed);
        }
        Ok(())
    }
}

pub struct Ledger {
    db: Db,
    pub journal: Journal,
    /// The journal's comes first.
    writers: Vec<Arc<Writer>>,
}

impl Ledger {
    pub(super) fn new(db: Db, journal: Journal, writer: Arc<Writer>) -> Self {
        Self { db, journal, writers: vec![writer] }
    }

    pub fn add_writer(&mut self, id: i64) -> Arc<Writer> {
        self.writers.push_mut(Writer::new(id, 0)).clone()
    }

    pub fn backlog_bytes(&self) -> usize {
        self.writers.iter().map(|writer| writer.backlog.bytes()).sum()
    }

    /// Brings the ledger up to this node's last commit. Reports call it first, so on one node they are current.
    pub async fn flush(&self) -> Result<(), DbErr> {
        for writer in &self.writers {
            writer.flush(&self.db).await?;
        }
        Ok(())
    }

    /// Drops from the journal what the ledger has, and what has expired.
    pub async fn tidy(&self, now: Timestamp) -> Result<(), DbErr> {
        self.journal.compact(self.writers[0].flushed().await).await?;
        self.journal.drop_expired(now).await
    }

    pub async fn drop_ended_quotas(&self, now: Timestamp) -> Result<(), DbErr> {
        let ended = quota_row::Column::PeriodEnd.lte((now - CLOCK_MARGIN).micros());
        quota_row::Entity::delete_many().filter(ended).exec(&self.db.writer).await.map(drop)
    }
}
