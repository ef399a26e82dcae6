//! Usage reports, `/limits` and `/v1/me`.

use harness::{Reply, Server};
use serde_json::{Value, json};

use crate::shorthand::{admitted, bucket, has, quota, spend, with};

/// A key of the tenant `acme`, which has no limits.
async fn unlimited(server: &Server, fields: Value) -> String {
    server.put("/v1/plans/open", json!({"limits": []})).await.ok();
    server.put("/v1/tenants/acme", with(json!({"plan": "open"}), fields)).await.ok();
    server.key("acme", json!({})).await.1
}

/// Spends 1, 2, 4 and so on at these times, so that a total says which calls are in it.
async fn spend_at(server: &Server, key: &str, times: &[&str]) {
    for (index, time) in times.iter().enumerate() {
        server.set_clock(time).await;
        assert_eq!(spend(server, key, 1 << index).await["code"], "ok");
    }
}

async fn report(server: &Server, query: &str) -> Value {
    server.get(&format!("/v1/tenants/acme/usage?{query}")).await.ok()
}

fn rows(expected: &[(&str, u64)]) -> Value {
    let row = |(start, points): &(&str, u64)| json!({"start": start, "totals": {"points": points}});
    json!({"rows": expected.iter().map(row).collect::<Vec<_>>()})
}

#[tokio::test]
async fn a_periods_last_instant_is_its_own_and_its_end_is_the_next_ones() {
    let server = Server::start().await;
    server.set_clock("2027-01-31T10:07:30.5Z").await;
    let key = unlimited(&server, json!({})).await;
    let (start, end) = ("2027-01-31T10:07:30.500Z", "2027-02-28T10:07:30.500Z");
    spend_at(&server, &key, &[start, "2027-02-28T10:07:30.499999Z", end]).await;
    has(&report(&server, "").await, json!({"from": end, "to": "2027-03-31T10:07:30.500Z", "totals": {"points": 4}}));
    for query in [format!("from={start}&to={end}"), format!("to={end}")] {
        has(&report(&server, &query).await, json!({"from": start, "to": end, "totals": {"points": 3}}));
    }
    has(&report(&server, &format!("from={start}")).await, json!({"totals": {"points": 7}}));
}

#[tokio::test]
async fn a_range_is_widened_to_quarter_hours_and_says_so() {
    let server = Server::start().await;
    let key = unlimited(&server, json!({})).await;
    let times = ["2027-01-01T00:14:59Z", "2027-01-01T00:15:00Z", "2027-01-01T00:44:59Z", "2027-01-01T00:45:00Z"];
    spend_at(&server, &key, &times).await;
    let expected = json!({"from": "2027-01-01T00:15:00Z", "to": "2027-01-01T00:45:00Z", "totals": {"points": 6}});
    has(&report(&server, "from=2027-01-01T00:20:00Z&to=2027-01-01T01:31:00%2B01:00").await, expected);
    let all_time = report(&server, "from=1970-01-01T00:00:00Z&to=8999-12-31T23:59:59Z&window=month").await;
    has(&all_time, rows(&[("2027-01-01T00:00:00Z", 15)]));
}

#[tokio::test]
async fn days_and_months_follow_the_tenants_zone_through_daylight_saving() {
    let server = Server::start().await;
    let key = unlimited(&server, json!({"timezone": "America/New_York"})).await;
    let spring = ["2027-03-14T04:59:59Z", "2027-03-14T05:00:00Z", "2027-03-15T03:59:59Z", "2027-03-15T04:00:00Z"];
    spend_at(&server, &key, &[&spring[..], &["2027-04-01T04:30:00Z"]].concat()).await;
    let days = [("2027-03-13T05:00:00Z", 1), ("2027-03-14T05:00:00Z", 6), ("2027-03-15T04:00:00Z", 8)];
    has(&report(&server, "from=2027-03-01T00:00:00Z&to=2027-03-20T00:00:00Z&window=day").await, rows(&days));
    let months = [("2027-03-01T05:00:00Z", 15), ("2027-04-01T04:00:00Z", 16)];
    has(&report(&server, "from=2027-01-01T00:00:00Z&window=month").await, rows(&months));

    // Both of these are 01:30 in New York.
    spend_at(&server, &key, &["2027-11-07T05:30:00Z", "2027-11-07T06:30:00Z"]).await;
    has(&report(&server, "window=hour").await, rows(&[("2027-11-07T05:00:00Z", 1), ("2027-11-07T06:00:00Z", 2)]));
    has(&report(&server, "window=day").await, rows(&[("2027-11-07T04:00:00Z", 3)]));
}

