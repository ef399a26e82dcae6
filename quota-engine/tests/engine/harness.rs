//! A limiter on a standing clock, and calls under plans that are written as JSON.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use proptest::test_runner::{Config, RngSeed};
use quota_engine::store::Store;
pub use quota_engine::*;
use serde_json::from_value;
pub use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};

/// 2027-01-01T00:00:00Z, a Friday.
pub const START: Timestamp = Timestamp::from_micros(1_798_761_600_000_000);

pub struct Rig {
    runtime: Runtime,
    pub clock: Clock,
    pub limiter: Limiter,
    backlog: Arc<Backlog>,
    holds: Cell<u128>,
}

impl Rig {
    pub fn new() -> Self {
        Self::start(|clock, _| Limiter::in_memory(clock))
    }

    /// A rig that keeps its journal, for [`Self::totals`].
    pub fn journalled() -> Self {
        Self::on(MemoryStore::new, Table::new(1000))
    }

    pub fn on<S: Store>(store: impl FnOnce(Clock) -> S, table: Table) -> Self {
        Self::start(|clock, backlog| {
            Limiter::spawn(store(clock.clone()), Start { clock, table, sequence: 0, backlog: Some(backlog) })
        })
    }

    fn start(spawn: impl FnOnce(Clock, Arc<Backlog>) -> Limiter) -> Self {
        let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        let (clock, backlog) = (Clock::standing_at(START), Arc::new(Backlog::default()));
        let limiter = runtime.block_on(async { spawn(clock.clone(), backlog.clone()) });
        Self { runtime, clock, limiter, backlog, holds: Cell::new(0) }
    }

    /// Sets the clock to so many milliseconds after [`START`].
    pub fn at(&self, millis: u64) -> &Self {
        self.clock.set(START + Span::millis(millis));
        self
    }

    pub fn at_time(&self, text: &str) -> &Self {
        self.clock.set(time(text));
        self
    }

    pub fn after(&self, span: Span) -> &Self {
        self.clock.set(self.clock.now() + span);
        self
    }

    /// Lets the limiter sweep its whole table. The clock stays where it is.
    pub fn sweep(&self) {
        for _ in 0..300 {
            self.runtime.block_on(async { tokio::time::advance(Duration::from_millis(100)).await });
            self.run(|_| ());
        }
    }

    pub fn run<T: Send + 'static>(&self, operation: impl Fn(&mut Transaction) -> T + Send + 'static) -> T {
        self.try_run(operation).unwrap()
    }

    pub fn try_run<T: Send + 'static>(
        &self,
        operation: impl Fn(&mut Transaction) -> T + Send + 'static,
    ) -> Result<T, Unavailable> {
        self.runtime.block_on(self.limiter.run(operation))
    }

    pub fn check(&self, call: &Call) -> Verdict {
        self.runtime.block_on(self.limiter.check(call.clone())).unwrap()
    }

    pub fn allows(&self, call: &Call) -> bool {
        self.check(call).is_allowed()
    }

    /// Makes a call of `cost` that must pass.
    #[track_caller]
    pub fn spend(&self, call: &Call, cost: u64) {
        assert_eq!(self.check(&call.cost(cost)).code, Code::Ok);
    }

    /// Queues all the calls before the first is decided.
    pub fn together(&self, calls: impl IntoIterator<Item = Call>) -> Vec<Result<Verdict, Unavailable>> {
        self.runtime.block_on(join_all(calls.into_iter().map(|call| self.limiter.check(call))))
    }

    /// Sends `count` copies at once, each with a hold of its own if the call has one.
    pub fn burst(&self, call: &Call, count: usize) -> Vec<Verdict> {
        let copy = |_| call.hold.map_or_else(|| call.clone(), |terms| self.with_hold(call, terms));
        self.together((0..count).map(copy)).into_iter().map(Result::unwrap).collect()
    }

    pub fn admitted(&self, call: &Call, count: usize) -> usize {
        self.burst(call, count).iter().filter(|verdict| verdict.is_allowed()).count()
    }

    /// The call with a new hold.
    pub fn holding(&self, call: &Call, ttl: Span) -> Call {
        self.with_hold(call, HoldTerms { id: HoldId([0; 16]), ttl, kind: HoldKind::Reserved })
    }

    pub fn with_hold(&self, call: &Call, terms: HoldTerms) -> Call {
        self.holds.set(self.holds.get() + 1);
        Call { hold: Some(HoldTerms { id: HoldId(self.holds.get().to_le_bytes()), ..terms }), ..call.clone() }
    }

    /// Takes a hold that must be granted.
    #[track_caller]
    pub fn hold(&self, call: &Call, ttl: Span) -> HoldId {
        self.check(&self.holding(call, ttl)).hold.expect("the hold is granted")
    }

    /// Takes a hold that is billed unless it is ended.
    pub fn hold_billed(&self, call: &Call, ttl: Span) -> HoldId {
        let call = self.with_hold(call, HoldTerms { id: HoldId([0; 16]), ttl, kind: HoldKind::Billed });
        self.check(&call).hold.expect("the hold is granted")
    }

    pub fn end(&self, id: HoldId, ending: Ending) -> HoldView {
        self.run(move |transaction| transaction.end_hold(0, id, &ending)).expect("the hold is known")
    }

    pub fn settle(&self, id: HoldId, points: u64) -> HoldView {
        self.end(id, settled(POINTS, points))
    }

    pub fn release(&self, id: HoldId) -> HoldView {
        self.end(id, Ending::Released)
    }

    /// Makes a call that must pass, and keeps its receipt.
    pub fn receipt(&self, call: &Call) -> Receipt {
        let call = call.clone();
        self.run(move |transaction| transaction.decide(&call).1).expect("the call is allowed")
    }

    pub fn explain(&self, call: &Call) -> Explanation {
        let call = call.clone();
        self.run(move |transaction| transaction.explain(&call))
    }

    pub fn used(&self, call: &Call) -> Vec<u64> {
        self.explain(call).limits.iter().map(|limit| limit.used).collect()
    }

    /// What is left of the tightest limit.
    pub fn left(&self, call: &Call) -> u64 {
        let limits = self.explain(call).limits;
        limits.iter().map(|limit| limit.effective.capacity.saturating_sub(limit.used)).min().unwrap()
    }

    pub fn totals(&self) -> Totals {
        Totals::of(&self.backlog.oldest(usize::MAX)).unwrap()
    }

    /// The journal's figures for one meter, over all sources.
    pub fn tally(&self, meter: &str) -> Tally {
        let tallies = self.totals().usage.into_iter().filter(|((_, name), _)| name == meter);
        tallies.fold(Tally::default(), |sum, (_, tally)| Tally {
            quantity: sum.quantity + tally.quantity,
            calls: sum.calls + tally.calls,
            refused: sum.refused + tally.refused,
            shadow_refused: sum.shadow_refused + tally.shadow_refused,
        })
    }
}

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(0x7a11), failure_persistence: None, ..Config::default() }
}

