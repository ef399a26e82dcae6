//! Listing and pardoning the cooldowns and bans that the engine has imposed.

use actix_web::web::{Data, Json, Path};
use actix_web::{HttpResponse, delete, get};
use foldhash::HashSet;
use quota_engine::{Part, PenaltyKind, Subject, Timestamp};
use sea_orm::{
    ColumnTrait, ConnectionTrait, EntityTrait, QueryFilter, QueryOrder, QuerySelect, Select, sea_query::Expr,
};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_actix_web::service_config::ServiceConfig;

use crate::auth::{Reply, Tx, Viewer, Write};
use crate::cluster::Limiters;
use crate::ledger::Ledger;
use crate::ledger::penalty_row::{Column, Entity, Model};
use crate::platform::input::Query;
use crate::platform::list::{List, Paging};
use crate::platform::{Core, Result, db, ids};
use crate::{keys, tenants};

pub fn configure(config: &mut ServiceConfig) {
    config.service(list_penalties).service(pardon_penalty).service(list_tenant_penalties).service(pardon_tenant);
}

/// A cooldown or a ban in force. It falls on a key, a JWT's user or an anonymous address.
#[derive(Serialize, ToSchema)]
pub struct Penalty {
    id: String,
    kind: PenaltyKind,
    tenant: Option<String>,
    /// The first key of those that replaced one another. The penalty falls on them all.
    key: Option<String>,
    pub user: Option<String>,
    ip: Option<String>,
    strikes: i64,
    began_at: Timestamp,
    ends_at: Timestamp,
}

fn running(product: i64, now: Timestamp) -> Select<Entity> {
    Entity::in_force(now).filter(Column::ProductId.eq(product))
}

async fn views(core: &Core, product: i64, rows: List<Model>) -> Result<List<Penalty>> {
    let slugs = tenants::slugs(&core.db.reader, product, rows.data.iter().map(|row| row.tenant_id)).await?;
    rows.try_map(|row| {
        let part = row.subject()?.part;
        Ok(Penalty {
            id: ids::PENALTY.show(row.id),
            kind: db::from_json(&row.kind)?,
            tenant: slugs.get(&row.tenant_id).cloned(),
            key: if let Part::Key(lineage) = part { Some(ids::KEY.show(lineage)) } else { None },
            user: matches!(part, Part::User(_)).then(|| row.caller.clone()),
            ip: matches!(part, Part::Address(_)).then_some(row.caller),
            strikes: row.strikes,
            began_at: db::time(row.began_at),
            ends_at: db::time(row.ends_at),
        })
    })
}

/// A tenant's newest hundred.
pub async fn in_force(core: &Core, ledger: &Ledger, product: i64, tenant: i64) -> Result<Vec<Penalty>> {
    ledger.flush().await?;
    let newest =
        running(product, core.clock.now()).filter(Column::TenantId.eq(tenant)).order_by_desc(Column::Id).limit(100);
    Ok(views(core, product, List::whole(newest.all(&core.db.reader).await?)).await?.data)
}

/// Whether one of the tenant's keys is banned. Flush the ledger first.
pub async fn has_banned_key(tx: &Tx, tenant: i64) -> Result<bool> {
    let bans = running(tx.product, tx.now)
        .filter(Column::TenantId.eq(tenant))
        .filter(Column::Kind.eq(db::to_json(&PenaltyKind::Ban)));
    Ok(bans.filter(Column::Caller.eq("")).one(&tx.db).await?.is_some())
}

async fn list(
    core: &Core,
    ledger: &Ledger,
    product: i64,
    select: Select<Entity>,
    paging: Paging,
) -> Result<Json<List<Penalty>>> {
    ledger.flush().await?;
    views(core, product, paging.by_id(&core.db.reader, select, (Column::Id, ids::PENALTY), |row| row.id).await?)
        .await
        .map(Json)
}

async fn pardon(tx: &Tx, limiters: &Limiters, subjects: HashSet<Subject>, rows: Expr) -> Result<Reply> {
    let pardoned = Entity::update_many().col_expr(Column::PardonedAt, Expr::value(tx.now.micros()));
    pardoned
        .filter(Column::ProductId.eq(tx.product))
        .filter(Column::PardonedAt.is_null())
        .filter(rows)
        .exec(&tx.db)
        .await?;
    limiters
        .of(tx.product)
        .run(move |transaction| subjects.iter().for_each(|&subject| transaction.pardon(subject)))
        .await?;
    Ok(Reply::done())
}

