//! A limit as people write it, and its validation.

use serde::{Deserialize, Serialize};

use crate::algorithms::MAX_RESERVATIONS;
use crate::{Algorithm, Calendar, Cycle, Dimensions, Invalid, MAX_QUANTITY, Name, Refill, Rule, Span, WindowStart};

/// A sliding log keeps an entry per call, and is rewritten whole on each commit.
const MAX_LOG_LIMIT: u64 = 10_000;
const MAX_SEGMENTS: u32 = 1000;

/// One limit of a plan, a key or a product.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct LimitSpec {
    /// Shown in headers and refusals.
    #[cfg_attr(feature = "openapi", schema(value_type = String, example = "burst"))]
    pub name: Name,
    pub algorithm: AlgorithmName,
    /// The amount per period, or the calls in flight.
    #[cfg_attr(feature = "openapi", schema(example = 100, maximum = 9007199254740991u64))]
    pub limit: u64,
    /// A duration. For a quota: `day`, `week`, `month`, `billing` or `lifetime`. Not for `concurrency`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(example = "1s"))]
    pub period: Option<String>,
    /// `token_bucket`: the capacity, by default `limit`. `concurrency`: further calls that pass after `delay`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub burst: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refill: Option<Refill>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start: Option<WindowStart>,
    /// `sliding_window`: sum this many blocks in place of weighting the previous window.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub segments: Option<u32>,
    /// `leaky_bucket`: how much may wait its turn.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub queue: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delay: Option<Span>,
    /// `quota`: never refuse, only count.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overage: Option<bool>,
    /// `points` (the default), `requests` or a custom meter.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<String>))]
    pub meter: Option<Name>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub per: Option<Scope>,
    /// Apply only to these routes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<Vec<String>>))]
    pub routes: Option<Vec<Name>>,
    /// A product's limit: apply only to plans of these tiers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<Vec<String>>))]
    pub tiers: Option<Vec<Name>>,
    /// Apply only to calls with these dimension values.
    #[serde(default, rename = "where", skip_serializing_if = "Dimensions::is_empty")]
    #[cfg_attr(feature = "openapi", schema(value_type = std::collections::BTreeMap<String, String>))]
    pub dimensions: Dimensions,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<Mode>,
    /// The refusal's status, from 400 to 599, in place of 429.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub on_store_failure: Option<OnStoreFailure>,
}

/// How use is counted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum AlgorithmName {
    TokenBucket,
    FixedWindow,
    SlidingWindow,
    SlidingLog,
    LeakyBucket,
    Concurrency,
    Bandwidth,
    Quota,
}

/// Who shares a limit. By default the tenant does, or for a product's limit the whole product.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    Tenant,
    Key,
    /// The end user, or the key where there is none.
    User,
    /// The address, or the key where there is none.
    Ip,
    Product,
}

/// `shadow` counts the calls that a limit would refuse, and refuses none.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Enforce,
    Shadow,
}

/// What a limit does while the shared store is away. Hard quotas `deny` by default; the others `allow`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum OnStoreFailure {
    Allow,
    Deny,
}

/// One tenant's own values for a limit of its plan.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct Override {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limit: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub burst: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub queue: Option<u64>,
}

impl LimitSpec {
    /// The rule as written, with a quota on the default calendar.
    pub fn rule(&self) -> Result<Rule, Invalid> {
        self.check_fields()?;
        let written = || self.period.as_deref().ok_or_else(|| Invalid::new("period", "is required"));
        let algorithm = match self.algorithm {
            AlgorithmName::TokenBucket => Algorithm::TokenBucket { refill: self.refill.unwrap_or_default() },
            AlgorithmName::FixedWindow => Algorithm::FixedWindow { start: self.start.unwrap_or_default() },
            AlgorithmName::SlidingWindow => Algorithm::SlidingWindow { segments: self.segments },
            AlgorithmName::SlidingLog => Algorithm::SlidingLog,
            AlgorithmName::LeakyBucket => Algorithm::LeakyBucket,
            AlgorithmName::Concurrency => Algorithm::Concurrency { delay: self.delay.unwrap_or_default() },
            AlgorithmName::Bandwidth => Algorithm::Bandwidth,
            AlgorithmName::Quota => Algorithm::Quota {
                cycle: cycle(written()?)?,
                calendar: Calendar::default(),
                overage: self.overage == Some(true),
            },
        };
        let period = match self.algorithm {
            AlgorithmName::Concurrency | AlgorithmName::Quota => Span::ZERO,
            _ => written()?.parse().map_err(|reason| Invalid::new("period", reason))?,
        };
        let (limit, capacity) = self.sizes(Override::default());
        Ok(Rule { algorithm, limit, capacity, period })
    }

