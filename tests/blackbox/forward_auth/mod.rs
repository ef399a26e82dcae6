//! `/v1/forward-auth`, asked as each proxy asks it.

mod examples;

use harness::{Client, Reply, Server};
use serde_json::json;

use crate::gateway::{billed, calls, get};
use crate::mock_upstream::Wire;

const PATH: &str = "/v1/forward-auth";

async fn trusting() -> Server {
    Server::options().set("TRUSTED_PROXY", "127.0.0.1").start().await
}

async fn ask(caller: &Client, uri: &str, headers: &[(&str, &str)]) -> Reply {
    get(caller, PATH, &[&[("X-Forwarded-Uri", uri)], headers].concat()).await
}

#[tokio::test]
async fn an_untrusted_peer_needs_a_checkers_token() {
    let server = Server::start().await;
    let caller = server.with_token(&server.tenant_with_limits("acme", json!([])).await);
    for _ in 0..2 {
        ask(&caller, "/", &[]).await.problem(401, "--trusted-proxy");
    }
    assert_eq!(server.log().matches("--trusted-proxy").count(), 1);
    ask(&caller, "/", &[("X-Tallygate-Token", "unknown")]).await.problem(401, "unauthorized");
    for (role, status) in [("viewer", 403), ("checker", 200)] {
        let token = server.post("/v1/tokens", json!({"name": role, "role": role})).await.ok();
        assert_eq!(ask(&caller, "/", &[("X-Tallygate-Token", token["secret"].as_str().unwrap())]).await.status, status);
    }
    billed(&server, "acme", calls(1)).await;
}

#[tokio::test]
async fn the_forwarded_method_path_host_and_address_are_what_is_decided() {
    let server = trusting().await;
    server
        .put("/v1/routes", json!({"routes": [{"name": "export", "method": "POST", "path": "/export", "cost": 50}]}))
        .await
        .ok();
    server.patch("/v1/product", json!({"hosts": ["api.test"]})).await.ok();
    server.tenant_with_limits("acme", json!([])).await;
    let caller = server.with_token(&server.key("acme", json!({"allowed_ips": ["192.0.2.7"]})).await.1);
    let from =
        |host, address| [("X-Forwarded-Method", "POST"), ("X-Forwarded-Host", host), ("X-Forwarded-For", address)];
    assert_eq!(ask(&caller, "/export?a=b", &from("api.test", "192.0.2.7")).await.status, 200);
    ask(&caller, "/export", &from("api.test", "192.0.2.7, 192.0.2.8")).await.problem(403, "from this address");
    ask(&caller, "/export", &from("other.test", "192.0.2.7")).await.problem(404, "unknown_host");
    ask(&caller, "/export/%2e%2e/cheap", &from("api.test", "192.0.2.7")).await.problem(400, "invalid_path");
    get(&caller, PATH, &from("api.test", "192.0.2.7")).await.problem(400, "X-Forwarded-Uri");
    billed(&server, "acme", json!({"requests": 1, "points": 50})).await;
}

#[tokio::test]
async fn a_check_in_envoys_form_is_priced_by_its_own_method_and_path_and_waits_for_no_body() {
    let server = trusting().await;
    server
        .put("/v1/routes", json!({"routes": [{"name": "export", "method": "POST", "path": "/export", "cost": 50}]}))
        .await
        .ok();
    let key = format!("X-API-Key: {}", server.tenant_with_limits("acme", json!([])).await);
    for path in ["/export?a=b", "/"] {
        let mut envoy = Wire::to(&server).await;
        let headers = [&key, "Authorization: Basic own", "X-Forwarded-Uri: /cheap", "Content-Length: 1000000"];
        envoy.ask(&format!("POST {PATH}{path}"), &headers).await;
        let answer = envoy.head().await;
        assert_eq!((answer.subject(), answer.get("x-tallygate-tenant")), ("200", Some("acme")));
        assert_eq!(answer.get("x-envoy-auth-headers-to-remove"), Some("x-api-key"));
    }
    billed(&server, "acme", json!({"requests": 2, "points": 51})).await;
}

#[tokio::test]
async fn a_preflight_is_allowed_unmetered_unless_its_address_is_blocked() {
    let server = trusting().await;
    let preflight = [
        ("X-Forwarded-Method", "OPTIONS"),
        ("X-Forwarded-For", "192.0.2.7"),
        ("Origin", "https://app.example.com"),
        ("Access-Control-Request-Method", "POST"),
    ];
    for _ in 0..2 {
        let answer = ask(&server.without_token(), "/", &preflight).await;
        assert_eq!((answer.status, answer.header("x-tallygate-tenant")), (200, Some("-")));
    }
    server.post("/v1/blocks", json!({"cidr": "192.0.2.7/32", "ttl": "1h"})).await.ok();
    assert_eq!(ask(&server.without_token(), "/", &preflight).await.status, 401);
}

#[tokio::test]
async fn a_delay_is_waited_out() {
    let server = trusting().await;
    let bucket = json!({"name": "even", "algorithm": "leaky_bucket", "limit": 1, "period": "1h", "queue": 1});
    let caller = server.with_token(&server.tenant_with_limits("acme", json!([bucket])).await);
    assert_eq!(ask(&caller, "/", &[]).await.status, 200);
    // Of two more, one is refused at once and the other is queued for an hour.
    let first_answer = tokio::select! {
        answer = ask(&caller, "/", &[]) => answer,
        answer = ask(&caller, "/", &[]) => answer,
    };
    assert_eq!(first_answer.status, 429);
}
