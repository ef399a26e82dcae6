//! Real nodes around the far side, with the ledger and the epoch protocol that a server adds.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use parking_lot::{Mutex, MutexGuard};
use quota_engine::store::{Gate, Reply, SharedStore, Swap};
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::far_side::{FarSide, Request};
use super::link::{Link, MISHAPS, Mishap};
use super::model::History;
use crate::harness::*;

/// The most that two nodes' clocks differ, in milliseconds.
pub const SKEW: u64 = 80;

pub async fn pause(millis: u64) {
    if millis > 0 {
        tokio::time::sleep(Duration::from_millis(millis)).await;
    }
}

#[derive(Clone)]
pub struct Node {
    pub writer: i64,
    pub limiter: Limiter,
    pub clock: Clock,
    pub ahead: Span,
    gate: Arc<Gate>,
    backlog: Arc<Backlog>,
    /// Has no permits, and closes at a crash. Unlike a watch, it wakes its waiters in order.
    life: Arc<Semaphore>,
}

impl Node {
    /// `None` if the node crashes first.
    pub async fn unless_crashed<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            result = work => Some(result),
            _ = self.life.acquire() => None,
        }
    }
}

pub struct World {
    pub rng: Rng,
    pub nodes: Vec<Node>,
    pub crashed: BTreeSet<i64>,
    pub history: History,
    pub quota_totals: HashMap<QuotaKey, i128>,
    /// The time on the slowest clock when the run began.
    pub origin: Timestamp,
    pub time_runs: bool,
    pub skewed: bool,
    /// Of a hundred exchanges, how many meet a mishap.
    pub mishap_rate: u64,
    /// Until when every exchange of one writer, or of all, meets a mishap.
    pub outages: Vec<(Option<i64>, Mishap, Instant)>,
    pub tasks: Vec<JoinHandle<()>>,
    far: FarSide,
    began: Instant,
    marks: BTreeMap<i64, u64>,
    last_writer: i64,
    epoch: i64,
    rebuilding: bool,
    wants_rebuild: bool,
}

impl World {
    /// The time on the slowest clock.
    pub fn now(&self) -> Timestamp {
        self.origin + Span::from_micros(if self.time_runs { self.began.elapsed().as_micros() } else { 0 })
    }

    pub fn set_clocks(&self) {
        let now = self.now();
        self.nodes.iter().for_each(|node| node.clock.set(now + node.ahead));
    }

    pub fn mishap(&mut self, writer: i64) -> Option<Mishap> {
        let now = Instant::now();
        let outage = self.outages.iter().find(|(of, _, until)| of.is_none_or(|of| of == writer) && now < *until);
        let by_chance = self.rng.choice(MISHAPS).filter(|_| self.rng.u64(0..100) < self.mishap_rate);
        outage.map(|outage| outage.1).or(by_chance)
    }

    pub fn is_quiet(&self) -> bool {
        let settled = |node: &Node| node.limiter.is_healthy() && !node.gate.wants_rebuild();
        !self.rebuilding && !self.wants_rebuild && self.nodes.iter().all(settled)
    }

    pub fn lose(&mut self, steps: usize) {
        self.history.seen.losses += 1;
        let pages = self.far.lose(steps);
        self.history.mark(&Totals::of(&pages).unwrap(), |record| record.erased += 1);
    }

    /// Offers a writer's journal to the ledger, as a survivor does.
    pub fn replay(&mut self, writer: i64) {
        let pages = self.far.journals.get(&writer).cloned().unwrap_or_default();
        let added = self.offer(writer, &pages);
        self.history.seen.replays += usize::from(!added.usage.is_empty());
        self.history.mark(&added, |record| record.replayed = true);
    }

    /// Brings the ledger up to date with every writer, live or dead.
    pub fn flush_all(&mut self) {
        (0..self.nodes.len()).for_each(|index| self.flush(index));
        self.crashed.clone().into_iter().for_each(|writer| self.replay(writer));
    }

    fn flush(&mut self, index: usize) {
        let Node { writer, gate, backlog, .. } = self.nodes[index].clone();
        // The wish goes out with the pages that gave rise to it, so that a crash cannot part them.
        self.wants_rebuild |= gate.wants_rebuild();
        if let Some(last) = backlog.last_sequence() {
            self.offer(writer, &backlog.oldest(usize::MAX));
            // Otherwise the ledger's reply was lost, and the pages are offered again.
            if self.rng.u8(0..8) > 0 {
                backlog.forget_through(last);
            }
        }
    }

    fn offer(&mut self, writer: i64, pages: &[Page]) -> Totals {
        let mark = self.marks.entry(writer).or_default();
        let added;
        (added, *mark) = Totals::after(*mark, pages).unwrap();
        added.quotas.iter().for_each(|(key, change)| *self.quota_totals.entry(*key).or_default() += change);
        self.history.bill(&added);
        added
    }
}

#[derive(Clone)]
pub struct Cluster(Arc<Mutex<World>>);

impl Cluster {
    /// No nodes yet, no faults, and a clock that stands at [`START`].
    fn new(seed: u64) -> Self {
        let mut far = FarSide::default();
        far.epoch = Some(1);
        let cluster = Self(Arc::new(Mutex::new(World {
            rng: Rng::with_seed(seed),
            nodes: Vec::new(),
            crashed: BTreeSet::new(),
            history: History::default(),
            quota_totals: HashMap::new(),
            origin: START,
            time_runs: false,
            skewed: false,
            mishap_rate: 0,
            outages: Vec::new(),
            tasks: Vec::new(),
            far,
            began: Instant::now(),
            marks: BTreeMap::new(),
            last_writer: 0,
            epoch: 1,
            rebuilding: false,
            wants_rebuild: false,
        })));
        tokio::spawn(cluster.clone().keep_flushing());
        tokio::spawn(cluster.clone().keep_rebuilding());
        cluster
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        self.0.lock()
    }

