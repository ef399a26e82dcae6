//! Strikes, cooldowns, bans, reputation, pardons and blocks.

use harness::Server;
use serde_json::{Value, json};

use crate::shorthand::{bucket, has, list, repeat, spend, text, with};

/// Each key has 3 calls in 10 s. Its second strike is a cooldown, and its third a ban.
pub fn strict_plan() -> Value {
    json!({"limits": [with(bucket(3, "10s"), json!({"per": "key"}))],
        "penalties": {"episode": "1s", "tolerance": 5, "memory": "1h",
            "steps": [{"strikes": 2, "cooldown": "1m"}, {"strikes": 3, "ban": "1h"}]}})
}

/// Makes ten calls a second until the ban, and gives the codes that it went through.
pub async fn hammer_until_banned(server: &Server, check: Value) -> Vec<String> {
    let mut codes = Vec::new();
    for _ in 0..20 {
        codes.extend(repeat(server, check.clone(), 10).await.iter().map(|verdict| text(&verdict["code"]).to_owned()));
        codes.dedup();
        if codes.last().unwrap() == "banned" {
            return codes;
        }
        server.advance_ms(1000).await;
    }
    panic!("no ban after {codes:?}");
}

async fn strict_server() -> (Server, String, String) {
    let server = Server::start().await;
    server.put("/v1/plans/strict", strict_plan()).await.ok();
    server.put("/v1/tenants/acme", json!({"plan": "strict"})).await.ok();
    let (id, key) = server.key("acme", json!({})).await;
    (server, id, key)
}

#[tokio::test]
async fn a_client_that_obeys_retry_after_is_never_penalised_even_in_bursts() {
    let (server, _, key) = strict_server().await;
    for _ in 0..30 {
        let burst = repeat(&server, json!({"credential": key}), 50).await;
        assert_eq!((&burst[0]["code"], &burst[49]["code"]), (&json!("ok"), &json!("rate_limit_exceeded")));
        let reply = server.post("/v1/check", json!({"credential": key})).await;
        server.advance_ms(reply.header("retry-after").unwrap().parse::<i64>().unwrap() * 1000).await;
    }
    has(&server.limits("acme").await, json!({"strikes": [], "penalties": []}));
}

#[tokio::test]
async fn a_hammering_key_reaches_cooldown_then_ban_while_other_keys_carry_on() {
    let (server, id, key) = strict_server().await;
    let other = server.key("acme", json!({})).await.1;
    let codes = hammer_until_banned(&server, json!({"credential": key})).await;
    assert_eq!(codes, ["ok", "rate_limit_exceeded", "cooldown", "banned"]);
    assert_eq!(server.code(&other).await, "ok");
    let ban = json!([{"kind": "ban", "tenant": "acme", "key": id, "strikes": 3, "ends_at": "2027-01-01T01:00:03Z"}]);
    has(&list(&server, "/v1/penalties").await, ban.clone());
    has(&list(&server, "/v1/tenants/acme/penalties").await, ban.clone());
    let strike = json!({"key": id});
    let mine = server.with_token(&key).get("/v1/me/limits").await.ok();
    has(&mine, json!({"penalties": ban, "strikes": [strike, strike, strike]}));
}

#[tokio::test]
async fn a_ban_survives_a_crash_and_rotation_counts_down_and_doubles() {
    let (server, id, key) = strict_server().await;
    hammer_until_banned(&server, json!({"credential": key})).await;
    let server = server.kill().start().await;
    let rotated = server.post(&format!("/v1/keys/{id}/rotate"), json!({})).await.ok();
    let call = json!({"credential": rotated["secret"]});
    server.advance_ms(20_000).await;
    let refusal = server.post("/v1/check", call.clone()).await;
    has(&refusal.json, json!({"code": "banned", "status": 403, "retry_after_ms": 3_580_000}));
    assert_eq!(refusal.header("retry-after"), Some("3580"));

    server.advance_ms(3_580_000).await;
    assert_eq!(list(&server, "/v1/penalties").await, json!([]));
    assert_eq!(hammer_until_banned(&server, call.clone()).await[0], "ok");
    assert_eq!(server.check(call).await["retry_after_ms"], 7_200_000);
}

