//! A call is charged to all of its limits or to none.

use crate::harness::*;

#[test]
fn refusals_spend_nothing_so_an_eager_caller_gets_the_whole_rate() {
    for algorithm in ["fixed_window", "sliding_log"] {
        let (rig, call) = (Rig::new(), under([limit(algorithm, 5, "1s")]));
        for second in 0..10 {
            assert_eq!((0..10).filter(|tick| rig.at(second * 1000 + tick * 100).allows(&call)).count(), 5);
        }
    }
}

#[test]
fn a_key_that_is_refused_takes_nothing_from_its_tenant() {
    let per_key = limit("fixed_window", 10, "1m").with("name", "key").with("per", "key");
    let (rig, call) = (Rig::new(), under([limit("fixed_window", 100, "1m"), per_key]));
    assert_eq!(rig.admitted(&call.key(1), 100), 10);
    assert_eq!(rig.used(&call.key(2)), [10, 0]);
    assert_eq!(rig.admitted(&call.key(2), 100), 10);
}

#[test]
fn a_refusal_by_address_leaves_the_key_its_allowance() {
    let limits = [limit("token_bucket", 5, "1m").with("per", "key"), limit("sliding_log", 1, "1m").with("per", "ip")];
    let (rig, call) = (Rig::new(), under(limits).ip("192.0.2.7"));
    rig.spend(&call.key(2), 1);
    let verdict = rig.check(&call.key(1));
    assert_eq!(verdict.violated().map(|limit| limit.name.as_str()).collect::<Vec<_>>(), ["sliding_log"]);
    assert_eq!(verdict.limits[0].remaining, 5);
    assert_eq!([rig.used(&call.key(1)), rig.used(&call.key(1))], [[0, 1], [0, 1]]);
}

#[test]
fn simultaneous_calls_cannot_overdraw_a_budget() {
    let (rig, call) = (Rig::new(), under([limit("quota", 100, "month")]));
    assert_eq!(rig.admitted(&rig.holding(&call.cost(30), seconds(60)), 20), 3);
}

#[test]
fn simultaneous_first_calls_share_one_counter() {
    assert_eq!(Rig::new().admitted(&under([limit("quota", 1, "month")]), 8), 1);
}

#[test]
fn two_limits_that_differ_only_in_name_and_route_count_apart() {
    let on = |name| limit("fixed_window", 3, "1m").with("name", name).with("routes", [name]);
    let (rig, call) = (Rig::new(), under([on("a"), on("b")]));
    assert_eq!(["a", "b"].map(|name| rig.admitted(&call.route(name), 5)), [3, 3]);
}

#[test]
fn a_refusal_has_the_first_code_and_the_longest_wait() {
    let (rig, call) = (Rig::new(), under([limit("token_bucket", 1, "2d"), limit("quota", 1, "day")]));
    rig.spend(&call, 1);
    let verdict = rig.check(&call);
    assert_eq!(verdict.violated().count(), 2);
    assert_eq!(refusal(verdict), (Code::QuotaExceeded, Some(Span::days(2))));
}

#[test]
fn a_refusal_has_no_wait_if_any_limit_will_never_yield() {
    let (rig, call) = (Rig::new(), under([limit("token_bucket", 1, "1s"), limit("quota", 1, "lifetime")]));
    rig.spend(&call, 1);
    assert_eq!(refusal(rig.check(&call)), (Code::QuotaExceeded, None));
}

#[test]
fn a_refused_call_is_not_told_to_queue() {
    let (rig, call) = (Rig::new(), under([limit("leaky_bucket", 1, "1s").with("queue", 5), limit("quota", 1, "day")]));
    rig.spend(&call, 1);
    let verdict = rig.check(&call);
    assert_eq!((verdict.code, verdict.delay), (Code::QuotaExceeded, Span::ZERO));
}

#[test]
fn a_limit_may_refuse_with_its_own_status() {
    let (rig, call) = (Rig::new(), under([limit("token_bucket", 1, "1s").with("status", 503)]));
    let verdicts = [(); 2].map(|()| rig.check(&call)).map(|verdict| (verdict.code, verdict.status));
    assert_eq!(verdicts, [(Code::Ok, 200), (Code::RateLimitExceeded, 503)]);
}

#[test]
fn a_shadow_limit_counts_what_it_would_refuse_and_refuses_nothing() {
    let (rig, call) = (Rig::journalled(), under([limit("token_bucket", 2, "2s").with("mode", "shadow")]));
    let verdicts = rig.burst(&call, 5);
    assert!(verdicts.iter().all(|verdict| verdict.is_allowed() && verdict.violated().count() == 0));
    assert_eq!(verdicts.iter().map(|verdict| verdict.shadow_violated().count()).collect::<Vec<_>>(), [0, 0, 1, 1, 1]);
    assert_eq!(rig.tally(POINTS), Tally { quantity: 5, calls: 5, refused: 0, shadow_refused: 3 });
    assert_eq!(rig.at(1000).check(&call).shadow_violated().count(), 0);
}

#[test]
fn a_shadow_queue_delays_nothing() {
    let call = under([limit("leaky_bucket", 1, "1s").with("queue", 2).with("mode", "shadow")]);
    assert!(Rig::new().burst(&call, 5).iter().all(|verdict| verdict.is_allowed() && verdict.delay == Span::ZERO));
}

#[test]
fn each_limit_is_charged_by_its_own_meter() {
    let by = |meter| limit("fixed_window", 1000, "1m").with("name", meter).with("meter", meter);
    let (rig, call) = (Rig::new(), under([by("points"), by("requests"), by("tokens")]));
    rig.spend(&call.using("tokens", 500), 10);
    assert_eq!(rig.used(&call), [10, 1, 500]);
}

#[test]
fn a_call_that_names_no_amount_needs_some_room_and_is_charged_none() {
    let (rig, call) = (Rig::new(), under([limit("quota", 100, "day").with("meter", "tokens")]));
    rig.spend(&call.using("tokens", 99), 1);
    assert_eq!(rig.admitted(&call, 3), 3);
    rig.spend(&call.using("tokens", 1), 1);
    assert_eq!(rig.check(&call).code, Code::QuotaExceeded);
    assert!(rig.allows(&call.using("tokens", 0)));
}

#[test]
fn a_limit_with_dimensions_applies_only_to_calls_that_have_them() {
    let spec = |model| limit("quota", 100, "day").with("name", model).with("where", json!({"model": model}));
    let call =
        under([spec("large").with("meter", "tokens"), spec("small").with("meter", "tokens")]).using("tokens", 60);
    let model = |name: &str| call.but(|call| call.dimensions = [("model".into(), name.into())].into());
    let rig = Rig::new();
    assert_eq!([model("large"), model("small"), model("other"), call].map(|call| rig.admitted(&call, 3)), [1, 1, 3, 3]);
}
