//! The limiting algorithms. Each one only says how use is remembered and forgotten;
//! whether a call fits, and how long it must wait, is worked out once, in [`Counter`].

mod bucket;
mod fixed_window;
mod quota;
mod reservations;
mod sliding_log;
mod sliding_window;

use serde::{Deserialize, Serialize};

use self::bucket::Bucket;
use self::fixed_window::FixedWindow;
pub(crate) use self::quota::Quota;
use self::reservations::Reservations;
pub(crate) use self::reservations::{MAX_RESERVATIONS, Reservation};
use self::sliding_log::SlidingLog;
use self::sliding_window::SlidingWindow;
use crate::{Calendar, Cycle, Interval, Span, Timestamp};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Algorithm {
    TokenBucket { refill: Refill },
    FixedWindow { start: WindowStart },
    SlidingWindow { segments: Option<u32> },
    SlidingLog,
    LeakyBucket,
    Concurrency { delay: Span },
    Bandwidth,
    Quota { cycle: Cycle, calendar: Calendar, overage: bool },
}

/// How a token bucket refills.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum Refill {
    /// Token by token.
    #[default]
    Smooth,
    /// `limit` tokens at the end of each whole period from first use.
    Interval,
}

/// Where a fixed window begins.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum WindowStart {
    /// At multiples of the period since the Unix epoch.
    #[default]
    Clock,
    FirstRequest,
}

/// A limit as it stands for one caller at one moment, after overrides, grants and factors.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    pub algorithm: Algorithm,
    /// The amount per period. At least 1, except in a quota.
    pub limit: u64,
    /// The most that may be in use at once.
    pub capacity: u64,
    /// Zero for quotas and concurrency.
    pub period: Span,
}

impl Rule {
    pub fn is_quota(&self) -> bool {
        matches!(self.algorithm, Algorithm::Quota { .. })
    }

    pub fn allows_overage(&self) -> bool {
        matches!(self.algorithm, Algorithm::Quota { overage: true, .. })
    }

    pub fn counts_slots(&self) -> bool {
        matches!(self.algorithm, Algorithm::Concurrency { .. })
    }

    /// Whether a hold sets its amount aside, to be given back if it lapses.
    pub(crate) fn reserves(&self) -> bool {
        self.is_quota() || self.counts_slots()
    }

    /// One node's part of the rule, with room for a call that fits the whole. A quota cannot be shared out, and only counts.
    pub(crate) fn share(mut self, nodes: u32, call: u64) -> Self {
        if let Algorithm::Quota { overage, .. } = &mut self.algorithm {
            *overage = true;
            return self;
        }
        let room = if self.algorithm == Algorithm::LeakyBucket { 1 } else { call.min(self.capacity) };
        let part = |amount: u64| amount.div_ceil(nodes.max(1).into());
        Self { limit: part(self.limit), capacity: part(self.capacity).max(room), ..self }
    }

    /// The largest single call that can ever pass.
    pub fn largest_call(&self) -> u64 {
        match self.algorithm {
            Algorithm::LeakyBucket => self.capacity.max(self.limit),
            _ if self.allows_overage() => u64::MAX,
            _ => self.capacity,
        }
    }
}

/// An earlier charge that turned out to be wrong.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Correction {
    pub change: i64,
    pub charged_at: Timestamp,
    /// What was in use just after the charge.
    pub level: u64,
}

trait Gauge {
    /// Forgets what time has given back. Comes before the other methods, and `now` never decreases.
    fn advance(&mut self, rule: &Rule, now: Timestamp);
    fn used(&self, rule: &Rule, now: Timestamp) -> u64;
    /// When use, now above `level`, will have fallen to it.
    fn falls_to(&self, level: u64, rule: &Rule, now: Timestamp) -> Timestamp;
    fn charge(&mut self, amount: u64, rule: &Rule, now: Timestamp);
    fn correct(&mut self, correction: Correction, rule: &Rule, now: Timestamp);
}

/// What one subject has used of one limit. It stores use, not what remains, so a limit can change under it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counter(Kind);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
enum Kind {
    Bucket(Bucket),
    FixedWindow(FixedWindow),
    SlidingWindow(SlidingWindow),
    SlidingLog(SlidingLog),
    Slots(Reservations),
    Quota(Quota),
}

macro_rules! gauge {
    ($kind:expr, $gauge:ident => $body:expr) => {
        match $kind {
            Kind::Bucket($gauge) => $body,
            Kind::FixedWindow($gauge) => $body,
            Kind::SlidingWindow($gauge) => $body,
            Kind::SlidingLog($gauge) => $body,
            Kind::Slots($gauge) => $body,
            Kind::Quota($gauge) => $body,
        }
    };
}

