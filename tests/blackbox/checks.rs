//! The check API: headers, batches, retries and crowds.

use futures_util::future::join_all;
use harness::{Reply, Server};
use serde_json::json;

use crate::shorthand::{admitted, bucket, has, list, post_once, quota, repeat, spend, with};

/// `harness::START`, in epoch seconds.
const START: u64 = 1_798_761_600;

async fn ask(server: &Server, key: &str, cost: u64) -> Reply {
    server.post("/v1/check", json!({"credential": key, "cost": cost})).await
}

fn number(reply: &Reply, header: &str) -> Option<u64> {
    reply.header(header).map(|value| value.parse().unwrap())
}

#[tokio::test]
async fn headers_list_every_limit_and_single_out_the_one_with_the_fewest_calls_left() {
    let server = Server::start().await;
    let limits = json!([with(bucket(20, "10s"), json!({"meter": "requests"})), quota(100)]);
    let key = server.tenant_with_limits("acme", limits).await;
    let cheap = ask(&server, &key, 1).await;
    assert_eq!(cheap.header("ratelimit-policy"), Some(r#""rate";q=20;w=10, "monthly";q=100;w=2678400"#));
    assert_eq!(cheap.header("ratelimit"), Some(r#""rate";r=19;t=1, "monthly";r=99;t=2678400"#));
    let figures = |reply| ["limit", "remaining", "reset"].map(|name| number(reply, &format!("x-ratelimit-{name}")));
    assert_eq!((figures(&cheap), cheap.header("retry-after")), ([20, 19, START + 1].map(Some), None));
    assert_eq!(figures(&ask(&server, &key, 30).await), [100, 69, START + 2_678_400].map(Some));
}

#[tokio::test]
async fn remaining_stops_at_zero_and_the_wait_is_the_rest_of_the_window() {
    let server = Server::start().await;
    let limit = with(bucket(3, "60s"), json!({"algorithm": "fixed_window"}));
    let key = server.tenant_with_limits("acme", json!([limit])).await;
    for remaining in [2, 1, 0, 0, 0, 0] {
        assert_eq!(number(&ask(&server, &key, 1).await, "x-ratelimit-remaining"), Some(remaining));
    }
    for wait in [45, 30] {
        server.advance_ms(15_000).await;
        let refusal = ask(&server, &key, 1).await;
        assert_eq!((refusal.status, number(&refusal, "retry-after")), (200, Some(wait)));
        assert_eq!(number(&refusal, "x-ratelimit-reset"), Some(START + 60));
        assert_eq!(refusal.header("ratelimit").unwrap(), format!(r#""rate";r=0;t={wait}"#));
    }
}

#[tokio::test]
async fn retry_after_is_rounded_up_and_a_retry_then_passes() {
    let server = Server::start().await;
    for (period, later_ms, wait_ms, seconds) in [("10s", 3000, 7000, 7), ("1s", 700, 300, 1), ("11s", 800, 10_200, 11)]
    {
        let key = server.tenant_with_limits(period, json!([bucket(1, period)])).await;
        assert_eq!(server.code(&key).await, "ok");
        server.advance_ms(later_ms).await;
        let refusal = ask(&server, &key, 1).await;
        assert_eq!(number(&refusal, "retry-after"), Some(seconds));
        has(&refusal.json, json!({"status": 429, "violated": ["rate"], "retry_after_ms": wait_ms}));
        server.advance_ms(wait_ms).await;
        assert_eq!(server.code(&key).await, "ok");
    }
}

#[tokio::test]
async fn a_refusal_that_time_cannot_lift_has_no_retry_after() {
    let server = Server::start().await;
    let lifetime = with(quota(20), json!({"period": "lifetime"}));
    let key = server.tenant_with_limits("acme", json!([bucket(10, "1s"), lifetime])).await;
    let too_big = ask(&server, &key, 11).await;
    has(&too_big.json, json!({"code": "cost_too_high", "limits": [{"remaining": 10}, {"remaining": 20}]}));
    for _ in 0..2 {
        assert_eq!(spend(&server, &key, 10).await["code"], "ok");
        server.advance_ms(400 * 86_400_000).await;
    }
    let spent = ask(&server, &key, 1).await;
    has(&spent.json, json!({"code": "quota_exceeded", "retry_after_ms": null}));
    assert_eq!([too_big.header("retry-after"), spent.header("retry-after")], [None, None]);
}

#[tokio::test]
async fn a_leaky_bucket_tells_queued_calls_how_long_to_wait() {
    let server = Server::start().await;
    let limit = with(bucket(10, "1s"), json!({"algorithm": "leaky_bucket", "queue": 2}));
    let key = server.tenant_with_limits("acme", json!([limit])).await;
    let expected = json!([{"delay_ms": 0}, {"delay_ms": 100}, {"delay_ms": 200}, {"code": "rate_limit_exceeded"}]);
    has(&repeat(&server, json!({"credential": key}), 4).await.into(), expected);
}

/// The table in `docs/plans.md`.
#[tokio::test]
async fn sixty_a_minute_means_what_the_manual_says() {
    let server = Server::start().await;
    server.advance_ms(30_000).await;
    let table = [
        (json!({}), 60, 119),
        (json!({"burst": 10}), 10, 69),
        (json!({"refill": "interval"}), 60, 60),
        (json!({"algorithm": "fixed_window"}), 60, 120),
        (json!({"algorithm": "fixed_window", "start": "first_request"}), 60, 60),
        (json!({"algorithm": "sliding_window"}), 60, 89),
        (json!({"algorithm": "sliding_window", "segments": 6}), 60, 60),
        (json!({"algorithm": "sliding_log"}), 60, 60),
        (json!({"algorithm": "leaky_bucket"}), 1, 60),
        (json!({"algorithm": "leaky_bucket", "queue": 10}), 11, 70),
    ];
    let mut callers = Vec::new();
    for (index, (fields, at_once, _)) in table.iter().enumerate() {
        let limits = json!([with(bucket(60, "1m"), fields.clone())]);
        let call = json!({"credential": server.tenant_with_limits(&format!("t{index}"), limits).await});
        assert_eq!(admitted(&server, call.clone(), 61).await, *at_once, "{fields}");
        callers.push(call);
    }
    for (index, step_ms) in [1000; 59].into_iter().chain([500]).enumerate() {
        server.advance_ms(step_ms).await;
        // Only the clock's new minute frees more than one call at a time.
        let count = if index == 29 { 61 } else { 2 };
        join_all(callers.iter().map(|call| repeat(&server, call.clone(), count))).await;
    }
    for (index, (fields, _, in_all)) in table.iter().enumerate() {
        assert_eq!(server.usage(&format!("t{index}")).await["totals"]["requests"], *in_all, "{fields}");
    }
}

#[tokio::test]
async fn two_hundred_parallel_calls_against_a_hundred_admit_exactly_a_hundred() {
    let server = Server::start().await;
    for (id, limit) in [("quota", quota(100)), ("bucket", bucket(100, "1s"))] {
        let key = server.tenant_with_limits(id, json!([limit])).await;
        let codes = join_all((0..200).map(|_| server.code(&key))).await;
        assert_eq!(codes.iter().filter(|code| *code == "ok").count(), 100);
        has(&server.usage(id).await, json!({"totals": {"requests": 100}, "refused": 100}));
    }
}

#[tokio::test]
async fn a_batch_is_decided_in_order_and_each_check_on_its_own() {
    let server = Server::start().await;
    let key = server.tenant_with_limits("acme", json!([quota(1010)])).await;
    let checks = json!([{"credential": key, "cost": 6}, {"credential": "tg_unknown"}, {"credential": key, "cost": 1005},
        {"credential": key, "path": "/.."}, {"credential": key, "cost": 5}]);
    let expected = json!([{"code": "ok"}, {"code": "invalid_credential", "status": 401, "tenant": null},
        {"code": "quota_exceeded"}, {"code": "invalid_path"}, {"code": "ok"}]);
    has(&server.post("/v1/check/batch", json!({"checks": checks})).await.ok()["results"], expected);
    let full = repeat(&server, json!({"credential": key}), 1000).await;
    assert_eq!(full.iter().position(|verdict| verdict["allowed"] == false), Some(999));
    assert!(repeat(&server, json!({}), 0).await.is_empty());
}

#[tokio::test]
async fn a_repeated_check_spends_once_even_in_parallel_or_after_a_crash() {
    let server = Server::start().await;
    let key = server.tenant_with_limits("acme", json!([quota(10)])).await;
    let call = json!({"credential": key, "cost": 3});
    let replies = join_all((0..20).map(|_| post_once(&server, "/v1/check", "k", call.clone()))).await;
    has(&replies[0].json, json!({"code": "ok", "limits": [{"remaining": 7}]}));
    assert!(replies.iter().all(|reply| reply.json == replies[0].json));

    let server = server.kill().start().await;
    assert_eq!(post_once(&server, "/v1/check", "\"k\"", call.clone()).await.json, replies[0].json);
    post_once(&server, "/v1/check", "k", json!({"credential": key})).await.problem(422, "idempotency_key_reused");
    assert_eq!(server.usage("acme").await["totals"]["points"], 3);
    server.advance_ms(86_400_000).await;
    has(&post_once(&server, "/v1/check", "k", call).await.json, json!({"limits": [{"remaining": 4}]}));
}

#[tokio::test]
async fn a_refused_check_is_decided_afresh_when_it_is_repeated() {
    let server = Server::start().await;
    let key = server.tenant_with_limits("acme", json!([bucket(1, "1s")])).await;
    server.code(&key).await;
    for code in ["rate_limit_exceeded", "ok"] {
        assert_eq!(post_once(&server, "/v1/check", "k", json!({"credential": key})).await.ok()["code"], code);
        server.advance_ms(1000).await;
    }
}

#[tokio::test]
async fn a_repeated_batch_spends_once() {
    let server = Server::start().await;
    let key = server.tenant_with_limits("acme", json!([quota(10)])).await;
    let batch = |count| json!({"checks": vec![json!({"credential": key}); count]});
    let first = post_once(&server, "/v1/check/batch", "k", batch(3)).await.ok();
    assert_eq!(post_once(&server, "/v1/check/batch", "k", batch(3)).await.ok(), first);
    post_once(&server, "/v1/check/batch", "k", batch(5)).await.problem(422, "idempotency_key_reused");
    assert_eq!(server.usage("acme").await["totals"]["requests"], 3);
}

#[tokio::test]
async fn a_repeated_post_creates_once() {
    let server = Server::start().await;
    server.put("/v1/tenants/acme", json!({"plan": "free"})).await.ok();
    for (path, body, count) in [
        ("/v1/tenants/acme/keys", json!({"name": "ci"}), 1),
        ("/v1/tenants/acme/grants", json!({"limit": "hourly", "amount": 5, "ttl": "1h"}), 1),
        ("/v1/blocks", json!({"cidr": "192.0.2.0/24"}), 1),
        ("/v1/products", json!({"id": "maps"}), 2),
    ] {
        let replies = join_all((0..5).map(|_| post_once(&server, path, path, body.clone()))).await;
        assert!(replies.iter().all(|reply| reply.status == 201 && reply.json == replies[0].json), "{replies:?}");
        assert_eq!(list(&server, path).await.as_array().unwrap().len(), count, "{path}");
    }
    let reused = post_once(&server, "/v1/blocks", "/v1/blocks", json!({"cidr": "198.51.100.0/24"})).await;
    reused.problem(422, "idempotency_key_reused");
    post_once(&server, "/v1/blocks", &"k".repeat(256), json!({"cidr": "192.0.2.1"})).await.problem(422, "255");
}
