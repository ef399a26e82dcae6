//! The metering reverse proxy.

mod framing;
mod headers;
mod metering;
mod routing;
mod streams;
mod tls;

use harness::{Client, Options, Reply, Server, eventually};
use serde_json::{Value, json};

use crate::mock_upstream::{Head, Upstream, Wire};

const CHUNKED: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n";

/// A server before an upstream, with the tenant `acme`.
struct Rig {
    server: Server,
    upstream: Upstream,
    key: String,
    /// Calls the gateway with that key.
    client: Client,
}

impl Rig {
    async fn start(limits: Value) -> Self {
        Self::on(Server::options(), limits).await
    }

    async fn on(options: Options, limits: Value) -> Self {
        let server = options.start().await;
        let (upstream, key) = (Upstream::of(&server).await, server.tenant_with_limits("acme", limits).await);
        Self { client: server.gateway.with_token(&key), server, upstream, key }
    }

    async fn configure(&self, settings: Value) {
        self.server.patch("/v1/product", settings).await.ok();
    }

    async fn routes(&self, routes: Value) {
        self.server.put("/v1/routes", json!({"routes": routes})).await.ok();
    }

    async fn get(&self, path: &str, headers: &[(&str, &str)]) -> Reply {
        get(&self.client, path, headers).await
    }

    /// Sends a request's head by hand, with the key.
    async fn ask(&self, call: &str, headers: &[&str]) -> Wire {
        let mut client = Wire::to(&self.client).await;
        client.ask(call, &[headers, &[&format!("X-API-Key: {}", self.key)]].concat()).await;
        client
    }

    /// The client's end and the upstream's end of a manual call.
    async fn open(&self, call: &str, headers: &[&str]) -> (Wire, Wire) {
        (self.ask(call, headers).await, self.upstream.next().await.1)
    }

    /// Both ends of an event stream whose head the client has read.
    async fn open_stream(&self) -> (Wire, Wire) {
        let (mut client, mut upstream) = self.open("GET /manual", &[]).await;
        upstream.send(format!("{CHUNKED}Content-Type: text/event-stream\r\n\r\n")).await;
        assert_eq!(client.head().await.subject(), "200");
        (client, upstream)
    }

    async fn answer_to(&self, call: &str, headers: &[&str]) -> Head {
        self.ask(call, headers).await.head().await
    }

    async fn billed(&self, totals: Value) {
        billed(&self.server, "acme", totals).await;
    }

    async fn used(&self) -> Vec<u64> {
        let limits = self.server.limits("acme").await;
        limits["limits"].as_array().unwrap().iter().map(|limit| limit["used"].as_u64().unwrap()).collect()
    }

    async fn comes_to_use(&self, used: &[u64]) {
        eventually(&format!("{used:?} is in use"), async || (self.used().await == used).then_some(())).await;
    }
}

pub async fn get(client: &Client, path: &str, headers: &[(&str, &str)]) -> Reply {
    Reply::of(headers.iter().fold(client.request("GET", path), |request, (name, value)| request.header(*name, *value)))
        .await
}

/// The test clock's call brings the ledger up to date.
pub async fn billed(server: &Server, tenant: &str, totals: Value) {
    server.advance_ms(0).await;
    assert_eq!(server.usage(tenant).await["totals"], totals);
}

pub fn calls(count: u64) -> Value {
    json!({"requests": count, "points": count})
}

pub fn per_minute(limit: u64) -> Value {
    json!({"name": "minute", "algorithm": "fixed_window", "limit": limit, "period": "1m"})
}

fn slots(limit: u64) -> Value {
    json!({"name": "slots", "algorithm": "concurrency", "limit": limit})
}
