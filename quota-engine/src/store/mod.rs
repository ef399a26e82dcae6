//! Where states and journal entries are kept. A store sees only opaque bytes.

mod memory;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

pub use self::memory::MemoryStore;
use crate::{Subject, Timestamp};

/// An encoded state.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stored {
    pub bytes: Arc<[u8]>,
    /// The store may forget the state from here on.
    pub expires_at: Timestamp,
}

/// One subject that some operations read, and perhaps changed.
#[derive(Debug)]
pub struct Access {
    pub subject: Subject,
    /// Memory did not have this paged subject, so the operations took it to have no state. The store must check.
    pub presumed_absent: bool,
    /// The new state if it changed, `Some(None)` to delete it.
    pub write: Option<Option<Stored>>,
}

/// Operations that share subjects, so that they stand or fall together.
#[derive(Debug, Default)]
pub struct Group {
    pub accesses: SmallVec<[Access; 2]>,
    /// Encoded journal entries.
    pub entries: Vec<u8>,
}

/// What became of a group.
#[derive(Debug)]
pub enum Swap {
    Applied,
    /// Nothing was written, because these subjects have a state that the operations did not see.
    Conflict(Vec<(Subject, Stored)>),
}

/// The store did not take the commit, so none of its operations happened.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct Unavailable(pub Arc<str>);

impl Unavailable {
    pub fn because(reason: impl ToString) -> Self {
        Self(reason.to_string().into())
    }
}

pub trait Store: Send + 'static {
    /// Durably writes the states and entries of each group that does not conflict, and says which did.
    ///
    /// `sequence` rises with each commit that succeeds. After a failure it is used again, and replaces
    /// whatever the failed commit may have left.
    fn commit(
        &mut self,
        sequence: u64,
        groups: &[Group],
    ) -> impl Future<Output = Result<Vec<Swap>, Unavailable>> + Send;
}

/// The entries of the groups that were applied, one after another.
pub fn applied_entries(groups: &[Group], swaps: &[Swap]) -> Vec<u8> {
    applied(groups, swaps).map(|group| group.entries.as_slice()).collect::<Vec<_>>().concat()
}

pub fn applied<'a>(groups: &'a [Group], swaps: &'a [Swap]) -> impl Iterator<Item = &'a Group> + Clone {
    groups.iter().zip(swaps).filter(|(_, swap)| matches!(swap, Swap::Applied)).map(|(group, _)| group)
}

impl Group {
    /// Checks the group's presumptions against the paged states that a store has.
    pub fn verify(&self, stored: impl Fn(&Subject) -> Option<Stored>) -> Swap {
        let presumed = self.accesses.iter().filter(|access| access.presumed_absent);
        let found: Vec<_> = presumed.filter_map(|access| Some((access.subject, stored(&access.subject)?))).collect();
        if found.is_empty() { Swap::Applied } else { Swap::Conflict(found) }
    }

    pub fn writes(&self) -> impl Iterator<Item = (Subject, Option<&Stored>)> + Clone {
        self.accesses.iter().filter_map(|access| Some((access.subject, access.write.as_ref()?.as_ref())))
    }
}
