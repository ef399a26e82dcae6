//! Instants and spans, in whole microseconds.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;

use chrono::{DateTime, Datelike, SecondsFormat, Utc};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// An instant. Text formats carry it as RFC 3339.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[cfg_attr(feature = "openapi", schema(value_type = String, format = DateTime, example = "2027-01-31T12:00:00Z"))]
pub struct Timestamp(i64);

/// A length of time, such as `250ms`, `10s`, `1h` or `30d`: from 1 ms to 3,660 days.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(value_type = String, example = "1h"))]
pub struct Span(u64);

impl Timestamp {
    pub const EPOCH: Self = Self(0);
    /// Later than any real instant.
    pub const NEVER: Self = Self(i64::MAX);

    pub const fn from_micros(micros: i64) -> Self {
        Self(micros)
    }

    pub const fn micros(self) -> i64 {
        self.0
    }

    /// The system's time.
    #[expect(clippy::disallowed_methods, reason = "the one place that reads it")]
    pub fn system() -> Self {
        Utc::now().into()
    }

    /// The start of the epoch-aligned block of length `span` that holds this instant.
    pub fn floor(self, span: Span) -> Self {
        Self(self.0 - self.0.rem_euclid(span.0 as i64))
    }

    pub fn to_utc(self) -> DateTime<Utc> {
        DateTime::from_timestamp_micros(self.0).unwrap_or(DateTime::<Utc>::MAX_UTC)
    }
}

impl<Zone: chrono::TimeZone> From<DateTime<Zone>> for Timestamp {
    fn from(time: DateTime<Zone>) -> Self {
        Self(time.timestamp_micros())
    }
}

impl Span {
    pub const ZERO: Self = Self(0);
    /// Computed waits saturate here, which keeps their milliseconds exact in JSON.
    const LONGEST: Self = Self(1 << 62);
    const LONGEST_WRITTEN: Self = Self::days(3660);

    pub fn from_micros(micros: u128) -> Self {
        Self(micros.min(Self::LONGEST.0.into()) as u64)
    }

    pub const fn millis(count: u64) -> Self {
        Self(count * 1000)
    }

    pub const fn seconds(count: u64) -> Self {
        Self::millis(count * 1000)
    }

    pub const fn days(count: u64) -> Self {
        Self::seconds(count * 86_400)
    }

    pub const fn micros(self) -> u128 {
        self.0 as u128
    }

    pub const fn millis_rounded_up(self) -> u64 {
        self.0.div_ceil(1000)
    }

    pub const fn seconds_rounded_up(self) -> u64 {
        self.0.div_ceil(1_000_000)
    }

    pub fn times(self, count: u64) -> Self {
        Self::from_micros(self.micros() * u128::from(count))
    }
}

impl From<Span> for std::time::Duration {
    fn from(span: Span) -> Self {
        Self::from_micros(span.0)
    }
}

impl Add<Span> for Timestamp {
    type Output = Self;

    fn add(self, span: Span) -> Self {
        Self(self.0.saturating_add_unsigned(span.0))
    }
}

impl Sub<Span> for Timestamp {
    type Output = Self;

    fn sub(self, span: Span) -> Self {
        Self(self.0.saturating_sub_unsigned(span.0))
    }
}

/// The time from `earlier` to `self`, or zero if `earlier` is later.
impl Sub for Timestamp {
    type Output = Span;

    fn sub(self, earlier: Self) -> Span {
        Span::from_micros(self.0.saturating_sub(earlier.0).max(0) as u128)
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.to_utc().to_rfc3339_opts(SecondsFormat::AutoSi, true))
    }
}

impl FromStr for Timestamp {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match DateTime::parse_from_rfc3339(text) {
            // The upper bound leaves room for every period and expiry to stay a four-digit year.
            Ok(time) if (1970..9000).contains(&time.to_utc().year()) => Ok(time.into()),
            Ok(_) => Err(format!("`{text}` is outside the years 1970 to 8999")),
            Err(_) => Err(format!("`{text}` is not an RFC 3339 time such as 2027-01-31T12:00:00Z")),
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [("d", 86_400_000_000), ("h", 3_600_000_000), ("m", 60_000_000), ("s", 1_000_000), ("ms", 1000)];
        let fits = |&(name, size): &(&str, u64)| self.0.is_multiple_of(size) && (name != "d" || self.0 > size);
        let (name, size) = units.into_iter().find(fits).unwrap_or(("us", 1));
        write!(f, "{}{name}", self.0 / size)
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // humantime reads a month as 30.44 days, which nobody writing a plan means.
        let mut units = text.split(|c: char| !c.is_alphabetic());
        if units.any(|unit| unit == "M" || unit.starts_with("mo") || unit.starts_with('y')) {
            return Err(format!("`{text}` has no fixed length; write it in days, such as 30d"));
        }
        let duration = humantime::parse_duration(text)
            .map_err(|_| format!("`{text}` is not a duration such as 250ms, 10s, 1h or 30d"))?;
        let span = Self::from_micros(duration.as_micros());
        if (Self::millis(1)..=Self::LONGEST_WRITTEN).contains(&span) {
            Ok(span)
        } else {
            Err(format!("`{text}` is outside the range of 1ms to {}", Self::LONGEST_WRITTEN))
        }
    }
}

/// Text for people, a bare number in stored state.
macro_rules! text_or_number {
    ($name:ident) => {
        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                if serializer.is_human_readable() { serializer.collect_str(self) } else { self.0.serialize(serializer) }
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                if deserializer.is_human_readable() {
                    String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
                } else {
                    Deserialize::deserialize(deserializer).map(Self)
                }
            }
        }
    };
}

text_or_number!(Timestamp);
text_or_number!(Span);

/// A half-open range of time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Interval {
    pub start: Timestamp,
    pub end: Timestamp,
}

impl Interval {
    pub fn contains(self, instant: Timestamp) -> bool {
        self.start <= instant && instant < self.end
    }
}
