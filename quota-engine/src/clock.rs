use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use crate::Timestamp;

/// The system's time, or one that stands still until it is moved. Clones share it.
#[derive(Debug, Clone, Default)]
pub struct Clock {
    stands_still: bool,
    /// Microseconds after the epoch if the clock stands still, and otherwise after the system's time.
    offset: Arc<AtomicI64>,
}

impl Clock {
    pub fn system() -> Self {
        Self::default()
    }

    pub fn standing_at(now: Timestamp) -> Self {
        Self { stands_still: true, offset: Arc::new(now.micros().into()) }
    }

    pub fn stands_still(&self) -> bool {
        self.stands_still
    }

    pub fn now(&self) -> Timestamp {
        Timestamp::from_micros(self.base() + self.offset.load(Ordering::Acquire))
    }

    /// A running clock runs on from there.
    pub fn set(&self, now: Timestamp) {
        self.offset.store(now.micros() - self.base(), Ordering::Release);
    }

    fn base(&self) -> i64 {
        if self.stands_still { 0 } else { Timestamp::system().micros() }
    }
}
