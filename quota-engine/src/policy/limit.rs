//! A validated limit, and what it comes to for one caller.

use std::sync::Arc;

use super::{Account, AlgorithmName, LimitSpec, Mode, OnStoreFailure, Override, Scope};
use crate::{Algorithm, Dimensions, Factor, Invalid, MAX_QUANTITY, POINTS, Rule, Timestamp, codec};

/// Each limit is checked on every call, and named in its headers.
pub const MAX_LIMITS: usize = 32;

/// Where a limit is written.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
pub enum Origin {
    Plan,
    Key,
    Product,
}

/// Names a counter within a subject's state.
pub type CounterId = u64;

#[derive(Debug)]
pub struct Limit {
    pub spec: LimitSpec,
    pub origin: Origin,
    pub scope: Scope,
    pub counter: CounterId,
    /// As written.
    pub rule: Rule,
}

impl Limit {
    /// Validates a list of limits. Errors name their field as `limits[2].period`.
    pub fn compile_all(specs: &[LimitSpec], origin: Origin) -> Result<Vec<Arc<Self>>, Invalid> {
        Invalid::unless(specs.len() <= MAX_LIMITS, "limits", format_args!("may hold at most {MAX_LIMITS} limits"))?;
        let compile = |index: usize| {
            let spec = &specs[index];
            let unique = specs[..index].iter().all(|other| other.name != spec.name);
            Invalid::unless(unique, "name", format_args!("`{}` is used twice", spec.name))?;
            Self::compile(spec, origin).map(Arc::new)
        };
        (0..specs.len()).map(|index| compile(index).map_err(|error| error.within(format!("limits[{index}]")))).collect()
    }

    fn compile(spec: &LimitSpec, origin: Origin) -> Result<Self, Invalid> {
        let rule = spec.rule()?;
        let (scopes, choices): (&[Scope], _) = match origin {
            Origin::Plan => (&[Scope::Tenant, Scope::Key, Scope::User, Scope::Ip], "tenant, key, user or ip"),
            Origin::Key => (&[Scope::Key], "key"),
            Origin::Product => (&[Scope::Product, Scope::Ip], "product or ip"),
        };
        let scope = spec.per.unwrap_or(scopes[0]);
        Invalid::unless(scopes.contains(&scope), "per", format_args!("here it must be {choices}"))?;
        let tiers_fit = spec.tiers.is_none() || origin == Origin::Product;
        Invalid::unless(tiers_fit, "tiers", "applies only to a product's limits")?;

        let meter = spec.meter.as_deref().unwrap_or(POINTS);
        let identity = match rule.algorithm {
            // A quota keeps its use through a rename or a change of plan.
            Algorithm::Quota { cycle, .. } => {
                let routes: std::collections::BTreeSet<_> = spec.routes.iter().flatten().collect();
                codec::encode(&(0u8, meter, cycle, scope, routes, &spec.dimensions, &spec.tiers))
            }
            _ => codec::encode(&(1u8, &spec.name, spec.algorithm, meter, scope, origin)),
        };
        Ok(Self { spec: spec.clone(), origin, scope, counter: xxhash_rust::xxh3::xxh3_64(&identity), rule })
    }

    pub fn meter(&self) -> &str {
        self.spec.meter.as_deref().unwrap_or(POINTS)
    }

    pub fn is_shadow(&self) -> bool {
        self.spec.mode == Some(Mode::Shadow)
    }

    pub fn applies_to(&self, route: &str, dimensions: &Dimensions) -> bool {
        self.spec.routes.as_ref().is_none_or(|routes| routes.iter().any(|name| name == route))
            && self.spec.dimensions.iter().all(|(name, value)| dimensions.get(name) == Some(value))
    }

    /// Whether calls that meet this limit are refused while the shared store is away.
    pub(crate) fn needs_store(&self) -> bool {
        let hard_quota = self.rule.is_quota() && !self.rule.allows_overage();
        !self.is_shadow() && self.spec.on_store_failure.map_or(hard_quota, |choice| choice == OnStoreFailure::Deny)
    }

    pub(crate) fn override_in(&self, account: &Account) -> Option<Override> {
        account.overrides.get(&self.spec.name).copied().filter(|_| self.origin == Origin::Plan)
    }

    pub(crate) fn granted(&self, account: &Account, now: Timestamp) -> u64 {
        let grants = account.grants.iter().filter(|grant| grant.limit == self.spec.name && now < grant.expires_at);
        grants.filter(|_| self.origin == Origin::Plan).fold(0, |sum, grant| MAX_QUANTITY.min(sum + grant.amount))
    }

    /// The rule with the account's overrides, grants and calendar, before any factor.
    pub fn rule_for(&self, account: &Account, now: Timestamp) -> Rule {
        let mut rule = self.rule;
        if let Some(values) = self.override_in(account) {
            (rule.limit, rule.capacity) = self.spec.sizes(values);
        }
        let granted = self.granted(account, now);
        rule.limit = MAX_QUANTITY.min(rule.limit + granted);
        if self.spec.algorithm != AlgorithmName::LeakyBucket {
            rule.capacity = MAX_QUANTITY.min(rule.capacity + granted);
        }
        if let Algorithm::Quota { calendar, .. } = &mut rule.algorithm
            && self.origin != Origin::Product
        {
            *calendar = account.calendar;
        }
        rule
    }

    /// `written` times both factors: rounded down, at least 1, and with room for a call that fits as written.
    pub(crate) fn scale(&self, written: Rule, load: Factor, reputation: Factor, call: u64) -> Rule {
        if written.is_quota() || self.origin == Origin::Product {
            return written;
        }
        let room = if self.spec.algorithm == AlgorithmName::LeakyBucket { 1 } else { call.clamp(1, written.capacity) };
        let scale = |amount| load.scale_with(reputation, amount);
        Rule { limit: scale(written.limit).max(1), capacity: scale(written.capacity).max(room), ..written }
    }
}
