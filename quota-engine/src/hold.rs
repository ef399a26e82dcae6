//! Charging an admitted call, and putting it right once its real usage is known.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::algorithms::{Correction, Reservation};
use crate::commit::Slot;
use crate::{
    Algorithm, Counter, CounterId, Entry, MAX_QUANTITY, Name, Part, QuotaKey, Rule, Source, Span, Subject, Timestamp,
    Transaction, Usage,
};

/// How long after it lapses a hold can still be settled, or its ending repeated.
const MEMORY: Span = Span::days(7);

/// Sixteen random bytes, chosen by the caller.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct HoldId(pub [u8; 16]);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct HoldTerms {
    pub id: HoldId,
    pub ttl: Span,
    pub kind: HoldKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum HoldKind {
    /// Quota and slots are set aside until the hold ends or lapses. Nothing is billed before a settle.
    Reserved,
    /// The usage is billed now, and stands unless the hold is ended. Slots follow [`Transaction::keep_slots`].
    Billed,
    /// As `Billed`, but the hold is not stored: whoever has the receipt can [`Transaction::amend`] it.
    SlotsOnly,
}

/// What an admitted call was charged, and where.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    pub(crate) source: Source,
    pub(crate) admitted_at: Timestamp,
    pub(crate) usage: Usage,
    pub(crate) debits: Vec<Debit>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Debit {
    pub subject: Subject,
    pub counter: CounterId,
    pub meter: Name,
    pub rule: Rule,
    pub amount: u64,
    /// What the counter had in use just after the charge.
    pub level: u64,
    pub shadow: bool,
}

