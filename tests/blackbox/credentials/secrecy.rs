//! No secret is kept or logged in clear.

use harness::{ROOT_TOKEN, Reply, psql};

use super::*;

/// What every PKCS #8 file of a P-256 key holds: the two object ids.
const PRIVATE_KEY_MARK: &[u8] = b"\x2a\x86\x48\xce\x3d\x02\x01\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07";

/// The data directory, the log and the database, in hex.
fn everything_kept(server: &Server) -> String {
    let files = std::fs::read_dir(server.options.data_dir()).unwrap();
    let mut kept: Vec<_> = files.flat_map(|file| std::fs::read(file.unwrap().path()).unwrap()).collect();
    kept.extend(server.log().bytes());
    let mut dump = String::new();
    if let Some(database) = &server.options.stores.postgres {
        let tables = psql(&database.url, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'");
        dump = psql(&database.url, &tables.lines().map(|table| format!("TABLE {table};")).collect::<String>());
    }
    // PostgreSQL prints binary columns in hex already.
    hex::encode(kept) + &hex::encode(&dump) + &dump
}

#[tokio::test]
async fn no_secret_is_in_the_data_directory_the_database_or_the_log() {
    let server = server_with_acme().await;
    let mut secrets = vec![ROOT_TOKEN.to_owned(), "tg_mistyped_secret".into()];
    for (path, body, field) in [
        ("/v1/tenants/acme/keys", json!({"name": "a visible name"}), "secret"),
        ("/v1/tenants/acme/tokens", json!({}), "token"),
        ("/v1/tokens", json!({"role": "viewer"}), "secret"),
        ("/v1/products", json!({"id": "maps"}), "token"),
    ] {
        let request = server.request("POST", path).header("idempotency-key", path).json(&body);
        secrets.push(text(&Reply::of(request).await.ok()[field]));
    }
    for (n, secret) in secrets.iter().enumerate() {
        let check = json!({"credential": secret, "hold": "1m", "ip": "192.0.2.7"});
        Reply::of(server.request("POST", "/v1/check").header("idempotency-key", n).json(&check)).await.ok();
        server.with_token(secret).get("/v1/me").await;
        server.gateway.with_token(secret).get("/search").await;
    }
    assert_eq!(server.usage("acme").await["refused"], 0);
    let kept = everything_kept(&server);
    assert!(kept.contains(&hex::encode("a visible name")));
    assert!(!kept.contains(&hex::encode(PRIVATE_KEY_MARK)));
    let shown = server.get("/v1/audit-log").await.ok().to_string() + &server.get("/v1/refusals").await.ok().to_string();
    for secret in secrets {
        assert!(!kept.contains(&hex::encode(&secret)) && !shown.contains(&secret), "{secret}");
    }
}

#[tokio::test]
async fn imported_hashes_are_never_shown() {
    let server = server_with_acme().await;
    let hash = sha256("a weak old secret");
    for path in ["/v1/keys/import", "/v1/keys/%69mport"] {
        assert_eq!(server.post(path, json!({"keys": [{"tenant": "acme", "sha256": hash}]})).await.ok()["rejected"], 0);
    }
    for path in ["/v1/audit-log", "/v1/tenants/acme/keys"] {
        assert!(!server.get(path).await.ok().to_string().contains(&hash), "{path}");
    }
}
