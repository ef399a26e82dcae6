//! Deciding a call at most once, however often it is sent.

use crate::state::Answer;
use crate::subject::digest;
use crate::{Call, Code, Part, Span, Subject, Transaction, Verdict};

const MEMORY: Span = Span::days(1);

/// Identifies a call across its retries.
#[derive(Debug, Clone, Copy)]
pub struct Attempt {
    key: [u8; 16],
    fingerprint: [u8; 16],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("this idempotency key was used for a different request")]
pub struct KeyReused;

impl Attempt {
    /// `request` is whatever must be the same in a retry.
    pub fn new(key: &[u8], request: &[u8]) -> Self {
        Self { key: digest(key), fingerprint: digest(request) }
    }

    /// The attempt of one call of a batch.
    pub fn part(self, index: usize) -> Self {
        Self { key: digest(&[&self.key[..], &(index as u64).to_le_bytes()].concat()), ..self }
    }
}

impl Transaction<'_> {
    /// Repeats the verdict if this attempt was allowed within the last day. A refusal spent nothing,
    /// so its retry is decided afresh.
    pub fn decide_once(&mut self, call: &Call, attempt: Attempt) -> Result<Verdict, KeyReused> {
        self.once(call.account.product, attempt, |transaction| transaction.decide(call).0)
    }

    /// Takes the attempt's key for a batch, whose calls are then decided as its parts.
    pub fn claim(&mut self, product: i64, attempt: Attempt) -> Result<(), KeyReused> {
        self.once(product, attempt, |transaction| Verdict::bare(Code::Ok, transaction.now())).map(drop)
    }

    fn once(
        &mut self,
        product: i64,
        attempt: Attempt,
        decide: impl FnOnce(&mut Self) -> Verdict,
    ) -> Result<Verdict, KeyReused> {
        let now = self.now();
        let slot = self.open(Subject::new(product, 0, Part::Attempt(attempt.key)));
        if let Some(answer) = self.state(slot).answer.as_ref().filter(|answer| now < answer.expires_at) {
            return if answer.fingerprint == attempt.fingerprint { Ok(answer.verdict.clone()) } else { Err(KeyReused) };
        }
        let verdict = decide(self);
        if verdict.is_allowed() {
            self.make_lasting();
            let answer =
                Answer { fingerprint: attempt.fingerprint, verdict: verdict.clone(), expires_at: now + MEMORY };
            self.state(slot).answer = Some(Box::new(answer));
        }
        Ok(verdict)
    }
}
