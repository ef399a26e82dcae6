//! The database of records: SQLite or PostgreSQL, through the same code.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use migrations::{Migrator, MigratorTrait};
use quota_engine::Timestamp;
use sea_orm::{
    ConnectOptions, ConnectionTrait, Database, DatabaseConnection, DatabaseTransaction, DbBackend, DbErr, Statement,
    TransactionTrait,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::sqlite::{SqliteJournalMode, SqliteSynchronous};
use url::Url;

use super::config::Stores;
use super::problem::Fatal;

/// Rows per statement, which keeps the widest table under both databases' limits on parameters.
pub const ROWS_PER_STATEMENT: usize = 500;

const RECORDS_FILE: &str = "records.sqlite";

#[derive(Clone)]
pub struct Db {
    pub reader: DatabaseConnection,
    /// For SQLite a single connection, so that writers queue here and never meet a busy database.
    pub writer: DatabaseConnection,
}

impl Db {
    pub async fn open(stores: &Stores) -> Result<Self, Fatal> {
        if let Some(url) = stores.database_url()? {
            let pool = postgres(&url, 16).await?;
            return Ok(Self { reader: pool.clone(), writer: pool });
        }
        let path = stores.data_dir.join(RECORDS_FILE);
        Ok(Self { writer: sqlite(&path, 1).await?, reader: sqlite(&path, 4).await? })
    }

    /// As [`Self::open`], but it creates nothing where a mistyped directory has no records.
    pub async fn open_existing(stores: &Stores) -> Result<Self, Fatal> {
        if stores.database_url()?.is_none() && !stores.data_dir.join(RECORDS_FILE).exists() {
            return Err(Fatal::new(format!("there are no records in {}; check --data-dir", stores.data_dir.display())));
        }
        Self::open(stores).await
    }

    /// Makes nodes that start at once take turns, until the transaction is dropped.
    pub async fn lock_for_setup(&self) -> Result<Option<DatabaseTransaction>, DbErr> {
        if self.writer.get_database_backend() != DbBackend::Postgres {
            return Ok(None);
        }
        let lock = self.writer.begin().await?;
        lock.execute_raw(lock_statement("pg_advisory_xact_lock", "tallygate setup")).await?;
        Ok(Some(lock))
    }

    pub async fn migrate(&self) -> Result<(), Fatal> {
        let transaction = self.writer.begin().await?;
        Migrator::up(&transaction, None).await.map_err(Fatal::while_("migrate the database"))?;
        Ok(transaction.commit().await?)
    }
}

pub async fn postgres(url: &Url, connections: u32) -> Result<DatabaseConnection, Fatal> {
    let mut options = ConnectOptions::new(url.as_str());
    options.max_connections(connections).acquire_timeout(Duration::from_secs(3)).sqlx_logging(false);
    options.idle_timeout(None).max_lifetime(None).set_application_name("tallygate");
    // PostgreSQL would otherwise keep the locks of a host that vanished for two hours.
    let probes = [
        ("tcp_keepalives_idle", "10"),
        ("tcp_keepalives_interval", "5"),
        ("tcp_keepalives_count", "3"),
        ("tcp_user_timeout", "25000"),
    ];
    options.map_sqlx_postgres_opts(move |postgres| postgres.options(probes));
    let place = format!("{}:{}", url.host_str().unwrap_or_default(), url.port().unwrap_or(5432));
    Database::connect(options).await.map_err(Fatal::while_(format!("connect to PostgreSQL at {place}")))
}

/// Calls one of PostgreSQL's `pg_try_advisory_*` functions, and says whether it got the lock.
pub async fn try_lock(db: &impl ConnectionTrait, function: &str, name: &str) -> Result<bool, DbErr> {
    db.query_one_raw(lock_statement(function, name)).await?.map_or(Ok(false), |row| row.try_get_by_index(0))
}

/// Locks are by schema, so that installations in one database do not meet.
fn lock_statement(function: &str, name: &str) -> Statement {
    Statement::from_string(
        DbBackend::Postgres,
        format!("SELECT {function}(hashtext('{name}'), hashtext(current_schema()))"),
    )
}

/// Has PostgreSQL end the transaction if this node freezes in it, since other nodes may be waiting for its locks.
pub async fn limit_idling(transaction: &DatabaseTransaction) -> Result<(), DbErr> {
    if transaction.get_database_backend() == DbBackend::Postgres {
        transaction.execute_unprepared("SET LOCAL idle_in_transaction_session_timeout = '30s'").await?;
    }
    Ok(())
}

/// Opens a SQLite file that syncs each commit and that only its owner can read.
pub async fn sqlite(path: &Path, connections: u32) -> Result<DatabaseConnection, Fatal> {
    // Closing any descriptor of an open database would drop SQLite's locks on it.
    if !path.exists() {
        private_file(path)?;
    }
    let file = path.to_owned();
    let mut options = ConnectOptions::new("sqlite://tallygate");
    options.max_connections(connections).acquire_timeout(Duration::from_secs(30)).sqlx_logging(false);
    options.idle_timeout(None).max_lifetime(None).test_before_acquire(false).map_sqlx_sqlite_opts(move |sqlite| {
        let durable = sqlite.filename(&file).journal_mode(SqliteJournalMode::Wal).synchronous(SqliteSynchronous::Full);
        durable.pragma("cache_size", "-16000").pragma("journal_size_limit", "67108864")
    });
    Database::connect(options).await.map_err(Fatal::while_(format!("open {}", path.display())))
}

/// Opens a file, creating it and its directory for their owner alone.
pub fn private_file(path: &Path) -> Result<File, Fatal> {
    let open = || {
        DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
        File::options().read(true).append(true).create(true).mode(0o600).open(path)
    };
    open().map_err(Fatal::while_(format!("open {}", path.display())))
}

/// A document for a text column.
pub fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("documents have only text keys")
}

