//! Callers that ignore `Retry-After`, and those that must not be mistaken for them.

use proptest::prelude::*;

use crate::harness::*;

fn plan(spec: Value, tolerance: u32, steps: Value) -> Value {
    let penalties = json!({"episode": "10s", "tolerance": tolerance, "memory": "1h", "steps": steps, "max_ban": "5m"});
    json!({"limits": [spec], "penalties": penalties})
}

/// One call in 10 s, and a ban of a minute for the first heedless refusal.
fn strict_plan() -> Value {
    plan(limit("token_bucket", 1, "10s").with("per", "key"), 0, json!([{"strikes": 1, "ban": "1m"}]))
}

fn strict() -> Call {
    on_plan(strict_plan()).key(1)
}

/// Uses up the limit, and calls again a second into the wait.
fn offend(rig: &Rig, call: &Call) -> Verdict {
    while rig.allows(call) {}
    rig.after(seconds(1)).check(call)
}

fn strikes(rig: &Rig, call: &Call) -> usize {
    rig.explain(call).strikes.len()
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn a_client_that_obeys_retry_after_is_never_penalised(
        algorithm in prop::sample::select(vec!["token_bucket", "fixed_window", "sliding_window", "leaky_bucket"]),
        size in 1..6u64,
        period_ms in 1..20_000u64,
        rounds in prop::collection::vec((0..400u64, 1..6usize), 40),
    ) {
        let spec = limit(algorithm, size, &format!("{period_ms}ms"));
        let (rig, call) = (Rig::new(), on_plan(plan(spec, 0, json!([{"strikes": 1, "ban": "1m"}]))));
        for (pause_ms, parallel) in rounds {
            let verdicts = rig.after(Span::millis(pause_ms)).burst(&call, parallel);
            let wait = verdicts.iter().filter_map(|verdict| verdict.retry_after).max().unwrap_or_default();
            prop_assert_eq!(strikes(&rig, &call), 0);
            rig.after(seconds(wait.seconds_rounded_up()));
        }
    }
}

#[test]
fn a_parallel_burst_earns_nothing_until_the_grace_is_over() {
    let (rig, call) = (Rig::new(), strict());
    assert_eq!([0, 100, 250].map(|at| rig.at(at).admitted(&call, 300)), [1, 0, 0]);
    assert_eq!(strikes(&rig, &call), 0);
    assert_eq!(rig.after(Span::from_micros(1)).check(&call).code, Code::Banned);
}

#[test]
fn an_episode_earns_one_strike_once_it_exceeds_the_tolerance() {
    let (rig, call) = (Rig::new(), on_plan(plan(limit("token_bucket", 1, "1h"), 20, json!([]))));
    rig.burst(&call, 2);
    let after = |at, count| {
        rig.at(at).burst(&call, count);
        strikes(&rig, &call)
    };
    assert_eq!([after(1000, 20), after(1000, 1), after(10_999, 100), after(11_000, 21)], [0, 1, 1, 2]);
    assert_eq!([after(3_600_999, 0), after(3_601_000, 0)], [2, 1]);
}

#[test]
fn a_caller_whose_calls_mostly_pass_earns_no_strike() {
    let (rig, call) = (Rig::new(), on_plan(plan(limit("fixed_window", 10, "500ms"), 5, json!([]))));
    assert!((0..60).all(|tick| rig.at(tick * 500).admitted(&call, 14) == 10));
    assert_eq!(strikes(&rig, &call), 0);
}

#[test]
fn a_hammering_key_is_cooled_down_and_then_banned_while_its_neighbours_carry_on() {
    let steps = json!([{"strikes": 2, "cooldown": "1m"}, {"strikes": 4, "ban": "5m"}]);
    let (rig, call) = (Rig::journalled(), on_plan(plan(limit("token_bucket", 1, "5s").with("per", "key"), 20, steps)));
    let mut refusals = Vec::new();
    for tick in 0..600 {
        let verdict = rig.at(tick * 100).check(&call.key(1));
        refusals.extend((!verdict.is_allowed()).then_some((verdict.code, verdict.status)));
        assert!(tick % 50 != 0 || rig.allows(&call.key(2)));
    }
    refusals.dedup();
    assert_eq!(refusals, [(Code::RateLimitExceeded, 429), (Code::Cooldown, 429), (Code::Banned, 403)]);
    let records = rig.totals().penalties;
    assert!(records.iter().all(|record| record.subject == Subject::new(0, 1, Part::Key(1))));
    let ladder: Vec<_> = records.iter().map(|record| (record.strikes, record.penalty.kind)).collect();
    assert_eq!(ladder, [(2, PenaltyKind::Cooldown), (3, PenaltyKind::Cooldown), (4, PenaltyKind::Ban)]);
}

#[test]
fn a_ban_counts_down_and_calls_in_it_count_for_nothing() {
    let (rig, call) = (Rig::new(), strict());
    assert_eq!(refusal(offend(&rig, &call)), (Code::Banned, Some(seconds(60))));
    assert_eq!(rig.after(seconds(20)).admitted(&call, 100), 0);
    assert_eq!(refusal(rig.check(&call)), (Code::Banned, Some(seconds(40))));
    assert_eq!((strikes(&rig, &call), rig.used(&call)), (1, vec![0]));
    assert!(rig.after(seconds(40)).allows(&call));
}

