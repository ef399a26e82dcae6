use actix_web::get;
use actix_web::web::{Data, Json};
use quota_engine::Timestamp;
use sea_orm::{ColumnTrait, DatabaseTransaction, DbErr, EntityTrait, QueryFilter};
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::{Tx, Viewer};
use crate::catalog;
use crate::platform::db::{self, Row, table};
use crate::platform::input::{self, Query};
use crate::platform::list::{List, Paging};
use crate::platform::{Core, Result, ids, installation};

const MAX_KEPT_BODY: usize = 64 << 10;

table!(mod row = "audit_log" {
    #[sea_orm(primary_key, auto_increment = false)]
    pub id: i64,
    pub product_id: i64,
    pub actor: String,
    pub method: String,
    pub path: String,
    pub body: Option<String>,
    pub made_at: i64,
});

/// One change that was made.
#[derive(Serialize, ToSchema)]
pub struct AuditEntry {
    id: String,
    /// `root`, a token's id, a key's id, `command line`, or `issuer:ID` for a tenant provisioned at first use.
    actor: String,
    #[schema(example = "PUT")]
    method: String,
    #[schema(example = "/v1/plans/pro")]
    path: String,
    /// What was sent. Null for imports, which hold key hashes, and above 64 KiB.
    body: Option<Value>,
    at: Timestamp,
}

pub(super) async fn record(tx: &Tx, actor: String, method: &str, path: &str, body: &[u8]) -> Result<(), DbErr> {
    let kept = body.len() <= MAX_KEPT_BODY;
    let body = kept.then(|| input::json::<Value>(body).ok()).flatten().map(|body| body.to_string());
    let (method, path) = (method.into(), path.into());
    row::Model { id: ids::next(), product_id: tx.product, actor, method, path, body, made_at: tx.now.micros() }
        .save(&tx.db)
        .await
}

/// The command line has no server, and so no [`Tx`].
pub(super) async fn record_new_root_token(db: &DatabaseTransaction) -> Result<(), DbErr> {
    let made_at = installation::read(db).await?.test_now.unwrap_or_else(|| Timestamp::system().micros());
    let (actor, method, path) = ("command line".into(), "PUT".into(), "root token".into());
    let product_id = catalog::default_product(db).await?;
    row::Model { id: ids::next(), product_id, actor, method, path, body: None, made_at }.save(db).await
}

/// List the audit log
///
/// Every change to the product, newest first.
#[utoipa::path(tag = "Access", params(Paging), responses((status = 200, description = "A page of changes", body = List<AuditEntry>)))]
#[get("/v1/audit-log")]
pub async fn list_audit_log(
    Viewer(access): Viewer,
    core: Data<Core>,
    paging: Query<Paging>,
) -> Result<Json<List<AuditEntry>>> {
    let mut select = row::Entity::find().filter(row::Column::ProductId.eq(access.product));
    if !access.is_root() {
        // Root creates products as an admin of `default`, whose team has no business knowing of them.
        select = select.filter(row::Column::Path.ne("/v1/products"));
    }
    let page = paging.0.by_id(&core.db.reader, select, (row::Column::Id, ids::AUDIT_ENTRY), |row| row.id).await?;
    let entry = |row: row::Model| {
        let (id, body) = (ids::AUDIT_ENTRY.show(row.id), row.body.as_deref().map(db::from_json).transpose()?);
        Ok(AuditEntry { id, actor: row.actor, method: row.method, path: row.path, body, at: db::time(row.made_at) })
    };
    page.try_map(entry).map(Json)
}
