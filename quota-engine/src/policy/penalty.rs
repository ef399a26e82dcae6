//! From a plain refusal to a cooldown to a ban, for callers that ignore `Retry-After`.

use serde::{Deserialize, Serialize};

use crate::{Invalid, Span, Timestamp};

/// Calls that were already on their way when the first refusal went out are not held against the caller.
const GRACE: Span = Span::millis(250);
/// A ban doubles for each earlier one within this time.
const BAN_MEMORY: Span = Span::days(30);
/// Bounds a caller's lists of strikes and bans, and so the highest step.
const MAX_STRIKES: usize = 100;

/// When and how a plan punishes callers that keep calling after a refusal.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct Penalties {
    /// An episode earns at most one strike.
    pub episode: Span,
    /// Heedless refusals that an episode may have without a strike.
    pub tolerance: u32,
    /// How long a strike lasts.
    pub memory: Span,
    /// By rising `strikes`.
    pub steps: Vec<Step>,
    /// The longest that doubling makes a ban. Thirty days by default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_ban: Option<Span>,
}

/// What a number of strikes leads to: a `cooldown` or a `ban`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct Step {
    pub strikes: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cooldown: Option<Span>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ban: Option<Span>,
}

/// A cooldown answers 429, and a ban 403.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum PenaltyKind {
    Cooldown,
    Ban,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Penalty {
    pub kind: PenaltyKind,
    pub until: Timestamp,
}

/// How one key, user or address has behaved lately.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Conduct {
    wait_began: Timestamp,
    wait_ends: Timestamp,
    last_was_admitted: bool,
    episode: Episode,
    /// When each strike lapses.
    strikes: Vec<Timestamp>,
    /// When each ban stops doubling the next.
    bans: Vec<Timestamp>,
    pub(crate) penalty: Option<Penalty>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Episode {
    ends: Timestamp,
    heedless: u32,
    admitted: u32,
    struck: bool,
}

impl Penalties {
    pub(super) fn check(&self) -> Result<(), Invalid> {
        Invalid::unless(self.steps.is_sorted_by(|a, b| a.strikes < b.strikes), "steps", "their strikes must rise")?;
        for (index, step) in self.steps.iter().enumerate() {
            let field = format!("steps[{index}]");
            let in_range = (1..=MAX_STRIKES).contains(&step.strikes);
            Invalid::unless(in_range, &field, format_args!("`strikes` must be from 1 to {MAX_STRIKES}"))?;
            Invalid::unless(
                step.cooldown.is_some() != step.ban.is_some(),
                &field,
                "needs one of `cooldown` and `ban`",
            )?;
            let bounded = step.ban.zip(self.max_ban).is_none_or(|(ban, longest)| ban <= longest);
            Invalid::unless(bounded, &field, "its `ban` is longer than `max_ban`")?;
        }
        Ok(())
    }
}

impl Conduct {
    pub fn penalty(&self, now: Timestamp) -> Option<Penalty> {
        self.penalty.filter(|penalty| now < penalty.until)
    }

    /// When each live strike lapses.
    pub fn strikes(&self, now: Timestamp) -> impl Iterator<Item = Timestamp> {
        self.strikes.iter().copied().filter(move |&lapses| now < lapses)
    }

    pub(crate) fn expires_at(&self) -> Timestamp {
        let lists = self.strikes.iter().chain(&self.bans).copied();
        lists.chain(self.penalty.map(|penalty| penalty.until)).fold(self.wait_ends.max(self.episode.ends), Ord::max)
    }

    pub(crate) fn admitted(&mut self, now: Timestamp) {
        self.last_was_admitted = true;
        if now < self.episode.ends {
            self.episode.admitted = self.episode.admitted.saturating_add(1);
        }
    }

    /// Notes a rate-limit or cooldown refusal that says to retry after `wait`. True if it earns a strike.
    pub(crate) fn refused(&mut self, rules: &Penalties, wait: Span, now: Timestamp) -> bool {
        let follows_admission = std::mem::take(&mut self.last_was_admitted);
        if now >= self.wait_ends {
            (self.wait_began, self.wait_ends) = (now, now + Span::seconds(1).times(wait.seconds_rounded_up()));
        }
        if now <= self.wait_began + GRACE {
            return false;
        }
        if now >= self.episode.ends {
            // The call before counts, so a client that is let in after each exact wait never falls behind.
            self.episode =
                Episode { ends: now + rules.episode, admitted: follows_admission.into(), ..Episode::default() };
        }
        let episode = &mut self.episode;
        episode.heedless = episode.heedless.saturating_add(1);
        let earned = !episode.struck && episode.heedless > rules.tolerance.max(episode.admitted);
        episode.struck |= earned;
        earned
    }

    /// Adds a strike, and gives the penalty that it brings.
    pub(crate) fn strike(&mut self, rules: &Penalties, now: Timestamp) -> Option<Penalty> {
        let strikes = remember(&mut self.strikes, rules.memory, now);
        let step = rules.steps.iter().rfind(|step| step.strikes <= strikes)?;
        let (kind, length) = match step.ban {
            Some(ban) => {
                let earlier = remember(&mut self.bans, BAN_MEMORY, now) as u32 - 1;
                let longest = rules.max_ban.unwrap_or(BAN_MEMORY).max(ban);
                (PenaltyKind::Ban, ban.times(2u64.saturating_pow(earlier)).min(longest))
            }
            None => (PenaltyKind::Cooldown, step.cooldown?),
        };
        self.penalty = Some(Penalty { kind, until: now + length });
        self.penalty
    }
}

/// Adds an item that lasts for `memory` to a list of lapse times, and counts those that are live.
fn remember(list: &mut Vec<Timestamp>, memory: Span, now: Timestamp) -> usize {
    list.retain(|&lapses| now < lapses);
    if list.len() == MAX_STRIKES {
        list.remove(0);
    }
    list.push(now + memory);
    list.len()
}
