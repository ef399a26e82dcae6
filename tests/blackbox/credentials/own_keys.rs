//! A tenant manages its own keys.

use super::*;

async fn manager(server: &Server, mut fields: Value) -> (String, String, Client) {
    fields["manage_keys"] = true.into();
    let (id, secret) = server.key("acme", fields).await;
    let client = server.with_token(&secret);
    (id, secret, client)
}

#[tokio::test]
async fn a_tenant_makes_lists_rotates_and_revokes_its_keys() {
    let server = server_with_acme().await;
    let (id, secret, me) = manager(&server, json!({})).await;
    let made = me.post("/v1/me/keys", json!({"name": "ci"})).await.ok();
    assert_eq!(each(&me.get("/v1/me/keys").await.ok()["data"], "name"), json!(["ci", null, null]));
    let rotated = me.post(&format!("/v1/me/keys/{}/rotate", text(&made["id"])), json!({})).await.ok();
    let (old, new) = (text(&made["secret"]), text(&rotated["secret"]));
    assert_eq!(codes(&server, &[&old, &new]).await, [INVALID, "ok"]);
    for lesser in [&new, &trade(&server, &secret).await] {
        server.with_token(lesser).post("/v1/me/keys", json!({})).await.problem(403, "manage_keys");
    }
    me.delete(&format!("/v1/me/keys/{}", text(&rotated["id"]))).await.ok();
    assert_eq!(server.code(&new).await, INVALID);
    assert_eq!(each(&server.get("/v1/audit-log?limit=3").await.ok()["data"], "actor"), json!([id, id, id]));
}

#[tokio::test]
async fn another_tenants_key_is_not_found() {
    let server = server_with_acme().await;
    server.tenant("globex", "free").await;
    let ((id, secret), (.., me)) = (server.key("globex", json!({})).await, manager(&server, json!({})).await);
    me.post(&format!("/v1/me/keys/{id}/rotate"), json!({})).await.problem(404, &id);
    me.delete(&format!("/v1/me/keys/{id}")).await.problem(404, &id);
    assert_eq!(each(&me.get("/v1/me/keys").await.ok()["data"], "tenant"), json!(["acme", "acme"]));
    assert_eq!(server.code(&secret).await, "ok");
}

#[tokio::test]
async fn a_new_key_inherits_restrictions_and_can_only_tighten_them() {
    let server = server_with_acme().await;
    let terms = json!({"routes": ["search"], "allowed_ips": ["127.0.0.0/8"], "expires_at": "2027-02-01T00:00:00Z", "limits": quota(5)});
    let (.., me) = manager(&server, terms.clone()).await;
    let made = me.post("/v1/me/keys", json!({})).await.ok();
    for (field, value) in terms.as_object().unwrap() {
        assert_eq!(&made[field], value);
        me.post("/v1/me/keys", json!({field: null})).await.problem(403, field);
    }
    for (field, wider) in [
        ("routes", json!(["search", "export"])),
        ("allowed_ips", json!(["0.0.0.0/0"])),
        ("expires_at", json!("2027-02-01T00:00:01Z")),
        ("limits", quota(6)),
    ] {
        me.post("/v1/me/keys", json!({field: wider})).await.problem(403, field);
    }
    me.post("/v1/me/keys", json!({"allowed_ips": ["127.0.0.1"], "expires_at": "2027-01-02T00:00:00Z"})).await.ok();
    let (unrestricted, _) = server.key("acme", json!({})).await;
    me.post(&format!("/v1/me/keys/{unrestricted}/rotate"), json!({})).await.problem(403, "would allow more");
}

#[tokio::test]
async fn new_keys_do_not_multiply_the_managing_keys_allowance() {
    let server = server_with_acme().await;
    let (_, secret, me) = manager(&server, json!({"limits": quota(2)})).await;
    assert_eq!(server.code(&secret).await, "ok");
    let made = text(&me.post("/v1/me/keys", json!({})).await.ok()["secret"]);
    assert_eq!(codes(&server, &[&made, &made, &secret]).await, ["ok", "quota_exceeded", "quota_exceeded"]);
}

#[tokio::test]
async fn a_ban_cannot_be_shed_by_making_rotating_or_revoking_keys() {
    let server = server_with_acme().await;
    ban_readily(&server).await;
    let ((id, key), (.., me)) = (server.key("acme", json!({})).await, manager(&server, json!({})).await);
    earn_ban(&server, &key).await;
    me.post("/v1/me/keys", json!({})).await.problem(403, "banned");
    let rotated = me.post(&format!("/v1/me/keys/{id}/rotate"), json!({})).await.ok();
    assert_eq!(server.code(&text(&rotated["secret"])).await, "banned");
    me.delete(&format!("/v1/me/keys/{}", text(&rotated["id"]))).await.ok();
    me.post("/v1/me/keys", json!({})).await.problem(403, "banned");
    server.delete("/v1/tenants/acme/penalties").await.ok();
    me.post("/v1/me/keys", json!({})).await.ok();
}

#[tokio::test]
async fn a_suspended_tenant_makes_no_credentials() {
    let server = server_with_acme().await;
    let (.., me) = manager(&server, json!({})).await;
    server.patch("/v1/tenants/acme", json!({"suspended": true})).await.ok();
    me.post("/v1/me/keys", json!({})).await.problem(403, "suspended");
    me.post("/v1/me/tokens", json!({})).await.problem(403, "suspended");
    assert_eq!(me.get("/v1/me").await.ok()["suspended"], true);
}

#[tokio::test]
async fn live_keys_and_the_making_of_keys_are_bounded() {
    let server = server_with_acme().await;
    let (.., me) = manager(&server, json!({})).await;
    let rows: Vec<_> = (0..97).map(|n| json!({"tenant": "acme", "sha256": sha256(&n.to_string())})).collect();
    server.post("/v1/keys/import", json!({"keys": rows})).await.ok();
    let mut reply = me.post("/v1/me/keys", json!({})).await;
    me.post("/v1/me/keys", json!({})).await.problem(409, "100 keys");
    let mut made = 0;
    while reply.status == 201 && made < 400 {
        made += 1;
        reply = me.post(&format!("/v1/me/keys/{}/rotate", text(&reply.json["id"])), json!({})).await;
    }
    reply.problem(429, "rate_limit_exceeded");
    assert!(made >= 200, "{made}");
}
