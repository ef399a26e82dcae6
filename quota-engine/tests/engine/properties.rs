//! Random traffic, on which the engine and the model must agree to the unit and to the microsecond.

use chrono::TimeZone;
use chrono_tz::{America, Asia, Australia, Tz};
use proptest::prelude::*;
use proptest::sample::select;

use crate::harness::*;
use crate::model::{Kind, Model, Period};

const SLOT_DELAY_MICROS: i128 = 5000;

#[derive(Debug, Clone)]
struct Scenario {
    kind: Kind,
    limit: u64,
    /// The burst or the queue, where the algorithm has one.
    extra: u64,
    period_ms: u64,
    factor_percent: u64,
    steps: Vec<Move>,
}

#[derive(Debug, Clone)]
struct Move {
    /// In 1/10,000 of the period.
    gap: u64,
    cost: u64,
    /// Whether a refused call is tried again just before its wait ends, and as it ends.
    retries: bool,
}

fn scenarios(kinds: impl Strategy<Value = Kind>) -> impl Strategy<Value = Scenario> {
    let gap = prop_oneof![6 => Just(0), 6 => 0..2000u64, 1 => 0..25_000u64, 1 => Just(10_000)];
    let cost = prop_oneof![4 => Just(1), 4 => 0..6u64, 1 => 0..25u64];
    let step = (gap, cost, prop::bool::weighted(0.3)).prop_map(|(gap, cost, retries)| Move { gap, cost, retries });
    let factor = prop_oneof![3 => Just(100), 1 => select(&[0, 33, 50, 250, 10_000][..])];
    let period = prop_oneof![1..10u64, 1..5000u64];
    (kinds, 1..16u64, 0..16u64, period, factor, prop::collection::vec(step, 20..60)).prop_map(
        |(kind, limit, extra, period_ms, factor_percent, steps)| match kind {
            Kind::Quota(cycle, _) => {
                let days = match cycle {
                    Period::Day => 1,
                    Period::Week => 7,
                    _ => 30,
                };
                Scenario { kind, limit, extra, period_ms: days * 86_400_000, factor_percent, steps }
            }
            _ => Scenario { kind, limit, extra, period_ms, factor_percent, steps },
        },
    )
}

impl Scenario {
    fn call(&self) -> Call {
        let rate = |algorithm| limit(algorithm, self.limit, &format!("{}ms", self.period_ms));
        let mut calendar = Calendar::default();
        let spec = match self.kind {
            Kind::Smooth => rate("token_bucket").with("burst", self.capacity()),
            Kind::Interval => rate("token_bucket").with("burst", self.capacity()).with("refill", "interval"),
            Kind::ClockWindow => rate("fixed_window"),
            Kind::FirstRequestWindow => rate("fixed_window").with("start", "first_request"),
            Kind::Weighted => rate("sliding_window"),
            Kind::Segmented(count) => rate("sliding_window").with("segments", count as u32),
            Kind::Log => rate("sliding_log"),
            Kind::Leaky => rate("leaky_bucket").with("queue", self.extra),
            Kind::Slots => slots(self.limit).with("burst", self.extra).with("delay", "5ms"),
            Kind::Quota(cycle, zone) => {
                calendar.zone = zone;
                let period = match cycle {
                    Period::Day => "day",
                    Period::Week => "week",
                    Period::Month => "month",
                    Period::Lifetime => "lifetime",
                    Period::Billing(day) => {
                        calendar.anchor = zone.with_ymd_and_hms(2026, 12, day, 0, 0, 0).unwrap().into();
                        "billing"
                    }
                };
                limit("quota", self.limit, period)
            }
        };
        let plan = json!({"limits": [spec], "adaptive": {"curve": [[0, self.factor_percent as f64 / 100.0]]}});
        on_plan(plan).load(0.5).account(|account| account.calendar = calendar)
    }

    fn capacity(&self) -> u64 {
        match self.kind {
            Kind::Smooth | Kind::Interval | Kind::Leaky => self.extra + 1,
            Kind::Slots => self.limit + self.extra,
            _ => self.limit,
        }
    }

    fn scaled(&self, amount: u64) -> i128 {
        let percent = if matches!(self.kind, Kind::Quota(..)) { 100 } else { self.factor_percent };
        (amount * percent / 100).max(1).into()
    }

