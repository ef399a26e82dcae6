//! What callers were told, and the promises that it must keep. Nothing here uses the engine's algorithms.

use std::time::Duration;

use crate::harness::*;

const DAY: i64 = 86_400_000_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    /// Tokens a second.
    Bucket(u64),
    /// Milliseconds.
    Window(i64),
    /// Milliseconds. It applies only to the route `search`.
    Log(i64),
    DailyQuota,
    /// It never refuses, and shares its counter with a hard quota of the same tenant.
    SoftQuota,
}

/// One limit, on points.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Bound {
    /// `None` for the whole product.
    pub tenant: Option<i64>,
    pub shape: Shape,
    pub capacity: u64,
    pub lowered: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Plain,
    Idempotent,
    /// Reserves its cost, and is billed by an idempotent settle.
    Held,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Allowed(Timestamp),
    Refused,
    Unavailable,
    /// The node crashed.
    Unanswered,
}

/// One call. Its index is its key's id, so the ledger has a row for it alone.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Record {
    pub tenant: i64,
    pub kind: Kind,
    pub searches: bool,
    /// What it uses in the end.
    pub points: u64,
    pub under_lowered_limits: bool,
    /// It was allowed before any call was made under the lowered limits.
    pub before_lowering: bool,
    pub admitted_at: Option<Timestamp>,
    /// To each try of the step that bills it.
    pub answers: Vec<Answer>,
    pub billed: Tally,
    /// How often the store lost a write that billed it.
    pub erased: u32,
    /// Its node crashed before flushing it.
    pub unflushed: bool,
    /// It reached the ledger from the store's journal, and not from its node.
    pub replayed: bool,
}

/// How often the paths that matter were taken.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Seen {
    pub leases: usize,
    pub conflicts: usize,
    pub repeats: usize,
    pub overtaken: usize,
    pub landed_in_doubt: usize,
    pub rebuilds: usize,
    pub crashes: usize,
    pub replays: usize,
    pub losses: usize,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct History {
    pub bounds: Vec<Bound>,
    pub records: Vec<Record>,
    /// When, by which writer, under which sequence, and with what outcome.
    pub exchanges: Vec<(Duration, i64, u64, i64)>,
    /// At the end, for each quota: its tenant, its use by the state, and its use by the ledger.
    pub quotas: Vec<(i64, i128, i128)>,
    pub calm: bool,
    pub seen: Seen,
}

impl Bound {
    fn applies_to(&self, record: &Record) -> bool {
        self.tenant.is_none_or(|tenant| tenant == record.tenant)
            && (record.searches || !matches!(self.shape, Shape::Log(_)))
    }

    /// The most that `calls`, in order of time, had in use just after one that is `judged`.
    fn peak(&self, calls: &[(i64, &Record)], judged: impl Fn(&Record) -> bool) -> u64 {
        let sum =
            |within: &dyn Fn(i64) -> bool| calls.iter().filter(|call| within(call.0)).map(|call| call.1.points).sum();
        let (mut peak, mut millionths, mut last) = (0, 0u64, 0);
        let mut period = None;
        for &(at, record) in calls {
            let mut in_period = |length: i64| {
                let new = judged(record) && period.replace(at / length) != Some(at / length);
                if new { sum(&|other| other / length == at / length) } else { 0 }
            };
            let used = match self.shape {
                Shape::Bucket(rate) => {
                    millionths = millionths.saturating_sub((at - last) as u64 * rate) + record.points * 1_000_000;
                    last = at;
                    millionths.div_ceil(1_000_000)
                }
                Shape::Window(millis) => in_period(millis * 1000),
                Shape::Log(millis) => sum(&|other| at - millis * 1000 < other && other <= at),
                Shape::DailyQuota => in_period(DAY),
                Shape::SoftQuota => 0,
            };
            peak = peak.max(if judged(record) { used } else { 0 });
        }
        peak
    }
}

impl Record {
    pub fn is_owed(&self) -> bool {
        self.answers.iter().any(|answer| matches!(answer, Answer::Allowed(_)))
    }

    /// The two double faults that lose usage. In both, the store loses the write, and
    /// - the node crashes before it has flushed it, or
    /// - the node never hears that it landed, while a retry on another node is answered from it.
    fn may_be_lost(&self) -> bool {
        self.erased > 0 && (self.unflushed || self.is_retried_after_silence())
    }

    fn is_retried_after_silence(&self) -> bool {
        self.answers.len() > 1
            && self.answers.iter().any(|answer| matches!(answer, Answer::Unavailable | Answer::Unanswered))
    }

