//! Limits that follow load and reputation.

use crate::harness::*;

fn adaptive(spec: Value) -> Call {
    on_plan(json!({"limits": [spec], "adaptive": {"curve": [[0.0, 1.2], [0.6, 1.0], [1.0, 0.5]]}}))
}

fn scaled(spec: Value, load_factor: f64, reputation: f64) -> Call {
    let reputation = json!({"new": reputation, "trusted": reputation, "floor": 0, "mature_after": "1d"});
    on_plan(json!({"limits": [spec], "adaptive": {"curve": [[0, load_factor]]}, "reputation": reputation})).load(0.5)
}

fn shedding(limits: Value) -> Call {
    on_plan(json!({"limits": limits, "adaptive": {"shed_above": 0.8}}))
}

#[test]
fn the_curve_is_linear_between_its_points_and_idle_without_a_signal() {
    let call = adaptive(limit("token_bucket", 100, "1h"));
    let admitted = [0.0, 0.3, 0.6, 0.8, 1.0].map(|load| Rig::new().admitted(&call.load(load), 130));
    assert_eq!(admitted, [120, 110, 100, 75, 50]);
    assert_eq!(Rig::new().admitted(&call, 130), 100);
}

#[test]
fn a_limit_stops_at_the_bottom_of_the_curve_and_is_back_when_the_load_is_gone() {
    let plan = json!({"limits": [limit("fixed_window", 100, "1s")], "adaptive": {"curve": [[0.5, 1], [0.9, 0.05]]}});
    let (rig, call) = (Rig::new(), on_plan(plan));
    assert!((0..60).all(|second| rig.at(second * 1000).admitted(&call.load(1.0), 8) == 5));
    assert_eq!(rig.at(60_000).admitted(&call.load(0.1), 110), 100);
}

#[test]
fn a_refusal_is_overloaded_only_if_the_load_caused_it() {
    let (rig, call) = (Rig::new(), adaptive(limit("fixed_window", 100, "1m")));
    rig.spend(&call, 50);
    let verdict = rig.check(&call.load(1.0));
    assert_eq!((verdict.code, verdict.status, verdict.retry_after), (Code::Overloaded, 503, Some(seconds(60))));
    rig.spend(&call, 50);
    assert_eq!(rig.check(&call.load(1.0)).code, Code::RateLimitExceeded);
}

#[test]
fn swings_of_load_give_no_fresh_allowance() {
    let (rig, call) = (Rig::new(), adaptive(limit("token_bucket", 100, "1h")));
    assert_eq!([1.0, 0.6, 1.0, 0.6].map(|load| rig.admitted(&call.load(load), 200)), [50, 50, 0, 0]);
}

#[test]
fn factors_are_exact_decimals_and_the_product_is_rounded_down_once() {
    for (size, load, reputation, effective) in
        [(100, 0.29, 1.0, 29), (100, 1.15, 1.0, 115), (3, 0.5, 2.0, 3), (9, 0.0, 1.0, 1)]
    {
        assert_eq!(Rig::new().left(&scaled(limit("fixed_window", size, "1m"), load, reputation)), effective);
    }
}

#[test]
fn a_call_is_too_costly_by_the_written_limit_whatever_the_factor() {
    let spec = limit("token_bucket", 100, "1h");
    assert_eq!(Rig::new().admitted(&scaled(spec.clone(), 0.1, 1.0).cost(100), 2), 1);
    assert_eq!(Rig::new().check(&scaled(spec, 2.0, 1.0).cost(101)).code, Code::CostTooHigh);
}

#[test]
fn factors_touch_neither_quotas_nor_product_limits() {
    let call = scaled(limit("quota", 100, "day"), 0.5, 0.5).product_limit(limit("fixed_window", 100, "1m"));
    assert_eq!(Rig::new().admitted(&call, 101), 100);
}

#[test]
fn the_share_that_is_shed_rises_from_none_to_all() {
    let (rig, call) = (Rig::new(), shedding(json!([])));
    let lots = || (0..100).map(|index| u32::MAX / 100 * index + u32::MAX / 200).chain([0, u32::MAX]);
    let shed = |load| lots().filter(|&lot| !rig.allows(&Call { lot, ..call.load(load) })).count();
    assert_eq!([0.5, 0.8, 0.85, 0.9, 1.0].map(shed), [0, 0, 26, 51, 102]);
}

#[test]
fn a_shed_call_spends_nothing_and_is_told_to_retry() {
    let (rig, call) = (Rig::new(), shedding(json!([limit("quota", 10, "day")])));
    assert_eq!(refusal(rig.check(&call.load(1.0))), (Code::Overloaded, Some(seconds(1))));
    assert_eq!(rig.used(&call), [0]);
}

#[test]
fn a_clean_tenant_earns_trust_with_age_and_an_anonymous_caller_does_not() {
    let reputation = json!({"new": 1.0, "trusted": 1.5, "floor": 0.5, "mature_after": "90d"});
    let call = on_plan(json!({"limits": [limit("fixed_window", 300, "1m")], "reputation": reputation}));
    let rig = Rig::new();
    assert_eq!([0, 30, 60, 90, 900].map(|days| rig.at(days * 86_400_000).left(&call)), [300, 350, 400, 450, 450]);
    assert_eq!(rig.left(&call.anonymous().ip("192.0.2.7")), 300);
}

#[test]
fn settings_that_make_no_sense_are_refused_by_their_field() {
    let penalties = |steps| json!({"episode": "1s", "tolerance": 1, "memory": "1h", "steps": steps, "max_ban": "1h"});
    for (section, value, field) in [
        ("adaptive", json!({}), "curve"),
        ("adaptive", json!({"curve": [[0.5, 1], [0.5, 2]]}), "curve"),
        ("adaptive", json!({"shed_above": 1}), "shed_above"),
        ("reputation", json!({"new": 1, "trusted": 2, "floor": 1.5, "mature_after": "1d"}), "floor"),
        ("penalties", penalties(json!([{"strikes": 1}])), "steps[0]"),
        ("penalties", penalties(json!([{"strikes": 1, "ban": "2h"}])), "steps[0]"),
    ] {
        assert_eq!(policy(&json!({"limits": [], section: value})).unwrap_err().field, format!("{section}.{field}"));
    }
}
