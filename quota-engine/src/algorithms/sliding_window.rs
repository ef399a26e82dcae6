//! The previous window weighted by its overlap, plus the current one.

use serde::{Deserialize, Serialize};

use super::{Correction, Gauge, Rule};
use crate::{Span, Timestamp};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct SlidingWindow {
    /// The end of the current window.
    end: Timestamp,
    previous: u64,
    current: u64,
}

impl Gauge for SlidingWindow {
    fn advance(&mut self, rule: &Rule, now: Timestamp) {
        if now >= self.end {
            self.previous = if now < self.end + rule.period { self.current } else { 0 };
            self.current = 0;
        }
        self.end = now.floor(rule.period) + rule.period;
    }

    fn used(&self, rule: &Rule, now: Timestamp) -> u64 {
        let weighted = (u128::from(self.previous) * (self.end - now).micros()).div_ceil(rule.period.micros());
        self.current.saturating_add(weighted as u64)
    }

    fn falls_to(&self, level: u64, rule: &Rule, _: Timestamp) -> Timestamp {
        let (fading, room, gone_at) = match level.checked_sub(self.current) {
            Some(room) => (self.previous, room, self.end),
            None => (self.current, level, self.end + rule.period),
        };
        gone_at - Span::from_micros(u128::from(room) * rule.period.micros() / u128::from(fading))
    }

    fn charge(&mut self, amount: u64, _: &Rule, _: Timestamp) {
        self.current = self.current.saturating_add(amount);
    }

    fn correct(&mut self, correction: Correction, rule: &Rule, _: Timestamp) {
        let start = self.end - rule.period;
        if correction.charged_at >= start {
            self.current = self.current.saturating_add_signed(correction.change);
        } else if correction.charged_at >= start - rule.period {
            self.previous = self.previous.saturating_add_signed(correction.change);
        }
    }
}
