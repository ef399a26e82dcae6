//! Limits that follow a pushed load.

use harness::Server;
use serde_json::json;

use crate::shorthand::{admitted, has, spend, text};

#[tokio::test]
async fn limits_are_generous_when_idle_tighten_under_load_and_return_when_the_signal_lapses() {
    let server = Server::start().await;
    let plan = json!({"adaptive": {"curve": [[0.0, 1.2], [0.6, 1.0], [1.0, 0.5]]}, "reputation": null});
    server.patch("/v1/plans/free", plan).await.ok();
    let key = server.tenant("acme", "free").await;
    for (load, limit) in [(0.0, 120), (0.3, 110), (0.8, 75), (1.0, 50)] {
        server.put("/v1/load", json!({"load": load, "ttl": "30s"})).await.ok();
        assert_eq!(spend(&server, &key, 0).await["limits"][0]["limit"], limit);
    }
    assert_eq!(admitted(&server, json!({"credential": key}), 60).await, 50);
    server.advance_ms(29_999).await;
    has(&spend(&server, &key, 1).await, json!({"code": "overloaded", "status": 503}));
    server.advance_ms(1).await;
    has(&spend(&server, &key, 1).await, json!({"code": "ok", "limits": [{"limit": 100}]}));
    has(&server.get("/v1/load").await.ok(), json!({"load": null, "signals": [], "plans": {"free": {"factor": 1.0}}}));
}

#[tokio::test]
async fn the_highest_signal_counts_unless_an_admin_overrules_it() {
    let server = Server::start().await;
    let token = server.post("/v1/tokens", json!({"name": "probe", "role": "checker"})).await.ok();
    let checker = server.with_token(text(&token["secret"]));
    checker.put("/v1/load", json!({"load": 0.9, "source": "db", "ttl": "1m"})).await.ok();
    let load = checker.put("/v1/load", json!({"load": 0.2, "ttl": "1m"})).await.ok();
    has(&load, json!({"load": 0.9, "signals": [{"source": "db"}, {"source": "pushed", "load": 0.2}]}));

    let calm = json!({"load": 0.1, "override": true, "ttl": "10s"});
    checker.put("/v1/load", calm.clone()).await.problem(403, "admin");
    assert_eq!(server.put("/v1/load", calm).await.ok()["load"], 0.1);
    server.advance_ms(10_000).await;
    assert_eq!(server.get("/v1/load").await.ok()["load"], 0.9);
    server.delete("/v1/load").await.ok();
    has(&server.get("/v1/load").await.ok(), json!({"load": null}));
}

#[tokio::test]
async fn the_starter_plans_shed_anonymous_then_free_then_paid_and_never_enterprise() {
    const PLANS: [&str; 4] = ["anonymous", "free", "paid", "enterprise"];
    let server = Server::start().await;
    let keys = futures_util::future::join_all(PLANS.map(|plan| server.tenant(plan, plan))).await;
    for (load, shedding) in [(0.6, 0), (0.7, 1), (0.98, 2), (1.0, 3)] {
        server.put("/v1/load", json!({"load": load})).await.ok();
        for (rank, key) in keys.iter().enumerate() {
            // These calls cost nothing, so only shedding refuses them. The smallest share shed is a quarter.
            let passed = admitted(&server, json!({"credential": key, "cost": 0}), 200).await;
            let expected = match (rank < shedding, load < 1.0) {
                (false, _) => 200..=200,
                (true, true) => 1..=199,
                (true, false) => 0..=0,
            };
            assert!(expected.contains(&passed), "{passed} of {} at {load}", PLANS[rank]);
        }
    }
    has(&spend(&server, &keys[1], 1).await, json!({"code": "overloaded", "status": 503, "retry_after_ms": 1000}));
    has(&spend(&server, &keys[3], 1).await, json!({"limits": [{"limit": 100_000}]}));
}
