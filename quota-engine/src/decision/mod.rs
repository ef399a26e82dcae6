//! Deciding a call: every limit is judged first, and then all are charged or none.

mod call;
mod conduct;
mod idempotency;
mod verdict;

use smallvec::SmallVec;

pub use self::call::Call;
pub use self::idempotency::{Attempt, KeyReused};
pub(crate) use self::verdict::until;
pub use self::verdict::{Code, Role, Shortfall, Standing, Verdict};
use crate::commit::Slot;
use crate::hold::{Debit, Receipt};
use crate::{Algorithm, Counter, Entry, Factor, HoldKind, Limit, Rule, Scope, Span, Timestamp, Transaction};

/// A shed call has no limit to wait for. Load is measured several times within this.
const SHED_WAIT: Span = Span::seconds(1);

/// One limit's part in a decision.
struct Claim<'c> {
    limit: &'c Limit,
    slot: Slot,
    rule: Rule,
    amount: u64,
    need: u64,
    delay: Span,
    shortfall: Option<Shortfall>,
}

impl Claim<'_> {
    /// A shadow rate limit spends nothing on a call that it would have refused. A quota counts all that was used.
    fn is_charged(&self) -> bool {
        self.shortfall.is_none() || self.rule.is_quota()
    }
}

impl Transaction<'_> {
    /// Decides `call`. If it is allowed it is charged and recorded, and the receipt can correct it later.
    pub fn decide(&mut self, call: &Call) -> (Verdict, Option<Receipt>) {
        let applicable = call.limits().filter(|limit| limit.applies_to(&call.route, &call.dimensions));
        let limits: SmallVec<[_; 4]> = applicable.map(|limit| (&**limit, call.subject_of(limit))).collect();
        if call.share_of.is_some() && limits.iter().any(|(limit, _)| limit.needs_store()) {
            return (Verdict::bare(Code::StoreUnavailable, self.now()), None);
        }
        let (seats, now, reputation, claims) = 'judging: loop {
            let (seats, now) = self.seats(call, &limits);
            let seat_of = |subject| seats.iter().find(|seat| seat.subject == subject).map(|seat| seat.slot);
            let reputation = self.reputation_factor(call, seat_of(call.home()), now);
            let mut claims: SmallVec<[Claim; 4]> = SmallVec::new();
            for &(limit, subject) in &limits {
                let slot = seat_of(subject).expect("each subject has a seat");
                let claim = self.judge(call, limit, slot, reputation, now);
                if self.needs_what_is_lent(&claim, now) {
                    // This can move the state's time on, so even the seats are chosen again.
                    self.recall(slot, |_| true);
                    continue 'judging;
                }
                claims.push(claim);
            }
            break (seats, now, reputation, claims);
        };

        let mut verdict = verdict_of(&claims, now);
        if verdict.is_allowed() && call.is_shed() {
            verdict = Verdict { retry_after: Some(SHED_WAIT), ..Verdict::bare(Code::Overloaded, now) };
        }
        self.discipline(call, &mut verdict);

        let source = call.source(now);
        let receipt = if verdict.is_allowed() {
            if claims.iter().any(|claim| claim.shortfall.is_some()) {
                self.record(&Entry::Refusal { source: source.clone(), shadow: true });
            }
            let debits = self.charge_all(&claims, call, now);
            for &seat in seats.iter().filter(|_| self.holder().is_some()).collect::<SmallVec<[_; 2]>>() {
                let on_seat = claims.iter().filter(|claim| claim.slot == seat.slot && claim.is_charged());
                let charged = |counter| {
                    on_seat.clone().find(|claim| claim.limit.counter == counter).map_or(0, |claim| claim.amount)
                };
                self.tend_lease(call, seat, charged, reputation, now);
            }
            let receipt =
                self.admit(Receipt { source, admitted_at: now, usage: call.usage.clone(), debits }, call.hold);
            verdict.hold = call.hold.map(|terms| terms.id);
            Some(receipt)
        } else {
            verdict.delay = Span::ZERO;
            self.record(&Entry::Refusal { source, shadow: false });
            None
        };
        // A node on its own does not know where a quota stands.
        let shown = |claim: &&Claim| {
            claim.rule.algorithm != Algorithm::Bandwidth && !(claim.rule.is_quota() && call.share_of.is_some())
        };
        for claim in claims.iter().filter(shown) {
            let state = self.state(claim.slot);
            verdict.limits.push(state.with_counter(claim.limit.counter, &claim.rule, now, |c| standing(claim, c, now)));
        }
        (verdict, receipt)
    }

    /// Charges a call that was refused before it got here to the limits that count addresses, if they have room.
    pub fn count_stray(&mut self, call: &Call) {
        for limit in
            call.limits().filter(|limit| limit.scope == Scope::Ip && limit.applies_to(&call.route, &call.dimensions))
        {
            let slot = self.open(call.subject_of(limit));
            let now = self.now().max(self.state(slot).clock);
            let claim = self.judge(call, limit, slot, Factor::ONE, now);
            if claim.shortfall.is_none() {
                self.charge_all(&[claim], call, now);
            }
        }
    }

    /// `home` is the tenant's or the address's state, if it is open already.
    pub(crate) fn reputation_factor(&mut self, call: &Call, home: Option<Slot>, now: Timestamp) -> Factor {
        call.policy.reputation.as_ref().map_or(Factor::ONE, |reputation| {
            let age = if call.account.tenant == 0 { Span::ZERO } else { now - call.account.created_at };
            let home = home.unwrap_or_else(|| self.open_as_is(call.home()));
            reputation.factor(age, self.state(home).blemish, now)
        })
    }

    /// Whether the claim's answer depends on how much other nodes have spent of their leases.
    fn needs_what_is_lent(&mut self, claim: &Claim, now: Timestamp) -> bool {
        let (state, Claim { limit, rule, need, .. }) = (self.state(claim.slot), claim);
        let lent = state.lent(limit.counter);
        lent > 0
            && state.with_counter(limit.counter, rule, now, |counter| {
                counter.fits_at(lent.saturating_add(*need), rule, now) > now
            })
    }

    fn charge_all(&mut self, claims: &[Claim], call: &Call, now: Timestamp) -> Vec<Debit> {
        let mut debits: Vec<Debit> = Vec::with_capacity(claims.len());
        for &Claim { limit, slot, rule, amount, .. } in claims.iter().filter(|claim| claim.is_charged()) {
            let (subject, counter) = (self.subject(slot), limit.counter);
            // Two quotas over the same use, such as a soft and a hard one, share a counter.
            if !debits.iter().any(|debit| debit.counter == counter && debit.subject == subject) {
                let mut debit = Debit {
                    subject,
                    counter,
                    meter: limit.meter().into(),
                    rule,
                    amount,
                    level: 0,
                    shadow: limit.is_shadow(),
                };
                self.charge(slot, &mut debit, now, call.hold);
                debits.push(debit);
            }
        }
        debits
    }

    fn judge<'c>(
        &mut self,
        call: &Call,
        limit: &'c Limit,
        slot: Slot,
        reputation: Factor,
        now: Timestamp,
    ) -> Claim<'c> {
        let written = limit.rule_for(&call.account, now);
        let amount = match written.algorithm {
            Algorithm::Concurrency { .. } => Some(1),
            Algorithm::Bandwidth => Some(0),
            _ => call.usage.of(limit.meter()),
        };
        // A call that will learn its amount only afterwards needs the limit not to be used up.
        let need = amount.unwrap_or(1);
        let written = call.share_of.map_or(written, |nodes| written.share(nodes, need));
        let rule = limit.scale(written, call.load_factor(), reputation, need);
        let (delay, shortfall) = self.state(slot).with_counter(limit.counter, &rule, now, |counter| {
            if need > written.largest_call() {
                return (Span::ZERO, Some(Shortfall { code: Code::CostTooHigh, wait: None }));
            }
            let reserves = call.hold.is_some_and(|terms| terms.kind == HoldKind::Reserved || rule.counts_slots());
            let list_full = reserves.then(|| counter.reservations()?.full_until()).flatten();
            let fits_at = counter.fits_at(need, &rule, now).max(list_full.unwrap_or(now));
            if fits_at <= now {
                let waits = need > 0 && !limit.is_shadow();
                return (if waits { counter.delay(&rule, now) } else { Span::ZERO }, None);
            }
            let unloaded = limit.scale(written, Factor::ONE, reputation, need);
            let code = if limit.scope == Scope::Product || counter.fits_at(need, &unloaded, now) <= now {
                Code::Overloaded
            } else if rule.is_quota() {
                Code::QuotaExceeded
            } else {
                Code::RateLimitExceeded
            };
            (Span::ZERO, Some(Shortfall { code, wait: until(fits_at, now) }))
        });
        Claim { limit, slot, rule, amount: amount.unwrap_or(0), need, delay, shortfall }
    }
}