    /// How often it may be billed.
    fn most_bills(&self) -> u32 {
        let unsure = |answer: &Answer| match answer {
            Answer::Allowed(_) | Answer::Unanswered => true,
            // A double fault: a write landed unheard, and its journal was replayed before its node could take it back.
            Answer::Unavailable => self.kind != Kind::Plain || self.replayed,
            Answer::Refused => false,
        };
        // Two more: a write that the ledger has is lost by the store, and then a retry or a resend does it again.
        let again = if self.answers.len() > 1 || self.replayed { self.erased } else { 0 };
        u32::from(self.answers.iter().any(unsure)) + again
    }
}

impl History {
    pub fn count(&mut self, limiter: &Limiter) {
        self.seen.leases += limiter.leases_taken();
        self.seen.conflicts += limiter.conflicts();
    }

    /// Changes each call that `totals` bills.
    pub fn mark(&mut self, totals: &Totals, change: impl Fn(&mut Record)) {
        for ((source, _), tally) in &totals.usage {
            if let Some(record) = self.records.get_mut(source.key as usize) {
                (0..tally.calls).for_each(|_| change(record));
            }
        }
    }

    pub fn bill(&mut self, totals: &Totals) {
        for ((source, _), tally) in &totals.usage {
            if let Some(Record { billed, .. }) = self.records.get_mut(source.key as usize) {
                billed.calls += tally.calls;
                billed.quantity += tally.quantity;
            }
        }
    }

    pub fn check(&self) -> Seen {
        self.check_ledger();
        self.check_limits();
        for (tenant, state, ledger) in &self.quotas {
            assert_eq!(state, ledger, "the state and the ledger differ on the quota of tenant {tenant}");
        }
        if self.calm {
            self.check_no_room_was_refused();
        }
        self.seen
    }

    fn check_ledger(&self) {
        for (id, record) in self.records.iter().enumerate() {
            let least = i128::from(record.is_owed() && !record.may_be_lost());
            let Tally { calls, quantity, .. } = record.billed;
            assert!((least..=record.most_bills().into()).contains(&calls), "call {id} is billed wrongly: {record:?}");
            assert_eq!(quantity, calls * i128::from(record.points), "call {id} is billed wrongly: {record:?}");
        }
    }

    fn check_limits(&self) {
        // Rate limits may start afresh when the store loses writes. Quotas may not.
        for bound in self.bounds.iter().filter(|bound| bound.shape == Shape::DailyQuota || self.seen.losses == 0) {
            let mut calls = self.admitted(bound);
            let peak = bound.peak(&calls, |_| true);
            assert!(peak <= bound.capacity, "{peak} points were admitted under {bound:?}");
            // Calls that were in flight when the limits fell may still pass under the old ones.
            calls.retain(|(_, record)| record.under_lowered_limits || record.before_lowering);
            if !matches!(bound.shape, Shape::Window(_) | Shape::DailyQuota) {
                // A slow clock can date a later call before an earlier one that was made under a lease.
                calls.retain(|(_, record)| record.under_lowered_limits);
            }
            let peak = bound.peak(&calls, |record| record.under_lowered_limits);
            assert!(peak <= bound.lowered, "{peak} points were admitted after the lowering of {bound:?}");
        }
    }

    /// For a standing clock without refunds or faults, where use only grows.
    fn check_no_room_was_refused(&self) {
        let hard = self.bounds.iter().filter(|bound| bound.shape != Shape::SoftQuota);
        let room: Vec<_> =
            hard.map(|bound| (bound, bound.capacity - bound.peak(&self.admitted(bound), |_| true))).collect();
        for record in self.records.iter().filter(|record| !record.is_owed()) {
            assert!(record.answers.iter().all(|answer| *answer == Answer::Refused), "no verdict for {record:?}");
            let full = room.iter().any(|(bound, room)| bound.applies_to(record) && *room < record.points);
            assert!(full, "{record:?} was refused with room in {room:?}");
        }
    }

    fn admitted(&self, bound: &Bound) -> Vec<(i64, &Record)> {
        let counts = |record: &&Record| match bound.shape {
            Shape::DailyQuota => record.is_owed() && !record.may_be_lost(),
            _ => true,
        };
        let records = self.records.iter().filter(|record| bound.applies_to(record)).filter(counts);
        let mut calls: Vec<_> = records.filter_map(|record| Some((record.admitted_at?.micros(), record))).collect();
        calls.sort_by_key(|call| call.0);
        calls
    }
}
