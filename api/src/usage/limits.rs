//! Where a tenant's limits stand and why, and resetting one.

use std::net::IpAddr;
use std::sync::Arc;

use actix_web::web::{Data, Json, Path};
use actix_web::{HttpRequest, HttpResponse, get, post};
use quota_engine::{
    AlgorithmName, Call, Factor, KeyTerms, LimitExplanation, Mode, Name, Origin, Override, Scope, Span, Timestamp,
};
use sea_orm::{ColumnTrait, Condition, ConnectionTrait, QueryFilter, QueryOrder, QuerySelect};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::auth::{Reply, Tx, Viewer, Write};
use crate::catalog::Catalogs;
use crate::cluster::Limiters;
use crate::keys::{self, ActiveKey};
use crate::ledger::Ledger;
use crate::load::Loads;
use crate::penalties::{self, Penalty};
use crate::platform::input::Query;
use crate::platform::{Core, Problem, Result, ids, service};
use crate::tenants::{self, ActiveTenant};

/// Where no key is named, a report looks at this many of the newest.
const KEYS_EXPLAINED: u64 = 100;
const KEYS_RESET_AT_ONCE: u64 = 10_000;

/// Whose counters are meant, for limits that are not the whole tenant's.
#[derive(Default, Deserialize, IntoParams, ToSchema)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[schema(example = json!({"user": "user-17"}))]
pub struct Whose {
    /// A key's id. Without one, a report shows the key that has used most, and a reset applies to every key.
    pub key: Option<String>,
    /// For limits `per` `user`.
    pub user: Option<String>,
    /// For limits `per` `ip`.
    #[param(value_type = Option<String>)]
    #[schema(value_type = Option<String>)]
    pub ip: Option<IpAddr>,
}

/// Where a tenant stands.
#[derive(Serialize, ToSchema)]
pub struct Limits {
    plan: String,
    suspended: bool,
    limits: Vec<LimitReport>,
    /// The product's load; null with no fresh signal.
    load: Option<Factor>,
    load_factor: Factor,
    reputation_factor: Factor,
    /// When strikes stop weighing on the reputation.
    reputation_recovers_at: Option<Timestamp>,
    strikes: Vec<Strike>,
    /// Those in force.
    pub penalties: Vec<Penalty>,
}

/// A strike that still counts.
#[derive(Serialize, ToSchema)]
pub struct Strike {
    key: Option<String>,
    expires_at: Timestamp,
}

/// One limit, from the plan's value to what is left. Sizes are capacities: a bucket's `burst`, if it has one.
#[derive(Serialize, ToSchema)]
pub struct LimitReport {
    #[schema(value_type = String)]
    name: Name,
    algorithm: AlgorithmName,
    meter: String,
    per: Scope,
    mode: Mode,
    period: Option<String>,
    /// The key whose counter this is.
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<String>,
    /// As the plan writes it.
    plan_value: u64,
    #[serde(rename = "override")]
    overridden: Option<Override>,
    granted: u64,
    /// When the first of those grants ends.
    grant_ends_at: Option<Timestamp>,
    /// With the override and grants.
    base: u64,
    /// With both factors too. This is enforced.
    limit: u64,
    /// What comes back per period, with both factors.
    rate: u64,
    /// Open holds included.
    used: u64,
    held: u64,
    remaining: u64,
    /// Until it is whole again or, for a quota, until its period ends. Null if that is never.
    reset_ms: Option<u64>,
}

/// The calls that stand for the tenant's counters: one without a key, and one for each key meant.
async fn callers(
    request: &HttpRequest,
    db: &impl ConnectionTrait,
    tenant: &ActiveTenant,
    whose: &Whose,
    most_keys: u64,
) -> Result<Vec<Call>> {
    use keys::row::Column::{Id, RevokedAt};
    let (account, now) = (&tenant.account, service::<Core>(request).clock.now());
    let catalog = service::<Catalogs>(request).get(account.product)?;
    let keyless = Call {
        user: whose.user.as_deref().map(Into::into),
        address: whose.ip,
        load: service::<Loads>(request).current(&catalog, now),
        ..Call::new(catalog.plan(&tenant.plan)?.policy.clone(), account.clone())
    };
    let meant = match &whose.key {
        Some(id) => Condition::all().add(Id.eq(ids::KEY.parse(id)?)),
        None => Condition::all().add(RevokedAt.is_null()),
    };
    let rows = keys::of_tenant(account.product, account.tenant)
        .filter(meant)
        .order_by_desc(Id)
        .limit(most_keys)
        .all(db)
        .await?;
    if let Some(id) = whose.key.as_ref().filter(|_| rows.is_empty()) {
        return Err(ids::KEY.missing(id));
    }
    let with_key = |row| Ok(Call { key: Some(ActiveKey::new(row)?.terms), ..keyless.clone() });
    rows.iter().map(with_key).chain(whose.key.is_none().then(|| Ok(keyless.clone()))).collect()
}

