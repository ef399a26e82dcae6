//! Token and leaky buckets, including the results that Bucket4j and APISIX give.

use crate::harness::*;

fn interval(amount: u64, period: &str, burst: u64) -> Value {
    limit("token_bucket", amount, period).with("refill", "interval").with("burst", burst)
}

fn leaky(amount: u64, period: &str, queue: u64) -> Call {
    under([limit("leaky_bucket", amount, period).with("queue", queue)])
}

/// The delay in microseconds, if the call is allowed.
fn delay(verdict: &Verdict) -> Option<u128> {
    verdict.is_allowed().then(|| verdict.delay.micros())
}

#[test]
fn a_bucket_reports_what_remains_and_how_long_the_rest_takes() {
    let call = under([limit("token_bucket", 100, "100ms")]);
    for (initial, take, code, remaining, wait) in [
        (100, 49, Code::Ok, 51, None),
        (1, 1, Code::Ok, 0, None),
        (70, 80, Code::RateLimitExceeded, 70, Some(Span::millis(10))),
        (0, 10, Code::RateLimitExceeded, 0, Some(Span::millis(10))),
        (10, 120, Code::CostTooHigh, 10, None),
    ] {
        let rig = Rig::new();
        rig.spend(&call, 100 - initial);
        let verdict = rig.check(&call.cost(take));
        assert_eq!((verdict.code, verdict.limits[0].remaining, verdict.retry_after), (code, remaining, wait));
    }
}

#[test]
fn an_idle_bucket_fills_no_further_than_its_capacity() {
    let (rig, call) = (Rig::new(), under([limit("token_bucket", 10, "1s")]));
    rig.spend(&call, 1);
    assert_eq!(rig.after(seconds(3600)).admitted(&call, 20), 10);
}

#[test]
fn a_bucket_in_constant_use_is_not_forgotten_and_refilled() {
    let (rig, call) = (Rig::new(), under([limit("token_bucket", 3, "1s")]));
    assert_eq!((0..=100).filter(|tick| rig.at(tick * 100).allows(&call)).count(), 33);
}

#[test]
fn a_fast_bucket_gains_nothing_while_time_stands_still() {
    let call = under([limit("token_bucket", 6000, "1s").with("burst", 100)]);
    assert_eq!(Rig::new().admitted(&call, 200), 100);
}

#[test]
fn an_interval_bucket_refills_only_at_the_end_of_a_period() {
    let (rig, call) = (Rig::new(), under([interval(9, "10ms", 9)]));
    rig.spend(&call, 9);
    assert_eq!([0, 4, 10, 11].map(|at| rig.at(at).left(&call)), [0, 0, 9, 9]);
}

#[test]
fn two_interval_buckets_offer_the_lesser_of_their_tokens() {
    let (first, second) = (interval(5, "6ms", 9), interval(4, "5ms", 12).with("name", "second"));
    let rig = Rig::new();
    rig.spend(&under([first.clone()]), 9);
    rig.spend(&under([second.clone()]), 12);
    let call = under([first, second]);
    assert_eq!([0, 4, 5, 6, 10, 12, 15].map(|at| rig.at(at).left(&call)), [0, 0, 0, 4, 5, 8, 9]);
}

#[test]
fn an_interval_bucket_waits_for_the_next_refill_whatever_the_cost() {
    let (rig, call) = (Rig::new(), under([interval(10, "60s", 10)]));
    rig.spend(&call, 10);
    let waits = [(0, 1), (0, 10), (15_000, 1), (15_000, 15)].map(|(at, cost)| rig.at(at).check(&call.cost(cost)));
    assert_eq!(
        waits.map(|verdict| verdict.retry_after),
        [Some(seconds(60)), Some(seconds(60)), Some(seconds(45)), None]
    );
}

#[test]
fn an_interval_bucket_counts_periods_from_first_use_and_repays_debt_by_them() {
    let (rig, call) = (Rig::new(), under([interval(200, "60s", 400)]));
    rig.at(60_000).spend(&call, 1);
    rig.at(80_000).spend(&call, 399);
    assert_eq!(rig.at(90_000).check(&call).retry_after, Some(seconds(30)));
    assert_eq!([120, 165, 180, 240].map(|at| rig.at(at * 1000).left(&call)), [200, 200, 400, 400]);
    rig.settle(rig.hold(&call.cost(400), seconds(1)), 801);
    assert_eq!(rig.check(&call).retry_after, Some(seconds(180)));
}

