use foldhash::HashMap;

use super::{Commit, Group, Store, Stored, Swap, Unavailable, applied};
use crate::{Clock, Subject};

/// A store that lasts as long as the process: for limiting in process, and for tests.
pub struct MemoryStore {
    clock: Clock,
    /// The limiter itself holds the states that are not paged.
    paged: HashMap<Subject, Stored>,
    sweep_at_len: usize,
}

impl MemoryStore {
    pub fn new(clock: Clock) -> Self {
        Self { clock, paged: HashMap::default(), sweep_at_len: 0 }
    }
}

impl Store for MemoryStore {
    async fn commit(&mut self, Commit { groups, .. }: Commit<'_>) -> Result<Vec<Swap>, Unavailable> {
        let swaps: Vec<_> =
            groups.iter().map(|group| group.verify(|subject| self.paged.get(subject).cloned())).collect();
        for (subject, state) in applied(groups, &swaps).flat_map(Group::writes).filter(|write| write.0.is_paged()) {
            match state {
                Some(state) => self.paged.insert(subject, state.clone()),
                None => self.paged.remove(&subject),
            };
        }
        // Sweeping at each doubling keeps its cost constant per write.
        if self.paged.len() > self.sweep_at_len {
            let now = self.clock.now();
            self.paged.retain(|_, state| now < state.expires_at);
            self.sweep_at_len = self.paged.len() * 2;
        }
        Ok(swaps)
    }
}
