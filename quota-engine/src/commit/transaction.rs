//! The decoded states that the operations of one commit work on.

use std::ops::Range;

use foldhash::{HashMap, HashSet};

use super::Table;
use crate::store::{Access, Group, Stored};
use crate::{Entry, Part, Span, State, Subject, Timestamp, codec};

/// A shared state outlives its use by this much. A node whose clock is behind, or whose commit is slow, would
/// otherwise take it for absent and spend an ended window again.
const LINGER: Span = Span::seconds(10);

/// An open subject.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Slot(usize);

struct Opened<'t> {
    subject: Subject,
    state: State,
    before: Option<&'t Option<Stored>>,
    corrupt: bool,
    /// The latest operation that opened it.
    operation: usize,
}

struct Operation {
    /// An earlier operation of the same group, or itself.
    joined: usize,
    entries: Range<usize>,
    spoilt: bool,
    lasting: bool,
    leases_taken: usize,
}

/// What becomes of an operation.
#[derive(Clone, Copy)]
pub(super) enum Fate {
    /// It stands or falls with this group.
    Grouped(usize),
    /// It opened a state that cannot be read, or panicked.
    Corrupt,
    /// It shares a subject with such an operation, and must run again without it.
    Again,
}

/// An operation's view of the limit state. It sees what earlier operations of the same commit did.
pub struct Transaction<'t> {
    now: Timestamp,
    table: &'t Table,
    slots: HashMap<Subject, Slot>,
    opened: Vec<Opened<'t>>,
    operations: Vec<Operation>,
    entries: Vec<u8>,
    address_room: usize,
    holder: Option<u64>,
    contended: bool,
}

impl<'t> Transaction<'t> {
    pub(super) fn new(
        table: &'t Table,
        now: Timestamp,
        operations: usize,
        holder: Option<u64>,
        contended: bool,
    ) -> Self {
        Self {
            now,
            table,
            slots: HashMap::with_capacity_and_hasher(operations * 2, Default::default()),
            opened: Vec::with_capacity(operations * 2),
            operations: Vec::with_capacity(operations),
            entries: Vec::with_capacity(operations * 128),
            address_room: table.address_room(),
            holder,
            contended,
        }
    }

    pub fn now(&self) -> Timestamp {
        self.now
    }

    pub(super) fn begin_operation(&mut self) {
        let start = self.entries.len();
        self.operations.push(Operation {
            joined: self.operations.len(),
            entries: start..start,
            spoilt: false,
            lasting: false,
            leases_taken: 0,
        });
    }

    pub(super) fn spoil_operation(&mut self) {
        self.current().spoilt = true;
    }

    /// Marks an operation that a retry would find done, so that its entries count whatever its caller is told.
    pub(crate) fn make_lasting(&mut self) {
        self.current().lasting = true;
    }

    pub(crate) fn note_lease(&mut self) {
        self.current().leases_taken += 1;
    }

    fn current(&mut self) -> &mut Operation {
        self.operations.last_mut().expect("an operation has begun")
    }

    /// The name under which this node takes leases, if it shares its store.
    pub(crate) fn holder(&self) -> Option<u64> {
        self.holder
    }

    pub(crate) fn is_contended(&self) -> bool {
        self.contended
    }

    /// Whether this node has seen a state for the subject.
    pub(crate) fn knows(&self, subject: &Subject) -> bool {
        self.slots.contains_key(subject) || self.table.get(subject).is_some()
    }

    /// Opens a subject's whole state, taking back any leases on it.
    pub(crate) fn open(&mut self, subject: Subject) -> Slot {
        let slot = self.open_as_is(subject);
        self.recall(slot, |_| true);
        slot
    }

    /// Opens a subject's state, or the overflow bucket for an address that the table has no room for.
    pub(crate) fn open_as_is(&mut self, subject: Subject) -> Slot {
        let operation = self.operations.len() - 1;
        if let Some(&slot) = self.slots.get(&subject) {
            let earlier = std::mem::replace(&mut self.opened[slot.0].operation, operation);
            let (a, b) = (self.root(earlier), self.root(operation));
            self.operations[a.max(b)].joined = a.min(b);
            self.operations[operation].spoilt |= self.opened[slot.0].corrupt;
            return slot;
        }
        let before = self.table.get(&subject);
        if before.is_none() && matches!(subject.part, Part::Address(_)) {
            if self.address_room == 0 {
                return self.open_as_is(Subject { part: Part::Overflow, ..subject });
            }
            self.address_room -= 1;
        }
        let decoded = before.and_then(Option::as_ref).map_or(Ok(State::default()), |state| State::decode(&state.bytes));
        let slot = Slot(self.opened.len());
        let corrupt = decoded.is_err();
        self.operations[operation].spoilt |= corrupt;
        self.opened.push(Opened { subject, corrupt, state: decoded.unwrap_or_default(), before, operation });
        self.slots.insert(subject, slot);
        slot
    }