#[test]
fn an_interval_bucket_keeps_its_phase_while_idle() {
    let (rig, call) = (Rig::new(), under([interval(400, "100ms", 400)]));
    rig.at(100).spend(&call, 1);
    rig.at(103).spend(&call, 399);
    rig.at(32_849).sweep();
    rig.spend(&call, 400);
    assert_eq!([32_899, 32_900].map(|at| rig.at(at).left(&call)), [0, 400]);
}

#[test]
fn an_interval_bucket_takes_a_new_phase_a_day_after_it_is_whole() {
    let call = under([interval(1, "7s", 1)]);
    // A day is 6 s more than a multiple of 7 s.
    for (idle, wait) in [(86_399, 2), (86_400, 7)] {
        let rig = Rig::new();
        rig.spend(&call, 1);
        rig.after(seconds(7 + idle)).spend(&call, 1);
        assert_eq!(rig.check(&call).retry_after, Some(seconds(wait)));
    }
}

#[test]
fn calls_that_wait_their_turn_all_pass_a_leaky_bucket() {
    let (rig, call) = (Rig::new(), leaky(4, "1s", 2));
    let delays = [0, 0, 250, 500].map(|at| delay(&rig.at(at).check(&call)));
    assert_eq!(delays, [0, 250_000, 250_000, 250_000].map(Some));
}

#[test]
fn a_leaky_bucket_spaces_out_its_queue_and_refuses_the_rest() {
    let delays: Vec<_> = Rig::new().burst(&leaky(4, "1s", 2), 4).iter().map(delay).collect();
    assert_eq!(delays, [Some(0), Some(250_000), Some(500_000), None]);
}

#[test]
fn a_slow_leaky_bucket_refuses_without_a_queue_and_delays_with_one() {
    let delays = |queue, count| Rig::new().burst(&leaky(1, "10s", queue), count).iter().map(delay).collect::<Vec<_>>();
    assert_eq!(delays(0, 4), [Some(0), None, None, None]);
    assert_eq!(delays(4, 2), [Some(0), Some(10_000_000)]);
}

#[test]
fn a_token_bucket_passes_at_once_what_a_leaky_bucket_would_queue() {
    let slow = under([limit("token_bucket", 1, "10s").with("burst", 5)]);
    assert_eq!(Rig::new().burst(&slow, 2).iter().map(delay).collect::<Vec<_>>(), [Some(0); 2]);
    let verdicts = Rig::new().burst(&under([limit("token_bucket", 3, "1s")]), 10);
    assert_eq!(verdicts.iter().filter_map(delay).collect::<Vec<_>>(), [0; 3]);
}

#[test]
fn a_full_queue_has_room_as_soon_as_one_call_has_left() {
    let (rig, call) = (Rig::new(), leaky(3, "1s", 2));
    assert_eq!(rig.burst(&call, 10).iter().filter_map(delay).collect::<Vec<_>>(), [0, 333_334, 666_667]);
    assert_eq!([333, 334].map(|at| delay(&rig.at(at).check(&call))), [None, Some(666_000)]);
}

#[test]
fn steady_excess_fills_the_queue_and_then_only_the_excess_is_refused() {
    let (rig, call) = (Rig::new(), leaky(3, "1s", 2));
    let delays: Vec<_> = (0..240).map(|tick| delay(&rig.at(tick * 250).check(&call))).collect();
    assert_eq!(delays[..9], (0..9u128).map(|index| Some((index * 250_000).div_ceil(3))).collect::<Vec<_>>());
    assert_eq!(delays[9], None);
    assert_eq!(delays.iter().filter(|delay| delay.is_none()).count(), 58);
}

#[test]
fn a_leaky_bucket_without_a_queue_keeps_calls_a_whole_interval_apart() {
    let (rig, call) = (Rig::new(), leaky(3, "1s", 0));
    assert_eq!([0, 333, 334].map(|at| rig.at(at).allows(&call)), [true, false, true]);
}
