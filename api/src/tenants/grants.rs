//! Extra allowance that expires.

use actix_web::web::{Data, Json, Path};
use actix_web::{HttpResponse, delete, get, post};
use quota_engine::{Algorithm, AlgorithmName, Invalid, Name, Override, Span, Timestamp};
use sea_orm::DbErr;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::record::{self, row};
use crate::auth::{Reply, Tx, Viewer, Write};
use crate::catalog::{Catalogs, check_quantity};
use crate::platform::input::check_count;
use crate::platform::list::List;
use crate::platform::{Core, Result, db, ids};

/// Each grant is looked at on each call.
const MAX_GRANTS: usize = 100;

/// Allowance to add to a limit of the tenant's plan.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"limit": "hourly", "amount": 500, "ttl": "24h"}))]
pub struct NewGrant {
    #[schema(value_type = String)]
    limit: Name,
    amount: u64,
    /// This or `ttl` is required for a rate limit. On a quota a grant ends with the period at the latest.
    expires_at: Option<Timestamp>,
    ttl: Option<Span>,
}

/// Raises one limit until it expires.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Grant {
    id: String,
    #[schema(value_type = String)]
    pub limit: Name,
    pub amount: u64,
    /// Null on a lifetime quota, if none was given.
    pub expires_at: Option<Timestamp>,
}

pub(super) fn live(tenant: &row::Model, now: Timestamp) -> Result<Vec<Grant>, DbErr> {
    let mut grants: Vec<Grant> = db::from_json(&tenant.grants)?;
    grants.retain(|grant| grant.expires_at.is_none_or(|end| now < end));
    Ok(grants)
}

/// Grant extra allowance
///
/// Raises one limit of the tenant's plan until the grant expires.
#[utoipa::path(tag = "Tenants", request_body = NewGrant, responses((status = 201, description = "The grant", body = Grant)))]
#[post("/v1/tenants/{id}/grants")]
pub async fn create_grant(write: Write, catalogs: Data<Catalogs>, id: Path<String>) -> Result<HttpResponse> {
    let NewGrant { limit: name, amount, expires_at, ttl } = write.json()?;
    check_quantity("amount", amount)?;
    Invalid::unless(amount > 0, "amount", "must be at least 1")?;
    Invalid::unless(expires_at.is_none() || ttl.is_none(), "ttl", "give either this or `expires_at`")?;
    let create = async |tx: &Tx| {
        let tenant = record::require_live(tx, &id).await?;
        let catalog = catalogs.get(tx.product)?;
        let unknown = || Invalid::new("limit", format!("the plan `{}` has no limit `{name}`", tenant.plan));
        let limit = catalog.plan(&tenant.plan)?.limit(&name).ok_or_else(unknown)?;
        let asked = expires_at.or(ttl.map(|ttl| tx.now + ttl));
        let end = match limit.rule.algorithm {
            // A grant that outlived the period would be spent again in the next.
            Algorithm::Quota { cycle, .. } => {
                tenant.calendar()?.period(cycle, tx.now).end.min(asked.unwrap_or(Timestamp::NEVER))
            }
            _ => asked.ok_or_else(|| Invalid::new("expires_at", "this or `ttl` is required for a rate limit"))?,
        };
        Invalid::unless(tx.now < end, "expires_at", "must be in the future")?;
        let mut grants = live(&tenant, tx.now)?;
        let expires_at = Some(end).filter(|&end| end != Timestamp::NEVER);
        grants.push(Grant { id: ids::GRANT.show(ids::next()), limit: name.clone(), amount, expires_at });
        check_count("grants", grants.len(), MAX_GRANTS)?;
        if matches!(limit.spec.algorithm, AlgorithmName::SlidingLog | AlgorithmName::Concurrency) {
            let total = grants.iter().filter(|grant| grant.limit == name).map(|grant| grant.amount).sum::<u64>();
            let raised = Override { limit: Some(limit.spec.limit + total), ..Override::default() };
            limit.spec.check_override(raised).map_err(|error| Invalid::new("amount", format!("the raised {error}")))?;
        }
        row::Model { grants: db::to_json(&grants), ..tenant }.store(tx).await?;
        Ok(Reply::created(grants.last()))
    };
    write.commit(create).await
}

/// List a tenant's grants
///
/// Those in force.
#[utoipa::path(tag = "Tenants", responses((status = 200, description = "The grants", body = List<Grant>)))]
#[get("/v1/tenants/{id}/grants")]
pub async fn list_grants(Viewer(access): Viewer, core: Data<Core>, id: Path<String>) -> Result<Json<List<Grant>>> {
    let now = core.clock.now();
    Ok(Json(List::whole(live(&record::require(&core.db.reader, access.product, &id, now).await?, now)?)))
}

/// Withdraw a grant
///
/// What was used under it stays used.
#[utoipa::path(tag = "Tenants", responses((status = 204, description = "Withdrawn")))]
#[delete("/v1/tenants/{id}/grants/{grant}")]
pub async fn delete_grant(write: Write, path: Path<(String, String)>) -> Result<HttpResponse> {
    let (id, grant) = path.into_inner();
    let withdraw = async |tx: &Tx| {
        let tenant = record::require_live(tx, &id).await?;
        let mut grants = live(&tenant, tx.now)?;
        grants.remove(grants.iter().position(|other| other.id == grant).ok_or_else(|| ids::GRANT.missing(&grant))?);
        row::Model { grants: db::to_json(&grants), ..tenant }.store(tx).await?;
        Ok(Reply::done())
    };
    write.commit(withdraw).await
}
