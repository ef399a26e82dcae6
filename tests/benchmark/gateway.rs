//! The main job: wrk calls nginx through the gateway, and the usage report must equal nginx's access log.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Instant;

use harness::{Process, Server, free_port};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::report::table;
use crate::setup::{self, STORES, StoreKind, setting};
use crate::{Outcome, wrk};

/// Name, path and cost.
const ROUTES: [(&str, &str, u64); 3] =
    [("lookup", "/items/7", 1), ("search", "/search", 10), ("export", "/export/all", 100)];
const KEYS_PER_TENANT: usize = 2;

/// Calls and points, by tenant and route.
type Tally = BTreeMap<(String, String), (u64, u64)>;

struct Nginx {
    address: String,
    _process: Process,
    directory: TempDir,
}

impl Nginx {
    async fn start() -> Self {
        let (directory, address) = (TempDir::new().unwrap(), format!("127.0.0.1:{}", free_port()));
        let temporary =
            ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path {kind};"));
        let config = format!(
            "daemon off; master_process off; pid nginx.pid; events {{ worker_connections 2048; }}
             http {{ {} log_format calls '$http_x_tallygate_tenant $uri'; access_log access.log calls;
                     server {{ listen {address}; return 200 'ok'; }} }}",
            temporary.concat()
        );
        std::fs::write(directory.path().join("nginx.conf"), config).unwrap();
        let process = Process::spawn(
            Command::new("nginx").args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(directory.path()),
        );
        setup::listening(&address).await;
        Self { address, _process: process, directory }
    }

    /// Prices the access log without Tallygate's help.
    fn tally(&self) -> Tally {
        let mut tally = Tally::new();
        for line in std::fs::read_to_string(self.directory.path().join("access.log")).unwrap().lines() {
            let (tenant, path) = line.split_once(' ').unwrap_or((line, ""));
            let (route, _, cost) = ROUTES.into_iter().find(|route| route.1 == path).unwrap_or((path, path, 0));
            let (calls, points) = tally.entry((tenant.into(), route.into())).or_default();
            (*calls, *points) = (*calls + 1, *points + cost);
        }
        tally
    }
}

/// Gives a request for each key and route. Two tenants have room, one runs into its rate and one into its quota.
async fn prepare(server: &Server, nginx: &Nginx) -> Vec<String> {
    server.patch("/v1/product", json!({"upstream": format!("http://{}", nginx.address)})).await.ok();
    let routes = ROUTES.map(|(name, path, cost)| json!({"name": name, "path": path, "cost": cost}));
    server.put("/v1/routes", json!({"routes": routes})).await.ok();
    const AMPLE: u64 = 1_000_000_000;
    let tenants = [("roomy-a", AMPLE, AMPLE), ("roomy-b", AMPLE, AMPLE), ("slow", 500, AMPLE), ("small", AMPLE, 2000)];
    let mut requests = Vec::new();
    for (tenant, rate, quota) in tenants {
        let limits = json!([
            {"name": "burst", "algorithm": "token_bucket", "limit": rate, "period": "1s"},
            {"name": "monthly", "algorithm": "quota", "limit": quota, "period": "billing"}]);
        let mut keys = vec![server.tenant_with_limits(tenant, limits).await];
        while keys.len() < KEYS_PER_TENANT {
            keys.push(server.key(tenant, json!({})).await.1);
        }
        for key in keys {
            requests.extend(ROUTES.map(|(_, path, _)| wrk::get(path, &format!("Authorization: Bearer {key}"))));
        }
    }
    requests
}

fn rows_of(usage: &Value) -> impl Iterator<Item = ((String, String), (u64, u64), u64)> {
    usage["rows"].as_array().unwrap().iter().map(|row| {
        let text = |field: &str| row[field].as_str().unwrap_or("-").to_owned();
        let total = |meter: &str| row["totals"][meter].as_u64().unwrap();
        ((text("tenant"), text("route")), (total("requests"), total("points")), row["refused"].as_u64().unwrap())
    })
}

/// wrk, nginx and the ledger each counted by themselves.
fn compare(usage: &Value, logged: &Tally, statuses: &BTreeMap<u16, u64>) -> Outcome {
    let billed = rows_of(usage).map(|(group, used, _)| (group, used));
    let billed: Tally = billed.filter(|(_, used)| *used != (0, 0)).collect();
    if billed != *logged {
        return Err(format!("the usage report has {billed:?}, and nginx logged {logged:?}"));
    }
    let reported = [(200, &usage["totals"]["requests"]), (429, &usage["refused"])];
    let reported = BTreeMap::from(reported.map(|(status, count)| (status, count.as_u64().unwrap())));
    if reported != *statuses {
        return Err(format!("by status, the usage report has {reported:?}, and wrk saw {statuses:?}"));
    }
    Ok(())
}

async fn run_on((store, stores): StoreKind, seconds: usize) -> Outcome {
    let (server, nginx) = (setup::start(stores()).await, Nginx::start().await);
    let requests = prepare(&server, &nginx).await;
    let started = Instant::now();
    let statuses = wrk::drained(&server.gateway.url, &requests, seconds).await;
    let elapsed = started.elapsed().as_secs_f64();

    let (mut usage, mut logged) = Default::default();
    let outcome = setup::once_reported(async || {
        (usage, logged) = (server.get("/v1/usage?group_by=tenant,route").await.ok(), nginx.tally());
        compare(&usage, &logged, &statuses)
    })
    .await;

    let line = |(group, (calls, points), refused): ((String, String), _, _)| {
        let (logged_calls, logged_points) = logged.get(&group).copied().unwrap_or_default();
        format!("{} | {} | {calls} | {logged_calls} | {points} | {logged_points} | {refused}", group.0, group.1)
    };
    let mut lines: Vec<String> = rows_of(&usage).map(line).collect();
    lines.sort();
    table(
        &format!("Gateway on {store}, sharing one core with nginx: {} connections, {elapsed:.1} s", wrk::CONNECTIONS),
        "Tenant | Route | Calls billed | Calls logged | Points billed | Points logged | Refused",
        &lines,
    );
    let (answered, totals) = (statuses.values().sum::<u64>(), &usage["totals"]);
    println!(
        "\n{answered} calls, {:.0} a second: {} forwarded for {} points, and {} refused.",
        answered as f64 / elapsed,
        totals["requests"],
        totals["points"],
        usage["refused"]
    );
    outcome
}

pub async fn run() -> Outcome {
    for &store in STORES {
        run_on(store, setting("BENCH_SECONDS", 10)).await?;
    }
    Ok(())
}
