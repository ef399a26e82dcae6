//! The JWTs that Tallygate issues.

use jsonwebtoken::jwk::JwkSet;
use jsonwebtoken::{Algorithm, DecodingKey, Validation};

use super::provider::{TestKey, encode};
use super::*;

/// The claims, as a third party would verify them. `None` if the token's key is not published.
async fn verified(server: &Server, token: &str) -> Option<Value> {
    let published = server.without_token().get("/.well-known/jwks.json").await.ok();
    assert!(published["keys"].as_array().unwrap().iter().all(|key| key.get("d").is_none()));
    let published: JwkSet = serde_json::from_value(published).unwrap();
    let key = DecodingKey::from_jwk(published.find(&jsonwebtoken::decode_header(token).unwrap().kid?)?).unwrap();
    let mut validation = Validation::new(Algorithm::ES256);
    (validation.validate_exp, validation.validate_aud) = (false, false);
    Some(jsonwebtoken::decode(token, &key, &validation).unwrap().claims)
}

#[tokio::test]
async fn a_token_verifies_against_the_published_keys_and_ends_on_the_test_clock() {
    let server = server_with_acme().await;
    let token = tenant_jwt(&server, "acme", json!({"ttl": "15m", "user": "u1"})).await;
    let claims = json!({"iss": "tallygate", "aud": "default", "sub": "acme", "iat": 1_798_761_600, "exp": 1_798_762_500, "user": "u1"});
    assert_eq!(verified(&server, &token).await, Some(claims));
    let server = server.kill().start().await;
    server.advance_ms(899_999).await;
    assert_eq!(server.code(&token).await, "ok");
    server.advance_ms(1).await;
    assert_eq!(server.code(&token).await, INVALID);
    server.post("/v1/tenants/acme/tokens", json!({"ttl": "31d"})).await.problem(422, "ttl");
}

#[tokio::test]
async fn an_altered_token_is_refused() {
    let server = server_with_acme().await;
    server.tenant("globex", "free").await;
    let token = tenant_jwt(&server, "acme", json!({})).await;
    let [header, body, signature] = token.split('.').collect::<Vec<_>>()[..] else { panic!("{token}") };
    let (kid, mut claims) =
        (jsonwebtoken::decode_header(&token).unwrap().kid.unwrap(), verified(&server, &token).await.unwrap());
    claims["sub"] = "globex".into();
    let other_tenant = format!("{header}.{}.{signature}", encode(claims.to_string()));
    let unsigned = format!("{}.{body}.", encode(json!({"alg": "none", "kid": kid}).to_string()));
    let other_signer = TestKey::new("ES256", &kid).sign(&claims);
    assert_eq!(
        codes(&server, &[&token, &other_tenant, &unsigned, &other_signer]).await,
        ["ok", INVALID, INVALID, INVALID]
    );
}

#[tokio::test]
async fn tokens_outlive_a_rotation_of_the_signing_key_but_not_its_revocation() {
    let server = server_with_acme().await;
    let first = tenant_jwt(&server, "acme", json!({})).await;
    let kid = text(&server.post("/v1/signing-keys/rotate", json!({})).await.ok()["kid"]);
    let second = tenant_jwt(&server, "acme", json!({})).await;
    assert_eq!(jsonwebtoken::decode_header(&second).unwrap().kid, Some(kid));
    assert_eq!(codes(&server, &[&first, &second]).await, ["ok", "ok"]);
    assert!(verified(&server, &first).await.is_some());

    server.post("/v1/signing-keys/rotate", json!({"revoke": true})).await.ok();
    let third = tenant_jwt(&server, "acme", json!({})).await;
    assert_eq!(codes(&server, &[&first, &second, &third]).await, [INVALID, INVALID, "ok"]);
    assert_eq!(verified(&server, &second).await, None);
}

#[tokio::test]
async fn keys_and_tokens_share_the_tenants_allowance() {
    let server = Server::start().await;
    let key = server.tenant_with_limits("acme", quota(3)).await;
    let all = [&*key, &tenant_jwt(&server, "acme", json!({})).await, &trade(&server, &key).await];
    assert_eq!(codes(&server, &all.repeat(2)).await, [["ok"; 3], ["quota_exceeded"; 3]].concat());
}

#[tokio::test]
async fn a_traded_token_has_its_keys_restrictions_and_limits() {
    let server = server_with_acme().await;
    let (_, key) =
        server.key("acme", json!({"routes": ["search"], "allowed_ips": ["127.0.0.1"], "limits": quota(2)})).await;
    let token = trade(&server, &key).await;
    for (credential, path, ip, code) in [
        (&token, "/export", "127.0.0.1", "forbidden"),
        (&token, "/search", "192.0.2.7", "forbidden"),
        (&token, "/search", "127.0.0.1", "ok"),
        (&key, "/search", "127.0.0.1", "ok"),
        (&token, "/search", "127.0.0.1", "quota_exceeded"),
    ] {
        assert_eq!(code_at(&server, credential, path, ip).await, code);
    }
    server.with_token(&token).post("/v1/me/tokens", json!({})).await.problem(403, "only a key");
}

#[tokio::test]
async fn a_traded_token_dies_with_its_key() {
    let server = server_with_acme().await;
    let (id, key) = server.key("acme", json!({"expires_at": "2027-01-01T00:10:00Z"})).await;
    let traded = server.with_token(&key).post("/v1/me/tokens", json!({"ttl": "1h"})).await.ok();
    assert_eq!(traded["expires_at"], "2027-01-01T00:10:00Z");
    let token = text(&traded["token"]);
    for (disabled, code) in [(true, INVALID), (false, "ok")] {
        server.patch(&format!("/v1/keys/{id}"), json!({"disabled": disabled})).await.ok();
        assert_eq!(server.code(&token).await, code);
    }
    server.delete(&format!("/v1/keys/{id}")).await.ok();
    assert_eq!(server.code(&token).await, INVALID);
}

#[tokio::test]
async fn a_ban_falls_on_a_traded_tokens_key_and_otherwise_on_the_user() {
    let server = server_with_acme().await;
    ban_readily(&server).await;
    let (_, key) = server.key("acme", json!({})).await;
    earn_ban(&server, &trade(&server, &key).await).await;
    let renamed = text(&server.with_token(&key).post("/v1/me/tokens", json!({"user": "new"})).await.ok()["token"]);
    assert_eq!(codes(&server, &[&key, &renamed]).await, ["banned"; 2]);

    let of_user = async |user: &str| tenant_jwt(&server, "acme", json!({"user": user})).await;
    earn_ban(&server, &of_user("u1").await).await;
    assert_eq!(codes(&server, &[&of_user("u1").await, &of_user("u2").await]).await, ["banned", "ok"]);
    for (user, shown) in [("u1", json!(["u1", null])), ("u2", json!([null]))] {
        let limits = server.with_token(&of_user(user).await).get("/v1/me/limits").await.ok();
        assert_eq!(each(&limits["penalties"], "user"), shown);
    }
}
