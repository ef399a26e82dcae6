//! However many nodes there are, a limit is the limit, and a change reaches them all.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use harness::{Options, Reply, Server, Stores, eventually};
use serde_json::{Value, json};

use super::{known_everywhere, metric, nodes};
use crate::penalties::{hammer_until_banned, strict_plan};
use crate::shorthand::{admitted, bucket, has, post_once, quota, spend, with};

/// How many pass of `calls` made by eight callers on each node.
async fn race(nodes: &[Server], checks: &[Value], calls: u64) -> u64 {
    let (left, passed) = (Cell::new(calls), Cell::new(0));
    let caller = async |(node, check): (&Server, &Value)| {
        while left.get() > 0 {
            left.update(|left| left - 1);
            let verdict = node.check(check.clone()).await;
            assert_ne!(verdict["code"], "store_unavailable");
            passed.update(|passed| passed + u64::from(verdict["allowed"] == true));
        }
    };
    join_all(nodes.iter().cycle().zip(checks.iter().cycle()).take(nodes.len() * 8).map(caller)).await;
    passed.get()
}

async fn four_nodes_admit_exactly_the_limit(stores: Stores) {
    let nodes = nodes(&Options::on(stores), 4).await;
    let rate =
        |algorithm: &str, more| with(json!({"name": "it", "algorithm": algorithm, "limit": 300, "period": "1h"}), more);
    let limits = [
        rate("token_bucket", json!({})),
        rate("token_bucket", json!({"refill": "interval"})),
        rate("fixed_window", json!({})),
        rate("fixed_window", json!({"start": "first_request"})),
        rate("sliding_window", json!({})),
        rate("sliding_window", json!({"segments": 6})),
        rate("sliding_log", json!({})),
        rate("leaky_bucket", json!({"queue": 299})),
        json!({"name": "it", "algorithm": "concurrency", "limit": 300}),
        quota(300),
    ];
    for (index, limit) in limits.into_iter().enumerate() {
        let key = nodes[0].tenant_with_limits(&format!("t{index}"), json!([limit])).await;
        known_everywhere(&nodes, &key).await;
        let hold = (limit["algorithm"] == "concurrency").then_some("1h");
        assert_eq!(race(&nodes, &[json!({"credential": key, "hold": hold})], 450).await, 300, "{limit}");
    }
    nodes[0].advance_ms(0).await;
    has(&nodes[3].usage("t9").await, json!({"totals": {"requests": 300}, "refused": 150}));
}

#[tokio::test]
async fn four_nodes_on_one_redis_admit_exactly_the_limit_of_every_algorithm() {
    four_nodes_admit_exactly_the_limit(Stores::redis()).await;
}

#[tokio::test]
async fn four_nodes_on_a_cluster_admit_exactly_the_limit_of_every_algorithm() {
    four_nodes_admit_exactly_the_limit(Stores::cluster()).await;
}

async fn leases(nodes: &[Server]) -> f64 {
    join_all(nodes.iter().map(|node| metric(node, "tallygate_leases_total"))).await.into_iter().sum()
}

#[tokio::test]
async fn a_hot_tenant_and_a_product_wide_limit_are_leased_and_still_exact() {
    let nodes = nodes(&Options::on(Stores::redis()), 4).await;
    let hot = nodes[0].tenant_with_limits("hot", json!([bucket(5000, "1h"), quota(4000)])).await;
    known_everywhere(&nodes, &hot).await;
    assert_eq!(race(&nodes, &[json!({"credential": hot})], 4300).await, 4000);
    let for_the_tenant = leases(&nodes).await;
    assert!(for_the_tenant > 0.0);
    has(&nodes[1].limits("hot").await, json!({"limits": [{"used": 4000}, {"used": 4000}]}));

    let ceiling = json!({"name": "all", "algorithm": "fixed_window", "limit": 4000, "period": "1h", "per": "product"});
    nodes[0].patch("/v1/product", json!({"limits": [ceiling]})).await.ok();
    let mut checks = Vec::new();
    for id in ["a", "b", "c"] {
        let key = nodes[0].tenant_with_limits(id, json!([])).await;
        known_everywhere(&nodes, &key).await;
        checks.push(json!({"credential": key}));
    }
    assert_eq!(race(&nodes, &checks, 4300).await, 4000);
    assert!(leases(&nodes).await > for_the_tenant);
    nodes[0].advance_ms(0).await;
    assert_eq!(nodes[2].get("/v1/usage").await.ok()["totals"]["requests"], 8000);
}

