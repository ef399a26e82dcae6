//! A key's life, as its product's team directs it.

use harness::{START, eventually};

use super::*;

fn crc32(bytes: &[u8]) -> u32 {
    let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0xedb8_8320);
    !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift))
}

#[tokio::test]
async fn a_secret_has_a_checksum_and_is_shown_once() {
    let server = server_with_acme().await;
    let (id, key) = server.key("acme", json!({})).await;
    for (secret, prefix) in [(&key, "tg_"), (&team_token(&server, "viewer").await, "tgt_")] {
        let digits = secret.strip_prefix(prefix).unwrap();
        assert_eq!((digits.len(), hex::encode(hex::decode(digits).unwrap()).as_str()), (48, digits));
        let (body, checksum) = secret.split_at(secret.len() - 8);
        assert_eq!(checksum, format!("{:08x}", crc32(body.as_bytes())));
    }
    let shown = server.get(&format!("/v1/keys/{id}")).await.ok();
    assert_eq!((shown.get("secret"), text(&shown["hint"]).as_str()), (None, &key[..7]));
    let near_misses = [&key[..50], &key.to_uppercase(), &format!("{key}0"), &id, &sha256(&key), "a.b.c", ""];
    assert_eq!(codes(&server, &near_misses).await, [INVALID; 7]);
    assert_eq!(server.code(&key).await, "ok");
}

#[tokio::test]
async fn a_key_ends_at_its_expiry() {
    let server = server_with_acme().await;
    server.post("/v1/tenants/acme/keys", json!({"expires_at": START})).await.problem(422, "expires_at");
    let (id, key) = server.key("acme", json!({"expires_at": "2027-01-01T01:00:00Z"})).await;
    server.advance_ms(3_599_999).await;
    assert_eq!(server.code(&key).await, "ok");
    server.advance_ms(1).await;
    assert_eq!(server.code(&key).await, INVALID);
    server.post(&format!("/v1/keys/{id}/rotate"), json!({})).await.problem(409, "expired");
    server.patch(&format!("/v1/keys/{id}"), json!({"expires_at": null})).await.ok();
    assert_eq!(server.code(&key).await, "ok");
}

#[tokio::test]
async fn a_key_keeps_to_its_routes_and_addresses() {
    let server = server_with_acme().await;
    let (_, key) =
        server.key("acme", json!({"routes": ["search"], "allowed_ips": ["192.0.2.0/24", "2001:db8::/32"]})).await;
    for (path, ip, code) in [
        ("/search", "192.0.2.7", "ok"),
        ("/search", "::ffff:192.0.2.7", "ok"),
        ("/search", "2001:db8::1", "ok"),
        ("/search", "192.0.3.7", "forbidden"),
        ("/export", "192.0.2.7", "forbidden"),
        ("/search/../export", "192.0.2.7", "forbidden"),
        ("/unlisted", "192.0.2.7", "forbidden"),
    ] {
        assert_eq!(code_at(&server, &key, path, ip).await, code, "{path} from {ip}");
    }
    assert_eq!(server.check(json!({"credential": key, "path": "/search"})).await["code"], "forbidden");
    assert_eq!(server.check(json!({"credential": key, "ip": "192.0.2.7"})).await["code"], "forbidden");
    assert_eq!(server.usage("acme").await["totals"]["requests"], 3);
    server.with_token(&key).get("/v1/me").await.problem(403, "address");
}

#[tokio::test]
async fn terms_that_cannot_be_meant_are_refused() {
    let server = server_with_acme().await;
    for (fields, cause) in [
        (json!({"routes": ["serach"]}), "serach"),
        (json!({"routes": []}), "routes"),
        (json!({"allowed_ips": ["192.0.2.0/33"]}), "allowed_ips"),
        (json!({"allowed_ip": ["192.0.2.7"]}), "allowed_ip"),
        (json!({"limits": [{"name": "a", "algorithm": "quota", "limit": 1, "period": "day", "per": "tenant"}]}), "per"),
    ] {
        server.post("/v1/tenants/acme/keys", fields).await.problem(422, cause);
    }
}

#[tokio::test]
async fn a_keys_own_limit_comes_on_top_of_the_plans() {
    let server = Server::start().await;
    let plain = server.tenant_with_limits("acme", quota(3)).await;
    let (_, small) = server.key("acme", json!({"limits": quota(1)})).await;
    let (_, large) = server.key("acme", json!({"limits": quota(100)})).await;
    let expected = ["ok", "quota_exceeded", "ok", "ok", "quota_exceeded"];
    assert_eq!(codes(&server, &[&small, &small, &plain, &large, &large]).await, expected);
}

