//! Decisions a second on one core, beside a bare handler. Afterwards the ledger must match the calls made.

use std::process::Command;

use futures_util::{StreamExt, stream};
use harness::{Process, Server, free_port};
use serde_json::{Value, json};

use crate::Outcome;
use crate::report::{percentile, table};
use crate::setup::{self, STORES, StoreKind, setting};
use crate::wrk::{self, CONNECTIONS, Timing};

/// Out of reach, so that every call is allowed and has to be made durable.
pub const BURST: u64 = 10_000_000;
pub const MONTHLY: u64 = 1_000_000_000;
const PLAN: &str = "bench";
const ROUNDS: usize = 3;
const BATCH: usize = 100;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Plain,
    Batch,
    Jwt,
    ForwardAuth,
    EverythingOn,
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::Plain => "`/v1/check`",
            Self::Batch => "`/v1/check/batch` of 100",
            Self::Jwt => "`/v1/check`, repeated JWTs",
            Self::ForwardAuth => "`/v1/forward-auth`",
            Self::EverythingOn => "`/v1/check`, adaptive, reputation and penalties on",
        }
    }

    fn decisions_per_call(self) -> u64 {
        if self == Self::Batch { BATCH as u64 } else { 1 }
    }

    fn requests(self, credentials: &[String]) -> Vec<String> {
        let check = |credential: &String| json!({"credential": credential, "method": "GET", "path": "/items/7"});
        let batch = |first| {
            let checks: Value = credentials.iter().cycle().skip(first).take(BATCH).map(check).collect();
            wrk::post("/v1/check/batch", &json!({"checks": checks}))
        };
        let forwarded = |key| {
            let headers = format!("X-API-Key: {key}\r\nX-Forwarded-Method: GET\r\nX-Forwarded-Uri: /items/7");
            wrk::get("/v1/forward-auth", &headers)
        };
        match self {
            Self::Batch => (0..credentials.len()).step_by(BATCH).map(batch).collect(),
            Self::ForwardAuth => credentials.iter().map(forwarded).collect(),
            _ => credentials.iter().map(|credential| wrk::post("/v1/check", &check(credential))).collect(),
        }
    }
}

/// Each has a server of its own, so that its memory and its ledger are its own too.
struct Row {
    kind: Kind,
    store: &'static str,
    server: Server,
    credentials: Vec<String>,
    runs: Vec<Timing>,
}

impl Row {
    async fn prepare(kind: Kind, (store, stores): StoreKind, tenants: usize) -> Self {
        let server = setup::start(stores()).await;
        let mut plan = json!({"limits": [
            {"name": "burst", "algorithm": "token_bucket", "limit": BURST, "period": "1s"},
            {"name": "monthly", "algorithm": "quota", "limit": MONTHLY, "period": "month"}]});
        if kind == Kind::EverythingOn {
            let paid = server.get("/v1/plans/paid").await.ok();
            for section in ["adaptive", "reputation", "penalties"] {
                assert!(paid[section].is_object(), "{paid}");
                plan[section] = paid[section].clone();
            }
            server.put("/v1/load", json!({"load": 0.8, "ttl": "1h"})).await.ok();
        }
        server.put(&format!("/v1/plans/{PLAN}"), plan).await.ok();
        server.put("/v1/routes", json!({"routes": [{"name": "lookup", "path": "/items/{id}"}]})).await.ok();
        let mut credentials = setup::import(&server, PLAN, tenants).await;
        if kind == Kind::Jwt {
            let token = async |number| {
                let path = format!("/v1/tenants/{}/tokens", setup::tenant_id(PLAN, number));
                server.post(&path, json!({"ttl": "1h"})).await.ok()["token"].as_str().unwrap().to_owned()
            };
            credentials = stream::iter(0..tenants).map(token).buffered(8).collect().await;
        }
        Self { kind, store, server, credentials, runs: Vec::new() }
    }

    async fn measure(&mut self, seconds: usize) -> Outcome {
        setup::warm(&self.server, &self.credentials).await;
        self.runs.push(wrk::timed(&self.server.url, &self.kind.requests(&self.credentials), seconds).await);
        // This also waits for the flush, which would otherwise take the core from the next row.
        setup::once_reported(async || self.check_ledger().await).await
    }

