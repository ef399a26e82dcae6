//! JWTs from a product's own identity provider.

use std::time::{Instant, UNIX_EPOCH};

use futures_util::future::join_all;
use harness::{Reply, eventually};
use jsonwebtoken::{EncodingKey, Header};

use super::provider::{JwksServer, TestKey, claims, encode, issuer, key_set};
use super::*;

async fn trust(admin: &Client, more: Value) {
    admin.put("/v1/issuers/login", issuer(more)).await.ok();
}

async fn eventually_code(server: &Server, token: &str, code: &str) {
    eventually(code, async || (server.code(token).await == code).then_some(())).await;
}

#[tokio::test]
async fn each_algorithm_is_held_to_issuer_audience_and_times() {
    let server = server_with_acme().await;
    let keys = ["RS256", "ES256", "EdDSA"].map(|alg| TestKey::new(alg, alg));
    let set = key_set(&keys.each_ref());
    let now = UNIX_EPOCH.elapsed().unwrap().as_secs();
    let cases = [
        (json!({}), "ok"),
        (json!({"aud": ["other", "api"], "nbf": now, "exp": now as f64 + 3600.5}), "ok"),
        (json!({"iss": "https://login.example.com"}), INVALID),
        (json!({"iss": null}), INVALID),
        (json!({"aud": "other"}), INVALID),
        (json!({"aud": []}), INVALID),
        (json!({"aud": null}), INVALID),
        (json!({"exp": now - 1}), INVALID),
        (json!({"exp": "4000000000"}), INVALID),
        (json!({"exp": null}), INVALID),
        (json!({"nbf": now + 3600}), INVALID),
        (json!({"nbf": "soon"}), INVALID),
        (json!({"org": null}), INVALID),
        (json!({"org": ["acme"]}), INVALID),
        (json!({"org": "stranger"}), "forbidden"),
    ];
    // Outside tokens keep real time, wherever the test clock stands.
    server.set_clock("2099-01-01T00:00:00Z").await;
    for source in [json!({"jwks": set}), json!({"jwks_url": JwksServer::start(200, set).await.url})] {
        trust(&server, source).await;
        for key in &keys {
            for (changes, code) in &cases {
                assert_eq!(&server.code(&key.sign(&claims(changes.clone()))).await, code, "{changes} by {}", key.jwk);
            }
        }
    }
}