pub fn from_json<T: DeserializeOwned>(text: &str) -> Result<T, DbErr> {
    serde_json::from_str(text).map_err(unreadable)
}

pub fn unreadable(cause: impl std::fmt::Display) -> DbErr {
    DbErr::Custom(format!("a stored value cannot be read: {cause}"))
}

pub const fn time(micros: i64) -> Timestamp {
    Timestamp::from_micros(micros)
}

/// Declares a table's sea-orm entity as a module.
macro_rules! table {
    ($visibility:vis mod $module:ident = $name:literal { $($fields:tt)* }) => {
        $visibility mod $module {
            use sea_orm::entity::prelude::*;

            #[derive(Clone, Debug, PartialEq, DeriveEntityModel)]
            #[sea_orm(table_name = $name)]
            pub struct Model { $($fields)* }

            #[derive(Copy, Clone, Debug, EnumIter, DeriveRelation)]
            pub enum Relation {}

            impl ActiveModelBehavior for ActiveModel {}

            impl $crate::platform::db::Row for Model {
                type Active = ActiveModel;
            }
        }
    };
}
pub(crate) use table;

/// Writes whole rows.
pub trait Row: Clone {
    type Active: sea_orm::ActiveModelTrait + From<Self> + Send;

    /// Inserts the rows, replacing any that have the same primary key.
    async fn save_all(rows: &[Self], db: &impl ConnectionTrait) -> Result<(), DbErr> {
        use sea_orm::{ActiveModelTrait, EntityTrait, Iterable, PrimaryKeyToColumn, sea_query::OnConflict};
        type Of<R> = <<R as Row>::Active as ActiveModelTrait>::Entity;
        let key = <Of<Self> as EntityTrait>::PrimaryKey::iter().map(PrimaryKeyToColumn::into_column);
        let replace = OnConflict::columns(key).update_columns(<Of<Self> as EntityTrait>::Column::iter()).to_owned();
        for rows in rows.chunks(ROWS_PER_STATEMENT) {
            let insert =
                Of::<Self>::insert_many(rows.iter().cloned().map(Self::Active::from)).on_conflict(replace.clone());
            db.execute(&sea_orm::QueryTrait::into_query(insert)).await?;
        }
        Ok(())
    }

    async fn save(&self, db: &impl ConnectionTrait) -> Result<(), DbErr> {
        Self::save_all(std::slice::from_ref(self), db).await
    }
}