pub fn time(text: &str) -> Timestamp {
    text.parse().unwrap()
}

pub fn seconds(count: u64) -> Span {
    Span::seconds(count)
}

pub fn settled(meter: &str, amount: u64) -> Ending {
    Ending::Settled([(meter.into(), amount)].into())
}

/// A limit that is named after its algorithm.
pub fn limit(algorithm: &str, limit: u64, period: &str) -> Value {
    json!({"name": algorithm, "algorithm": algorithm, "limit": limit, "period": period})
}

pub fn slots(limit: u64) -> Value {
    json!({"name": "slots", "algorithm": "concurrency", "limit": limit})
}

pub trait With {
    fn with(self, field: &str, value: impl serde::Serialize) -> Self;
}

impl With for Value {
    fn with(mut self, field: &str, value: impl serde::Serialize) -> Self {
        self[field] = json!(value);
        self
    }
}

pub fn policy(plan: &Value) -> Result<Policy, Invalid> {
    Policy::new(
        &from_value::<Vec<LimitSpec>>(plan["limits"].clone()).unwrap(),
        from_value(plan["adaptive"].clone()).unwrap(),
        from_value(plan["reputation"].clone()).unwrap(),
        from_value(plan["penalties"].clone()).unwrap(),
    )
}

/// A call by tenant 1, who signed up at [`START`].
pub fn on_plan(plan: Value) -> Call {
    Call::new(
        Arc::new(policy(&plan).unwrap()),
        Arc::new(Account { tenant: 1, created_at: START, ..Account::default() }),
    )
}

pub fn under<const N: usize>(limits: [Value; N]) -> Call {
    on_plan(json!({"limits": limits.as_slice()}))
}

fn compile(limit: Value, origin: Origin) -> Vec<Arc<Limit>> {
    Limit::compile_all(&[from_value(limit).unwrap()], origin).unwrap()
}

/// Copies of a call that differ in one thing.
pub trait Vary {
    fn but(&self, change: impl FnOnce(&mut Call)) -> Call;

    fn account(&self, change: impl FnOnce(&mut Account)) -> Call {
        self.but(|call| change(Arc::make_mut(&mut call.account)))
    }

    fn tenant(&self, tenant: i64) -> Call {
        self.account(|account| account.tenant = tenant)
    }

    fn anonymous(&self) -> Call {
        self.tenant(0)
    }

    fn key(&self, id: i64) -> Call {
        self.rotated(id, id)
    }

    fn rotated(&self, lineage: i64, id: i64) -> Call {
        self.but(|call| call.key = Some(Arc::new(KeyTerms { id, lineage, limits: Vec::new() })))
    }

    fn key_with_limit(&self, id: i64, limit: Value) -> Call {
        self.but(|call| call.key = Some(Arc::new(KeyTerms { id, lineage: id, limits: compile(limit, Origin::Key) })))
    }

    fn product_limit(&self, limit: Value) -> Call {
        self.but(|call| Arc::make_mut(&mut call.policy).limits.extend(compile(limit, Origin::Product)))
    }

    fn user(&self, name: &str) -> Call {
        self.but(|call| call.user = Some(name.into()))
    }

    fn ip(&self, address: &str) -> Call {
        self.but(|call| call.address = Some(address.parse().unwrap()))
    }

    fn route(&self, name: &str) -> Call {
        self.but(|call| call.route = name.into())
    }

    fn cost(&self, points: u64) -> Call {
        self.but(|call| call.usage.points = points)
    }

    fn using(&self, meter: &str, amount: u64) -> Call {
        self.but(|call| call.usage.custom.extend([(meter.into(), amount)]))
    }

    fn load(&self, load: f64) -> Call {
        self.but(|call| call.load = Some(Factor::from_f64(load)))
    }

    fn granted(&self, limit: &str, amount: u64, expires_at: Timestamp) -> Call {
        self.account(|account| account.grants.push(Grant { limit: limit.into(), amount, expires_at }))
    }

    fn overriding(&self, overrides: Value) -> Call {
        self.account(|account| account.overrides = from_value(overrides).unwrap())
    }
}

impl Vary for Call {
    fn but(&self, change: impl FnOnce(&mut Call)) -> Call {
        let mut call = self.clone();
        change(&mut call);
        call
    }
}

pub fn refusal(verdict: Verdict) -> (Code, Option<Span>) {
    (verdict.code, verdict.retry_after)
}
