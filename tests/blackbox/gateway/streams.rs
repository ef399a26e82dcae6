//! Long calls: event streams, WebSockets, the slots that they hold, and stopping during one.

use std::time::Duration;

use harness::eventually;
use serde_json::json;
use tokio::net::TcpStream;

use super::{CHUNKED, Rig, calls, slots};
use crate::mock_upstream::Wire;

const HANDSHAKE: [&str; 4] = [
    "Upgrade: websocket",
    "Sec-WebSocket-Version: 13",
    "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==",
    "Sec-WebSocket-Protocol: chat",
];
const ACCEPT: &str = "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=";
const FRAME: &[u8] = b"\x81\x02hi";

async fn handshake(rig: &Rig, connection: &str) -> (Wire, Wire) {
    rig.open("GET /manual", &[&HANDSHAKE[..], &[&format!("Connection: {connection}")]].concat()).await
}

/// The upstream's first frame comes in the same write as its 101.
async fn open_socket(rig: &Rig, connection: &str) -> (Wire, Wire) {
    let (mut client, mut upstream) = handshake(rig, connection).await;
    let seen = rig.upstream.last();
    assert_eq!(
        ["connection", "upgrade", "sec-websocket-key", "x-tallygate-tenant"].map(|name| seen.get(name).unwrap()),
        ["upgrade", "websocket", "dGhlIHNhbXBsZSBub25jZQ==", "acme"]
    );
    let agreed = format!("Sec-WebSocket-Accept: {ACCEPT}\r\nSec-WebSocket-Protocol: chat");
    let head = format!("HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n{agreed}\r\n\r\n");
    upstream.send([head.as_bytes(), FRAME].concat()).await;
    let answer = client.head().await;
    assert_eq!(answer.subject(), "101");
    assert_eq!(
        ["connection", "upgrade", "sec-websocket-accept", "sec-websocket-protocol"]
            .map(|name| answer.get(name).unwrap()),
        ["upgrade", "websocket", ACCEPT, "chat"]
    );
    assert_eq!(client.take(FRAME.len()).await, FRAME);
    (client, upstream)
}

#[tokio::test]
async fn events_arrive_one_by_one_past_the_header_timeout_and_hold_their_slot_to_the_end() {
    let rig = Rig::start(json!([slots(1)])).await;
    rig.configure(json!({"header_timeout": "2s"})).await;
    let (mut client, mut upstream) = rig.open_stream().await;
    for index in 0..20 {
        let event = format!("data: {index}\n\n");
        upstream.send_chunk(&event).await;
        assert_eq!(client.chunk().await, event.as_bytes());
        rig.get("/", &[]).await.problem(429, "slots");
        // Timeouts keep real time.
        tokio::time::sleep(Duration::from_millis(110)).await;
    }
    upstream.send_chunk("").await;
    assert_eq!(client.chunk().await, b"");
    drop(upstream);
    rig.get("/", &[]).await.ok();
    rig.billed(calls(2)).await;
}

#[tokio::test]
async fn a_slot_is_renewed_for_as_long_as_its_call_lasts() {
    let rig = Rig::start(json!([slots(1)])).await;
    let _stream = rig.open_stream().await;
    rig.server.advance_ms(60_000).await;
    rig.comes_to_use(&[1]).await;
}

#[tokio::test]
async fn a_client_that_leaves_closes_the_upstream_frees_its_slot_and_is_billed_once() {
    let rig = Rig::start(json!([slots(1)])).await;
    for _ in 0..20 {
        let (mut client, mut upstream) = rig.open_stream().await;
        for _ in 0..3 {
            upstream.send_chunk("event").await;
            client.chunk().await;
        }
        drop(client);
        assert_eq!(upstream.rest().await, "");
        rig.comes_to_use(&[0]).await;
    }
    let (unanswered, mut upstream) = rig.open("GET /manual", &[]).await;
    drop(unanswered);
    assert_eq!(upstream.rest().await, "");
    rig.comes_to_use(&[0]).await;
    rig.get("/", &[]).await.ok();
    rig.billed(calls(22)).await;
}

#[tokio::test]
async fn calls_in_turn_always_find_their_slots_free() {
    let narrow = json!({"name": "exports", "algorithm": "concurrency", "limit": 1, "routes": ["export"]});
    let rig = Rig::start(json!([])).await;
    rig.routes(json!([{"name": "export", "path": "/export"}])).await;
    rig.server.put("/v1/plans/acme", json!({"limits": [slots(5), narrow]})).await.ok();
    for _ in 0..200 {
        rig.get("/export", &[]).await.ok();
    }
    assert_eq!(rig.used().await, [0, 0]);
}

