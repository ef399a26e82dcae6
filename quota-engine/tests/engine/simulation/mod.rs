//! Many nodes on one shared store, through seeded schedules of faults. Only the far side and the link are fakes.
//!
//! `SIMULATION_SEED=n` replays one schedule, and `SIMULATION_SEEDS=n` runs so many.

mod cluster;
mod far_side;
mod faults;
mod leases;
mod link;
mod model;
mod pair;
mod schedule;

use std::panic::catch_unwind;
use std::thread;

use self::model::Seen;
use self::schedule::simulate;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

#[test]
fn limits_and_the_ledger_hold_through_every_schedule() {
    if let Some(seed) = setting("SIMULATION_SEED") {
        let history = simulate(seed);
        println!("{:?}\n{:?}", history.bounds, history.seen);
        history.records.iter().enumerate().for_each(|(id, record)| println!("{id}: {record:?}"));
        history.check();
        return;
    }
    let seeds = setting("SIMULATION_SEEDS").unwrap_or(2000);
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let run =
        |seed| catch_unwind(|| simulate(seed).check()).map_err(|_| seed).inspect_err(|_| println!("in seed {seed}"));
    let results: Vec<_> = thread::scope(|scope| {
        let share = |first| scope.spawn(move || Vec::from_iter((first as u64..seeds).step_by(threads).map(run)));
        Vec::from_iter((0..threads).map(share)).into_iter().flat_map(|share| share.join().unwrap()).collect()
    });
    let failed: Vec<_> = results.iter().filter_map(|result| result.err()).collect();
    assert!(failed.is_empty(), "{} seeds failed; replay one with SIMULATION_SEED={}", failed.len(), failed[0]);

    let expect_often = |what: &str, count: fn(&Seen) -> usize| {
        let runs = results.iter().flatten().filter(|seen| count(seen) > 0).count() as u64;
        println!("{what}: in {runs} of {seeds} schedules");
        assert!(runs * 20 >= seeds, "too few schedules had {what}");
    };
    expect_often("leases", |seen| seen.leases);
    expect_often("conflicts", |seen| seen.conflicts);
    expect_often("repeats", |seen| seen.repeats);
    expect_often("overtaken requests", |seen| seen.overtaken);
    expect_often("commits that landed in doubt", |seen| seen.landed_in_doubt);
    expect_often("rebuilds", |seen| seen.rebuilds);
    expect_often("crashes", |seen| seen.crashes);
    expect_often("replays", |seen| seen.replays);
    expect_often("losses", |seen| seen.losses);
}

#[test]
fn a_call_is_dated_no_earlier_than_the_leases_that_it_took_back() {
    // The first schedule that shows it, and later than the usual run reaches.
    simulate(13_484).check();
}

#[test]
fn a_seed_gives_the_same_trace_twice() {
    for seed in 0..40 {
        assert!(simulate(seed) == simulate(seed), "seed {seed} gave two traces");
    }
    assert!(simulate(0).exchanges != simulate(1).exchanges);
}
