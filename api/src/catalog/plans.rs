use std::collections::BTreeMap;

use actix_web::web::{Data, Json, Path};
use actix_web::{HttpResponse, delete, get, patch, put};
use quota_engine::{Adaptive, Invalid, LimitSpec, Name, Penalties, Policy, Reputation, Timestamp, check_name};
use sea_orm::{ColumnTrait, ConnectionTrait, DbErr, EntityTrait, QueryFilter, Select};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Catalog;
use crate::auth::{Reply, Tx, Viewer, Write};
use crate::platform::db::{self, Row, table};
use crate::platform::input::{self, Query, check_id, check_text};
use crate::platform::list::{List, Paging};
use crate::platform::{Core, Problem, Result, ids};

table!(mod row = "plans" {
    #[sea_orm(primary_key, auto_increment = false)]
    pub product_id: i64,
    #[sea_orm(primary_key, auto_increment = false)]
    pub slug: String,
    #[sea_orm(primary_key, auto_increment = false)]
    pub version: i64,
    pub spec: String,
    pub current: bool,
    pub archived: bool,
    pub created_at: i64,
});

/// A plan as it is written. An absent section is off.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"name": "Pro", "tier": "paid", "limits": [
    {"name": "burst", "algorithm": "token_bucket", "limit": 100, "period": "1s", "burst": 200},
    {"name": "monthly", "algorithm": "quota", "limit": 100000, "period": "billing"}]}))]
pub struct PlanSpec {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    /// A label by which the product's limits pick plans.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub tier: Option<Name>,
    pub limits: Vec<LimitSpec>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    adaptive: Option<Adaptive>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    reputation: Option<Reputation>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    penalties: Option<Penalties>,
}

impl PlanSpec {
    pub(super) fn policy(&self) -> Result<Policy, Invalid> {
        self.name.iter().try_for_each(|name| check_text("name", name, 200))?;
        self.tier.iter().try_for_each(|tier| check_name("tier", tier))?;
        Policy::new(&self.limits, self.adaptive.clone(), self.reputation.clone(), self.penalties.clone())
    }
}

/// One version of a plan.
#[derive(Serialize, ToSchema)]
pub struct Plan {
    pub id: String,
    version: i64,
    #[serde(flatten)]
    pub spec: PlanSpec,
    /// An archived plan keeps its tenants and takes no new ones.
    pub archived: bool,
    created_at: Timestamp,
}

fn view(row: row::Model) -> Result<Plan> {
    let (spec, created_at) = (db::from_json(&row.spec)?, db::time(row.created_at));
    Ok(Plan { id: row.slug, version: row.version, spec, archived: row.archived, created_at })
}

fn versions(product: i64) -> Select<row::Entity> {
    row::Entity::find().filter(row::Column::ProductId.eq(product))
}

fn current(product: i64) -> Select<row::Entity> {
    versions(product).filter(row::Column::Current.eq(true))
}

async fn find(db: &impl ConnectionTrait, product: i64, id: &str) -> Result<Option<row::Model>, DbErr> {
    current(product).filter(row::Column::Slug.eq(id)).one(db).await
}

async fn require(db: &impl ConnectionTrait, product: i64, id: &str) -> Result<row::Model> {
    find(db, product, id).await?.ok_or_else(|| Problem::not_found("plan", id))
}

pub(super) async fn all(db: &impl ConnectionTrait, product: i64) -> Result<Vec<Plan>> {
    current(product).all(db).await?.into_iter().map(view).collect()
}

async fn add_version(tx: &Tx, product_id: i64, id: &str, spec: &PlanSpec) -> Result<row::Model> {
    let mut version = 1;
    if let Some(previous) = find(&tx.db, product_id, id).await? {
        version += previous.version;
        row::Model { current: false, ..previous }.save(&tx.db).await?;
    }
    let (slug, spec, created_at) = (id.into(), db::to_json(spec), tx.now.micros());
    let row = row::Model { product_id, slug, version, spec, current: true, archived: false, created_at };
    row.save(&tx.db).await?;
    Ok(row)
}

pub(super) async fn add_starters(tx: &Tx, product: i64) -> Result<()> {
    for (id, spec) in db::from_json::<BTreeMap<String, PlanSpec>>(include_str!("starter_plans.json"))? {
        add_version(tx, product, &id, &spec).await?;
    }
    Ok(())
}

