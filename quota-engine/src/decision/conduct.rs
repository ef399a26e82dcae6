//! A caller's conduct as part of a decision: penalties that are running, and those that this call earns.

use compact_str::ToCompactString;

use crate::{Call, Code, Entry, Part, Penalty, PenaltyKind, PenaltyRecord, Transaction, Verdict};

impl Transaction<'_> {
    /// Records the refusal of a known caller for a reason outside its limits. A running ban may come before `code`.
    pub fn refuse(&mut self, call: &Call, code: Code) -> Verdict {
        let now = self.now();
        let mut verdict = Verdict::bare(code, now);
        let conduct = &self.state_of(call.principal()).conduct;
        let ban = conduct
            .as_ref()
            .and_then(|conduct| conduct.penalty(now))
            .filter(|penalty| penalty.kind == PenaltyKind::Ban);
        if let Some(ban) = ban.filter(|_| Code::Banned < code && call.policy.penalties.is_some()) {
            impose(ban, &mut verdict);
        }
        self.record(&Entry::Refusal { source: call.source(now), shadow: false });
        verdict
    }

    pub(super) fn discipline(&mut self, call: &Call, verdict: &mut Verdict) {
        let Some(rules) = call.policy.penalties.as_ref().filter(|_| call.share_of.is_none()) else { return };
        let now = verdict.decided_at;
        let slot = self.open_as_is(call.principal());
        let subject = self.subject(slot);
        // Strangers share the overflow bucket, and must not be punished for one another.
        if subject.part == Part::Overflow {
            return;
        }
        let conduct = &mut self.state(slot).conduct;
        if let Some(penalty) = conduct.as_ref().and_then(|conduct| conduct.penalty(now)) {
            impose(penalty, verdict);
        }
        let (Code::RateLimitExceeded | Code::Cooldown, Some(wait)) = (verdict.code, verdict.retry_after) else {
            if let Some(conduct) = conduct.as_mut().filter(|_| verdict.is_allowed()) {
                conduct.admitted(now);
            }
            return;
        };
        let conduct = conduct.get_or_insert_default();
        if !conduct.refused(rules, wait, now) {
            return;
        }
        if let Some(penalty) = conduct.strike(rules, now) {
            impose(penalty, verdict);
            let strikes = conduct.strikes(now).count() as u32;
            let caller = match subject.part {
                Part::User(_) => call.user.clone(),
                Part::Address(_) => call.address.map(|address| address.to_canonical().to_compact_string()),
                _ => None,
            };
            let record = PenaltyRecord { subject, penalty, began_at: now, strikes, caller: caller.unwrap_or_default() };
            self.record(&Entry::Penalty(record));
            self.make_lasting();
        }
        if let Some(reputation) = &call.policy.reputation {
            let home = self.state_of(call.home());
            home.blemish = Some(reputation.strike(home.blemish, now));
        }
    }
}

/// The wait is the longer of the penalty's and the limits', so that a retry after it passes.
fn impose(penalty: Penalty, verdict: &mut Verdict) {
    verdict.code = match penalty.kind {
        PenaltyKind::Cooldown => Code::Cooldown,
        PenaltyKind::Ban => Code::Banned,
    };
    verdict.status = verdict.code.status();
    verdict.retry_after = verdict.retry_after.max(Some(penalty.until - verdict.decided_at));
}
