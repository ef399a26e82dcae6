//! A node's routine work. Each piece has a task of its own, so that one store being away holds up nothing else.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use quota_engine::Span;
use tokio::task::JoinSet;

use super::{Cluster, PARTITION_BITS};
use crate::ledger;
use crate::platform::Result;
use crate::platform::jobs::repeat;

const TICK: Duration = Duration::from_millis(250);
/// While calls wait for a rebuild.
const HURRIED_TICK: Duration = Duration::from_millis(20);
/// Usage is lost only if a node and Redis are both lost within this time.
const FLUSH_EVERY: Duration = Duration::from_secs(2);
const REPLAY_EVERY: Duration = Duration::from_millis(500);

pub fn spawn(cluster: &Arc<Cluster>) -> JoinSet<()> {
    let mut tasks = JoinSet::new();
    tasks.spawn(repeat(cluster.clone(), TICK, "renew this node's row", async |cluster| {
        Ok(cluster.beat().await.map(drop)?)
    }));
    tasks.spawn(repeat(cluster.clone(), Duration::ZERO, "follow the epoch", async |cluster| {
        tokio::time::sleep(if cluster.gate.epoch().is_some() { TICK } else { HURRIED_TICK }).await;
        cluster.follow_epoch().await
    }));
    tasks.spawn(repeat(cluster.clone(), TICK, "reach Redis", async |cluster| {
        cluster.limiters.probe().await?;
        if cluster.pause.lock().allows_another(Instant::now()) && cluster.limiters.take_fallback_use() {
            cluster.gate.request_rebuild();
        }
        cluster.follow_redis_time().await
    }));
    // Moving a test clock waits for every node's flush.
    let flush_every = if cluster.core.clock.stands_still() { TICK / 5 } else { FLUSH_EVERY };
    tasks.spawn(repeat(cluster.clone(), flush_every, "flush usage to the ledger", async |cluster| {
        let revision = cluster.core.feed.applied();
        cluster.ledger.flush().await?;
        cluster.flushed_revision.store(revision, Ordering::SeqCst);
        Ok(())
    }));
    tasks.spawn(repeat(cluster.clone(), REPLAY_EVERY, "tend the journals in Redis", async |cluster| {
        cluster.trim_journals().await?;
        cluster.replay_dead_writers().await
    }));
    tasks
}

impl Cluster {
    /// Every node keeps Redis's time, so a skewed clock grants nothing extra.
    pub(super) async fn follow_redis_time(&self) -> Result<()> {
        if !self.core.clock.stands_still() {
            let asked_at = Instant::now();
            let (time, took) = (self.partitions[0].0.time().await?, asked_at.elapsed());
            // Redis read its clock between the question and the answer, so only a time outside that is wrong.
            let (now, latest) = (self.core.clock.now(), time + Span::from_micros(took.as_micros()));
            if !(time..=latest).contains(&now) {
                self.core.clock.set(now.clamp(time, latest));
            }
        }
        Ok(())
    }

    pub(super) async fn trim_journals(&self) -> Result<()> {
        for (partition, writer) in &self.partitions {
            match writer.flushed().await {
                0 => {}
                through => partition.trim(writer.id, through).await?,
            }
        }
        Ok(())
    }

    /// Adds to the ledger what dead nodes left in their journals. The ledger's marks make this safe to do twice, or too soon.
    pub(super) async fn replay_dead_writers(&self) -> Result<()> {
        let mut writers = Vec::new();
        for (partition, _) in &self.partitions {
            writers.extend(partition.writers().await?.into_iter().map(|writer| (partition, writer)));
        }
        let roll = self.beat().await?;
        writers.retain(|(_, writer)| roll.complete && roll.live.iter().all(|node| node.id != writer & !PARTITION_BITS));
        for (partition, writer) in writers {
            let mut mark = ledger::mark(&self.core.db.writer, writer).await?;
            while let pages @ [_, ..] = &partition.pages_after(writer, mark).await?[..] {
                mark = ledger::absorb(&self.core.db, writer, pages.to_vec()).await?;
            }
            partition.trim(writer, mark).await?;
            partition.retire(writer).await?;
        }
        Ok(())
    }
}
