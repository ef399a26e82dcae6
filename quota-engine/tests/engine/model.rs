//! A naive account of each algorithm. It keeps every admitted call and works out use from scratch.

use chrono::{DateTime, Datelike};
use chrono_tz::Tz;

#[derive(Debug, Clone, Copy)]
pub enum Kind {
    Smooth,
    Interval,
    ClockWindow,
    FirstRequestWindow,
    Weighted,
    Segmented(i128),
    Log,
    Leaky,
    /// Every call is held for one period.
    Slots,
    Quota(Period, Tz),
}

#[derive(Debug, Clone, Copy)]
pub enum Period {
    Day,
    Week,
    Month,
    /// From midnight on this day of the month.
    Billing(u32),
    Lifetime,
}

/// Times are microseconds since the epoch.
#[derive(Debug, Clone)]
pub struct Model {
    pub kind: Kind,
    pub limit: i128,
    pub period: i128,
    /// When and how much, oldest first.
    pub admitted: Vec<(i128, i128)>,
}

impl Model {
    pub fn used(&self, now: i128) -> i128 {
        let period = self.period;
        match self.kind {
            Kind::Smooth | Kind::Leaky => ceil(self.backlog(now), period),
            Kind::Interval => {
                let first = self.admitted.first().map_or(now, |call| call.0);
                self.worst_excess(1, |at| ((now - first) / period - (at - first) / period) * self.limit)
            }
            Kind::ClockWindow => self.sum(|at| at / period == now / period),
            Kind::FirstRequestWindow => {
                let opened =
                    self.admitted.iter().fold(0, |start, &(at, _)| if at < start + period { start } else { at });
                self.sum(|at| at >= opened && now < opened + period)
            }
            Kind::Weighted => {
                let previous = self.sum(|at| at / period == now / period - 1);
                self.sum(|at| at / period == now / period) + ceil(previous * (period - now % period), period)
            }
            Kind::Segmented(count) => self.sum(|at| now * count / period - at * count / period < count),
            Kind::Log | Kind::Slots => self.sum(|at| now - at < period),
            Kind::Quota(cycle, zone) => {
                let current = cycle.number(zone, now);
                self.sum(|at| cycle.number(zone, at) == current)
            }
        }
    }

    pub fn has_room(&self, amount: i128, capacity: i128, now: i128) -> bool {
        match self.kind {
            _ if amount == 0 => true,
            Kind::Leaky => self.used(now) < capacity,
            _ => self.used(now) + amount <= capacity,
        }
    }

    /// How long the calls in a leaky bucket take to leave it.
    pub fn queue_time(&self, now: i128) -> i128 {
        ceil(self.backlog(now), self.limit)
    }

    /// A smooth bucket's level, times the period.
    fn backlog(&self, now: i128) -> i128 {
        self.worst_excess(self.period, |at| (now - at) * self.limit)
    }

    /// The most by which the calls since any one instant exceed what was refilled since then.
    fn worst_excess(&self, scale: i128, refilled_since: impl Fn(i128) -> i128) -> i128 {
        let (mut spent, mut worst) = (0, 0);
        for &(at, amount) in self.admitted.iter().rev() {
            spent += amount * scale;
            worst = worst.max(spent - refilled_since(at));
        }
        worst
    }

    fn sum(&self, counts: impl Fn(i128) -> bool) -> i128 {
        self.admitted.iter().filter(|call| counts(call.0)).map(|call| call.1).sum()
    }
}

impl Period {
    fn number(self, zone: Tz, instant: i128) -> i32 {
        let date = DateTime::from_timestamp_micros(instant as i64).unwrap().with_timezone(&zone).date_naive();
        let month = date.year() * 12 + date.month() as i32;
        match self {
            Self::Day => date.num_days_from_ce(),
            Self::Week => date.iso_week().year() * 100 + date.iso_week().week() as i32,
            Self::Month => month,
            Self::Billing(day) => month - i32::from(date.day() < day.min(date.num_days_in_month().into())),
            Self::Lifetime => 0,
        }
    }
}

fn ceil(dividend: i128, divisor: i128) -> i128 {
    (dividend + divisor - 1) / divisor
}
