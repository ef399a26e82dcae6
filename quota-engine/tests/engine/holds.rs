//! Reserving an amount, and putting it right afterwards.

use crate::harness::*;

/// A rate limit, a quota and slots, so that `used` shows all three.
fn metered() -> Call {
    under([limit("fixed_window", 100, "1h"), limit("quota", 100, "day"), slots(5)])
}

fn extend(rig: &Rig, id: HoldId, ttl: Option<Span>) -> HoldView {
    rig.run(move |transaction| transaction.extend_hold(0, id, ttl)).unwrap()
}

#[test]
fn a_hold_reserves_its_cost_and_bills_nothing_yet() {
    let (rig, call) = (Rig::journalled(), metered());
    rig.hold(&call.cost(30), seconds(60));
    assert_eq!(rig.used(&call), [30, 30, 1]);
    assert_eq!(rig.explain(&call).limits[1].held, 30);
    assert_eq!(rig.tally(POINTS), Tally::default());
}

#[test]
fn a_settle_records_the_real_amount_below_or_above_the_hold() {
    for real in [0, 12, 30, 250] {
        let (rig, call) = (Rig::journalled(), metered());
        let view = rig.settle(rig.hold(&call.cost(30), seconds(60)), real);
        assert_eq!((view.status, view.usage.points), (HoldStatus::Settled, real));
        assert_eq!(rig.used(&call), [real, real, 0]);
        assert_eq!(rig.tally(POINTS), Tally { quantity: real.into(), calls: 1, ..Tally::default() });
    }
}

#[test]
fn a_settle_corrects_every_kind_of_rate_limit() {
    let rate = |algorithm| limit(algorithm, 100, "3000d");
    for spec in [
        rate("token_bucket"),
        rate("token_bucket").with("refill", "interval"),
        rate("fixed_window").with("start", "first_request"),
        rate("sliding_window"),
        rate("sliding_window").with("segments", 4),
        rate("sliding_log"),
        rate("leaky_bucket"),
    ] {
        for (held, real) in [(30, 12), (30, 250), (0, 7)] {
            let (rig, call) = (Rig::new(), under([spec.clone()]));
            let id = rig.hold(&call.cost(held), seconds(60));
            rig.at(1000).settle(id, real);
            assert_eq!(rig.used(&call), [real], "{spec}");
        }
    }
}

#[test]
fn small_settles_give_back_the_rest_of_each_reservation() {
    let (rig, call) = (Rig::new(), under([limit("quota", 1000, "month")]));
    for _ in 0..10 {
        rig.settle(rig.hold(&call.cost(100), seconds(60)), 5);
    }
    assert_eq!(rig.left(&call), 950);
}

#[test]
fn a_release_returns_quota_and_slots_but_not_rate_allowance() {
    let (rig, call) = (Rig::journalled(), metered());
    let id = rig.hold(&call.cost(30), seconds(60));
    for _ in 0..2 {
        assert_eq!(rig.release(id).status, HoldStatus::Released);
        assert_eq!(rig.used(&call), [30, 0, 0]);
    }
    assert_eq!(rig.tally(POINTS), Tally::default());
}

#[test]
fn expiry_returns_quota_and_slots_but_not_rate_allowance() {
    let (rig, call) = (Rig::new(), metered());
    let id = rig.hold(&call.cost(30), seconds(60));
    assert_eq!([59_999, 60_000].map(|at| rig.at(at).used(&call)), [[30, 30, 1], [30, 0, 0]]);
    assert_eq!(rig.run(move |transaction| transaction.hold(0, id)).unwrap().status, HoldStatus::Expired);
}

#[test]
fn a_quota_that_is_only_held_says_when_the_hold_lapses() {
    let (rig, call) = (Rig::new(), under([limit("quota", 100, "day")]));
    rig.hold(&call.cost(50), seconds(60));
    rig.hold(&call.cost(50), seconds(20));
    assert_eq!([50, 51].map(|cost| rig.check(&call.cost(cost)).retry_after), [Some(seconds(20)), Some(seconds(60))]);
}

#[test]
fn extending_renews_a_hold_from_now() {
    let (rig, call) = (Rig::new(), metered());
    let id = rig.hold(&call.cost(30), seconds(60));
    assert_eq!(extend(rig.at(50_000), id, None).expires_at, START + seconds(110));
    assert_eq!(extend(&rig, id, Some(seconds(100))).expires_at, START + seconds(150));
    assert_eq!([149_999, 150_000].map(|at| rig.at(at).used(&call)), [[30, 30, 1], [30, 0, 0]]);
}

#[test]
fn a_lapsed_hold_cannot_be_extended() {
    let (rig, call) = (Rig::new(), metered());
    let id = rig.hold(&call.cost(30), seconds(60));
    assert_eq!(extend(rig.at(60_000), id, None).status, HoldStatus::Expired);
    assert_eq!(rig.used(&call), [30, 0, 0]);
}

#[test]
fn a_settle_after_expiry_or_release_is_still_recorded() {
    let (rig, call) = (Rig::journalled(), metered());
    let (lapsed, released) = (rig.hold(&call.cost(30), seconds(1)), rig.hold_billed(&call.cost(30), seconds(60)));
    rig.release(released);
    rig.at(2000).sweep();
    rig.settle(lapsed, 10);
    rig.settle(released, 5);
    assert_eq!(rig.used(&call), [15, 15, 1], "a billed hold's slot is its watcher's to free");
    assert_eq!(rig.tally(POINTS), Tally { quantity: 15, calls: 2, ..Tally::default() });
}

