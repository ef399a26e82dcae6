//! Quotas, the calendar that they follow, and plans that change under a caller.

use chrono_tz::{America, Tz};

use crate::harness::*;

fn calendar(zone: Tz, anchor: &str, months: u8) -> Calendar {
    Calendar { zone, anchor: time(anchor), months }
}

#[test]
fn a_month_ends_with_the_calendar_and_needs_no_job() {
    let (rig, call) = (Rig::new(), under([limit("quota", 100, "month")]));
    rig.spend(&call, 100);
    rig.at_time("2027-01-31T23:59:59Z").sweep();
    assert_eq!(refusal(rig.check(&call)), (Code::QuotaExceeded, Some(seconds(1))));
    assert_eq!(rig.after(seconds(1)).admitted(&call, 101), 100);
}

#[test]
fn a_lifetime_quota_never_comes_back() {
    let (rig, call) = (Rig::new(), under([limit("quota", 5, "lifetime")]));
    assert_eq!(rig.admitted(&call, 8), 5);
    rig.after(Span::days(400)).sweep();
    assert_eq!(refusal(rig.check(&call)), (Code::QuotaExceeded, None));
}

#[test]
fn a_huge_quota_is_exact_to_its_last_unit() {
    let size = 10u64.pow(15);
    let (rig, call) = (Rig::new(), under([limit("quota", size, "month")]));
    rig.spend(&call, size - 1);
    assert_eq!(rig.admitted(&call, 2), 1);
    assert_eq!(rig.used(&call), [size]);
}

#[test]
fn a_quota_of_zero_admits_only_what_is_granted() {
    let (rig, call) = (Rig::new(), under([limit("quota", 0, "month")]));
    assert!(!rig.allows(&call));
    assert_eq!(rig.admitted(&call.granted("quota", 2, Timestamp::NEVER), 3), 2);
}

#[test]
fn a_quota_with_overage_counts_and_never_refuses() {
    let (rig, call) = (Rig::new(), under([limit("quota", 10, "month").with("overage", true)]));
    assert_eq!(rig.admitted(&call.cost(11), 3), 3);
    assert_eq!((rig.used(&call), rig.check(&call).limits[0].role), (vec![33], Role::Overage));
}

#[test]
fn a_soft_and_a_hard_quota_over_the_same_use_count_it_once() {
    let soft = limit("quota", 5, "month").with("name", "soft").with("overage", true);
    let (rig, call) = (Rig::new(), under([soft, limit("quota", 8, "month")]));
    assert_eq!(rig.admitted(&call, 20), 8);
    assert_eq!(rig.used(&call), [8, 8]);
}

#[test]
fn billing_periods_return_to_the_anchor_day_after_a_short_month() {
    let calendar = calendar(Tz::UTC, "2027-01-31T00:00:00Z", 1);
    let call = under([limit("quota", 1, "billing")]).account(|account| account.calendar = calendar);
    let rig = Rig::new();
    rig.clock.set(calendar.anchor);
    for boundary in ["2027-02-28", "2027-03-31", "2027-04-30", "2027-05-31"] {
        rig.spend(&call, 1);
        rig.after(rig.check(&call).retry_after.unwrap());
        assert_eq!(rig.clock.now(), time(&format!("{boundary}T00:00:00Z")));
    }
    assert_eq!(calendar.period(Cycle::Billing, time("2028-02-10T00:00:00Z")).end, time("2028-02-29T00:00:00Z"));
}

#[test]
fn quarters_run_from_the_anchor_in_both_directions() {
    let calendar = calendar(Tz::UTC, "2027-05-31T09:00:00Z", 3);
    let period = |text| calendar.period(Cycle::Billing, time(text));
    assert_eq!(period("2027-11-30T09:00:00Z").end, time("2028-02-29T09:00:00Z"));
    assert_eq!(period("2027-01-01T00:00:00Z").start, time("2026-11-30T09:00:00Z"));
}

#[test]
fn a_billing_period_keeps_its_local_time_across_a_change_of_clocks() {
    let calendar = calendar(America::Los_Angeles, "2027-03-01T23:30:00-08:00", 1);
    assert_eq!(calendar.period(Cycle::Billing, calendar.anchor).end, time("2027-04-01T23:30:00-07:00"));
    let thirty_days_on = calendar.local(calendar.anchor).naive_local() + chrono::Days::new(30);
    assert_eq!(calendar.resolve(thirty_days_on), time("2027-03-31T23:30:00-07:00"));
}

#[test]
fn a_month_begins_at_local_midnight_whenever_the_account_was_opened() {
    for opened in ["2026-01-10T12:00:00Z", "2026-07-10T12:00:00Z"] {
        let calendar = calendar(America::New_York, opened, 1);
        let call = under([limit("quota", 1, "month")]).account(|account| account.calendar = calendar);
        let rig = Rig::new();
        rig.at_time("2027-04-01T03:30:00Z").spend(&call, 1);
        assert_eq!(rig.check(&call).retry_after, Some(seconds(1800)));
        assert!(rig.at_time("2027-04-01T04:30:00Z").allows(&call));
    }
}

#[test]
fn a_day_lasts_as_long_as_the_local_clock_says() {
    let calendar = calendar(America::New_York, "2027-01-01T00:00:00Z", 1);
    let days = ["2027-03-14T12:00:00Z", "2027-11-07T12:00:00Z"].map(|noon| calendar.period(Cycle::Day, time(noon)));
    assert_eq!(days.map(|day| day.end - day.start), [seconds(23 * 3600), seconds(25 * 3600)]);
}

fn every_allowance() -> impl Iterator<Item = impl Fn(u64) -> Call> {
    let rates = ["token_bucket", "fixed_window", "sliding_window", "sliding_log"].map(|algorithm| (algorithm, "1m"));
    let kinds = rates.into_iter().chain([("quota", "month")]);
    kinds.map(|(algorithm, period)| move |size| under([limit(algorithm, size, period)]))
}

#[test]
fn a_lowered_limit_keeps_what_was_used() {
    for sized in every_allowance() {
        let rig = Rig::new();
        rig.spend(&sized(100), 80);
        let verdict = rig.check(&sized(50));
        assert_eq!((verdict.is_allowed(), verdict.limits[0].remaining, rig.used(&sized(50))), (false, 0, vec![80]));
    }
}

#[test]
fn a_raised_limit_gives_only_the_difference() {
    for sized in every_allowance() {
        let rig = Rig::new();
        rig.spend(&sized(10), 10);
        assert_eq!((rig.check(&sized(25).cost(5)).limits[0].remaining, rig.left(&sized(25))), (10, 10));
    }
}

#[test]
fn a_raised_bucket_fills_to_its_new_capacity() {
    let rig = Rig::new();
    rig.spend(&under([limit("token_bucket", 5, "1m")]), 5);
    assert_eq!(rig.at(60_000).admitted(&under([limit("token_bucket", 12, "1m")]), 20), 12);
}

#[test]
fn a_quota_keeps_its_use_through_a_rename_and_a_key_rotation() {
    let (rig, quota) = (Rig::new(), limit("quota", 100, "month").with("per", "key"));
    rig.spend(&under([quota.clone()]).key(1), 70);
    assert_eq!(rig.left(&under([quota.with("name", "renamed")]).rotated(1, 2)), 30);
}
