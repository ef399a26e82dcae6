//! Bringing existing tenants and keys in.

use harness::Reply;

use super::*;

async fn send(admin: &Client, kind: &str, body: impl Into<reqwest::Body>) -> Reply {
    Reply::of(admin.request("POST", &format!("/v1/{kind}/import")).body(body)).await
}

fn statuses(report: &Value) -> Value {
    each(&report["results"], "status")
}

#[tokio::test]
async fn old_secrets_work_at_once_but_not_after_a_dry_run() {
    let server = server_with_acme().await;
    let secrets = ["sk_live_123", "shaped.like.jwt", "pässword"];
    let rows = json!({"keys": secrets.map(|secret| json!({"tenant": "acme", "sha256": sha256(secret)}))});
    let audit_log = server.get("/v1/audit-log").await.ok();
    let rehearsal = server.post("/v1/keys/import?dry_run=true", rows.clone()).await.ok();
    assert_eq!(statuses(&rehearsal), json!(["created", "created", "created"]));
    assert_eq!(codes(&server, &secrets).await, [INVALID; 3]);
    assert_eq!(server.get("/v1/audit-log").await.ok(), audit_log);
    server.post("/v1/keys/import?dryrun=true", rows.clone()).await.problem(422, "dryrun");

    let first = server.post("/v1/keys/import", rows.clone()).await.ok();
    assert_eq!(codes(&server, &secrets).await, ["ok"; 3]);
    let second = server.post("/v1/keys/import", rows).await.ok();
    assert_eq!(statuses(&second), json!(["unchanged", "unchanged", "unchanged"]));
    assert_eq!(each(&second["results"], "id"), each(&first["results"], "id"));
}

#[tokio::test]
async fn each_bad_key_row_gets_its_reason_and_stops_no_other() {
    let server = server_with_acme().await;
    let (taken, archived) = (server.tenant("globex", "free").await, "gone");
    server.tenant(archived, "free").await;
    server.delete("/v1/tenants/gone").await.ok();
    let (id, revoked) = server.key("acme", json!({})).await;
    server.delete(&format!("/v1/keys/{id}")).await.ok();
    let bad = [
        (json!({"tenant": "nobody", "sha256": sha256("a")}), "no tenant"),
        (json!({"tenant": archived, "sha256": sha256("a")}), "archived"),
        (json!({"tenant": "acme", "sha256": "abc"}), "64 hexadecimal"),
        (json!({"tenant": "acme", "sha256": sha256("")}), "empty secret"),
        (json!({"tenant": "acme"}), "sha256"),
        (json!({"tenant": "acme", "sha256": sha256("a"), "expires": "2028-01-01"}), "expires"),
        (json!({"tenant": "acme", "sha256": sha256(&taken)}), "another tenant"),
        (json!({"tenant": "acme", "sha256": sha256(&revoked)}), "revoked"),
        (json!({"tenant": "globex", "sha256": sha256(&taken), "disabled": true}), "other terms"),
        (json!(7), "expected a map"),
    ];
    let good = json!({"tenant": "acme", "sha256": sha256("good").to_uppercase()});
    let rows: Vec<_> = bad.iter().map(|(row, _)| row).chain([&good]).collect();
    let report = server.post("/v1/keys/import", json!({"keys": rows})).await.ok();
    assert_eq!(report["rejected"], bad.len());
    for (result, (_, cause)) in report["results"].as_array().unwrap().iter().zip(bad) {
        assert!(text(&result["error"]).contains(cause), "{result}");
    }
    assert_eq!(codes(&server, &["good", "a", &revoked]).await, ["ok", INVALID, INVALID]);
}

#[tokio::test]
async fn two_products_may_import_one_secret_and_learn_nothing_of_each_other() {
    let server = server_with_acme().await;
    let maps = product(&server, "maps").await;
    maps.tenant("globex", "free").await;
    let ours = send(&server, "keys", format!("tenant,sha256\nacme,{}", sha256("old"))).await.ok();
    let theirs = send(&maps, "keys", format!("tenant,sha256\nglobex,{}", sha256("old"))).await.ok();
    assert_eq!([statuses(&ours), statuses(&theirs)], [json!(["created"]), json!(["created"])]);
    assert_eq!(server.check(json!({"credential": "old"})).await["tenant"], "acme");
    assert_eq!(maps.check(json!({"credential": "old"})).await["tenant"], "globex");
    maps.delete(&format!("/v1/keys/{}", text(&theirs["results"][0]["id"]))).await.ok();
    assert_eq!([server.code("old").await, maps.code("old").await], ["ok", INVALID]);
}

