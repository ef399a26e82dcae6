//! Runs the real `tallygate` binary for tests and benchmarks. `tests/run` provides what it needs.

mod client;
mod postgres;
mod process;
mod redis;
mod server;

pub use self::client::{Client, Reply};
pub use self::postgres::{Database, OwnPostgres, psql};
pub use self::process::{Process, certificate_in, eventually, free_port, repository};
pub use self::redis::Redis;
pub use self::server::{Options, ROOT_TOKEN, START, Server, Stores, binary};
