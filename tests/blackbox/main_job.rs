//! From a plan to a usage report.

use harness::Server;
use serde_json::json;

#[tokio::test]
async fn a_call_is_priced_limited_and_reported() {
    let server = Server::start().await;
    let routes = json!([{"name": "lookup", "method": "GET", "path": "/items/{id}"}, {"name": "search", "path": "/search", "cost": 10}]);
    server.put("/v1/routes", json!({"routes": routes})).await.ok();
    let limits = json!([
        {"name": "burst", "algorithm": "token_bucket", "limit": 100, "period": "1s", "burst": 200},
        {"name": "monthly", "algorithm": "quota", "limit": 21, "period": "billing"}]);
    let key = server.tenant_with_limits("acme", limits).await;
    let call = |path: &str| json!({"credential": key, "method": "GET", "path": path, "ip": "192.0.2.7"});

    let expected = json!({"allowed": true, "code": "ok", "status": 200, "tenant": "acme", "cost": 10, "delay_ms": 0, "retry_after_ms": null,
        "limits": [{"name": "burst", "limit": 200, "remaining": 190, "reset_ms": 100},
                   {"name": "monthly", "limit": 21, "remaining": 11, "reset_ms": 2_678_400_000u64}]});
    assert_eq!(server.check(call("/search")).await, expected);
    assert_eq!(server.check(call("/search")).await["code"], "ok");
    let refusal = server.check(call("/search")).await;
    assert_eq!((&refusal["code"], &refusal["violated"]), (&json!("quota_exceeded"), &json!(["monthly"])));
    assert_eq!(server.check(call("/items/7")).await["code"], "ok");

    let usage = server.usage("acme").await;
    assert_eq!((&usage["totals"], &usage["refused"]), (&json!({"requests": 3, "points": 21}), &json!(1)));
    assert_eq!(server.with_token(&key).get("/v1/me/usage").await.ok(), usage);
    assert_eq!(server.limits("acme").await["limits"][0]["remaining"], 179);
}
