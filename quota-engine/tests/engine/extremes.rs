//! The ends of every range.

use proptest::prelude::*;
use proptest::sample::select;

use crate::harness::*;

fn extreme_limits() -> Vec<Value> {
    let mut limits = Vec::new();
    for size in [1, MAX_QUANTITY] {
        for period in ["1ms", "3660d"] {
            let rate = |algorithm| limit(algorithm, size, period);
            for burst in [1, MAX_QUANTITY] {
                limits.push(rate("token_bucket").with("burst", burst));
                limits.push(rate("token_bucket").with("burst", burst).with("refill", "interval"));
                limits.push(rate("leaky_bucket").with("queue", burst - 1));
            }
            limits.extend([rate("fixed_window"), rate("fixed_window").with("start", "first_request")]);
            limits.extend([rate("sliding_window"), rate("sliding_window").with("segments", 1000)]);
            limits.push(limit("sliding_log", size.min(10_000), period));
        }
        limits.extend(["day", "billing", "lifetime"].map(|period| limit("quota", size, period)));
        limits.push(slots(size.min(10_000)));
    }
    limits
}

fn scaled_by(spec: &Value, factor: u64) -> Call {
    let reputation = json!({"new": factor, "trusted": factor, "floor": 0, "mature_after": "3660d"});
    on_plan(json!({"limits": [spec], "adaptive": {"curve": [[0, factor]]}, "reputation": reputation})).load(1.0)
}

#[test]
fn every_extreme_limit_admits_its_whole_capacity_at_any_factor() {
    for spec in extreme_limits() {
        for factor in [0, 1, 100] {
            let (rig, call) = (Rig::new(), scaled_by(&spec, factor));
            let capacity = call.policy.limits[0].rule.capacity;
            assert!(rig.allows(&call.cost(capacity)), "{spec} at factor {factor}");
            if factor <= 1 && spec["algorithm"] != "concurrency" {
                assert!(!rig.allows(&call), "{spec} at factor {factor}");
            }
        }
    }
}

#[test]
fn thousands_of_huge_settles_never_wrap_round_into_allowance() {
    for algorithm in ["token_bucket", "fixed_window", "sliding_window", "sliding_log", "leaky_bucket", "quota"] {
        let (rig, call) =
            (Rig::new(), under([limit(algorithm, 1, if algorithm == "quota" { "day" } else { "3660d" })]));
        let receipt = rig.receipt(&call.cost(0));
        // 2,048 of these would wrap 64 bits.
        rig.run(move |transaction| (0..2050).for_each(|_| transaction.amend(&receipt, &settled(POINTS, MAX_QUANTITY))));
        assert_eq!(rig.used(&call), [u64::MAX], "{algorithm}");
        assert!(!rig.after(seconds(1)).allows(&call), "{algorithm}");
    }
}

#[test]
fn a_settle_beyond_the_largest_quantity_is_no_refund() {
    for amount in [1 << 63, u64::MAX] {
        let (rig, call) = (Rig::new(), under([limit("fixed_window", 10, "1m")]));
        rig.settle(rig.hold(&call.cost(5), seconds(9)), amount);
        assert_eq!(rig.left(&call), 0);
    }
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn verdicts_stay_coherent_at_the_extremes(
        spec in select(extreme_limits()),
        steps in prop::collection::vec((
            select(vec![Span::ZERO, Span::from_micros(1), Span::millis(1), Span::days(3660)]),
            select(vec![0, 1, 100]),
            select(vec![0, 1, MAX_QUANTITY]),
            select(vec![0, 1, MAX_QUANTITY]),
        ), 1..12),
    ) {
        let rig = Rig::new();
        for (gap, factor, cost, real) in steps {
            let call = scaled_by(&spec, factor).cost(cost);
            let before = rig.used(&call);
            let verdict = rig.check(&rig.holding(&call, Span::days(3660)));
            let standing = &verdict.limits[0];
            prop_assert!((1..=MAX_QUANTITY).contains(&standing.capacity) && standing.remaining <= standing.capacity);
            prop_assert_eq!(verdict.hold.is_some(), verdict.is_allowed());
            if !verdict.is_allowed() {
                prop_assert_eq!(rig.used(&call), before);
                let sound = |wait: Span| (1..=MAX_QUANTITY).contains(&wait.millis_rounded_up());
                prop_assert!(verdict.retry_after.is_none_or(sound));
            }
            rig.after(gap);
            if let Some(id) = verdict.hold {
                prop_assert_eq!(rig.settle(id, real).usage.points, real);
            }
        }
    }
}
