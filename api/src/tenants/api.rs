use actix_web::web::{Data, Json, Path};
use actix_web::{HttpResponse, delete, get, patch, post, put};
use quota_engine::Cycle;
use sea_orm::{ColumnTrait, Condition, QueryFilter};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

use super::record::{self, Tenant, TenantFields, row};
use crate::auth::{Reply, Tx, Viewer, Write};
use crate::catalog::Catalogs;
use crate::platform::input::Query;
use crate::platform::list::{List, Paging};
use crate::platform::{Core, Result};

/// Create or change a tenant
///
/// On an existing tenant, omitted fields, its age and its usage are kept, and another plan, zone or anchor is a 409.
#[utoipa::path(tag = "Tenants", request_body = TenantFields, responses(
    (status = 200, description = "Changed", body = Tenant), (status = 201, description = "Created", body = Tenant)))]
#[put("/v1/tenants/{id}")]
pub async fn put_tenant(write: Write, catalogs: Data<Catalogs>, id: Path<String>) -> Result<HttpResponse> {
    let changes = write.json()?;
    let put = async |tx: &Tx| {
        let existing = record::find(&tx.db, tx.product, &[&id], tx.now).await?.remove(id.as_str());
        let tenant = record::put(&*catalogs.get(tx.product)?, &id, existing.as_ref(), &changes, tx.now)?;
        tenant.store(tx).await?;
        Ok(Reply::put(existing.is_none(), tenant.view(tx.now)?))
    };
    write.commit(put).await
}

/// Change a tenant
///
/// Each field given replaces the old value. `{"suspended": true}` suspends it.
#[utoipa::path(tag = "Tenants", request_body(content = TenantFields, example = json!({"suspended": true})),
    responses((status = 200, description = "The tenant", body = Tenant)))]
#[patch("/v1/tenants/{id}")]
pub async fn update_tenant(write: Write, catalogs: Data<Catalogs>, id: Path<String>) -> Result<HttpResponse> {
    let changes = write.json()?;
    let update = async |tx: &Tx| {
        let existing = record::require_live(tx, &id).await?;
        let tenant = record::put(&*catalogs.get(tx.product)?, &id, Some(&existing), &changes, tx.now)?;
        tenant.store(tx).await?;
        Ok(Reply::ok(tenant.view(tx.now)?))
    };
    write.commit(update).await
}

/// Get a tenant
///
/// With the bounds of its current billing period.
#[utoipa::path(tag = "Tenants", responses((status = 200, description = "The tenant", body = Tenant)))]
#[get("/v1/tenants/{id}")]
pub async fn get_tenant(Viewer(access): Viewer, core: Data<Core>, id: Path<String>) -> Result<Json<Tenant>> {
    let now = core.clock.now();
    record::require(&core.db.reader, access.product, &id, now).await?.view(now).map(Json)
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct TenantFilter {
    /// Only tenants on this plan.
    plan: Option<String>,
    /// Archived tenants in place of live ones.
    archived: Option<bool>,
    /// Items per page, from 1 to 1,000. The default is 100.
    limit: Option<u64>,
    /// The `next_cursor` of the page before.
    cursor: Option<String>,
}

/// List tenants
///
/// By id.
#[utoipa::path(tag = "Tenants", params(TenantFilter), responses((status = 200, description = "A page of tenants", body = List<Tenant>)))]
#[get("/v1/tenants")]
pub async fn list_tenants(
    Viewer(access): Viewer,
    core: Data<Core>,
    Query(filter): Query<TenantFilter>,
) -> Result<Json<List<Tenant>>> {
    use row::Column::{ArchivedAt, NextPlan, NextPlanAt, Plan, Slug};
    let now = core.clock.now();
    let mut select = record::of(access.product).filter(if filter.archived == Some(true) {
        ArchivedAt.is_not_null()
    } else {
        ArchivedAt.is_null()
    });
    if let Some(plan) = filter.plan {
        let not_moved = Condition::any().add(NextPlanAt.is_null()).add(NextPlanAt.gt(now.micros()));
        let moved = Condition::all().add(NextPlan.eq(&plan)).add(NextPlanAt.lte(now.micros()));
        select = select.filter(Condition::any().add(Condition::all().add(Plan.eq(plan)).add(not_moved)).add(moved));
    }
    let page = Paging { limit: filter.limit, cursor: filter.cursor }
        .by_name(&core.db.reader, select, Slug, |row| &row.slug)
        .await?;
    page.try_map(|row| row.with_due_plan(now).view(now)).map(Json)
}

/// Archive a tenant
///
/// Its credentials stop working, and its usage stays. A `PUT` brings it back.
#[utoipa::path(tag = "Tenants", responses((status = 204, description = "Archived")))]
#[delete("/v1/tenants/{id}")]
pub async fn archive_tenant(write: Write, id: Path<String>) -> Result<HttpResponse> {
    let archive = async |tx: &Tx| {
        let mut tenant = record::require(&tx.db, tx.product, &id, tx.now).await?;
        tenant.archived_at.get_or_insert(tx.now.micros());
        tenant.store(tx).await?;
        Ok(Reply::done())
    };
    write.commit(archive).await
}

/// A move to another plan.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"plan": "enterprise", "effective": "now"}))]
pub struct PlanChange {
    plan: String,
    #[serde(default)]
    effective: Effective,
}

/// When a change applies.
#[derive(Default, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Effective {
    #[default]
    Now,
    PeriodEnd,
}

/// Change a tenant's plan
///
/// What it has used carries over. This replaces any change that is scheduled; naming the current plan only cancels that.
#[utoipa::path(tag = "Tenants", request_body = PlanChange, responses((status = 200, description = "The tenant", body = Tenant)))]
#[post("/v1/tenants/{id}/plan-changes")]
pub async fn change_plan(write: Write, catalogs: Data<Catalogs>, id: Path<String>) -> Result<HttpResponse> {
    let PlanChange { plan, effective } = write.json()?;
    let change = async |tx: &Tx| {
        let mut tenant = record::require_live(tx, &id).await?;
        (tenant.next_plan, tenant.next_plan_at) = (None, None);
        if plan != tenant.plan {
            catalogs.get(tx.product)?.open_plan("plan", &plan)?;
            let at = match effective {
                Effective::Now => tx.now,
                Effective::PeriodEnd => tenant.calendar()?.period(Cycle::Billing, tx.now).end,
            };
            (tenant.next_plan, tenant.next_plan_at) = (Some(plan), Some(at.micros()));
        }
        let tenant = tenant.with_due_plan(tx.now);
        tenant.store(tx).await?;
        Ok(Reply::ok(tenant.view(tx.now)?))
    };
    write.commit(change).await
}
