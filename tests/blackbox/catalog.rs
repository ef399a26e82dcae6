//! Products, routes, meters and plans.

use harness::Server;
use serde_json::json;

use crate::shorthand::{admitted, bucket, has, list, quota, spend, text, with};

#[tokio::test]
async fn products_have_their_own_plans_tenants_and_keys() {
    let server = Server::start().await;
    let product = server.post("/v1/products", json!({"id": "maps", "hosts": ["Maps.Test"]})).await.ok();
    has(&product, json!({"id": "maps", "hosts": ["maps.test"], "anonymous_plan": "anonymous"}));
    server.post("/v1/products", json!({"id": "maps"})).await.problem(409, "exists");
    server.post("/v1/products", json!({"id": "b", "hosts": ["maps.test"]})).await.problem(409, "belongs to");
    has(&list(&server, "/v1/products").await, json!([{"id": "default"}, {"id": "maps"}]));

    let maps = server.with_token(text(&product["token"]));
    let own = server.tenant_with_limits("acme", json!([quota(1)])).await;
    maps.get("/v1/tenants/acme").await.problem(404, "no tenant");
    maps.get("/v1/plans/acme").await.problem(404, "no plan");
    assert_eq!(maps.code(&own).await, "invalid_credential");
    let other = maps.tenant_with_limits("acme", json!([quota(1)])).await;
    assert_eq!([server.code(&own).await, maps.code(&other).await], ["ok", "ok"]);
    has(&maps.get("/v1/usage").await.ok(), json!({"totals": {"requests": 1}}));
    maps.patch("/v1/product", json!({"hosts": ["other.test"]})).await.problem(403, "root");
    maps.post("/v1/products", json!({"id": "c"})).await.problem(403, "root");
}

#[tokio::test]
async fn a_patch_keeps_other_settings_and_null_restores_a_default() {
    let server = Server::start().await;
    server.patch("/v1/product", json!({"name": "Maps", "anonymous_plan": "free"})).await.ok();
    let product = server.patch("/v1/product", json!({"anonymous_plan": null})).await.ok();
    has(&product, json!({"name": "Maps", "anonymous_plan": "anonymous"}));
}

#[tokio::test]
async fn the_most_specific_route_sets_the_cost() {
    let server = Server::start().await;
    let routes = json!([
        {"name": "rest", "path": "/items/{*rest}", "cost": 2},
        {"name": "item", "path": "/items/{id}", "cost": 3},
        {"name": "read", "method": "get", "path": "/items/{id}", "cost": 4},
        {"name": "top", "path": "/items/top", "cost": 5},
        {"name": "health", "path": "/health", "cost": 0}]);
    let table = server.put("/v1/routes", json!({"routes": routes, "default_cost": 7})).await.ok();
    assert_eq!(server.put("/v1/routes", server.get("/v1/routes").await.ok()).await.ok(), table);
    let key = server.tenant("acme", "paid").await;
    for (method, path, cost) in [
        ("GET", "/items/1/parts", 2),
        ("POST", "/items/1", 3),
        ("GET", "/items/1?x=/y", 4),
        ("HEAD", "/items/1", 4),
        ("GET", "/items/top", 5),
        ("GET", "/health", 0),
        ("GET", "/health/export", 7),
        ("GET", "/export/health", 7),
    ] {
        let verdict = server.check(json!({"credential": key, "method": method, "path": path})).await;
        assert_eq!((&verdict["code"], &verdict["cost"]), (&json!("ok"), &json!(cost)), "{method} {path}");
    }
}

#[tokio::test]
async fn every_spelling_of_a_path_costs_the_same_or_is_refused() {
    let server = Server::start().await;
    let routes = json!([{"name": "cheap", "path": "/cheap/{*rest}"}, {"name": "export", "path": "/export", "cost": 50},
        {"name": "export", "path": "/export.json", "cost": 50}, {"name": "report", "path": "/GetReport", "cost": 50}]);
    server.put("/v1/routes", json!({"routes": routes})).await.ok();
    let key = server.tenant("acme", "paid").await;
    let call = async |path: &str| server.check(json!({"credential": key, "path": path})).await;
    let priced = "/cheap/../export /cheap/%2e%2e/export /cheap/.%2E/export /./export /export/ //export /export/. \
        /%65xport /EXPORT /export? /export.json /GetReport /getreport";
    for path in priced.split(' ') {
        assert_eq!(call(path).await["cost"], 50, "{path}");
    }
    let refused = r"export /../export /cheap/..%2Fexport /cheap/..;/export /cheap\..\export /export;a=1 /export%2F /export%00 /export% /export#a";
    for path in refused.split(' ') {
        let verdict = call(path).await;
        assert_eq!((&verdict["code"], &verdict["status"]), (&json!("invalid_path"), &json!(400)), "{path}");
    }
    server.put("/v1/routes", json!({"routes": routes, "default_cost": null})).await.ok();
    has(&call("/export.xml").await, json!({"code": "forbidden", "status": 403}));
}

