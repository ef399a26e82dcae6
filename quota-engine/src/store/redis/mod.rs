//! Redis or Valkey as the shared store. All of a partition's keys have one hash tag, so one script can swap them.

mod link;

use std::sync::LazyLock;

pub use self::link::RedisAddress;
use self::link::{Link, Script};
use super::{Exchange, Remote, Reply, Stored, Swap};
use crate::{Page, Span, Subject, Timestamp, Unavailable, codec};

/// Spreads products over a Cluster's shards.
const CLUSTER_PARTITIONS: usize = 16;
const PAGES_PER_READ: usize = 256;

static EXCHANGE: LazyLock<Script> =
    LazyLock::new(|| Script::new(concat!(include_str!("common.lua"), include_str!("exchange.lua"))));
static SET_EPOCH: LazyLock<Script> =
    LazyLock::new(|| Script::new(concat!(include_str!("common.lua"), include_str!("set_epoch.lua"))));
// These are scripts so that their key takes them to the partition's own shard.
static TIME: LazyLock<Script> = LazyLock::new(|| Script::new("return redis.call('TIME')"));
static MEMORY: LazyLock<Script> = LazyLock::new(|| Script::new("return redis.call('INFO', 'memory')"));
static RETIRE: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "if redis.call('XLEN', KEYS[1]) == 0 then redis.call('DEL', KEYS[1]); redis.call('SREM', KEYS[2], ARGV[1]) end",
    )
});

/// Some products' states, with the journals of the writers that change them.
#[derive(Clone)]
pub struct Partition {
    link: Link,
    prefix: String,
    /// Added to each state's lifetime.
    slack: Span,
}

impl Partition {
    /// The partitions of one installation: one on a single Redis, several on a Cluster.
    pub async fn connect(address: RedisAddress, installation: i64, slack: Span) -> Result<Vec<Self>, Unavailable> {
        let link = Link::new(address);
        let count = if link.is_cluster().await? { CLUSTER_PARTITIONS } else { 1 };
        Ok((0..count)
            .map(|index| Self { link: link.clone(), prefix: format!("tg:{{{installation:x}.{index}}}:"), slack })
            .collect())
    }

    /// Any but `noeviction` would drop counters, and so hand out fresh allowance.
    pub async fn eviction_policy(&self) -> Result<String, Unavailable> {
        let info: String = self.link.eval(&MEMORY, |command| _ = command.arg(1).arg(self.key("epoch"))).await?;
        Ok(info.lines().find_map(|line| line.strip_prefix("maxmemory_policy:")).unwrap_or("noeviction").trim().into())
    }

    pub async fn time(&self) -> Result<Timestamp, Unavailable> {
        let (seconds, micros): (i64, i64) =
            self.link.eval(&TIME, |command| _ = command.arg(1).arg(self.key("epoch"))).await?;
        Ok(Timestamp::from_micros(seconds * 1_000_000 + micros))
    }

    /// From here on only exchanges of `epoch` are taken. With `from`, it fails unless that is the epoch now.
    pub async fn set_epoch(&self, epoch: i64, from: Option<i64>) -> Result<(), Unavailable> {
        self.link.eval(&SET_EPOCH, |command| _ = command.arg(1).arg(self.key("epoch")).arg(epoch).arg(from)).await
    }

    /// Whether this writer has lately made any exchange here.
    pub async fn has_met(&self, writer: i64) -> Result<bool, Unavailable> {
        self.link.query(redis::cmd("EXISTS").arg(self.key(format_args!("writer:{writer}")))).await
    }

    /// The writers that have a journal.
    pub async fn writers(&self) -> Result<Vec<i64>, Unavailable> {
        self.link.query(redis::cmd("SMEMBERS").arg(self.key("writers"))).await
    }

    /// The next of a writer's pages after `sequence`.
    pub async fn pages_after(&self, writer: i64, sequence: u64) -> Result<Vec<Page>, Unavailable> {
        let mut range = redis::cmd("XRANGE");
        range.arg(self.journal(writer)).arg(sequence + 1).arg("+").arg("COUNT").arg(PAGES_PER_READ);
        let page = |(id, (_, entries)): (String, (String, Vec<u8>))| {
            Ok(Page {
                sequence: id.trim_end_matches("-0").parse().map_err(Unavailable::because)?,
                entries: entries.into(),
            })
        };
        let items: Vec<redis::Value> = self.link.query(&range).await?;
        items.into_iter().map(|item| page(redis::from_redis_value(item).map_err(Unavailable::because)?)).collect()
    }