#[test]
fn only_the_first_settle_counts() {
    let (rig, call) = (Rig::journalled(), metered());
    let id = rig.hold(&call.cost(30), seconds(60));
    let first = rig.settle(id, 12);
    assert_eq!(vec![rig.settle(id, 12), rig.settle(id, 99), rig.release(id), extend(&rig, id, None)], vec![first; 4]);
    assert_eq!((rig.used(&call), rig.tally(POINTS).quantity), (vec![12, 12, 0], 12));
}

#[test]
fn a_settle_belongs_to_the_window_and_period_that_admitted_the_call() {
    for real in [0, 90] {
        let (rig, call) = (Rig::journalled(), metered());
        let id = rig.at_time("2027-01-31T23:59:50Z").hold(&call.cost(30), seconds(60));
        rig.after(seconds(20)).spend(&call, 40);
        rig.settle(id, real);
        assert_eq!(rig.used(&call), [40, 40, 0]);
        let january =
            rig.totals().usage.into_iter().find(|((source, _), _)| source.starts_at < time("2027-02-01T00:00:00Z"));
        assert_eq!(january.unwrap().1.quantity, real.into());
    }
}

#[test]
fn a_refund_does_not_return_tokens_that_have_refilled_already() {
    let (rig, call) = (Rig::new(), under([limit("token_bucket", 100, "100s")]));
    let id = rig.hold(&call.cost(100), seconds(600));
    rig.at(60_000).spend(&call, 60);
    rig.settle(id, 0);
    assert_eq!(rig.used(&call), [60]);
}

#[test]
fn a_hold_billed_upfront_stands_if_nobody_ends_it() {
    let (rig, call) = (Rig::journalled(), metered());
    rig.hold_billed(&call.cost(30), seconds(60));
    assert_eq!(rig.at(60_000).used(&call), [30, 30, 0]);
    assert_eq!(rig.tally(POINTS), Tally { quantity: 30, calls: 1, ..Tally::default() });
}

#[test]
fn ending_a_hold_billed_upfront_replaces_its_estimate() {
    let (rig, call) = (Rig::journalled(), metered());
    rig.settle(rig.hold_billed(&call.cost(30), seconds(60)), 12);
    rig.release(rig.hold_billed(&call.cost(30), seconds(60)));
    assert_eq!(rig.used(&call), [42, 12, 2], "the slots are their watchers' to free");
    assert_eq!(rig.tally(POINTS), Tally { quantity: 12, calls: 1, ..Tally::default() });
}

#[test]
fn a_settle_may_name_a_meter_that_the_hold_did_not() {
    let tokens = limit("quota", 1000, "day").with("name", "tokens").with("meter", "tokens");
    let (rig, call) = (Rig::journalled(), under([limit("quota", 100, "day"), tokens]));
    rig.end(rig.hold(&call.cost(3), seconds(60)), settled("tokens", 900));
    assert_eq!(rig.used(&call), [3, 900]);
    assert_eq!([POINTS, "tokens"].map(|meter| rig.tally(meter).quantity), [3, 900]);
}

#[test]
fn a_hold_is_unknown_to_other_products_and_a_week_after_it_lapses() {
    let rig = Rig::new();
    let id = rig.hold(&metered(), seconds(60));
    assert_eq!(rig.run(move |transaction| transaction.end_hold(7, id, &Ending::Released)), None);
    let known = |rig: &Rig| rig.run(move |transaction| transaction.hold(0, id)).is_some();
    assert_eq!([known(rig.after(Span::days(7))), known(rig.after(seconds(60)))], [true, false]);
}

#[test]
fn a_call_without_a_hold_can_be_amended_by_its_receipt() {
    for (ending, used, billed) in [(settled(POINTS, 42), [42, 42, 0], 42), (Ending::Released, [10, 0, 0], 0)] {
        let (rig, call) = (Rig::journalled(), metered());
        let receipt = rig.receipt(&call.cost(10));
        rig.run(move |transaction| transaction.amend(&receipt, &ending));
        assert_eq!((rig.used(&call), rig.tally(POINTS).quantity), (used.to_vec(), billed));
    }
}

#[test]
fn responses_share_a_bandwidth_limit_and_are_paced_rather_than_refused() {
    let (rig, call) = (Rig::new(), under([limit("bandwidth", 1000, "1s")]));
    assert_eq!(rig.receipt(&call).pace_step(), Some(100));
    let send = |rig: &Rig, bytes| {
        let receipt = rig.receipt(&call);
        rig.run(move |transaction| transaction.pace(&receipt, bytes))
    };
    assert_eq!([500, 2000, 500].map(|bytes| send(&rig, bytes)), [0, 500, 2500].map(Span::millis));
    assert_eq!(send(rig.at(3000), 1), Span::ZERO);
}

#[test]
fn a_shadow_bandwidth_limit_paces_nothing() {
    let call = under([limit("bandwidth", 1000, "1s").with("mode", "shadow")]);
    assert_eq!(Rig::new().receipt(&call).pace_step(), None);
}

#[test]
fn a_hold_from_before_a_plan_change_does_not_bring_the_old_period_back() {
    let (rig, log) = (Rig::new(), |period| under([limit("sliding_log", 10, period)]));
    let [extended, released, settled] = [(); 3].map(|()| rig.hold(&log("1s"), seconds(60)));
    rig.spend(&log("1h"), 7);
    extend(rig.at(5000), extended, None);
    rig.release(released);
    rig.settle(settled, 1);
    assert_eq!(rig.used(&log("1h")), [10]);
}