    fn play(&self) {
        let (rig, call) = (Rig::new(), self.call());
        let period = i128::from(self.period_ms) * 1000;
        let mut model = Model { kind: self.kind, limit: self.scaled(self.limit), period, admitted: Vec::new() };
        for step in &self.steps {
            rig.after(Span::from_micros((self.period_ms * step.gap / 10).into()));
            let call = call.cost(step.cost);
            if let Some(wait) = self.compare(&rig, &mut model, &call).retry_after.filter(|_| step.retries) {
                let just_before = self.compare(rig.after(Span::from_micros(wait.micros() - 1)), &mut model, &call);
                assert_eq!(just_before.retry_after, Some(Span::from_micros(1)));
                assert!(self.compare(rig.after(Span::from_micros(1)), &mut model, &call).is_allowed());
            }
        }
    }

    /// Decides one call on both sides. The model never hears of a refusal, so one that spent anything shows.
    fn compare(&self, rig: &Rig, model: &mut Model, call: &Call) -> Verdict {
        let now = i128::from(rig.clock.now().micros());
        let (verdict, amount) = match self.kind {
            Kind::Slots => (rig.check(&rig.holding(call, Span::millis(self.period_ms))), 1),
            _ => (rig.check(call), i128::from(call.usage.points)),
        };
        let written = i128::from(self.capacity());
        let (largest, capacity) = match self.kind {
            Kind::Leaky => (written.max(self.limit.into()), self.scaled(self.capacity())),
            _ => (written, self.scaled(self.capacity()).max(amount.min(written))),
        };

        if amount > largest {
            assert_eq!((verdict.code, verdict.retry_after), (Code::CostTooHigh, None));
        } else if model.has_room(amount, capacity, now) {
            let delay = match self.kind {
                Kind::Leaky if amount > 0 => model.queue_time(now),
                Kind::Slots if model.used(now) >= model.limit => SLOT_DELAY_MICROS,
                _ => 0,
            };
            assert_eq!((verdict.code, verdict.retry_after, verdict.delay.micros() as i128), (Code::Ok, None, delay));
            model.admitted.extend((amount > 0).then_some((now, amount)));
        } else {
            let code = match self.kind {
                Kind::Quota(..) => Code::QuotaExceeded,
                _ if self.factor_percent < 100 && model.has_room(amount, written, now) => Code::Overloaded,
                _ => Code::RateLimitExceeded,
            };
            assert_eq!(verdict.code, code);
            self.assert_first_instant(verdict.retry_after, now, |at| model.has_room(amount, capacity, at));
        }

        let standing = &verdict.limits[0];
        assert_eq!(i128::from(standing.capacity), capacity);
        assert_eq!(i128::from(standing.remaining), (capacity - model.used(now)).max(0));
        self.assert_first_instant(standing.reset, now, |at| model.used(at) == 0);
        verdict
    }

    #[track_caller]
    fn assert_first_instant(&self, wait: Option<Span>, now: i128, holds: impl Fn(i128) -> bool) {
        let Some(wait) = wait else {
            return assert!(matches!(self.kind, Kind::Quota(Period::Lifetime, _)) && !holds(now));
        };
        let at = now + wait.micros() as i128;
        assert!(holds(at), "{wait} is too short");
        assert!(at == now || !holds(at - 1), "{wait} is too long");
    }
}

fn quotas() -> impl Strategy<Value = Kind> {
    let cycle = prop_oneof![
        select(&[Period::Day, Period::Week, Period::Month, Period::Lifetime][..]),
        select(&[1, 15, 29, 30, 31][..]).prop_map(Period::Billing),
    ];
    // Santiago changes its clocks at midnight, and Lord Howe by half an hour.
    let zones = vec![Tz::UTC, America::New_York, America::Santiago, Asia::Kathmandu, Australia::Lord_Howe];
    (cycle, select(zones)).prop_map(|(cycle, zone)| Kind::Quota(cycle, zone))
}

macro_rules! agree_with_the_model {
    ($($name:ident: $kinds:expr,)*) => {
        proptest! {
            #![proptest_config(seeded(96))]
            $(
                #[test]
                fn $name(scenario in scenarios($kinds)) {
                    scenario.play();
                }
            )*
        }
    };
}

agree_with_the_model! {
    a_smooth_bucket_is_exact: Just(Kind::Smooth),
    an_interval_bucket_is_exact: Just(Kind::Interval),
    a_window_on_the_clock_is_exact: Just(Kind::ClockWindow),
    a_window_from_the_first_request_is_exact: Just(Kind::FirstRequestWindow),
    a_weighted_window_is_exact: Just(Kind::Weighted),
    a_segmented_window_is_exact: prop_oneof![1..12i128, Just(1000)].prop_map(Kind::Segmented),
    a_sliding_log_is_exact: Just(Kind::Log),
    a_leaky_bucket_is_exact: Just(Kind::Leaky),
    a_concurrency_limit_is_exact: Just(Kind::Slots),
    a_quota_is_exact: quotas(),
}
