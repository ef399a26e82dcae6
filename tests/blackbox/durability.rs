//! What was answered survives a crash, a stop and a lost data directory.

use std::cell::Cell;

use futures_util::future::{join, join_all};
use harness::{Client, Options, Reply, Server, Stores, eventually};
use serde_json::json;

use crate::penalties::{hammer_until_banned, strict_plan};
use crate::shorthand::{bucket, has, list, quota, spend};

const CALLERS_PER_KEY: usize = 8;
/// Ends a caller even if the server never does.
const MOST_CALLS: usize = 20_000;

#[derive(Default)]
struct Tally {
    id: String,
    secret: String,
    allowed: Cell<u64>,
    unanswered: Cell<u64>,
}

async fn busy_keys(server: &Server) -> Vec<Tally> {
    server.tenant_with_limits("busy", json!([quota(1_000_000)])).await;
    let keys = join_all((0..3).map(|_| server.key("busy", json!({})))).await;
    keys.into_iter().map(|(id, secret)| Tally { id, secret, ..Tally::default() }).collect()
}

fn allowed(keys: &[Tally]) -> u64 {
    keys.iter().map(|key| key.allowed.get()).sum()
}

/// Calls with every key until the server is gone. `end` makes it go, once `calls` more are allowed.
async fn under_load<T>(api: Client, keys: &[Tally], calls: u64, end: impl Future<Output = T>) -> T {
    let caller = async |key: &Tally| {
        for _ in 0..MOST_CALLS {
            match Reply::try_of(api.request("POST", "/v1/check").json(&json!({"credential": key.secret}))).await {
                Ok(reply) => assert_eq!(reply.ok()["code"], "ok"),
                Err(_) => return key.unanswered.update(|count| count + 1),
            }
            key.allowed.update(|count| count + 1);
        }
    };
    let target = allowed(keys) + calls;
    let ending = async {
        eventually("the load is under way", async || (allowed(keys) >= target).then_some(())).await;
        end.await
    };
    join(join_all(keys.iter().cycle().take(keys.len() * CALLERS_PER_KEY).map(caller)), ending).await.1
}

/// Checks the ledger against the answers and the quota, and takes its totals as the new counts.
async fn reconcile(server: &Server, keys: &[Tally]) {
    let report = server.get("/v1/tenants/busy/usage?group_by=key").await.ok();
    for key in keys {
        let row = report["rows"].as_array().unwrap().iter().find(|row| row["key"] == key.id);
        let recorded = row.map_or(0, |row| row["totals"]["requests"].as_u64().unwrap());
        let (allowed, unanswered) = (key.allowed.replace(recorded), key.unanswered.take());
        assert!((allowed..=allowed + unanswered).contains(&recorded), "{recorded} of {allowed} + {unanswered}");
    }
    assert_eq!(server.limits("busy").await["limits"][0]["used"], report["totals"]["points"]);
}

#[tokio::test]
async fn kill_9_under_load_loses_no_allowed_call_and_counts_none_twice() {
    let mut server = Server::start().await;
    let (keys, spent) = (busy_keys(&server).await, server.tenant_with_limits("spent", json!([quota(5)])).await);
    spend(&server, &spent, 5).await;
    for round in 0..6 {
        let api = server.root.clone();
        let crash = async move {
            // Every other crash comes just after a flush to the ledger, so that the journal overlaps it.
            if round % 2 == 1 {
                server.usage("busy").await;
            }
            server.kill()
        };
        server = under_load(api, &keys, 100 + 50 * round, crash).await.start().await;
        reconcile(&server, &keys).await;
        assert_eq!(server.code(&spent).await, "quota_exceeded");
    }
}

#[tokio::test]
async fn a_graceful_stop_under_load_exits_cleanly_and_keeps_usage_and_limits() {
    let server = Server::start().await;
    let (keys, drained) = (busy_keys(&server).await, server.tenant_with_limits("rate", json!([bucket(5, "1h")])).await);
    spend(&server, &drained, 5).await;
    let server = under_load(server.root.clone(), &keys, 200, server.stop()).await.start().await;
    reconcile(&server, &keys).await;
    assert_eq!(server.code(&drained).await, "rate_limit_exceeded");
}

#[tokio::test]
async fn on_postgresql_a_lost_data_directory_gets_quotas_and_bans_back_from_the_ledger() {
    let server = Options::on(Stores::postgres()).start().await;
    let key = server.tenant_with_limits("acme", json!([quota(10)])).await;
    spend(&server, &key, 9).await;
    server.post("/v1/tenants/acme/limits/monthly/reset", json!({})).await.ok();
    spend(&server, &key, 7).await;
    server.put("/v1/plans/strict", strict_plan()).await.ok();
    let (pardoned, banned) = (server.tenant("pardoned", "strict").await, server.tenant("banned", "strict").await);
    hammer_until_banned(&server, json!({"credential": pardoned})).await;
    hammer_until_banned(&server, json!({"credential": banned})).await;
    server.delete("/v1/tenants/pardoned/penalties").await.ok();

    let old = server.stop().await;
    let server = old.clone().elsewhere().start().await;
    has(&spend(&server, &key, 3).await, json!({"code": "ok", "limits": [{"remaining": 0}]}));
    assert_eq!([server.code(&banned).await, server.code(&pardoned).await], ["banned", "ok"]);
    has(&list(&server, "/v1/penalties").await, json!([{"tenant": "banned"}]));

    // The old directory turns up again, with a quota that is out of date.
    server.stop().await;
    let server = old.start().await;
    assert_eq!(server.code(&key).await, "quota_exceeded");
    assert_eq!(server.usage("acme").await["totals"]["points"], 19);
}
