use serde::{Deserialize, Serialize};

use crate::{Factor, Invalid, Span, Timestamp};

const DEFAULT_RECOVERY: Span = Span::days(7);

/// How a tenant's rate limits follow its age and its strikes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct Reputation {
    /// The factor of a new tenant.
    pub new: Factor,
    /// The factor of a clean tenant from `mature_after` on.
    pub trusted: Factor,
    /// The least that strikes can bring it to.
    pub floor: Factor,
    pub mature_after: Span,
    /// How long the way back from `floor` takes. Seven days by default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recover_after: Option<Span>,
}

/// How far strikes have pulled a tenant towards the floor, as of the last one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blemish {
    depth: Factor,
    since: Timestamp,
    pub(crate) healed_at: Timestamp,
}

impl Reputation {
    pub(super) fn check(&self) -> Result<(), Invalid> {
        Invalid::unless(self.floor <= self.new, "floor", "must not be above `new`")?;
        Invalid::unless(self.new <= self.trusted, "trusted", "must not be below `new`")
    }

    pub fn factor(&self, age: Span, blemish: Option<Blemish>, now: Timestamp) -> Factor {
        let clean = self.new.towards(self.trusted, age.micros(), self.mature_after.micros());
        blemish.map_or(clean, |blemish| {
            clean.towards(self.floor, blemish.depth_at(now).billionths(), Factor::ONE.billionths())
        })
    }

    /// A strike takes a quarter of the distance that is left to the floor.
    pub(crate) fn strike(&self, blemish: Option<Blemish>, now: Timestamp) -> Blemish {
        let depth = blemish.unwrap_or_default().depth_at(now).towards(Factor::ONE, 1, 4);
        let recovery = self.recover_after.unwrap_or(DEFAULT_RECOVERY).micros() * depth.billionths();
        Blemish { depth, since: now, healed_at: now + Span::from_micros(recovery / Factor::ONE.billionths()) }
    }
}

impl Blemish {
    fn depth_at(&self, now: Timestamp) -> Factor {
        self.depth.towards(Factor::ZERO, (now - self.since).micros(), (self.healed_at - self.since).micros())
    }
}
