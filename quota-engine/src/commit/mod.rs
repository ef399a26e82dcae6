//! Group commit: operations run one after another in memory, and one write makes them all durable.
//!
//! There is no timer. Operations that arrive while a write is in flight go into the next one.

mod bell;
mod table;
mod transaction;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};

use self::bell::{Bell, Duty};
pub use self::table::Table;
use self::transaction::Fate;
pub(crate) use self::transaction::Slot;
pub use self::transaction::Transaction;
use crate::codec::Corrupt;
use crate::store::{Commit, Store, Swap, Unavailable, applied_entries};
use crate::{Backlog, Call, Clock, MemoryStore, Page, Verdict};

/// Past this many waiting operations, a prompt refusal serves callers better than a long wait.
const MAX_QUEUED: usize = 100_000;
/// Bounds the time that one commit keeps the others waiting.
const MAX_BATCH: usize = 2048;
/// A node that loses a race claims the next turn, so operations go through within a few attempts.
/// The rest, with their pauses, outlast the turns of nodes that died.
const MAX_ATTEMPTS: u32 = 1000;
const ATTEMPTS_WITHOUT_PAUSE: u32 = 6;
const PAUSE: Duration = Duration::from_millis(1);
const SWEEP_EVERY: Duration = Duration::from_millis(100);

/// A handle to the task that owns the limit state. The task ends when the last clone is dropped.
#[derive(Clone)]
pub struct Limiter {
    queue: mpsc::Sender<Box<dyn Job>>,
    bell: Arc<Bell>,
    health: Arc<Health>,
}

#[derive(Default)]
struct Health {
    failing: AtomicBool,
    addresses: AtomicUsize,
    conflicts: AtomicUsize,
    leases: AtomicUsize,
}

/// Where a limiter starts from.
pub struct Start {
    pub clock: Clock,
    pub table: Table,
    /// The number of the last commit that the store has.
    pub sequence: u64,
    /// Receives each commit's entries. Without one they are dropped.
    pub backlog: Option<Arc<Backlog>>,
}

impl Limiter {
    /// Starts a limiter on the current Tokio runtime.
    pub fn spawn(store: impl Store, start: Start) -> Self {
        let (queue, jobs) = mpsc::channel(MAX_QUEUED);
        let (health, bell) = (Arc::new(Health::default()), Arc::new(Bell::default()));
        tokio::spawn(Committer { store, at: start, health: health.clone() }.run(jobs, bell.clone()));
        Self { queue, bell, health }
    }

    /// A limiter that keeps no usage, forgets at exit, and tracks up to a million addresses.
    pub fn in_memory(clock: Clock) -> Self {
        Self::spawn(
            MemoryStore::new(clock.clone()),
            Start { clock, table: Table::new(1_000_000), sequence: 0, backlog: None },
        )
    }

    /// Decides a call, and charges it if it is allowed.
    pub fn check(&self, call: Call) -> impl Future<Output = Result<Verdict, Unavailable>> + use<> {
        self.run(move |transaction| transaction.decide(&call).0)
    }

    /// Queues `operation` at once, and gives its result when its effects are durable.
    ///
    /// Operations run in the order they were queued. One may run more than once; only its last run counts.
    pub fn run<T, F>(&self, operation: F) -> impl Future<Output = Result<T, Unavailable>> + use<T, F>
    where
        T: Send + 'static,
        F: Fn(&mut Transaction) -> T + Send + 'static,
    {
        let (reply, result) = oneshot::channel();
        // A job that is not queued is dropped, and its reply channel with it.
        let _ = self.queue.try_send(Box::new(Pending { operation, output: None, reply }));
        let duty = Duty(Some(self.bell.clone()));
        async {
            duty.discharge().await;
            result.await.unwrap_or_else(|_| Err(Unavailable::because("too many calls are waiting")))
        }
    }

    /// Whether the last write succeeded.
    pub fn is_healthy(&self) -> bool {
        !self.health.failing.load(Ordering::Relaxed) && !self.queue.is_closed()
    }

    /// How often a group of operations has had to run again.
    pub fn conflicts(&self) -> usize {
        self.health.conflicts.load(Ordering::Relaxed)
    }

    pub fn leases_taken(&self) -> usize {
        self.health.leases.load(Ordering::Relaxed)
    }

    pub fn tracked_addresses(&self) -> usize {
        self.health.addresses.load(Ordering::Relaxed)
    }
}

trait Job: Send {
    fn apply(&mut self, transaction: &mut Transaction);
    fn finish(self: Box<Self>, result: Result<(), Unavailable>);
}

struct Pending<T, F> {
    operation: F,
    output: Option<T>,
    reply: oneshot::Sender<Result<T, Unavailable>>,
}

impl<T: Send, F: Fn(&mut Transaction) -> T + Send> Job for Pending<T, F> {
    fn apply(&mut self, transaction: &mut Transaction) {
        self.output = Some((self.operation)(transaction));
    }