async fn publish(tx: &Tx, id: &str, spec: &PlanSpec) -> Result<Reply> {
    spec.policy()?;
    Catalog::load(&tx.db, tx.product).await?.check_references(&spec.limits)?;
    let row = add_version(tx, tx.product, id, spec).await?;
    Catalog::verify(tx, tx.product).await?;
    Ok(Reply::put(row.version == 1, view(row)?))
}

/// Create or replace a plan
///
/// Each call makes a new version. Its limits apply at once, and keep what was used.
#[utoipa::path(tag = "Plans", request_body = PlanSpec, responses(
    (status = 200, description = "A new version", body = Plan), (status = 201, description = "Created", body = Plan)))]
#[put("/v1/plans/{id}")]
pub async fn put_plan(write: Write, id: Path<String>) -> Result<HttpResponse> {
    check_id("id", &id)?;
    let spec = write.json()?;
    write.commit(async |tx| publish(tx, &id, &spec).await).await
}

/// Change a plan
///
/// Makes a new version in which each field given replaces the old value. Null turns a section off.
#[utoipa::path(tag = "Plans", request_body(content = Object, example = json!({"name": "Pro 2027", "penalties": null})),
    responses((status = 200, description = "The new version", body = Plan)))]
#[patch("/v1/plans/{id}")]
pub async fn update_plan(write: Write, id: Path<String>) -> Result<HttpResponse> {
    let changes = write.json()?;
    let update = async |tx: &Tx| {
        let plan = view(require(&tx.db, tx.product, &id).await?)?;
        if plan.archived {
            return Err(Problem::conflict("the plan is archived; a PUT brings it back"));
        }
        publish(tx, &id, &input::overlay(&plan.spec, &changes)?).await
    };
    write.commit(update).await
}

/// Get a plan
///
/// Its current version.
#[utoipa::path(tag = "Plans", responses((status = 200, description = "The plan", body = Plan)))]
#[get("/v1/plans/{id}")]
pub async fn get_plan(Viewer(access): Viewer, core: Data<Core>, id: Path<String>) -> Result<Json<Plan>> {
    view(require(&core.db.reader, access.product, &id).await?).map(Json)
}

/// List plans
///
/// The current version of each, by id.
#[utoipa::path(tag = "Plans", params(Paging), responses((status = 200, description = "A page of plans", body = List<Plan>)))]
#[get("/v1/plans")]
pub async fn list_plans(Viewer(access): Viewer, core: Data<Core>, paging: Query<Paging>) -> Result<Json<List<Plan>>> {
    paging
        .0
        .by_name(&core.db.reader, current(access.product), row::Column::Slug, |row| &row.slug)
        .await?
        .try_map(view)
        .map(Json)
}

/// List a plan's versions
///
/// Newest first.
#[utoipa::path(tag = "Plans", params(Paging), responses((status = 200, description = "A page of versions", body = List<Plan>)))]
#[get("/v1/plans/{id}/versions")]
pub async fn list_plan_versions(
    Viewer(access): Viewer,
    core: Data<Core>,
    id: Path<String>,
    paging: Query<Paging>,
) -> Result<Json<List<Plan>>> {
    require(&core.db.reader, access.product, &id).await?;
    let select = versions(access.product).filter(row::Column::Slug.eq(id.as_str()));
    paging
        .0
        .by_id(&core.db.reader, select, (row::Column::Version, ids::VERSION), |row| row.version)
        .await?
        .try_map(view)
        .map(Json)
}

/// Archive a plan
///
/// Its tenants stay on it, and no other can join. A `PUT` brings it back.
#[utoipa::path(tag = "Plans", responses((status = 204, description = "Archived")))]
#[delete("/v1/plans/{id}")]
pub async fn archive_plan(write: Write, id: Path<String>) -> Result<HttpResponse> {
    let archive = async |tx: &Tx| {
        row::Model { archived: true, ..require(&tx.db, tx.product, &id).await? }.save(&tx.db).await?;
        Catalog::verify(tx, tx.product).await?;
        Ok(Reply::done())
    };
    write.commit(archive).await
}