#[tokio::test]
async fn a_spreadsheet_of_keys_is_read_as_it_was_saved() {
    let server = server_with_acme().await;
    let (a, b) = (sha256("a"), sha256("b"));
    let sheet = format!(
        "\u{feff}Our keys;;;;\r\nTenant;SHA-256;Expires At;Routes;Disabled\r\n acme ;{a};31.01.2028;search, export;No\r\n\
         ;;;;\r\n\r\nacme;{b};01/02/2028;;\r\n"
    );
    let report = send(&server, "keys", sheet).await.ok();
    let key = server.get(&format!("/v1/keys/{}", text(&report["results"][0]["id"]))).await.ok();
    let read = json!([key["expires_at"], key["routes"], key["disabled"]]);
    assert_eq!(read, json!(["2028-01-31T00:00:00Z", ["search", "export"], false]));
    let ambiguous = &report["results"][1];
    assert!(ambiguous["line"] == 6 && text(&ambiguous["error"]).contains("01/02/2028"), "{ambiguous}");
}

#[tokio::test]
async fn tenants_are_created_updated_or_rejected_row_by_row() {
    let server = server_with_acme().await;
    server.tenant("same", "free").await;
    let sheet = "id,plan,name\nacme,acme,\"Acme, Inc.\"\nsame,free,\n007,paid,\n007,free,\nx,gold,\ny,free,A,B\n";
    let expected = json!(["updated", "unchanged", "created", "rejected", "rejected", "rejected"]);
    let rehearsal = Reply::of(server.request("POST", "/v1/tenants/import?dry_run=true").body(sheet)).await.ok();
    assert_eq!(statuses(&rehearsal), expected);
    server.get("/v1/tenants/007").await.problem(404, "007");
    assert_eq!(statuses(&send(&server, "tenants", sheet).await.ok()), expected);
    assert_eq!(server.get("/v1/tenants/acme").await.ok()["name"], "Acme, Inc.");
    assert_eq!(server.get("/v1/tenants/007").await.ok()["plan"], "paid");
    let moved = server.post("/v1/tenants/import", json!({"tenants": [{"id": "007", "plan": "free"}]})).await.ok();
    assert!(text(&moved["results"][0]["error"]).contains("plan-changes"));
}

#[tokio::test]
async fn a_date_without_an_offset_is_in_the_rows_time_zone() {
    let server = Server::start().await;
    send(&server, "tenants", "id,plan,timezone,billing_anchor\nacme,free,America/New_York,2026-12-01").await.ok();
    assert_eq!(server.get("/v1/tenants/acme").await.ok()["billing_anchor"], "2026-12-01T05:00:00Z");
}

#[tokio::test]
async fn a_database_export_needs_only_its_other_columns_named() {
    let server = Server::start().await;
    let export =
        "id,plan,billing_anchor,Last Login\na,free,2026-12-01 10:30:00.5+02,x\nb,free,2026-12-01T10:30:00-0500,y";
    assert_eq!(send(&server, "tenants", export).await.ok()["rejected"], 2);
    Reply::of(server.request("POST", "/v1/tenants/import?ignore=notes,last_login").body(export)).await.ok();
    let anchors = each(&server.get("/v1/tenants").await.ok()["data"], "billing_anchor");
    assert_eq!(anchors, json!(["2026-12-01T08:30:00.500Z", "2026-12-01T15:30:00Z"]));
}

#[tokio::test]
async fn a_file_that_cannot_be_read_is_refused_whole() {
    let server = Server::start().await;
    send(&server, "tenants", "customer,plan\nacme,free").await.problem(400, "id and plan");
    send(&server, "tenants", &b"id,plan\nm\xfcller,free"[..]).await.problem(400, "UTF-8");
    send(&server, "tenants", r#"{"tenant": []}"#).await.problem(422, "tenants");
    send(&server, "tenants", format!("id,plan\n{}", "a,free\n".repeat(100_001))).await.problem(422, "100000");
    assert_eq!(server.get("/v1/tenants").await.ok()["data"], json!([]));
}