#[tokio::test]
async fn a_pardon_lifts_one_penalty_or_all_of_a_tenants() {
    let (server, _, first) = strict_server().await;
    let second = server.key("acme", json!({})).await.1;
    hammer_until_banned(&server, json!({"credential": first})).await;
    hammer_until_banned(&server, json!({"credential": second})).await;
    server.advance_ms(10_000).await;
    let newest = format!("/v1/penalties/{}", text(&list(&server, "/v1/penalties").await[0]["id"]));
    server.delete(&newest).await.ok();
    assert_eq!([server.code(&first).await, server.code(&second).await], ["banned", "ok"]);

    // A late repeat of that pardon is no pardon for a later ban.
    hammer_until_banned(&server, json!({"credential": second})).await;
    server.advance_ms(10_000).await;
    server.delete(&newest).await.ok();
    assert_eq!(server.code(&second).await, "banned");

    server.delete("/v1/tenants/acme/penalties").await.ok();
    assert_eq!([server.code(&first).await, server.code(&second).await], ["ok", "ok"]);
    has(&server.limits("acme").await, json!({"strikes": [], "penalties": []}));
    server.delete("/v1/penalties/nothing").await.problem(404, "no penalty");
}

#[tokio::test]
async fn an_anonymous_caller_is_banned_by_address() {
    let server = Server::start().await;
    server.put("/v1/plans/anonymous", strict_plan()).await.ok();
    server.put("/v1/routes", json!({"routes": [{"name": "open", "path": "/", "auth": "none"}]})).await.ok();
    hammer_until_banned(&server, json!({"path": "/", "ip": "192.0.2.7"})).await;
    has(&list(&server, "/v1/penalties").await, json!([{"ip": "192.0.2.7", "tenant": null, "key": null}]));
    assert_eq!(server.check(json!({"path": "/", "ip": "192.0.2.8"})).await["code"], "ok");
}

#[tokio::test]
async fn reputation_grows_with_age_falls_with_strikes_and_recovers() {
    const DAY_MS: i64 = 86_400_000;
    let server = Server::start().await;
    let key = server.tenant("acme", "free").await;
    for (factor, limit) in [(1.0, 100), (1.25, 125), (1.5, 150), (1.5, 150)] {
        let expected = json!({"reputation_factor": factor, "limits": [{"base": 100, "limit": limit}]});
        has(&server.limits("acme").await, expected);
        server.advance_ms(45 * DAY_MS).await;
    }
    for _ in 0..2 {
        repeat(&server, json!({"credential": key}), 200).await;
        server.advance_ms(1000).await;
    }
    has(&server.limits("acme").await, json!({"strikes": [{}], "reputation_recovers_at": "2027-07-01T18:00:01Z"}));
    has(&spend(&server, &key, 1).await, json!({"limits": [{"limit": 125}]}));
    server.advance_ms(2 * DAY_MS).await;
    has(&server.limits("acme").await, json!({"reputation_factor": 1.5, "reputation_recovers_at": null}));
}

#[tokio::test]
async fn a_block_refuses_its_addresses_until_it_ends_or_is_lifted() {
    let server = Server::start().await;
    let key = server.tenant("acme", "free").await;
    server.post("/v1/blocks", json!({"cidr": "192.0.2.9/24", "ttl": "1h"})).await.ok();
    server.post("/v1/blocks", json!({"cidr": "::ffff:198.51.100.0/120", "ttl": "1h"})).await.ok();
    let lasting = server.post("/v1/blocks", json!({"cidr": "2001:db8::/32"})).await.ok();
    let server = server.kill().start().await;
    let from = async |ip: &str| server.check(json!({"credential": key, "ip": ip})).await;
    for ip in ["192.0.2.7", "::ffff:192.0.2.7", "198.51.100.1"] {
        has(&from(ip).await, json!({"code": "banned", "status": 403, "retry_after_ms": 3_600_000}));
    }
    has(&from("2001:db8:1::1").await, json!({"code": "banned", "retry_after_ms": null}));
    has(&from("192.0.3.7").await, json!({"code": "ok", "limits": [{"remaining": 99}]}));

    server.advance_ms(3_600_000).await;
    assert_eq!(from("192.0.2.7").await["code"], "ok");
    assert_eq!(list(&server, "/v1/blocks").await, json!([lasting]));
    server.delete(&format!("/v1/blocks/{}", text(&lasting["id"]))).await.ok();
    assert_eq!(from("2001:db8:1::1").await["code"], "ok");
}
