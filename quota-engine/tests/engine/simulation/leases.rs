//! How leases end.

use futures_util::future::join_all;

use super::cluster::{Cluster, Node};
use super::pair::*;
use crate::harness::*;

/// Races the nodes until one takes a lease, and has it spend five points of that.
/// Gives the holder's index, the other node, and the points used in all.
async fn lease(cluster: &Cluster, call: &Call) -> (usize, Node, u64) {
    let nodes = [cluster.node(0), cluster.node(1)];
    let has_lease = |node: &Node| node.limiter.leases_taken() > 0;
    let race = async |node: &Node| {
        let mut calls = 0;
        while !nodes.iter().any(has_lease) {
            assert!(allows(node, call).await);
            calls += 1;
        }
        calls
    };
    let used = join_all(nodes.iter().map(race)).await.into_iter().sum::<u64>();
    let holder = nodes.iter().position(has_lease).unwrap();
    for _ in 0..5 {
        assert!(allows(&nodes[holder], call).await);
    }
    (holder, nodes[1 - holder].clone(), used + 5)
}

#[test]
fn a_dead_nodes_lease_is_taken_back_with_exactly_what_it_spent() {
    for algorithm in ["quota", "fixed_window", "token_bucket"] {
        let call = under([limit(algorithm, 10_000, if algorithm == "quota" { "day" } else { "1h" })]);
        on_two_nodes(async |cluster| {
            let (holder, other, spent) = lease(cluster, &call).await;
            cluster.crash(holder);
            assert!(has_exactly(&other, &call, 10_000 - spent).await, "{algorithm}");
        });
    }
}

#[test]
fn a_lease_ends_at_a_window_edge() {
    let call = under([limit("fixed_window", 10_000, "1s")]);
    on_two_nodes(async |cluster| {
        set_time(cluster, 990);
        let (holder, other, _) = lease(cluster, &call).await;
        set_time(cluster, 1000);
        assert!(allows(&cluster.node(holder), &call).await);
        assert!(has_exactly(&other, &call, 9999).await);
    });
}

#[test]
fn a_lease_ends_when_another_state_of_the_call_is_past_the_edge() {
    let call = under([limit("fixed_window", 10_000, "1s")]);
    let ceiling = limit("sliding_log", 100, "1h");
    on_two_nodes(async |cluster| {
        set_time(cluster, 990);
        let (holder, other, _) = lease(cluster, &call).await;
        let holder = cluster.node(holder);
        let call = call.product_limit(ceiling.clone());
        let (edge, stranger) = (START + seconds(1), call.tenant(2));
        // Only the other node's clock reaches the edge, and it leaves that time in the product's state.
        cluster.world().nodes.iter_mut().filter(|node| node.writer == other.writer).for_each(|node| {
            node.ahead = Span::millis(10);
            node.clock.set(edge);
        });
        assert!(allows(&other, &stranger).await);
        assert_eq!(holder.limiter.check(call.clone()).await.unwrap().decided_at, edge);
        assert_eq!(used(&other, &call).await, 1);
    });
}

#[test]
fn a_lease_ends_when_its_limit_changes() {
    let call = under([limit("quota", 10_000, "day")]);
    on_two_nodes(async |cluster| {
        let (holder, _, spent) = lease(cluster, &call).await;
        let lowered = under([limit("quota", spent + 2, "day")]);
        assert!(has_exactly(&cluster.node(holder), &lowered, 2).await);
    });
}

#[test]
fn an_explanation_counts_leased_use() {
    let call = under([limit("quota", 10_000, "day")]);
    on_two_nodes(async |cluster| {
        let (_, other, spent) = lease(cluster, &call).await;
        assert_eq!(used(&other, &call).await, spent);
    });
}

#[test]
fn a_reset_gives_back_leased_use() {
    let call = under([limit("quota", 10_000, "day")]);
    on_two_nodes(async |cluster| {
        let (holder, other, _) = lease(cluster, &call).await;
        let copy = call.clone();
        other.limiter.run(move |transaction| transaction.reset(&copy, &copy.policy.limits[0])).await.unwrap();
        cluster.world().flush_all();
        assert_eq!(Vec::from_iter(cluster.world().quota_totals.values().copied()), [0]);
        assert!(has_exactly(&cluster.node(holder), &call, 10_000).await);
    });
}
