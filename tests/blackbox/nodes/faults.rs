//! Faults under load. Each time the ledger lies between the calls answered "allowed" and those plus the unanswered,
//! no hard quota is overspent, and service resumes without a restart.

use std::time::Duration;

use harness::{Options, OwnPostgres, Redis, Server, Stores, eventually};
use serde_json::json;

use super::load::{Load, clients};
use super::relay::Relay;
use super::{await_ready, known_everywhere, metric, nodes};
use crate::penalties::{hammer_until_banned, strict_plan};
use crate::shorthand::{admitted, bucket, has, post_once, quota, with};

fn on_redis(url: &str) -> Options {
    Options::on(Stores::postgres()).real_clock().set("REDIS_URL", url)
}

fn through(relay: &Relay) -> String {
    format!("redis://127.0.0.1:{}", relay.port)
}

fn replica_of(primary: &Redis) -> Redis {
    let replica = Redis::with(&format!("replicaof 127.0.0.1 {}", primary.port));
    replica.wait_for("info replication", "master_link_status:up");
    replica
}

#[tokio::test]
async fn a_killed_node_leaves_its_usage_to_the_others() {
    let redis = Redis::start();
    let mut nodes = nodes(&on_redis(&redis.url()), 3).await;
    let load = Load::prepare(&nodes).await;
    load.through(&clients(&nodes), async { drop(nodes.pop()) }).await;
    load.audit(&nodes).await;
    eventually("the dead node's journal is gone", async || {
        (redis.command("keys *journal*").lines().count() == 2).then_some(())
    })
    .await;
}

#[tokio::test]
async fn redis_restarted_empty_is_rebuilt_from_the_ledger() {
    let mut redis = Redis::start();
    let nodes = nodes(&on_redis(&redis.url()), 3).await;
    let load = Load::prepare(&nodes).await;
    let restart = async {
        redis.kill();
        load.await_more(&load.roomy.unavailable).await;
        load.await_more(&load.soft.allowed).await;
        redis.restart();
    };
    load.through(&clients(&nodes), restart).await;
    load.through(&clients(&nodes), async { redis.command("flushall") }).await;
    load.audit(&nodes).await;
}

#[tokio::test]
async fn a_sentinel_failover_that_loses_writes_overspends_nothing() {
    let mut primary = Redis::start();
    let replica = replica_of(&primary);
    let sentinel = Redis::sentinel_of(&primary, "");
    sentinel.wait_for("sentinel replicas main", "master-link-status\nok");
    let url = format!("redis+sentinel://127.0.0.1:{},127.0.0.1:{}/main", harness::free_port(), sentinel.port);
    let nodes = nodes(&on_redis(&url), 3).await;
    let load = Load::prepare(&nodes).await;
    let fail_over = async {
        // Cut off from its primary, the replica misses writes that were acknowledged.
        primary.command("acl setuser default -psync -sync");
        primary.command("client kill type replica");
        load.await_more(&load.roomy.allowed).await;
        primary.kill();
        eventually("the replica leads", async || replica.command("role").starts_with("master").then_some(())).await;
    };
    load.through(&clients(&nodes), fail_over).await;
    load.audit(&nodes).await;
}

#[tokio::test]
async fn a_primary_that_is_demoted_with_its_sockets_open_is_left() {
    let old = Redis::start();
    let (new, address) = (replica_of(&old), Relay::to(old.port));
    let nodes = nodes(&on_redis(&through(&address)), 2).await;
    let load = Load::prepare(&nodes).await;
    let demote = async {
        new.command("replicaof no one");
        load.await_more(&load.roomy.allowed).await;
        address.repoint(new.port);
        old.command(&format!("replicaof 127.0.0.1 {}", new.port));
    };
    load.through(&clients(&nodes), demote).await;
    load.audit(&nodes).await;
}

#[tokio::test]
async fn a_reply_that_is_lost_is_asked_for_again_or_its_commit_is_reversed() {
    let redis = Redis::start();
    let link = Relay::to(redis.port);
    let nodes = nodes(&on_redis(&through(&link)), 2).await;
    let load = Load::prepare(&nodes).await;
    let blips = async {
        for _ in 0..10 {
            link.lose_a_commit_reply(false).await;
        }
    };
    load.through(&clients(&nodes), blips).await;
    load.assert_no_call_failed();
    let outages = async {
        for _ in 0..2 {
            link.lose_a_commit_reply(true).await;
            link.cut();
            load.await_more(&load.roomy.unavailable).await;
            link.mend();
            load.await_more(&load.roomy.allowed).await;
        }
    };
    load.through(&clients(&nodes), outages).await;
    load.audit(&nodes).await;
}

#[tokio::test]
async fn known_callers_are_decided_while_postgresql_is_stopped_for_thirty_seconds() {
    let (redis, mut postgres) = (Redis::start(), OwnPostgres::start());
    let nodes = nodes(&on_redis(&redis.url()).set("DATABASE_URL", &postgres.url), 2).await;
    let load = Load::prepare(&nodes).await;
    nodes[0].tenant_with_limits("signed", json!([])).await;
    let issue =
        async |user: &str| nodes[0].post("/v1/tenants/signed/tokens", json!({"user": user})).await.ok()["token"].take();
    let (used, unused) = (issue("a").await, issue("b").await);
    has(&nodes[0].check(json!({"credential": used})).await, json!({"code": "ok"}));
    let outage = async {
        postgres.stop();
        has(&nodes[0].check(json!({"credential": unused})).await, json!({"code": "ok"}));
        nodes[0].get("/readyz").await.problem(503, "database");
        nodes[0].put("/v1/tenants/late", json!({"plan": "free"})).await.problem(503, "database");
        tokio::time::sleep(Duration::from_secs(30)).await;
        load.await_more(&load.roomy.allowed).await;
        postgres.resume();
    };
    load.through(&clients(&nodes), outage).await;
    load.assert_no_call_failed();
    load.audit(&nodes).await;
    known_everywhere(&nodes, &nodes[1].tenant("late", "free").await).await;
}

