//! Short ways to write limits, make calls and state what an answer has.

use harness::{Client, Reply};
use serde_json::{Value, json};

/// Asserts that `actual` has the fields of `expected`, at any depth. Lists must be as long.
#[track_caller]
pub fn has(actual: &Value, expected: Value) {
    fn covers(actual: &Value, expected: &Value) -> bool {
        match (actual, expected) {
            (Value::Object(actual), Value::Object(expected)) => {
                expected.iter().all(|(name, value)| actual.get(name).is_some_and(|found| covers(found, value)))
            }
            (Value::Array(actual), Value::Array(expected)) => {
                actual.len() == expected.len() && actual.iter().zip(expected).all(|(a, b)| covers(a, b))
            }
            _ => actual == expected,
        }
    }
    assert!(covers(actual, &expected), "\n  expected {expected}\n        in {actual}");
}

/// `base` with the fields of `more`.
pub fn with(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

/// A quota named `monthly` on the billing period.
pub fn quota(limit: u64) -> Value {
    json!({"name": "monthly", "algorithm": "quota", "limit": limit, "period": "billing"})
}

/// A token bucket named `rate`.
pub fn bucket(limit: u64, period: &str) -> Value {
    json!({"name": "rate", "algorithm": "token_bucket", "limit": limit, "period": period})
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

/// The verdict on a call of this cost.
pub async fn spend(api: &Client, key: &str, cost: u64) -> Value {
    api.check(json!({"credential": key, "cost": cost})).await
}

/// The verdicts on `count` such calls, made one after another.
pub async fn repeat(api: &Client, check: Value, count: usize) -> Vec<Value> {
    let batch = api.post("/v1/check/batch", json!({"checks": vec![check; count]})).await.ok();
    batch["results"].as_array().unwrap().clone()
}

/// How many of `count` such calls pass.
pub async fn admitted(api: &Client, check: Value, count: usize) -> usize {
    repeat(api, check, count).await.iter().filter(|verdict| verdict["allowed"] == true).count()
}

pub async fn post_once(api: &Client, path: &str, idempotency_key: &str, body: Value) -> Reply {
    Reply::of(api.request("POST", path).header("Idempotency-Key", idempotency_key).json(&body)).await
}

/// The items of a list's first page.
pub async fn list(api: &Client, path: &str) -> Value {
    api.get(path).await.ok()["data"].take()
}
