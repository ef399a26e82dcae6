//! What a call is billed, how it is slowed, and what it says about the upstream's load.

use futures_util::FutureExt;
use harness::{Options, Stores, eventually};
use serde_json::json;

use super::{CHUNKED, Rig, calls, per_minute, slots};
use crate::mock_upstream::{sha256, unreachable};
use crate::shorthand::{quota, with};

#[tokio::test]
async fn the_upstreams_usage_replaces_the_routes_cost() {
    let rig = Rig::start(json!([quota(50)])).await;
    rig.server
        .put("/v1/meters/tokens", json!({"event_type": "completion", "value": "tokens", "aggregation": "sum"}))
        .await
        .ok();
    for (usage, used) in
        [("points=42, tokens=900", 42), ("points=0", 42), ("points=-1, tokens=5", 43), ("points=20", 63)]
    {
        rig.get("/", &[("X-Reply-Header", &format!("X-Tallygate-Usage: {usage}"))]).await.ok();
        assert_eq!(rig.used().await, [used], "{usage}");
    }
    rig.get("/", &[]).await.problem(429, "quota_exceeded");
    rig.billed(json!({"requests": 4, "points": 63, "tokens": 905})).await;
}

#[tokio::test]
async fn a_5xx_or_an_unreachable_upstream_is_not_billed_but_spends_rate() {
    let rig = Rig::start(json!([per_minute(10), quota(10), slots(20)])).await;
    let failed = rig.get("/", &[("X-Reply-Status", "500"), ("X-Reply-Header", "X-Tallygate-Usage: points=5")]).await;
    assert_eq!((failed.status, failed.text), (500, sha256(b"")));
    assert_eq!(rig.get("/", &[("X-Reply-Status", "404")]).await.status, 404);
    let (down, _port) = unreachable();
    rig.configure(json!({"upstream": down})).await;
    let failed = rig.get("/", &[]).await;
    failed.problem(502, "upstream_unreachable");
    assert_eq!((failed.header("x-ratelimit-limit"), rig.used().await), (Some("10"), vec![3, 1, 0]));
    rig.billed(calls(1)).await;
}

async fn reserving(budget: u64, reserve: u64) -> Rig {
    let rig = Rig::start(json!([])).await;
    rig.routes(json!([{"name": "chat", "path": "/{*any}", "reserve": {"tokens": reserve}}])).await;
    let tokens = with(quota(budget), json!({"meter": "tokens"}));
    rig.server.put("/v1/plans/acme", json!({"limits": [tokens]})).await.ok();
    rig
}

#[tokio::test]
async fn a_pending_hold_is_settled_after_its_stream() {
    let rig = reserving(5000, 4096).await;
    let (mut client, mut upstream) = rig.open("POST /manual", &[]).await;
    let settle = format!("/v1/holds/{}/settle", rig.upstream.last().get("x-tallygate-hold").unwrap());
    upstream.send(format!("{CHUNKED}X-Tallygate-Usage: pending\r\n\r\n")).await;
    let answer = client.head().await;
    rig.get("/", &[]).await.problem(429, "quota_exceeded");
    upstream.send_chunk("").await;
    client.body(&answer).await;

    rig.server.advance_ms(60_000).await;
    for _ in 0..2 {
        rig.server.post(&settle, json!({"usage": {"tokens": 900}})).await.ok();
    }
    assert_eq!(rig.used().await, [900]);
    rig.billed(json!({"requests": 1, "points": 1, "tokens": 900})).await;
}

#[tokio::test]
async fn a_reserve_gives_way_to_reported_usage_and_otherwise_stands() {
    let rig = reserving(1000, 100).await;
    for _ in 0..10 {
        rig.get("/", &[("X-Reply-Header", "X-Tallygate-Usage: tokens=5")]).await.ok();
    }
    assert_eq!(rig.get("/", &[("X-Reply-Status", "503")]).await.status, 503);
    assert_eq!(rig.used().await, [50]);
    rig.get("/", &[]).await.ok();
    rig.get("/", &[("X-Reply-Header", "X-Tallygate-Usage: pending")]).await.ok();
    rig.server.advance_ms(86_400_000).await;
    assert_eq!(rig.used().await, [250]);
    rig.billed(json!({"requests": 12, "points": 12, "tokens": 250})).await;
}

