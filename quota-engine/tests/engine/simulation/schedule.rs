//! One seed's limits, calls and faults.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use tokio::time::Instant;

use super::cluster::{Cluster, SKEW, pause};
use super::link::MISHAPS;
use super::model::{Answer, Bound, History, Kind, Record, Shape};
use crate::harness::*;

const TENANTS: i64 = 2;
/// Over all nodes.
const CALLS: usize = 70;
/// Longer than any run, since a hold that is settled after it lapsed may rightly pass a quota.
const HOLD_TTL: Span = Span::seconds(3600);
/// How soon every node answers once the faults have ended.
const RECOVERY: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy)]
enum Fault {
    Outage,
    Crash,
    /// A survivor takes a live node for dead.
    EarlyReplay,
    Loss,
}

struct Schedule {
    cluster: Cluster,
    nodes: u64,
    /// The clock stands and nothing fails, is refunded or is lowered.
    calm: bool,
    /// By tenant, before and after the lowering.
    calls: Vec<[Call; 2]>,
    refunds: bool,
    /// Of a hundred calls, how many are idempotent, and how many take a hold.
    special_rate: u64,
    /// The number of the first call under the lowered limits.
    lowering: usize,
    /// Each with the number of the call that sets it off.
    faults: Vec<(usize, Fault)>,
}

pub fn simulate(seed: u64) -> History {
    Cluster::run(seed, async |cluster| {
        let schedule = Arc::new(Schedule::draw(cluster));
        (0..schedule.nodes).for_each(|_| cluster.add_node());
        let clients = (0..schedule.nodes).map(|node| tokio::spawn(schedule.clone().client(node as usize)));
        join_all(clients).await.into_iter().for_each(Result::unwrap);
        if schedule.calm {
            schedule.fill().await;
        }
        schedule.recover().await;
        schedule.read_quotas().await;

        let world = &mut *cluster.world();
        world.nodes.iter().for_each(|node| world.history.count(&node.limiter));
        std::mem::take(&mut world.history)
    })
}

fn draw_bounds(rng: &mut Rng) -> Vec<Bound> {
    let mut bounds = Vec::new();
    for tenant in (1..=TENANTS).map(Some).chain([None]) {
        let (rate, window) = (Shape::Bucket(rng.u64(50..=2000)), Shape::Window(rng.i64(1..=4) * 50));
        let shapes = [(rate, 3), (window, 4), (Shape::Log(100), 2), (Shape::DailyQuota, 7), (Shape::SoftQuota, 3)];
        for (shape, tenths) in shapes {
            if rng.u8(0..if tenant.is_some() { 10 } else { 30 }) < tenths {
                let capacity = if shape == Shape::Log(100) { rng.u64(10..=60) } else { rng.u64(150..=500) };
                bounds.push(Bound { tenant, shape, capacity, lowered: capacity * rng.u64(4..=10) / 10 });
            }
        }
    }
    bounds
}

fn call_under(bounds: &[Bound], tenant: i64, capacity: fn(&Bound) -> u64) -> Call {
    let written = |bound: &Bound| match bound.shape {
        Shape::Bucket(rate) => limit("token_bucket", rate, "1s").with("burst", capacity(bound)),
        Shape::Window(millis) => limit("fixed_window", capacity(bound), &format!("{millis}ms")),
        Shape::Log(millis) => limit("sliding_log", capacity(bound), &format!("{millis}ms")).with("routes", ["search"]),
        Shape::DailyQuota => limit("quota", capacity(bound), "day"),
        Shape::SoftQuota => limit("quota", capacity(bound) / 4, "day").with("name", "soft").with("overage", true),
    };
    let of = |tenant| bounds.iter().filter(move |bound| bound.tenant == tenant).map(written);
    let call = on_plan(json!({"limits": Vec::from_iter(of(Some(tenant)))})).tenant(tenant);
    of(None).fold(call, |call, limit| call.product_limit(limit))
}

