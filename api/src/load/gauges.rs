//! Measuring one product's load. Each signal rises quickly and falls slowly, so limits recover without oscillating.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use quota_engine::Factor;

use crate::catalog::{LatencyRange, LoadSettings};

pub const SAMPLE_EVERY: Duration = Duration::from_millis(100);
/// The share of the gap to the latest sample that a signal closes each time: about 0.3 s up and 2 s down.
const RISE: f64 = 0.3;
const FALL: f64 = 0.05;
/// With no call for this many samples (10 s), a signal lapses.
const LAPSE_AFTER: u32 = 100;
/// Errors and throughput are judged over about the last 2 s, and over no fewer calls than this, so that one failure
/// is no outage.
const MEMORY: f64 = 0.95;
const FEWEST_CALLS: f64 = 20.0;
/// Above this latency load the upstream is taken to be queueing. Below it, a burst may just be using spare capacity.
const QUEUEING_ABOVE: f64 = 0.25;

#[derive(Default)]
pub struct Gauges(Mutex<Readings>);

#[derive(Default)]
struct Readings {
    in_flight: u32,
    /// Those in flight that have no response headers yet.
    waiting: u32,
    /// Since the last sample.
    answered: u32,
    failed: u32,
    waited: Duration,
    /// Decaying sums.
    recent_answers: f64,
    recent_failures: f64,
    /// Samples left until the gateway's signals lapse.
    fresh_for: u32,
    latency_load: f64,
    in_flight_load: f64,
    error_load: f64,
    cpu_load: Option<f64>,
}

fn follow(signal: &mut f64, sample: f64) {
    let gap = sample.clamp(0.0, 1.0) - *signal;
    *signal += if gap.abs() < 0.002 { gap } else { gap * if gap > 0.0 { RISE } else { FALL } };
}

fn latency_load(range: LatencyRange, seconds: f64) -> f64 {
    let (healthy, full) = (Duration::from(range.healthy).as_secs_f64(), Duration::from(range.full).as_secs_f64());
    (seconds - healthy) / (full - healthy)
}

impl Readings {
    /// Answers tell of a queue only after they have been through it, and shedding by such old news oscillates.
    /// So while the upstream queues, the wait of a call sent now counts too: the calls waiting, over the throughput.
    fn latency(&self, range: LatencyRange) -> f64 {
        if self.latency_load <= QUEUEING_ABOVE || self.recent_answers < FEWEST_CALLS {
            return self.latency_load;
        }
        let answers_a_second = self.recent_answers * (1.0 - MEMORY) / SAMPLE_EVERY.as_secs_f64();
        self.latency_load.max(latency_load(range, f64::from(self.waiting) / answers_a_second))
    }
}

impl Gauges {
    pub(super) fn sample(&self, settings: &LoadSettings, cpu: impl FnOnce() -> Option<f64>) {
        let cpu = settings.cpu.then(cpu).flatten();
        let readings = &mut *self.0.lock();
        let (answered, failed) =
            (f64::from(std::mem::take(&mut readings.answered)), f64::from(std::mem::take(&mut readings.failed)));
        let waited = std::mem::take(&mut readings.waited).as_secs_f64();
        let active = answered > 0.0 || readings.in_flight > 0;
        readings.fresh_for = if active { LAPSE_AFTER } else { readings.fresh_for.saturating_sub(1) };

        // Calls that are still waiting say nothing yet, so the signal holds while there are only those.
        if let Some(range) = settings.latency.filter(|_| answered > 0.0 || !active) {
            follow(&mut readings.latency_load, latency_load(range, waited / answered.max(1.0)));
        }
        if let Some(most) = settings.in_flight {
            follow(&mut readings.in_flight_load, f64::from(readings.in_flight) / f64::from(most));
        }
        readings.recent_answers = readings.recent_answers * MEMORY + answered;
        readings.recent_failures = readings.recent_failures * MEMORY + failed;
        if let Some(share) = settings.errors {
            follow(
                &mut readings.error_load,
                readings.recent_failures / readings.recent_answers.max(FEWEST_CALLS) / share.to_f64(),
            );
        }
        match cpu {
            Some(busy) => follow(readings.cpu_load.get_or_insert(0.0), busy),
            None => readings.cpu_load = None,
        }
    }