/// The tenant, its keys, and the users that have been penalised.
async fn subjects_of(db: &impl ConnectionTrait, product: i64, tenant: i64) -> Result<HashSet<Subject>> {
    let lineages = keys::of_tenant(product, tenant).select_only().column(keys::row::Column::Lineage).distinct();
    let parts = lineages.into_tuple().all(db).await?.into_iter().map(Part::Key).chain([Part::Whole]);
    let mut subjects: HashSet<_> = parts.map(|part| Subject::new(product, tenant, part)).collect();
    let unpardoned = Entity::find().filter(Column::ProductId.eq(product)).filter(Column::PardonedAt.is_null());
    for row in unpardoned.filter(Column::TenantId.eq(tenant)).all(db).await? {
        subjects.insert(row.subject()?);
    }
    Ok(subjects)
}

/// List penalties
///
/// The cooldowns and bans in force, newest first.
#[utoipa::path(tag = "Penalties", params(Paging), responses((status = 200, description = "A page of penalties", body = List<Penalty>)))]
#[get("/v1/penalties")]
async fn list_penalties(
    Viewer(access): Viewer,
    core: Data<Core>,
    ledger: Data<Ledger>,
    paging: Query<Paging>,
) -> Result<Json<List<Penalty>>> {
    list(&core, &ledger, access.product, running(access.product, core.clock.now()), paging.0).await
}

/// List a tenant's penalties
///
/// The cooldowns and bans in force, newest first.
#[utoipa::path(tag = "Penalties", params(Paging), responses((status = 200, description = "A page of penalties", body = List<Penalty>)))]
#[get("/v1/tenants/{id}/penalties")]
async fn list_tenant_penalties(
    Viewer(access): Viewer,
    core: Data<Core>,
    ledger: Data<Ledger>,
    id: Path<String>,
    paging: Query<Paging>,
) -> Result<Json<List<Penalty>>> {
    let now = core.clock.now();
    let tenant = tenants::require(&core.db.reader, access.product, &id, now).await?;
    list(&core, &ledger, access.product, running(access.product, now).filter(Column::TenantId.eq(tenant.id)), paging.0)
        .await
}

/// Pardon a penalty
///
/// Clears the strikes and penalties of the key, user or address that it fell on.
#[utoipa::path(tag = "Penalties", responses((status = 204, description = "Pardoned")))]
#[delete("/v1/penalties/{id}")]
async fn pardon_penalty(
    write: Write,
    limiters: Data<Limiters>,
    ledger: Data<Ledger>,
    id: Path<String>,
) -> Result<HttpResponse> {
    ledger.flush().await?;
    let pardon_one = async |tx: &Tx| {
        let penalty = Entity::find_by_id(ids::PENALTY.parse(&id)?).filter(Column::ProductId.eq(tx.product));
        let row = penalty.one(&tx.db).await?.ok_or_else(|| ids::PENALTY.missing(&id))?;
        // A repeat must not lift a penalty that was earned since.
        if row.pardoned_at.is_some() {
            return Ok(Reply::done());
        }
        pardon(tx, &limiters, HashSet::from_iter([row.subject()?]), Column::Subject.eq(row.subject)).await
    };
    write.commit(pardon_one).await
}

/// Pardon a tenant
///
/// Clears the strikes and penalties of all its keys, and restores its reputation.
#[utoipa::path(tag = "Penalties", responses((status = 204, description = "Pardoned")))]
#[delete("/v1/tenants/{id}/penalties")]
async fn pardon_tenant(
    write: Write,
    limiters: Data<Limiters>,
    ledger: Data<Ledger>,
    id: Path<String>,
) -> Result<HttpResponse> {
    ledger.flush().await?;
    let pardon_all = async |tx: &Tx| {
        let tenant = tenants::require(&tx.db, tx.product, &id, tx.now).await?.id;
        pardon(tx, &limiters, subjects_of(&tx.db, tx.product, tenant).await?, Column::TenantId.eq(tenant)).await
    };
    write.commit(pardon_all).await
}