#[tokio::test]
async fn hours_and_days_begin_on_the_half_hour_where_the_zone_does() {
    let server = Server::start().await;
    let key = unlimited(&server, json!({"timezone": "Asia/Kolkata"})).await;
    spend_at(&server, &key, &["2027-01-01T18:29:59Z", "2027-01-01T18:30:00Z", "2027-01-01T19:29:59Z"]).await;
    has(&report(&server, "window=hour").await, rows(&[("2027-01-01T17:30:00Z", 1), ("2027-01-01T18:30:00Z", 6)]));
    has(&report(&server, "window=day").await, rows(&[("2026-12-31T18:30:00Z", 1), ("2027-01-01T18:30:00Z", 6)]));
}

#[tokio::test]
async fn rows_are_grouped_by_route_key_and_dimension() {
    let server = Server::start().await;
    server.put("/v1/routes", json!({"routes": [{"name": "chat", "path": "/chat", "cost": 10}]})).await.ok();
    server.put("/v1/meters/tokens", json!({"dimensions": ["model", "region"]})).await.ok();
    let first = unlimited(&server, json!({})).await;
    let (id, second) = server.key("acme", json!({})).await;
    for (key, tokens, model, region) in
        [(&first, 1, "large", "eu"), (&second, 2, "large", "us"), (&second, 4, "small", "us")]
    {
        let dimensions = json!({"model": model, "region": region});
        server
            .check(json!({"credential": key, "path": "/chat", "usage": {"tokens": tokens}, "dimensions": dimensions}))
            .await;
    }
    spend(&server, &first, 1).await;

    let expected = json!({"totals": {"requests": 4, "points": 31, "tokens": 7}, "rows": [
        {"route": null, "totals": {"requests": 1, "points": 1}},
        {"route": "chat", "totals": {"requests": 1, "tokens": 1}},
        {"route": "chat", "key": id, "totals": {"requests": 2, "points": 20, "tokens": 6}}]});
    has(&report(&server, "group_by=route,key").await, expected);
    let by_model = json!([{"totals": {"points": 1}},
        {"dimensions": {"model": "large"}, "totals": {"requests": 2, "tokens": 3}},
        {"dimensions": {"model": "small"}, "totals": {"requests": 1, "tokens": 4}}]);
    has(&report(&server, "group_by=model").await["rows"], by_model);
}

#[tokio::test]
async fn csv_has_a_row_per_group_and_no_cell_that_a_spreadsheet_would_run() {
    let server = Server::start().await;
    spend(&server, &server.tenant("=1+1", "free").await, 3).await;
    spend(&server, &server.tenant("a,%22b%22", "free").await, 101).await;
    let csv = server.get("/v1/usage?group_by=tenant&window=day&format=csv").await;
    assert_eq!(csv.header("content-type"), Some("text/csv; charset=utf-8"));
    let expected = [
        "start,tenant,points,requests,refused,shadow_refused",
        "2027-01-01T00:00:00Z,'=1+1,3,1,0,0",
        r#"2027-01-01T00:00:00Z,"a,""b""",0,0,1,0"#,
    ];
    assert_eq!(csv.text.lines().collect::<Vec<_>>(), expected);
    let by_accept = Reply::of(server.request("GET", "/v1/tenants/=1+1/usage").header("Accept", "text/csv")).await;
    assert_eq!(by_accept.text, "points,requests,refused,shadow_refused\n3,1,0,0\n");
}

#[tokio::test]
async fn huge_amounts_are_exact() {
    const LARGEST: u64 = (1 << 53) - 1;
    let server = Server::start().await;
    let key = server.tenant_with_limits("exact", json!([quota(10u64.pow(15))])).await;
    spend(&server, &key, 10u64.pow(15) - 1).await;
    assert_eq!(admitted(&server, json!({"credential": key}), 2).await, 1);
    assert_eq!(server.usage("exact").await["totals"]["points"], 10u64.pow(15));

    // Together these are more than 64 bits hold.
    let key = unlimited(&server, json!({})).await;
    for _ in 0..5 {
        assert_eq!(admitted(&server, json!({"credential": key, "cost": LARGEST}), 500).await, 500);
        server.advance_ms(900_000).await;
    }
    let printed = server.get("/v1/tenants/acme/usage").await.text;
    assert!(printed.contains(&format!("\"points\":{}", u128::from(LARGEST) * 2500)), "{printed}");
}

