//! From a commit to the books: the synced journal, and the exactly-once flush into the ledger's totals.

mod claim;
mod flush;
mod journal;
mod recovery;
mod tables;
mod totals;

pub use self::claim::{CONFIDENCE, Claim};
pub use self::flush::{Ledger, Writer};
pub use self::journal::Journal;
pub use self::recovery::{NO_JOURNAL, open, restore};
pub use self::tables::{penalty_row, quota_row, usage_row};
pub use self::totals::{absorb, mark};
