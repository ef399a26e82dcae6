//! A store that many nodes share, reached over a link that can lose requests and replies.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::{Commit, Group, Store, Swap, Unavailable, applied_entries};
use crate::{Backlog, Entry, Page, Timestamp, codec};

/// How long a commit is sent again before its callers are told that the store is away.
const PATIENCE: Duration = Duration::from_secs(2);
const RESEND_AFTER: Duration = Duration::from_millis(25);
/// While the store is away, commits fail at once for this long after each try.
const REST: Duration = Duration::from_millis(100);
/// Calls wait this long for a rebuild, which usually takes less.
pub const REBUILD_PATIENCE: Duration = Duration::from_secs(3);

/// One atomic step on the shared state.
pub struct Exchange<'a> {
    pub writer: i64,
    /// Rises with each new exchange. A repeat has the same one.
    pub sequence: u64,
    pub epoch: i64,
    /// If a group conflicts, keep other writers off its subjects until this writer's next exchange, or briefly.
    pub claims_turn: bool,
    pub now: Timestamp,
    pub groups: &'a [Group],
}

pub enum Reply {
    Done(Vec<Swap>),
    /// The writer's last exchange had this sequence, and applied the groups marked. Nothing was done again.
    Repeat(Vec<bool>),
    /// The state is of another epoch, or may have lost writes. Nothing was done.
    WrongEpoch,
}

/// The far side of a shared store. In one atomic step it must:
///
/// 1. answer [`Reply::Repeat`] to the writer's last sequence, and do nothing for an earlier one;
/// 2. answer [`Reply::WrongEpoch`] unless the state is known to be whole and of this epoch;
/// 3. apply each group whose subjects all have the expected bytes and are in no other writer's turn;
/// 4. append the applied groups' entries to the writer's journal, under the sequence.
pub trait Remote: Send + 'static {
    /// An error says nothing about whether the step was taken.
    fn exchange(&mut self, exchange: &Exchange) -> impl Future<Output = Result<Reply, Unavailable>> + Send;
}

/// The epoch in which a node may commit. Whenever the shared state may be wrong a new epoch begins: every node
/// closes its gate and flushes, quotas are rebuilt from the ledger, and the gates open again.
#[derive(Default)]
pub struct Gate {
    epoch: watch::Sender<Option<i64>>,
    /// Commits whose outcome is not known yet.
    commits: watch::Sender<usize>,
    wants_rebuild: AtomicBool,
}

impl Gate {
    pub fn epoch(&self) -> Option<i64> {
        *self.epoch.borrow()
    }

    pub fn open(&self, epoch: i64) {
        self.epoch.send_replace(Some(epoch));
    }

    /// When this returns, every commit that landed is in its backlog, and earlier wishes for a rebuild are met
    /// by the one that follows. A commit in doubt keeps it waiting until the store can be reached.
    pub async fn close(&self) {
        self.epoch.send_replace(None);
        let _ = self.commits.subscribe().wait_for(|commits| *commits == 0).await;
        self.wants_rebuild.store(false, Ordering::SeqCst);
    }

    pub fn request_rebuild(&self) {
        self.wants_rebuild.store(true, Ordering::SeqCst);
    }

    pub fn wants_rebuild(&self) -> bool {
        self.wants_rebuild.load(Ordering::SeqCst)
    }
}

/// Keeps a gate from closing.
struct InFlight(Arc<Gate>);

impl InFlight {
    fn through(gate: &Arc<Gate>) -> Self {
        gate.commits.send_modify(|commits| *commits += 1);
        Self(gate.clone())
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.commits.send_modify(|commits| *commits -= 1);
    }
}

/// A commit whose callers were told that it failed, but which may have landed.
struct Doubt {
    epoch: i64,
    /// What the ledger gets for each group that did.
    kept: Vec<Vec<u8>>,
    /// A rebuild without those entries would give their quota out again.
    _in_flight: InFlight,
}

/// The entries that a retry would not make again. The quotas that the rest touched are named with no change,
/// so that the ledger has a total to rebuild them from.
fn kept_of(group: &Group) -> Vec<u8> {
    let mut kept = group.lasting.clone();
    for entry in codec::decode_all(&group.entries) {
        if let Ok(Entry::Quota { key, .. }) = entry {
            codec::append(&Entry::Quota { key, change: 0 }, &mut kept);
        }
    }
    kept
}

/// One writer's side of a shared store. It fills `backlog` itself, so start its limiter without one.
pub struct SharedStore<R> {
    remote: R,
    writer: i64,
    sequence: u64,
    gate: Arc<Gate>,
    backlog: Arc<Backlog>,
    in_doubt: Option<Doubt>,
    /// Set while operations that waited for a rebuild run again, so that a second one adds no patience.
    waits_until: Option<Instant>,
    rests_until: Instant,
}

