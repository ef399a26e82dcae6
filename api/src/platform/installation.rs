//! The one row that describes a whole installation.

use std::io::{Read, Write};

use quota_engine::{Clock, Timestamp};
use sea_orm::{ConnectionTrait, DbErr, EntityTrait, sea_query::Expr};
use secrecy::{ExposeSecret, SecretString};

use super::config::{self, Config};
use super::db::{self, Db, Row, table};
use super::problem::Fatal;
use super::secrets::{self, Vault};

table!(pub mod row = "installation" {
    #[sea_orm(primary_key, auto_increment = false)]
    pub id: i64,
    pub root_token_hash: Option<Vec<u8>>,
    pub secret_key_check: Vec<u8>,
    /// Set if, and only if, the data was made with a test clock.
    pub test_now: Option<i64>,
    /// The journal whose limit state is current.
    pub journal: Option<i64>,
    pub revision: i64,
});

pub async fn read(db: &impl ConnectionTrait) -> Result<row::Model, DbErr> {
    row::Entity::find()
        .one(db)
        .await?
        .ok_or_else(|| db::unreadable("the database has not been set up; start the server first"))
}

pub async fn set(db: &impl ConnectionTrait, column: row::Column, value: impl Into<Expr>) -> Result<(), DbErr> {
    row::Entity::update_many().col_expr(column, value.into()).exec(db).await.map(drop)
}

/// Creates the row at the first start, and afterwards checks that the settings fit the data.
pub async fn open(db: &Db, config: &Config, vault: &Vault) -> Result<(row::Model, Clock), Fatal> {
    if row::Entity::find().one(&db.writer).await?.is_none() {
        let (id, test_now) = (super::ids::next(), config.test_clock.map(Timestamp::micros));
        let secret_key_check = vault.seal(b"");
        row::Model { id, root_token_hash: None, secret_key_check, test_now, journal: None, revision: 0 }
            .save(&db.writer)
            .await?;
    }
    let row = read(&db.writer).await?;
    if vault.open(&row.secret_key_check).is_err() {
        return Err(Fatal::new("TALLYGATE_SECRET_KEY is not the key that this data was made with"));
    }
    let clock = match (row.test_now, config.test_clock) {
        (Some(stored), Some(_)) => Clock::standing_at(db::time(stored)),
        (None, None) => Clock::system(),
        (Some(_), None) => return Err(Fatal::new("this data was made with --test-clock, and opens only with it")),
        (None, Some(_)) => {
            return Err(Fatal::new(
                "this data is real, so --test-clock is refused; use another --data-dir or database",
            ));
        }
    };
    Ok((row, clock))
}

/// The key from the environment or, for embedded data, from the data directory.
pub fn secret_key(config: &Config) -> Result<SecretString, Fatal> {
    if let Some(key) = config::secret_from_env("TALLYGATE_SECRET_KEY")? {
        return Ok(key);
    }
    if config.stores.database_url()?.is_some() {
        return Err(Fatal::new(
            "--database-url needs TALLYGATE_SECRET_KEY; make one with `openssl rand -hex 32` and keep it",
        ));
    }
    let mut file = db::private_file(&config.stores.data_dir.join("secret.key"))?;
    let mut key = String::new();
    file.read_to_string(&mut key)?;
    if key.is_empty() {
        key = secrets::generate("").expose_secret().to_owned();
        file.write_all(key.as_bytes())?;
        file.sync_all()?;
    }
    Ok(key.trim().into())
}
