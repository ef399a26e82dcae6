//! Whom and what a limit counts, and how it refuses.

use harness::Server;
use serde_json::{Value, json};

use crate::shorthand::{admitted, bucket, has, list, quota, repeat, spend, with};

fn limit(size: u64, fields: Value) -> Value {
    with(bucket(size, "1h"), fields)
}

#[tokio::test]
async fn a_refusal_by_one_scope_takes_nothing_from_another() {
    let server = Server::start().await;
    let first = server.tenant_with_limits("acme", json!([quota(100), limit(10, json!({"per": "key"}))])).await;
    let second = server.key("acme", json!({"limits": [limit(4, json!({"name": "own"}))]})).await.1;
    assert_eq!(admitted(&server, json!({"credential": first}), 100).await, 10);
    assert_eq!(admitted(&server, json!({"credential": second}), 100).await, 4);
    let left = json!({"violated": ["own"], "limits": [{"remaining": 86}, {"remaining": 6}, {"remaining": 0}]});
    has(&spend(&server, &second, 1).await, left);
}

#[tokio::test]
async fn users_count_apart_and_a_call_without_one_counts_for_its_key() {
    let server = Server::start().await;
    let key = server.tenant_with_limits("acme", json!([limit(2, json!({"per": "user"}))])).await;
    let other = server.tenant("other", "acme").await;
    for (key, user, passing) in
        [(&key, Some("u1"), 2), (&key, Some("u2"), 2), (&key, None, 2), (&key, Some(""), 0), (&other, Some("u1"), 2)]
    {
        assert_eq!(admitted(&server, json!({"credential": key, "user": user}), 3).await, passing, "{user:?}");
    }
}

#[tokio::test]
async fn spellings_of_an_address_and_one_ipv6_network_share_a_counter() {
    let server = Server::start().await;
    let key = server.tenant_with_limits("acme", json!([limit(1, json!({"per": "ip"}))])).await;
    for same in [
        &["192.0.2.7", "::ffff:192.0.2.7", "::ffff:c000:207", "192.0.2.7:1001"][..],
        &["::ffff:192.0.2.8"],
        &["2001:db8::1", "2001:db8::2", "[2001:db8::3]:443"],
        &["2001:db8:1::1"],
    ] {
        for (index, ip) in same.iter().enumerate() {
            assert_eq!(server.check(json!({"credential": key, "ip": ip})).await["allowed"], index == 0, "{ip}");
        }
    }
}

#[tokio::test]
async fn a_limit_applies_only_to_its_routes_and_dimension_values() {
    let server = Server::start().await;
    server.put("/v1/routes", json!({"routes": [{"name": "export", "path": "/export"}]})).await.ok();
    server.put("/v1/meters/tokens", json!({"dimensions": ["model"]})).await.ok();
    let large = with(quota(100), json!({"meter": "tokens", "where": {"model": "large"}}));
    let key = server.tenant_with_limits("acme", json!([limit(1, json!({"routes": ["export"]})), large])).await;
    for (fields, passing) in [
        (json!({"path": "/export"}), 1),
        (json!({"path": "/other"}), 5),
        (json!({"usage": {"tokens": 50}, "dimensions": {"model": "small"}}), 5),
        (json!({"dimensions": {"model": "large"}}), 5),
        (json!({"usage": {"tokens": 50}, "dimensions": {"model": "large"}}), 2),
        // A call that does not say how many tokens it uses needs some to be left.
        (json!({"dimensions": {"model": "large"}}), 0),
    ] {
        assert_eq!(admitted(&server, with(json!({"credential": key}), fields.clone()), 5).await, passing, "{fields}");
    }
}