/// The first code that applies, and the longest wait.
fn verdict_of(claims: &[Claim], now: Timestamp) -> Verdict {
    let enforced = claims.iter().filter(|claim| !claim.limit.is_shadow());
    let violated = enforced.filter_map(|claim| Some((claim.limit, claim.shortfall?)));
    let Some((limit, first)) = violated.clone().min_by_key(|(_, shortfall)| shortfall.code) else {
        let delay = claims.iter().map(|claim| claim.delay).max().unwrap_or_default();
        return Verdict { delay, ..Verdict::bare(Code::Ok, now) };
    };
    let own_status = limit.spec.status.filter(|_| first.code.status() == 429 || limit.scope == Scope::Product);
    Verdict {
        status: own_status.unwrap_or(first.code.status()),
        retry_after: violated.map(|(_, shortfall)| shortfall.wait).try_fold(Span::ZERO, |a, b| Some(a.max(b?))),
        ..Verdict::bare(first.code, now)
    }
}

fn standing(claim: &Claim, counter: &Counter, now: Timestamp) -> Standing {
    let Claim { limit, rule, .. } = claim;
    let role = match limit.scope {
        _ if limit.is_shadow() => Role::Shadow,
        Scope::Product => Role::Ceiling,
        _ if rule.allows_overage() => Role::Overage,
        _ => Role::Enforced,
    };
    let window = match counter.quota() {
        Some(quota) => until(quota.period.end, quota.period.start),
        None if rule.counts_slots() => None,
        None => Some(Span::from_micros((rule.period.micros() * u128::from(rule.capacity)).div_ceil(rule.limit.into()))),
    };
    Standing {
        name: limit.spec.name.clone(),
        role,
        capacity: rule.capacity,
        remaining: rule.capacity.saturating_sub(counter.used(rule, now)),
        reset: until(counter.whole_at(rule, now), now),
        window,
        counts_slots: rule.counts_slots(),
        need: claim.need,
        shortfall: claim.shortfall,
    }
}
