//! The network between one writer and the far side.

use std::future::pending;

use quota_engine::store::{Exchange, Remote, Reply};

use super::cluster::{Cluster, pause};
use super::far_side::Request;
use crate::harness::*;

/// How long a writer waits for a reply, in milliseconds.
const TIMEOUT: u64 = 300;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mishap {
    RequestLost,
    ReplyLost,
    /// The request arrives after its sender has given up, perhaps after later ones.
    Late,
}

pub const MISHAPS: [Mishap; 3] = [Mishap::RequestLost, Mishap::ReplyLost, Mishap::Late];

pub struct Link(pub Cluster);

impl Remote for Link {
    async fn exchange(&mut self, exchange: &Exchange<'_>) -> Result<Reply, Unavailable> {
        let (cluster, request) = (&self.0, Request::of(exchange));
        self.stop_if_crashed(exchange.writer).await;
        let mishap = cluster.world().mishap(exchange.writer);
        pause(cluster.random(0..=2)).await;
        let reply = match mishap {
            None => cluster.deliver(&request),
            Some(Mishap::RequestLost) => None,
            Some(Mishap::ReplyLost) => cluster.deliver(&request).and(None),
            Some(Mishap::Late) => {
                let delay = cluster.random(1..=if cluster.random(0..=1) == 0 { 100 } else { 3000 });
                cluster.later(delay, move |cluster| drop(cluster.deliver(&request)));
                None
            }
        };
        let longest = if reply.is_some() { 2 } else { TIMEOUT };
        pause(cluster.random(0..=longest)).await;
        self.stop_if_crashed(exchange.writer).await;
        cluster.world().set_clocks();
        reply.ok_or_else(|| Unavailable::because("no reply"))
    }
}

impl Link {
    async fn stop_if_crashed(&self, writer: i64) {
        if self.0.world().crashed.contains(&writer) {
            pending().await
        }
    }
}
