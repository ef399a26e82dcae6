use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use crate::Timestamp;

/// The system's time, or one that stands still until it is moved. Clones share it.
#[derive(Debug, Clone, Default)]
pub struct Clock(Option<Arc<AtomicI64>>);

impl Clock {
    pub fn system() -> Self {
        Self(None)
    }

    pub fn standing_at(now: Timestamp) -> Self {
        Self(Some(Arc::new(AtomicI64::new(now.micros()))))
    }

    pub fn stands_still(&self) -> bool {
        self.0.is_some()
    }

    pub fn now(&self) -> Timestamp {
        self.0.as_ref().map_or_else(Timestamp::system, |micros| Timestamp::from_micros(micros.load(Ordering::Acquire)))
    }

    /// Moves a standing clock. The system's is not affected.
    pub fn set(&self, now: Timestamp) {
        if let Some(micros) = &self.0 {
            micros.store(now.micros(), Ordering::Release);
        }
    }
}
