//! Two nodes on a clock that the tests move, for one case at a time.

use super::cluster::{Cluster, Node};
use crate::harness::*;

pub fn on_two_nodes(test: impl AsyncFn(&Cluster)) {
    for seed in 0..10 {
        Cluster::run(seed, async |cluster| {
            (0..2).for_each(|_| cluster.add_node());
            test(cluster).await;
        });
    }
}

pub async fn allows(node: &Node, call: &Call) -> bool {
    node.limiter.check(call.clone()).await.unwrap().is_allowed()
}

pub async fn used(node: &Node, call: &Call) -> u64 {
    let call = call.clone();
    node.limiter.run(move |transaction| transaction.explain(&call).limits[0].used).await.unwrap()
}

pub async fn has_exactly(node: &Node, call: &Call, room: u64) -> bool {
    allows(node, &call.cost(room)).await && !allows(node, call).await
}

pub fn set_time(cluster: &Cluster, millis: u64) {
    let mut world = cluster.world();
    world.origin = START + Span::millis(millis);
    world.set_clocks();
}