impl Schedule {
    fn draw(cluster: &Cluster) -> Self {
        let world = &mut *cluster.world();
        let rng = &mut world.rng;
        let (calm, bounds) = (rng.u8(0..8) == 0, draw_bounds(rng));
        let mut faults = Vec::new();
        if !calm {
            // Midnight ends every quota's period. It falls within some runs, and after the others.
            let to_midnight = if rng.bool() { rng.i64(0..250_000) } else { 3_600_000_000 };
            world.origin = Timestamp::from_micros(START.micros() + 86_400_000_000 - to_midnight);
            (world.time_runs, world.skewed) = (true, rng.bool());
            world.mishap_rate = rng.choice([0, 0, 2, 10]).unwrap();
            let kinds = [Fault::Outage, Fault::Outage, Fault::Crash, Fault::EarlyReplay, Fault::Loss];
            // Faults come close together, since most bugs need two at once.
            let first = rng.usize(0..CALLS - 10);
            faults.extend((0..rng.u8(0..=4)).map(|_| (first + rng.usize(0..10), rng.choice(kinds).unwrap())));
        }
        let calls = |tenant| {
            [call_under(&bounds, tenant, |bound| bound.capacity), call_under(&bounds, tenant, |bound| bound.lowered)]
        };
        let schedule = Self {
            cluster: cluster.clone(),
            nodes: rng.u64(2..=5),
            calm,
            calls: (1..=TENANTS).map(calls).collect(),
            // A bucket rounds a refund in whole tokens, which the model does not follow.
            refunds: !calm && !bounds.iter().any(|bound| matches!(bound.shape, Shape::Bucket(_))),
            special_rate: rng.choice([0, 5, 25]).unwrap(),
            lowering: if !calm && rng.u8(0..3) == 0 { rng.usize(0..CALLS) } else { usize::MAX },
            faults,
        };
        (world.history.bounds, world.history.calm) = (bounds, calm);
        schedule
    }

    async fn client(self: Arc<Self>, node: usize) {
        let cluster = &self.cluster;
        while cluster.world().history.records.len() < CALLS {
            let burst = (0..cluster.random(1..=2)).map(|_| self.call(node, self.draw_record()));
            let served = join_all(burst).await.into_iter().all(|answer| answer != Answer::Unavailable);
            pause(cluster.random(if served { 0..=6 } else { 100..=1000 })).await;
        }
    }

    fn draw_record(&self) -> Record {
        let rng = &mut self.cluster.world().rng;
        let kind = match rng.u64(0..100) {
            lot if lot < self.special_rate => Kind::Idempotent,
            lot if lot < self.special_rate * 2 => Kind::Held,
            _ => Kind::Plain,
        };
        // Small calls take leases, and large ones use up the limits.
        let points = if rng.bool() { 1 } else { rng.u64(2..=40) };
        let tenant = if rng.u8(0..5) == 0 { rng.i64(1..=TENANTS) } else { 1 };
        Record { tenant, kind, points, searches: rng.u8(0..8) == 0, ..Record::default() }
    }

    /// Makes one call, with its retries and its settle, and gives the first answer.
    async fn call(&self, node: usize, mut record: Record) -> Answer {
        let cluster = &self.cluster;
        let id = cluster.world().history.records.len();
        record.under_lowered_limits = id >= self.lowering;
        let Record { kind, points, .. } = record;
        let reserved = points + if kind == Kind::Held && self.refunds { cluster.random(0..=10) } else { 0 };
        let mut call = self.calls[record.tenant as usize - 1][usize::from(record.under_lowered_limits)].cost(reserved);
        call.key = Some(Arc::new(KeyTerms { id: id as i64, lineage: 1, limits: Vec::new() }));
        call.route = if record.searches { "search" } else { "read" }.into();
        cluster.world().history.records.push(record);
        self.faults.iter().filter(|(at, _)| *at == id).for_each(|&(_, fault)| self.set_off(fault));

        let hold = HoldId((id as u128).to_le_bytes());
        call.hold = (kind == Kind::Held).then_some(HoldTerms { id: hold, ttl: HOLD_TTL, kind: HoldKind::Reserved });
        let decide = move |transaction: &mut Transaction| {
            let verdict = match kind {
                Kind::Idempotent => transaction.decide_once(&call, Attempt::new(&hold.0, b"")).unwrap(),
                _ => transaction.decide(&call).0,
            };
            verdict.is_allowed().then_some(verdict.decided_at)
        };
        let first = self.ask(node, decide.clone()).await;
        match (kind, first) {
            (Kind::Plain, _) => self.note(id, first),
            (Kind::Idempotent, _) => self.retry(id, first, decide).await,
            (Kind::Held, Answer::Allowed(at)) => {
                cluster.world().history.records[id].admitted_at = Some(at);
                let settle = move |transaction: &mut Transaction| {
                    transaction.end_hold(0, hold, &settled(POINTS, points)).map(|_| at)
                };
                let answer = self.ask(self.any_node(), settle).await;
                assert!(answer != Answer::Refused || cluster.world().history.seen.losses > 0, "hold {id} is unknown");
                self.retry(id, answer, settle).await;
            }
            (Kind::Held, Answer::Refused) => self.note(id, first),
            (Kind::Held, _) => {}
        }
        first
    }

    /// Repeats an idempotent step on any node: mostly if it failed, and sometimes although it did not.
    async fn retry<F>(&self, id: usize, mut answer: Answer, step: F)
    where
        F: Fn(&mut Transaction) -> Option<Timestamp> + Clone + Send + 'static,
    {
        loop {
            self.note(id, answer);
            let failed = matches!(answer, Answer::Unavailable | Answer::Unanswered);
            if self.cluster.random(0..=9) >= if failed { 8 } else { 2 } {
                return;
            }
            pause(self.cluster.random(0..=if failed { 500 } else { 5 })).await;
            answer = self.ask(self.any_node(), step.clone()).await;
        }
    }

