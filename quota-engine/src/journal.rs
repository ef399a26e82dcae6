//! What a commit records beside the new states, on its way to the ledger.

use std::collections::VecDeque;
use std::sync::Arc;

use compact_str::CompactString;
use foldhash::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::codec::{self, Corrupt};
use crate::{CounterId, Dimensions, Interval, Name, POINTS, Penalty, Span, Subject, Timestamp, Unavailable, Usage};

/// The ledger's finest step. Every time zone is offset by whole quarter hours.
pub const QUARTER_HOUR: Span = Span::seconds(900);

/// About ten million calls.
const MAX_BACKLOG_BYTES: usize = 1 << 30;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Entry {
    /// Usage to add. With `replaces`, the real amounts of a call that was recorded by an estimate.
    Usage {
        source: Source,
        usage: Usage,
        replaces: Option<Usage>,
    },
    Refusal {
        source: Source,
        shadow: bool,
    },
    Quota {
        key: QuotaKey,
        change: i64,
    },
    Penalty(PenaltyRecord),
}

/// Whose usage it is, and when and where it happened.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Source {
    pub product: i64,
    pub tenant: i64,
    /// The start of the quarter hour, or of the billing period if that is later.
    pub starts_at: Timestamp,
    pub segment: u32,
    pub key: i64,
    pub route: Name,
    pub dimensions: Dimensions,
}

/// One period of one quota counter. The ledger's total for it restores the counter if the state is lost.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct QuotaKey {
    pub subject: Subject,
    pub counter: CounterId,
    pub period: Interval,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PenaltyRecord {
    pub subject: Subject,
    pub penalty: Penalty,
    pub began_at: Timestamp,
    pub strikes: u32,
    /// The user or address, where the subject holds only a hash or a prefix of it.
    pub caller: CompactString,
}

/// One meter's figures for one source. Calls and refusals are tallied under `points`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Tally {
    pub quantity: i128,
    pub calls: i128,
    pub refused: i128,
    pub shadow_refused: i128,
}

/// The sum of some journal entries.
#[derive(Debug, Default)]
pub struct Totals {
    pub usage: HashMap<(Source, Name), Tally>,
    pub quotas: HashMap<QuotaKey, i128>,
    pub penalties: Vec<PenaltyRecord>,
}

impl Totals {
    pub fn of<'a>(pages: impl IntoIterator<Item = &'a Page>) -> Result<Self, Corrupt> {
        let mut totals = Self::default();
        for entry in pages.into_iter().flat_map(|page| codec::decode_all(&page.entries)) {
            totals.add(entry?);
        }
        Ok(totals)
    }

    /// What a ledger that has a writer's pages through `mark` must add from `pages`, and its mark afterwards.
    /// Storing both in one transaction makes each page count once, whoever offers it and however often.
    pub fn after(mark: u64, pages: &[Page]) -> Result<(Self, u64), Corrupt> {
        let new = &pages[pages.partition_point(|page| page.sequence <= mark)..];
        Ok((Self::of(new)?, new.last().map_or(mark, |page| page.sequence)))
    }

    fn add(&mut self, entry: Entry) {
        match entry {
            Entry::Usage { source, usage, replaces } => {
                if let Some(estimate) = replaces {
                    self.add_usage(source.clone(), estimate, -1);
                }
                self.add_usage(source, usage, 1);
            }
            Entry::Refusal { source, shadow } => {
                let tally = self.usage.entry((source, Name::const_new(POINTS))).or_default();
                *(if shadow { &mut tally.shadow_refused } else { &mut tally.refused }) += 1;
            }
            Entry::Quota { key, change } => *self.quotas.entry(key).or_default() += i128::from(change),
            Entry::Penalty(record) => self.penalties.push(record),
        }
    }

    fn add_usage(&mut self, source: Source, usage: Usage, sign: i128) {
        for (meter, amount) in usage.custom {
            self.usage.entry((source.clone(), meter)).or_default().quantity += sign * i128::from(amount);
        }
        let tally = self.usage.entry((source, Name::const_new(POINTS))).or_default();
        tally.quantity += sign * i128::from(usage.points);
        tally.calls += sign * i128::from(usage.requests);
    }
}

/// The entries of one commit, encoded one after another.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Page {
    pub sequence: u64,
    pub entries: Arc<[u8]>,
}

/// Committed pages that the ledger does not have yet, oldest first.
#[derive(Debug, Default)]
pub struct Backlog(Mutex<(VecDeque<Page>, usize)>);

impl Backlog {
    pub fn push(&self, page: Page) {
        let (pages, bytes) = &mut *self.0.lock();
        *bytes += page.entries.len();
        pages.push_back(page);
    }

    pub fn bytes(&self) -> usize {
        self.0.lock().1
    }

    /// Fails once the ledger has been away for so long that memory would not hold more.
    pub fn check_room(&self) -> Result<(), Unavailable> {
        if self.bytes() < MAX_BACKLOG_BYTES {
            Ok(())
        } else {
            Err(Unavailable::because("too much usage is waiting for the ledger"))
        }
    }

    pub fn last_sequence(&self) -> Option<u64> {
        self.0.lock().0.back().map(|page| page.sequence)
    }

    /// The oldest pages, up to the one that passes `bytes`. They stay until [`Self::forget_through`].
    pub fn oldest(&self, bytes: usize) -> Vec<Page> {
        let mut taken = 0;
        let within = |page: &&Page| {
            let room = taken < bytes;
            taken += page.entries.len();
            room
        };
        self.0.lock().0.iter().take_while(within).cloned().collect()
    }

    pub fn forget_through(&self, sequence: u64) {
        let (pages, bytes) = &mut *self.0.lock();
        while let Some(page) = pages.pop_front_if(|page| page.sequence <= sequence) {
            *bytes -= page.entries.len();
        }
    }
}
