//! The journal says what was admitted, no more and no less.

use crate::harness::*;

#[test]
fn totals_match_what_was_admitted_under_random_traffic() {
    let call = under([limit("token_bucket", 40, "1s").with("per", "user"), limit("quota", 3000, "month"), slots(8)]);
    let (rig, mut random) = (Rig::journalled(), fastrand::Rng::with_seed(7));
    let (mut expected, mut open) = (Tally::default(), Vec::new());
    let mut bill = |points: u64| {
        (expected.quantity, expected.calls) = (expected.quantity + i128::from(points), expected.calls + 1)
    };
    let mut refused = 0;
    for step in 0..1500 {
        rig.after(Span::millis(random.u64(..40)));
        if step % 300 == 0 {
            rig.sweep();
        }
        let call = call.tenant(random.i64(1..=2)).user(["ann", "bob"][random.usize(..2)]).cost(random.u64(..20));
        let verdict = rig.check(&if random.bool() { rig.holding(&call, Span::millis(500)) } else { call.clone() });
        match verdict.hold {
            Some(id) => open.push(id),
            None if verdict.is_allowed() => bill(call.usage.points),
            None => refused += 1,
        }
        if open.len() > 5 {
            let id = open.swap_remove(random.usize(..open.len()));
            match random.bool() {
                true => bill(rig.settle(id, random.u64(..30)).usage.points),
                false => assert_eq!(rig.release(id).status, HoldStatus::Released),
            }
        }
    }
    assert!(expected.calls > 100 && refused > 100);
    assert_eq!(rig.tally(POINTS), Tally { refused, ..expected });
    assert_eq!(rig.totals().quotas.values().sum::<i128>(), expected.quantity);
    rig.after(seconds(1));
    assert_eq!(i128::from(rig.used(&call)[1] + rig.used(&call.tenant(2))[1]), expected.quantity);
}

#[test]
fn usage_is_filed_by_key_route_and_quarter_hour_and_split_at_a_billing_boundary() {
    let call = under([]).account(|account| account.calendar.anchor = START + seconds(1000)).key(4).route("search");
    let rig = Rig::journalled();
    for (at, cost) in [(0, 1), (899, 2), (999, 4), (1000, 8)] {
        rig.at(at * 1000).spend(&call, cost);
    }
    let mut rows: Vec<_> =
        rig.totals().usage.into_iter().map(|((source, _), tally)| (source, tally.quantity)).collect();
    rows.sort_by_key(|(source, _)| source.starts_at);
    assert!(rows.iter().all(|(source, _)| (source.tenant, source.key, source.route.as_str()) == (1, 4, "search")));
    let rows: Vec<_> = rows.iter().map(|(source, quantity)| (source.starts_at - START, *quantity)).collect();
    assert_eq!(rows, [(seconds(0), 3), (seconds(900), 4), (seconds(1000), 8)]);
}

#[test]
fn a_quota_can_be_restored_from_the_journal() {
    let (lost, call) = (Rig::journalled(), under([limit("quota", 100, "month")]));
    lost.spend(&call, 70);
    let rig = Rig::new();
    for (key, used) in lost.totals().quotas {
        rig.run(move |transaction| transaction.restore_quota(key, used as u64));
    }
    assert_eq!(rig.left(&call), 30);
    assert_eq!(rig.at_time("2027-02-01T00:00:00Z").left(&call), 100);
}

#[test]
fn pages_stay_in_the_backlog_until_they_are_forgotten() {
    let backlog = Backlog::default();
    for sequence in 1..=3 {
        backlog.push(Page { sequence, entries: vec![0; 10].into() });
    }
    let oldest = |bytes| backlog.oldest(bytes).iter().map(|page| page.sequence).collect::<Vec<_>>();
    assert_eq!([oldest(15), oldest(15)], [[1, 2], [1, 2]]);
    backlog.forget_through(2);
    assert_eq!((oldest(15), backlog.bytes()), (vec![3], 10));
}