#[tokio::test]
async fn disabling_and_revoking_apply_at_once_and_outlast_a_crash() {
    let server = server_with_acme().await;
    let (id, key) = server.key("acme", json!({})).await;
    let (_, kept) = server.key("acme", json!({})).await;
    let path = format!("/v1/keys/{id}");
    for disabled in [true, false].repeat(10) {
        let in_use = [key.as_str(); 50];
        let (changed, _) = tokio::join!(server.patch(&path, json!({"disabled": disabled})), codes(&server, &in_use));
        changed.ok();
        assert_eq!(server.code(&key).await, if disabled { INVALID } else { "ok" });
    }
    server.delete(&path).await.ok();
    server.patch(&path, json!({"disabled": false})).await.ok();
    server.post(&format!("{path}/rotate"), json!({})).await.problem(409, "revoked");
    assert_eq!(codes(&server, &[&key, &kept]).await, [INVALID, "ok"]);
    let server = server.kill().start().await;
    assert_eq!(codes(&server, &[&key, &kept]).await, [INVALID, "ok"]);
}

#[tokio::test]
async fn rotation_without_overlap_replaces_a_key_at_once() {
    let server = server_with_acme().await;
    let (id, old) = server.key("acme", json!({})).await;
    assert_eq!(server.code(&old).await, "ok");
    let (_, new) = rotate(&server, &id, "0s").await;
    assert_eq!(codes(&server, &[&old, &new]).await, [INVALID, "ok"]);
}

#[tokio::test]
async fn during_an_overlap_both_secrets_draw_on_one_allowance() {
    let server = server_with_acme().await;
    let (id, old) = server.key("acme", json!({"limits": quota(4)})).await;
    assert_eq!(server.code(&old).await, "ok");
    let (_, new) = rotate(&server, &id, "1h").await;
    server.advance_ms(3_599_999).await;
    assert_eq!(codes(&server, &[&new, &old, &new, &old]).await, ["ok", "ok", "ok", "quota_exceeded"]);
    server.advance_ms(1).await;
    assert_eq!(codes(&server, &[&old, &new]).await, [INVALID, "quota_exceeded"]);
}

#[tokio::test]
async fn a_ban_follows_a_key_through_rotation_and_spares_the_others() {
    let server = server_with_acme().await;
    ban_readily(&server).await;
    let ((id, old), (_, other)) = (server.key("acme", json!({})).await, server.key("acme", json!({})).await);
    earn_ban(&server, &old).await;
    let (_, new) = rotate(&server, &id, "1h").await;
    assert_eq!(codes(&server, &[&old, &new, &other]).await, ["banned", "banned", "ok"]);
}

#[tokio::test]
async fn last_use_is_noted_to_the_minute() {
    let server = server_with_acme().await;
    let (id, key) = server.key("acme", json!({})).await;
    let last_use = async || server.get(&format!("/v1/keys/{id}")).await.ok()["last_used_at"].clone();
    assert_eq!(last_use().await, Value::Null);
    for now in ["2027-01-01T00:05:00Z", "2027-01-01T00:06:00Z"] {
        server.set_clock(now).await;
        server.code(&key).await;
        eventually("the use is noted", async || (last_use().await == now).then_some(())).await;
    }
}

#[tokio::test]
async fn credentials_follow_their_tenant_and_stay_in_their_product() {
    let server = server_with_acme().await;
    let ((_, key), jwt) = (server.key("acme", json!({})).await, tenant_jwt(&server, "acme", json!({})).await);
    let maps = product(&server, "maps").await;
    maps.tenant("acme", "free").await;
    let all = [&*key, &jwt, &trade(&server, &key).await];
    assert_eq!(codes(&server, &all).await, ["ok"; 3]);
    assert_eq!(codes(&maps, &all).await, [INVALID; 3]);
    server.patch("/v1/tenants/acme", json!({"suspended": true})).await.ok();
    assert_eq!(codes(&server, &all).await, ["suspended"; 3]);
    server.delete("/v1/tenants/acme").await.ok();
    assert_eq!(codes(&server, &all).await, [INVALID; 3]);
}
