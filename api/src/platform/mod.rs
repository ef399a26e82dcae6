//! What every feature stands on: configuration, the database, errors, input and secrets.

pub mod changes;
pub mod config;
pub mod db;
pub mod denial;
pub mod ids;
pub mod import;
pub mod input;
pub mod installation;
pub mod jobs;
pub mod list;
pub mod outbound;
pub mod peer;
pub mod problem;
pub mod secrets;
pub mod sheet;
pub mod throttle;

use quota_engine::Clock;

pub use self::denial::Denial;
pub use self::problem::{Problem, Result};

/// The services that most handlers need.
pub struct Core {
    pub db: db::Db,
    pub clock: Clock,
    pub vault: secrets::Vault,
    pub feed: changes::Feed,
    pub outbound: outbound::Guard,
    pub proxies: peer::Proxies,
    pub throttle: throttle::Throttle,
    pub installation: i64,
}

/// The shared service of type `T`, which the server registers before it listens.
pub fn service<T: 'static>(request: &actix_web::HttpRequest) -> &actix_web::web::Data<T> {
    request.app_data().expect("every listener registers every service")
}
