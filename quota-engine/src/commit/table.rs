//! The encoded states that a limiter holds in memory.

use std::hash::BuildHasher;

use foldhash::HashMap;

use crate::store::Stored;
use crate::{Part, Subject, Timestamp};

/// Sweeping or growing one shard is short enough not to show in latency.
const SHARDS: usize = 256;
/// Paged states that memory may cache, beyond those of the commit in hand.
const MAX_PAGED: usize = 100_000;

pub struct Table {
    /// `None` remembers that a paged subject has no state.
    shards: Vec<HashMap<Subject, Option<Stored>>>,
    /// Fixed, so that the same operations are swept alike in every run. Each shard's own hasher is random.
    hasher: foldhash::fast::FixedState,
    next_to_sweep: usize,
    addresses: usize,
    max_addresses: usize,
    paged: usize,
}

impl Table {
    /// An empty table that tracks at most `max_addresses`. Further ones share an overflow bucket.
    pub fn new(max_addresses: usize) -> Self {
        let shards = (0..SHARDS).map(|_| HashMap::default()).collect();
        Self { shards, hasher: Default::default(), next_to_sweep: 0, addresses: 0, max_addresses, paged: 0 }
    }

    pub fn addresses(&self) -> usize {
        self.addresses
    }

    pub(super) fn address_room(&self) -> usize {
        self.max_addresses.saturating_sub(self.addresses)
    }

    /// `Some(None)` is a paged subject that is known to have no state.
    pub fn get(&self, subject: &Subject) -> Option<&Option<Stored>> {
        self.shards[self.shard_of(subject)].get(subject)
    }

    pub fn set(&mut self, subject: Subject, state: Option<Stored>) {
        let index = self.shard_of(&subject);
        let shard = &mut self.shards[index];
        let keep = state.is_some() || subject.is_paged();
        let had = if keep { shard.insert(subject, state) } else { shard.remove(&subject) }.is_some();
        let count = match subject.part {
            Part::Address(_) => &mut self.addresses,
            _ if subject.is_paged() => &mut self.paged,
            _ => return,
        };
        *count = *count + usize::from(keep) - usize::from(had);
    }

    pub(super) fn trim_paged(&mut self, now: Timestamp) {
        while self.paged > MAX_PAGED {
            self.sweep_shard(now);
        }
    }

    /// Drops the next shard's cached and expired states. A state that still limits anyone is never dropped.
    pub(super) fn sweep_shard(&mut self, now: Timestamp) {
        let shard = &mut self.shards[self.next_to_sweep];
        self.next_to_sweep = (self.next_to_sweep + 1) % SHARDS;
        shard.retain(|subject, state| {
            let keep = !subject.is_paged() && state.as_ref().is_some_and(|state| now < state.expires_at);
            self.paged -= usize::from(subject.is_paged());
            self.addresses -= usize::from(!keep && matches!(subject.part, Part::Address(_)));
            keep
        });
        shard.shrink_to(shard.len() * 2);
    }

    fn shard_of(&self, subject: &Subject) -> usize {
        self.hasher.hash_one(subject) as usize % SHARDS
    }
}