impl Counter {
    /// A counter with nothing used.
    pub fn new(rule: &Rule) -> Self {
        Self(match rule.algorithm {
            Algorithm::TokenBucket { .. } | Algorithm::LeakyBucket | Algorithm::Bandwidth => {
                Kind::Bucket(Bucket::default())
            }
            Algorithm::FixedWindow { .. } => Kind::FixedWindow(FixedWindow::default()),
            Algorithm::SlidingWindow { segments: None } => Kind::SlidingWindow(SlidingWindow::default()),
            Algorithm::SlidingWindow { .. } | Algorithm::SlidingLog => Kind::SlidingLog(SlidingLog::default()),
            Algorithm::Concurrency { .. } => Kind::Slots(Reservations::default()),
            Algorithm::Quota { .. } => Kind::Quota(Quota::default()),
        })
    }

    /// Brings the counter to `now`. Call it before anything else, and never with an earlier time.
    pub fn advance(&mut self, rule: &Rule, now: Timestamp) {
        gauge!(&mut self.0, gauge => gauge.advance(rule, now));
        // A sliding window that gains or loses `segments` changes its form and keeps its use.
        if let Algorithm::SlidingWindow { segments } = rule.algorithm
            && segments.is_some() != matches!(self.0, Kind::SlidingLog(_))
        {
            let used = self.used(rule, now);
            *self = Self::new(rule);
            self.advance(rule, now);
            self.charge(used, rule, now);
        }
    }

    pub fn used(&self, rule: &Rule, now: Timestamp) -> u64 {
        gauge!(&self.0, gauge => gauge.used(rule, now))
    }

    /// The first instant at which `amount` fits: `now` if it does, [`Timestamp::NEVER`] if time will not help.
    pub fn fits_at(&self, amount: u64, rule: &Rule, now: Timestamp) -> Timestamp {
        if amount == 0 || rule.allows_overage() {
            return now;
        }
        // A leaky bucket judges the queue ahead of a call, whatever the call's own size.
        let amount = if rule.algorithm == Algorithm::LeakyBucket { 1 } else { amount };
        rule.capacity.checked_sub(amount).map_or(Timestamp::NEVER, |level| self.at_most(level, rule, now))
    }

    /// When nothing will be in use.
    pub fn whole_at(&self, rule: &Rule, now: Timestamp) -> Timestamp {
        self.at_most(0, rule, now)
    }

    /// How long a call that fits must wait before it goes on.
    pub fn delay(&self, rule: &Rule, now: Timestamp) -> Span {
        match rule.algorithm {
            Algorithm::LeakyBucket | Algorithm::Bandwidth => self.whole_at(rule, now) - now,
            Algorithm::Concurrency { delay } if self.used(rule, now) >= rule.limit => delay,
            _ => Span::ZERO,
        }
    }

    pub fn charge(&mut self, amount: u64, rule: &Rule, now: Timestamp) {
        if amount > 0 {
            gauge!(&mut self.0, gauge => gauge.charge(amount, rule, now));
        }
    }

    pub(crate) fn correct(&mut self, correction: Correction, rule: &Rule, now: Timestamp) {
        gauge!(&mut self.0, gauge => gauge.correct(correction, rule, now));
    }

    /// What holds have set aside, where the algorithm gives it back: quotas and slots.
    pub(crate) fn reservations(&mut self) -> Option<&mut Reservations> {
        match &mut self.0 {
            Kind::Slots(slots) => Some(slots),
            Kind::Quota(quota) => Some(&mut quota.reserved),
            _ => None,
        }
    }

    pub(crate) fn quota(&self) -> Option<&Quota> {
        if let Kind::Quota(quota) = &self.0 { Some(quota) } else { None }
    }

    /// Sets a quota's use in `period`. Its reservations stay if it is in that period already.
    pub(crate) fn restore_quota(previous: Option<Self>, period: Interval, used: u64) -> Self {
        let reserved = match previous {
            Some(Self(Kind::Quota(quota))) if quota.period.start == period.start => quota.reserved,
            _ => Reservations::default(),
        };
        Self(Kind::Quota(Quota { period, used, reserved }))
    }

    /// When a share of the capacity that is set aside now stops meaning anything. `None` if none can be.
    pub(crate) fn lendable_until(&self, rule: &Rule) -> Option<Timestamp> {
        match (&self.0, rule.algorithm) {
            (Kind::Bucket(_), Algorithm::TokenBucket { .. }) => Some(Timestamp::NEVER),
            (Kind::FixedWindow(window), _) if window.used > 0 => Some(window.span.end),
            (Kind::Quota(quota), _) => Some(quota.period.end),
            _ => None,
        }
    }

    fn at_most(&self, level: u64, rule: &Rule, now: Timestamp) -> Timestamp {
        if self.used(rule, now) <= level { now } else { gauge!(&self.0, gauge => gauge.falls_to(level, rule, now)) }
    }
}
