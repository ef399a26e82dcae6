//! Bodies of every shape and size, and upstreams that misbehave.

use harness::Server;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{CHUNKED, Rig, calls, slots};
use crate::mock_upstream::{Wire, sha256, soon};

#[tokio::test]
async fn answers_without_a_body_leave_both_connections_in_step() {
    let rig = Rig::start(json!([slots(1)])).await;
    let (mut client, mut upstream) = rig.open("GET /manual", &[]).await;
    for (status, framing, length, next) in [
        ("204", "Server: mock", None, "GET /"),
        ("304", "Content-Length: 5", None, "HEAD /"),
        ("200", "Content-Length: 5", Some("5"), "HEAD /"),
        ("200", "Transfer-Encoding: chunked", None, "GET /"),
        ("200", "Content-Length: 0", Some("0"), "GET /"),
    ] {
        upstream.send(format!("HTTP/1.1 {status} Mock\r\n{framing}\r\n\r\n")).await;
        let answer = client.head().await;
        assert_eq!((&answer.line[..12], answer.get("content-length")), (&*format!("HTTP/1.1 {status}"), length));
        client.ask(next, &[&format!("X-API-Key: {}", rig.key)]).await;
        assert_eq!(upstream.head().await.line, format!("{next} HTTP/1.1"));
    }
}

#[tokio::test]
async fn a_body_that_ends_with_its_connection_arrives_whole() {
    let rig = Rig::start(json!([])).await;
    for version in ["1.0", "1.1"] {
        let (mut client, mut upstream) = rig.open("GET /manual", &[]).await;
        upstream.send(format!("HTTP/{version} 200 OK\r\n\r\nto the end")).await;
        drop(upstream);
        let answer = client.head().await;
        assert_eq!(client.body(&answer).await, b"to the end");
    }
}

#[tokio::test]
async fn an_http_1_0_client_gets_no_chunks() {
    let rig = Rig::start(json!([])).await;
    let mut client = Wire::to(&rig.client).await;
    client.send(format!("GET /manual HTTP/1.0\r\nConnection: keep-alive\r\nX-API-Key: {}\r\n\r\n", rig.key)).await;
    rig.upstream.next().await.1.send(format!("{CHUNKED}\r\n5\r\nplain\r\n0\r\n\r\n")).await;
    assert_eq!(client.head().await.get("transfer-encoding"), None);
    assert_eq!(client.rest().await, "plain");
}

#[tokio::test]
async fn a_client_that_expects_100_continue_gets_it_and_its_body_arrives() {
    let rig = Rig::start(json!([])).await;
    for (framing, body) in
        [("Content-Length: 4", "body"), ("Transfer-Encoding: chunked", "2\r\nbo\r\n2\r\ndy\r\n0\r\n\r\n")]
    {
        let mut client = rig.ask("PUT /", &["Expect: 100-continue", framing]).await;
        assert_eq!(client.head().await.subject(), "100");
        client.send(body).await;
        let answer = client.head().await;
        assert_eq!(client.body(&answer).await, sha256(b"body").as_bytes());
        assert_eq!(rig.upstream.last().get("expect"), None);
    }
}

#[tokio::test]
async fn interim_answers_are_not_taken_for_the_final_one() {
    let rig = Rig::start(json!([])).await;
    let (mut client, mut upstream) = rig.open("GET /manual", &[]).await;
    upstream.send("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\n\r\n").await;
    upstream.send("HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nfinal").await;
    let answer = client.head().await;
    assert_eq!((answer.subject(), &*client.body(&answer).await), ("200", &b"final"[..]));
}

#[tokio::test]
async fn bytes_after_an_answer_never_reach_the_next_caller() {
    let rig = Rig::on(Server::options().set("WORKERS", "1"), json!([])).await;
    let (mut client, mut upstream) = rig.open("GET /manual", &[]).await;
    upstream.send("HTTP/1.1 204 No Content\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nstray").await;
    assert_eq!(client.head().await.subject(), "204");
    assert_eq!(rig.get("/", &[]).await.text, sha256(b""));
}

#[tokio::test]
async fn an_answer_that_comes_before_the_upload_ends_reaches_the_client() {
    let rig = Rig::start(json!([slots(1)])).await;
    let (mut client, mut upstream) = rig.open("POST /manual", &["Content-Length: 100000000"]).await;
    client.send("the start").await;
    upstream.send("HTTP/1.1 413 Too Large\r\nContent-Length: 7\r\n\r\ntoo big").await;
    let answer = client.head().await;
    assert_eq!((answer.subject(), &*client.body(&answer).await), ("413", &b"too big"[..]));
    assert!("the start".starts_with(&upstream.rest().await));
    rig.get("/", &[]).await.ok();
}

#[tokio::test]
async fn both_bodies_stream_at_once() {
    let rig = Rig::start(json!([])).await;
    let (mut client, mut upstream) = rig.open("POST /manual", &["Transfer-Encoding: chunked"]).await;
    upstream.send(format!("{CHUNKED}\r\n")).await;
    client.head().await;
    for text in ["one", "two", ""] {
        client.send_chunk(text).await;
        assert_eq!(upstream.chunk().await, text.as_bytes());
        upstream.send_chunk(text).await;
        assert_eq!(client.chunk().await, text.as_bytes());
    }
}

