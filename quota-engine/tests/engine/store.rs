//! A store that fails, and states that cannot be read.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use quota_engine::store::{Commit, Store, Stored, Swap};

use crate::harness::*;

struct Flaky {
    store: MemoryStore,
    down: Arc<AtomicBool>,
}

impl Store for Flaky {
    async fn commit(&mut self, commit: Commit<'_>) -> Result<Vec<Swap>, Unavailable> {
        if self.down.load(Ordering::Relaxed) {
            return Err(Unavailable::because("the disk is full"));
        }
        self.store.commit(commit).await
    }
}

fn flaky() -> (Rig, impl Fn(bool)) {
    let down = Arc::new(AtomicBool::new(false));
    let rig = Rig::on(|clock| Flaky { store: MemoryStore::new(clock), down: down.clone() }, Table::new(10));
    (rig, move |is_down| down.store(is_down, Ordering::Relaxed))
}

/// A rig in which tenant 1 has `bytes` for a state.
fn corrupted(bytes: &[u8]) -> Rig {
    let mut table = Table::new(10);
    table.set(Subject::new(0, 1, Part::Whole), Some(Stored { bytes: bytes.into(), expires_at: Timestamp::NEVER }));
    Rig::on(MemoryStore::new, table)
}

#[test]
fn calls_that_the_store_does_not_take_change_nothing() {
    let (rig, set_down) = flaky();
    let call = under([limit("quota", 10, "month"), limit("sliding_log", 10, "1h").with("per", "user")]).user("ann");
    rig.spend(&call, 4);
    set_down(true);
    assert!(rig.together(vec![call.clone(); 20]).iter().all(Result::is_err));
    assert!(!rig.limiter.is_healthy());
    set_down(false);
    assert_eq!(rig.tally(POINTS), Tally { quantity: 4, calls: 1, ..Tally::default() });
    assert_eq!(rig.admitted(&call, 20), 6);
    assert!(rig.limiter.is_healthy());
}

#[test]
fn a_settle_that_failed_can_be_sent_again() {
    let ((rig, set_down), call) = (flaky(), under([limit("quota", 100, "month")]));
    let id = rig.hold(&call.cost(30), seconds(60));
    set_down(true);
    assert!(rig.try_run(move |transaction| transaction.end_hold(0, id, &settled(POINTS, 99))).is_err());
    set_down(false);
    assert_eq!(rig.used(&call), [30]);
    rig.settle(id, 12);
    assert_eq!((rig.used(&call), rig.tally(POINTS).quantity), (vec![12], 12));
}

#[test]
fn a_corrupt_state_fails_its_own_calls_and_no_others() {
    for bytes in [&b"some text"[..], &[], &[1, 255]] {
        let (rig, call) = (corrupted(bytes), under([limit("token_bucket", 5, "1m")]));
        let results = rig.together([1, 2, 1, 3].map(|tenant| call.tenant(tenant)));
        assert_eq!(results.iter().map(Result::is_ok).collect::<Vec<_>>(), [false, true, false, true]);
        assert_eq!(rig.tally(POINTS).calls, 2);
        assert!(rig.limiter.is_healthy());
    }
}

#[test]
fn a_corrupt_state_does_not_spread_through_a_shared_ceiling() {
    let call = under([limit("token_bucket", 5, "1m")]).product_limit(limit("fixed_window", 3, "1m"));
    let rig = corrupted(b"some text");
    let results = rig.together([2, 1, 3, 1, 4, 5].map(|tenant| call.tenant(tenant)));
    let codes: Vec<_> = results.into_iter().map(|result| result.ok().map(|verdict| verdict.code)).collect();
    assert_eq!(codes, [Some(Code::Ok), None, Some(Code::Ok), None, Some(Code::Ok), Some(Code::Overloaded)]);
    assert_eq!(rig.tally(POINTS), Tally { quantity: 3, calls: 3, refused: 1, shadow_refused: 0 });
}

#[test]
fn an_operation_that_panics_changes_nothing_and_stops_nobody() {
    let (rig, call) = (Rig::new(), under([limit("quota", 1, "day")]));
    let doomed = call.clone();
    assert!(rig.try_run(move |transaction| assert!(!transaction.decide(&doomed).0.is_allowed())).is_err());
    assert!(rig.allows(&call));
}

#[tokio::test]
async fn a_full_queue_refuses_at_once_and_loses_nothing_that_it_took() {
    let limiter = Limiter::in_memory(Clock::standing_at(Timestamp::EPOCH));
    let taken: Vec<_> = (0..100_000).map(|_| limiter.run(|_| ())).collect();
    assert!(limiter.run(|_| ()).await.unwrap_err().to_string().contains("too many"));
    for operation in taken {
        operation.await.unwrap();
    }
}
