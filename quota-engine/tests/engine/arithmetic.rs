//! What holds for every algorithm: waits, validation and clocks that misbehave.

use crate::harness::*;

const RATE_LIMITS: [&str; 5] = ["token_bucket", "fixed_window", "sliding_window", "sliding_log", "leaky_bucket"];

#[test]
fn a_limit_of_one_passes_exactly_one() {
    for algorithm in RATE_LIMITS {
        let (rig, call) = (Rig::new(), under([limit(algorithm, 1, "10s")]));
        assert_eq!([rig.allows(&call), rig.allows(&call)], [true, false], "{algorithm}");
    }
}

#[test]
fn a_bucket_admits_its_burst_on_top_of_its_rate_and_a_log_does_not() {
    let saturate = |algorithm| {
        let (rig, call) = (Rig::new(), under([limit(algorithm, 60, "1m")]));
        rig.admitted(&call, 100) + (1..120).map(|tick| rig.at(tick * 500).admitted(&call, 2)).sum::<usize>()
    };
    assert_eq!(["token_bucket", "sliding_log"].map(saturate), [119, 60]);
}

#[test]
fn a_call_that_can_never_fit_has_no_wait_and_spends_nothing() {
    for algorithm in RATE_LIMITS {
        let (rig, call) = (Rig::new(), under([limit(algorithm, 10, "1s")]));
        for cost in [11, 1 << 63, u64::MAX] {
            assert_eq!(refusal(rig.check(&call.cost(cost))), (Code::CostTooHigh, None), "{algorithm}");
        }
        assert_eq!(rig.used(&call), [0]);
    }
}

#[test]
fn the_wait_shrinks_as_time_passes() {
    let (rig, call) = (Rig::new(), under([limit("token_bucket", 1, "10s")]));
    rig.spend(&call, 1);
    assert_eq!(refusal(rig.at(3000).check(&call)), (Code::RateLimitExceeded, Some(seconds(7))));
}

#[test]
fn a_wait_in_seconds_is_rounded_up_so_that_the_retry_passes() {
    for (period, whole_seconds) in [("300ms", 1), ("10200ms", 11)] {
        let (rig, call) = (Rig::new(), under([limit("token_bucket", 1, period)]));
        rig.spend(&call, 1);
        assert_eq!(rig.check(&call).retry_after.unwrap().seconds_rounded_up(), whole_seconds);
        assert!(rig.after(seconds(whole_seconds)).allows(&call));
    }
}

#[test]
fn a_limit_that_makes_no_sense_is_refused_by_its_field() {
    let bucket = || limit("token_bucket", 1, "1s");
    for (spec, field) in [
        (bucket().with("limit", 0), "limit"),
        (bucket().with("limit", MAX_QUANTITY + 1), "limit"),
        (bucket().with("burst", 0), "burst"),
        (bucket().with("period", "0s"), "period"),
        (bucket().with("period", "3661d"), "period"),
        (bucket().with("period", "1month"), "period"),
        (bucket().with("queue", 1), "queue"),
        (bucket().with("per", "product"), "per"),
        (bucket().with("status", 200), "status"),
        (bucket().with("name", "two words"), "name"),
        (bucket().with("routes", json!([])), "routes"),
        (limit("sliding_window", 1, "1s").with("segments", 0), "segments"),
        (limit("sliding_log", 10_001, "1s"), "limit"),
        (limit("quota", 1, "30d"), "period"),
    ] {
        assert_eq!(policy(&json!({"limits": [spec]})).unwrap_err().field, format!("limits[0].{field}"));
    }
    assert_eq!(policy(&json!({"limits": [bucket(), bucket()]})).unwrap_err().field, "limits[1].name");
}

#[test]
fn a_misspelt_field_does_not_pass_as_no_setting() {
    let error = serde_json::from_value::<LimitSpec>(limit("token_bucket", 1, "1s").with("brust", 5)).unwrap_err();
    assert!(error.to_string().contains("brust"));
}

#[test]
fn a_clock_that_steps_back_and_forth_gives_no_allowance() {
    for algorithm in RATE_LIMITS {
        let (rig, call) = (Rig::new(), under([limit(algorithm, 5, "1s")]));
        rig.at(10_000).spend(&call, 5);
        assert_eq!([9000, 10_000].map(|at| rig.at(at).admitted(&call, 5)), [0, 0], "{algorithm}");
    }
}

#[test]
fn two_clocks_that_disagree_do_not_refill_the_same_time_twice() {
    let (rig, call) = (Rig::new(), under([limit("token_bucket", 100, "1s")]));
    let at = |tick: u64| tick * 100 + if tick.is_multiple_of(2) { 2000 } else { 0 };
    assert_eq!(rig.at(at(0)).admitted(&call, 150), 100);
    assert_eq!((1..=100).map(|tick| rig.at(at(tick)).admitted(&call, 25)).sum::<usize>(), 1000);
}