#[tokio::test]
async fn products_are_spread_over_a_cluster_and_each_call_is_charged_whole() {
    let node = Options::on(Stores::cluster()).start().await;
    for index in 0..12 {
        let team = node.with_token(
            node.post("/v1/products", json!({"id": format!("p{index}")})).await.ok()["token"].as_str().unwrap(),
        );
        let shared = |per: &str| with(bucket(20, "1h"), json!({"name": per, "per": per}));
        team.patch("/v1/product", json!({"limits": [shared("product"), shared("ip")]})).await.ok();
        let key =
            team.tenant_with_limits("acme", json!([quota(15), with(bucket(10, "1h"), json!({"per": "key"}))])).await;
        assert_eq!(admitted(&team, json!({"credential": key, "ip": "192.0.2.7"}), 30).await, 10);
        assert_eq!(team.limits("acme").await["limits"][0]["used"], 10);
    }
    let shards_in_use = node.options.stores.redis.iter().filter(|shard| !shard.command("keys *state*").is_empty());
    assert!(shards_in_use.count() > 1);
}

#[tokio::test]
async fn state_is_shared_at_once_and_changes_reach_every_node() {
    let options = Options::on(Stores::redis());
    let a = options.clone().start().await;
    let key = a.tenant_with_limits("acme", json!([quota(100)])).await;
    spend(&a, &key, 100).await;
    // On the same data directory, as two nodes on one machine would be by default.
    let b = options.start().await;
    has(&spend(&b, &key, 1).await, json!({"code": "quota_exceeded", "limits": [{"remaining": 0}]}));
    let on_b = async |key: &str, code: &str| eventually(code, async || (b.code(key).await == code).then_some(())).await;

    a.post("/v1/tenants/acme/grants", json!({"limit": "monthly", "amount": 10})).await.ok();
    on_b(&key, "ok").await;
    assert_eq!(admitted(&a, json!({"credential": key}), 20).await, 9);
    a.put("/v1/plans/acme", json!({"limits": [quota(200)]})).await.ok();
    on_b(&key, "ok").await;

    let hold = a.check(json!({"credential": key, "cost": 50, "hold": "1m"})).await["hold"].take();
    b.post(&format!("/v1/holds/{}/settle", hold.as_str().unwrap()), json!({"usage": {"points": 9}})).await.ok();
    let first = post_once(&a, "/v1/check", "once", json!({"credential": key})).await.ok();
    assert_eq!(post_once(&b, "/v1/check", "once", json!({"credential": key})).await.ok(), first);
    assert_eq!(a.limits("acme").await["limits"][0]["used"], 121);

    let (id, second) = a.key("acme", json!({})).await;
    on_b(&second, "ok").await;
    a.delete(&format!("/v1/keys/{id}")).await.ok();
    on_b(&second, "invalid_credential").await;

    let free = a.tenant("small", "free").await;
    a.put("/v1/load", json!({"load": 1.0})).await.ok();
    on_b(&free, "overloaded").await;

    a.put("/v1/plans/strict", strict_plan()).await.ok();
    let rude = a.tenant("rude", "strict").await;
    hammer_until_banned(&a, json!({"credential": rude})).await;
    on_b(&rude, "banned").await;
    b.delete("/v1/tenants/rude/penalties").await.ok();
    assert_ne!(a.code(&rude).await, "banned");
}

#[tokio::test]
async fn load_that_one_node_measures_counts_on_the_others() {
    let nodes = nodes(&Options::on(Stores::redis()), 2).await;
    let nobody_listens = format!("http://127.0.0.1:{}", harness::free_port());
    nodes[0].patch("/v1/product", json!({"upstream": nobody_listens, "load": {"errors": 0.1}})).await.ok();
    let key = nodes[0].tenant_with_limits("acme", json!([])).await;
    let heard = async || {
        assert_eq!(nodes[0].gateway.with_token(&key).get("/").await.status, 502);
        (nodes[1].get("/v1/load").await.ok()["load"].as_f64() > Some(0.5)).then_some(())
    };
    eventually("the other node has the load", heard).await;
}

