//! Waking the committer. A write costs about the same for one call as for hundreds, so a thread rings only after it
//! has queued all the calls that it has ready. A lone call is held up by one turn of its scheduler, and by no timer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::Notify;

#[derive(Default)]
pub(super) struct Bell {
    rung: Notify,
    /// A caller is about to ring, for all that is queued until it does.
    taken: AtomicBool,
}

impl Bell {
    pub async fn heard(&self) {
        self.rung.notified().await;
    }

    pub fn ring(&self) {
        self.taken.store(false, Ordering::SeqCst);
        self.rung.notify_one();
    }
}

/// A queued operation's duty to see that the bell is rung. It rings when dropped, so nothing is left waiting.
pub(super) struct Duty(pub Option<Arc<Bell>>);

impl Duty {
    pub async fn discharge(mut self) {
        if self.0.take_if(|bell| bell.taken.swap(true, Ordering::SeqCst)).is_none() {
            tokio::task::yield_now().await;
        }
    }
}

impl Drop for Duty {
    fn drop(&mut self) {
        self.0.iter().for_each(|bell| bell.ring());
    }
}
