//! Callers that go on through a fault, and the books afterwards.

use std::cell::Cell;
use std::time::Duration;

use futures_util::future::{join, join_all};
use harness::{Client, Reply, Server, eventually};
use serde_json::json;

use super::{await_ready, known_everywhere, reconcile};
use crate::shorthand::{bucket, quota, text};

const CALLERS_PER_NODE: usize = 3;
/// Ends a caller even if the test never does.
const MOST_CALLS: usize = 50_000;
/// Large enough for leases, and small enough to run out soon after the fault.
const TIGHT_QUOTA: u64 = 3000;

#[derive(Default)]
pub struct Tenant {
    id: &'static str,
    key: String,
    pub allowed: Cell<u64>,
    pub unavailable: Cell<u64>,
    unanswered: Cell<u64>,
}

pub struct Load {
    /// Has a hard quota that it never reaches.
    pub roomy: Tenant,
    /// Has a hard quota that it uses up.
    pub tight: Tenant,
    /// Has a rate limit that it never reaches, and a quota with overage.
    pub soft: Tenant,
    running: Cell<bool>,
}

impl Load {
    pub async fn prepare(nodes: &[Server]) -> Self {
        let tenant =
            async |id, limits| Tenant { id, key: nodes[0].tenant_with_limits(id, limits).await, ..Tenant::default() };
        let overage =
            json!({"name": "monthly", "algorithm": "quota", "limit": 10, "period": "billing", "overage": true});
        let load = Self {
            roomy: tenant("roomy", json!([quota(100_000_000)])).await,
            tight: tenant("tight", json!([quota(TIGHT_QUOTA)])).await,
            soft: tenant("soft", json!([overage, bucket(100_000_000, "1h")])).await,
            running: true.into(),
        };
        known_everywhere(nodes, &load.soft.key).await;
        // Each node has met each caller before any store goes away.
        for node in nodes {
            for tenant in load.tenants() {
                assert!(load.call(node, tenant).await);
            }
        }
        load
    }

    /// Calls every node until `fault` is over and calls pass again.
    pub async fn through<T>(&self, nodes: &[Client], fault: impl Future<Output = T>) -> T {
        let caller = async |node: &Client| {
            for tenant in self.tenants().into_iter().cycle().take(MOST_CALLS) {
                if !self.running.get() || !self.call(node, tenant).await {
                    return;
                }
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        let steps = async {
            self.await_more(&self.roomy.allowed).await;
            let outcome = fault.await;
            self.await_more(&self.roomy.allowed).await;
            self.running.set(false);
            outcome
        };
        self.running.set(true);
        join(join_all(nodes.iter().cycle().take(nodes.len() * CALLERS_PER_NODE).map(caller)), steps).await.1
    }

    pub async fn await_more(&self, count: &Cell<u64>) {
        let target = count.get() + 100;
        eventually("a hundred more such answers have come", async || (count.get() >= target).then_some(())).await;
    }

    /// Uses up the tight quota, and checks the ledger and the quotas against the answers.
    pub async fn audit(&self, nodes: &[Server]) {
        for node in nodes {
            await_ready(node).await;
            for cost in [512, 64, 8, 1] {
                loop {
                    match text(&node.check(json!({"credential": self.tight.key, "cost": cost})).await["code"]) {
                        "ok" => self.tight.allowed.update(|allowed| allowed + cost),
                        "store_unavailable" => await_ready(node).await,
                        code => break assert_eq!(code, "quota_exceeded"),
                    }
                }
            }
        }
        assert!(self.tight.allowed.get() <= TIGHT_QUOTA, "{} passed", self.tight.allowed.get());
        for tenant in self.tenants() {
            let (allowed, unanswered) = (tenant.allowed.get(), tenant.unanswered.get());
            let settled = async || {
                let recorded = nodes[0].usage(tenant.id).await["totals"]["points"].as_u64().unwrap();
                let limits = nodes[0].get(&format!("/v1/tenants/{}/limits", tenant.id)).await;
                assert!(
                    recorded <= allowed + unanswered,
                    "{}: {recorded} billed of {allowed} + {unanswered}",
                    tenant.id
                );
                (recorded >= allowed && limits.json["limits"][0]["used"] == recorded).then_some(())
            };
            eventually(&format!("the ledger and the quota have the {allowed} calls of {}", tenant.id), settled).await;
        }
        let (agrees, report) = reconcile(&nodes[0].options).await;
        assert!(agrees && report.contains("3 quotas: 0 differ"), "{report}");
    }

    pub fn assert_no_call_failed(&self) {
        assert!(self.tenants().iter().all(|tenant| tenant.unavailable.get() + tenant.unanswered.get() == 0));
    }

    fn tenants(&self) -> [&Tenant; 3] {
        [&self.roomy, &self.tight, &self.soft]
    }

    /// False if the node is gone.
    async fn call(&self, node: &Client, tenant: &Tenant) -> bool {
        let reply = Reply::try_of(node.request("POST", "/v1/check").json(&json!({"credential": tenant.key}))).await;
        let count = match reply.map(Reply::ok).as_ref().map(|verdict| text(&verdict["code"])) {
            Ok("ok") => &tenant.allowed,
            Ok("store_unavailable") => &tenant.unavailable,
            Ok(code) => {
                assert_eq!((tenant.id, code), ("tight", "quota_exceeded"));
                return true;
            }
            Err(_) => &tenant.unanswered,
        };
        count.update(|count| count + 1);
        !std::ptr::eq(count, &tenant.unanswered)
    }
}

pub fn clients(nodes: &[Server]) -> Vec<Client> {
    nodes.iter().map(|node| node.root.clone()).collect()
}
