//! Everything that is stored about one subject.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::hold::Hold;
use crate::lease::{Lease, Loan};
use crate::{Algorithm, Blemish, Conduct, Counter, CounterId, QuotaKey, Refill, Rule, Span, Timestamp, codec};

/// Leads every encoded state, so that an older release refuses what a newer one wrote.
const FORMAT: u8 = 1;
/// An interval bucket that is full again still has a phase to keep.
const PHASE_MEMORY: Span = Span::days(1);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    /// The latest time that a counter has seen. Time never moves back past it.
    pub(crate) clock: Timestamp,
    pub(crate) counters: SmallVec<[Tracked; 2]>,
    pub(crate) blemish: Option<Blemish>,
    pub(crate) conduct: Option<Box<Conduct>>,
    pub(crate) hold: Option<Box<Hold>>,
    pub(crate) answer: Option<Box<Answer>>,
    pub(crate) loans: Vec<Loan>,
    pub(crate) lease: Option<Box<Lease>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tracked {
    id: CounterId,
    /// From here on the counter says no more than a new one.
    expires_at: Timestamp,
    counter: Counter,
}

/// What an idempotent call was told.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Answer {
    pub fingerprint: [u8; 16],
    pub verdict: crate::Verdict,
    pub expires_at: Timestamp,
}

impl State {
    /// Works on a counter, brought to `now`. One that the state lacks starts with nothing used.
    pub(crate) fn with_counter<T>(
        &mut self,
        id: CounterId,
        rule: &Rule,
        now: Timestamp,
        work: impl FnOnce(&mut Counter) -> T,
    ) -> T {
        self.clock = self.clock.max(now);
        let now = self.clock;
        self.counters.retain(|tracked| now < tracked.expires_at);
        let index = self.counters.iter().position(|tracked| tracked.id == id).unwrap_or_else(|| {
            self.counters.push(Tracked { id, expires_at: now, counter: Counter::new(rule) });
            self.counters.len() - 1
        });
        let tracked = &mut self.counters[index];
        tracked.counter.advance(rule, now);
        let result = work(&mut tracked.counter);
        let whole_at = tracked.counter.whole_at(rule, now);
        tracked.expires_at = match rule.algorithm {
            Algorithm::TokenBucket { refill: Refill::Interval } if whole_at > now => whole_at + PHASE_MEMORY,
            Algorithm::TokenBucket { refill: Refill::Interval } => tracked.expires_at,
            _ => whole_at,
        };
        result
    }

    pub(crate) fn take_counter(&mut self, id: CounterId) -> Option<Counter> {
        let index = self.counters.iter().position(|tracked| tracked.id == id)?;
        Some(self.counters.remove(index).counter)
    }

    /// What this state, shared or a lease, holds of a quota's use in one period.
    pub(crate) fn quota_use(&self, key: &QuotaKey) -> u64 {
        if let Some(lease) = &self.lease {
            return if key.period.contains(lease.granted_at) { lease.spent(key.counter) } else { 0 };
        }
        let quota =
            self.counters.iter().find(|tracked| tracked.id == key.counter).and_then(|tracked| tracked.counter.quota());
        quota.filter(|quota| quota.period.start == key.period.start).map_or(0, |quota| quota.used)
    }

    pub(crate) fn put_counter(&mut self, id: CounterId, counter: Counter, expires_at: Timestamp) {
        self.counters.push(Tracked { id, expires_at, counter });
    }

    /// From here on, having no state means the same as having this one.
    pub(crate) fn expires_at(&self) -> Timestamp {
        let parts = [
            self.blemish.map(|blemish| blemish.healed_at),
            self.conduct.as_ref().map(|conduct| conduct.expires_at()),
            self.hold.as_ref().map(|hold| hold.forgotten_at()),
            self.answer.as_ref().map(|answer| answer.expires_at),
            self.loans.iter().map(|loan| loan.moot_at).max(),
            self.lease.as_ref().map(|lease| lease.loan.moot_at),
        ];
        let counters = self.counters.iter().map(|tracked| tracked.expires_at);
        counters.chain(parts.into_iter().flatten()).max().unwrap_or_default()
    }

    pub(crate) fn encode_into(&self, bytes: &mut Vec<u8>) {
        codec::append(&(FORMAT, self), bytes);
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, codec::Corrupt> {
        match bytes {
            [FORMAT, rest @ ..] => codec::decode(rest),
            _ => Err(codec::Corrupt),
        }
    }
}
