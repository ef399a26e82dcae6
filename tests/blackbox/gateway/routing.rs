//! Which upstream a call goes to, with which path, and at what price.

use harness::Server;
use serde_json::json;

use super::{Rig, calls, get, per_minute};
use crate::mock_upstream::{Upstream, sha256, unreachable};
use crate::shorthand::quota;

#[tokio::test]
async fn without_an_upstream_nothing_is_spent_and_the_answer_names_the_fix() {
    let rig = Rig::start(json!([per_minute(1), quota(1)])).await;
    rig.configure(json!({"upstream": null})).await;
    rig.get("/", &[]).await.problem(502, "PATCH /v1/product");
    assert_eq!(rig.used().await, [0, 0]);
    rig.billed(calls(0)).await;
}

#[tokio::test]
async fn the_upstream_gets_the_path_that_was_priced() {
    let rig = Rig::start(json!([quota(10_000)])).await;
    rig.routes(json!([
        {"name": "cheap", "path": "/cheap/{*rest}", "cost": 2}, {"name": "health", "path": "/health", "cost": 0},
        {"name": "export", "path": "/export", "cost": 50}, {"name": "export", "path": "/export.json", "cost": 50},
        {"name": "report", "path": "/GetReport", "cost": 10}]))
        .await;
    let mut spent = 0;
    for (sent, forwarded, cost) in [
        ("/cheap/a%20b?q=/../%2e&r", "/cheap/a%20b?q=/../%2e&r", 2),
        ("/cheap/../export", "/export", 50),
        ("/cheap/%2e%2e/export", "/export", 50),
        ("/export/", "/export/", 50),
        ("//export", "/export", 50),
        ("/%65xport", "/%65xport", 50),
        ("/export.json", "/export.json", 50),
        ("http://api.test/export", "/export", 50),
        ("/GetReport", "/GetReport", 10),
        ("/getreport", "/getreport", 10),
        ("/health", "/health", 0),
        ("/health/export", "/health/export", 1),
        ("/export/health", "/export/health", 1),
    ] {
        assert_eq!(rig.answer_to(&format!("GET {sent}"), &[]).await.subject(), "200", "{sent}");
        spent += cost;
        assert_eq!((rig.upstream.last().subject(), rig.used().await), (forwarded, vec![spent]), "{sent}");
    }
    let forwarded = rig.upstream.calls().len();
    for sent in ["/../export", "/cheap/..%2fexport", "/cheap/..;/export", "/export;a", "/export%00", "/export%2"] {
        assert_eq!(rig.answer_to(&format!("GET {sent}"), &[]).await.subject(), "400", "{sent}");
    }
    rig.server.put("/v1/routes", json!({"routes": [], "default_cost": null})).await.ok();
    rig.get("/export.xml", &[]).await.problem(403, "not one of the product's routes");
    assert_eq!((rig.upstream.calls().len(), rig.used().await), (forwarded, vec![spent]));
}

#[tokio::test]
async fn the_host_picks_the_product() {
    let rig = Rig::start(json!([])).await;
    let maps = rig.server.post("/v1/products", json!({"id": "maps", "hosts": ["maps.test"]})).await.ok();
    let maps_key = rig.server.with_token(maps["token"].as_str().unwrap()).tenant("hiker", "free").await;
    let (hiker, upstream) = (rig.client.with_token(&maps_key), Upstream::start().await);
    rig.server.patch("/v1/products/maps", json!({"upstream": upstream.url})).await.ok();
    rig.configure(json!({"hosts": ["api.test"]})).await;

    get(&hiker, "/", &[("Host", "MAPS.test.:8000")]).await.ok();
    rig.get("/", &[("Host", "api.test"), ("X-Forwarded-Host", "maps.test")]).await.ok();
    rig.get("/", &[("Host", "maps.test")]).await.problem(401, "invalid_credential");
    rig.get("/", &[("Host", "other.test")]).await.problem(404, "unknown_host");
    for (upstream, tenant) in [(&upstream, "hiker"), (&rig.upstream, "acme")] {
        assert_eq!((upstream.calls().len(), upstream.last().get("x-tallygate-tenant")), (1, Some(tenant)));
    }
}

