//! Overrides, grants, resets and explanations.

use crate::harness::*;

#[test]
fn an_override_replaces_only_the_values_that_it_names() {
    let bucket = limit("token_bucket", 10, "1s");
    for (spec, values, sizes) in [
        (bucket.clone(), json!({"limit": 50}), (50, 50)),
        (bucket.clone().with("burst", 20), json!({"limit": 50}), (50, 20)),
        (bucket, json!({"burst": 3}), (10, 3)),
        (limit("leaky_bucket", 10, "1s"), json!({"queue": 4}), (10, 5)),
    ] {
        let (rig, call) = (Rig::new(), under([spec.with("name", "rate")]).overriding(json!({"rate": values})));
        let rule = rig.explain(&call).limits[0].effective;
        assert_eq!((rule.limit, rule.capacity), sizes);
        assert_eq!(rig.admitted(&call, 60) as u64, sizes.1);
    }
}

#[test]
fn overrides_and_grants_do_not_reach_a_product_limit_of_the_same_name() {
    let call = under([]).product_limit(limit("fixed_window", 2, "1m"));
    let call = call.overriding(json!({"fixed_window": {"limit": 9}})).granted("fixed_window", 9, Timestamp::NEVER);
    assert_eq!(Rig::new().admitted(&call, 20), 2);
}

#[test]
fn a_grant_lets_an_exhausted_tenant_use_exactly_that_much_more() {
    let (rig, call) = (Rig::new(), under([limit("quota", 100, "month")]));
    assert_eq!(rig.admitted(&call, 101), 100);
    assert_eq!(rig.admitted(&call.granted("quota", 10, Timestamp::NEVER), 20), 10);
}

#[test]
fn grants_add_up_and_lapse_one_by_one() {
    let call = under([limit("quota", 100, "month")]).granted("quota", 10, START + seconds(1));
    let (rig, call) = (Rig::new(), call.granted("quota", 5, START + seconds(2)).granted("other", 7, Timestamp::NEVER));
    assert_eq!([999, 1000, 2000].map(|at| rig.at(at).left(&call)), [115, 105, 100]);
}

#[test]
fn a_reset_restores_one_limit_and_leaves_the_usage_on_record() {
    let (rig, call) = (Rig::journalled(), under([limit("quota", 10, "month"), limit("token_bucket", 50, "1h")]));
    rig.spend(&call, 10);
    let caller = call.clone();
    rig.run(move |transaction| transaction.reset(&caller, &caller.policy.limits[0]));
    assert_eq!(rig.used(&call), [0, 10]);
    assert_eq!((rig.tally(POINTS).quantity, rig.totals().quotas.values().sum::<i128>()), (10, 0));
}

#[test]
fn an_explanation_shows_each_step_from_the_written_limit_to_the_effective_one() {
    let call = on_plan(json!({
        "limits": [limit("fixed_window", 10, "1m").with("routes", ["search"])],
        "adaptive": {"curve": [[1, 0.5]]},
        "reputation": {"new": 1.5, "trusted": 1.5, "floor": 1, "mature_after": "1d"},
    }));
    let call = call.overriding(json!({"fixed_window": {"limit": 80}})).granted("fixed_window", 20, Timestamp::NEVER);
    let (rig, call) = (Rig::new(), call.load(1.0));
    rig.spend(&call.route("search"), 7);

    let explanation = rig.at(15_000).explain(&call);
    assert_eq!((explanation.load_factor, explanation.reputation_factor), (Factor::percent(50), Factor::percent(150)));
    let limit = &explanation.limits[0];
    assert_eq!((limit.overridden.unwrap().limit, limit.granted), (Some(80), 20));
    assert_eq!((limit.base.limit, limit.effective.limit, limit.used, limit.reset), (100, 75, 7, Some(seconds(45))));
}
