//! Where days, weeks, months and billing periods begin for a tenant.

use chrono::{DateTime, Datelike, Days, Months, NaiveDate, NaiveDateTime, NaiveTime, TimeDelta, TimeZone};
use chrono_tz::Tz;
use serde::{Deserialize, Serialize};

use crate::{Interval, Timestamp};

/// The period of a quota.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cycle {
    Day,
    /// From Monday.
    Week,
    Month,
    Billing,
    Lifetime,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Calendar {
    pub zone: Tz,
    /// A boundary of the billing periods.
    pub anchor: Timestamp,
    /// The length of a billing period.
    pub months: u8,
}

impl Default for Calendar {
    /// Calendar months in UTC.
    fn default() -> Self {
        Self { zone: Tz::UTC, anchor: Timestamp::EPOCH, months: 1 }
    }
}

impl Calendar {
    /// The period of `cycle` that holds `instant`.
    pub fn period(&self, cycle: Cycle, instant: Timestamp) -> Interval {
        let today = self.local(instant).date_naive();
        let midnight = |day: NaiveDate| self.resolve(day.and_time(NaiveTime::MIN));
        match cycle {
            Cycle::Day => enclosing(instant, |n| midnight(today + TimeDelta::days(n.into()))),
            Cycle::Week => {
                let monday = today - Days::new(today.weekday().num_days_from_monday().into());
                enclosing(instant, |n| midnight(monday + TimeDelta::weeks(n.into())))
            }
            Cycle::Month => {
                let first = (today - Days::new(today.day0().into())).and_time(NaiveTime::MIN);
                enclosing(instant, |n| self.resolve(add_months(first, n)))
            }
            Cycle::Billing => {
                let anchor = self.local(self.anchor).naive_local();
                let length = i32::from(self.months);
                let elapsed = (today.year() - anchor.year()) * 12 + today.month() as i32 - anchor.month() as i32;
                // Always from the anchor, so that the 31st comes back after February.
                enclosing(instant, |n| match (elapsed / length + n) * length {
                    0 => self.anchor,
                    months => self.resolve(add_months(anchor, months)),
                })
            }
            Cycle::Lifetime => Interval { start: Timestamp::EPOCH, end: Timestamp::NEVER },
        }
    }

    pub fn local(&self, instant: Timestamp) -> DateTime<Tz> {
        instant.to_utc().with_timezone(&self.zone)
    }

    /// A repeated local time is its first occurrence; a skipped one is the first time after the gap.
    pub fn resolve(&self, mut local: NaiveDateTime) -> Timestamp {
        loop {
            match self.zone.from_local_datetime(&local).earliest() {
                Some(time) => return time.into(),
                None => local += TimeDelta::minutes(15),
            }
        }
    }
}

fn add_months(time: NaiveDateTime, months: i32) -> NaiveDateTime {
    let distance = Months::new(months.unsigned_abs());
    if months < 0 { time - distance } else { time + distance }
}

/// The span between two successive boundaries that holds `instant`, given that boundary 0 is near it.
fn enclosing(instant: Timestamp, boundary: impl Fn(i32) -> Timestamp) -> Interval {
    let mut index = 0;
    loop {
        let period = Interval { start: boundary(index), end: boundary(index + 1) };
        if period.contains(instant) {
            return period;
        }
        index += if instant < period.start { -1 } else { 1 };
    }
}