impl<R: Remote> SharedStore<R> {
    /// `writer` must be new, and above zero.
    pub fn new(remote: R, writer: i64, gate: Arc<Gate>, backlog: Arc<Backlog>) -> Self {
        Self {
            remote,
            writer,
            sequence: 0,
            gate,
            backlog,
            in_doubt: None,
            waits_until: None,
            rests_until: Instant::now(),
        }
    }

    /// An empty exchange under the same sequence and epoch either finds the doubtful one, or shows that it can
    /// never land.
    async fn resolve_doubt(&mut self, now: Timestamp) -> Result<(), Unavailable> {
        let Some(Doubt { epoch, ref kept, .. }) = self.in_doubt else { return Ok(()) };
        let probe =
            Exchange { writer: self.writer, sequence: self.sequence, epoch, claims_turn: false, now, groups: &[] };
        if let Reply::Repeat(applied) = self.remote.exchange(&probe).await?
            && applied.contains(&true)
        {
            // The rebuild takes the rest out of the quotas. Whoever flushes the page must find the wish made.
            self.gate.request_rebuild();
            let kept = kept.iter().zip(applied).filter(|(_, applied)| *applied).flat_map(|(entries, _)| entries);
            self.backlog.push(Page { sequence: self.sequence, entries: kept.copied().collect() });
        }
        self.in_doubt = None;
        Ok(())
    }

    /// `None` if the commit must wait for a new epoch.
    async fn send(&mut self, commit: &Commit<'_>) -> Result<Option<Vec<Swap>>, Unavailable> {
        let _in_flight = InFlight::through(&self.gate);
        let Some(epoch) = self.gate.epoch() else { return Ok(None) };
        self.sequence += 1;
        let Commit { groups, now, attempt, .. } = *commit;
        let exchange =
            Exchange { writer: self.writer, sequence: self.sequence, epoch, claims_turn: attempt > 0, now, groups };
        let deadline = Instant::now() + PATIENCE;
        let swaps = loop {
            match self.remote.exchange(&exchange).await {
                Ok(Reply::Done(swaps)) => break swaps,
                Ok(Reply::Repeat(applied)) => {
                    break applied
                        .into_iter()
                        .map(|done| if done { Swap::Applied } else { Swap::Conflict(Vec::new()) })
                        .collect();
                }
                Ok(Reply::WrongEpoch) => {
                    self.gate.request_rebuild();
                    self.gate.epoch.send_replace(None);
                    return Ok(None);
                }
                Err(_) if Instant::now() < deadline => sleep(RESEND_AFTER).await,
                // An empty commit leaves nothing to doubt, so it holds up no rebuild.
                Err(error) if groups.is_empty() => return Err(error),
                Err(error) => {
                    self.in_doubt = Some(Doubt { epoch, kept: groups.iter().map(kept_of).collect(), _in_flight });
                    return Err(error);
                }
            }
        };
        let entries = applied_entries(groups, &swaps);
        if !entries.is_empty() {
            self.backlog.push(Page { sequence: self.sequence, entries: entries.into() });
        }
        Ok(Some(swaps))
    }

    async fn see_through(&mut self, commit: &Commit<'_>) -> Result<Vec<Swap>, Unavailable> {
        self.backlog.check_room()?;
        self.resolve_doubt(commit.now).await?;
        let waited_until = self.waits_until.take();
        if let Some(swaps) = self.send(commit).await? {
            return Ok(swaps);
        }
        let deadline = waited_until.unwrap_or_else(|| Instant::now() + REBUILD_PATIENCE);
        let (mut epochs, left) = (self.gate.epoch.subscribe(), deadline.saturating_duration_since(Instant::now()));
        if left.is_zero() || timeout(left, epochs.wait_for(Option::is_some)).await.is_err() {
            return Err(Unavailable::because("quotas are being rebuilt from the ledger"));
        }
        // The operations run again: they may be dated in a period that ended before the rebuild, and was not restored.
        self.waits_until = (!commit.groups.is_empty()).then_some(deadline);
        Ok(commit.groups.iter().map(|_| Swap::Conflict(Vec::new())).collect())
    }
}

impl<R: Remote> Store for SharedStore<R> {
    fn holder(&self) -> Option<u64> {
        Some(self.writer as u64)
    }

    async fn commit(&mut self, commit: Commit<'_>) -> Result<Vec<Swap>, Unavailable> {
        if Instant::now() < self.rests_until {
            return Err(Unavailable::because("the shared store is away"));
        }
        self.see_through(&commit).await.inspect_err(|_| self.rests_until = Instant::now() + REST)
    }
}
