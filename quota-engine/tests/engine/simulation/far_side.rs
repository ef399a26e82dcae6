//! The shared store, in memory, as the contract of `Remote` describes it.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use quota_engine::store::{Access, Exchange, Reply, Stored, Swap};
use tokio::time::Instant;

use crate::harness::*;

const TURN: Duration = Duration::from_millis(250);

/// An exchange that can outlive its sender.
pub struct Request {
    pub writer: i64,
    pub sequence: u64,
    epoch: i64,
    claims_turn: bool,
    groups: Vec<(Vec<Access>, Vec<u8>)>,
}

impl Request {
    pub fn of(exchange: &Exchange) -> Self {
        let Exchange { writer, sequence, epoch, claims_turn, groups, .. } = *exchange;
        let copy =
            |access: &Access| Access { expected: access.expected.clone(), write: access.write.clone(), ..*access };
        let groups = groups.iter().map(|group| (group.accesses.iter().map(copy).collect(), group.entries.clone()));
        Self { writer, sequence, epoch, claims_turn, groups: groups.collect() }
    }

    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }
}

/// A writer's last sequence, and which of its groups were applied.
type Last = (u64, Vec<bool>);

/// What one step replaced.
struct Undo {
    writer: i64,
    last: Option<Last>,
    states: Vec<(Subject, Option<Stored>)>,
    journalled: bool,
}

#[derive(Default)]
pub struct FarSide {
    /// `None` while the state may have lost writes.
    pub epoch: Option<i64>,
    pub journals: BTreeMap<i64, Vec<Page>>,
    states: HashMap<Subject, Stored>,
    writers: BTreeMap<i64, Last>,
    turns: Vec<(Subject, i64, Instant)>,
    steps: Vec<Undo>,
}

impl FarSide {
    /// `None` for a request that a later one has overtaken.
    pub fn step(&mut self, request: &Request, now: Timestamp) -> Option<Reply> {
        let writer = request.writer;
        match self.writers.get(&writer) {
            Some((last, applied)) if *last == request.sequence => return Some(Reply::Repeat(applied.clone())),
            Some((last, _)) if *last > request.sequence => return None,
            _ if self.epoch != Some(request.epoch) => return Some(Reply::WrongEpoch),
            _ => {}
        }
        let instant = Instant::now();
        self.turns.retain(|&(_, holder, until)| holder != writer && instant < until);
        let (mut swaps, mut entries, mut replaced) = (Vec::new(), Vec::new(), Vec::new());
        for (accesses, group_entries) in &request.groups {
            let must_wait =
                |access: &Access| self.turns.iter().any(|turn| turn.0 == access.subject && turn.1 != writer);
            let waits = accesses.iter().any(must_wait);
            let differs = |access: &Access| {
                let found = self.states.get(&access.subject).filter(|state| now < state.expires_at);
                (found.map(|state| &state.bytes) != access.expected.as_ref()).then(|| (access.subject, found.cloned()))
            };
            let found: Vec<_> = accesses.iter().filter_map(differs).collect();
            if waits || !found.is_empty() {
                if request.claims_turn && !waits {
                    self.turns.extend(accesses.iter().map(|access| (access.subject, writer, instant + TURN)));
                }
                swaps.push(Swap::Conflict(found));
                continue;
            }
            for access in accesses {
                if let Some(state) = &access.write {
                    replaced.push((access.subject, self.set(access.subject, state.clone())));
                }
            }
            entries.extend_from_slice(group_entries);
            swaps.push(Swap::Applied);
        }
        let applied = swaps.iter().map(|swap| matches!(swap, Swap::Applied)).collect();
        let last = self.writers.insert(writer, (request.sequence, applied));
        self.steps.push(Undo { writer, last, states: replaced, journalled: !entries.is_empty() });
        if !entries.is_empty() {
            self.journals.entry(writer).or_default().push(Page { sequence: request.sequence, entries: entries.into() });
        }
        Some(Reply::Done(swaps))
    }

    /// Forgets the last `count` steps, as a failover to a replica does, and gives the pages that went with them.
    pub fn lose(&mut self, count: usize) -> Vec<Page> {
        self.epoch = None;
        self.turns.clear();
        let mut pages = Vec::new();
        for undo in self.steps.split_off(self.steps.len().saturating_sub(count)).into_iter().rev() {
            for (subject, state) in undo.states {
                self.set(subject, state);
            }
            match undo.last {
                Some(last) => self.writers.insert(undo.writer, last),
                None => self.writers.remove(&undo.writer),
            };
            if undo.journalled {
                pages.extend(self.journals.get_mut(&undo.writer).and_then(Vec::pop));
            }
        }
        pages
    }

    fn set(&mut self, subject: Subject, state: Option<Stored>) -> Option<Stored> {
        match state {
            Some(state) => self.states.insert(subject, state),
            None => self.states.remove(&subject),
        }
    }
}
