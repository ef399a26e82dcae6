//! Token bucket, leaky bucket and bandwidth: a level that drains at `limit` per `period`.

use serde::{Deserialize, Serialize};

use super::{Algorithm, Correction, Gauge, Refill, Rule};
use crate::{Span, Timestamp};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Bucket {
    used: u64,
    /// Progress towards the next token, in units of 1 / `period`, so that no fraction is lost.
    carry: u64,
    /// The instant that `used` and `carry` describe. Unset until first use.
    drained_at: Option<Timestamp>,
}

fn by_interval(rule: &Rule) -> bool {
    rule.algorithm == Algorithm::TokenBucket { refill: Refill::Interval }
}

impl Gauge for Bucket {
    fn advance(&mut self, rule: &Rule, now: Timestamp) {
        let Some(since) = self.drained_at else { return };
        let (elapsed, period, limit) = ((now - since).micros(), rule.period.micros(), u128::from(rule.limit));
        let (drained, carry, drained_at) = if by_interval(rule) {
            let periods = elapsed / period;
            (periods * limit, 0, since + Span::from_micros(periods * period))
        } else {
            // The carry may date from a longer period.
            let progress = elapsed * limit + u128::from(self.carry).min(period - 1);
            (progress / period, (progress % period) as u64, now)
        };
        self.used = u128::from(self.used).saturating_sub(drained) as u64;
        self.carry = if self.used == 0 { 0 } else { carry };
        self.drained_at = Some(drained_at);
    }

    fn used(&self, _: &Rule, _: Timestamp) -> u64 {
        self.used
    }

    fn falls_to(&self, level: u64, rule: &Rule, now: Timestamp) -> Timestamp {
        let excess = self.used - level;
        if by_interval(rule) {
            return self.drained_at.unwrap_or(now) + rule.period.times(excess.div_ceil(rule.limit));
        }
        let progress = u128::from(excess) * rule.period.micros() - u128::from(self.carry);
        now + Span::from_micros(progress.div_ceil(rule.limit.into()))
    }

    fn charge(&mut self, amount: u64, _: &Rule, now: Timestamp) {
        self.used = self.used.saturating_add(amount);
        self.drained_at.get_or_insert(now);
    }

    fn correct(&mut self, correction: Correction, rule: &Rule, now: Timestamp) {
        let amount = correction.change.unsigned_abs();
        if correction.change > 0 {
            return self.charge(amount, rule, now);
        }
        // Tokens that have drained since are back already. Refunding them too would erase later calls.
        let refilled_at = self.drained_at.unwrap_or(now);
        let (elapsed, period) = ((refilled_at - correction.charged_at).micros(), rule.period.micros());
        let limit = u128::from(rule.limit);
        let drained = if by_interval(rule) { elapsed.div_ceil(period) * limit } else { elapsed * limit / period };
        let outstanding = u128::from(correction.level).saturating_sub(drained) as u64;
        self.used = self.used.saturating_sub(amount.min(outstanding));
    }
}
