//! The most that actix-web can do: it parses a check and answers a verdict of the same size, deciding nothing.

use actix_web::web::{self, Json};
use actix_web::{App, HttpServer};
use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
#[expect(dead_code, reason = "parsing the fields is the work that is measured")]
struct Check {
    credential: String,
    method: String,
    path: String,
}

#[derive(Serialize)]
struct Verdict {
    allowed: bool,
    code: &'static str,
    status: u16,
    tenant: &'static str,
    cost: u64,
    delay_ms: u64,
    retry_after_ms: Option<u64>,
    limits: [Limit; 2],
}

#[derive(Serialize)]
struct Limit {
    name: &'static str,
    limit: u64,
    remaining: u64,
    reset_ms: u64,
}

async fn check(_: Json<Check>) -> Json<Verdict> {
    let limit = |name, limit, reset_ms| Limit { name, limit, remaining: limit - 1, reset_ms };
    Json(Verdict {
        allowed: true,
        code: "ok",
        status: 200,
        tenant: "bench-00000",
        cost: 1,
        delay_ms: 0,
        retry_after_ms: None,
        limits: [limit("burst", crate::check::BURST, 1), limit("monthly", crate::check::MONTHLY, 2_000_000_000)],
    })
}

pub async fn serve(address: &str) -> std::io::Result<()> {
    HttpServer::new(|| App::new().route("/v1/check", web::post().to(check))).workers(1).bind(address)?.run().await
}
