//! One admitted call, from its admission to its last byte: its slots, its pace and its bill.

use std::sync::Arc;
use std::time::Duration;

use actix_web::http::StatusCode;
use actix_web::http::header::HeaderMap;
use quota_engine::{Ending, HoldId, Limiter, Receipt, Span, Transaction};
use tokio::task::JoinHandle;

use super::headers::{self, Reported};
use crate::admission::Decision;
use crate::load::InFlight;
use crate::platform::Problem;

/// A node that dies frees its slots after this long.
pub const SLOT_LEASE: Span = Span::seconds(5);
const RENEW_EVERY: Duration = Duration::from_millis(1500);
/// A correction that the store does not take is offered again each second, this many times.
const CORRECTION_TRIES: u32 = 900;
/// A step is about this much of the allowance, so a stream keeps its pace through an outage of the store.
const STEP_WITHOUT_STORE: Span = Span::millis(100);

/// Dropping it ends the call, so a client that hangs up frees its slot at once.
pub struct Exchange {
    limiter: Limiter,
    receipt: Arc<Receipt>,
    /// The product and id of a hold that the upstream can settle too.
    stored_hold: Option<(i64, HoldId)>,
    slots: Option<(HoldId, JoinHandle<()>)>,
    in_flight: Option<InFlight>,
    forwarded: bool,
}

impl Exchange {
    /// `None` if the call was refused.
    pub fn begin(decision: &mut Decision) -> Option<Self> {
        let (receipt, limiter) = decision.receipt.take()?;
        let reserves = decision.facts.route.as_ref().is_some_and(|route| !route.reserve.is_empty());
        let slots = decision.verdict.hold.filter(|_| receipt.takes_slots()).map(|id| {
            let (limiter, receipt) = (limiter.clone(), receipt.clone());
            let renew = async move {
                loop {
                    tokio::time::sleep(RENEW_EVERY).await;
                    keep_slots(&limiter, &receipt, id, Some(SLOT_LEASE));
                }
            };
            (id, actix_web::rt::spawn(renew))
        });
        let stored_hold = decision.verdict.hold.filter(|_| reserves).map(|id| (decision.facts.product, id));
        Some(Self { limiter, receipt, stored_hold, slots, in_flight: None, forwarded: false })
    }

    /// From here on the upstream does the work, so the call is billed even if the client leaves.
    pub fn forward(&mut self, in_flight: Option<InFlight>) {
        (self.forwarded, self.in_flight) = (true, in_flight);
    }

    /// Records the real usage before the client sees the answer.
    pub async fn answered(&mut self, status: StatusCode, headers: &HeaderMap, waited: Duration) {
        self.in_flight.iter().for_each(|call| call.answered(waited, status.is_server_error()));
        match headers::reported_usage(headers) {
            _ if status.is_server_error() => self.end(Ending::Released).await,
            Reported::Amounts(amounts) => self.end(Ending::Settled(amounts)).await,
            Reported::Nothing | Reported::Pending => {}
        }
    }

    pub async fn failed(&mut self, problem: &Problem, waited: Duration) {
        // A client that breaks off its own upload has had the upstream's work, and says nothing of its health.
        if problem.status >= 500 {
            self.answered(StatusCode::BAD_GATEWAY, &HeaderMap::new(), waited).await;
        }
    }

    /// A WebSocket can stay open for hours, and is no measure of the upstream's load.
    pub fn leave_flight(&mut self) {
        self.in_flight = None;
    }

    /// The most bytes to send at once, if a bandwidth limit applies.
    pub fn pace_step(&self) -> Option<usize> {
        self.receipt.pace_step().map(|step| step as usize)
    }

    pub async fn pace(&self, bytes: usize) {
        let receipt = self.receipt.clone();
        let wait = self.limiter.run(move |transaction| transaction.pace(&receipt, bytes as u64)).await;
        let wait = wait.unwrap_or(STEP_WITHOUT_STORE);
        if wait > Span::ZERO {
            tokio::time::sleep(wait.into()).await;
        }
    }

    /// The correction is queued at once, and is seen through whether or not the future is awaited.
    fn end(&self, ending: Ending) -> impl Future<Output = ()> + use<> {
        let (limiter, receipt, stored_hold) = (self.limiter.clone(), self.receipt.clone(), self.stored_hold);
        let correct = move |transaction: &mut Transaction| {
            // The receipt also serves where Redis has lost the hold.
            if stored_hold.and_then(|(product, id)| transaction.end_hold(product, id, &ending)).is_none() {
                transaction.amend(&receipt, &ending);
            }
        };
        let (first_try, (tried, was_tried)) = (limiter.run(correct.clone()), tokio::sync::oneshot::channel());
        let see_through = async move {
            let mut outcome = first_try.await;
            let _ = tried.send(());
            for _ in 0..CORRECTION_TRIES {
                if outcome.is_ok() {
                    return;
                }
                tokio::time::sleep(Duration::from_secs(1)).await;
                outcome = limiter.run(correct.clone()).await;
            }
            tracing::error!("a call stays billed as it was admitted, because the store took no correction");
        };
        // A worker that is shutting down drops its calls outside any runtime.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(see_through);
        }
        async { was_tried.await.unwrap_or_default() }
    }
}

/// Queued at once, so it comes before the same client's next call. If it fails, the lease runs out by itself.
fn keep_slots(limiter: &Limiter, receipt: &Arc<Receipt>, id: HoldId, ttl: Option<Span>) {
    let receipt = receipt.clone();
    drop(limiter.run(move |transaction| transaction.keep_slots(&receipt, id, ttl)));
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if let Some((id, renewal)) = self.slots.take() {
            renewal.abort();
            keep_slots(&self.limiter, &self.receipt, id, None);
        }
        if !self.forwarded {
            drop(self.end(Ending::Released));
        }
    }
}
