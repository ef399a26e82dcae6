//! Tenants: their ids, terms and changes, and lists of them.

use harness::Server;
use serde_json::{Value, json};

use crate::shorthand::{admitted, bucket, has, list, quota, spend, text, with};

#[tokio::test]
async fn an_id_may_be_any_text() {
    let server = Server::start().await;
    for (id, escaped) in [
        ("auth0|123", "auth0%7C123"),
        ("a/b", "a%2Fb"),
        ("a%2Fb", "a%252Fb"),
        ("a+b c@d", "a+b%20c@d"),
        ("Zoë", "Zo%C3%AB"),
        ("import", "import"),
    ] {
        let key = server.tenant(escaped, "free").await;
        assert_eq!(server.get(&format!("/v1/tenants/{escaped}")).await.ok()["id"], id);
        assert_eq!(spend(&server, &key, 1).await["tenant"], id);
        assert_eq!(server.usage(escaped).await["totals"]["requests"], 1, "{id}");
    }
    server.put(&format!("/v1/tenants/{}", "x".repeat(256)), json!({"plan": "free"})).await.problem(422, "255");
}

#[tokio::test]
async fn a_second_put_keeps_omitted_fields_age_and_usage() {
    let server = Server::start().await;
    let fields = json!({"plan": "free", "name": "Acme", "timezone": "Asia/Tokyo", "metadata": {"crm": "a\0b"}});
    let created = server.put("/v1/tenants/acme", fields).await;
    assert_eq!(created.status, 201);
    spend(&server, &server.key("acme", json!({})).await.1, 5).await;
    server.advance_ms(1000).await;
    let changed = server.put("/v1/tenants/acme", json!({"plan": "free", "email": "ops@acme.test"})).await;
    assert_eq!((changed.status, &changed.json), (200, &with(created.json, json!({"email": "ops@acme.test"}))));
    assert_eq!(server.usage("acme").await["totals"]["points"], 5);

    for (field, value) in [("plan", "paid"), ("timezone", "UTC"), ("billing_anchor", "2027-01-05T00:00:00Z")] {
        server.put("/v1/tenants/acme", json!({field: value, "name": "Other"})).await.problem(409, field);
    }
    assert_eq!(server.get("/v1/tenants/acme").await.ok(), changed.json);
}

#[tokio::test]
async fn an_override_is_for_one_tenant_and_lasts_until_it_is_taken_away() {
    let server = Server::start().await;
    let (key, other) = (server.tenant("acme", "free").await, server.tenant("other", "free").await);
    server.patch("/v1/tenants/acme", json!({"overrides": {"hourly": {"limit": 500}}})).await.ok();
    has(&spend(&server, &key, 1).await, json!({"limits": [{"limit": 500, "remaining": 499}]}));
    has(&spend(&server, &other, 1).await, json!({"limits": [{"limit": 100}]}));
    server.post("/v1/tenants/acme/plan-changes", json!({"plan": "paid"})).await.ok();
    has(&spend(&server, &key, 1).await, json!({"limits": [{"limit": 500}]}));
    server.patch("/v1/tenants/acme", json!({"overrides": null})).await.ok();
    has(&spend(&server, &key, 1).await, json!({"limits": [{"limit": 10_000, "remaining": 9997}]}));
}

#[tokio::test]
async fn a_plan_change_carries_quota_use_over_now_or_at_the_periods_end() {
    let server = Server::start().await;
    let key = server.tenant_with_limits("small", json!([quota(10)])).await;
    server.put("/v1/plans/large", json!({"limits": [quota(25)]})).await.ok();
    let change = async |body| server.post("/v1/tenants/small/plan-changes", body).await;
    spend(&server, &key, 10).await;
    change(json!({"plan": "gold"})).await.problem(422, "no plan");
    has(&change(json!({"plan": "large", "effective": "now"})).await.ok(), json!({"plan": "large", "next_plan": null}));
    has(&spend(&server, &key, 5).await, json!({"limits": [{"limit": 25, "remaining": 10}]}));

    let later = change(json!({"plan": "small", "effective": "period_end"})).await.ok();
    has(&later, json!({"plan": "large", "next_plan": "small", "next_plan_at": "2027-02-01T00:00:00Z"}));
    server.set_clock("2027-01-31T23:59:59.999Z").await;
    has(&spend(&server, &key, 1).await, json!({"limits": [{"limit": 25, "remaining": 9}]}));
    assert_eq!(server.usage("small").await["totals"]["points"], 16);
    server.advance_ms(1).await;
    has(&spend(&server, &key, 1).await, json!({"limits": [{"limit": 10, "remaining": 9}]}));
    has(&list(&server, "/v1/tenants?plan=small").await, json!([{"plan": "small", "next_plan": null}]));
    assert_eq!(list(&server, "/v1/tenants?plan=large").await, json!([]));
}

#[tokio::test]
async fn a_grant_on_a_quota_admits_its_amount_and_ends_with_the_period() {
    let server = Server::start().await;
    let key = server.tenant_with_limits("acme", json!([quota(100)])).await;
    spend(&server, &key, 100).await;
    let grant = server.post("/v1/tenants/acme/grants", json!({"limit": "monthly", "amount": 10, "ttl": "90d"})).await;
    assert_eq!(grant.ok()["expires_at"], "2027-02-01T00:00:00Z");
    assert_eq!(admitted(&server, json!({"credential": key}), 20).await, 10);
    server.set_clock("2027-02-01T00:00:00Z").await;
    has(&spend(&server, &key, 1).await, json!({"limits": [{"limit": 100}]}));
    assert_eq!(list(&server, "/v1/tenants/acme/grants").await, json!([]));
}