    async fn ask(&self, node: usize, step: impl Fn(&mut Transaction) -> Option<Timestamp> + Send + 'static) -> Answer {
        let node = self.cluster.node(node);
        match node.unless_crashed(node.limiter.run(step)).await {
            Some(Ok(Some(at))) => Answer::Allowed(at),
            Some(Ok(None)) => Answer::Refused,
            Some(Err(_)) => Answer::Unavailable,
            None => Answer::Unanswered,
        }
    }

    fn note(&self, id: usize, answer: Answer) {
        let records = &mut self.cluster.world().history.records;
        let lowered = records.len() > self.lowering;
        let record = &mut records[id];
        record.answers.push(answer);
        if let Answer::Allowed(at) = answer {
            record.admitted_at.get_or_insert(at);
            record.before_lowering |= !lowered;
        }
    }

    fn any_node(&self) -> usize {
        self.cluster.random(0..=self.nodes - 1) as usize
    }

    fn set_off(&self, fault: Fault) {
        let (cluster, index) = (&self.cluster, self.any_node());
        // At once, or about when an outage that began now has left a commit in doubt.
        let delay = cluster.random(if cluster.random(0..=2) > 0 { 0..=10 } else { 1800..=3000 });
        cluster.later(delay, move |cluster| {
            let writer = cluster.node(index).writer;
            match fault {
                Fault::Outage => {
                    let world = &mut *cluster.world();
                    let until = Instant::now() + Duration::from_millis(world.rng.u64(1500..=4500));
                    let of = (world.rng.u8(0..4) > 0).then_some(writer);
                    world.outages.push((of, world.rng.choice(MISHAPS).unwrap(), until));
                }
                Fault::Crash => {
                    cluster.crash(index);
                    for _ in 0..cluster.random(1..=2) {
                        cluster.later(cluster.random(0..=500), move |cluster| cluster.world().replay(writer));
                    }
                }
                Fault::EarlyReplay => cluster.world().replay(writer),
                Fault::Loss => {
                    let steps = if cluster.random(0..=1) == 0 { usize::MAX } else { cluster.random(0..=30) as usize };
                    cluster.world().lose(steps);
                }
            }
        });
    }

    /// Calls with ever smaller costs until one point is refused, so that a limit must be exactly used up.
    async fn fill(&self) {
        let bounds = self.cluster.world().history.bounds.clone();
        let refuses =
            |bound: &Bound| bound.tenant != Some(2) && !matches!(bound.shape, Shape::SoftQuota | Shape::Log(_));
        if bounds.iter().any(refuses) {
            for points in [64, 16, 4, 1] {
                let record = Record { tenant: 1, points, ..Record::default() };
                while matches!(self.call(self.any_node(), record.clone()).await, Answer::Allowed(_)) {}
            }
        }
    }

    /// Ends the faults, and waits until every node answers and no rebuild is due.
    async fn recover(&self) {
        let cluster = &self.cluster;
        cluster.world().mishap_rate = 0;
        loop {
            let Some(task) = cluster.world().tasks.pop() else { break };
            task.await.unwrap();
            cluster.world().outages.clear();
        }
        cluster.world().outages.clear();
        let deadline = Instant::now() + RECOVERY;
        let wait = async || {
            assert!(Instant::now() < deadline, "service has not resumed");
            pause(100).await;
        };
        for node in 0..self.nodes as usize {
            while self.call(node, Record { tenant: 1, points: 1, ..Record::default() }).await == Answer::Unavailable {
                wait().await;
            }
        }
        pause(SKEW).await;
        while !cluster.world().is_quiet() {
            wait().await;
        }
    }

    async fn read_quotas(&self) {
        let node = self.cluster.node(self.any_node());
        self.cluster.world().flush_all();
        for [call, _] in &self.calls {
            let copy = call.clone();
            let explain = move |transaction: &mut Transaction| (transaction.now(), transaction.explain(&copy));
            let (now, explanation) = node.limiter.run(explain).await.unwrap();
            for quota in explanation.limits.iter().filter(|limit| limit.effective.is_quota()) {
                let tenant = if quota.limit.scope == Scope::Product { 0 } else { call.account.tenant };
                let world = &mut *self.cluster.world();
                let total = world.quota_totals.iter().find(|(key, _)| {
                    key.subject.tenant == tenant && key.counter == quota.limit.counter && key.period.contains(now)
                });
                let (state, ledger) = (i128::from(quota.used - quota.held), total.map_or(0, |(_, total)| *total));
                world.history.quotas.push((tenant, state, ledger));
            }
        }
    }
}