#[tokio::test]
async fn an_absurd_total_within_a_quarter_hour_saturates_and_does_not_stop_the_ledger() {
    let server = Server::start().await;
    let (key, other) = (unlimited(&server, json!({})).await, server.tenant("other", "free").await);
    for round in 1..=3 {
        admitted(&server, json!({"credential": key, "cost": (1u64 << 53) - 1}), 1000).await;
        spend(&server, &other, 1).await;
        assert_eq!(server.usage("other").await["totals"]["points"], round);
    }
    assert_eq!(server.usage("acme").await["totals"], json!({"requests": 3000, "points": (1u64 << 62) - 1}));
}

#[tokio::test]
async fn limits_explain_each_figure_and_spend_nothing() {
    let server = Server::start().await;
    let plan = json!({"limits": [bucket(100, "100s"), quota(1000)], "adaptive": {"curve": [[0, 1], [1, 0.5]]},
        "reputation": {"new": 0.8, "trusted": 1, "floor": 0.5, "mature_after": "30d"}});
    server.put("/v1/plans/pro", plan).await.ok();
    let key = server.tenant("acme", "pro").await;
    server.patch("/v1/tenants/acme", json!({"overrides": {"rate": {"limit": 200}}})).await.ok();
    server.post("/v1/tenants/acme/grants", json!({"limit": "rate", "amount": 50, "ttl": "1h"})).await.ok();
    server.put("/v1/load", json!({"load": 1})).await.ok();
    spend(&server, &key, 10).await;
    server.check(json!({"credential": key, "cost": 5, "hold": "1m"})).await;

    let limits = server.limits("acme").await;
    let expected = json!({"plan": "pro", "load": 1.0, "load_factor": 0.5, "reputation_factor": 0.8, "penalties": [], "limits": [
        {"name": "rate", "plan_value": 100, "override": {"limit": 200}, "granted": 50, "grant_ends_at": "2027-01-01T01:00:00Z",
         "base": 250, "limit": 100, "used": 15, "remaining": 85, "reset_ms": 15_000},
        {"name": "monthly", "base": 1000, "limit": 1000, "used": 15, "held": 5, "remaining": 985, "reset_ms": 2_678_400_000u64}]});
    has(&limits, expected);
    assert_eq!(server.with_token(&key).get("/v1/me/limits").await.ok(), limits);
    assert_eq!(server.limits("acme").await, limits);
}

#[tokio::test]
async fn limits_show_the_counter_of_the_key_user_or_address_that_is_asked_for() {
    let server = Server::start().await;
    let limits = ["key", "user", "ip"].map(|per| with(bucket(10, "1h"), json!({"name": per, "per": per})));
    let light = server.tenant_with_limits("acme", json!(limits)).await;
    let (id, heavy) = server.key("acme", json!({})).await;
    server.check(json!({"credential": light, "cost": 1, "user": "u1", "ip": "192.0.2.1"})).await;
    server.check(json!({"credential": heavy, "cost": 4, "user": "u2", "ip": "192.0.2.2"})).await;
    let asked = server.get("/v1/tenants/acme/limits?user=u1&ip=192.0.2.2").await.ok();
    has(&asked, json!({"limits": [{"key": id, "used": 4}, {"used": 1}, {"used": 4}]}));
    assert_eq!(server.with_token(&light).get("/v1/me/limits").await.ok()["limits"][0]["used"], 1);
    server.tenant("other", "free").await;
    server.get(&format!("/v1/tenants/other/limits?key={id}")).await.problem(404, "no key");
}

#[tokio::test]
async fn a_tenant_sees_its_own_account_and_no_one_elses() {
    let server = Server::options().set("PUBLIC_LISTEN", "127.0.0.1:0").start().await;
    let (key, other) = (server.tenant("acme", "free").await, server.tenant("other", "paid").await);
    spend(&server, &key, 2).await;
    spend(&server, &other, 40).await;
    let me = server.public.as_ref().unwrap().with_token(&key);
    has(&me.get("/v1/me").await.ok(), json!({"id": "acme", "plan": "free", "period_end": "2027-02-01T00:00:00Z"}));
    let usage = me.get("/v1/me/usage?group_by=tenant").await.ok();
    has(&usage, json!({"rows": [{"tenant": "acme", "totals": {"requests": 1, "points": 2}}]}));
    me.without_token().get("/v1/me/usage").await.problem(401, "invalid_credential");
    server.with_token(&key).get("/v1/tenants/other/usage").await.problem(401, "token");
}