#[tokio::test]
async fn slots_in_use_survive_a_change_of_plan_and_routes() {
    let rig = Rig::start(json!([slots(2)])).await;
    let streams = (rig.open_stream().await, rig.open_stream().await);
    rig.routes(json!([{"name": "other", "path": "/other"}])).await;
    rig.server.put("/v1/plans/acme", json!({"name": "Renamed", "limits": [slots(2)]})).await.ok();
    rig.get("/other", &[]).await.problem(429, "slots");
    drop(streams);
    rig.comes_to_use(&[0]).await;
}

#[tokio::test]
async fn the_slots_of_a_killed_node_are_free_within_their_lease() {
    let rig = Rig::start(json!([slots(2)])).await;
    let _streams = (rig.open_stream().await, rig.open_stream().await);
    let server = rig.server.kill().start().await;
    server.advance_ms(5000).await;
    let rig = Rig { client: server.gateway.with_token(&rig.key), server, ..rig };
    let _streams = (rig.open_stream().await, rig.open_stream().await);
    rig.get("/", &[]).await.problem(429, "slots");
}

#[tokio::test]
async fn sockets_and_plain_calls_alternate_on_one_route_and_each_is_metered_once() {
    let rig = Rig::start(json!([slots(1)])).await;
    for connection in ["keep-alive, Upgrade", "Upgrade, keep-alive"].repeat(5) {
        let (mut client, mut upstream) = open_socket(&rig, connection).await;
        client.send(FRAME).await;
        assert_eq!(upstream.take(FRAME.len()).await, FRAME);
        rig.get("/", &[]).await.problem(429, "slots");
        let (leaving, mut staying) =
            if connection.starts_with("Upgrade") { (client, upstream) } else { (upstream, client) };
        drop(leaving);
        assert_eq!(staying.rest().await, "");
        rig.comes_to_use(&[0]).await;

        let (mut client, mut upstream) = rig.open_stream().await;
        upstream.send_chunk("").await;
        assert_eq!(client.chunk().await, b"");
    }
    rig.billed(calls(20)).await;
}

#[tokio::test]
async fn a_silent_socket_is_closed() {
    let rig = Rig::start(json!([])).await;
    rig.configure(json!({"idle_timeout": "200ms"})).await;
    let (mut client, mut upstream) = open_socket(&rig, "Upgrade").await;
    assert_eq!((client.rest().await, upstream.rest().await), (String::new(), String::new()));
}

#[tokio::test]
async fn a_refused_handshake_is_passed_on_whole_and_opens_no_tunnel() {
    let rig = Rig::start(json!([])).await;
    let (mut client, mut upstream) = handshake(&rig, "Upgrade").await;
    client.send(FRAME).await;
    let refusal = CHUNKED.replace("200 OK", "401 Unauthorized");
    upstream.send(format!("{refusal}WWW-Authenticate: Basic\r\n\r\n7\r\nsign in\r\n0\r\n\r\n")).await;
    let answer = client.head().await;
    assert_eq!((answer.subject(), answer.get("www-authenticate")), ("401", Some("Basic")));
    assert_eq!((answer.get("transfer-encoding"), &*client.rest().await), (None, "sign in"));
    assert_eq!(upstream.rest().await, "");
}

#[tokio::test]
async fn a_graceful_stop_lets_a_call_finish_and_keeps_its_bill() {
    let mut rig = Rig::start(json!([slots(1)])).await;
    let (mut client, mut upstream) = rig.open("GET /manual", &[]).await;
    rig.server.process.signal("TERM");
    eventually("the gateway takes no more calls", async || TcpStream::connect(&rig.client.url[7..]).await.err()).await;
    // Longer than a sole node trusts its lock on PostgreSQL without asking again.
    tokio::time::sleep(std::time::Duration::from_secs(4)).await;
    upstream.send(format!("{CHUNKED}X-Tallygate-Usage: points=7\r\n\r\n4\r\nlast\r\n0\r\n\r\n")).await;
    let answer = client.head().await;
    assert_eq!(client.body(&answer).await, b"last");
    assert!(rig.server.process.exit().await.success());

    let rig = Rig { server: rig.server.kill().start().await, ..rig };
    rig.billed(json!({"requests": 1, "points": 7})).await;
    assert_eq!(rig.used().await, [0]);
}

#[tokio::test]
async fn a_client_that_stops_reading_loses_its_slot_and_its_upstream() {
    let rig = Rig::start(json!([slots(1)])).await;
    rig.configure(json!({"idle_timeout": "1s"})).await;
    let (_stalled, mut upstream) = rig.open("GET /manual", &[]).await;
    assert_eq!(rig.used().await, [1]);
    upstream.send("HTTP/1.1 200 OK\r\nContent-Length: 1073741824\r\n\r\n").await;
    assert!(upstream.flood(1 << 30).await.is_err(), "the gateway hangs up on the upstream");
    eventually("the slot is free", async || (rig.used().await == [0]).then_some(())).await;
}