    /// Drops the pages that the ledger has.
    pub async fn trim(&self, writer: i64, through: u64) -> Result<(), Unavailable> {
        self.link.query(redis::cmd("XTRIM").arg(self.journal(writer)).arg("MINID").arg(through + 1)).await
    }

    /// Forgets a writer, if its journal is empty.
    pub async fn retire(&self, writer: i64) -> Result<(), Unavailable> {
        self.link
            .eval(&RETIRE, |command| _ = command.arg(2).arg(self.journal(writer)).arg(self.key("writers")).arg(writer))
            .await
    }

    pub async fn states(&self, subjects: &[Subject]) -> Result<Vec<Option<Stored>>, Unavailable> {
        if subjects.is_empty() {
            return Ok(Vec::new());
        }
        let mut get = redis::cmd("MGET");
        subjects.iter().for_each(|subject| _ = get.arg(self.state_key(subject, &mut Vec::new())));
        let states: Vec<Option<Vec<u8>>> = self.link.query(&get).await?;
        Ok(states.iter().map(|bytes| bytes.as_deref().map(Stored::from_bytes)).collect())
    }

    fn key(&self, name: impl std::fmt::Display) -> String {
        format!("{}{name}", self.prefix)
    }

    fn journal(&self, writer: i64) -> String {
        self.key(format_args!("journal:{writer}"))
    }

    /// Only the first braces make the hash tag, so the subject's bytes may be anything.
    fn state_key<'b>(&self, subject: &Subject, buffer: &'b mut Vec<u8>) -> &'b [u8] {
        buffer.clear();
        buffer.extend(self.prefix.as_bytes());
        buffer.extend(b"state:");
        codec::append(subject, buffer);
        buffer
    }

    fn write_arguments(&self, exchange: &Exchange, command: &mut redis::Cmd) {
        let Exchange { writer, sequence, epoch, claims_turn, now, groups } = *exchange;
        let accesses = groups.iter().flat_map(|group| &group.accesses);
        command.arg(5 + accesses.clone().count()).arg(self.key("epoch")).arg(self.key(format_args!("writer:{writer}")));
        command.arg(self.journal(writer)).arg(self.key("writers")).arg(self.key("turns"));
        let mut buffer = Vec::new();
        accesses.for_each(|access| _ = command.arg(self.state_key(&access.subject, &mut buffer)));
        command.arg(epoch).arg(writer).arg(sequence).arg(u8::from(claims_turn));
        for group in groups {
            command.arg(group.accesses.len()).arg(group.entries.as_slice());
            for access in &group.accesses {
                command.arg(access.expected.as_deref().unwrap_or_default());
                match &access.write {
                    None => command.arg("").arg("keep"),
                    Some(None) => command.arg("").arg("drop"),
                    Some(Some(state)) if state.expires_at == Timestamp::NEVER => {
                        command.arg(&*state.bytes).arg("forever")
                    }
                    Some(Some(state)) => {
                        command.arg(&*state.bytes).arg((state.expires_at + self.slack - now).millis_rounded_up())
                    }
                };
            }
        }
    }
}

impl Remote for Partition {
    async fn exchange(&mut self, exchange: &Exchange<'_>) -> Result<Reply, Unavailable> {
        let (outcome, applied, found): (String, String, Vec<(usize, Vec<u8>)>) =
            self.link.eval(&EXCHANGE, |command| self.write_arguments(exchange, command)).await?;
        let applied = applied.bytes().map(|flag| flag == b'1');
        match outcome.as_str() {
            "done" => {}
            "repeat" => return Ok(Reply::Repeat(applied.collect())),
            _ => {
                // The marker may be right on a newer primary.
                self.link.disconnect().await;
                return Ok(Reply::WrongEpoch);
            }
        }
        let (mut found, mut first) = (found.into_iter().peekable(), 0);
        let swaps = exchange.groups.iter().zip(applied).map(|(group, applied)| {
            let (start, mut current) = (first, Vec::new());
            first += group.accesses.len();
            while let Some((index, bytes)) = found.next_if(|(index, _)| *index < first) {
                current.push((
                    group.accesses[index - start].subject,
                    (!bytes.is_empty()).then(|| Stored::from_bytes(&bytes)),
                ));
            }
            if applied { Swap::Applied } else { Swap::Conflict(current) }
        });
        Ok(Reply::Done(swaps.collect()))
    }
}
