//! Many nodes on one Redis: joining them, rebuilding the shared state, and what a node does while Redis is away.

mod epochs;
mod limiters;
mod nodes;
mod reconcile;
mod upkeep;

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, Instant};

use actix_web::web::Data;
use parking_lot::Mutex;
use quota_engine::store::redis::{Partition, RedisAddress};
use quota_engine::store::{Gate, SharedStore};
use quota_engine::{Backlog, Limiter, Span, Start, Table};
use tokio::task::JoinSet;

pub use self::limiters::Limiters;
pub use self::reconcile::reconcile;
use crate::ledger::{CONFIDENCE, Ledger, NO_JOURNAL, Writer};
use crate::platform::problem::Fatal;
use crate::platform::{Core, Problem, Result, ids, installation};

/// A writer's id is its node's plus its partition's number.
const PARTITION_BITS: i64 = 0xff;
/// Covers what node clocks may differ by. A test clock stands still while Redis's runs, so it needs far more.
const STATE_SLACK: Span = Span::seconds(1);
const TEST_CLOCK_SLACK: Span = Span::days(30);
const JOIN_TIMEOUT: Duration = Duration::from_secs(600);

/// This node's membership.
pub struct Cluster {
    core: Data<Core>,
    ledger: Data<Ledger>,
    limiters: Data<Limiters>,
    node: i64,
    partitions: Vec<(Partition, Arc<Writer>)>,
    gate: Arc<Gate>,
    /// The latest epoch for which this node has stopped committing and flushed.
    acknowledged: AtomicI64,
    /// All that was decided before this revision applied here is in the ledger.
    flushed_revision: AtomicI64,
    presence: Mutex<nodes::Presence>,
    pause: Mutex<epochs::Pause>,
}

/// Which of `count` partitions has a product's state. A call's limits are all in one, so it is charged atomically.
fn partition_of(product: i64, count: usize) -> usize {
    product as usize % count
}

fn spawn_limiter(
    core: &Core,
    partition: &Partition,
    writer: (i64, Arc<Backlog>),
    gate: &Arc<Gate>,
    max_addresses: usize,
) -> Limiter {
    let store = SharedStore::new(partition.clone(), writer.0, gate.clone(), writer.1);
    Limiter::spawn(
        store,
        Start { clock: core.clock.clone(), table: Table::new(max_addresses), sequence: 0, backlog: None },
    )
}

impl Cluster {
    /// Connects, and returns once this node may decide. Its upkeep runs until the set of tasks is dropped.
    pub async fn join(
        core: Data<Core>,
        address: RedisAddress,
        local: Limiter,
        mut ledger: Ledger,
        max_addresses: usize,
    ) -> Result<(Arc<Self>, JoinSet<()>), Fatal> {
        let slack = if core.clock.stands_still() { TEST_CLOCK_SLACK } else { STATE_SLACK };
        let remotes = Partition::connect(address, core.installation, slack)
            .await
            .map_err(Fatal::while_("connect to Redis (--redis-url)"))?;
        for partition in &remotes {
            let policy = partition.eviction_policy().await.map_err(Fatal::while_("run scripts on Redis"))?;
            if policy != "noeviction" {
                return Err(Fatal::new(format!(
                    "Redis has maxmemory-policy {policy}, and an evicted counter is fresh allowance; set it to noeviction"
                )));
            }
        }
        let (node, gate) = (ids::next() & !PARTITION_BITS, Arc::new(Gate::default()));
        let partitions: Vec<_> =
            remotes.into_iter().zip(node..).map(|(partition, id)| (partition, ledger.add_writer(id))).collect();
        let shared = partitions.iter().map(|(partition, writer)| {
            spawn_limiter(&core, partition, (writer.id, writer.backlog.clone()), &gate, max_addresses)
        });
        let cluster = Arc::new(Self {
            limiters: Data::new(Limiters::shared(shared.collect(), local)),
            ledger: Data::new(ledger),
            core,
            node,
            partitions,
            gate,
            acknowledged: AtomicI64::new(0),
            flushed_revision: AtomicI64::new(0),
            presence: Mutex::default(),
            pause: Mutex::default(),
        });
        cluster.enter().await?;
        let tasks = upkeep::spawn(&cluster);
        let started = Instant::now();
        while cluster.limiters.probe().await.is_err() {
            if started.elapsed() > JOIN_TIMEOUT {
                return Err(Fatal::new("cannot bring the limit state in Redis up to date; the log has the cause"));
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok((cluster, tasks))
    }

    pub fn ledger(&self) -> Data<Ledger> {
        self.ledger.clone()
    }

    pub fn limiters(&self) -> Data<Limiters> {
        self.limiters.clone()
    }

    /// Waits until every node has applied `revision`, and has flushed what it decided before.
    pub async fn await_everyone(&self, revision: i64) -> Result<()> {
        for _ in 0..1000 {
            if self.beat().await?.live.iter().all(|node| node.flushed_revision >= revision) {
                return self.replay_dead_writers().await;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Err(Problem::new(503, "store_unavailable", "another node has not caught up yet"))
    }

    /// Call it after the last flush, with the upkeep stopped.
    pub async fn leave(&self) -> Result<()> {
        if self.limiters.take_fallback_use() || self.gate.wants_rebuild() {
            epochs::begin_next(&self.core.db, self.acknowledged.load(Ordering::SeqCst)).await?;
        }
        nodes::remove(&self.core.db, self.ledger.journal.id).await?;
        // What is left of the journals, any node clears away.
        let _ = self.trim_journals().await;
        Ok(())
    }

    async fn enter(&self) -> Result<(), Fatal> {
        let db = &self.core.db;
        // Whoever had this journal before is dead, or this node could not have locked its directory.
        nodes::remove(db, self.ledger.journal.id).await?;
        self.check_same_redis().await?;
        let epoch = epochs::current(db).await?.epoch;
        if installation::read(&db.writer).await?.journal.is_some_and(|journal| journal != NO_JOURNAL) {
            // A sole node has had the limit state since Redis last did.
            epochs::begin_next(db, epoch).await?;
            installation::set(&db.writer, installation::row::Column::Journal, NO_JOURNAL).await?;
            tokio::time::sleep(CONFIDENCE).await;
        }
        installation::set(&db.writer, installation::row::Column::Journal, NO_JOURNAL).await?;
        self.follow_redis_time().await?;
        self.beat().await?;
        Ok(self.replay_dead_writers().await?)
    }

    /// Live nodes probe their Redis several times a second, so one that has met none of them is another Redis.
    async fn check_same_redis(&self) -> Result<(), Fatal> {
        let started = Instant::now();
        while started.elapsed() < nodes::SILENCE * 2 {
            let others = nodes::live(&self.core.db).await?;
            let mut met = others.is_empty();
            for node in others {
                met |= self.partitions[0].0.has_met(node.id).await?;
            }
            if met {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        Err(Fatal::new(
            "the other nodes of this database are not on this Redis, which would multiply every limit; give all the same --redis-url",
        ))
    }
}