    async fn check_ledger(&self) -> Outcome {
        let (runs, per_call) = (self.runs.len() as u64, self.kind.decisions_per_call());
        let answered: u64 = self.runs.iter().map(|run| run.answered * per_call + self.credentials.len() as u64).sum();
        let possible = answered..=answered + runs * CONNECTIONS * per_call;
        let failed: u64 = self.runs.iter().map(|run| run.failed).sum();
        let usage = self.server.get("/v1/usage").await.ok();
        let (totals, refused) = (&usage["totals"], &usage["refused"]);
        let billed = possible.contains(&totals["requests"].as_u64().unwrap()) && totals["points"] == totals["requests"];
        if billed && refused == 0 && failed == 0 {
            return Ok(());
        }
        let (name, store) = (self.kind.name(), self.store);
        Err(format!(
            "{name} on {store}: {possible:?} made, {failed} failed; the ledger has {totals}, {refused} refused"
        ))
    }

    fn rate(&self) -> f64 {
        calls_a_second(&self.runs) * self.kind.decisions_per_call() as f64
    }
}

fn calls_a_second(runs: &[Timing]) -> f64 {
    percentile(50, runs.iter().map(|run| run.answered as f64 * 1e6 / run.micros))
}

fn latency_and_memory(runs: &[Timing], process: &Process) -> String {
    let p50 = percentile(50, runs.iter().map(|run| run.p50_micros / 1e3));
    let p99 = percentile(50, runs.iter().map(|run| run.p99_micros / 1e3));
    format!("{p50:.1} ms | {p99:.1} ms | {} MiB", process.peak_memory() >> 20)
}

pub async fn run() -> Outcome {
    let (seconds, tenants) = (setting("BENCH_SECONDS", 4), setting("BENCH_TENANTS", 10_000));
    let address = format!("127.0.0.1:{}", free_port());
    let bare = Process::spawn(Command::new(std::env::current_exe().unwrap()).args(["bare", &address]));
    setup::listening(&address).await;

    let mut rows = Vec::new();
    for &store in STORES {
        rows.push(Row::prepare(Kind::Plain, store, tenants).await);
        rows.push(Row::prepare(Kind::Plain, store, 1).await);
    }
    for kind in [Kind::Batch, Kind::Jwt, Kind::ForwardAuth, Kind::EverythingOn] {
        rows.push(Row::prepare(kind, STORES[0], tenants).await);
    }

    let (bare_url, bare_requests) = (format!("http://{address}"), Kind::Plain.requests(&rows[0].credentials));
    let mut bare_runs = Vec::new();
    for round in 1..=ROUNDS {
        eprintln!("Round {round} of {ROUNDS}");
        bare_runs.push(wrk::timed(&bare_url, &bare_requests, seconds).await);
        for row in &mut rows {
            row.measure(seconds).await?;
        }
    }
    if bare_runs.iter().any(|run| run.failed > 0) {
        return Err("the bare handler failed some calls".into());
    }

    let (bare_rate, plain_rate) = (calls_a_second(&bare_runs), rows[0].rate());
    let speed = |rate: f64| format!("{rate:.0} | {:.2}x | {:.2}x", rate / bare_rate, rate / plain_rate);
    let mut lines =
        vec![format!("Bare actix-web | | | {} | {}", speed(bare_rate), latency_and_memory(&bare_runs, &bare))];
    for row in &rows {
        let (name, tenants, rest) =
            (row.kind.name(), row.credentials.len(), latency_and_memory(&row.runs, &row.server.process));
        lines.push(format!("{name} | {} | {tenants} | {} | {rest}", row.store, speed(row.rate())));
    }
    table(
        &format!("Checks: one core, {CONNECTIONS} connections, median of {ROUNDS} alternating runs of {seconds} s"),
        "Call | Store | Tenants | Decisions a second | Against bare | Against the first check | p50 | p99 | Peak memory",
        &lines,
    );
    println!("\nEach ledger holds every answered call, and beyond those at most the calls in flight when wrk stopped.");
    Ok(())
}