#[tokio::test]
async fn what_a_limit_or_a_setting_names_cannot_be_removed() {
    let server = Server::start().await;
    server.put("/v1/routes", json!({"routes": [{"name": "search", "path": "/search"}]})).await.ok();
    server.put("/v1/meters/tokens", json!({})).await.ok();
    let limits = json!([with(bucket(5, "1s"), json!({"routes": ["search"], "meter": "tokens"}))]);
    for (path, owner) in [("/v1/plans/free", "the plan `free`"), ("/v1/product", "the product's settings")] {
        server.patch(path, json!({"limits": limits})).await.ok();
        server.put("/v1/routes", json!({"routes": [{"name": "find", "path": "/search"}]})).await.problem(409, owner);
        server.delete("/v1/meters/tokens").await.problem(409, owner);
        server.patch(path, json!({"limits": []})).await.ok();
    }
    server.delete("/v1/plans/anonymous").await.problem(409, "anonymous_plan");
    server.delete("/v1/meters/tokens").await.ok();
    server.get("/v1/meters/tokens").await.problem(404, "no meter");
}

#[tokio::test]
async fn the_starter_plans_admit_their_hourly_points() {
    let server = Server::start().await;
    let ids = json!([{"id": "anonymous"}, {"id": "enterprise"}, {"id": "free"}, {"id": "paid"}]);
    has(&list(&server, "/v1/plans").await, ids);
    for (plan, points) in [("anonymous", 30), ("free", 100), ("paid", 10_000), ("enterprise", 100_000)] {
        let key = server.tenant(plan, plan).await;
        has(&spend(&server, &key, points).await, json!({"code": "ok", "limits": [{"name": "hourly", "remaining": 0}]}));
        assert_eq!(server.code(&key).await, "rate_limit_exceeded");
    }
}

#[tokio::test]
async fn a_new_version_applies_at_once_and_keeps_what_was_used() {
    let server = Server::start().await;
    let key = server.tenant_with_limits("acme", json!([quota(100)])).await;
    spend(&server, &key, 80).await;
    let lowered = server.put("/v1/plans/acme", json!({"limits": [quota(50)]})).await;
    assert_eq!((lowered.status, &lowered.json["version"]), (200, &json!(2)));
    assert_eq!(server.code(&key).await, "quota_exceeded");
    has(&server.limits("acme").await, json!({"limits": [{"limit": 50, "used": 80, "remaining": 0}]}));

    server.patch("/v1/plans/acme", json!({"limits": [with(quota(95), json!({"name": "renamed"}))]})).await.ok();
    has(&spend(&server, &key, 5).await, json!({"limits": [{"name": "renamed", "remaining": 10}]}));
    let versions = json!([{"version": 3}, {"version": 2, "limits": [{"limit": 50}]}, {"version": 1}]);
    has(&list(&server, "/v1/plans/acme/versions").await, versions);
}

#[tokio::test]
async fn an_archived_plan_keeps_its_tenants_and_takes_no_more() {
    let server = Server::start().await;
    let key = server.tenant("acme", "free").await;
    server.delete("/v1/plans/free").await.ok();
    assert_eq!(server.code(&key).await, "ok");
    server.put("/v1/tenants/acme", json!({"plan": "free", "name": "Acme"})).await.ok();
    server.put("/v1/tenants/late", json!({"plan": "free"})).await.problem(422, "archived");
    server.patch("/v1/plans/free", json!({"name": "Free"})).await.problem(409, "archived");
    server.put("/v1/plans/free", json!({"limits": []})).await.ok();
    server.put("/v1/tenants/late", json!({"plan": "free"})).await.ok();
}

#[tokio::test]
async fn every_algorithm_and_option_can_be_written_in_a_plan() {
    let server = Server::start().await;
    for (index, (fields, passing)) in [
        (json!({"algorithm": "token_bucket", "burst": 5, "refill": "interval"}), 5),
        (json!({"algorithm": "fixed_window", "start": "first_request"}), 3),
        (json!({"algorithm": "sliding_window"}), 3),
        (json!({"algorithm": "sliding_window", "segments": 6}), 3),
        (json!({"algorithm": "sliding_log"}), 3),
        (json!({"algorithm": "leaky_bucket", "queue": 1}), 2),
        (json!({"algorithm": "concurrency", "period": null, "burst": 1, "delay": "1s"}), 4),
        (json!({"algorithm": "quota", "period": "lifetime"}), 3),
        (json!({"algorithm": "quota", "period": "week", "limit": 0}), 0),
        (json!({"algorithm": "quota", "period": "day", "overage": true}), 10),
    ]
    .into_iter()
    .enumerate()
    {
        let limit = with(bucket(3, "1m"), fields);
        let key = server.tenant_with_limits(&format!("t{index}"), json!([limit])).await;
        assert_eq!(admitted(&server, json!({"credential": key, "hold": "1m"}), 10).await, passing, "{limit}");
    }
}
