//! What the upstream learns about the caller, and what the caller learns about its limits.

use harness::{Reply, Server};
use serde_json::json;

use super::{Rig, billed, calls, get, per_minute};
use crate::mock_upstream::Wire;
use crate::shorthand::with;

#[tokio::test]
async fn answers_carry_the_limits_and_a_refusal_explains_itself() {
    let rig = Rig::start(json!([per_minute(2)])).await;
    rig.configure(json!({"documentation_url": "https://docs.example.com/limits"})).await;
    let first = rig.get("/", &[("X-Reply-Header", "X-RateLimit-Limit: 999")]).await;
    let names = ["ratelimit", "ratelimit-policy", "x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset"];
    let expected = [r#""minute";r=1;t=60"#, r#""minute";q=2;w=60"#, "2", "1", "1798761660"];
    assert_eq!(names.map(|name| first.header(name).unwrap()), expected);
    assert_eq!((first.status, first.header("retry-after")), (200, None));

    rig.get("/", &[]).await.ok();
    rig.server.advance_ms(15_000).await;
    let refusal = rig.get("/", &[]).await;
    refusal.problem(429, "retry in 45 s");
    assert_eq!((refusal.header("retry-after"), refusal.header("x-ratelimit-remaining")), (Some("45"), Some("0")));
    assert_eq!(
        ["error", "code", "documentation_url"].map(|field| refusal.json[field].as_str().unwrap()),
        ["rate_limit_exceeded", "rate_limit_exceeded", "https://docs.example.com/limits"]
    );
    assert_eq!(refusal.json["message"], "the rate limit is reached (minute); retry in 45 s");
    let stranger = rig.server.gateway.get("/").await;
    assert_eq!((stranger.status, stranger.header("www-authenticate")), (401, Some("Bearer")));
    assert_eq!(rig.upstream.calls().len(), 2);
}

#[tokio::test]
async fn the_upstream_sees_the_real_tenant_and_never_the_key() {
    let rig = Rig::start(json!([])).await;
    rig.server.tenant("other", "acme").await;
    let claims = ["X-Tallygate-Tenant", "X_Tallygate_Tenant", "X-Tallygate-Hold", "X-Tallygate-Usage"];
    let bearer = format!("Bearer {}", rig.key);
    for credential in [("Authorization", &*bearer), ("X-API-Key", &rig.key)] {
        let headers = [&claims.map(|name| (name, "other"))[..], &[credential, ("Connection", "X-Tallygate-Tenant")]];
        get(&rig.server.gateway, "/", &headers.concat()).await.ok();
        let seen = rig.upstream.last();
        assert_eq!(seen.get("x-tallygate-tenant"), Some("acme"));
        assert!(!seen.mentions("other") && !seen.mentions(&rig.key), "{seen:?}");
    }
    rig.billed(calls(2)).await;
    billed(&rig.server, "other", calls(0)).await;
}

#[tokio::test]
async fn credentials_that_are_not_tallygates_keys_go_on() {
    let rig = Rig::start(json!([])).await;
    rig.routes(json!([{"name": "login", "path": "/login", "auth": "none"}])).await;
    let token = rig.server.post("/v1/tenants/acme/tokens", json!({"ttl": "1h"})).await.ok();
    let jwt = format!("Bearer {}", token["token"].as_str().unwrap());
    for (path, authorization, key, tenant) in [
        ("/", &*jwt, "", Some("acme")),
        ("/", "Bearer the-upstreams-own", &rig.key, Some("acme")),
        ("/login", "Bearer unknown", "", None),
    ] {
        get(&rig.server.gateway, path, &[("Authorization", authorization), ("X-API-Key", key)]).await.ok();
        let seen = rig.upstream.last();
        assert_eq!((seen.get("authorization"), seen.get("x-tallygate-tenant")), (Some(authorization), tenant));
        assert!(!seen.mentions(&rig.key));
    }
}

#[tokio::test]
async fn hop_by_hop_headers_stop_at_the_gateway_and_repeated_ones_survive() {
    let rig = Rig::start(json!([])).await;
    let hop = ["Connection: keep-alive, X-Hop", "X-Hop: hop", "Keep-Alive: hop", "TE: hop", "Upgrade: hop"];
    let asked =
        ["Proxy-Authorization: hop", "X-HTTP-Method-Override: hop", "X-Original-URL: /hop", "Accept: a", "Accept: b"];
    let (mut client, mut upstream) = rig.open("GET /manual", &[hop, asked].concat()).await;
    let seen = rig.upstream.last();
    assert!(!seen.mentions("hop"), "{seen:?}");
    assert_eq!((seen.all("accept"), seen.get("accept-encoding")), (vec!["a", "b"], None));

    let cookies = "Set-Cookie: a=1; Expires=Fri, 01 Jan 2027 00:00:00 GMT\r\nSet-Cookie: b=2\r\nSet-Cookie: c=3";
    let own = "Location: /elsewhere\r\nX-Tallygate-Usage: points=1\r\nContent-Encoding: gzip\r\nContent-Length: 3";
    upstream.send(format!("HTTP/1.1 302 Found\r\n{}\r\n{cookies}\r\n{own}\r\n\r\nraw", hop.join("\r\n"))).await;
    let answer = client.head().await;
    assert!(!answer.mentions("hop") && !answer.mentions("tallygate"), "{answer:?}");
    assert_eq!(answer.all("set-cookie"), ["a=1; Expires=Fri, 01 Jan 2027 00:00:00 GMT", "b=2", "c=3"]);
    assert_eq!((answer.subject(), answer.get("content-encoding")), ("302", Some("gzip")));
    assert_eq!(client.body(&answer).await, b"raw");
}

async fn limited_by_address(trusted: &str, limit: u64) -> Rig {
    let limit = with(per_minute(limit), json!({"per": "ip"}));
    Rig::on(Server::options().set("TRUSTED_PROXY", trusted), json!([limit])).await
}

async fn statuses(rig: &Rig, chains: &[&str]) -> Vec<u16> {
    let mut statuses = Vec::new();
    for chain in chains {
        statuses.push(rig.get("/", &[("X-Forwarded-For", chain)]).await.status);
    }
    statuses
}

#[tokio::test]
async fn an_untrusted_peers_forwarding_headers_are_ignored_and_logged_once() {
    let rig = limited_by_address("10.0.0.0/8", 3).await;
    for index in 0..10 {
        let claim = format!("192.0.2.{index}");
        let names =
            ["X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto", "X_Forwarded_For", "X-Real-IP", "Forwarded"];
        assert_eq!(rig.get("/", &names.map(|name| (name, &*claim))).await.status, if index < 3 { 200 } else { 429 });
    }
    let seen = rig.upstream.last();
    assert!(!seen.mentions("192.0.2."), "{seen:?}");
    let names = ["x-forwarded-for", "x-real-ip", "x-forwarded-proto", "x-forwarded-host", "host"];
    let expected = ["127.0.0.1", "127.0.0.1", "http", &rig.client.url[7..], &rig.upstream.url[7..]];
    assert_eq!(names.map(|name| seen.get(name).unwrap()), expected);
    assert_eq!(rig.server.log().matches("--trusted-proxy").count(), 1);
}

#[tokio::test]
async fn every_spelling_of_an_address_shares_its_bucket() {
    let rig = limited_by_address("127.0.0.1", 2).await;
    for spellings in [
        ["192.0.2.1:1001", "192.0.2.1:1002", "192.0.2.1:1003"],
        ["[2001:db8:1::1]:1001", "[2001:db8:1::1]:1002", "[2001:db8:1::1]"],
        ["192.0.2.7", "::ffff:192.0.2.7", "::ffff:c000:207"],
        ["::ffff:192.0.2.8"; 3],
        ["2001:db8::1", "2001:db8::2", "2001:db8::3"],
    ] {
        assert_eq!(statuses(&rig, &spellings).await, [200, 200, 429], "{spellings:?}");
    }
}

#[tokio::test]
async fn clients_behind_trusted_hops_keep_their_own_buckets() {
    let rig = limited_by_address("127.0.0.1,10.0.0.0/8", 2).await;
    for client in ["192.0.2.1", "192.0.2.2"] {
        let chains = [client, &format!("{client}, 10.0.0.1"), &format!("198.51.100.1, {client}, 10.0.0.2")];
        assert_eq!(statuses(&rig, &chains).await, [200, 200, 429]);
    }
    let sent = [("X-Forwarded-For", "192.0.2.3"), ("X-Forwarded-For", "10.0.0.1"), ("X-Forwarded-Proto", "https")];
    rig.get("/", &sent).await.ok();
    let seen = rig.upstream.last();
    assert_eq!(
        ["x-forwarded-for", "x-real-ip", "x-forwarded-proto"].map(|name| seen.get(name).unwrap()),
        ["192.0.2.3, 10.0.0.1, 127.0.0.1", "192.0.2.3", "https"]
    );
    assert!(!rig.server.log().contains("--trusted-proxy"));
}

#[tokio::test]
async fn a_preflight_passes_unmetered_and_carries_no_body_out() {
    let rig = Rig::start(json!([per_minute(1)])).await;
    let preflight = ["Origin: https://app.example.com", "Access-Control-Request-Method: POST"];
    for _ in 0..3 {
        let mut client = Wire::to(&rig.client).await;
        client.ask("OPTIONS /manual", &preflight).await;
        let head = "HTTP/1.1 200 OK\r\nAccess-Control-Allow-Origin: *\r\nContent-Length: 9000\r\n\r\n";
        rig.upstream.next().await.1.send(format!("{head}{}", "x".repeat(9000))).await;
        let answer = client.head().await;
        assert_eq!((answer.subject(), answer.get("access-control-allow-origin")), ("200", Some("*")));
        assert_eq!(answer.get("content-length"), Some("0"));
    }
    assert_eq!(rig.answer_to("OPTIONS /", &preflight).await.subject(), "200");
    assert!(!rig.upstream.last().mentions(&rig.key));
    assert_eq!(rig.used().await, [0]);
    assert_eq!(Reply::of(rig.server.gateway.request("OPTIONS", "/")).await.status, 401);

    rig.server.post("/v1/blocks", json!({"cidr": "127.0.0.1/32", "ttl": "1h"})).await.ok();
    assert_eq!(rig.answer_to("OPTIONS /", &preflight).await.subject(), "403");
}
