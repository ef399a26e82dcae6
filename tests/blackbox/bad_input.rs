//! A bad request names its cause and changes nothing.

use harness::{Reply, Server};
use serde_json::{Value, json};

use crate::shorthand::{bucket, has, list, quota, with};

async fn send(server: &Server, method: &str, path: &str, body: impl Into<reqwest::Body>) -> Reply {
    Reply::of(server.request(method, path).body(body)).await
}

#[track_caller]
fn names(reply: Reply, field: &str) {
    reply.problem(422, "invalid_field");
    assert_eq!(reply.json["field"], field, "{}", reply.text);
}

#[tokio::test]
async fn a_body_that_is_not_a_json_object_is_a_400() {
    let server = Server::start().await;
    let deep = format!(r#"{{"metadata": {{"a": {}"#, "[".repeat(100_000));
    let bodies: [&[u8]; 7] = [b"{", b"{,}", b"[]", b"null", b"plan=free", b"{} {}", b"{\"\xff\": 1}"];
    for (method, path) in [("PUT", "/v1/tenants/a"), ("PATCH", "/v1/product"), ("POST", "/v1/check")] {
        for body in bodies {
            send(&server, method, path, body).await.problem(400, "malformed_json");
        }
    }
    send(&server, "PUT", "/v1/tenants/a", deep).await.problem(400, "recursion limit");
    assert_eq!(list(&server, "/v1/tenants").await, json!([]));
}

#[tokio::test]
async fn the_deepest_metadata_that_is_accepted_can_be_read_back() {
    let server = Server::start().await;
    let body =
        |depth| format!(r#"{{"plan": "free", "metadata": {{"a": {}{}}}}}"#, "[".repeat(depth), "]".repeat(depth));
    send(&server, "PUT", "/v1/tenants/deep", body(126)).await.problem(400, "recursion limit");
    assert_eq!(send(&server, "PUT", "/v1/tenants/deep", body(125)).await.status, 201);
    for path in ["/v1/tenants/deep", "/v1/tenants", "/v1/audit-log"] {
        assert_eq!(server.get(path).await.status, 200, "{path}");
    }
}

#[tokio::test]
async fn a_body_may_have_one_mebibyte() {
    let server = Server::start().await;
    let padded = |size: usize| format!("{{{}}}", " ".repeat(size - 2));
    for (method, path) in [("POST", "/v1/check"), ("PATCH", "/v1/product")] {
        send(&server, method, path, padded(1 << 20)).await.ok();
        send(&server, method, path, padded((1 << 20) + 1)).await.problem(413, "1048576 bytes");
    }
}

#[tokio::test]
async fn a_bad_plan_names_its_field_and_makes_no_version() {
    let server = Server::start().await;
    let before = server.get("/v1/plans/free").await.ok();
    for (change, field) in [
        (json!({"period": "0s"}), "period"),
        (json!({"period": "-1s"}), "period"),
        (json!({"period": "1month"}), "period"),
        (json!({"period": null}), "period"),
        (json!({"limit": 0}), "limit"),
        (json!({"limit": 1.5}), "limit"),
        (json!({"limit": 1u64 << 53}), "limit"),
        (json!({"limt": 5}), "limt"),
        (json!({"algorithm": "magic"}), "algorithm"),
        (json!({"algorithm": "quota"}), "period"),
        (json!({"queue": 5}), "queue"),
        (json!({"name": "a\"b"}), "name"),
        (json!({"meter": "tokens"}), "meter"),
        (json!({"where": {"model": "large"}}), "where"),
        (json!({"per": "product"}), "per"),
        (json!({"status": 200}), "status"),
    ] {
        let plan = json!({"limits": [quota(5), with(bucket(5, "1s"), change)]});
        names(server.put("/v1/plans/free", plan).await, &format!("limits[1].{field}"));
    }
    names(server.put("/v1/plans/free", json!({})).await, "limits");
    names(server.put("/v1/plans/free", json!({"limits": [quota(1), quota(2)]})).await, "limits[1].name");
    names(server.patch("/v1/plans/free", json!({"limts": null})).await, "limts");
    names(server.patch("/v1/plans/free", json!({"limits": null})).await, "limits");
    names(server.patch("/v1/plans/free", json!({"adaptive": {"curve": [[1, 1], [0, 1]]}})).await, "adaptive.curve");
    assert_eq!(server.get("/v1/plans/free").await.ok(), before);
}

#[tokio::test]
async fn a_bad_check_names_its_field_and_spends_nothing() {
    let server = Server::start().await;
    let key = server.tenant_with_limits("acme", json!([quota(10)])).await;
    for (fields, field) in [
        (json!({"cost": 0.5}), "cost"),
        (json!({"cost": -1}), "cost"),
        (json!({"cost": 1u64 << 63}), "cost"),
        (json!({"cost": 1e30}), "cost"),
        (json!({"cost": "1"}), "cost"),
        (json!({"cots": 1}), "cots"),
        (json!({"ip": "192.0.2"}), "ip"),
        (json!({"user": "a\0b"}), "user"),
        (json!({"usage": {"tokens": 1}}), "usage"),
        (json!({"usage": {"requests": 0}}), "usage.requests"),
        (json!({"dimensions": {"model": "large"}}), "dimensions"),
        (json!({"hold": "0s"}), "hold"),
        (json!({"hold": "8d"}), "hold"),
    ] {
        let (good, bad) = (json!({"credential": key}), with(json!({"credential": key}), fields));
        names(server.post("/v1/check", bad.clone()).await, field);
        names(server.post("/v1/check/batch", json!({"checks": [good, bad]})).await, &format!("checks[1].{field}"));
    }
    names(server.post("/v1/check/batch", json!({"checks": vec![json!({"credential": key}); 1001]})).await, "checks");
    has(&server.limits("acme").await, json!({"limits": [{"remaining": 10}]}));
    has(&server.usage("acme").await, json!({"totals": {"requests": 0}, "refused": 0}));
}

#[tokio::test]
async fn bad_tenants_routes_and_settings_name_their_fields() {
    let server = Server::start().await;
    let state = async || -> Vec<Value> {
        let paths = ["/v1/tenants", "/v1/routes", "/v1/product", "/v1/meters", "/v1/blocks", "/v1/load"];
        futures_util::future::join_all(paths.map(async |path| server.get(path).await.ok())).await
    };
    let before = state().await;
    for (fields, field) in [
        (json!({"plan": "gold"}), "plan"),
        (json!({"plan": null}), "plan"),
        (json!({"plan": "a\0"}), "plan"),
        (json!({"name": "a\0b"}), "name"),
        (json!({"email": "nobody"}), "email"),
        (json!({"timezone": "Mars/Olympus"}), "timezone"),
        (json!({"billing_anchor": "2027-02-30T00:00:00Z"}), "billing_anchor"),
        (json!({"overrides": {"daily": {"limit": 1}}}), "overrides.daily"),
        (json!({"overrides": {"hourly": {"limit": 0}}}), "overrides.hourly.limit"),
        (json!({"metadata": {"a": "x".repeat(20_000)}}), "metadata"),
    ] {
        names(server.put("/v1/tenants/acme", with(json!({"plan": "free"}), fields)).await, field);
    }
    for (fields, field) in [
        (json!({"cost": -1}), "cost"),
        (json!({"cost": 1u64 << 63}), "cost"),
        (json!({"method": "FETCH"}), "method"),
        (json!({"path": "search"}), "path"),
        (json!({"path": "/items/:id"}), "path"),
        (json!({"path": "/{*rest}/more"}), "path"),
        (json!({"path": "/a\0b"}), "path"),
        (json!({"path": "/FIRST/"}), "path"),
    ] {
        let routes = json!([{"name": "first", "path": "/first"}, with(json!({"name": "b", "path": "/b"}), fields)]);
        names(server.put("/v1/routes", json!({"routes": routes})).await, &format!("routes[1].{field}"));
    }
    for (fields, field) in [
        (json!({"upstream": "not a url"}), "upstream"),
        (json!({"upstream": "ftp://127.0.0.1"}), "upstream"),
        (json!({"hosts": ["https://maps.test"]}), "hosts"),
        (json!({"anonymous_plan": "gold"}), "anonymous_plan"),
        (json!({"load": {"in_flight": 0}}), "load.in_flight"),
        (json!({"limits": [with(bucket(1, "1s"), json!({"tiers": ["gold"]}))]}), "limits[0].tiers"),
    ] {
        names(server.patch("/v1/product", fields).await, field);
    }
    names(server.put("/v1/meters/points", json!({})).await, "id");
    names(server.put("/v1/meters/tokens", json!({"dimensions": ["route"]})).await, "dimensions");
    names(server.post("/v1/blocks", json!({"cidr": "192.0.2.0/33"})).await, "cidr");
    names(server.put("/v1/load", json!({"load": 1.5})).await, "load");
    assert_eq!(state().await, before);
}

#[tokio::test]
async fn a_bad_url_is_a_problem_that_says_why() {
    let server = Server::start().await;
    server.tenant("acme", "free").await;
    server.get("/v1/tenants/a%00b").await.problem(400, "%00");
    server.get("/v1/tenants?plan=%00").await.problem(400, "%00");
    server.put("/v1/tenants/%FF", json!({"plan": "free"})).await.problem(422, "UTF-8");
    server.get("/v1/tenant").await.problem(404, "no operation");
    server.get("/v1/check").await.problem(405, "does not take GET");
    for (path, field) in [
        ("/v1/tenants?limit=0", "limit"),
        ("/v1/tenants?limit=many", "limit"),
        ("/v1/tenants?cursor=zz", "cursor"),
        ("/v1/tenants?cursor=00", "cursor"),
        ("/v1/blocks?cursor=zz", "cursor"),
        ("/v1/plans?page=2", "page"),
        ("/v1/tenants/acme/usage?from=yesterday", "from"),
        ("/v1/tenants/acme/usage?from=2027-01-02T00:00:00Z&to=2027-01-01T00:00:00Z", "to"),
        ("/v1/tenants/acme/usage?window=minute", "window"),
        ("/v1/tenants/acme/usage?group_by=colour", "group_by"),
        ("/v1/tenants/acme/limits?ip=nowhere", "ip"),
        ("/v1/traffic?last=2h", "last"),
        ("/v1/refusals?code=nope", "code"),
    ] {
        names(server.get(path).await, field);
    }
}

#[tokio::test]
async fn dimensions_too_long_for_the_ledger_are_refused() {
    let server = Server::start().await;
    let labels: Vec<_> = (0..8).map(|number| format!("d{number}")).collect();
    server.put("/v1/meters/tokens", json!({"dimensions": labels})).await.ok();
    let dimensions: serde_json::Map<_, _> =
        labels.into_iter().map(|name| (name, "\u{1f600}".repeat(64).into())).collect();
    server.post("/v1/check", json!({"dimensions": dimensions})).await.problem(422, "2000 bytes");
}
