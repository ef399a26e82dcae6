//! Where states and journal entries are kept. A store sees only opaque bytes.

mod memory;
#[cfg(feature = "redis")]
pub mod redis;
mod shared;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

pub use self::memory::MemoryStore;
pub use self::shared::{Exchange, Gate, REBUILD_PATIENCE, Remote, Reply, SharedStore};
use crate::codec::Corrupt;
use crate::{QuotaKey, State, Subject, Timestamp};

/// An encoded state.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stored {
    pub bytes: Arc<[u8]>,
    /// The store may forget the state from here on.
    pub expires_at: Timestamp,
}

impl Stored {
    /// For a store that keeps only the bytes. Bytes that cannot be read expire at once, so they are fetched again.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        Self {
            bytes: bytes.into(),
            expires_at: State::decode(bytes).map(|state| state.expires_at()).unwrap_or_default(),
        }
    }

    /// This state's part of a quota's use, and the holders of the leases whose states have the rest.
    pub fn quota_use(&self, key: &QuotaKey) -> Result<(u64, Vec<u64>), Corrupt> {
        let state = State::decode(&self.bytes)?;
        Ok((state.quota_use(key), state.loans.iter().map(|loan| loan.holder).collect()))
    }
}

/// One subject that some operations read, and perhaps changed.
#[derive(Debug)]
pub struct Access {
    pub subject: Subject,
    /// Memory did not have this paged subject, so the operations took it to have no state. The store must check.
    pub presumed_absent: bool,
    /// The bytes that the operations saw. A shared store must check them.
    pub expected: Option<Arc<[u8]>>,
    /// The new state if it changed, `Some(None)` to delete it.
    pub write: Option<Option<Stored>>,
}

/// Operations that share subjects, so that they stand or fall together.
#[derive(Debug, Default)]
pub struct Group {
    pub accesses: SmallVec<[Access; 2]>,
    /// Encoded journal entries.
    pub entries: Vec<u8>,
    /// Those of them that stand even if the callers are told that the commit failed, because a retry finds them done.
    pub lasting: Vec<u8>,
    pub(crate) leases_taken: usize,
}

/// What became of a group.
#[derive(Debug)]
pub enum Swap {
    Applied,
    /// Nothing was written, because these subjects are not as the operations saw them, or it is another node's turn.
    Conflict(Vec<(Subject, Option<Stored>)>),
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

#[derive(Clone, Copy)]
pub struct Commit<'a> {
    /// Rises with each commit that succeeds. After a failure it is used again, and replaces whatever that left.
    pub sequence: u64,
    /// How often these operations have conflicted.
    pub attempt: u32,
    pub now: Timestamp,
    pub groups: &'a [Group],
}

pub trait Store: Send + 'static {
    /// Durably writes the states and entries of each group that does not conflict, and says which did.
    fn commit(&mut self, commit: Commit) -> impl Future<Output = Result<Vec<Swap>, Unavailable>> + Send;

    /// If other nodes share the store, the name under which this one takes leases.
    fn holder(&self) -> Option<u64> {
        None
    }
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
        let found: Vec<_> =
            presumed.filter_map(|access| Some((access.subject, Some(stored(&access.subject)?)))).collect();
        if found.is_empty() { Swap::Applied } else { Swap::Conflict(found) }
    }

    pub fn writes(&self) -> impl Iterator<Item = (Subject, Option<&Stored>)> + Clone {
        self.accesses.iter().filter_map(|access| Some((access.subject, access.write.as_ref()?.as_ref())))
    }
}
