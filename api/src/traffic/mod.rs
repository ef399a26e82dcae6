//! Who is calling, and who is being refused, right now. It is in memory and bounded; bills rest on the ledger.

mod api;

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use foldhash::HashMap;
use metrics::{Counter, Histogram, counter, histogram};
use parking_lot::Mutex;
use quota_engine::{Code, Name, Span, Timestamp, Verdict};
use utoipa_actix_web::service_config::ServiceConfig;

const SLICE: Span = Span::seconds(60);
const MEMORY: Span = Span::seconds(3600);
/// When a minute has this many kinds of call, the lighter half is folded together.
const KINDS_IN_OPEN_SLICE: usize = 50_000;
const KINDS_IN_CLOSED_SLICE: usize = 2000;
const SAMPLES: usize = 1000;
/// So that one hammering caller does not push everyone else out of the sample.
const SAMPLES_PER_KIND_AND_SLICE: u64 = 10;

pub fn configure(config: &mut ServiceConfig) {
    config.service(api::get_traffic).service(api::list_refusals);
}

/// One decided call.
pub struct Sighting<'a> {
    pub product: i64,
    pub tenant: i64,
    pub key: Option<i64>,
    pub address: Option<IpAddr>,
    pub route: &'a str,
    pub cost: u64,
    pub verdict: &'a Verdict,
    pub reason: Option<&'static str>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Kind {
    tenant: i64,
    address: Option<IpAddr>,
    route: Name,
    code: Code,
}

#[derive(Clone, Copy, Default)]
struct Count {
    calls: u64,
    points: u64,
    sampled: u64,
}

#[derive(Clone)]
struct Sample {
    kind: Kind,
    key: Option<i64>,
    verdict: Verdict,
    reason: Option<&'static str>,
}

#[derive(Default)]
struct Recent {
    /// Oldest first, each with its start.
    slices: VecDeque<(Timestamp, HashMap<Kind, Count>)>,
    refusals: VecDeque<Sample>,
}

pub struct Traffic {
    products: Mutex<HashMap<i64, Recent>>,
    decisions: [Counter; Code::ALL.len()],
    shadow_refusals: Counter,
    latency: Histogram,
}

impl Traffic {
    /// Call it after the metrics recorder is installed.
    pub fn new() -> Self {
        Self {
            products: Mutex::default(),
            decisions: Code::ALL.map(|code| counter!("tallygate_decisions_total", "code" => code.name())),
            shadow_refusals: counter!("tallygate_shadow_refusals_total"),
            latency: histogram!("tallygate_decision_seconds"),
        }
    }

    pub fn note(&self, sighting: &Sighting, took: Duration) {
        let &Sighting { product, tenant, key, address, route, cost, verdict, reason } = sighting;
        let in_shadow = verdict.is_allowed() && verdict.shadow_violated().next().is_some();
        self.decisions[verdict.code as usize].increment(1);
        self.latency.record(took);
        if in_shadow {
            self.shadow_refusals.increment(1);
        }
        let kind = || Kind { tenant, address, route: route.into(), code: verdict.code };
        let mut products = self.products.lock();
        let recent = products.entry(product).or_default();
        let count = recent.slice_for(verdict.decided_at).entry(kind()).or_default();
        count.add(Count { calls: 1, points: if verdict.is_allowed() { cost } else { 0 }, sampled: 0 });
        if (in_shadow || !verdict.is_allowed()) && count.sampled < SAMPLES_PER_KIND_AND_SLICE {
            count.sampled += 1;
            recent.refusals.truncate(SAMPLES - 1);
            recent.refusals.push_front(Sample { kind: kind(), key, verdict: verdict.clone(), reason });
        }
    }
}

impl Count {
    fn add(&mut self, other: Self) {
        self.calls += other.calls;
        self.points = self.points.saturating_add(other.points);
    }
}

impl Recent {
    fn slice_for(&mut self, now: Timestamp) -> &mut HashMap<Kind, Count> {
        if self.slices.back().is_none_or(|&(start, _)| start + SLICE <= now) {
            if let Some((_, closed)) = self.slices.back_mut() {
                fold_light_kinds(closed, KINDS_IN_CLOSED_SLICE);
                closed.shrink_to_fit();
            }
            self.slices.retain(|&(start, _)| now < start + SLICE + MEMORY);
            self.slices.push_back((now.floor(SLICE), HashMap::default()));
        }
        let (_, open) = self.slices.back_mut().expect("a slice was just added");
        if open.len() >= KINDS_IN_OPEN_SLICE {
            fold_light_kinds(open, KINDS_IN_OPEN_SLICE / 2);
        }
        open
    }
}

/// Keeps the heaviest kinds, and counts the others by code alone.
fn fold_light_kinds(counts: &mut HashMap<Kind, Count>, keep: usize) {
    if counts.len() <= keep {
        return;
    }
    let mut kinds: Vec<_> = counts.drain().collect();
    kinds.select_nth_unstable_by_key(keep, |(_, count)| std::cmp::Reverse(count.calls));
    let light = kinds.split_off(keep);
    counts.extend(kinds);
    for (kind, count) in light {
        counts
            .entry(Kind { tenant: 0, address: None, route: Name::default(), code: kind.code })
            .or_default()
            .add(count);
    }
}
