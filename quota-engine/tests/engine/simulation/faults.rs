//! Faults that random schedules seldom meet.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join;
use parking_lot::Mutex;
use quota_engine::store::{Exchange, Gate, Remote, Reply, SharedStore};
use tokio::time::Instant;

use super::cluster::{Cluster, Node, pause};
use super::far_side::{FarSide, Request};
use super::link::Mishap;
use super::pair::*;
use crate::harness::*;

/// For longer than a commit is sent again.
fn lose_replies(cluster: &Cluster, node: &Node) {
    let until = Instant::now() + Duration::from_secs(4);
    cluster.world().outages.push((Some(node.writer), Mishap::ReplyLost, until));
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
        lose_replies(cluster, &cut_off);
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

#[test]
fn a_failed_call_is_taken_out_of_a_quota_that_the_ledger_had_not_seen() {
    let call = under([limit("quota", 10, "day")]);
    on_two_nodes(async |cluster| {
        let cut_off = cluster.node(0);
        lose_replies(cluster, &cut_off);
        assert!(cut_off.limiter.check(call.clone()).await.is_err());
        assert_eq!(used(&cluster.node(1), &call).await, 1);
        pause(5000).await;
        assert!(has_exactly(&cut_off, &call, 10).await);
    });
}

#[test]
fn a_call_that_waited_for_a_rebuild_does_not_spend_a_period_that_ended_meanwhile() {
    let call = under([limit("quota", 10, "day")]);
    on_two_nodes(async |cluster| {
        assert!(has_exactly(&cluster.node(0), &call, 10).await);
        cluster.world().lose(usize::MAX);
        let midnight_passes = async {
            pause(10).await;
            set_time(cluster, 86_400_000);
        };
        let (verdict, ()) = join(cluster.node(1).limiter.check(call.clone()), midnight_passes).await;
        assert_eq!(verdict.unwrap().decided_at, START + Span::days(1));
    });
}

/// Holds back every exchange that has work in it, and delivers the empty ones.
#[derive(Clone, Default)]
struct HoldsBack(Arc<Mutex<(FarSide, Option<Request>)>>);

impl Remote for HoldsBack {
    async fn exchange(&mut self, exchange: &Exchange<'_>) -> Result<Reply, Unavailable> {
        let ((far, held), request) = (&mut *self.0.lock(), Request::of(exchange));
        if request.is_empty() {
            return Ok(far.step(&request, START).unwrap());
        }
        *held = Some(request);
        Err(Unavailable::because("no reply"))
    }
}

#[tokio::test(start_paused = true)]
async fn a_commit_in_doubt_cannot_land_once_its_gate_has_closed() {
    let (remote, gate) = (HoldsBack::default(), Arc::<Gate>::default());
    remote.0.lock().0.epoch = Some(1);
    gate.open(1);
    let start = Start { clock: Clock::standing_at(START), table: Table::new(1), sequence: 0, backlog: None };
    let limiter = Limiter::spawn(SharedStore::new(remote.clone(), 1, gate.clone(), Arc::default()), start);
    assert!(limiter.check(under([limit("quota", 10, "day")])).await.is_err());
    gate.close().await;

    let (far, held) = &mut *remote.0.lock();
    assert!(matches!(far.step(held.as_ref().unwrap(), START), Some(Reply::Repeat(applied)) if applied.is_empty()));
}
