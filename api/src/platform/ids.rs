//! The ids that Tallygate chooses.

use std::sync::atomic::{AtomicI64, Ordering};

use quota_engine::Timestamp;

use super::{Problem, Result};

/// A row id that rises with real time, so that id order is creation order and no insert waits for a sequence.
pub fn next() -> i64 {
    static LAST: AtomicI64 = AtomicI64::new(0);
    LAST.fetch_max(Timestamp::system().micros() << 10 | fastrand::i64(..) & 0x3ff, Ordering::Relaxed);
    LAST.fetch_add(1, Ordering::Relaxed) + 1
}

/// A kind of object, and the prefix of its public ids.
#[derive(Clone, Copy)]
pub struct Kind {
    noun: &'static str,
    prefix: &'static str,
}

pub const AUDIT_ENTRY: Kind = Kind { noun: "audit entry", prefix: "audit_" };
pub const BLOCK: Kind = Kind { noun: "block", prefix: "block_" };
pub const GRANT: Kind = Kind { noun: "grant", prefix: "grant_" };
pub const KEY: Kind = Kind { noun: "key", prefix: "key_" };
pub const PENALTY: Kind = Kind { noun: "penalty", prefix: "penalty_" };
pub const SIGNING_KEY: Kind = Kind { noun: "signing key", prefix: "signer_" };
pub const TOKEN: Kind = Kind { noun: "token", prefix: "token_" };
pub const VERSION: Kind = Kind { noun: "version", prefix: "version_" };

impl Kind {
    pub fn show(self, id: i64) -> String {
        format!("{}{id:016x}", self.prefix)
    }

    pub fn parse(self, text: &str) -> Result<i64> {
        let digits = text.strip_prefix(self.prefix);
        digits.and_then(|digits| i64::from_str_radix(digits, 16).ok()).ok_or_else(|| self.missing(text))
    }

    pub fn missing(self, id: &str) -> Problem {
        Problem::not_found(self.noun, id)
    }
}