    fn finish(self: Box<Self>, result: Result<(), Unavailable>) {
        let Self { output, reply, .. } = *self;
        let _ = reply.send(result.map(|()| output.expect("a job is applied before it succeeds")));
    }
}

struct Committer<S> {
    store: S,
    at: Start,
    health: Arc<Health>,
}

impl<S: Store> Committer<S> {
    async fn run(mut self, mut queue: mpsc::Receiver<Box<dyn Job>>, bell: Arc<Bell>) {
        let mut sweep = tokio::time::interval(SWEEP_EVERY);
        sweep.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut jobs = Vec::new();
        while !(queue.is_closed() && queue.is_empty()) {
            tokio::select! {
                biased;
                _ = sweep.tick() => self.tend().await,
                () = bell.heard() => {}
            }
            jobs.extend(std::iter::from_fn(|| queue.try_recv().ok()).take(MAX_BATCH));
            if jobs.len() == MAX_BATCH {
                bell.ring();
            }
            self.complete(&mut jobs).await;
            self.health.addresses.store(self.at.table.addresses(), Ordering::Relaxed);
        }
    }

    async fn tend(&mut self) {
        self.at.table.sweep_shard(self.at.clock.now());
        // A rebuild waits to learn whether a failed commit landed, so an idle node must find out too.
        if self.store.holder().is_some() && self.health.failing.load(Ordering::Relaxed) {
            let _ = self.attempt(&mut Vec::new(), 0).await;
        }
    }

    /// Commits the jobs, again and again for those that conflict, and answers every one.
    async fn complete(&mut self, jobs: &mut Vec<Box<dyn Job>>) {
        let mut failure = Unavailable::because("the limit state keeps changing");
        for attempt in 0..MAX_ATTEMPTS {
            if jobs.is_empty() {
                break;
            }
            if attempt >= ATTEMPTS_WITHOUT_PAUSE {
                tokio::time::sleep(PAUSE).await;
            }
            if let Err(error) = self.attempt(jobs, attempt).await {
                failure = error;
                break;
            }
        }
        jobs.drain(..).for_each(|job| job.finish(Err(failure.clone())));
        self.at.table.trim_paged(self.at.clock.now());
    }

    /// Answers the jobs that went through, and leaves the others.
    async fn attempt(&mut self, jobs: &mut Vec<Box<dyn Job>>, attempt: u32) -> Result<(), Unavailable> {
        let now = self.at.clock.now();
        // One conflict only means that another node had the subject last. Two mean a race.
        let mut transaction = Transaction::new(&self.at.table, now, jobs.len(), self.store.holder(), attempt >= 2);
        for job in jobs.iter_mut() {
            transaction.begin_operation();
            // One operation's bug must not stop every tenant's calls. What it touched is discarded.
            if std::panic::catch_unwind(AssertUnwindSafe(|| job.apply(&mut transaction))).is_err() {
                transaction.spoil_operation();
            }
        }
        let (groups, fates) = transaction.finish();
        let swaps = self.write(Commit { sequence: self.at.sequence + 1, attempt, now, groups: &groups }).await?;

        for (job, fate) in std::mem::take(jobs).into_iter().zip(fates) {
            match fate {
                Fate::Grouped(group) if matches!(swaps[group], Swap::Applied) => job.finish(Ok(())),
                Fate::Grouped(_) | Fate::Again => jobs.push(job),
                Fate::Corrupt => job.finish(Err(Unavailable::because(Corrupt))),
            }
        }
        for (group, swap) in groups.into_iter().zip(swaps) {
            match swap {
                Swap::Applied => {
                    self.health.leases.fetch_add(group.leases_taken, Ordering::Relaxed);
                    for access in group.accesses {
                        if let Some(state) = access.write.or(access.presumed_absent.then_some(None)) {
                            self.at.table.set(access.subject, state);
                        }
                    }
                }
                Swap::Conflict(found) => {
                    self.health.conflicts.fetch_add(1, Ordering::Relaxed);
                    found.into_iter().for_each(|(subject, state)| self.at.table.set(subject, state));
                }
            }
        }
        Ok(())
    }

    async fn write(&mut self, commit: Commit<'_>) -> Result<Vec<Swap>, Unavailable> {
        let sequence = commit.sequence;
        let result = match self.at.backlog.as_deref().map(Backlog::check_room) {
            Some(Err(full)) => Err(full),
            _ => self.store.commit(commit).await,
        };
        let was_failing = self.health.failing.swap(result.is_err(), Ordering::Relaxed);
        match &result {
            Err(error) if !was_failing => tracing::error!(%error, "the limit store takes no writes"),
            Ok(_) if was_failing => tracing::info!("the limit store takes writes again"),
            _ => {}
        }
        let swaps = result?;
        self.at.sequence = sequence;
        if let Some(backlog) = &self.at.backlog {
            let entries = applied_entries(commit.groups, &swaps);
            if !entries.is_empty() {
                backlog.push(Page { sequence, entries: entries.into() });
            }
        }
        Ok(swaps)
    }
}
