//! A crowd of free tenants, each within its limits, asks for more than the upstream can serve.
//! With the starter plans' adaptive settings, enterprise tenants must hardly notice.

use std::ops::Range;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use harness::{Reply, Server};
use serde_json::{Value, json};

use crate::Outcome;
use crate::report::{percentile, table};
use crate::setup::{self, STORES, setting};
use crate::upstream::{CAPACITY, SERVICE_TIME, Served, Upstream, WORKERS};

/// Demand, in capacities.
const ENTERPRISE_DEMAND: f64 = 0.5;
const CROWD_DEMAND: f64 = 2.5;
const ENTERPRISE_TENANTS: usize = 10;
/// Well within the free plan, even at its tightest.
const CALLS_PER_FREE_TENANT: f64 = 10.0;
/// An answer later than this is of no use to its caller.
const DEADLINE: Duration = SERVICE_TIME.saturating_mul(10);
/// The crowd comes all at once and leaves all at once. Enterprise calls start before it and go on after it.
const BEFORE: Duration = Duration::from_secs(1);
const AFTER: Duration = Duration::from_secs(4);
/// The steady state starts this long after the crowd comes.
const SETTLING: Duration = Duration::from_secs(3);
/// Where the free plan starts to shed.
const SHEDDING_LOAD: f64 = 0.7;

struct Scenario {
    name: &'static str,
    crowd: bool,
    adaptive: bool,
    /// The product's `load` setting.
    signals: Value,
}

struct Figures {
    enterprise_served: f64,
    p99_ms: f64,
    line: String,
}

/// Poisson arrivals that wait for no answer. Gives how many were served in time, and how many were sent.
async fn demand(
    server: &Server,
    keys: &[String],
    capacities: f64,
    during: Range<Instant>,
    seed: u64,
) -> (usize, usize) {
    let (mut random, mut due, mut calls) = (fastrand::Rng::with_seed(seed), during.start, Vec::new());
    for key in keys.iter().cycle() {
        due += Duration::from_secs_f64(-(1.0 - random.f64()).ln() / (capacities * CAPACITY));
        if due >= during.end {
            break;
        }
        tokio::time::sleep_until(due.into()).await;
        let request = server.gateway.request("GET", "/work").bearer_auth(key);
        calls.push(tokio::spawn(async move {
            let reply = Reply::of(request).await;
            assert!(matches!(reply.status, 200 | 503), "{}: {}", reply.status, reply.text);
            reply.status == 200 && due.elapsed() <= DEADLINE
        }));
    }
    let answers = join_all(calls).await;
    (answers.iter().filter(|in_time| *in_time.as_ref().unwrap()).count(), answers.len())
}

