//! Every charge of the last period. A segmented sliding window is the same log with coarser times.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::{Algorithm, Correction, Gauge, Rule};
use crate::{Span, Timestamp};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct SlidingLog {
    /// Oldest first.
    charges: VecDeque<(Timestamp, u64)>,
    total: u128,
}

/// The time under which a charge made at `instant` is kept: its own, or the start of its segment.
fn stamp(instant: Timestamp, rule: &Rule) -> Timestamp {
    let Algorithm::SlidingWindow { segments: Some(segments) } = rule.algorithm else { return instant };
    let (window, period, segments) = (instant.floor(rule.period), rule.period.micros(), u128::from(segments));
    let index = (instant - window).micros() * segments / period;
    window + Span::from_micros((index * period).div_ceil(segments))
}

impl SlidingLog {
    fn add(&mut self, stamp: Timestamp, change: i128) {
        let index = self.charges.partition_point(|&(at, _)| at < stamp);
        if self.charges.get(index).is_none_or(|&(at, _)| at != stamp) {
            self.charges.insert(index, (stamp, 0));
        }
        let before = self.charges[index].1;
        let after = (i128::from(before) + change).clamp(0, u64::MAX.into()) as u64;
        self.total = self.total - u128::from(before) + u128::from(after);
        self.charges[index].1 = after;
        if after == 0 {
            self.charges.remove(index);
        }
    }
}

impl Gauge for SlidingLog {
    fn advance(&mut self, rule: &Rule, now: Timestamp) {
        while let Some((_, amount)) = self.charges.pop_front_if(|(at, _)| *at + rule.period <= now) {
            self.total -= u128::from(amount);
        }
    }

    fn used(&self, _: &Rule, _: Timestamp) -> u64 {
        self.total.try_into().unwrap_or(u64::MAX)
    }

    fn falls_to(&self, level: u64, rule: &Rule, now: Timestamp) -> Timestamp {
        let mut kept = 0u64;
        let last_to_leave = self.charges.iter().rev().find(|(_, amount)| {
            kept = kept.saturating_add(*amount);
            kept > level
        });
        last_to_leave.map_or(now, |&(at, _)| at + rule.period)
    }

    fn charge(&mut self, amount: u64, rule: &Rule, now: Timestamp) {
        self.add(stamp(now, rule), amount.into());
    }

    fn correct(&mut self, correction: Correction, rule: &Rule, now: Timestamp) {
        let stamp = stamp(correction.charged_at, rule);
        if now < stamp + rule.period {
            self.add(stamp, correction.change.into());
        }
    }
}