#[tokio::test]
async fn nodes_restart_one_by_one_with_no_failed_call() {
    let redis = Redis::start();
    let mut nodes = nodes(&on_redis(&redis.url()), 3).await;
    let load = Load::prepare(&nodes).await;
    for _ in 0..3 {
        // As a load balancer would, the callers leave a node before it stops.
        let leaving = nodes.remove(0);
        let restarted = load.through(&clients(&nodes), async { leaving.stop().await.start().await }).await;
        nodes.push(restarted);
    }
    load.through(&clients(&nodes), async {}).await;
    load.assert_no_call_failed();
    load.audit(&nodes).await;
}

#[tokio::test]
async fn without_redis_each_node_enforces_its_share_and_hard_quotas_answer_503() {
    let redis = Redis::start();
    let link = Relay::to(redis.port);
    let nodes = nodes(&Options::on(Stores::postgres()).set("REDIS_URL", &through(&link)), 2).await;
    let node: &Server = &nodes[1];
    let window = json!({"name": "window", "algorithm": "fixed_window", "limit": 11, "period": "10s"});
    let rate = node.tenant_with_limits("rate", json!([window])).await;
    let hard = node.tenant_with_limits("hard", json!([quota(100)])).await;
    let lenient =
        node.tenant_with_limits("lenient", json!([with(quota(5), json!({"on_store_failure": "allow"}))])).await;
    let strict =
        node.tenant_with_limits("strict", json!([with(bucket(5, "1h"), json!({"on_store_failure": "deny"}))])).await;
    let slots =
        node.tenant_with_limits("slots", json!([{"name": "slots", "algorithm": "concurrency", "limit": 4}])).await;
    node.advance_ms(1).await;

    link.cut();
    node.get("/readyz").await.problem(503, "Redis");
    eventually("the node notices", async || (metric(node, "tallygate_store_up").await == 0.0).then_some(())).await;
    assert_eq!(admitted(node, json!({"credential": rate}), 20).await, 6);
    assert_eq!(admitted(node, json!({"credential": lenient}), 8).await, 8);
    let held = node.check(json!({"credential": slots, "hold": "1h"})).await["hold"].take();
    assert_eq!(admitted(node, json!({"credential": slots, "hold": "1h"}), 5).await, 1);
    for key in [&hard, &strict] {
        has(&node.check(json!({"credential": key})).await, json!({"code": "store_unavailable", "status": 503}));
    }
    has(
        &post_once(node, "/v1/check", "once", json!({"credential": slots})).await.ok(),
        json!({"code": "store_unavailable"}),
    );

    link.mend();
    await_ready(node).await;
    node.advance_ms(25_000).await;
    eventually("the quota has its use", async || {
        (node.get("/v1/tenants/lenient/limits").await.json["limits"][0]["used"] == 8).then_some(())
    })
    .await;
    assert_eq!(node.code(&lenient).await, "quota_exceeded");
    assert_eq!(
        admitted(node, json!({"credential": rate}), 20).await,
        11,
        "what was used alone is not charged to a later window"
    );
    node.post(&format!("/v1/holds/{}/settle", held.as_str().unwrap()), json!({"usage": {"points": 7}})).await.ok();
    assert_eq!(node.usage("rate").await["totals"]["requests"], 17);
    assert_eq!(node.usage("slots").await["totals"]["points"], 7);
}

#[tokio::test]
async fn a_ban_outlives_the_loss_of_redis() {
    let node = Options::on(Stores::redis()).start().await;
    node.put("/v1/plans/strict", strict_plan()).await.ok();
    let key = node.tenant("acme", "strict").await;
    hammer_until_banned(&node, json!({"credential": key})).await;
    node.options.stores.redis[0].command("flushall");
    eventually("the ban is back", async || {
        let code = node.code(&key).await;
        assert!(code == "banned" || code == "store_unavailable", "{code}");
        (code == "banned").then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_sole_node_admits_nothing_while_it_cannot_confirm_its_lock() {
    let mut postgres = OwnPostgres::start();
    let node = Options::on(Stores::postgres()).set("DATABASE_URL", &postgres.url).start().await;
    let key = node.tenant_with_limits("acme", json!([quota(1_000_000)])).await;
    let mut allowed = 0;
    let mut call_until = async |code: &str| {
        let call = async || {
            let answer = node.code(&key).await;
            allowed += u64::from(answer == "ok");
            (answer == code).then_some(())
        };
        eventually(code, call).await;
    };
    call_until("ok").await;
    postgres.stop();
    call_until("store_unavailable").await;
    postgres.resume();
    call_until("ok").await;
    await_ready(&node).await;
    assert_eq!(node.usage("acme").await["totals"]["requests"], allowed);
}
