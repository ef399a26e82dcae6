//! Which limiter decides a product's calls.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use futures_util::future::try_join_all;
use quota_engine::{Limiter, Unavailable};

pub struct Limiters {
    /// One for each partition. A sole node has one, on its journal.
    partitions: Vec<Limiter>,
    fallback: Option<Fallback>,
}

/// Decides on the node's own journal while Redis is away.
struct Fallback {
    limiter: Limiter,
    nodes: AtomicU32,
    /// It has counted quota use that Redis does not have.
    used: AtomicBool,
}

impl Limiters {
    pub fn sole(limiter: Limiter) -> Self {
        Self { partitions: vec![limiter], fallback: None }
    }

    pub(super) fn shared(partitions: Vec<Limiter>, local: Limiter) -> Self {
        Self {
            partitions,
            fallback: Some(Fallback { limiter: local, nodes: AtomicU32::new(1), used: AtomicBool::new(false) }),
        }
    }

    pub fn of(&self, product: i64) -> &Limiter {
        &self.partitions[super::partition_of(product, self.partitions.len())]
    }

    /// While the product's store is away: the limiter to use instead, and how many nodes share each limit.
    pub fn stand_in(&self, product: i64) -> Option<(&Limiter, u32)> {
        let fallback = self.fallback.as_ref().filter(|_| !self.of(product).is_healthy())?;
        Some((&fallback.limiter, fallback.nodes.load(Ordering::Relaxed)))
    }

    /// Has the holds that were made while Redis was away.
    pub fn local(&self) -> Option<&Limiter> {
        self.fallback.as_ref().map(|fallback| &fallback.limiter)
    }

    /// Says that the local limiter has changed a quota, so that Redis is brought up to date when it is back.
    pub fn note_fallback_use(&self) {
        self.fallback.iter().for_each(|fallback| fallback.used.store(true, Ordering::SeqCst));
    }

    /// The partitions' limiters.
    pub fn all(&self) -> impl Iterator<Item = &Limiter> {
        self.partitions.iter()
    }

    /// Makes an empty commit on every partition. Queues are served in order, so this also waits for all that is in them.
    pub async fn probe(&self) -> Result<(), Unavailable> {
        try_join_all(self.all().map(|limiter| limiter.run(|_| ()))).await.map(drop)
    }

    pub(super) fn take_fallback_use(&self) -> bool {
        self.fallback.as_ref().is_some_and(|fallback| fallback.used.swap(false, Ordering::SeqCst))
    }

    pub(super) fn set_node_count(&self, nodes: usize) {
        self.fallback.iter().for_each(|fallback| fallback.nodes.store(nodes as u32, Ordering::Relaxed));
    }
}
