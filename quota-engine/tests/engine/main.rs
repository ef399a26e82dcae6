//! The engine's behaviour, through its public interface and on a clock that the tests move.

mod adaptive;
mod arithmetic;
mod buckets;
mod concurrency;
mod extremes;
mod harness;
mod holds;
mod idempotency;
mod journal;
mod model;
mod oversight;
mod penalties;
mod properties;
mod quotas;
mod scopes;
mod several_limits;
mod simulation;
mod store;
mod windows;
