use std::collections::BTreeMap;

use actix_web::web::{Data, Json, Payload};
use actix_web::{HttpRequest, HttpResponse, delete, get, put};
use quota_engine::{Factor, Invalid, Span, Timestamp, check_name};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Loads, OVERRIDE};
use crate::auth::{Access, Checker, Reply, Role, Tx, Write};
use crate::catalog::{self, Catalog, Catalogs, PushedLoad, Signal};
use crate::platform::input::check_count;
use crate::platform::{Core, Problem, Result};

const DEFAULT_TTL: Span = Span::seconds(30);
const MAX_SOURCES: usize = 100;

/// A load signal.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"load": 0.9, "ttl": "30s"}))]
pub struct LoadPush {
    /// From 0 to 1.
    load: Factor,
    /// How long it stays fresh; 30 s by default.
    ttl: Option<Span>,
    /// Names the sender, where there are several. A push replaces the last one from its source.
    source: Option<String>,
    /// Overrule every other signal. Admins only.
    #[serde(default, rename = "override")]
    overrule: bool,
}

/// The product's load, and what it does to each plan.
#[derive(Serialize, ToSchema)]
pub struct Load {
    /// Null with no fresh signal.
    load: Option<Factor>,
    signals: Vec<LoadSignal>,
    plans: BTreeMap<String, PlanLoad>,
}

/// A fresh signal.
#[derive(Serialize, ToSchema)]
pub struct LoadSignal {
    /// `latency`, `in_flight`, `errors`, `cpu`, `override`, `pushed`, or the source that a push named.
    source: String,
    load: Factor,
    /// Null for a measured one.
    expires_at: Option<Timestamp>,
}

/// What the load does to a plan.
#[derive(Serialize, ToSchema)]
pub struct PlanLoad {
    factor: Factor,
    /// The share of its calls that are refused.
    shed: Factor,
}

fn report(catalog: &Catalog, loads: &Loads, now: Timestamp) -> Json<Load> {
    let load = loads.current(catalog, now);
    let pushed = catalog.pushed_load.iter().filter(|(_, signal)| now < signal.expires_at);
    let pushed = pushed.map(|(source, signal)| LoadSignal {
        source: source.clone(),
        load: signal.load,
        expires_at: Some(signal.expires_at),
    });
    let measured =
        loads.measured(catalog).map(|(source, load)| LoadSignal { source: source.into(), load, expires_at: None });
    let plans = catalog.plans.iter().map(|(id, plan)| {
        let effect = plan.policy.adaptive.as_ref().map(|adaptive| (adaptive.factor(load), adaptive.shed_share(load)));
        let (factor, shed) = effect.unwrap_or((Factor::ONE, Factor::ZERO));
        (id.clone(), PlanLoad { factor, shed })
    });
    Json(Load { load, signals: pushed.chain(measured).collect(), plans: plans.collect() })
}

/// Push the load
///
/// It applies at once, and lapses after `ttl`. The load is the highest fresh signal.
#[utoipa::path(tag = "Load and traffic", request_body = LoadPush, responses((status = 200, description = "The load now", body = Load)))]
#[put("/v1/load")]
pub async fn push_load(
    Checker(access): Checker,
    request: HttpRequest,
    payload: Payload,
    catalogs: Data<Catalogs>,
    loads: Data<Loads>,
) -> Result<Json<Load>> {
    let mut write = Write::new(&request, &mut payload.into_inner(), access).await?;
    let LoadPush { load, ttl, source, overrule } = write.json()?;
    Invalid::unless(load <= Factor::ONE, "load", "must be from 0 to 1")?;
    let mut source = source.unwrap_or_else(|| "pushed".into());
    check_name("source", &source)?;
    Invalid::unless(source != OVERRIDE, "source", "is reserved; set `override` to true")?;
    match (overrule, access.role) {
        (true, Role::Admin) => source = OVERRIDE.into(),
        (true, _) => return Err(Problem::forbidden("only an admin may override the load")),
        // A reading every few seconds is not a change, and would bury those that are.
        (false, _) => write = write.by(None),
    }
    let push = async |tx: &Tx| {
        let add = |pushed: &mut PushedLoad| {
            pushed.retain(|_, signal| tx.now < signal.expires_at);
            pushed.insert(source, Signal { load, expires_at: tx.now + ttl.unwrap_or(DEFAULT_TTL) });
            Ok(check_count("sources", pushed.len(), MAX_SOURCES)?)
        };
        catalog::update_pushed_load(tx, add).await.map(|()| Reply::done())
    };
    write.commit(push).await?;
    Ok(report(&*catalogs.get(access.product)?, &loads, write.core.clock.now()))
}

/// Get the load
///
/// Each fresh signal, and each plan's factor.
#[utoipa::path(tag = "Load and traffic", responses((status = 200, description = "The load", body = Load)))]
#[get("/v1/load")]
pub async fn get_load(
    request: HttpRequest,
    core: Data<Core>,
    catalogs: Data<Catalogs>,
    loads: Data<Loads>,
) -> Result<Json<Load>> {
    let access = Access::of(&request, &[Role::Admin, Role::Viewer, Role::Checker])?;
    Ok(report(&*catalogs.get(access.product)?, &loads, core.clock.now()))
}

/// Clear the pushed load
///
/// Ends every pushed signal and any override. Measured signals go on.
#[utoipa::path(tag = "Load and traffic", responses((status = 204, description = "Cleared")))]
#[delete("/v1/load")]
pub async fn clear_load(write: Write) -> Result<HttpResponse> {
    let clear = |pushed: &mut PushedLoad| {
        pushed.clear();
        Ok(())
    };
    write.commit(async |tx| catalog::update_pushed_load(tx, clear).await.map(|()| Reply::done())).await
}
