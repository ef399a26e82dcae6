//! Limit state is in this process's memory, so a second node on the same records would double every limit.

use std::fs::File;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sea_orm::{ConnectionTrait, DatabaseConnection, DbBackend, DbErr, Statement};

use crate::platform::config::Stores;
use crate::platform::problem::Fatal;
use crate::platform::{db, installation};

/// A node admits calls for this long after PostgreSQL last confirmed its lock. A successor waits as long.
pub(super) const CONFIDENCE: Duration = Duration::from_secs(3);
/// PostgreSQL takes a moment to notice that a killed node's connection is gone.
const LOCK_TRIES: u32 = 20;
const TRY_LOCK: &str = "SELECT pg_try_advisory_lock(hashtext('tallygate'), hashtext(current_schema()))";

pub struct SoleNode {
    _data_dir_lock: File,
    /// The connection that holds the advisory lock, and when it last confirmed that.
    postgres: Option<(DatabaseConnection, Mutex<Instant>)>,
}

impl SoleNode {
    pub async fn claim(stores: &Stores) -> Result<Self, Fatal> {
        let file = db::private_file(&stores.data_dir.join("lock"))?;
        if file.try_lock().is_err() {
            return Err(Fatal::new(format!(
                "another Tallygate is using the data directory {}",
                stores.data_dir.display()
            )));
        }
        let Some(url) = stores.database_url()? else { return Ok(Self { _data_dir_lock: file, postgres: None }) };
        let connection = db::postgres(&url, 1).await?;
        for _ in 0..LOCK_TRIES {
            if try_lock(&connection).await? {
                return Ok(Self { _data_dir_lock: file, postgres: Some((connection, Mutex::new(Instant::now()))) });
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Err(Fatal::new(
            "another node is serving this database; a second one without shared limit state (Redis) would double every limit",
        ))
    }

    pub fn is_certain(&self) -> bool {
        self.postgres.as_ref().is_none_or(|(_, confirmed_at)| confirmed_at.lock().elapsed() < CONFIDENCE)
    }

    /// Confirms the lock, taking it again after a lost connection. False if another node has served since.
    pub async fn confirm(&self, journal: Option<i64>) -> Result<bool, DbErr> {
        let Some((connection, confirmed_at)) = &self.postgres else { return Ok(true) };
        let asked_at = Instant::now();
        let locked = try_lock(connection).await?;
        if installation::read(connection).await?.journal != journal {
            return Ok(false);
        }
        if locked {
            *confirmed_at.lock() = asked_at;
        }
        Ok(true)
    }
}

async fn try_lock(connection: &DatabaseConnection) -> Result<bool, DbErr> {
    let row = connection.query_one_raw(Statement::from_string(DbBackend::Postgres, TRY_LOCK)).await?;
    row.map_or(Ok(false), |row| row.try_get_by_index(0))
}