#[tokio::test]
async fn a_token_cannot_choose_its_algorithm_or_its_key() {
    let server = server_with_acme().await;
    let (key, other, stranger) = (TestKey::new("ES256", "a"), TestKey::new("EdDSA", "b"), TestKey::new("ES256", "a"));
    trust(&server, json!({"jwks": key_set(&[&key, &other])})).await;
    let (valid, elsewhere) = (claims(json!({})), JwksServer::start(200, key_set(&[&stranger])).await);
    let shared = EncodingKey::from_secret(key.jwk.to_string().as_bytes()).unwrap();
    for token in [
        format!("{}.{}.", encode(r#"{"alg":"none","kid":"a"}"#), encode(valid.to_string())),
        jsonwebtoken::encode(&Header { kid: Some("a".into()), ..Header::default() }, &valid, &shared).unwrap(),
        other.sign_under(&json!({"alg": "EdDSA", "kid": "a"}), &valid),
        key.sign_under(&json!({"alg": "EdDSA", "kid": "a"}), &valid),
        key.sign_under(&json!({"alg": "es256", "kid": "a"}), &valid),
        key.sign_under(&json!({"alg": "ES256", "kid": "a", "crit": ["x"], "x": 1}), &valid),
        stranger.sign(&valid),
        stranger.sign_under(&json!({"alg": "ES256", "jwk": stranger.jwk, "jku": elsewhere.url}), &valid),
    ] {
        assert_eq!(server.code(&token).await, INVALID, "{token}");
    }
    assert_eq!(elsewhere.fetches(), 0);
    assert_eq!(server.code(&key.sign_under(&json!({"alg": "ES256"}), &valid)).await, "ok");
}

#[tokio::test]
async fn settings_that_could_not_work_are_refused() {
    let server = Server::start().await;
    let set = key_set(&[&TestKey::new("EdDSA", "a")]);
    for (more, cause) in [
        (json!({}), "jwks_url"),
        (json!({"jwks": set, "audience": null}), "audience"),
        (json!({"jwks": {"keys": [{"kty": "oct", "k": "c2VjcmV0"}]}}), "shared key"),
        (json!({"jwks": {"keys": [{"kty": "RSA", "use": "enc", "n": "AQAB", "e": "AQAB"}]}}), "no RS256"),
        (json!({"jwks": set, "provision": {"plan": "gold"}}), "provision.plan"),
    ] {
        server.put("/v1/issuers/login", issuer(more)).await.problem(422, cause);
    }
    let private = JwksServer::start(200, set).await;
    let maps = product(&server, "maps").await;
    maps.put("/v1/issuers/login", issuer(json!({"jwks_url": private.url}))).await.problem(422, "jwks_url");
}

#[tokio::test]
async fn an_issuer_speaks_only_for_its_product_and_only_while_it_is_trusted() {
    let server = server_with_acme().await;
    let maps = product(&server, "maps").await;
    maps.tenant("acme", "free").await;
    let (ours, theirs) = (TestKey::new("EdDSA", "a"), TestKey::new("EdDSA", "a"));
    trust(&server, json!({"jwks": key_set(&[&ours])})).await;
    trust(&maps, json!({"jwks": key_set(&[&theirs])})).await;
    let tokens = [&*ours.sign(&claims(json!({}))), &theirs.sign(&claims(json!({})))];
    assert_eq!(codes(&server, &tokens).await, ["ok", INVALID]);
    assert_eq!(codes(&maps, &tokens).await, [INVALID, "ok"]);
    for (token, plan) in tokens.into_iter().zip(["acme", "free"]) {
        assert_eq!(server.with_token(token).get("/v1/me").await.ok()["plan"], plan);
    }
    server.delete("/v1/issuers/login").await.ok();
    assert_eq!(server.code(tokens[0]).await, INVALID);
}

#[tokio::test]
async fn where_two_products_trust_one_issuer_the_host_name_decides() {
    let server = server_with_acme().await;
    let (maps, key) = (product(&server, "maps").await, TestKey::new("EdDSA", "a"));
    maps.tenant("acme", "free").await;
    let me = server.with_token(&key.sign(&claims(json!({}))));
    for (admin, id, plan) in [(&server.root, "default", "acme"), (&maps, "maps", "free")] {
        trust(admin, json!({"jwks": key_set(&[&key])})).await;
        let host = format!("{id}.example.com");
        server.patch(&format!("/v1/products/{id}"), json!({"hosts": [host]})).await.ok();
        assert_eq!(Reply::of(me.request("GET", "/v1/me").header("host", host)).await.ok()["plan"], plan);
    }
    me.get("/v1/me").await.problem(401, "several products");
}

#[tokio::test]
async fn claims_name_the_tenant_and_the_user() {
    let server = Server::start().await;
    let per_user = json!([{"name": "daily", "algorithm": "quota", "limit": 1, "period": "day", "per": "user"}]);
    server.tenant_with_limits("42", per_user).await;
    let key = TestKey::new("EdDSA", "a");
    trust(&server, json!({"jwks": key_set(&[&key]), "tenant_claim": "org.id", "user_claim": "sub"})).await;
    let [first, second] = ["u1", "u2"].map(|user| key.sign(&claims(json!({"org": {"id": 42}, "sub": user}))));
    assert_eq!(codes(&server, &[&first, &second]).await, ["ok", "ok"]);
    assert_eq!(server.check(json!({"credential": first, "user": "u3"})).await["code"], "quota_exceeded");
}

#[tokio::test]
async fn the_issuers_rotation_is_followed() {
    let server = server_with_acme().await;
    let (old, new) = (TestKey::new("EdDSA", "old"), TestKey::new("ES256", "new"));
    let jwks = JwksServer::start(200, key_set(&[&old])).await;
    trust(&server, json!({"jwks_url": jwks.url})).await;
    let (old_token, new_token) = (old.sign(&claims(json!({}))), new.sign(&claims(json!({}))));
    assert_eq!(server.code(&old_token).await, "ok");
    jwks.answer(200, key_set(&[&new]));
    eventually_code(&server, &new_token, "ok").await;
    assert_eq!(server.code(&old_token).await, INVALID);
}

#[tokio::test]
async fn unknown_key_ids_cause_one_fetch_per_cool_down() {
    let server = server_with_acme().await;
    let key = TestKey::new("EdDSA", "a");
    let jwks = JwksServer::start(200, key_set(&[&key])).await;
    trust(&server, json!({"jwks_url": jwks.url})).await;
    let unknown = |n: u32| key.sign_under(&json!({"alg": "EdDSA", "kid": n.to_string()}), &claims(json!({})));
    let tokens: Vec<_> = (0..1000).map(unknown).collect();
    let tokens: Vec<_> = tokens.iter().map(String::as_str).collect();
    let started = Instant::now();
    assert_eq!(join_all(tokens.chunks(100).map(|tokens| codes(&server, tokens))).await.concat(), [INVALID; 1000]);
    let cool_downs = 1 + started.elapsed().as_secs() / 2;
    assert!((1..=cool_downs).contains(&jwks.fetches()), "{} fetches", jwks.fetches());
}

#[tokio::test]
async fn known_keys_serve_through_an_outage() {
    let server = server_with_acme().await;
    let key = TestKey::new("EdDSA", "a");
    let jwks = JwksServer::start(503, json!({})).await;
    trust(&server, json!({"jwks_url": jwks.url})).await;
    let token = key.sign(&claims(json!({})));
    assert_eq!(server.code(&token).await, "store_unavailable");
    jwks.answer(200, key_set(&[&key]));
    eventually_code(&server, &token, "ok").await;

    let unknown = TestKey::new("EdDSA", "b").sign(&claims(json!({})));
    for (status, body) in [(503, json!({"keys": []})), (200, json!("down for maintenance"))] {
        jwks.answer(status, body);
        let before = jwks.fetches();
        let failed = async || (server.code(&unknown).await == INVALID && jwks.fetches() > before).then_some(());
        eventually("a fetch has failed", failed).await;
        assert_eq!(server.code(&key.sign(&claims(json!({"jti": status})))).await, "ok");
    }
}

#[tokio::test]
async fn simultaneous_first_calls_make_one_tenant_with_one_allowance() {
    let (server, key) = (Server::start().await, TestKey::new("EdDSA", "a"));
    server.put("/v1/plans/trial", json!({"limits": quota(1)})).await.ok();
    trust(&server, json!({"jwks": key_set(&[&key]), "provision": {"plan": "trial"}})).await;
    let tokens: Vec<_> = (0..8).map(|n| key.sign(&claims(json!({"org": "auth0|123", "jti": n})))).collect();
    let mut verdicts = join_all(tokens.iter().map(|token| server.code(token))).await;
    verdicts.sort();
    assert_eq!(verdicts, [&["ok"][..], &["quota_exceeded"; 7]].concat());
    assert_eq!(each(&server.get("/v1/tenants").await.ok()["data"], "id"), json!(["auth0|123"]));
    assert_eq!(each(&server.get("/v1/audit-log?limit=2").await.ok()["data"], "actor"), json!(["issuer:login", "root"]));
    let (_, secret) = server.key("auth0%7C123", json!({})).await;
    assert_eq!(server.code(&secret).await, "quota_exceeded");
}

#[tokio::test]
async fn provisioning_is_limited_per_hour_and_revives_no_archived_tenant() {
    let (server, key) = (Server::start().await, TestKey::new("EdDSA", "a"));
    trust(&server, json!({"jwks": key_set(&[&key]), "provision": {"plan": "free", "per_hour": 2}})).await;
    let [a, b, c] = ["a", "b", "c"].map(|org| key.sign(&claims(json!({"org": org}))));
    assert_eq!(codes(&server, &[&a, &b, &c, &a]).await, ["ok", "ok", "forbidden", "ok"]);
    server.delete("/v1/tenants/a").await.ok();
    assert_eq!(server.code(&a).await, INVALID);
    assert_eq!(each(&server.get("/v1/tenants").await.ok()["data"], "id"), json!(["b"]));
}

#[tokio::test]
async fn an_unknown_tenants_token_works_as_soon_as_the_tenant_exists() {
    let (server, key) = (Server::start().await, TestKey::new("EdDSA", "a"));
    trust(&server, json!({"jwks": key_set(&[&key])})).await;
    let [put, imported] = ["put", "imported"].map(|org| key.sign(&claims(json!({"org": org}))));
    assert_eq!(server.code(&put).await, "forbidden");
    server.put("/v1/tenants/put", json!({"plan": "free"})).await.ok();
    assert_eq!(codes(&server, &[&put, &imported]).await, ["ok", "forbidden"]);
    server.post("/v1/tenants/import", json!({"tenants": [{"id": "imported", "plan": "free"}]})).await.ok();
    assert_eq!(server.code(&imported).await, "ok");
}