#[tokio::test]
async fn the_slots_of_a_killed_node_come_back() {
    let mut nodes = nodes(&Options::on(Stores::redis()).real_clock(), 2).await;
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    nodes[0].patch("/v1/product", json!({"upstream": format!("http://{}", silent.local_addr().unwrap())})).await.ok();
    let key =
        nodes[0].tenant_with_limits("acme", json!([{"name": "slots", "algorithm": "concurrency", "limit": 2}])).await;
    known_everywhere(&nodes, &key).await;
    for _ in 0..2 {
        tokio::spawn(Reply::try_of(nodes[1].gateway.with_token(&key).request("GET", "/")));
    }
    eventually("both slots are taken", async || (nodes[0].code(&key).await == "rate_limit_exceeded").then_some(()))
        .await;
    drop(nodes.pop());
    eventually("both are free", async || (nodes[0].limits("acme").await["limits"][0]["used"] == 0).then_some(())).await;
}

#[tokio::test]
async fn a_node_whose_clock_is_an_hour_ahead_grants_nothing_extra() {
    let options = Options::on(Stores::redis()).real_clock();
    let nodes = [options.clone().start().await, options.elsewhere().clock_ahead("+1h").start().await];
    let key = nodes[0].tenant_with_limits("acme", json!([bucket(100, "1h")])).await;
    known_everywhere(&nodes, &key).await;
    let date = async |node: &Server| {
        chrono::DateTime::parse_from_rfc2822(node.get("/healthz").await.header("date").unwrap()).unwrap()
    };
    assert!((date(&nodes[1]).await - date(&nodes[0]).await).num_minutes() > 50, "the clock is really ahead");
    let started = Instant::now();
    let mut passed = 0;
    for node in nodes.iter().cycle().take(10) {
        passed += admitted(node, json!({"credential": key}), 40).await;
    }
    let refilled = started.elapsed().as_secs() as usize / 36;
    assert!((100..=100 + refilled + 1).contains(&passed), "{passed}");
}

#[tokio::test]
async fn windows_that_end_in_real_time_admit_exactly_their_limit_and_never_refuse_early() {
    let nodes = nodes(&Options::on(Stores::redis()).real_clock(), 2).await;
    let window = |limit: u64| json!([{"name": "it", "algorithm": "fixed_window", "limit": limit, "period": "1s"}]);
    let (tight, roomy) = (
        nodes[0].tenant_with_limits("tight", window(100)).await,
        nodes[0].tenant_with_limits("roomy", window(3000)).await,
    );
    known_everywhere(&nodes, &roomy).await;
    // By the second at which each window ends: the points admitted, and whether it refused any call.
    let windows = RefCell::new(BTreeMap::<String, (u64, bool)>::new());
    let caller = async |node: &Server| {
        while windows.borrow().len() <= 10 {
            let reply = node.post("/v1/check", json!({"credential": tight, "cost": 10})).await;
            let end = reply.header("x-ratelimit-reset").unwrap().to_owned();
            let allowed = reply.ok()["allowed"] == true;
            assert_eq!(node.code(&roomy).await, "ok");
            // Keeps the four callers far below the roomy limit.
            tokio::time::sleep(Duration::from_millis(10)).await;
            let mut windows = windows.borrow_mut();
            let (points, refused) = windows.entry(end).or_default();
            (*points, *refused) = (*points + if allowed { 10 } else { 0 }, *refused || !allowed);
        }
    };
    join_all(nodes.iter().cycle().take(4).map(caller)).await;
    assert!(windows.borrow().values().any(|(_, refused)| *refused));
    for (end, (points, refused)) in windows.take() {
        assert!(points == 100 || (points < 100 && !refused), "{points} in the window to {end}");
    }
}

#[tokio::test]
async fn of_fifty_simultaneous_first_calls_on_two_nodes_one_passes() {
    let nodes = nodes(&Options::on(Stores::redis()), 2).await;
    let key = nodes[0].tenant_with_limits("acme", json!([bucket(1, "1s")])).await;
    known_everywhere(&nodes, &key).await;
    let codes = join_all(nodes.iter().cycle().take(50).map(|node| node.code(&key))).await;
    assert_eq!(codes.iter().filter(|code| *code == "ok").count(), 1);
}
