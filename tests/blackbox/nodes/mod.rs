//! Several real nodes on one PostgreSQL and one Redis. These tests choose their own stores, so they run once.

mod exactness;
mod faults;
mod load;
mod relay;
mod setups;

use futures_util::future::join_all;
use harness::{Options, Server, eventually};

/// Nodes that start at the same moment, each with a data directory of its own.
async fn nodes(options: &Options, count: usize) -> Vec<Server> {
    join_all((0..count).map(|_| options.clone().elsewhere().start())).await
}

/// Waits until every node knows the key, and so all that was set up before it.
async fn known_everywhere(nodes: &[Server], key: &str) {
    for node in nodes {
        eventually("the node knows the key", async || {
            (node.with_token(key).get("/v1/me").await.status == 200).then_some(())
        })
        .await;
    }
}

async fn metric(node: &Server, name: &str) -> f64 {
    let text = node.get("/metrics").await.text;
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')).map_or(0.0, |value| value.parse().unwrap())
}

async fn await_ready(node: &Server) {
    eventually("the node is ready", async || (node.get("/readyz").await.status == 200).then_some(())).await;
}

/// Whether `tallygate reconcile` succeeds, and what it prints.
async fn reconcile(options: &Options) -> (bool, String) {
    let output = tokio::process::Command::from(options.command("reconcile")).output().await.unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}
