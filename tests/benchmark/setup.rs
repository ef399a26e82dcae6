//! Servers and tenants for the experiments.

use std::time::{Duration, Instant};

use aws_lc_rs::digest::{SHA256, digest};
use harness::{Options, Server, Stores, eventually};
use serde_json::{Value, json};

use crate::Outcome;

/// Usage reports trail decisions by at most this.
const REPORT_LAG: Duration = Duration::from_secs(5);

/// A name, and how to make new stores of that kind.
pub type StoreKind = (&'static str, fn() -> Stores);
pub const STORES: &[StoreKind] =
    &[("SQLite", Stores::default), ("PostgreSQL", Stores::postgres), ("Redis", Stores::redis)];

/// A number from the environment.
pub fn setting(name: &str, default: usize) -> usize {
    let parse = |text: String| text.parse().ok().filter(|&number| number > 0);
    std::env::var(name).map_or(Some(default), parse).unwrap_or_else(|| panic!("{name} must be a number above 0"))
}

/// One worker on the real clock. It trusts loopback, as forward-auth needs.
pub async fn start(stores: Stores) -> Server {
    Options::on(stores).real_clock().set("WORKERS", "1").set("TRUSTED_PROXY", "127.0.0.1/32").start().await
}

pub async fn listening(address: &str) {
    eventually(&format!("{address} listens"), async || tokio::net::TcpStream::connect(address).await.ok()).await;
}

pub fn tenant_id(plan: &str, number: usize) -> String {
    format!("{plan}-{number:05}")
}

/// As long as a real key.
pub fn secret_of(tenant: &str) -> String {
    format!("tg_{tenant:x>43}")
}

/// Imports tenants with a key each, and gives the secrets.
pub async fn import(server: &Server, plan: &str, count: usize) -> Vec<String> {
    let ids: Vec<String> = (0..count).map(|number| tenant_id(plan, number)).collect();
    let tenant = |id: &String| json!({"id": id, "plan": plan});
    let key = |id: &String| json!({"tenant": id, "sha256": hex::encode(digest(&SHA256, secret_of(id).as_bytes()))});
    for ids in ids.chunks(10_000) {
        for (list, rows) in
            [("tenants", Value::from_iter(ids.iter().map(tenant))), ("keys", ids.iter().map(key).collect())]
        {
            let report = server.post(&format!("/v1/{list}/import"), json!({list: rows})).await.ok();
            assert_eq!(report["rejected"], 0, "{}", report["results"][0]);
        }
    }
    ids.iter().map(|id| secret_of(id)).collect()
}

/// Fills the caches, with one allowed check for each credential.
pub async fn warm(server: &Server, credentials: &[String]) {
    for credentials in credentials.chunks(1000) {
        let checks: Value = credentials.iter().map(|credential| json!({"credential": credential})).collect();
        let answer = server.post("/v1/check/batch", json!({"checks": checks})).await.ok();
        for verdict in answer["results"].as_array().unwrap() {
            assert_eq!(verdict["code"], "ok", "{verdict}");
        }
    }
}

/// Compares a usage report with something until they agree, or the report has had its time to catch up.
pub async fn once_reported(mut compare: impl AsyncFnMut() -> Outcome) -> Outcome {
    let started = Instant::now();
    loop {
        let (last_try, outcome) = (started.elapsed() > REPORT_LAG, compare().await);
        if last_try || outcome.is_ok() {
            return outcome;
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}