#[tokio::test]
async fn upstreams_share_calls_by_weight_and_a_route_may_have_its_own() {
    let rig = Rig::start(json!([])).await;
    let (light, spare) = (Upstream::start().await, Upstream::start().await);
    let weighted = json!([{"url": rig.upstream.url, "weight": 4}, {"url": light.url}, {"url": spare.url, "weight": 0}]);
    rig.configure(json!({"upstream": weighted})).await;
    for _ in 0..200 {
        rig.get("/", &[]).await.ok();
    }
    // 40 are expected, and these bounds are six standard deviations away.
    assert!((6..=74).contains(&light.calls().len()), "{}", light.calls().len());
    assert_eq!(rig.upstream.calls().len() + light.calls().len(), 200);

    rig.routes(json!([{"name": "files", "path": "/files/{*rest}", "upstream": format!("{}/v2/", spare.url)}])).await;
    rig.get("/files/a?b=c", &[]).await.ok();
    assert_eq!(spare.last().subject(), "/v2/files/a?b=c");
}

#[tokio::test]
async fn a_call_and_its_body_fail_over_from_an_upstream_that_is_down() {
    let rig = Rig::start(json!([])).await;
    let (down, _port) = unreachable();
    rig.configure(json!({"upstream": [{"url": down, "weight": 1000}, {"url": rig.upstream.url}]})).await;
    for _ in 0..5 {
        let reply = rig.client.post("/", json!([1, 2])).await;
        assert_eq!((reply.status, reply.text), (200, sha256(b"[1,2]")));
    }
    rig.billed(calls(5)).await;
}

#[tokio::test]
async fn a_call_that_reached_an_upstream_is_repeated_only_if_it_is_safe() {
    let rig = Rig::on(Server::options().set("WORKERS", "1"), json!([])).await;
    for (call, repeated) in [("GET /manual", true), ("POST /manual", false)] {
        rig.get("/", &[]).await.ok();
        let (mut client, closing) = rig.open(call, &[]).await;
        drop(closing);
        if repeated {
            rig.upstream.next().await.1.send("HTTP/1.1 204 No Content\r\n\r\n").await;
        }
        assert_eq!(client.head().await.subject(), if repeated { "204" } else { "502" });
    }
    assert_eq!(rig.upstream.calls().len(), 5);
    rig.billed(calls(3)).await;
}

#[tokio::test]
async fn an_admin_needs_roots_leave_for_a_private_upstream() {
    let rig = Rig::start(json!([])).await;
    let token = rig.server.post("/v1/tokens", json!({"name": "team", "role": "admin"})).await.ok();
    let (admin, private) = (rig.server.with_token(token["secret"].as_str().unwrap()), Upstream::start().await);
    let routes = json!({"routes": [{"name": "own", "path": "/own", "upstream": private.url}]});
    admin.patch("/v1/product", json!({"upstream": private.url})).await.problem(422, "private_networks");
    admin.put("/v1/routes", routes).await.problem(422, "private_networks");
    admin.patch("/v1/product", json!({"private_networks": ["127.0.0.0/8"]})).await.problem(403, "root");
    rig.get("/", &[]).await.ok();

    rig.configure(json!({"private_networks": ["127.0.0.0/8"]})).await;
    admin.patch("/v1/product", json!({"upstream": private.url})).await.ok();
    rig.get("/", &[]).await.ok();
    rig.configure(json!({"private_networks": []})).await;
    rig.get("/", &[]).await.problem(502, "upstream_unreachable");
    assert_eq!((rig.upstream.calls().len(), private.calls().len()), (1, 1));

    rig.server.patch("/v1/product", json!({"upstream": rig.client.url})).await.problem(422, "Tallygate's own");
}
