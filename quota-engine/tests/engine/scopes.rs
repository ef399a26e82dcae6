//! Who shares a counter with whom.

use std::net::Ipv4Addr;

use crate::harness::*;

fn one_per(scope: &str) -> Value {
    limit("fixed_window", 1, "1m").with("per", scope)
}

fn pass<const N: usize>(calls: [Call; N]) -> [bool; N] {
    let rig = Rig::new();
    calls.map(|call| rig.allows(&call))
}

#[test]
fn a_tenant_shares_among_its_keys_and_with_nobody_else() {
    let call = under([one_per("tenant")]);
    let elsewhere = call.account(|account| account.product = 2);
    assert_eq!(pass([call.key(1), call.key(2).user("ann"), call.tenant(2), elsewhere]), [true, false, true, true]);
}

#[test]
fn a_key_shares_only_with_its_successors() {
    let call = under([one_per("key")]);
    assert_eq!(pass([call.key(1), call.key(2), call.rotated(1, 3)]), [true, true, false]);
}

#[test]
fn a_key_may_have_a_tighter_limit_of_its_own() {
    let (rig, call) = (Rig::new(), under([limit("fixed_window", 5, "1m")]));
    assert_eq!(rig.admitted(&call.key_with_limit(1, limit("fixed_window", 2, "1m")), 9), 2);
    assert_eq!(rig.admitted(&call.key(2), 9), 3);
}

#[test]
fn a_user_is_counted_across_keys_within_one_tenant() {
    let call = under([one_per("user")]).key(1);
    let ann = call.user("ann");
    assert_eq!(pass([ann.clone(), ann.key(2), call.user("bob"), ann.tenant(2)]), [true, false, true, true]);
}

#[test]
fn without_a_user_or_an_address_the_key_is_counted() {
    for scope in ["user", "ip"] {
        let call = under([one_per(scope)]);
        assert_eq!(pass([call.key(1), call.key(1), call.key(2)]), [true, false, true]);
    }
}

#[test]
fn a_user_who_has_left_the_cache_is_read_back_from_the_store() {
    let (rig, call) = (Rig::new(), under([limit("fixed_window", 3, "1m").with("per", "user")]).user("ann"));
    rig.spend(&call, 2);
    rig.sweep();
    assert_eq!(rig.admitted(&call, 5), 1);
}

#[test]
fn every_spelling_of_an_ipv4_address_is_one_caller() {
    let call = under([one_per("ip")]);
    let addresses = ["192.0.2.7", "::ffff:192.0.2.7", "::ffff:c000:207", "::ffff:192.0.2.8"];
    assert_eq!(pass(addresses.map(|address| call.ip(address))), [true, false, false, true]);
}

#[test]
fn an_ipv6_subnet_is_one_caller() {
    let call = under([one_per("ip")]);
    let addresses = ["2001:db8::1", "2001:db8::2", "2001:db8::ffff:0:0:1", "2001:db8:0:1::1"];
    assert_eq!(pass(addresses.map(|address| call.ip(address))), [true, false, false, true]);
}

#[test]
fn anonymous_callers_are_counted_by_address_whoever_they_claim_to_be() {
    for scope in ["tenant", "key", "user", "ip"] {
        let call = under([one_per(scope)]).anonymous().ip("192.0.2.1");
        assert_eq!(pass([call.user("ann"), call.user("bob"), call.ip("192.0.2.2")]), [true, false, true], "{scope}");
    }
}

#[test]
fn a_product_ceiling_is_shared_by_all_and_refuses_as_overloaded() {
    let (rig, call) = (Rig::new(), under([limit("quota", 9, "day")]).product_limit(one_per("product")));
    rig.spend(&call, 1);
    let verdict = rig.check(&call.tenant(2));
    assert_eq!((verdict.code, verdict.status, verdict.limits[1].role), (Code::Overloaded, 503, Role::Ceiling));
    assert_eq!(rig.used(&call.tenant(2)), [0, 1]);
}

#[test]
fn an_address_is_shared_between_tenants_only_under_a_product_limit() {
    let (plan, product) = (under([one_per("ip")]), under([]).product_limit(one_per("ip")));
    let two_tenants = |call: Call| pass([1, 2].map(|tenant| call.ip("192.0.2.7").tenant(tenant)));
    assert_eq!([plan, product].map(two_tenants), [[true, true], [true, false]]);
}

#[test]
fn a_call_with_a_bad_credential_counts_against_its_address_only() {
    let call = under([limit("quota", 9, "day")]).product_limit(one_per("ip")).anonymous().ip("192.0.2.7");
    let (rig, stray) = (Rig::new(), call.clone());
    rig.run(move |transaction| (0..3).for_each(|_| transaction.count_stray(&stray)));
    assert_eq!(rig.used(&call), [0, 1]);
    assert_eq!(rig.check(&call.tenant(1)).code, Code::RateLimitExceeded);
}

#[test]
fn a_flood_of_addresses_stays_within_the_cap_and_frees_nobody() {
    const CAP: usize = 1000;
    const ADDRESSES: u32 = 1_000_000;
    const BATCH: u32 = 2000;
    let rig = Rig::on(MemoryStore::new, Table::new(CAP));
    let known_period = Calendar::default().period(Cycle::Billing, START);
    let call = under([one_per("ip")]).anonymous().account(|account| account.known_period = known_period);
    let exhausted = call.ip("192.0.2.7");
    rig.spend(&exhausted, 1);

    let mut admitted = 0;
    for first in (0..ADDRESSES).step_by(BATCH as usize) {
        let call = call.clone();
        admitted += rig.run(move |transaction| {
            let mut call = call.clone();
            let passes = |index: &u32| {
                call.address = Some(Ipv4Addr::from_bits((10 << 24) + index).into());
                transaction.decide(&call).0.is_allowed()
            };
            (first..first + BATCH).filter(passes).count()
        });
        assert!(!rig.allows(&exhausted));
        assert_eq!(rig.limiter.tracked_addresses(), CAP);
    }
    // One for each free place, and one for the bucket that the others share.
    assert_eq!(admitted, (CAP - 1) + 1);
    rig.sweep();
    assert!(!rig.allows(&exhausted));
}

#[test]
fn addresses_whose_limits_are_whole_again_make_room_for_others() {
    let (rig, call) = (Rig::on(MemoryStore::new, Table::new(2)), under([one_per("ip")]).anonymous());
    let from = |host| rig.allows(&call.ip(&format!("192.0.2.{host}")));
    assert_eq!([1, 2, 3, 4].map(from), [true, true, true, false]);
    rig.at(60_000).sweep();
    assert_eq!(rig.limiter.tracked_addresses(), 0);
    assert_eq!([5, 6, 7, 8].map(from), [true, true, true, false]);
}
