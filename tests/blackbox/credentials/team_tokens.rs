//! The tokens of product teams, the root token, and the guards on Tallygate's own endpoints.

use futures_util::future::join_all;
use harness::{Reply, START, eventually};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

#[tokio::test]
async fn a_token_works_until_it_is_revoked() {
    let server = Server::start().await;
    let made = server.post("/v1/tokens", json!({"name": "ci", "role": "admin"})).await.ok();
    let admin = server.with_token(&text(&made["secret"]));
    let listed = json!([{"id": made["id"], "name": "ci", "role": "admin", "created_at": START}]);
    assert_eq!(admin.get("/v1/tokens").await.ok()["data"], listed);
    admin.post("/v1/tokens", json!({"role": "metrics"})).await.problem(403, "root");
    admin.patch("/v1/product", json!({"hosts": ["example.com"]})).await.problem(403, "root");
    admin.patch("/v1/product", json!({"private_networks": ["192.0.2.0/24"]})).await.problem(403, "root");
    server.delete(&format!("/v1/tokens/{}", text(&made["id"]))).await.ok();
    admin.get("/v1/tokens").await.problem(401, "revoked");
}

#[tokio::test]
async fn a_request_begun_before_a_revocation_changes_nothing_after_it() {
    let server = server_with_acme().await;
    let token = server.post("/v1/tokens", json!({"role": "admin"})).await.ok();
    let key = server.post("/v1/tenants/acme/keys", json!({"manage_keys": true})).await.ok();
    for (credential, kind, path) in [(token, "tokens", "/v1/tenants/acme/keys"), (key, "keys", "/v1/me/keys")] {
        let mut stream = tokio::net::TcpStream::connect(server.url.trim_start_matches("http://")).await.unwrap();
        let secret = text(&credential["secret"]);
        let head = format!(
            "POST {path} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {secret}\r\ncontent-length: 2\r\n\r\n{{"
        );
        stream.write_all(head.as_bytes()).await.unwrap();
        server.delete(&format!("/v1/{kind}/{}", text(&credential["id"]))).await.ok();
        stream.write_all(b"}").await.unwrap();
        let mut status = [0; 12];
        stream.read_exact(&mut status).await.unwrap();
        assert!(matches!(&status[9..], b"401" | b"403"), "{path}: {}", status.escape_ascii());
    }
}

#[tokio::test]
async fn an_idempotent_reply_goes_only_to_its_sender() {
    let server = server_with_acme().await;
    let colleague = server.with_token(&team_token(&server, "admin").await);
    let create = async |client: &Client| {
        Reply::of(client.request("POST", "/v1/tenants/acme/keys").header("idempotency-key", "1")).await.ok()
    };
    let first = create(&server).await;
    assert_eq!(create(&server).await, first);
    assert_ne!(create(&colleague).await["secret"], first["secret"]);
}

#[tokio::test]
async fn the_audit_log_says_who_sent_what_and_keeps_to_its_product() {
    let server = Server::start().await;
    let made = server.post("/v1/tokens", json!({"role": "admin"})).await.ok();
    let admin = server.with_token(&text(&made["secret"]));
    admin.put("/v1/tenants/acme", json!({"plan": "free"})).await.ok();
    admin.put("/v1/tenants/acme", json!({"plan": "paid"})).await.problem(409, "plan");
    let maps = product(&server, "maps").await;
    maps.put("/v1/plans/import", json!({"limits": []})).await.ok();
    let log = admin.get("/v1/audit-log").await.ok()["data"].clone();
    let entry = json!({"id": log[0]["id"], "actor": made["id"], "method": "PUT", "path": "/v1/tenants/acme", "body": {"plan": "free"}, "at": START});
    assert_eq!((&log[0], each(&log, "path")), (&entry, json!(["/v1/tenants/acme", "/v1/tokens"])));
    assert_eq!(each(&maps.get("/v1/audit-log").await.ok()["data"], "body"), json!([{"limits": []}]));
}

#[tokio::test]
async fn a_lost_root_token_is_replaced_while_the_server_runs() {
    let server = Server::options().unset("ADMIN_TOKEN").start().await;
    let first = server.log().lines().find_map(|line| line.trim().strip_prefix("export TOKEN=")).unwrap().to_owned();
    let colleague = server.with_token(&team_token(&server.with_token(&first), "viewer").await);
    let output = server.options.command("reset-admin-token").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let second = String::from_utf8(output.stdout).unwrap().trim().to_owned();
    let works =
        async || (colleague.get("/v1/plans").await.status, server.with_token(&second).get("/v1/products").await.status);
    eventually("the new token works", async || (works().await == (200, 200)).then_some(())).await;
    server.with_token(&first).get("/v1/products").await.problem(401, "unknown");
    assert_eq!(colleague.get("/v1/audit-log").await.ok()["data"][0]["actor"], "command line");

    let server = server.stop().await.start().await;
    assert!(!server.log().contains("tgt_"));
    server.with_token(&second).get("/v1/products").await.ok();
}

/// Calls until it is throttled, and gives the number of calls that were not.
async fn calls_until_throttled(client: &Client, path: &str) -> usize {
    let mut passed = 0;
    while passed < 20_000 {
        let replies = join_all((0..50).map(|_| client.get(path))).await;
        passed += replies.iter().filter(|reply| reply.status != 429).count();
        if let Some(refusal) = replies.iter().find(|reply| reply.status == 429) {
            assert_eq!(refusal.header("retry-after"), Some("1"));
            return passed;
        }
    }
    panic!("{path} is not throttled");
}

#[tokio::test]
async fn strangers_and_busy_tenants_are_throttled_and_nobody_else() {
    let server = server_with_acme().await;
    let (busy, quiet) = (server.key("acme", json!({})).await.1, server.tenant("globex", "free").await);
    assert!(calls_until_throttled(&server.with_token("wrong"), "/v1/plans").await >= 1000);
    calls_until_throttled(&server.with_token("wrong"), "/v1/me").await;
    calls_until_throttled(&server.without_token(), "/.well-known/jwks.json").await;
    assert!(calls_until_throttled(&server.with_token(&busy), "/v1/me").await >= 500);
    server.with_token(&quiet).get("/v1/me").await.ok();
    server.without_token().get("/healthz").await.ok();
    assert_eq!(server.code(&busy).await, "ok");
}