#[tokio::test]
async fn an_upstream_that_dies_midway_never_gives_a_complete_body() {
    let rig = Rig::start(json!([slots(1)])).await;
    for start in [format!("{CHUNKED}\r\n4\r\nhalf\r\n"), "HTTP/1.1 200 OK\r\nContent-Length: 8\r\n\r\nhalf".into()] {
        let reading = async { rig.client.request("GET", "/manual").send().await.unwrap().bytes().await };
        let (body, ()) = tokio::join!(reading, async { rig.upstream.next().await.1.send(start).await });
        assert!(body.is_err(), "{body:?}");
    }
    rig.comes_to_use(&[0]).await;
}

#[tokio::test]
async fn an_answer_that_is_not_http_is_a_502_and_is_not_billed() {
    let rig = Rig::start(json!([])).await;
    for answer in ["", "hello\r\n\r\n", "HTTP/1.1 200 OK\r\nContent-Le", "HTTP/1.1 101 Switching Protocols\r\n\r\n"] {
        let (mut client, mut upstream) = rig.open("GET /manual", &[]).await;
        upstream.send(answer).await;
        drop(upstream);
        assert_eq!(client.head().await.subject(), "502", "{answer}");
    }
    rig.billed(calls(0)).await;
}

#[tokio::test]
async fn an_upload_that_breaks_off_is_not_completed_for_the_upstream() {
    let rig = Rig::start(json!([slots(1)])).await;
    for garbled in [true, false] {
        let (mut client, mut upstream) = rig.open("POST /manual", &["Transfer-Encoding: chunked"]).await;
        client.send_chunk("half").await;
        assert_eq!(upstream.chunk().await, b"half");
        if garbled {
            client.send("not a size\r\n").await;
        } else {
            client.0.shutdown().await.unwrap();
        }
        assert_eq!(upstream.rest().await, "");
        drop(upstream);
        rig.comes_to_use(&[0]).await;
    }
    rig.billed(calls(2)).await;
}

#[tokio::test]
async fn silence_times_out_and_an_upstream_that_never_answers_is_not_billed() {
    let rig = Rig::start(json!([slots(1)])).await;
    rig.configure(json!({"header_timeout": "500ms"})).await;
    rig.get("/manual", &[]).await.problem(504, "upstream_timeout");
    assert_eq!(rig.upstream.next().await.1.rest().await, "");
    rig.billed(calls(0)).await;

    let (mut client, _upstream) = rig.open("POST /manual", &["Content-Length: 5"]).await;
    assert_eq!(client.head().await.subject(), "408");

    rig.configure(json!({"header_timeout": "1m", "idle_timeout": "200ms"})).await;
    let (mut client, mut upstream) = rig.open_stream().await;
    assert_eq!((client.rest().await, upstream.rest().await), (String::new(), String::new()));
    rig.comes_to_use(&[0]).await;
    rig.billed(calls(2)).await;
}

const GIB: usize = 1 << 30;
const BLOCK: usize = 1 << 20;

/// Passes a gibibyte in numbered blocks. The reader starts only once the writer has had to wait.
async fn pass_a_gibibyte(from: &mut Wire, to: &mut Wire) {
    let (stall, stalled) = tokio::sync::oneshot::channel();
    let write = async {
        let (mut block, mut stall) = (vec![7; BLOCK], Some(stall));
        for index in 0..GIB / BLOCK {
            block[..8].copy_from_slice(&index.to_be_bytes());
            let mut writing = std::pin::pin!(from.send(&block));
            if tokio::time::timeout(std::time::Duration::from_millis(500), &mut writing).await.is_err() {
                drop(stall.take());
                writing.await;
            }
        }
    };
    let read = async {
        let _: Result<(), _> = stalled.await;
        let (mut block, mut expected) = (vec![0; BLOCK], vec![7; BLOCK]);
        for index in 0..GIB / BLOCK {
            soon(to.0.read_exact(&mut block)).await.unwrap();
            expected[..8].copy_from_slice(&index.to_be_bytes());
            assert!(block == expected, "block {index} differs");
        }
    };
    tokio::join!(write, read);
}

#[tokio::test]
async fn a_gibibyte_passes_each_way_to_a_slow_reader_in_constant_memory() {
    let rig = Rig::start(json!([])).await;
    rig.get("/", &[]).await.ok();
    let (before, length) = (rig.server.process.peak_memory(), format!("Content-Length: {GIB}"));
    let (mut client, mut upstream) = rig.open("POST /manual", &[&length]).await;
    pass_a_gibibyte(&mut client, &mut upstream).await;
    upstream.send(format!("HTTP/1.1 200 OK\r\n{length}\r\n\r\n")).await;
    assert_eq!(client.head().await.subject(), "200");
    pass_a_gibibyte(&mut upstream, &mut client).await;
    let added = rig.server.process.peak_memory() - before;
    println!("added {} KiB", added >> 10);
    assert!(added < 50 << 20);
}