    /// Checks that `values` would make a valid limit of this one.
    pub fn check_override(&self, values: Override) -> Result<(), Invalid> {
        let limit = values.limit.unwrap_or(self.limit);
        Self { limit, burst: values.burst.or(self.burst), queue: values.queue.or(self.queue), ..self.clone() }
            .check_fields()
    }

    /// The limit and capacity under `values`. An override can outlive the limit that it was checked against.
    pub(crate) fn sizes(&self, values: Override) -> (u64, u64) {
        let least = u64::from(self.algorithm != AlgorithmName::Quota);
        let limit = values.limit.unwrap_or(self.limit).max(least);
        let burst = values.burst.or(self.burst);
        let capacity = match self.algorithm {
            AlgorithmName::TokenBucket => burst.unwrap_or(limit).max(1),
            AlgorithmName::Concurrency => limit + burst.unwrap_or(0),
            AlgorithmName::LeakyBucket => 1 + values.queue.or(self.queue).unwrap_or(0),
            _ => limit,
        };
        (limit, capacity)
    }

    fn check_fields(&self) -> Result<(), Invalid> {
        use AlgorithmName::*;
        crate::check_name("name", &self.name)?;
        let is = |algorithm| self.algorithm == algorithm;
        for (field, given, applies) in [
            ("period", self.period.is_some(), !is(Concurrency)),
            ("burst", self.burst.is_some(), is(TokenBucket) || is(Concurrency)),
            ("refill", self.refill.is_some(), is(TokenBucket)),
            ("start", self.start.is_some(), is(FixedWindow)),
            ("segments", self.segments.is_some(), is(SlidingWindow)),
            ("queue", self.queue.is_some(), is(LeakyBucket)),
            ("delay", self.delay.is_some(), is(Concurrency)),
            ("overage", self.overage.is_some(), is(Quota)),
            ("meter", self.meter.is_some(), !is(Concurrency) && !is(Bandwidth)),
        ] {
            Invalid::unless(!given || applies, field, "does not apply to this algorithm")?;
        }
        let most = match self.algorithm {
            SlidingLog => MAX_LOG_LIMIT,
            Concurrency => MAX_RESERVATIONS as u64,
            _ => MAX_QUANTITY,
        };
        for (field, value, least, most) in [
            ("limit", Some(self.limit), u64::from(!is(Quota)), most),
            ("burst", self.burst, u64::from(is(TokenBucket)), most),
            ("queue", self.queue, 0, MAX_QUANTITY - 1),
            ("segments", self.segments.map(u64::from), 1, MAX_SEGMENTS.into()),
            ("status", self.status.map(u64::from), 400, 599),
        ] {
            let in_range = value.is_none_or(|value| (least..=most).contains(&value));
            Invalid::unless(in_range, field, format_args!("must be from {least} to {most}"))?;
        }
        for (field, list) in [("routes", &self.routes), ("tiers", &self.tiers)] {
            let named = list.as_ref().is_none_or(|names| !names.is_empty());
            Invalid::unless(named, field, "must name at least one; leave it out to mean all")?;
        }
        Ok(())
    }
}

fn cycle(text: &str) -> Result<Cycle, Invalid> {
    let text = serde::de::value::StrDeserializer::<serde::de::value::Error>::new(text);
    Cycle::deserialize(text)
        .map_err(|_| Invalid::new("period", "a quota's period is day, week, month, billing or lifetime"))
}