/// Also gives the gateway's slowest refusal, which shows whether the machine kept up.
async fn watch_load(server: &Server, until: Instant) -> (Vec<(Instant, f64)>, Duration) {
    let (mut readings, mut slowest) = (Vec::new(), Duration::ZERO);
    while Instant::now() < until {
        let asked = Instant::now();
        assert_eq!(server.gateway.get("/work").await.status, 401);
        slowest = slowest.max(asked.elapsed());
        let load = server.get("/v1/load").await.ok()["load"].as_f64().unwrap_or_default();
        readings.push((Instant::now(), load));
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    (readings, slowest)
}

fn p99_ms(served: &[Served], during: &Range<Instant>) -> f64 {
    let calls = served.iter().filter(|call| during.contains(&call.arrived));
    percentile(99, calls.map(|call| (call.ended - call.arrived).as_secs_f64() * 1e3))
}

fn percent_busy(served: &[Served], during: &Range<Instant>) -> f64 {
    let busy = |call: &Served| call.ended.min(during.end).saturating_duration_since(call.began.max(during.start));
    100.0 * served.iter().map(busy).sum::<Duration>().div_duration_f64(during.end - during.start) / WORKERS as f64
}

async fn turn_adaptive_off(server: &Server) {
    for path in ["/v1/plans/free", "/v1/plans/enterprise"] {
        let plan = server.get(path).await.ok();
        let kept = ["tier", "limits", "reputation", "penalties"].map(|field| (field, plan[field].clone()));
        server.put(path, Value::from_iter(kept)).await.ok();
    }
}

async fn play(scenario: Scenario, length: Duration) -> Figures {
    let (server, upstream) = (setup::start(STORES[0].1()).await, Upstream::start());
    server.patch("/v1/product", json!({"upstream": upstream.url, "load": scenario.signals})).await.ok();
    if !scenario.adaptive {
        turn_adaptive_off(&server).await;
    }
    let crowd_size = CROWD_DEMAND * CAPACITY * length.as_secs_f64() / CALLS_PER_FREE_TENANT;
    let free_keys = setup::import(&server, "free", if scenario.crowd { crowd_size as usize } else { 0 }).await;
    let enterprise_keys = setup::import(&server, "enterprise", ENTERPRISE_TENANTS).await;
    setup::warm(&server, &[&free_keys[..], &enterprise_keys[..]].concat()).await;

    let start = Instant::now();
    let crowded = start + BEFORE..start + BEFORE + length;
    let (steady, end) = (crowded.start + SETTLING..crowded.end, crowded.end + AFTER);
    let (enterprise, free, (loads, slowest)) = tokio::join!(
        demand(&server, &enterprise_keys, ENTERPRISE_DEMAND, start..end, 1),
        demand(&server, &free_keys, CROWD_DEMAND, crowded.clone(), 2),
        watch_load(&server, end),
    );
    let served = upstream.stop().await;

    let percent = |(served, sent): (usize, usize)| 100.0 * served as f64 / sent as f64;
    let share = |calls: (usize, usize)| match calls {
        (_, 0) => "-".into(),
        (served, sent) => format!("{served} of {sent} ({:.1}%)", percent(calls)),
    };
    let load = |rank| percentile(rank, loads.iter().filter(|(at, _)| steady.contains(at)).map(|&(_, load)| load));
    let recovery = match loads.iter().rposition(|&(_, load)| load > SHEDDING_LOAD).map(|last| loads.get(last + 1)) {
        None => "-".into(),
        Some(None) => format!("over {AFTER:?}"),
        Some(Some((at, _))) => format!("{:.1} s", at.saturating_duration_since(crowded.end).as_secs_f64()),
    };
    let cells = [
        scenario.name.into(),
        share(enterprise),
        share(free),
        format!("{:.0} ms | {:.0} ms", p99_ms(&served, &crowded), p99_ms(&served, &steady)),
        format!("{:.0}% | {:.2} to {:.2}", percent_busy(&served, &steady), load(5), load(95)),
        recovery,
        format!("{} ms", slowest.as_millis()),
    ];
    Figures { enterprise_served: percent(enterprise), p99_ms: p99_ms(&served, &crowded), line: cells.join(" | ") }
}

pub async fn run() -> Outcome {
    let length = SETTLING + Duration::from_secs(setting("BENCH_SECONDS", 17) as u64);
    let share_of_service = |percent| format!("{}ms", SERVICE_TIME.as_millis() * percent / 100);
    let latency = json!({"healthy": share_of_service(110), "full": share_of_service(180)});
    let both = json!({"latency": latency, "in_flight": WORKERS * 3 / 2});
    let scenario =
        |name, crowd, adaptive, signals: &Value| Scenario { name, crowd, adaptive, signals: signals.clone() };
    let healthy = play(scenario("Healthy", false, true, &both), length).await;
    let on = play(scenario("Overload, adaptive on", true, true, &both), length).await;
    let off = play(scenario("Overload, adaptive off", true, false, &both), length).await;
    let alone =
        play(scenario("Overload, adaptive on, `latency` alone", true, true, &json!({"latency": latency})), length)
            .await;

    table(
        &format!("Overload: {WORKERS} workers at {SERVICE_TIME:?}, and three times their capacity for {length:?}"),
        "Run | Enterprise served | Free served | Upstream p99 | Steady p99 | Steady utilisation | Steady load, p5 to p95 | Recovery | Longest stall",
        &[&healthy, &on, &off, &alone].map(|figures| figures.line.clone()),
    );
    println!("\nThe `load` setting is `{both}`. Served means answered 200 within {DEADLINE:?}.");
    println!(
        "Steady leaves out the crowd's first {SETTLING:?}. Recovery runs from its leaving to a load of {SHEDDING_LOAD}."
    );
    println!(
        "A stall is the time of a 401 from the gateway. One near {SERVICE_TIME:?} means that the machine was too busy."
    );

    let protected = |run: &Figures| run.enterprise_served >= 99.0 && run.p99_ms <= 2.0 * healthy.p99_ms;
    match (protected(&on), protected(&off)) {
        (true, false) => Ok(()),
        (false, _) => {
            Err("with adaptive limits on, enterprise lost over 1% or the upstream's p99 more than doubled".into())
        }
        (true, true) => Err("the upstream coped with adaptive limits off, so the run shows nothing".into()),
    }
}
