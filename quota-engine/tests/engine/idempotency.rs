//! A call that is sent again is charged once.

use crate::harness::*;

fn once(rig: &Rig, call: &Call, key: &str, request: &str) -> Result<Verdict, KeyReused> {
    let (call, attempt) = (call.clone(), Attempt::new(key.as_bytes(), request.as_bytes()));
    rig.run(move |transaction| transaction.decide_once(&call, attempt))
}

#[test]
fn a_retry_gets_the_first_verdict_and_its_hold() {
    let (rig, call) = (Rig::new(), under([limit("quota", 10, "month")]));
    let first = once(&rig, &rig.holding(&call, seconds(60)), "key", "request").unwrap();
    rig.at(5000).sweep();
    assert_eq!(once(&rig, &rig.holding(&call, seconds(60)), "key", "request"), Ok(first));
    assert_eq!(rig.used(&call), [1]);
}

#[test]
fn a_key_cannot_be_reused_for_another_request() {
    let (rig, call) = (Rig::new(), under([limit("quota", 10, "month")]));
    once(&rig, &call, "key", "request").unwrap();
    assert_eq!(once(&rig, &call, "key", "another"), Err(KeyReused));
    assert_eq!(rig.used(&call), [1]);
}

#[test]
fn a_refused_call_is_decided_afresh() {
    let (rig, call) = (Rig::new(), under([limit("token_bucket", 1, "1s")]));
    rig.spend(&call, 1);
    assert_eq!([0, 1000].map(|at| once(rig.at(at), &call, "key", "request").unwrap().is_allowed()), [false, true]);
}

#[test]
fn an_answer_is_remembered_for_a_day() {
    let (rig, call) = (Rig::new(), under([limit("quota", 10, "month")]));
    let left = [0, 86_399_999, 86_400_000].map(|at| once(rig.at(at), &call, "key", "").unwrap().limits[0].remaining);
    assert_eq!(left, [9, 9, 8]);
}

#[test]
fn products_do_not_share_keys() {
    let (rig, call) = (Rig::new(), under([limit("quota", 10, "month")]));
    let other = call.account(|account| account.product = 2);
    once(&rig, &call, "key", "request").unwrap();
    once(&rig, &other, "key", "another").unwrap();
    assert_eq!(rig.used(&other), [1]);
}