    pub fn random(&self, range: RangeInclusive<u64>) -> u64 {
        self.world().rng.u64(range)
    }

    pub fn node(&self, index: usize) -> Node {
        let world = self.world();
        world.set_clocks();
        world.nodes[index % world.nodes.len()].clone()
    }

    pub fn later(&self, millis: u64, work: impl FnOnce(&Self) + Send + 'static) {
        let cluster = self.clone();
        self.world().tasks.push(tokio::spawn(async move {
            pause(millis).await;
            work(&cluster);
        }));
    }

    pub fn add_node(&self) {
        let node = self.start_writer();
        let mut world = self.world();
        if !world.rebuilding {
            node.gate.open(world.epoch);
        }
        world.nodes.push(node);
    }

    /// Kills a node and starts another. Gives the dead writer.
    pub fn crash(&self, index: usize) -> i64 {
        let mut world = self.world();
        let node = world.nodes.remove(index);
        node.life.close();
        world.crashed.insert(node.writer);
        world.history.count(&node.limiter);
        world.history.seen.crashes += 1;
        let mark = world.marks.get(&node.writer).copied().unwrap_or(0);
        let (unflushed, _) = Totals::after(mark, &node.backlog.oldest(usize::MAX)).unwrap();
        world.history.mark(&unflushed, |record| record.unflushed = true);
        drop(world);
        self.add_node();
        node.writer
    }

    pub fn deliver(&self, request: &Request) -> Option<Reply> {
        let world = &mut *self.world();
        let now = world.now();
        let reply = world.far.step(request, now);
        let seen = &mut world.history.seen;
        let outcome = match &reply {
            Some(Reply::Done(swaps)) => swaps.iter().filter(|swap| matches!(swap, Swap::Applied)).count() as i64,
            Some(Reply::Repeat(applied)) => {
                seen.repeats += 1;
                seen.landed_in_doubt += usize::from(request.is_empty() && applied.contains(&true));
                -1
            }
            Some(Reply::WrongEpoch) => -2,
            None => {
                seen.overtaken += 1;
                -3
            }
        };
        world.history.exchanges.push((world.began.elapsed(), request.writer, request.sequence, outcome));
        reply
    }

    fn start_writer(&self) -> Node {
        let mut world = self.world();
        world.last_writer += 1;
        let ahead = Span::millis(if world.skewed { world.rng.u64(0..=SKEW) } else { 0 });
        let (writer, clock) = (world.last_writer, Clock::standing_at(world.now() + ahead));
        let (gate, backlog) = (Arc::<Gate>::default(), Arc::<Backlog>::default());
        let store = SharedStore::new(Link(self.clone()), writer, gate.clone(), backlog.clone());
        let start = Start { clock: clock.clone(), table: Table::new(1000), sequence: 0, backlog: None };
        let limiter = Limiter::spawn(store, start);
        Node { writer, limiter, clock, ahead, gate, backlog, life: Arc::new(Semaphore::new(0)) }
    }

    async fn keep_flushing(self) {
        loop {
            pause(self.random(10..=200)).await;
            let mut world = self.world();
            for index in 0..world.nodes.len() {
                if world.rng.bool() {
                    world.flush(index);
                }
            }
        }
    }

    async fn keep_rebuilding(self) {
        loop {
            pause(self.random(10..=200)).await;
            if self.world().wants_rebuild {
                while !self.rebuild().await {}
            }
        }
    }

    async fn rebuild(&self) -> bool {
        // The store may learn of the new epoch before the gates close, or after.
        let fences_first = self.random(0..=1) == 0;
        let (epoch, nodes) = {
            let mut world = self.world();
            (world.epoch, world.rebuilding) = (world.epoch + 1, true);
            if fences_first {
                world.far.epoch = None;
            }
            (world.epoch, world.nodes.clone())
        };
        join_all(nodes.iter().map(|node| node.unless_crashed(node.gate.close()))).await;
        // After this, no clock is still in a period that another had left when the gates closed.
        pause(SKEW + self.random(0..=200)).await;

        let restorer = self.start_writer();
        restorer.gate.open(epoch);
        let mut totals: Vec<_> = {
            let mut world = self.world();
            world.far.epoch = Some(epoch);
            world.flush_all();
            world.wants_rebuild = false;
            let now = world.now();
            world.quota_totals.iter().filter(|(key, _)| now < key.period.end).map(|(key, used)| (*key, *used)).collect()
        };
        totals.sort_by_key(|(key, _)| (key.period.start, key.subject.tenant, key.counter));
        let restore = |(key, used): (QuotaKey, i128)| {
            let used = u64::try_from(used).expect("no quota total is negative");
            restorer.limiter.run(move |transaction| transaction.restore_quota(key, used))
        };
        if join_all(totals.into_iter().map(restore)).await.iter().any(Result::is_err) {
            return false;
        }
        let mut world = self.world();
        world.set_clocks();
        world.nodes.iter().for_each(|node| node.gate.open(epoch));
        world.rebuilding = false;
        world.history.seen.rebuilds += 1;
        true
    }

    /// Runs `work` with a new cluster, on paused time.
    pub fn run<T>(seed: u64, work: impl AsyncFnOnce(&Self) -> T) -> T {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        runtime.block_on(async {
            let cluster = Self::new(seed);
            tokio::time::timeout(Duration::from_secs(300), work(&cluster)).await.expect("the run ends")
        })
    }
}
