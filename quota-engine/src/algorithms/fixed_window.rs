use serde::{Deserialize, Serialize};

use super::{Algorithm, Correction, Gauge, Rule, WindowStart};
use crate::{Interval, Timestamp};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct FixedWindow {
    pub span: Interval,
    pub used: u64,
}

impl Gauge for FixedWindow {
    fn advance(&mut self, rule: &Rule, now: Timestamp) {
        let open = self.used > 0 && now < self.span.end;
        let start = match rule.algorithm {
            Algorithm::FixedWindow { start: WindowStart::Clock } => now.floor(rule.period),
            // The period may have been shortened since the window opened.
            _ if open && now < self.span.start + rule.period => self.span.start,
            _ => now,
        };
        self.span = Interval { start, end: start + rule.period };
        if !open {
            self.used = 0;
        }
    }

    fn used(&self, _: &Rule, _: Timestamp) -> u64 {
        self.used
    }

    fn falls_to(&self, _: u64, _: &Rule, _: Timestamp) -> Timestamp {
        self.span.end
    }

    fn charge(&mut self, amount: u64, _: &Rule, _: Timestamp) {
        self.used = self.used.saturating_add(amount);
    }

    fn correct(&mut self, correction: Correction, rule: &Rule, now: Timestamp) {
        // A call that was charged nothing opened no window, so its real cost opens one.
        let by_first_request = rule.algorithm == Algorithm::FixedWindow { start: WindowStart::FirstRequest };
        let opened_none = by_first_request && correction.level == 0 && now < correction.charged_at + rule.period;
        if self.span.contains(correction.charged_at) || opened_none {
            self.used = self.used.saturating_add_signed(correction.change);
        }
    }
}
