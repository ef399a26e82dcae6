//! Ways to set Redis up, those that are refused, and what is kept in it.

use harness::{Options, Redis, Stores, certificate_in, eventually, free_port, psql};
use serde_json::json;

use super::{await_ready, metric, nodes, reconcile};
use crate::shorthand::{admitted, bucket, has, quota, spend, with};

async fn refusal(options: Options) -> String {
    options.try_start().await.err().expect("the start is refused")
}

#[tokio::test]
async fn set_ups_that_would_multiply_limits_are_refused() {
    let options = Options::on(Stores::redis());
    let first = options.clone().start().await;
    let other_redis = Redis::start();
    assert!(refusal(options.clone().elsewhere().unset("REDIS_URL")).await.contains("double every limit"));
    assert!(
        refusal(options.clone().elsewhere().set("REDIS_URL", &other_redis.url())).await.contains("not on this Redis")
    );
    first.stop().await;
    let _sole = options.clone().unset("REDIS_URL").start().await;
    assert!(refusal(options.elsewhere()).await.contains("double every limit"));

    let on = |url: &str| Options::on(Stores::postgres()).set("REDIS_URL", url);
    let evicting = Redis::with("maxmemory-policy allkeys-lru");
    assert!(refusal(on(&evicting.url())).await.contains("noeviction"));
    assert!(refusal(on(&other_redis.url()).unset("DATABASE_URL")).await.contains("--redis-url needs --database-url"));
    assert!(refusal(on(&format!("redis://127.0.0.1:{}", free_port()))).await.contains("cannot connect to Redis"));
    let malformed = refusal(on("http://:hunter2@127.0.0.1")).await;
    assert!(malformed.contains("--redis-url") && !malformed.contains("hunter2"), "{malformed}");
}

#[tokio::test]
async fn quotas_follow_a_database_onto_redis_and_off_again() {
    let shared = Options::on(Stores::redis());
    let sole = shared.clone().unset("REDIS_URL");
    let node = sole.clone().start().await;
    let key = node.tenant_with_limits("acme", json!([quota(100)])).await;
    node.kill();
    for (options, remaining) in [(&sole, 90), (&shared, 80), (&sole, 70), (&shared, 60)] {
        let node = options.clone().start().await;
        assert_eq!(spend(&node, &key, 10).await["limits"][0]["remaining"], remaining);
        node.stop().await;
    }
}

#[tokio::test]
async fn nodes_that_start_at_once_migrate_once_and_make_one_root_token() {
    let options = Options::on(Stores::redis()).unset("ADMIN_TOKEN");
    let nodes = nodes(&options, 4).await;
    assert_eq!(nodes.iter().filter(|node| node.log().contains("TOKEN=")).count(), 1);
    let counts =
        "SELECT (SELECT count(*) FROM products), (SELECT count(*) FROM signing_keys), count(*) FROM installation";
    assert_eq!(psql(&options.stores.postgres.as_ref().unwrap().url, counts), "1|1|1");
}

#[tokio::test]
async fn redis_is_reached_with_a_password_over_tls_and_through_a_guarded_sentinel() {
    let directory = tempfile::TempDir::new().unwrap();
    let [certificate, key] = certificate_in(directory.path());
    let (tls_port, files) = (free_port(), format!("tls-cert-file {certificate}\ntls-key-file {key}"));
    let redis = Redis::with(&format!("requirepass p@ss\ntls-port {tls_port}\ntls-auth-clients no\n{files}"));
    let sentinel = Redis::sentinel_of(&redis, "sentinel auth-pass main p@ss\nrequirepass watch");

    let on = |url: String| Options::on(Stores::postgres()).set("REDIS_URL", &url);
    let secure = on(format!("rediss://:p%40ss@127.0.0.1:{tls_port}/2"));
    assert!(refusal(secure.clone()).await.contains("cannot connect to Redis"), "an unknown certificate is refused");
    assert!(refusal(on(redis.url())).await.contains("cannot connect to Redis"));
    let watched = on(format!("redis+sentinel://:p%40ss@127.0.0.1:{}/main?sentinel_password=watch", sentinel.port));
    for options in [secure.env("SSL_CERT_FILE", &certificate), watched] {
        let node = options.start().await;
        let key = node.tenant_with_limits("acme", json!([quota(3)])).await;
        assert_eq!(admitted(&node, json!({"credential": key}), 5).await, 3);
    }
}

