//! Taking a prepared call through the engine, and noting the outcome.

use std::sync::Arc;
use std::time::Instant;

use actix_web::web::Data;
use futures_util::future::{Either, ready};
use quota_engine::{
    Attempt, Call, Code, KeyReused, Limiter, Receipt, Span, Timestamp, Transaction, Unavailable, Verdict,
};

use super::inquiry::{Facts, Work};
use super::{Credentials, Holding, Inquiry};
use crate::catalog::Catalog;
use crate::cluster::Limiters;
use crate::load::Loads;
use crate::platform::{Core, Denial};
use crate::traffic::{Sighting, Traffic};

pub struct Admission {
    pub core: Data<Core>,
    pub credentials: Data<Credentials>,
    pub limiters: Data<Limiters>,
    pub loads: Data<Loads>,
    pub traffic: Data<Traffic>,
}

pub struct Decision {
    pub facts: Facts,
    pub verdict: Verdict,
    /// Why the call was refused, where no limit is the reason.
    pub reason: Option<&'static str>,
    /// For an allowed call whose end the inquirer watches, with the limiter that admitted it.
    pub receipt: Option<(Arc<Receipt>, Limiter)>,
}

type Outcome = Result<(Verdict, Option<Arc<Receipt>>), KeyReused>;

impl Admission {
    pub async fn decide(&self, catalog: &Catalog, inquiry: Inquiry<'_>) -> Decision {
        self.queue(catalog, inquiry, None).await.await.expect("only an attempt can reuse a key")
    }

    /// Prepares the call and puts it in the engine's queue. The future that this gives is its decision.
    pub async fn queue<'s>(
        &'s self,
        catalog: &Catalog,
        inquiry: Inquiry<'_>,
        attempt: Option<Attempt>,
    ) -> impl Future<Output = Result<Decision, KeyReused>> + use<'s> {
        let (started, now) = (Instant::now(), self.core.clock.now());
        let watched = matches!(inquiry.holding, Holding::Watched(_));
        let (facts, mut work) = self.prepare(catalog, inquiry, now).await;
        if !self.core.feed.is_fresh(started) {
            work = Work::TurnAway(None, Denial::UNAVAILABLE);
        }
        let denial = match work {
            Work::Decide(_) => None,
            Work::Refuse(_, denial) | Work::TurnAway(_, denial) => Some(denial),
            Work::Blocked { .. } => Some(Denial { code: Code::Banned, reason: "calls from this address are blocked" }),
        };
        let (work, mut limiter) = (Arc::new(work), self.limiters.of(facts.product));
        let outcome = match work.settled(now) {
            Some(verdict) => Either::Left(ready(Ok(Ok((verdict, None))))),
            None if self.limiters.stand_in(facts.product).is_some() => {
                Either::Left(ready(Err(Unavailable::because("Redis is away"))))
            }
            None => {
                let work = work.clone();
                Either::Right(limiter.run(move |transaction| work.run(transaction, attempt, watched)))
            }
        };
        async move {
            let mut outcome = outcome.await;
            // An idempotent call is never decided alone, since only Redis knows whether it has been already.
            if let (Err(_), Work::Decide(call), None) = (&outcome, &*work, attempt)
                && let Some((local, nodes)) = self.limiters.stand_in(facts.product)
            {
                if call.limits().any(|limit| limit.rule.is_quota() && limit.applies_to(&call.route, &call.dimensions)) {
                    self.limiters.note_fallback_use();
                }
                let alone = Work::Decide(Call { share_of: Some(nodes), ..call.clone() });
                (limiter, outcome) = (local, local.run(move |transaction| alone.run(transaction, None, watched)).await);
            }
            let undecided = |_| Ok((Verdict::bare(denial.unwrap_or(Denial::UNAVAILABLE).code, now), None));
            let (verdict, receipt) = outcome.unwrap_or_else(undecided)?;
            let receipt = receipt.map(|receipt| (receipt, limiter.clone()));
            let reason = denial.filter(|denial| denial.code == verdict.code).map(|denial| denial.reason);
            let decision = Decision { facts, verdict, reason, receipt };
            self.traffic.note(&decision.sighting(), started.elapsed());
            Ok(decision)
        }
    }
}

impl Work {
    /// The verdict, if the engine has no part in it.
    fn settled(&self, now: Timestamp) -> Option<Verdict> {
        match *self {
            Self::TurnAway(None, denial) => Some(Verdict::bare(denial.code, now)),
            Self::Blocked { until } => {
                let retry_after = (until != Timestamp::NEVER).then(|| until - now);
                Some(Verdict { retry_after, ..Verdict::bare(Code::Banned, now) })
            }
            _ => None,
        }
    }

    fn run(&self, transaction: &mut Transaction, attempt: Option<Attempt>, watched: bool) -> Outcome {
        let verdict = match (self, attempt) {
            (Self::Decide(call), None) => {
                let (verdict, receipt) = transaction.decide(call);
                return Ok((verdict, receipt.filter(|_| watched).map(Arc::new)));
            }
            (Self::Decide(call), Some(attempt)) => transaction.decide_once(call, attempt)?,
            (Self::Refuse(call, denial), _) => transaction.refuse(call, denial.code),
            (Self::TurnAway(call, denial), _) => {
                call.iter().for_each(|call| transaction.count_stray(call));
                Verdict::bare(denial.code, transaction.now())
            }
            (Self::Blocked { .. }, _) => Verdict::bare(Code::Banned, transaction.now()),
        };
        Ok((verdict, None))
    }
}

impl Decision {
    pub fn tenant(&self) -> Option<&str> {
        self.facts.caller.as_ref().map(|caller| caller.tenant.slug.as_str())
    }

    pub fn route(&self) -> Option<&str> {
        self.facts.route.as_ref().map(|route| route.name.as_str())
    }

    pub async fn wait_out_delay(&self) {
        if self.verdict.delay > Span::ZERO {
            tokio::time::sleep(self.verdict.delay.into()).await;
        }
    }

    fn sighting(&self) -> Sighting<'_> {
        let Facts { product, address, ref caller, cost, .. } = self.facts;
        Sighting {
            product,
            tenant: caller.as_ref().map_or(0, |caller| caller.tenant.account.tenant),
            key: caller.as_ref().and_then(|caller| caller.key.as_ref()).map(|key| key.terms.id),
            address,
            route: self.route().unwrap_or_default(),
            cost,
            verdict: &self.verdict,
            reason: self.reason,
        }
    }
}
