//! A node's claim on its data directory and its database. Nodes that do not share limit state would multiply every limit.

use std::fs::File;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sea_orm::{DatabaseConnection, DbErr};

use crate::platform::config::Stores;
use crate::platform::problem::Fatal;
use crate::platform::{db, installation};

/// A sole node admits calls for this long after PostgreSQL last confirmed its lock. A successor waits as long.
pub const CONFIDENCE: Duration = Duration::from_secs(3);
/// PostgreSQL takes a moment to notice that a killed node's connection is gone.
const LOCK_TRIES: u32 = 20;
const MAX_NODES_PER_DIRECTORY: u32 = 256;

pub struct Claim {
    /// Where this node's journal is.
    pub directory: PathBuf,
    /// Whether limit state is in Redis, so that other nodes may serve too.
    pub shared: bool,
    _directory_lock: File,
    /// The connection that holds the advisory lock, and when it last confirmed that.
    postgres: Option<(DatabaseConnection, Mutex<Instant>)>,
}

impl Claim {
    pub async fn take(stores: &Stores) -> Result<Self, Fatal> {
        let shared = stores.redis()?.is_some();
        let (directory, lock) = lock_directory(stores, if shared { MAX_NODES_PER_DIRECTORY } else { 1 })?;
        let mut claim = Self { directory, shared, _directory_lock: lock, postgres: None };
        let Some(url) = stores.database_url()? else { return Ok(claim) };
        let connection = db::postgres(&url, 1).await?;
        for _ in 0..LOCK_TRIES {
            if claim.try_lock(&connection).await? {
                claim.postgres = Some((connection, Mutex::new(Instant::now())));
                return Ok(claim);
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Err(Fatal::new(
            "another node is serving this database; unless every node has the same --redis-url, a second one would double every limit",
        ))
    }

    /// Whether the journal may take commits.
    pub fn is_certain(&self) -> bool {
        self.shared || self.postgres.as_ref().is_none_or(|(_, confirmed_at)| confirmed_at.lock().elapsed() < CONFIDENCE)
    }

    /// Confirms the lock, taking it again after a lost connection. False if the limit state is no longer that of
    /// `journal`, because another node has served since.
    pub async fn confirm(&self, journal: i64) -> Result<bool, DbErr> {
        let Some((connection, confirmed_at)) = &self.postgres else { return Ok(true) };
        let asked_at = Instant::now();
        let locked = self.try_lock(connection).await?;
        if installation::read(connection).await?.journal != Some(journal) {
            return Ok(false);
        }
        if locked {
            *confirmed_at.lock() = asked_at;
        }
        Ok(true)
    }

    async fn try_lock(&self, connection: &DatabaseConnection) -> Result<bool, DbErr> {
        let function = if self.shared { "pg_try_advisory_lock_shared" } else { "pg_try_advisory_lock" };
        db::try_lock(connection, function, "tallygate").await
    }
}

/// Nodes that share a data directory each take the first free place in it, and so the journal of one that died there.
fn lock_directory(stores: &Stores, places: u32) -> Result<(PathBuf, File), Fatal> {
    for place in 1..=places {
        let directory =
            if place == 1 { stores.data_dir.clone() } else { stores.data_dir.join(format!("node-{place}")) };
        let lock = db::private_file(&directory.join("lock"))?;
        if lock.try_lock().is_ok() {
            return Ok((directory, lock));
        }
    }
    Err(Fatal::new(format!("another Tallygate is using the data directory {}", stores.data_dir.display())))
}
