//! Reserving usage, and settling it later.

use futures_util::future::join_all;
use harness::{Reply, Server};
use serde_json::{Value, json};

use crate::shorthand::{bucket, has, post_once, quota, spend, text, with};

async fn hold(server: &Server, key: &str, cost: u64) -> Value {
    server.check(json!({"credential": key, "cost": cost, "hold": "60s"})).await
}

async fn act(server: &Server, verdict: &Value, action: &str, body: Value) -> Reply {
    server.post(&format!("/v1/holds/{}/{action}", text(&verdict["hold"])), body).await
}

fn points(amount: u64) -> Value {
    json!({"usage": {"points": amount}})
}

#[tokio::test]
async fn a_settle_records_the_real_amount_once_even_above_the_hold() {
    let server = Server::start().await;
    let key = server.tenant_with_limits("acme", json!([quota(100)])).await;
    let (small, large) = (hold(&server, &key, 50).await, hold(&server, &key, 50).await);
    assert_eq!(server.code(&key).await, "quota_exceeded");
    assert_eq!(server.usage("acme").await["totals"], json!({"requests": 0, "points": 0}));
    for _ in 0..2 {
        has(
            &act(&server, &small, "settle", points(5)).await.ok(),
            json!({"status": "settled", "usage": {"points": 5}}),
        );
        has(&server.limits("acme").await, json!({"limits": [{"used": 55, "held": 50}]}));
    }
    act(&server, &small, "settle", points(6)).await.problem(409, "other amounts");
    assert_eq!(act(&server, &small, "release", json!({})).await.ok()["status"], "settled");
    act(&server, &large, "settle", points(200)).await.ok();
    has(&server.limits("acme").await, json!({"limits": [{"used": 205, "held": 0, "remaining": 0}]}));
    assert_eq!(server.usage("acme").await["totals"], json!({"requests": 2, "points": 205}));
}

#[tokio::test]
async fn parallel_holds_never_overdraw() {
    let server = Server::start().await;
    let key = server.tenant_with_limits("acme", json!([quota(100)])).await;
    let verdicts = join_all((0..20).map(|_| hold(&server, &key, 30))).await;
    assert_eq!(verdicts.iter().filter(|verdict| verdict["allowed"] == true).count(), 3);
    assert_eq!(verdicts.iter().filter(|verdict| verdict["hold"].is_string()).count(), 3);
}

#[tokio::test]
async fn release_and_expiry_return_quota_and_slots_but_not_rate() {
    let server = Server::start().await;
    let slots = json!({"name": "slots", "algorithm": "concurrency", "limit": 2});
    let window = with(bucket(100, "1h"), json!({"algorithm": "fixed_window"}));
    let key = server.tenant_with_limits("acme", json!([quota(100), slots, window])).await;
    assert_eq!(spend(&server, &key, 0).await["limits"][1]["remaining"], 2);
    let (released, lapsed) = (hold(&server, &key, 10).await, hold(&server, &key, 20).await);
    has(&hold(&server, &key, 1).await, json!({"status": 429, "violated": ["slots"]}));
    for _ in 0..2 {
        assert_eq!(act(&server, &released, "release", json!({})).await.ok()["status"], "released");
        has(&server.limits("acme").await, json!({"limits": [{"used": 20}, {"used": 1}, {"used": 30}]}));
    }
    server.advance_ms(60_000).await;
    has(&server.limits("acme").await, json!({"limits": [{"used": 0}, {"used": 0}, {"used": 30}]}));
    assert_eq!(server.get(&format!("/v1/holds/{}", text(&lapsed["hold"]))).await.ok()["status"], "expired");
    act(&server, &lapsed, "extend", json!({})).await.problem(409, "expired");
    assert_eq!(server.usage("acme").await["totals"]["points"], 0);
}

#[tokio::test]
async fn a_hold_survives_a_crash_with_its_extension() {
    let server = Server::start().await;
    let key = server.tenant_with_limits("acme", json!([quota(100)])).await;
    let call = json!({"credential": key, "cost": 100, "hold": "60s"});
    let held = post_once(&server, "/v1/check", "job-1", call.clone()).await.ok();
    let extended = act(&server, &held, "extend", json!({"ttl": "10m"})).await.ok();
    has(&extended, json!({"status": "open", "expires_at": "2027-01-01T00:10:00Z"}));
    let server = server.kill().start().await;
    server.advance_ms(300_000).await;
    assert_eq!(server.code(&key).await, "quota_exceeded");
    assert_eq!(post_once(&server, "/v1/check", "job-1", call).await.ok()["hold"], held["hold"]);
    act(&server, &held, "settle", points(40)).await.ok();
    let server = server.kill().start().await;
    act(&server, &held, "settle", points(40)).await.ok();
    has(&server.limits("acme").await, json!({"limits": [{"used": 40}]}));
    assert_eq!(server.usage("acme").await["totals"]["points"], 40);
}

#[tokio::test]
async fn a_late_settle_belongs_to_the_period_that_admitted_the_call() {
    let server = Server::start().await;
    let key = server.tenant_with_limits("acme", json!([quota(100)])).await;
    server.set_clock("2027-01-31T23:59:30Z").await;
    let held = hold(&server, &key, 10).await;
    server.set_clock("2027-02-02T00:00:00Z").await;
    act(&server, &held, "settle", points(42)).await.ok();
    has(&server.limits("acme").await, json!({"limits": [{"used": 0}]}));
    assert_eq!(server.usage("acme").await["totals"]["points"], 0);
    assert_eq!(server.get("/v1/tenants/acme/usage?to=2027-02-01T00:00:00Z").await.ok()["totals"]["points"], 42);
}

#[tokio::test]
async fn a_hold_takes_its_routes_reserve_and_a_meter_that_is_left_out_stands() {
    let server = Server::start().await;
    let routes = json!([{"name": "chat", "path": "/chat", "cost": 3, "reserve": {"tokens": 4096}}]);
    server.put("/v1/routes", json!({"routes": routes})).await.ok();
    let key = server.tenant_with_limits("acme", json!([with(quota(5000), json!({"meter": "tokens"}))])).await;
    for (tokens, remaining) in [(0, 904), (900, 904), (1, 4)] {
        let held = server.check(json!({"credential": key, "path": "/chat", "hold": "1m"})).await;
        has(&held, json!({"code": "ok", "limits": [{"remaining": remaining}]}));
        act(&server, &held, "settle", json!({"usage": {"tokenz": 1}})).await.problem(422, "no meter");
        act(&server, &held, "settle", json!({"usage": {"tokens": tokens}})).await.ok();
    }
    assert_eq!(server.usage("acme").await["totals"], json!({"requests": 3, "points": 9, "tokens": 901}));
}

#[tokio::test]
async fn another_products_hold_is_a_404() {
    let server = Server::start().await;
    let held = hold(&server, &server.tenant("acme", "free").await, 1).await;
    let maps = server.with_token(text(&server.post("/v1/products", json!({"id": "maps"})).await.ok()["token"]));
    maps.post(&format!("/v1/holds/{}/settle", text(&held["hold"])), json!({})).await.problem(404, "no hold");
    server.post("/v1/holds/hold_1/release", json!({})).await.problem(404, "no hold");
}
