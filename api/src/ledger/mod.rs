//! From a commit to the books: the synced journal, and the exactly-once flush into the ledger's totals.

mod flush;
mod journal;
mod recovery;
mod sole_node;
mod tables;

pub use self::flush::Ledger;
pub use self::recovery::open;
pub use self::sole_node::SoleNode;
pub use self::tables::{penalty_row, usage_row};