#[tokio::test]
async fn a_flushed_script_cache_fails_no_call_and_a_refused_script_shows() {
    let node = Options::on(Stores::redis()).start().await;
    let (redis, key) = (&node.options.stores.redis[0], node.tenant_with_limits("acme", json!([quota(10)])).await);
    spend(&node, &key, 4).await;
    redis.command("script flush");
    assert_eq!(admitted(&node, json!({"credential": key}), 3).await, 3);

    redis.command("acl setuser default -mget -hgetall");
    assert_eq!(node.code(&key).await, "store_unavailable");
    assert_eq!(metric(&node, "tallygate_store_up").await, 0.0);
    node.get("/readyz").await.problem(503, "Redis");
    redis.command("acl setuser default +@all");
    await_ready(&node).await;
    assert_eq!(admitted(&node, json!({"credential": key}), 10).await, 3);
}

#[tokio::test]
async fn a_corrupt_state_fails_its_own_tenant_until_a_rebuild_replaces_it() {
    let node = Options::on(Stores::redis()).start().await;
    let victim = node.tenant_with_limits("victim", json!([quota(10)])).await;
    spend(&node, &victim, 1).await;
    node.options.stores.redis[0].command(r#"eval "redis.call('SET', redis.call('KEYS', '*state*')[1], 'text')" 0"#);
    let other = node.tenant_with_limits("other", json!([quota(10)])).await;
    assert_eq!((node.code(&victim).await, node.code(&other).await), ("store_unavailable".into(), "ok".into()));
    let (agrees, report) = reconcile(&node.options).await;
    assert!(
        !agrees && report.contains("tenant victim") && report.contains("unreadable") && !report.contains("other"),
        "{report}"
    );
    node.options.stores.redis[0].command(r#"eval "redis.call('DEL', redis.call('KEYS', '*:epoch')[1])" 0"#);
    let used = async || node.get("/v1/tenants/victim/limits").await.json["limits"][0]["used"].as_u64();
    assert_eq!(eventually("the state is replaced", used).await, 1);
}

#[tokio::test]
async fn reconcile_finds_a_ledger_that_was_tampered_with() {
    for stores in [Stores::postgres(), Stores::redis()] {
        let node = Options::on(stores).start().await;
        let key = node.tenant_with_limits("acme", json!([quota(100)])).await;
        spend(&node, &key, 7).await;
        assert!(reconcile(&node.options).await.0);
        node.usage("acme").await;
        psql(&node.options.stores.postgres.as_ref().unwrap().url, "UPDATE quota_totals SET used = 5");
        let (agrees, report) = reconcile(&node.options).await;
        assert!(
            !agrees && report.contains("tenant acme") && report.contains("state 7, ledger 5, journal 0"),
            "{report}"
        );
    }
}

#[tokio::test]
async fn every_state_expires_once_it_limits_nobody() {
    let nodes = nodes(&Options::on(Stores::redis()).real_clock(), 2).await;
    let redis = &nodes[0].options.stores.redis[0];
    let algorithms = ["token_bucket", "fixed_window", "sliding_window", "sliding_log", "leaky_bucket"];
    let spend_on_each = async |period: &str| {
        for (algorithm, cost) in algorithms.into_iter().flat_map(|algorithm| [(algorithm, 1), (algorithm, 5)]) {
            let limit = with(bucket(60, period), json!({"algorithm": algorithm}));
            let key = nodes[0].tenant_with_limits(&format!("{algorithm}-{cost}-{period}"), json!([limit])).await;
            has(&spend(&nodes[0], &key, cost).await, json!({"code": "ok"}));
        }
    };
    let lifetimes = || {
        let script = r#"eval "local all = redis.call('KEYS', '*state*') for i, key in ipairs(all) do all[i] = redis.call('PTTL', key) end return all" 0"#;
        redis.command(script).lines().map(|millis| millis.parse::<i64>().unwrap()).collect::<Vec<_>>()
    };
    spend_on_each("1s").await;
    eventually("no state is left", async || lifetimes().is_empty().then_some(())).await;
    spend_on_each("30d").await;
    let (lifetimes, two_periods) = (lifetimes(), 2 * 30 * 86_400_000);
    assert!(
        lifetimes.len() == 10 && lifetimes.iter().all(|millis| (1..=two_periods + 11_000).contains(millis)),
        "{lifetimes:?}"
    );
}
