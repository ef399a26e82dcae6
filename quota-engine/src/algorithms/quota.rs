//! An allowance per calendar or billing period. Periods roll by arithmetic, not by a job.

use serde::{Deserialize, Serialize};

use super::{Algorithm, Correction, Gauge, Reservations, Rule};
use crate::{Interval, Timestamp};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Quota {
    pub period: Interval,
    pub used: u64,
    pub reserved: Reservations,
}

impl Gauge for Quota {
    fn advance(&mut self, rule: &Rule, now: Timestamp) {
        if let Algorithm::Quota { cycle, calendar, .. } = rule.algorithm
            && now >= self.period.end
        {
            *self = Self { period: calendar.period(cycle, now), ..Self::default() };
        }
        self.reserved.advance(rule, now);
    }

    fn used(&self, _: &Rule, _: Timestamp) -> u64 {
        self.used.saturating_add(self.reserved.total())
    }

    fn falls_to(&self, level: u64, rule: &Rule, now: Timestamp) -> Timestamp {
        match level.checked_sub(self.used) {
            Some(room) => self.reserved.falls_to(room, rule, now).min(self.period.end),
            None => self.period.end,
        }
    }

    fn charge(&mut self, amount: u64, _: &Rule, _: Timestamp) {
        self.used = self.used.saturating_add(amount);
    }

    fn correct(&mut self, correction: Correction, _: &Rule, _: Timestamp) {
        if self.period.contains(correction.charged_at) {
            self.used = self.used.saturating_add_signed(correction.change);
        }
    }
}