#[test]
fn a_penalty_waits_for_the_limit_if_that_takes_longer() {
    let call = on_plan(plan(limit("token_bucket", 1, "1h"), 0, json!([{"strikes": 1, "cooldown": "1m"}])));
    let rig = Rig::new();
    assert_eq!(refusal(offend(&rig, &call)), (Code::Cooldown, Some(seconds(3599))));
    assert!(rig.after(seconds(3599)).allows(&call));
}

#[test]
fn bans_double_up_to_the_longest_and_start_over_after_thirty_days() {
    let (rig, call) = (Rig::new(), strict());
    let bans = [0, 1, 1, 1, 1, 31].map(|days| offend(rig.after(Span::days(days)), &call).retry_after);
    assert_eq!(bans, [60, 120, 240, 300, 300, 60].map(|length| Some(seconds(length))));
}

#[test]
fn a_penalty_follows_a_key_through_rotation() {
    let (rig, call) = (Rig::new(), strict());
    offend(&rig, &call);
    assert_eq!(rig.check(&call.rotated(1, 2).user("ann")).code, Code::Banned);
}

#[test]
fn without_a_key_a_penalty_falls_on_the_user_or_the_address() {
    let call = on_plan(strict_plan());
    let from = |address| call.anonymous().ip(address);
    for (offender, other, name) in
        [(call.user("ann"), call.user("bob"), "ann"), (from("::ffff:192.0.2.7"), from("192.0.2.8"), "192.0.2.7")]
    {
        let rig = Rig::journalled();
        assert_eq!(offend(&rig, &offender).code, Code::Banned);
        assert!(rig.allows(&other));
        assert_eq!(rig.totals().penalties[0].caller, name);
    }
}

#[test]
fn strangers_who_share_the_overflow_bucket_are_not_punished() {
    let (rig, call) = (Rig::on(MemoryStore::new, Table::new(0)), on_plan(strict_plan()).anonymous().ip("192.0.2.7"));
    assert_eq!(offend(&rig, &call).code, Code::RateLimitExceeded);
}

#[test]
fn refusals_by_a_quota_or_a_ceiling_earn_no_strikes() {
    let with = |spec| on_plan(strict_plan().with("limits", [spec]));
    let ceiling = with(limit("quota", 9, "day")).product_limit(limit("fixed_window", 1, "1m"));
    for (call, code) in [(with(limit("quota", 1, "day")), Code::QuotaExceeded), (ceiling, Code::Overloaded)] {
        let rig = Rig::new();
        assert_eq!((offend(&rig, &call).code, strikes(&rig, &call)), (code, 0));
    }
}

#[test]
fn a_pardon_lifts_the_ban_and_forgets_it_but_gives_no_allowance() {
    let (rig, call) = (Rig::new(), strict());
    offend(&rig, &call);
    rig.run(|transaction| transaction.pardon(Subject::new(0, 1, Part::Key(1))));
    assert_eq!((rig.check(&call).code, strikes(&rig, &call)), (Code::RateLimitExceeded, 0));
    assert_eq!(offend(rig.after(seconds(9)), &call).retry_after, Some(seconds(60)));
}

#[test]
fn a_ban_can_be_restored_from_the_journal() {
    let (lost, call) = (Rig::journalled(), strict());
    offend(&lost, &call);
    let (rig, record) = (Rig::new(), lost.totals().penalties.remove(0));
    rig.run(move |transaction| transaction.restore_penalty(record.subject, record.penalty));
    assert_eq!(refusal(rig.at(21_000).check(&call)), (Code::Banned, Some(seconds(40))));
}

fn reputable() -> Call {
    let reputation = json!({"new": 1, "trusted": 1, "floor": 0.2, "mature_after": "1d", "recover_after": "40d"});
    on_plan(plan(limit("token_bucket", 1, "10s"), 0, json!([])).with("reputation", reputation)).key(1)
}

#[test]
fn a_strike_lowers_the_whole_tenants_reputation_until_time_heals_it() {
    let (rig, call) = (Rig::new(), reputable());
    offend(&rig, &call);
    assert_eq!(rig.explain(&call).reputation_recovers_at, Some(rig.clock.now() + Span::days(10)));
    let factors = [0, 5, 5].map(|days| rig.after(Span::days(days)).explain(&call.key(2)).reputation_factor);
    assert_eq!(factors, [80, 90, 100].map(Factor::percent));
}

#[test]
fn reputation_stops_at_its_floor_and_a_pardon_restores_it() {
    let (rig, call) = (Rig::new(), reputable());
    for _ in 0..80 {
        offend(rig.after(seconds(10)), &call);
    }
    assert!((Factor::percent(20)..Factor::percent(21)).contains(&rig.explain(&call).reputation_factor));
    rig.run(|transaction| transaction.pardon(Subject::new(0, 1, Part::Whole)));
    assert_eq!(rig.explain(&call).reputation_factor, Factor::ONE);
}

#[test]
fn a_client_that_waits_the_exact_milliseconds_earns_no_strike() {
    let spec = limit("token_bucket", 100, "1s");
    let (rig, call) = (Rig::new(), on_plan(plan(spec, 20, json!([{"strikes": 1, "ban": "1m"}]))));
    for _ in 0..4000 {
        rig.after(rig.check(&call).retry_after.unwrap_or_default());
    }
    assert_eq!(strikes(&rig, &call), 0);
}

#[test]
fn naming_another_user_does_not_shed_a_ban() {
    let rig = Rig::new();
    let claiming = |user: &str| Call { user: Some(user.into()), user_is_claimed: true, ..on_plan(strict_plan()) };
    assert_eq!(offend(&rig, &claiming("a")).code, Code::Banned);
    assert_eq!(rig.check(&claiming("b")).code, Code::Banned);
}
