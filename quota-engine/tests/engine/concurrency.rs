//! Slots, which holds take and give back.

use crate::harness::*;

#[test]
fn calls_beyond_the_limit_pass_after_a_delay_up_to_the_burst() {
    for (limit, burst) in [(2, 1), (5, 1), (3, 2)] {
        let (rig, call) = (Rig::new(), under([slots(limit).with("burst", burst).with("delay", "100ms")]));
        let verdicts = rig.burst(&rig.holding(&call, seconds(60)), 10);
        let delays: Vec<_> =
            verdicts.iter().filter(|verdict| verdict.is_allowed()).map(|verdict| verdict.delay).collect();
        assert_eq!(delays, [vec![Span::ZERO; limit as usize], vec![Span::millis(100); burst]].concat());
    }
}

#[test]
fn a_slot_counts_the_call_whatever_it_costs() {
    let (rig, call) = (Rig::new(), under([slots(2)]));
    assert_eq!([100, 0, 0].map(|cost| rig.allows(&rig.holding(&call.cost(cost), seconds(5)))), [true, true, false]);
}

#[test]
fn a_check_without_a_hold_takes_no_slot_but_needs_one_free() {
    let (rig, call) = (Rig::new(), under([slots(1)]));
    assert_eq!(rig.admitted(&call, 5), 5);
    rig.hold(&call, seconds(5));
    assert_eq!(refusal(rig.check(&call)), (Code::RateLimitExceeded, Some(seconds(5))));
}

#[test]
fn abandoned_slots_come_back_on_time_under_constant_retries() {
    let (rig, call) = (Rig::new(), under([slots(2)]));
    let held = rig.holding(&call, seconds(5));
    assert_eq!(rig.admitted(&held, 2), 2);
    assert_eq!((1..50).map(|tick| rig.at(tick * 100).admitted(&held, 1)).sum::<usize>(), 0);
    assert_eq!(rig.at(5000).admitted(&held, 3), 2);
}

#[test]
fn other_traffic_does_not_keep_a_lost_slot_alive() {
    let (rig, call) = (Rig::new(), under([slots(3)]));
    rig.hold(&call, seconds(5));
    for tick in 1..50 {
        rig.release(rig.at(tick * 100).hold(&call, seconds(5)));
    }
    assert_eq!(rig.at(5000).admitted(&rig.holding(&call, seconds(5)), 4), 3);
}

#[test]
fn calls_in_sequence_give_back_every_slot_however_they_end() {
    let call = under([slots(5), slots(1).with("name", "route").with("routes", ["export"])]).route("export");
    let rig = Rig::new();
    for _ in 0..100 {
        rig.release(rig.hold(&call, seconds(60)));
        rig.settle(rig.hold(&call, seconds(60)), 1);
    }
    assert_eq!(rig.used(&call), [0, 0]);
}

#[test]
fn ending_a_lapsed_hold_does_not_free_the_slot_of_its_successor() {
    let (rig, call) = (Rig::new(), under([slots(1)]));
    let lapsed = rig.hold(&call, seconds(1));
    rig.at(1000).hold(&call, seconds(60));
    rig.release(lapsed);
    assert!(!rig.allows(&call));
}

#[test]
fn slots_stay_taken_across_routes_and_a_reloaded_plan() {
    let rig = Rig::new();
    assert_eq!(rig.admitted(&rig.holding(&under([slots(2)]).route("a"), seconds(60)), 2), 2);
    assert!(!rig.allows(&rig.holding(&under([slots(2)]).route("b"), seconds(60))));
}

#[test]
fn a_watched_call_keeps_its_slot_through_a_settle_until_it_is_freed() {
    let (rig, call) = (Rig::new(), under([slots(1), limit("quota", 100, "day")]));
    let watched =
        rig.with_hold(&call.cost(30), HoldTerms { id: HoldId([0; 16]), ttl: seconds(5), kind: HoldKind::Billed });
    let (id, receipt) = (watched.hold.unwrap().id, rig.receipt(&watched));
    let keep = |ttl| {
        let receipt = receipt.clone();
        rig.run(move |transaction| transaction.keep_slots(&receipt, id, ttl));
    };
    rig.after(seconds(4)).settle(id, 20);
    keep(Some(seconds(5)));
    assert_eq!(rig.after(seconds(4)).used(&call), [1, 20]);
    keep(None);
    assert_eq!(rig.used(&call), [0, 20]);
}