#[tokio::test]
async fn a_grant_on_a_rate_limit_needs_an_end_and_can_be_withdrawn() {
    let server = Server::start().await;
    let key = server.tenant_with_limits("acme", json!([bucket(10, "1h")])).await;
    let grant = async |body| server.post("/v1/tenants/acme/grants", body).await;
    grant(json!({"limit": "rate", "amount": 5})).await.problem(422, "expires_at");
    grant(json!({"limit": "daily", "amount": 5, "ttl": "1m"})).await.problem(422, "no limit");
    grant(json!({"limit": "rate", "amount": 5, "ttl": "1m"})).await.ok();
    let long = grant(json!({"limit": "rate", "amount": 100, "ttl": "1d"})).await.ok();
    let size = async || spend(&server, &key, 0).await["limits"][0]["limit"].take();
    assert_eq!(size().await, 115);
    server.advance_ms(60_000).await;
    assert_eq!(size().await, 110);
    server.delete(&format!("/v1/tenants/acme/grants/{}", text(&long["id"]))).await.ok();
    assert_eq!(size().await, 10);
}

#[tokio::test]
async fn a_reset_gives_one_limit_back_and_leaves_the_report() {
    let server = Server::start().await;
    let limits = json!([with(bucket(5, "1h"), json!({"per": "key"})), quota(100)]);
    let first = server.tenant_with_limits("acme", limits).await;
    let (second_id, second) = server.key("acme", json!({})).await;
    spend(&server, &first, 5).await;
    spend(&server, &second, 5).await;
    server.post("/v1/tenants/acme/limits/rate/reset", json!({"key": second_id})).await.ok();
    assert_eq!([server.code(&first).await, server.code(&second).await], ["rate_limit_exceeded", "ok"]);
    server.post("/v1/tenants/acme/limits/rate/reset", json!({})).await.ok();
    has(&spend(&server, &first, 1).await, json!({"limits": [{"remaining": 4}, {"remaining": 88}]}));
    server.post("/v1/tenants/acme/limits/monthly/reset", json!({})).await.ok();
    has(&spend(&server, &first, 1).await, json!({"limits": [{"remaining": 3}, {"remaining": 99}]}));
    assert_eq!(server.usage("acme").await["totals"]["points"], 13);
    server.post("/v1/tenants/acme/limits/daily/reset", json!({})).await.problem(404, "no limit");
}

#[tokio::test]
async fn suspending_and_archiving_stop_calls_until_they_are_undone() {
    let server = Server::start().await;
    let key = server.tenant("acme", "free").await;
    assert_eq!(server.code(&key).await, "ok");
    server.patch("/v1/tenants/acme", json!({"suspended": true})).await.ok();
    has(&spend(&server, &key, 1).await, json!({"code": "suspended", "status": 403, "retry_after_ms": null}));
    server.patch("/v1/tenants/acme", json!({"suspended": false})).await.ok();
    assert_eq!(server.code(&key).await, "ok");

    server.delete("/v1/tenants/acme").await.ok();
    assert_eq!(server.code(&key).await, "invalid_credential");
    server.patch("/v1/tenants/acme", json!({"name": "Acme"})).await.problem(409, "archived");
    assert_eq!(list(&server, "/v1/tenants").await, json!([]));
    has(&list(&server, "/v1/tenants?archived=true").await, json!([{"id": "acme"}]));
    has(&server.usage("acme").await, json!({"totals": {"requests": 2}, "refused": 1}));
    server.put("/v1/tenants/acme", json!({})).await.ok();
    has(&spend(&server, &key, 1).await, json!({"code": "ok", "limits": [{"remaining": 97}]}));
}

#[tokio::test]
async fn pages_give_every_item_once_and_in_order() {
    let server = Server::start().await;
    for (index, id) in ["b", "A", "a%7C1", "%C3%A9", "a", "Z"].into_iter().enumerate() {
        server.put(&format!("/v1/tenants/{id}"), json!({"plan": "free"})).await.ok();
        server.put(&format!("/v1/meters/m{index}"), json!({})).await.ok();
        server.patch("/v1/plans/free", json!({"name": id})).await.ok();
        server.post("/v1/blocks", json!({"cidr": format!("192.0.2.{index}")})).await.ok();
    }
    for (path, count) in
        [("/v1/tenants", 6), ("/v1/meters", 6), ("/v1/plans", 4), ("/v1/plans/free/versions", 7), ("/v1/blocks", 6)]
    {
        let (mut items, mut query) = (Vec::new(), String::new());
        loop {
            let page = server.get(&format!("{path}?limit=2{query}")).await.ok();
            assert!((1..=2).contains(&page["data"].as_array().unwrap().len()), "{page}");
            items.extend(page["data"].as_array().unwrap().clone());
            let Some(cursor) = page["next_cursor"].as_str() else { break };
            query = format!("&cursor={cursor}");
        }
        assert_eq!((items.len(), Value::from(items)), (count, list(&server, path).await), "{path}");
    }
}
