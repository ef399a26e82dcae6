//! Health, readiness and metrics.

use std::time::Duration;

use actix_web::web::{Data, Json};
use actix_web::{HttpRequest, HttpResponse, get};
use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge};
use metrics_exporter_prometheus::{BuildError, PrometheusBuilder, PrometheusHandle};
use quota_engine::Limiter;
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_actix_web::service_config::ServiceConfig;

use crate::auth::{Access, Role};
use crate::catalog::Catalogs;
use crate::cluster::Limiters;
use crate::ledger::Ledger;
use crate::load::Loads;
use crate::platform::{Core, Problem, Result};

const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

pub fn configure(config: &mut ServiceConfig) {
    config.service(get_health).service(get_readiness).service(get_metrics);
}

pub fn install_recorder() -> Result<PrometheusHandle, BuildError> {
    let handle = PrometheusBuilder::new()
        .set_buckets(&[0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5])?
        .install_recorder()?;
    describe_counter!("tallygate_decisions_total", "Calls decided, by code");
    describe_counter!("tallygate_shadow_refusals_total", "Allowed calls that a shadow limit would have refused");
    describe_counter!("tallygate_upstream_failures_total", "Attempts to reach an upstream that failed");
    describe_counter!("tallygate_job_failures_total", "Runs of background jobs that failed");
    describe_counter!(
        "tallygate_conflicts_total",
        "Times that calls were decided again because their state had changed"
    );
    describe_counter!("tallygate_leases_total", "Leases that this node has taken on contended limits");
    describe_counter!(
        "tallygate_rebuilds_total",
        "Times that this node has rebuilt the state in Redis from the ledger"
    );
    describe_histogram!("tallygate_decision_seconds", "Time to decide a call and make it durable");
    describe_gauge!("tallygate_store_up", "1 if the last write to the limit store succeeded");
    describe_gauge!("tallygate_backlog_bytes", "Usage that is in the journal and not yet in the ledger");
    describe_gauge!("tallygate_tracked_addresses", "Addresses that have limit state of their own");
    describe_gauge!("tallygate_load", "Each product's load, from 0 to 1");
    Ok(handle)
}

/// All is well.
#[derive(Serialize, ToSchema)]
struct Health {
    #[schema(example = "ok")]
    status: &'static str,
}

/// Check that the process is up
///
/// For a liveness probe.
#[utoipa::path(tag = "Operations", security(()), responses((status = 200, description = "It is up", body = Health)))]
#[get("/healthz")]
async fn get_health() -> Json<Health> {
    Json(Health { status: "ok" })
}

/// Check that calls can be decided
///
/// For a readiness probe. It answers 503, and names the store, while the database, Redis or the journal is away.
#[utoipa::path(tag = "Operations", security(()), responses((status = 200, description = "It is ready", body = Health)))]
#[get("/readyz")]
async fn get_readiness(core: Data<Core>, limiters: Data<Limiters>) -> Result<Json<Health>> {
    let unready = |detail| Problem::new(503, "store_unavailable", detail);
    if !matches!(tokio::time::timeout(PROBE_TIMEOUT, core.db.reader.ping()).await, Ok(Ok(()))) {
        return Err(unready("the database does not answer"));
    }
    match tokio::time::timeout(PROBE_TIMEOUT, limiters.probe()).await {
        Ok(Ok(())) => Ok(Json(Health { status: "ok" })),
        _ => Err(unready(if limiters.local().is_some() {
            "Redis takes no writes"
        } else {
            "the journal takes no writes"
        })),
    }
}

/// Get the metrics
///
/// In Prometheus's text format. Needs the root token, or one with the role `metrics`.
#[utoipa::path(tag = "Operations", responses((status = 200, description = "The metrics", body = String, content_type = "text/plain")))]
#[get("/metrics")]
async fn get_metrics(
    request: HttpRequest,
    core: Data<Core>,
    recorder: Data<PrometheusHandle>,
    limiters: Data<Limiters>,
    ledger: Data<Ledger>,
    catalogs: Data<Catalogs>,
    loads: Data<Loads>,
) -> Result<HttpResponse> {
    let access = Access::of(&request, &[Role::Admin, Role::Metrics])?;
    if access.role != Role::Metrics {
        access.require_root("read the metrics, or make a token for them")?;
    }
    gauge!("tallygate_store_up").set(u8::from(limiters.all().all(Limiter::is_healthy)));
    gauge!("tallygate_backlog_bytes").set(ledger.backlog_bytes() as f64);
    let total = |figure: fn(&Limiter) -> usize| limiters.all().map(figure).sum::<usize>();
    gauge!("tallygate_tracked_addresses").set(total(Limiter::tracked_addresses) as f64);
    counter!("tallygate_conflicts_total").absolute(total(Limiter::conflicts) as u64);
    counter!("tallygate_leases_total").absolute(total(Limiter::leases_taken) as u64);
    for catalog in catalogs.all() {
        gauge!("tallygate_load", "product" => catalog.slug.clone())
            .set(loads.current(&catalog, core.clock.now()).unwrap_or_default().to_f64());
    }
    Ok(HttpResponse::Ok().content_type("text/plain; version=0.0.4").body(recorder.render()))
}
