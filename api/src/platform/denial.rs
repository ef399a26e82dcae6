use quota_engine::Code;
use sea_orm::DbErr;

use super::Problem;

/// A call's refusal before any limit is looked at.
#[derive(Debug, Clone, Copy)]
pub struct Denial {
    pub code: Code,
    pub reason: &'static str,
}

impl Denial {
    pub const UNAVAILABLE: Self = Self { code: Code::StoreUnavailable, reason: "the call cannot be decided just now" };
    pub const AMBIGUOUS: Self =
        Self::credential("several products accept this credential; call at the product's own host name");

    pub const fn credential(reason: &'static str) -> Self {
        Self { code: Code::InvalidCredential, reason }
    }

    pub const fn forbidden(reason: &'static str) -> Self {
        Self { code: Code::Forbidden, reason }
    }

    pub const fn path(reason: &'static str) -> Self {
        Self { code: Code::InvalidPath, reason }
    }
}

impl From<Problem> for Denial {
    fn from(_: Problem) -> Self {
        Self::UNAVAILABLE
    }
}

impl From<DbErr> for Denial {
    fn from(error: DbErr) -> Self {
        Problem::from(error).into()
    }
}

impl From<Denial> for Problem {
    fn from(denial: Denial) -> Self {
        Self::new(denial.code.status(), denial.code.name(), denial.reason)
    }
}
