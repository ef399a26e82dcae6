//! What a caller may do: the plan's rules, and the terms of one tenant and one key.

mod adaptive;
mod limit;
mod penalty;
mod reputation;
mod spec;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::adaptive::Adaptive;
pub use self::limit::{CounterId, Limit, MAX_LIMITS, Origin};
pub use self::penalty::{Conduct, Penalties, Penalty, PenaltyKind, Step};
pub use self::reputation::{Blemish, Reputation};
pub use self::spec::{AlgorithmName, LimitSpec, Mode, OnStoreFailure, Override, Scope};
use crate::{Calendar, Cycle, Interval, Invalid, Name, Timestamp};

/// A plan, ready to decide by. Its tenants share it.
#[derive(Debug, Clone, Default)]
pub struct Policy {
    /// The plan's limits in order, then the product's.
    pub limits: Vec<Arc<Limit>>,
    pub adaptive: Option<Adaptive>,
    pub reputation: Option<Reputation>,
    pub penalties: Option<Penalties>,
}

impl Policy {
    pub fn new(
        limits: &[LimitSpec],
        adaptive: Option<Adaptive>,
        reputation: Option<Reputation>,
        penalties: Option<Penalties>,
    ) -> Result<Self, Invalid> {
        let limits = Limit::compile_all(limits, Origin::Plan)?;
        adaptive.as_ref().map(Adaptive::check).transpose().map_err(|error| error.within("adaptive"))?;
        reputation.as_ref().map(Reputation::check).transpose().map_err(|error| error.within("reputation"))?;
        penalties.as_ref().map(Penalties::check).transpose().map_err(|error| error.within("penalties"))?;
        Ok(Self { limits, adaptive, reputation, penalties })
    }
}

/// What is particular to one tenant. The default is an anonymous caller of product 0.
#[derive(Debug, Clone, Default)]
pub struct Account {
    pub product: i64,
    /// Zero for anonymous callers, who are counted by address.
    pub tenant: i64,
    pub calendar: Calendar,
    /// Reputation is earned from this instant.
    pub created_at: Timestamp,
    /// By the name of a limit of the plan.
    pub overrides: BTreeMap<Name, Override>,
    pub grants: Vec<Grant>,
    /// Counts the tenant's plan changes, so that usage is priced by the plan it happened under.
    pub segment: u32,
    /// A billing period worked out ahead, to spare each call the calendar. Any value is correct.
    pub known_period: Interval,
}

impl Account {
    pub fn billing_period(&self, now: Timestamp) -> Interval {
        if self.known_period.contains(now) { self.known_period } else { self.calendar.period(Cycle::Billing, now) }
    }
}

/// Raises one limit of a tenant's plan until it expires.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub limit: Name,
    pub amount: u64,
    pub expires_at: Timestamp,
}

/// What is particular to one key.
#[derive(Debug, Clone, Default)]
pub struct KeyTerms {
    pub id: i64,
    /// The first key of those that replaced one another. They share allowance and penalties.
    pub lineage: i64,
    pub limits: Vec<Arc<Limit>>,
}