/// How a call ended.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Ending {
    /// It used these amounts, and of any other meter what it was admitted with.
    Settled(BTreeMap<Name, u64>),
    /// It is not billed. Quota and slots come back; rate allowance does not.
    Released,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Hold {
    receipt: Receipt,
    terms: HoldTerms,
    expires_at: Timestamp,
    status: HoldStatus,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
/// Where a hold is in its life.
pub enum HoldStatus {
    Open,
    Expired,
    Released,
    Settled,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HoldView {
    pub status: HoldStatus,
    pub expires_at: Timestamp,
    /// As reserved or, once settled, as used.
    pub usage: Usage,
}

impl Hold {
    pub fn forgotten_at(&self) -> Timestamp {
        self.expires_at + MEMORY
    }

    fn view(&self, now: Timestamp) -> HoldView {
        let lapsed = self.terms.kind == HoldKind::Reserved && self.status == HoldStatus::Open && now >= self.expires_at;
        let status = if lapsed { HoldStatus::Expired } else { self.status };
        HoldView { status, expires_at: self.expires_at, usage: self.receipt.usage.clone() }
    }
}

impl Receipt {
    pub fn takes_slots(&self) -> bool {
        self.debits.iter().any(|debit| debit.rule.counts_slots())
    }

    /// Whether any bandwidth limit applies to the call's response, and the most to send between two pauses.
    pub fn pace_step(&self) -> Option<u64> {
        let tenth_of_a_second = |rule: Rule| u128::from(rule.limit) * Span::millis(100).micros() / rule.period.micros();
        self.paces().map(|debit| tenth_of_a_second(debit.rule).clamp(1, 1 << 20) as u64).min()
    }

    fn paces(&self) -> impl Iterator<Item = &Debit> {
        self.debits.iter().filter(|debit| debit.rule.algorithm == Algorithm::Bandwidth && !debit.shadow)
    }
}

impl Transaction<'_> {
    pub(crate) fn admit(&mut self, receipt: Receipt, hold: Option<HoldTerms>) -> Receipt {
        let now = receipt.admitted_at;
        if hold.is_none_or(|terms| terms.kind != HoldKind::Reserved) {
            self.record(&Entry::Usage { source: receipt.source.clone(), usage: receipt.usage.clone(), replaces: None });
        }
        if let Some(terms) = hold.filter(|terms| terms.kind != HoldKind::SlotsOnly) {
            let hold = Hold { receipt: receipt.clone(), terms, expires_at: now + terms.ttl, status: HoldStatus::Open };
            self.state_of(hold_subject(receipt.source.product, terms.id)).hold = Some(Box::new(hold));
        }
        receipt
    }

    pub(crate) fn charge(&mut self, slot: Slot, debit: &mut Debit, now: Timestamp, hold: Option<HoldTerms>) {
        let Debit { rule, amount, .. } = *debit;
        let reserving =
            hold.filter(|terms| rule.counts_slots() || (rule.is_quota() && terms.kind == HoldKind::Reserved));
        debit.level = self.update_in(slot, debit, now, |counter, now| {
            match reserving.zip(counter.reservations()) {
                Some((terms, reserved)) => {
                    reserved.add(Reservation { hold: terms.id, amount, expires_at: now + terms.ttl });
                }
                None => counter.charge(amount, &rule, now),
            }
            counter.used(&rule, now)
        });
    }

    /// Puts right a call that was admitted without a stored hold. Do it at most once.
    pub fn amend(&mut self, receipt: &Receipt, ending: &Ending) {
        self.end(receipt, None, true, ending);
    }

    /// Ends a hold. A settle counts even after expiry or release, but only the first one does.
    pub fn end_hold(&mut self, product: i64, id: HoldId, ending: &Ending) -> Option<HoldView> {
        self.with_hold(product, id, |transaction, hold| {
            if hold.status == HoldStatus::Settled
                || (hold.status == HoldStatus::Released && *ending == Ending::Released)
            {
                return;
            }
            transaction.make_lasting();
            let reserved = hold.terms.kind == HoldKind::Reserved;
            let billed = !reserved && hold.status == HoldStatus::Open;
            let used = transaction.end(&hold.receipt, reserved.then_some(id), billed, ending);
            hold.status = HoldStatus::Released;
            if let Some(used) = used {
                (hold.status, hold.receipt.usage) = (HoldStatus::Settled, used);
            }
        })
    }

    /// Lets an open hold last for `ttl` from now. One that has lapsed stays so: its place may be taken.
    pub fn extend_hold(&mut self, product: i64, id: HoldId, ttl: Option<Span>) -> Option<HoldView> {
        self.with_hold(product, id, |transaction, hold| {
            let now = transaction.now();
            if hold.view(now).status != HoldStatus::Open || hold.terms.kind != HoldKind::Reserved {
                return;
            }
            let expires_at = now + ttl.unwrap_or(hold.terms.ttl);
            hold.expires_at = expires_at;
            for debit in hold.receipt.debits.iter().filter(|debit| debit.rule.reserves()) {
                transaction.update(debit, now, |counter, _| {
                    let reserved = counter.reservations()?;
                    reserved.remove(id).map(|reservation| reserved.add(Reservation { expires_at, ..reservation }))
                });
            }
        })
    }

    /// Keeps the slots of a call that is still in flight for `ttl` from now or, with `None`, frees them.
    pub fn keep_slots(&mut self, receipt: &Receipt, hold: HoldId, ttl: Option<Span>) {
        for debit in receipt.debits.iter().filter(|debit| debit.rule.counts_slots()) {
            self.update(debit, self.now(), |counter, now| {
                let slots = counter.reservations()?;
                slots.remove(hold);
                ttl.map(|ttl| slots.add(Reservation { hold, amount: 1, expires_at: now + ttl }))
            });
        }
    }

    pub fn hold(&mut self, product: i64, id: HoldId) -> Option<HoldView> {
        self.with_hold(product, id, |_, _| ())
    }

    /// Charges `bytes` of a response to its bandwidth limits, and says how long to wait before sending them.
    pub fn pace(&mut self, receipt: &Receipt, bytes: u64) -> Span {
        let delays = receipt.paces().map(|debit| {
            self.update(debit, self.now(), |counter, now| {
                let delay = counter.delay(&debit.rule, now);
                counter.charge(bytes, &debit.rule, now);
                delay
            })
        });
        delays.max().unwrap_or_default()
    }

    fn with_hold(&mut self, product: i64, id: HoldId, work: impl FnOnce(&mut Self, &mut Hold)) -> Option<HoldView> {
        let (slot, now) = (self.open(hold_subject(product, id)), self.now());
        let mut hold = self.state(slot).hold.take().filter(|hold| now < hold.forgotten_at())?;
        work(self, &mut hold);
        Some(self.state(slot).hold.insert(hold).view(now))
    }

    /// `billed` says whether the ledger and the quotas have the receipt's usage. Gives the usage that stands.
    fn end(&mut self, receipt: &Receipt, hold: Option<HoldId>, billed: bool, ending: &Ending) -> Option<Usage> {
        let used = match ending {
            Ending::Settled(amounts) => Some(receipt.usage.clone().with(amounts)),
            Ending::Released => None,
        };
        for debit in receipt.debits.iter().filter(|debit| debit.rule.algorithm != Algorithm::Bandwidth) {
            let charged = if billed || !debit.rule.is_quota() { debit.amount } else { 0 };
            let real = match &used {
                Some(used) => used.of(&debit.meter).unwrap_or(0),
                None if debit.rule.is_quota() => 0,
                None => charged,
            };
            let change = real.min(MAX_QUANTITY) as i64 - charged.min(MAX_QUANTITY) as i64;
            // The debit's rule may be out of date, so a counter with nothing to put right is left alone.
            if change == 0 && !debit.rule.reserves() {
                continue;
            }
            let correction = Correction { change, charged_at: receipt.admitted_at, level: debit.level };
            self.update(debit, self.now(), |counter, now| {
                hold.and_then(|id| counter.reservations()?.remove(id));
                counter.correct(correction, &debit.rule, now);
            });
        }
        let replaces = billed.then(|| receipt.usage.clone());
        if used != replaces {
            self.record(&Entry::Usage {
                source: receipt.source.clone(),
                usage: used.clone().unwrap_or_default(),
                replaces,
            });
        }
        used
    }

    fn update<T>(&mut self, debit: &Debit, now: Timestamp, work: impl FnOnce(&mut Counter, Timestamp) -> T) -> T {
        let slot = self.open(debit.subject);
        self.update_in(slot, debit, now, work)
    }

    /// Works on a debit's counter, and journals what that does to a quota.
    fn update_in<T>(
        &mut self,
        slot: Slot,
        debit: &Debit,
        now: Timestamp,
        work: impl FnOnce(&mut Counter, Timestamp) -> T,
    ) -> T {
        let state = self.state(slot);
        let now = now.max(state.clock);
        let (result, moved) = state.with_counter(debit.counter, &debit.rule, now, |counter| {
            let before = counter.quota().map_or(0, |quota| quota.used);
            let result = work(counter, now);
            (result, counter.quota().map(|quota| (quota.period, quota.used.wrapping_sub(before) as i64)))
        });
        if let Some((period, change)) = moved.filter(|&(_, change)| change != 0) {
            let key = QuotaKey { subject: self.subject(slot), counter: debit.counter, period };
            self.record(&Entry::Quota { key, change });
        }
        result
    }
}

fn hold_subject(product: i64, id: HoldId) -> Subject {
    Subject::new(product, 0, Part::Hold(id.0))
}
