//! The tokens of product teams, and the root token.

use actix_web::web::{Data, Json, Path};
use actix_web::{HttpResponse, delete, get, post};
use arc_swap::ArcSwap;
use foldhash::HashMap;
use quota_engine::Timestamp;
use sea_orm::{ColumnTrait, DbErr, EntityTrait, QueryFilter, TransactionTrait};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Access, Reply, Role, Tx, Viewer, Write};
use crate::platform::changes::{self, Change};
use crate::platform::db::{self, Db, Row, table};
use crate::platform::input::{Query, check_text};
use crate::platform::list::{List, Paging};
use crate::platform::secrets::{self, Digest};
use crate::platform::{Core, Result, ids, installation};

const PREFIX: &str = "tgt_";

table!(mod row = "tokens" {
    #[sea_orm(primary_key, auto_increment = false)]
    pub id: i64,
    pub product_id: i64,
    pub name: String,
    pub role: String,
    pub hash: Vec<u8>,
    pub created_at: i64,
});

/// Every token, in memory.
pub struct Tokens {
    by_hash: ArcSwap<HashMap<Digest, Access>>,
    /// The root token of the environment, which overrules the stored one.
    configured_root: Option<Digest>,
    default_product: i64,
}

impl Tokens {
    pub fn new(configured_root: Option<&SecretString>, default_product: i64) -> Self {
        let configured_root = configured_root.map(|token| Digest::of(token.expose_secret()));
        Self { by_hash: ArcSwap::default(), configured_root, default_product }
    }

    pub(super) fn find(&self, token: &str) -> Option<Access> {
        self.by_hash.load().get(&Digest::of(token)).copied()
    }

    pub async fn reload(&self, db: &Db) -> Result<(), DbErr> {
        let mut by_hash = HashMap::default();
        for row in row::Entity::find().all(&db.reader).await? {
            let access = Access { product: row.product_id, role: db::from_json(&row.role)?, token: Some(row.id) };
            by_hash.insert(Digest::from_bytes(&row.hash)?, access);
        }
        let stored_root = installation::read(&db.reader).await?.root_token_hash;
        if let Some(root) = self.configured_root.or(stored_root.as_deref().map(Digest::from_bytes).transpose()?) {
            by_hash.insert(root, Access { product: self.default_product, role: Role::Admin, token: None });
        }
        self.by_hash.store(by_hash.into());
        Ok(())
    }
}

/// Makes a new root token in place of the stored one. A running server follows within a second.
pub async fn reset_root_token(db: &Db) -> Result<SecretString, DbErr> {
    let token = secrets::generate(PREFIX);
    let transaction = db.writer.begin().await?;
    let revision = changes::begin(&transaction).await?;
    let hash = Digest::of(token.expose_secret()).0.to_vec();
    installation::set(&transaction, installation::row::Column::RootTokenHash, hash).await?;
    super::audit::record_new_root_token(&transaction).await?;
    changes::publish(&transaction, revision, &[Change::Tokens]).await?;
    transaction.commit().await?;
    Ok(token)
}

/// A token to make.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"name": "edge proxy", "role": "checker"}))]
pub struct NewToken {
    name: Option<String>,
    role: Role,
}

/// A product team's token.
#[derive(Serialize, ToSchema)]
pub struct Token {
    id: String,
    name: String,
    role: Role,
    created_at: Timestamp,
    /// Shown this once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
}

fn view(row: row::Model) -> Result<Token> {
    let (id, role) = (ids::TOKEN.show(row.id), db::from_json(&row.role)?);
    Ok(Token { id, name: row.name, role, created_at: db::time(row.created_at), secret: None })
}

pub async fn issue_token(tx: &Tx, product_id: i64, name: String, role: Role) -> Result<Token> {
    let secret = secrets::generate(PREFIX).expose_secret().to_owned();
    let (hash, created_at) = (Digest::of(&secret).0.into(), tx.now.micros());
    let row = row::Model { id: ids::next(), product_id, name, role: db::to_json(&role), hash, created_at };
    row.save(&tx.db).await?;
    tx.changed(Change::Tokens);
    Ok(Token { secret: Some(secret), ..view(row)? })
}

/// Create a token
///
/// The answer shows its secret, once.
#[utoipa::path(tag = "Access", request_body = NewToken, responses((status = 201, description = "The token", body = Token)))]
#[post("/v1/tokens")]
pub async fn create_token(write: Write) -> Result<HttpResponse> {
    let new: NewToken = write.json()?;
    let name = new.name.unwrap_or_else(|| "token".into());
    check_text("name", &name, 200)?;
    if new.role == Role::Metrics {
        write.access.require_root("make a metrics token, which sees every product's figures")?;
    }
    write.commit(async |tx| Ok(Reply::created(issue_token(tx, tx.product, name, new.role).await?))).await
}

/// List tokens
///
/// Newest first, without their secrets.
#[utoipa::path(tag = "Access", params(Paging), responses((status = 200, description = "A page of tokens", body = List<Token>)))]
#[get("/v1/tokens")]
pub async fn list_tokens(Viewer(access): Viewer, core: Data<Core>, paging: Query<Paging>) -> Result<Json<List<Token>>> {
    let select = row::Entity::find().filter(row::Column::ProductId.eq(access.product));
    paging.0.by_id(&core.db.reader, select, (row::Column::Id, ids::TOKEN), |row| row.id).await?.try_map(view).map(Json)
}

/// Revoke a token
///
/// It stops working at once.
#[utoipa::path(tag = "Access", responses((status = 204, description = "Revoked")))]
#[delete("/v1/tokens/{id}")]
pub async fn revoke_token(write: Write, id: Path<String>) -> Result<HttpResponse> {
    let revoke = async |tx: &Tx| {
        let token = row::Entity::delete_by_id(ids::TOKEN.parse(&id)?).filter(row::Column::ProductId.eq(tx.product));
        if token.exec(&tx.db).await?.rows_affected == 0 {
            return Err(ids::TOKEN.missing(&id));
        }
        tx.changed(Change::Tokens);
        Ok(Reply::done())
    };
    write.commit(revoke).await
}
