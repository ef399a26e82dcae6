//! What an operator looks at: traffic, health, metrics and the API's document.

use harness::{Options, Reply, Server, Stores, repository};
use serde_json::{Value, json};

use crate::shorthand::{has, list, quota, repeat, spend, text};

#[tokio::test]
async fn traffic_names_the_heaviest_recent_callers() {
    let server = Server::start().await;
    server.put("/v1/routes", json!({"routes": [{"name": "search", "path": "/search", "cost": 10}]})).await.ok();
    let (heavy, light) = (server.tenant("heavy", "free").await, server.tenant("light", "free").await);
    repeat(&server, json!({"credential": heavy, "path": "/search", "ip": "192.0.2.1"}), 13).await;
    server.advance_ms(180_000).await;
    repeat(&server, json!({"credential": light}), 2).await;
    server.check(json!({"credential": "tg_wrong", "ip": "192.0.2.9"})).await;

    let by_tenant = json!([{"tenant": "heavy", "requests": 13, "refused": 3, "points": 100},
        {"tenant": "light", "requests": 2}, {"tenant": null, "refused": 1}]);
    has(&list(&server, "/v1/traffic").await, by_tenant);
    let detailed = json!([{"ip": "192.0.2.1", "route": "search", "code": "ok", "requests": 10},
        {"tenant": "heavy", "code": "rate_limit_exceeded", "requests": 3}]);
    has(&list(&server, "/v1/traffic?last=5m&group_by=tenant,ip,route,code&limit=2").await, detailed);
    has(&list(&server, "/v1/traffic?last=1m").await, json!([{"tenant": "light"}, {"tenant": null}]));
    let maps = server.with_token(text(&server.post("/v1/products", json!({"id": "maps"})).await.ok()["token"]));
    assert_eq!([list(&maps, "/v1/traffic").await, list(&maps, "/v1/refusals").await], [json!([]), json!([])]);
}

#[tokio::test]
async fn refusals_give_reasons_and_one_caller_cannot_crowd_out_the_rest() {
    let server = Server::start().await;
    let key = server.tenant_with_limits("acme", json!([quota(1)])).await;
    server.check(json!({"credential": "tg_secret_guess"})).await;
    repeat(&server, json!({"credential": key}), 1000).await;
    let all = server.get("/v1/refusals").await;
    assert!(!all.text.contains("tg_secret_guess") && !all.text.contains(&key));
    assert_eq!(all.json["data"].as_array().unwrap().len(), 11);
    let spent = json!([{"code": "quota_exceeded", "violated": ["monthly"], "retry_after_ms": 2_678_400_000u64}]);
    has(&list(&server, "/v1/refusals?tenant=acme&limit=1").await, spent);
    let unknown = json!([{"tenant": null, "message": "the credential is unknown"}]);
    has(&list(&server, "/v1/refusals?code=invalid_credential").await, unknown);
}

#[tokio::test]
async fn a_crowd_of_addresses_is_tracked_within_bounds_and_frees_no_spent_one() {
    let server = Options::on(Stores::default()).set("MAX_ADDRESSES", "100").start().await;
    server.put("/v1/routes", json!({"routes": [{"name": "open", "path": "/", "auth": "none"}]})).await.ok();
    let heavy = json!({"path": "/", "ip": "192.0.2.1"});
    repeat(&server, heavy.clone(), 30).await;
    for batch in 0..3 {
        let checks: Vec<_> =
            (0..1000).map(|n| json!({"path": "/", "ip": format!("2001:db8:{batch}:{n}::1")})).collect();
        server.post("/v1/check/batch", json!({"checks": checks})).await.ok();
    }
    server.advance_ms(60_000).await;
    assert_eq!(server.check(heavy).await["code"], "rate_limit_exceeded");
    let metrics = server.get("/metrics").await.text;
    let tracked = metrics.lines().find_map(|line| line.strip_prefix("tallygate_tracked_addresses ")).unwrap();
    assert!((1..=100).contains(&tracked.parse::<u32>().unwrap()), "{tracked}");

    has(&list(&server, "/v1/traffic").await, json!([{"requests": 3031}]));
    let heaviest = json!([{"ip": null, "requests": 1001}, {"ip": "192.0.2.1", "requests": 31}]);
    has(&list(&server, "/v1/traffic?group_by=ip&limit=2").await, heaviest);
}

#[tokio::test]
async fn probes_are_open_and_metrics_need_a_token() {
    let server = Server::start().await;
    for path in ["/healthz", "/readyz"] {
        assert_eq!(server.without_token().get(path).await.ok(), json!({"status": "ok"}));
    }
    repeat(&server, json!({"credential": server.tenant_with_limits("acme", json!([quota(2)])).await}), 3).await;
    server.put("/v1/load", json!({"load": 0.25})).await.ok();
    server.without_token().get("/metrics").await.problem(401, "token");
    let metrics = server.get("/metrics").await.text;
    for line in [
        r#"tallygate_decisions_total{code="ok"} 2"#,
        r#"tallygate_decisions_total{code="quota_exceeded"} 1"#,
        r#"tallygate_load{product="default"} 0.25"#,
        "tallygate_decision_seconds_count 3",
        "tallygate_store_up 1",
    ] {
        assert!(metrics.lines().any(|found| found == line), "`{line}` is not in {metrics}");
    }
}