    /// As [`Self::state_of`], but a state that cannot be read is replaced. Only for an operation's one subject.
    pub(crate) fn state_to_restore(&mut self, subject: Subject) -> &mut State {
        let slot = self.open(subject);
        if std::mem::take(&mut self.opened[slot.0].corrupt) {
            self.current().spoilt = false;
        }
        self.state(slot)
    }

    pub(crate) fn state(&mut self, slot: Slot) -> &mut State {
        &mut self.opened[slot.0].state
    }

    pub(crate) fn state_of(&mut self, subject: Subject) -> &mut State {
        let slot = self.open(subject);
        self.state(slot)
    }

    /// For a lease, the subject that it is on.
    pub(crate) fn subject(&self, slot: Slot) -> Subject {
        Subject { holder: 0, ..self.opened[slot.0].subject }
    }

    pub(crate) fn record(&mut self, entry: &Entry) {
        codec::append(entry, &mut self.entries);
        self.current().entries.end = self.entries.len();
    }

    fn root(&mut self, mut operation: usize) -> usize {
        while self.operations[operation].joined != operation {
            self.operations[operation].joined = self.operations[self.operations[operation].joined].joined;
            operation = self.operations[operation].joined;
        }
        operation
    }

    /// The groups to commit, and each operation's fate.
    pub(super) fn finish(mut self) -> (Vec<Group>, Vec<Fate>) {
        let opened = std::mem::take(&mut self.opened);
        let mut spoilt_roots = HashSet::default();
        for index in 0..self.operations.len() {
            if self.operations[index].spoilt {
                spoilt_roots.insert(self.root(index));
            }
        }
        let mut groups: Vec<Group> = Vec::with_capacity(self.operations.len());
        let mut group_of: Vec<Option<usize>> = Vec::with_capacity(self.operations.len());
        for index in 0..self.operations.len() {
            let root = self.root(index);
            let group = if root < index {
                group_of[root]
            } else {
                (!spoilt_roots.contains(&index)).then(|| {
                    groups.push(Group::default());
                    groups.len() - 1
                })
            };
            if let Some(group) = group {
                let (group, operation) = (&mut groups[group], &self.operations[index]);
                let entries = &self.entries[operation.entries.clone()];
                group.entries.extend_from_slice(entries);
                group.lasting.extend_from_slice(if operation.lasting { entries } else { &[] });
                group.leases_taken += operation.leases_taken;
            }
            group_of.push(group);
        }
        let (mut scratch, linger) = (Vec::new(), if self.holder.is_some() { LINGER } else { Span::ZERO });
        for opened in &opened {
            if let Some(group) = group_of[opened.operation] {
                groups[group].accesses.push(opened.access(self.now, linger, &mut scratch));
            }
        }
        let fates = group_of.into_iter().zip(&self.operations).map(|(group, operation)| match group {
            Some(group) => Fate::Grouped(group),
            None if operation.spoilt => Fate::Corrupt,
            None => Fate::Again,
        });
        (groups, fates.collect())
    }
}

impl Opened<'_> {
    fn access(&self, now: Timestamp, linger: Span, scratch: &mut Vec<u8>) -> Access {
        let before = self.before.and_then(Option::as_ref).map(|stored| &*stored.bytes);
        let expires_at = self.state.expires_at() + linger;
        let after = (now < expires_at).then(|| {
            scratch.clear();
            self.state.encode_into(scratch);
            scratch.as_slice()
        });
        Access {
            subject: self.subject,
            presumed_absent: self.before.is_none() && self.subject.is_paged(),
            expected: self.before.and_then(Option::as_ref).map(|stored| stored.bytes.clone()),
            write: (after != before).then(|| after.map(|bytes| Stored { bytes: bytes.into(), expires_at })),
        }
    }
}
