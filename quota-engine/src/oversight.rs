//! Looking at limit state, and changing it by hand.

use std::sync::Arc;

use crate::decision::until;
use crate::{
    Call, Counter, Entry, Factor, Limit, Override, Penalty, QuotaKey, Rule, Span, Subject, Timestamp, Transaction,
};

/// Why a caller's limits stand where they do.
#[derive(Debug, Clone)]
pub struct Explanation {
    pub limits: Vec<LimitExplanation>,
    pub load_factor: Factor,
    pub reputation_factor: Factor,
    /// When the last strike stops weighing on the reputation.
    pub reputation_recovers_at: Option<Timestamp>,
    /// When each of the caller's strikes lapses.
    pub strikes: Vec<Timestamp>,
}

#[derive(Debug, Clone)]
pub struct LimitExplanation {
    pub limit: Arc<Limit>,
    pub overridden: Option<Override>,
    pub granted: u64,
    /// With the override and grants, before the factors.
    pub base: Rule,
    pub effective: Rule,
    /// Open holds included.
    pub used: u64,
    pub held: u64,
    /// `None` if the limit will never be whole again.
    pub reset: Option<Span>,
}

impl Transaction<'_> {
    /// Explains every limit of the caller, on any route. It spends nothing.
    pub fn explain(&mut self, call: &Call) -> Explanation {
        let now = self.now();
        let (load_factor, reputation_factor) = (call.load_factor(), self.reputation_factor(call, None, now));
        let mut limits = Vec::new();
        for limit in call.limits() {
            let mut state = self.state_of(call.subject_of(limit)).clone();
            let now = now.max(state.clock);
            let base = limit.rule_for(&call.account, now);
            let effective = limit.scale(base, load_factor, reputation_factor, 1);
            limits.push(state.with_counter(limit.counter, &effective, now, |counter| LimitExplanation {
                limit: limit.clone(),
                overridden: limit.override_in(&call.account),
                granted: limit.granted(&call.account, now),
                base,
                effective,
                used: counter.used(&effective, now),
                reset: until(counter.quota().map_or(counter.whole_at(&effective, now), |quota| quota.period.end), now),
                held: counter.reservations().map_or(0, |reserved| reserved.total()),
            }));
        }
        let blemish = self.state_of(call.home()).blemish;
        let conduct = &self.state_of(call.principal()).conduct;
        Explanation {
            limits,
            load_factor,
            reputation_factor,
            reputation_recovers_at: blemish.map(|blemish| blemish.healed_at).filter(|&healed_at| now < healed_at),
            strikes: conduct.iter().flat_map(|conduct| conduct.strikes(now)).collect(),
        }
    }

    /// Gives the caller the whole of one limit again. What was used stays in the ledger.
    pub fn reset(&mut self, call: &Call, limit: &Limit) {
        let slot = self.open(call.subject_of(limit));
        self.make_lasting();
        let counter = self.state(slot).take_counter(limit.counter);
        if let Some(quota) = counter.as_ref().and_then(Counter::quota) {
            let key = QuotaKey { subject: self.subject(slot), counter: limit.counter, period: quota.period };
            self.record(&Entry::Quota { key, change: -(quota.used.min(i64::MAX as u64) as i64) });
        }
    }

    /// Forgets a subject's strikes and penalties, and what they did to its reputation.
    pub fn pardon(&mut self, subject: Subject) {
        let state = self.state_of(subject);
        (state.conduct, state.blemish) = (None, None);
    }

    /// Sets a quota's use to the ledger's total, after the state was lost.
    pub fn restore_quota(&mut self, key: QuotaKey, used: u64) {
        let state = self.state_to_restore(key.subject);
        let counter = Counter::restore_quota(state.take_counter(key.counter), key.period, used);
        state.put_counter(key.counter, counter, key.period.end);
    }

    /// Puts a penalty from the records back in force, after the state was lost.
    pub fn restore_penalty(&mut self, subject: Subject, penalty: Penalty) {
        self.state_to_restore(subject).conduct.get_or_insert_default().penalty = Some(penalty);
    }
}
