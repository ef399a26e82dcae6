//! Leases: a node that keeps losing the race for a shared state sets part of each limit aside for itself.
//!
//! The shared state lists what each node has set aside. What a node has spent of it is in a state of its own, which
//! no other node writes in the normal run of things. Any node can take a lease back by folding that state into the
//! shared one, and compare-and-swap makes the holder notice. So no call waits for a lease, and a dead node's lease
//! needs no recovery.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::algorithms::Correction;
use crate::commit::Slot;
use crate::{Call, CounterId, Factor, Limit, Part, Rule, Span, State, Subject, Timestamp, Transaction};

/// Bounds how long a bucket's refill, and a change of reputation, lag behind.
const TERM: Span = Span::millis(250);
/// A lease takes one part in this many of what is free, so leases shrink to nothing near the limit.
const SHARE: u64 = 8;
/// A lease for fewer calls than this saves nothing.
const FEWEST_CALLS: u64 = 8;

/// A lease, as the shared state lists it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Loan {
    pub holder: u64,
    until: Timestamp,
    /// From here on, what was spent under it no longer counts against any limit.
    pub moot_at: Timestamp,
    amounts: Vec<(CounterId, u64)>,
}

/// A lease, in its holder's state. That state also has a copy of the counters, from which calls are answered.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Lease {
    pub loan: Loan,
    pub granted_at: Timestamp,
    load_factor: Factor,
    calls: u64,
    /// One for each limit; limits that share a counter agree on `spent`.
    slices: Vec<Slice>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Slice {
    counter: CounterId,
    /// Before the factors. A lease ends when its holder's policy no longer gives this.
    written: Rule,
    rule: Rule,
    spent: u64,
}

impl Lease {
    pub fn spent(&self, counter: CounterId) -> u64 {
        self.slices.iter().find(|slice| slice.counter == counter).map_or(0, |slice| slice.spent)
    }

    fn covers<'l>(&self, call: &Call, mut limits: impl Iterator<Item = &'l Limit>, now: Timestamp) -> bool {
        let has_room = |limit: &Limit| {
            let written = limit.rule_for(&call.account, now);
            let slice = self.slices.iter().find(|slice| slice.counter == limit.counter && slice.written == written);
            slice.is_some_and(|slice| {
                slice.spent + call.usage.of(limit.meter()).unwrap_or(1) <= self.loan.amount(limit.counter)
            })
        };
        now < self.loan.until && self.load_factor == call.load_factor() && limits.all(has_room)
    }
}

impl Loan {
    fn amount(&self, counter: CounterId) -> u64 {
        self.amounts.iter().find(|(id, _)| *id == counter).map_or(0, |&(_, amount)| amount)
    }
}

impl State {
    /// What nodes have set aside of a counter.
    pub(crate) fn lent(&self, counter: CounterId) -> u64 {
        self.loans.iter().fold(0, |sum, loan| sum.saturating_add(loan.amount(counter)))
    }
}

/// The state on which a call's limits for one subject are decided.
#[derive(Clone, Copy)]
pub(crate) struct Seat {
    pub subject: Subject,
    pub slot: Slot,
    /// Take a lease if the call is admitted.
    wants_lease: bool,
}

