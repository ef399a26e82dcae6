//! Keys, JWTs and tokens: who gets in, and who may do what.

mod access;
mod imports;
mod issuers;
mod keys;
mod own_keys;
mod own_tokens;
mod provider;
mod secrecy;
mod team_tokens;

use aws_lc_rs::digest::{SHA256, digest};
use harness::{Client, Server};
use serde_json::{Value, json};

const INVALID: &str = "invalid_credential";

#[track_caller]
fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text")).into()
}

/// One field of each item in a list.
fn each(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

fn sha256(secret: &str) -> String {
    hex::encode(digest(&SHA256, secret.as_bytes()))
}

fn quota(limit: u64) -> Value {
    json!([{"name": "daily", "algorithm": "quota", "limit": limit, "period": "day"}])
}

/// A server with the routes `search` and `export`, and a tenant `acme` that has no limits.
async fn server_with_acme() -> Server {
    let server = Server::start().await;
    let routes = json!([{"name": "search", "path": "/search"}, {"name": "export", "path": "/export"}]);
    server.put("/v1/routes", json!({"routes": routes})).await.ok();
    server.tenant_with_limits("acme", json!([])).await;
    server
}

/// Makes a product, and gives a client with its admin token.
async fn product(server: &Server, id: &str) -> Client {
    server.with_token(&text(&server.post("/v1/products", json!({"id": id})).await.ok()["token"]))
}

async fn team_token(admin: &Client, role: &str) -> String {
    text(&admin.post("/v1/tokens", json!({"role": role})).await.ok()["secret"])
}

async fn tenant_jwt(admin: &Client, tenant: &str, fields: Value) -> String {
    text(&admin.post(&format!("/v1/tenants/{tenant}/tokens"), fields).await.ok()["token"])
}

async fn trade(server: &Server, key: &str) -> String {
    text(&server.with_token(key).post("/v1/me/tokens", json!({})).await.ok()["token"])
}

/// The new key's id and secret.
async fn rotate(admin: &Client, id: &str, overlap: &str) -> (String, String) {
    let key = admin.post(&format!("/v1/keys/{id}/rotate"), json!({"overlap": overlap})).await.ok();
    (text(&key["id"]), text(&key["secret"]))
}

/// The codes of one call with each credential, in order.
async fn codes(client: &Client, credentials: &[&str]) -> Vec<String> {
    let checks: Vec<_> = credentials.iter().map(|credential| json!({"credential": credential})).collect();
    let results = client.post("/v1/check/batch", json!({"checks": checks})).await.ok();
    results["results"].as_array().unwrap().iter().map(|result| text(&result["code"])).collect()
}

async fn code_at(client: &Client, credential: &str, path: &str, ip: &str) -> String {
    text(&client.check(json!({"credential": credential, "path": path, "ip": ip})).await["code"])
}

/// Gives the plan `acme` one call a minute for each key, and bans for a day at the first strike.
async fn ban_readily(server: &Server) {
    let limits = json!([{"name": "rate", "algorithm": "token_bucket", "limit": 1, "period": "1m", "per": "key"}]);
    let penalties = json!({"episode": "10s", "tolerance": 1, "memory": "1h", "steps": [{"strikes": 1, "ban": "24h"}]});
    server.put("/v1/plans/acme", json!({"limits": limits, "penalties": penalties})).await.ok();
}

async fn earn_ban(server: &Server, credential: &str) {
    codes(server, &[credential; 2]).await;
    server.advance_ms(1000).await;
    assert_eq!(codes(server, &[credential; 5]).await[4], "banned");
}