#[tokio::test]
async fn public_routes_put_callers_on_the_anonymous_plan_by_address() {
    let server = Server::start().await;
    let routes =
        json!([{"name": "a", "path": "/optional", "auth": "optional"}, {"name": "b", "path": "/none", "auth": "none"}]);
    server.put("/v1/routes", json!({"routes": routes})).await.ok();
    let key = server.tenant("acme", "free").await;
    assert_eq!(admitted(&server, json!({"path": "/optional", "ip": "192.0.2.1"}), 40).await, 30);
    for (path, credential, ip, expected) in [
        ("/optional", None, "192.0.2.2", json!({"code": "ok", "tenant": null})),
        ("/optional", Some(&*key), "192.0.2.1", json!({"code": "ok", "tenant": "acme"})),
        ("/optional", Some("tg_wrong"), "192.0.2.2", json!({"code": "invalid_credential"})),
        ("/none", Some("tg_wrong"), "192.0.2.2", json!({"code": "ok", "tenant": null})),
        ("/none", Some(&*key), "192.0.2.1", json!({"code": "rate_limit_exceeded", "tenant": null})),
        ("/private", None, "192.0.2.2", json!({"code": "invalid_credential"})),
    ] {
        has(&server.check(json!({"path": path, "credential": credential, "ip": ip})).await, expected);
    }
    let usage = server.get("/v1/usage?group_by=tenant").await.ok();
    has(&usage["rows"], json!([{"tenant": null, "totals": {"requests": 32}}, {"tenant": "acme"}]));
    server.patch("/v1/product", json!({"anonymous_plan": "free"})).await.ok();
    assert_eq!(admitted(&server, json!({"path": "/none", "ip": "192.0.2.3"}), 110).await, 100);
}

#[tokio::test]
async fn a_products_ceiling_is_shared_by_its_tiers_and_kept_out_of_headers() {
    let server = Server::start().await;
    server.patch("/v1/product", json!({"limits": [limit(5, json!({"tiers": ["free"]}))]})).await.ok();
    let (first, second) = (server.tenant("a", "free").await, server.tenant("b", "free").await);
    spend(&server, &first, 5).await;
    let refusal = server.post("/v1/check", json!({"credential": second})).await;
    has(&refusal.json, json!({"code": "overloaded", "status": 503, "violated": ["rate"]}));
    assert_eq!(refusal.header("ratelimit"), Some(r#""hourly";r=100;t=0"#));
    assert_eq!(refusal.header("retry-after"), Some("720"));
    assert_eq!(server.code(&server.tenant("c", "paid").await).await, "ok");
}

#[tokio::test]
async fn bad_credentials_stay_401_and_count_against_the_products_address_limit() {
    let server = Server::start().await;
    server.patch("/v1/product", json!({"limits": [limit(3, json!({"per": "ip"}))]})).await.ok();
    let key = server.tenant("acme", "free").await;
    let guesses = repeat(&server, json!({"credential": "tg_wrong", "ip": "192.0.2.7"}), 5).await;
    assert!(guesses.iter().all(|verdict| verdict["status"] == 401), "{guesses:?}");
    for (ip, code) in [("192.0.2.7", "rate_limit_exceeded"), ("192.0.2.8", "ok")] {
        assert_eq!(server.check(json!({"credential": key, "ip": ip})).await["code"], code);
    }
}

#[tokio::test]
async fn a_shadow_limit_counts_what_it_would_refuse_and_refuses_nothing() {
    let server = Server::start().await;
    let key = server.tenant_with_limits("acme", json!([limit(2, json!({"mode": "shadow"}))])).await;
    assert_eq!(admitted(&server, json!({"credential": key}), 4).await, 4);
    let reply = server.post("/v1/check", json!({"credential": key})).await;
    has(&reply.json, json!({"code": "ok", "shadow_violated": ["rate"], "limits": [{"shadow": true}]}));
    assert_eq!([reply.header("ratelimit"), reply.header("retry-after")], [None, None]);
    has(&server.usage("acme").await, json!({"totals": {"requests": 5}, "refused": 0, "shadow_refused": 3}));
    has(&list(&server, "/v1/refusals?limit=1").await, json!([{"code": "ok", "shadow_violated": ["rate"]}]));
}

#[tokio::test]
async fn the_first_code_sets_the_status_and_the_longest_wait_is_given() {
    let server = Server::start().await;
    let limits = json!([bucket(1, "1s"), with(quota(1), json!({"status": 402}))]);
    let key = server.tenant_with_limits("acme", limits).await;
    spend(&server, &key, 1).await;
    let expected = json!({"code": "quota_exceeded", "status": 402, "violated": ["rate", "monthly"], "retry_after_ms": 2_678_400_000u64});
    has(&spend(&server, &key, 1).await, expected);
}
