use actix_web::web::{Data, Json, Path};
use actix_web::{HttpResponse, delete, get, patch, post};
use quota_engine::Span;
use sea_orm::ConnectionTrait;
use serde::Deserialize;
use utoipa::ToSchema;

use super::Keys;
use super::record::{self, Key, KeyFields, row};
use crate::auth::{Reply, Tx, Viewer, Write};
use crate::catalog::Catalogs;
use crate::platform::input::{self, Query};
use crate::platform::list::{List, Paging};
use crate::platform::{Core, Result, db, ids};
use crate::tenants;

/// How to rotate a key.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"overlap": "24h"}))]
pub struct Rotation {
    /// How long the old secret keeps working. Absent or `0s`, it stops at once.
    #[serde(default, deserialize_with = "span_or_zero")]
    pub overlap: Option<Span>,
}

fn span_or_zero<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<Span>, D::Error> {
    let text = Option::<String>::deserialize(deserializer)?;
    let above_zero = |text: &String| !humantime::parse_duration(text).is_ok_and(|duration| duration.is_zero());
    text.filter(above_zero).map(|text| text.parse().map_err(serde::de::Error::custom)).transpose()
}

/// A key, and its tenant's id.
async fn with_tenant(db: &impl ConnectionTrait, product: i64, id: &str) -> Result<(row::Model, String)> {
    let key = record::require(db, product, id).await?;
    let tenant = tenants::slugs(db, product, [key.tenant_id].into_iter()).await?.remove(&key.tenant_id);
    Ok((key, tenant.unwrap_or_default()))
}

pub async fn list(
    core: &Core,
    keys: &Keys,
    product: i64,
    (tenant, slug): (i64, &str),
    paging: &Paging,
) -> Result<Json<List<Key>>> {
    keys.save_last_use().await?;
    let page = paging
        .by_id(&core.db.reader, record::of_tenant(product, tenant), (row::Column::Id, ids::KEY), |row| row.id)
        .await?;
    page.try_map(|row| row.view(slug)).map(Json)
}

/// Create a key
///
/// The answer shows its secret, once.
#[utoipa::path(tag = "Keys", request_body = KeyFields, responses((status = 201, description = "The key", body = Key)))]
#[post("/v1/tenants/{id}/keys")]
pub async fn create_key(write: Write, catalogs: Data<Catalogs>, id: Path<String>) -> Result<HttpResponse> {
    let fields = write.json()?;
    let create = async |tx: &Tx| {
        let tenant = tenants::require_live(tx, &id).await?;
        Ok(Reply::created(record::create(tx, &*catalogs.get(tx.product)?, (tenant.id, &id), &fields, None).await?))
    };
    write.commit(create).await
}

/// List a tenant's keys
///
/// Newest first, revoked ones too, without their secrets.
#[utoipa::path(tag = "Keys", params(Paging), responses((status = 200, description = "A page of keys", body = List<Key>)))]
#[get("/v1/tenants/{id}/keys")]
pub async fn list_keys(
    Viewer(access): Viewer,
    core: Data<Core>,
    keys: Data<Keys>,
    id: Path<String>,
    paging: Query<Paging>,
) -> Result<Json<List<Key>>> {
    let tenant = tenants::require(&core.db.reader, access.product, &id, core.clock.now()).await?;
    list(&core, &keys, access.product, (tenant.id, &id), &paging.0).await
}

/// Get a key
///
/// Without its secret.
#[utoipa::path(tag = "Keys", responses((status = 200, description = "The key", body = Key)))]
#[get("/v1/keys/{id}")]
pub async fn get_key(
    Viewer(access): Viewer,
    core: Data<Core>,
    keys: Data<Keys>,
    id: Path<String>,
) -> Result<Json<Key>> {
    keys.save_last_use().await?;
    let (key, tenant) = with_tenant(&core.db.reader, access.product, &id).await?;
    key.view(&tenant).map(Json)
}

/// Change a key
///
/// Each field given replaces the old value. `{"disabled": true}` disables it.
#[utoipa::path(tag = "Keys", request_body(content = KeyFields, example = json!({"disabled": true})),
    responses((status = 200, description = "The key", body = Key)))]
#[patch("/v1/keys/{id}")]
pub async fn update_key(write: Write, catalogs: Data<Catalogs>, id: Path<String>) -> Result<HttpResponse> {
    let changes: serde_json::Map<_, _> = write.json()?;
    let update = async |tx: &Tx| {
        let (key, tenant) = with_tenant(&tx.db, tx.product, &id).await?;
        // Only what changes is checked, so that a key whose route is gone can still be disabled.
        input::overlay(&KeyFields::default(), &changes)?.check(&*catalogs.get(tx.product)?)?;
        let key = row::Model { terms: db::to_json(&input::overlay(&key.fields()?, &changes)?), ..key };
        key.store(tx).await?;
        Ok(Reply::ok(key.view(&tenant)?))
    };
    write.commit(update).await
}

/// Rotate a key
///
/// The new key has the same terms, and both draw on the same allowance.
#[utoipa::path(tag = "Keys", request_body = Rotation, responses((status = 201, description = "The new key", body = Key)))]
#[post("/v1/keys/{id}/rotate")]
pub async fn rotate_key(write: Write, id: Path<String>) -> Result<HttpResponse> {
    let Rotation { overlap } = write.json()?;
    let rotate = async |tx: &Tx| {
        let (key, tenant) = with_tenant(&tx.db, tx.product, &id).await?;
        Ok(Reply::created(key.rotate(tx, &tenant, overlap).await?))
    };
    write.commit(rotate).await
}

/// Revoke a key
///
/// It stops working at once, and so do the JWTs that it was traded for.
#[utoipa::path(tag = "Keys", responses((status = 204, description = "Revoked")))]
#[delete("/v1/keys/{id}")]
pub async fn revoke_key(write: Write, id: Path<String>) -> Result<HttpResponse> {
    let revoke = async |tx: &Tx| {
        record::require(&tx.db, tx.product, &id).await?.revoke(tx, tx.now).await?;
        Ok(Reply::done())
    };
    write.commit(revoke).await
}