#[tokio::test]
async fn a_leaky_buckets_delay_is_waited_out_and_a_client_that_gives_up_is_not_billed() {
    let bucket =
        |period| json!({"name": "even", "algorithm": "leaky_bucket", "limit": 1, "period": period, "queue": 1});
    let rig = Rig::start(json!([bucket("1h"), quota(10)])).await;
    rig.get("/first", &[]).await.ok();
    let waiting = rig.ask("GET /waiting", &[]).await;
    eventually("the call is admitted", async || (rig.used().await[1] == 2).then_some(())).await;
    rig.get("/refused", &[]).await.problem(429, "even");

    let brief = rig.client.with_token(&rig.server.tenant_with_limits("brief", json!([bucket("300ms")])).await);
    brief.get("/at-once").await.ok();
    brief.get("/delayed").await.ok();
    drop(waiting);
    eventually("the call is refunded", async || (rig.used().await[1] == 1).then_some(())).await;
    let seen = rig.upstream.calls();
    assert_eq!(seen.iter().map(|call| call.subject()).collect::<Vec<_>>(), ["/first", "/at-once", "/delayed"]);
    rig.billed(calls(1)).await;
}

#[tokio::test]
async fn bandwidth_holds_bytes_back_and_loses_none() {
    let pace = |limit, period| json!([{"name": "pace", "algorithm": "bandwidth", "limit": limit, "period": period}]);
    let rig = Rig::start(pace(1, "1h")).await;
    let mut slow = rig.ask("GET /", &[]).await;
    assert_eq!(slow.head().await.get("content-length"), Some("64"));
    assert_eq!(slow.take(1).await, b"e");

    let brisk = rig.client.with_token(&rig.server.tenant_with_limits("brisk", pace(200, "1s")).await);
    assert_eq!(brisk.get("/").await.text, sha256(b""));
    assert_eq!(slow.take(1).now_or_never(), None);
}

async fn signal(rig: &Rig, source: &str) -> Option<f64> {
    let load = rig.server.get("/v1/load").await.ok();
    load["signals"].as_array().unwrap().iter().find(|signal| signal["source"] == source)?["load"].as_f64()
}

#[tokio::test]
async fn calls_in_flight_show_as_load() {
    let rig = Rig::start(json!([])).await;
    rig.configure(json!({"load": {"in_flight": 4}})).await;
    let streams = (rig.open_stream().await, rig.open("GET /manual", &[]).await);
    assert_eq!(signal(&rig, "in_flight").await, Some(0.5));
    drop(streams);
    let fallen = async || {
        rig.server.advance_ms(100).await;
        signal(&rig, "in_flight").await.filter(|&load| load < 0.25)
    };
    eventually("the load falls", fallen).await;
}

#[tokio::test]
async fn slow_and_failing_answers_show_as_load() {
    let rig = Rig::start(json!([])).await;
    rig.configure(json!({"load": {"latency": {"healthy": "1ms", "full": "10ms"}, "errors": 0.2}})).await;
    for (source, status) in [("latency", 200), ("errors", 500)] {
        assert_eq!(signal(&rig, "errors").await.unwrap_or(0.0), 0.0);
        let risen = async || {
            let (mut client, mut upstream) = rig.open("GET /manual", &[]).await;
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            upstream.send(format!("HTTP/1.1 {status} Mock\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")).await;
            client.head().await;
            rig.server.advance_ms(100).await;
            signal(&rig, source).await.filter(|&load| load > 0.8)
        };
        eventually("the load rises", risen).await;
    }
}

#[tokio::test]
async fn reported_usage_is_billed_even_if_redis_has_lost_the_hold() {
    let rig = Rig::on(Options::on(Stores::redis()), json!([])).await;
    rig.routes(json!([{"name": "chat", "path": "/{*any}", "reserve": {"tokens": 4096}}])).await;
    let (mut client, mut upstream) = rig.open("POST /manual", &[]).await;
    rig.server.options.stores.redis[0].command("flushall");
    upstream.send(format!("{CHUNKED}X-Tallygate-Usage: tokens=900\r\n\r\n0\r\n\r\n")).await;
    client.head().await;
    rig.billed(json!({"requests": 1, "points": 1, "tokens": 900})).await;
}
