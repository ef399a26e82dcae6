//! Leases and commits in doubt, one case at a time, on two nodes and a clock that the tests move.

use std::time::Duration;

use futures_util::future::{join, join_all};
use tokio::time::Instant;

use super::cluster::{Cluster, Node, pause};
use super::link::Mishap;
use crate::harness::*;

fn on_two_nodes(test: impl AsyncFn(&Cluster)) {
    for seed in 0..10 {
        Cluster::run(seed, async |cluster| {
            (0..2).for_each(|_| cluster.add_node());
            test(cluster).await;
        });
    }
}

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

async fn allows(node: &Node, call: &Call) -> bool {
    node.limiter.check(call.clone()).await.unwrap().is_allowed()
}

async fn used(node: &Node, call: &Call) -> u64 {
    let call = call.clone();
    node.limiter.run(move |transaction| transaction.explain(&call).limits[0].used).await.unwrap()
}

async fn has_exactly(node: &Node, call: &Call, room: u64) -> bool {
    allows(node, &call.cost(room)).await && !allows(node, call).await
}

fn set_time(cluster: &Cluster, millis: u64) {
    let mut world = cluster.world();
    world.origin = START + Span::millis(millis);
    world.set_clocks();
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

#[test]
fn a_clock_that_is_ahead_does_not_reopen_a_window_for_one_that_is_behind() {
    let call = under([limit("fixed_window", 10, "1s")]);
    on_two_nodes(async |cluster| {
        set_time(cluster, 990);
        cluster.world().nodes[1].ahead = Span::millis(20);
        let (behind, ahead) = (cluster.node(0), cluster.node(1));
        assert!(has_exactly(&behind, &call, 10).await);
        assert_eq!(used(&ahead, &call).await, 0);
        let verdict = behind.limiter.check(call.clone()).await.unwrap();
        assert!(!verdict.is_allowed() || verdict.decided_at >= START + seconds(1), "{verdict:?}");
    });
}

#[test]
fn a_rebuild_waits_for_an_idle_nodes_commit_in_doubt() {
    let call = under([limit("quota", 10, "day")]);
    on_two_nodes(async |cluster| {
        let (cut_off, other) = (cluster.node(0), cluster.node(1));
        assert!(allows(&cut_off, &call).await);
        let until = Instant::now() + Duration::from_secs(4);
        cluster.world().outages.push((Some(cut_off.writer), Mishap::ReplyLost, until));
        let once = |node: &Node| {
            let call = call.cost(9);
            node.limiter.run(move |transaction| transaction.decide_once(&call, Attempt::new(b"key", b"")).unwrap())
        };
        assert!(once(&cut_off).await.is_err());
        assert!(once(&other).await.unwrap().is_allowed());
        cluster.world().lose(0);
        let (verdict, ()) = join(other.limiter.check(call.clone()), pause(5000)).await;
        assert!(!verdict.is_ok_and(|verdict| verdict.is_allowed()));
        assert!(cluster.world().is_quiet());
        assert_eq!(cluster.world().quota_totals.values().sum::<i128>(), 10);
        assert_eq!(used(&other, &call).await, 10);
    });
}
