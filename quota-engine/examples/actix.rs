//! Limits an actix-web app by client address, in process.
//!
//! Run `cargo run -p quota-engine --example actix`, then `curl -i 127.0.0.1:8090` six times.

use std::sync::Arc;

use actix_web::body::BoxBody;
use actix_web::dev::{ServiceRequest, ServiceResponse};
use actix_web::error::ErrorServiceUnavailable;
use actix_web::http::header::RETRY_AFTER;
use actix_web::middleware::{Next, from_fn};
use actix_web::{App, HttpResponse, HttpServer, web};
use quota_engine::{Account, Call, Clock, LimitSpec, Limiter, Policy};

const LIMITS: &str = r#"[{"name": "burst", "algorithm": "token_bucket", "limit": 5, "period": "1m", "per": "ip"}]"#;

struct Gate {
    limiter: Limiter,
    /// An anonymous call, which lacks only its address.
    call: Call,
}

async fn limit(
    gate: web::Data<Gate>,
    request: ServiceRequest,
    next: Next<BoxBody>,
) -> actix_web::Result<ServiceResponse> {
    // The peer's address, because a client can write any forwarding header that it likes.
    let call = Call { address: request.peer_addr().map(|peer| peer.ip()), ..gate.call.clone() };
    let verdict = gate.limiter.check(call).await.map_err(ErrorServiceUnavailable)?;
    if verdict.is_allowed() {
        return next.call(request).await;
    }
    let mut refusal = HttpResponse::TooManyRequests();
    if let Some(wait) = verdict.retry_after {
        refusal.insert_header((RETRY_AFTER, wait.seconds_rounded_up()));
    }
    Ok(request.into_response(refusal.body("Too many requests\n")))
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let limits: Vec<LimitSpec> = serde_json::from_str(LIMITS)?;
    let call = Call::new(Arc::new(Policy::new(&limits, None, None, None)?), Arc::new(Account::default()));
    // Made outside the app factory, so that all workers share one count.
    let gate = web::Data::new(Gate { limiter: Limiter::in_memory(Clock::system()), call });

    let app =
        move || App::new().app_data(gate.clone()).wrap(from_fn(limit)).route("/", web::get().to(async || "Hello\n"));
    Ok(HttpServer::new(app).bind(("127.0.0.1", 8090))?.run().await?)
}