    pub(super) fn signals(&self, settings: &LoadSettings) -> impl Iterator<Item = (&'static str, Factor)> + use<> {
        let readings = self.0.lock();
        let fresh = readings.fresh_for > 0 || readings.in_flight > 0;
        // A surge counts at once: by the next sample it would be inside the upstream.
        let in_flight = |most| readings.in_flight_load.max(f64::from(readings.in_flight) / f64::from(most));
        let signals = [
            ("latency", settings.latency.map(|range| readings.latency(range)).filter(|_| fresh)),
            ("in_flight", settings.in_flight.map(in_flight).filter(|_| fresh)),
            ("errors", settings.errors.map(|_| readings.error_load).filter(|_| fresh)),
            ("cpu", readings.cpu_load.filter(|_| settings.cpu)),
        ];
        signals.into_iter().filter_map(|(name, load)| Some((name, Factor::from_f64(load?.min(1.0)))))
    }
}

/// A call on its way to the upstream, or back.
pub struct InFlight {
    gauges: Arc<Gauges>,
    waiting: Cell<bool>,
}

impl InFlight {
    pub(super) fn new(gauges: Arc<Gauges>) -> Self {
        let mut readings = gauges.0.lock();
        readings.in_flight += 1;
        readings.waiting += 1;
        drop(readings);
        Self { gauges, waiting: true.into() }
    }

    pub fn answered(&self, waited: Duration, failed: bool) {
        let mut readings = self.gauges.0.lock();
        readings.waiting -= u32::from(self.waiting.take());
        readings.answered += 1;
        readings.failed += u32::from(failed);
        readings.waited += waited;
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let mut readings = self.gauges.0.lock();
        readings.in_flight -= 1;
        readings.waiting -= u32::from(self.waiting.get());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings() -> LoadSettings {
        serde_json::from_str(r#"{"latency": {"healthy": "100ms", "full": "1s"}, "errors": 0.2}"#).unwrap()
    }

    /// The load after each of `samples` in which ten calls take `millis`.
    fn run(gauges: &Arc<Gauges>, samples: usize, millis: Option<u64>, failed: bool) -> Vec<Option<Factor>> {
        let sample = |_| {
            for waited in millis.iter().flat_map(|&millis| [Duration::from_millis(millis); 10]) {
                InFlight::new(gauges.clone()).answered(waited, failed);
            }
            gauges.sample(&settings(), || None);
            gauges.signals(&settings()).map(|(_, load)| load).max()
        };
        (0..samples).map(sample).collect()
    }

    #[test]
    fn load_rises_within_two_seconds_and_falls_steadily_to_the_same_baseline_each_time() {
        let gauges = Arc::default();
        for _ in 0..10 {
            assert_eq!(run(&gauges, 20, Some(2000), false)[19], Some(Factor::ONE));
            let recovery = run(&gauges, 150, Some(20), false);
            assert!(recovery.is_sorted_by(|a, b| a >= b));
            assert_eq!(recovery[149], Some(Factor::ZERO));
        }
    }

    fn load_with(gauges: &Arc<Gauges>, calls: usize, streaming: bool) -> Option<Factor> {
        let calls: Vec<_> = (0..calls).map(|_| InFlight::new(gauges.clone())).collect();
        calls.iter().filter(|_| streaming).for_each(|call| call.answered(Duration::ZERO, false));
        gauges.signals(&settings()).map(|(_, load)| load).max()
    }

    #[test]
    fn a_growing_queue_counts_before_its_calls_are_answered() {
        let gauges = Arc::default();
        let steady = run(&gauges, 200, Some(550), false)[199];
        assert_eq!(load_with(&gauges, 110, false), Some(Factor::ONE));
        assert_eq!(load_with(&gauges, 50, false), steady);
        assert_eq!(load_with(&gauges, 110, true), steady);
    }

    #[test]
    fn a_burst_at_a_quick_upstream_is_not_a_queue() {
        let gauges = Arc::default();
        run(&gauges, 200, Some(20), false);
        assert_eq!(load_with(&gauges, 1000, false), Some(Factor::ZERO));
    }

    #[test]
    fn a_signal_lapses_ten_seconds_after_the_last_call() {
        let gauges = Arc::default();
        run(&gauges, 20, Some(2000), true);
        let idle = run(&gauges, 100, None, false);
        assert!(idle[98].is_some());
        assert_eq!(idle[99], None);
    }

    #[test]
    fn one_failure_is_not_an_outage_and_many_are() {
        let gauges: Arc<Gauges> = Arc::default();
        InFlight::new(gauges.clone()).answered(Duration::ZERO, true);
        assert!(run(&gauges, 50, None, false).into_iter().all(|load| load < Some(Factor::percent(25))));
        assert_eq!(run(&gauges, 30, Some(1), true)[29], Some(Factor::ONE));
    }
}