fn committed_document() -> Value {
    serde_json::from_str(&std::fs::read_to_string(repository().join("openapi/openapi.json")).unwrap()).unwrap()
}

/// Each method, path and operation.
fn operations(document: &Value) -> impl Iterator<Item = (String, &str, &Value)> {
    document["paths"].as_object().unwrap().iter().flat_map(|(path, item)| {
        item.as_object().unwrap().iter().map(|(method, operation)| (method.to_uppercase(), path.as_str(), operation))
    })
}

/// The example of an operation's JSON body: its own, or its schema's.
fn example<'d>(document: &'d Value, operation: &'d Value) -> Option<&'d Value> {
    let content = &operation["requestBody"]["content"]["application/json"];
    let schema = || document.pointer(content["schema"]["$ref"].as_str()?.strip_prefix('#')?);
    content.get("example").or_else(|| schema()?.get("example"))
}

#[tokio::test]
async fn the_docs_are_served_whole_from_the_binary_and_match_the_committed_document() {
    let server = Server::start().await;
    let stranger = server.without_token();
    let served = stranger.get("/openapi.json").await.ok();
    assert!(served == committed_document(), "run `tallygate openapi > openapi/openapi.json`");
    assert_eq!(stranger.get("/docs").await.header("location"), Some("/docs/"));
    let page = stranger.get("/docs/").await.text;
    let links = ["src=\"", "href=\""].into_iter().flat_map(|attribute| page.split(attribute).skip(1));
    let links: Vec<_> = links.map(|rest| rest.split('"').next().unwrap()).collect();
    assert!(links.iter().any(|link| link.ends_with(".js")), "{page}");
    for link in links {
        assert!(!link.contains("//"), "{link} is elsewhere");
        assert_eq!(stranger.get(&format!("/docs/{link}")).await.status, 200, "{link}");
    }
    let settings = stranger.get("/docs/swagger-initializer.js").await.text;
    assert!(settings.contains("\"/openapi.json\"") && !settings.contains("https://"), "{settings}");
}

#[test]
fn every_operation_is_described_and_every_reference_resolves() {
    let document = committed_document();
    assert!(text(&document["openapi"]).starts_with("3.1"));
    for (method, path, operation) in operations(&document) {
        let has_text = |field: &str| operation[field].as_str().is_some_and(|text| !text.is_empty());
        let answers =
            |class| operation["responses"].as_object().unwrap().keys().any(|status| status.starts_with(class));
        assert!(has_text("summary") && has_text("description"), "{method} {path}");
        assert!(answers('2') && answers('4') && answers('5'), "{method} {path}");
        assert!(operation["requestBody"].is_null() || example(&document, operation).is_some(), "{method} {path}");
        assert_ne!(operation["security"], json!([]), "{method} {path}");
        for scheme in operation["security"].as_array().unwrap().iter().flat_map(|way| way.as_object().unwrap().keys()) {
            assert!(document["components"]["securitySchemes"][scheme].is_object(), "{method} {path}");
        }
    }
    for rest in document.to_string().split("\"$ref\":\"#").skip(1) {
        let target = rest.split('"').next().unwrap();
        assert!(document.pointer(target).is_some(), "{target}");
    }
}

#[tokio::test]
async fn the_request_examples_are_accepted() {
    let (server, document) = (Server::start().await, committed_document());
    server.put("/v1/plans/pro", json!({"limits": []})).await.ok();
    server.put("/v1/tenants/acme", json!({"plan": "paid", "timezone": "Europe/Berlin"})).await.ok();
    let mut examples: Vec<_> = operations(&document)
        .filter_map(|(method, path, operation)| Some((method, path, example(&document, operation)?.to_string())))
        .collect();
    // This one suspends the tenant that the others need.
    examples.sort_by_key(|(.., body)| body.contains("suspended"));
    for (method, path, body) in examples {
        let (key_id, key) = server.key("acme", json!({"manage_keys": true})).await;
        let hold = server.check(json!({"credential": key, "hold": "1m"})).await["hold"].take();
        let id = match path.trim_start_matches("/v1/").trim_start_matches("me/").split('/').next().unwrap() {
            "holds" => text(&hold),
            "keys" => &key_id,
            "plans" => "pro",
            "products" => "default",
            _ => "acme",
        };
        // The examples' outside hosts become the server itself, so that no name is looked up.
        let body = ["https://api.internal.example.com", "https://login.example.com"]
            .into_iter()
            .fold(body.replace("tg_...", &key), |body, host| body.replace(host, &server.url));
        let client = if path.starts_with("/v1/me/") { server.with_token(&key) } else { server.root.clone() };
        let url = path.replace("{id}", id).replace("{name}", "hourly");
        let reply = Reply::of(client.request(&method, &url).body(body)).await;
        assert!((200..300).contains(&reply.status), "{method} {path}: {}", reply.text);
    }
    assert_eq!(spend(&server, &server.key("acme", json!({})).await.1, 1).await["code"], "suspended");
}