fn limit_report(
    explained: LimitExplanation,
    key: Option<&Arc<KeyTerms>>,
    tenant: &ActiveTenant,
    now: Timestamp,
) -> LimitReport {
    let LimitExplanation { limit, overridden, granted, base, effective, used, held, reset } = explained;
    let grants = tenant.account.grants.iter().filter(|grant| granted > 0 && grant.limit == limit.spec.name);
    LimitReport {
        name: limit.spec.name.clone(),
        algorithm: limit.spec.algorithm,
        meter: limit.meter().into(),
        per: limit.scope,
        mode: limit.spec.mode.unwrap_or(Mode::Enforce),
        period: limit.spec.period.clone(),
        key: key.filter(|_| limit.scope == Scope::Key).map(|key| ids::KEY.show(key.id)),
        plan_value: limit.rule.capacity,
        overridden,
        granted,
        grant_ends_at: grants.map(|grant| grant.expires_at).filter(|&end| now < end && end != Timestamp::NEVER).min(),
        base: base.capacity,
        limit: effective.capacity,
        rate: effective.limit,
        used,
        held,
        remaining: effective.capacity.saturating_sub(used),
        reset_ms: reset.map(Span::millis_rounded_up),
    }
}

pub async fn limits_of(request: &HttpRequest, tenant: &ActiveTenant, whose: &Whose) -> Result<Json<Limits>> {
    let core = service::<Core>(request);
    let calls = Arc::new(callers(request, &core.db.reader, tenant, whose, KEYS_EXPLAINED).await?);
    let asked = calls.clone();
    let explanations: Vec<_> = service::<Limiters>(request)
        .of(tenant.account.product)
        .run(move |transaction| asked.iter().map(|call| transaction.explain(call)).collect())
        .await?;
    let (now, first) = (core.clock.now(), &explanations[0]);
    let mut report = Limits {
        plan: tenant.plan.to_string(),
        suspended: tenant.suspended,
        limits: Vec::new(),
        load: calls[0].load,
        load_factor: first.load_factor,
        reputation_factor: first.reputation_factor,
        reputation_recovers_at: first.reputation_recovers_at,
        strikes: Vec::new(),
        penalties: penalties::in_force(core, service::<Ledger>(request), tenant.account.product, tenant.account.tenant)
            .await?,
    };
    let mut own_limits = Vec::new();
    for (call, explanation) in calls.iter().zip(explanations) {
        let key = || call.key.as_ref().map(|key| ids::KEY.show(key.id));
        report.strikes.extend(explanation.strikes.into_iter().map(|expires_at| Strike { key: key(), expires_at }));
        // A product's limits count other tenants' calls too, so they are no part of one tenant's report.
        for explained in explanation.limits.into_iter().filter(|explained| explained.limit.origin != Origin::Product) {
            let (origin, limit) = (explained.limit.origin, limit_report(explained, call.key.as_ref(), tenant, now));
            match report.limits.iter_mut().find(|other| other.name == limit.name) {
                _ if origin == Origin::Key => own_limits.push(limit),
                Some(other) if other.used < limit.used => *other = limit,
                Some(_) => {}
                None => report.limits.push(limit),
            }
        }
    }
    report.limits.append(&mut own_limits);
    Ok(Json(report))
}

/// Get a tenant's limits
///
/// Live, and it spends nothing. It explains each figure: the plan's value, overrides, grants, factors, use and strikes.
#[utoipa::path(tag = "Usage", params(Whose), responses((status = 200, description = "The limits", body = Limits)))]
#[get("/v1/tenants/{id}/limits")]
pub async fn get_tenant_limits(
    Viewer(access): Viewer,
    request: HttpRequest,
    core: Data<Core>,
    id: Path<String>,
    Query(whose): Query<Whose>,
) -> Result<Json<Limits>> {
    let now = core.clock.now();
    let tenant = ActiveTenant::new(tenants::require(&core.db.reader, access.product, &id, now).await?, now)?;
    limits_of(&request, &tenant, &whose).await
}

/// Reset a limit
///
/// Gives the tenant the whole of one limit again. What it used stays in the usage report.
#[utoipa::path(tag = "Usage", request_body = Whose, responses((status = 204, description = "Reset")))]
#[post("/v1/tenants/{id}/limits/{name}/reset")]
pub async fn reset_limit(
    write: Write,
    request: HttpRequest,
    limiters: Data<Limiters>,
    path: Path<(String, String)>,
) -> Result<HttpResponse> {
    let ((id, name), whose): (_, Whose) = (path.into_inner(), write.json()?);
    let reset = async |tx: &Tx| {
        let tenant = ActiveTenant::new(tenants::require_live(tx, &id).await?, tx.now)?;
        let mut targets = Vec::new();
        for call in callers(&request, &tx.db, &tenant, &whose, KEYS_RESET_AT_ONCE).await? {
            let named = call.limits().filter(|limit| limit.origin != Origin::Product && limit.spec.name == name);
            targets.extend(named.map(|limit| (call.clone(), limit.clone())));
        }
        if targets.is_empty() {
            return Err(Problem::not_found("limit", &name));
        }
        limiters
            .of(tx.product)
            .run(move |transaction| targets.iter().for_each(|(call, limit)| transaction.reset(call, limit)))
            .await?;
        Ok(Reply::done())
    };
    write.commit(reset).await
}
