use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{HoldId, Name, Span, Timestamp};

/// Why a call is allowed or refused. Where several apply, the first of this list is given.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum Code {
    InvalidPath,
    InvalidCredential,
    Suspended,
    Banned,
    Forbidden,
    Cooldown,
    CostTooHigh,
    QuotaExceeded,
    RateLimitExceeded,
    Overloaded,
    StoreUnavailable,
    Ok,
}

impl Code {
    pub const ALL: [Self; 12] = [
        Self::InvalidPath,
        Self::InvalidCredential,
        Self::Suspended,
        Self::Banned,
        Self::Forbidden,
        Self::Cooldown,
        Self::CostTooHigh,
        Self::QuotaExceeded,
        Self::RateLimitExceeded,
        Self::Overloaded,
        Self::StoreUnavailable,
        Self::Ok,
    ];

    /// As JSON has it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::InvalidPath => "invalid_path",
            Self::InvalidCredential => "invalid_credential",
            Self::Suspended => "suspended",
            Self::Banned => "banned",
            Self::Forbidden => "forbidden",
            Self::Cooldown => "cooldown",
            Self::CostTooHigh => "cost_too_high",
            Self::QuotaExceeded => "quota_exceeded",
            Self::RateLimitExceeded => "rate_limit_exceeded",
            Self::Overloaded => "overloaded",
            Self::StoreUnavailable => "store_unavailable",
            Self::Ok => "ok",
        }
    }

    /// The HTTP status to answer with, unless the limit has its own.
    pub fn status(self) -> u16 {
        match self {
            Self::InvalidPath => 400,
            Self::InvalidCredential => 401,
            Self::Suspended | Self::Banned | Self::Forbidden => 403,
            Self::Cooldown | Self::CostTooHigh | Self::QuotaExceeded | Self::RateLimitExceeded => 429,
            Self::Overloaded | Self::StoreUnavailable => 503,
            Self::Ok => 200,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    pub code: Code,
    pub status: u16,
    pub decided_at: Timestamp,
    /// How long an allowed call must wait before it goes on.
    pub delay: Span,
    /// When a refused call would pass, if nothing else is spent. `None` where time alone will not help.
    pub retry_after: Option<Span>,
    /// Every limit that applies, after this call.
    pub limits: SmallVec<[Standing; 2]>,
    pub hold: Option<HoldId>,
}

/// Where a caller stands with one limit.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Standing {
    pub name: Name,
    pub role: Role,
    pub capacity: u64,
    pub remaining: u64,
    /// Until the limit is whole again; `None` if it never will be.
    pub reset: Option<Span>,
    /// The time that the whole capacity takes to come back; `None` for slots and lifetime quotas.
    pub window: Option<Span>,
    pub counts_slots: bool,
    /// What this call needs of the limit.
    pub need: u64,
    /// Set if the call does not fit, even in shadow mode.
    pub shortfall: Option<Shortfall>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Role {
    Enforced,
    /// A quota that only counts.
    Overage,
    /// Shared by all tenants, so its figures are not for any one of them to see.
    Ceiling,
    Shadow,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Shortfall {
    pub code: Code,
    /// `None` where time alone will not help.
    pub wait: Option<Span>,
}

impl Verdict {
    /// A verdict that no limit had a part in.
    pub fn bare(code: Code, now: Timestamp) -> Self {
        let limits = SmallVec::new();
        Self { code, status: code.status(), decided_at: now, delay: Span::ZERO, retry_after: None, limits, hold: None }
    }

    pub fn is_allowed(&self) -> bool {
        self.code == Code::Ok
    }

    /// The limits that refuse the call.
    pub fn violated(&self) -> impl Iterator<Item = &Standing> + Clone {
        self.limits.iter().filter(|limit| limit.shortfall.is_some() && limit.role != Role::Shadow)
    }

    /// The shadow limits that would have refused it.
    pub fn shadow_violated(&self) -> impl Iterator<Item = &Standing> + Clone {
        self.limits.iter().filter(|limit| limit.shortfall.is_some() && limit.role == Role::Shadow)
    }
}

/// The time from `now` to `instant`, unless that is never.
pub(crate) fn until(instant: Timestamp, now: Timestamp) -> Option<Span> {
    (instant != Timestamp::NEVER).then(|| instant - now)
}
