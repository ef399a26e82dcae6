//! Fixed and sliding windows, including the results that APISIX gives.

use crate::harness::*;

fn from_first_request(count: u64) -> Value {
    limit("fixed_window", count, "60s").with("start", "first_request")
}

fn outcome(verdict: Verdict) -> (bool, u64) {
    (verdict.is_allowed(), verdict.limits[0].remaining)
}

#[test]
fn remaining_counts_down_and_stays_at_zero() {
    let (rig, call) = (Rig::new(), under([from_first_request(3)]));
    let outcomes = [(); 6].map(|()| outcome(rig.check(&call)));
    assert_eq!(outcomes, [(true, 2), (true, 1), (true, 0), (false, 0), (false, 0), (false, 0)]);
    let (rig, call) = (Rig::new(), under([from_first_request(2)]));
    assert_eq!([0, 1000, 2000].map(|at| outcome(rig.at(at).check(&call))), [(true, 1), (true, 0), (false, 0)]);
}

#[test]
fn routes_that_share_a_limit_share_its_window() {
    let (rig, call) = (Rig::new(), under([from_first_request(2).with("routes", ["a", "b"])]));
    assert_eq!(["a", "b", "a", "b", "c"].map(|name| rig.allows(&call.route(name))), [true, true, false, false, true]);
}

#[test]
fn a_call_takes_its_cost_from_the_window() {
    let (rig, call) = (Rig::new(), under([from_first_request(10)]).cost(2));
    let outcomes = [(); 7].map(|()| outcome(rig.check(&call)));
    assert_eq!(outcomes, [(true, 8), (true, 6), (true, 4), (true, 2), (true, 0), (false, 0), (false, 0)]);
}

#[test]
fn a_free_call_passes_even_a_full_window() {
    let (rig, call) = (Rig::new(), under([from_first_request(5)]));
    let outcomes = [0, 0, 2, 0, 3, 0, 1].map(|cost| outcome(rig.check(&call.cost(cost))));
    assert_eq!(outcomes, [(true, 5), (true, 5), (true, 3), (true, 3), (true, 0), (true, 0), (false, 0)]);
}

#[test]
fn reset_counts_down_to_the_end_of_the_window_that_the_first_call_opened() {
    let (rig, call) = (Rig::new(), under([from_first_request(3)]));
    let seen = [0, 1, 2, 3, 59, 61].map(|at| {
        let verdict = rig.at(17_000 + at * 1000).check(&call);
        (verdict.status, verdict.limits[0].remaining, verdict.limits[0].reset.unwrap().seconds_rounded_up())
    });
    assert_eq!(seen, [(200, 2, 60), (200, 1, 59), (200, 0, 58), (429, 0, 57), (429, 0, 1), (200, 2, 60)]);
}

#[test]
fn a_refusal_waits_for_the_rest_of_the_window() {
    let (rig, call) = (Rig::new(), under([limit("fixed_window", 2, "60s")]));
    rig.spend(&call, 2);
    assert_eq!(rig.at(15_000).check(&call).limits[0].reset, Some(seconds(45)));
    assert_eq!(rig.at(30_000).check(&call).retry_after, Some(seconds(30)));
}

#[test]
fn refusals_in_one_window_take_nothing_from_the_next() {
    let (rig, call) = (Rig::new(), under([limit("fixed_window", 4, "1s")]));
    assert_eq!([(0, 6), (1000, 4), (2000, 7)].map(|(at, count)| rig.at(at).admitted(&call, count)), [4, 4, 4]);
}

#[test]
fn the_previous_window_weighs_by_its_overlap() {
    let (rig, call) = (Rig::new(), under([limit("sliding_window", 100, "60s")]));
    rig.at(59_000).spend(&call, 100);
    assert_eq!([60, 75, 90, 120].map(|at| rig.at(at * 1000).left(&call)), [0, 25, 50, 100]);
}

#[test]
fn a_window_that_gains_or_loses_segments_keeps_its_use() {
    let (rig, weighted) = (Rig::new(), limit("sliding_window", 10, "60s"));
    let (segmented, weighted) = (under([weighted.clone().with("segments", 6)]), under([weighted]));
    rig.spend(&weighted, 4);
    rig.at(1000).spend(&segmented, 3);
    assert_eq!(rig.at(2000).admitted(&weighted, 10), 3);
}
