//! How much of each meter a call uses.

use std::collections::BTreeMap;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

/// The largest quantity: 2^53 - 1, so that every JSON reader keeps it exact.
pub const MAX_QUANTITY: u64 = (1 << 53) - 1;

/// The meter of route costs.
pub const POINTS: &str = "points";
/// The meter that counts calls.
pub const REQUESTS: &str = "requests";

/// The name of a limit, meter, route or dimension.
pub type Name = CompactString;

/// Labels on a call's usage, such as `model: large`.
pub type Dimensions = BTreeMap<Name, CompactString>;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub requests: u64,
    pub points: u64,
    pub custom: BTreeMap<Name, u64>,
}

impl Usage {
    /// One call that costs `points`.
    pub fn call(points: u64) -> Self {
        Self { requests: 1, points, custom: BTreeMap::new() }
    }

    /// The amount of `meter`, if it is known.
    pub fn of(&self, meter: &str) -> Option<u64> {
        match meter {
            POINTS => Some(self.points),
            REQUESTS => Some(self.requests),
            _ => self.custom.get(meter).copied(),
        }
    }

    /// Replaces the amounts of the meters named, and keeps the others.
    pub fn with(mut self, amounts: &BTreeMap<Name, u64>) -> Self {
        for (meter, &amount) in amounts {
            match meter.as_str() {
                POINTS => self.points = amount,
                REQUESTS => self.requests = amount,
                _ => drop(self.custom.insert(meter.clone(), amount)),
            }
        }
        self
    }
}

/// Names appear in headers, URLs and spreadsheets, so they keep to characters that are plain text in all three.
pub fn check_name(field: &str, name: &str) -> Result<(), crate::Invalid> {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.:".contains(&byte));
    let valid = plain && name.len() <= 64 && name.starts_with(|c: char| c.is_ascii_alphanumeric());
    let reason = "must be 1 to 64 letters, digits, `_`, `-`, `.` or `:`, starting with a letter or digit";
    crate::Invalid::unless(valid, field, reason)
}