impl Transaction<'_> {
    /// A seat for each subject, and the time of the decision: the latest that any of their states has seen.
    pub(crate) fn seats(&mut self, call: &Call, limits: &[(&Limit, Subject)]) -> (SmallVec<[Seat; 2]>, Timestamp) {
        let mut seats: SmallVec<[Seat; 2]> = SmallVec::new();
        for &(_, subject) in limits {
            if seats.iter().all(|seat| seat.subject != subject) {
                seats.push(self.leased_seat(call, subject).unwrap_or_else(|| self.shared_seat(call, subject)));
            }
        }
        // Giving up a lease opens a shared state, whose later time may end another lease.
        loop {
            let now = seats.iter().fold(self.now(), |now, seat| now.max(self.state(seat.slot).clock));
            let uncovered = seats.iter_mut().find(|seat| {
                let on_seat = limits.iter().filter(|limit| limit.1 == seat.subject).map(|limit| limit.0);
                self.state(seat.slot).lease.as_ref().is_some_and(|lease| !lease.covers(call, on_seat, now))
            });
            let Some(seat) = uncovered else { return (seats, now) };
            *seat = self.shared_seat(call, seat.subject);
        }
    }

    fn holder_for(&self, call: &Call, subject: Subject) -> Option<u64> {
        self.holder().filter(|_| call.hold.is_none() && matches!(subject.part, Part::Whole | Part::Key(_)))
    }

    fn leased_seat(&mut self, call: &Call, subject: Subject) -> Option<Seat> {
        let own = Subject { holder: self.holder_for(call, subject)?, ..subject };
        let slot = self.knows(&own).then(|| self.open_as_is(own))?;
        self.state(slot).lease.is_some().then_some(Seat { subject, slot, wants_lease: false })
    }

    /// The shared state, without this node's lease and those that have lapsed.
    fn shared_seat(&mut self, call: &Call, subject: Subject) -> Seat {
        let (now, holder, slot) = (self.now(), self.holder_for(call, subject), self.open_as_is(subject));
        let own_calls = self.recall(slot, |loan| Some(loan.holder) == holder || loan.until <= now);
        Seat { subject, slot, wants_lease: holder.is_some() && (self.is_contended() || own_calls >= FEWEST_CALLS) }
    }

    /// Charges the shared state with what was spent under the chosen leases, and ends them.
    /// Gives the number of calls that this node's own lease served.
    pub(crate) fn recall(&mut self, shared: Slot, chosen: impl Fn(&Loan) -> bool) -> u64 {
        if self.state(shared).loans.is_empty() {
            return 0;
        }
        let mut own_calls = 0;
        for loan in Vec::from_iter(self.state(shared).loans.extract_if(.., |loan| chosen(loan))) {
            let slot = self.open_as_is(Subject { holder: loan.holder, ..self.subject(shared) });
            let State { lease: Some(mut lease), clock: last_used_at, .. } = std::mem::take(self.state(slot)) else {
                continue;
            };
            if Some(loan.holder) == self.holder() {
                own_calls = lease.calls;
            }
            lease.slices.sort_by_key(|slice| slice.counter);
            lease.slices.dedup_by_key(|slice| slice.counter);
            let state = self.state(shared);
            let at = last_used_at.max(state.clock);
            for slice in lease.slices.iter().filter(|slice| slice.spent > 0) {
                let spending =
                    Correction { change: slice.spent as i64, charged_at: lease.granted_at, level: slice.spent };
                state
                    .with_counter(slice.counter, &slice.rule, at, |counter| counter.correct(spending, &slice.rule, at));
            }
        }
        own_calls
    }

    /// After an admission: notes what it spent of a lease, or takes a lease if one is wanted.
    pub(crate) fn tend_lease(
        &mut self,
        call: &Call,
        seat: Seat,
        charged: impl Fn(CounterId) -> u64,
        reputation: Factor,
        now: Timestamp,
    ) {
        if let Some(lease) = &mut self.state(seat.slot).lease {
            lease.calls += 1;
            lease.slices.iter_mut().for_each(|slice| slice.spent += charged(slice.counter));
        } else if let Some(holder) = self.holder().filter(|_| seat.wants_lease)
            && let Some(lease) = draw_up(self.state(seat.slot), call, seat.subject, (holder, reputation), now)
        {
            let state = self.state(seat.slot);
            state.loans.push(lease.loan.clone());
            let copy = State { loans: Vec::new(), conduct: None, lease: Some(lease.into()), ..state.clone() };
            let own = self.open_as_is(Subject { holder, ..seat.subject });
            *self.state(own) = copy;
            self.note_lease();
        }
    }
}

/// A lease on the subject's limits, for every route. `None` if it could not cover another call like this one.
fn draw_up(
    state: &mut State,
    call: &Call,
    subject: Subject,
    (holder, reputation): (u64, Factor),
    now: Timestamp,
) -> Option<Lease> {
    let (mut loan, mut slices) =
        (Loan { holder, until: now + TERM, moot_at: now + TERM, amounts: Vec::new() }, Vec::new());
    for limit in call.limits().filter(|limit| call.subject_of(limit) == subject) {
        let written = limit.rule_for(&call.account, now);
        let rule = limit.scale(written, call.load_factor(), reputation, 1);
        let lent = state.lent(limit.counter);
        let (edge, used) = state.with_counter(limit.counter, &rule, now, |counter| {
            (counter.lendable_until(&rule), counter.used(&rule, now))
        });
        let free = if rule.allows_overage() {
            crate::MAX_QUANTITY
        } else {
            rule.capacity.saturating_sub(used.saturating_add(lent))
        };
        let need = call.usage.of(limit.meter()).unwrap_or(1).max(1);
        let Some(edge) = edge.filter(|_| free / SHARE / FEWEST_CALLS >= need) else {
            if limit.applies_to(&call.route, &call.dimensions) {
                return None;
            }
            continue;
        };
        loan.until = loan.until.min(edge);
        let refilled_at = || now + TERM + rule.period.times(rule.capacity.div_ceil(rule.limit) + 1);
        loan.moot_at =
            loan.moot_at.max(if edge == Timestamp::NEVER && !rule.is_quota() { refilled_at() } else { edge });
        match loan.amounts.iter_mut().find(|(counter, _)| *counter == limit.counter) {
            Some((_, amount)) => *amount = (*amount).min(free / SHARE),
            None => loan.amounts.push((limit.counter, free / SHARE)),
        }
        slices.push(Slice { counter: limit.counter, written, rule, spent: 0 });
    }
    Some(Lease { loan, granted_at: now, load_factor: call.load_factor(), calls: 0, slices })
}
