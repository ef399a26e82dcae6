//! Rate limits and quotas that are exact, with adaptive limits, reputation, penalties and holds.
//!
//! A [`Policy`] says what a plan allows, a [`Call`] says who wants what, and a [`Limiter`] gives a [`Verdict`].
//! A call is charged to every limit that applies or to none. All arithmetic is in integers, and time is an input.
//!
//! ```
//! use std::sync::Arc;
//! use quota_engine::{Account, Call, Clock, Code, LimitSpec, Limiter, Policy, Span, Timestamp};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let limits: Vec<LimitSpec> =
//!     serde_json::from_str(r#"[{"name": "burst", "algorithm": "token_bucket", "limit": 1, "period": "10s"}]"#)?;
//! let policy = Arc::new(Policy::new(&limits, None, None, None)?);
//! let call = Call::new(policy, Arc::new(Account { tenant: 1, ..Account::default() }));
//!
//! let limiter = Limiter::in_memory(Clock::standing_at(Timestamp::EPOCH));
//! assert!(limiter.check(call.clone()).await?.is_allowed());
//! let refusal = limiter.check(call).await?;
//! assert_eq!((refusal.code, refusal.retry_after), (Code::RateLimitExceeded, Some(Span::seconds(10))));
//! # Ok(())
//! # }
//! ```
//!
//! [`Limiter::run`] gives a [`Transaction`], which also settles holds, explains limits and pardons.
//! A [`store::Store`] makes the state durable, and a [`Backlog`] hands the recorded usage to a ledger.
//! `examples/actix.rs` limits an actix-web app in process.

mod algorithms;
mod calendar;
mod clock;
pub mod codec;
mod commit;
mod decision;
mod factor;
mod hold;
mod invalid;
mod journal;
mod lease;
mod oversight;
mod policy;
mod quantity;
mod state;
pub mod store;
mod subject;
mod time;

pub use algorithms::{Algorithm, Counter, Refill, Rule, WindowStart};
pub use calendar::{Calendar, Cycle};
pub use clock::Clock;
pub use commit::{Limiter, Start, Table, Transaction};
pub use decision::{Attempt, Call, Code, KeyReused, Role, Shortfall, Standing, Verdict};
pub use factor::Factor;
pub use hold::{Ending, HoldId, HoldKind, HoldStatus, HoldTerms, HoldView, Receipt};
pub use invalid::Invalid;
pub use journal::{Backlog, Entry, Page, PenaltyRecord, QUARTER_HOUR, QuotaKey, Source, Tally, Totals};
pub use oversight::{Explanation, LimitExplanation};
pub use policy::*;
pub use quantity::{Dimensions, MAX_QUANTITY, Name, POINTS, REQUESTS, Usage, check_name};
pub(crate) use state::State;
pub use store::{MemoryStore, Unavailable};
pub use subject::{Part, Subject};
pub use time::{Interval, Span, Timestamp};
