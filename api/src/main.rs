//! Tallygate: one binary that authenticates, limits and meters an API.
//!
//! Each folder is a feature. `server` wires them together, and `platform` is what they all stand on.

mod admission;
mod auth;
mod catalog;
mod cluster;
mod gateway;
mod jwt;
mod keys;
mod ledger;
mod load;
mod me;
mod penalties;
mod platform;
mod server;
mod tenants;
mod traffic;
mod usage;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use secrecy::ExposeSecret;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::platform::config::{Config, Stores};
use crate::platform::db::Db;
use crate::platform::problem::Fatal;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Keys, limits and metered usage for an API, in one binary
#[derive(Parser)]
#[command(name = "tallygate", version)]
enum Command {
    /// Run the REST API and the gateway
    Serve(Box<Config>),
    /// Replace a lost root token, and print the new one. The server may be running
    ResetAdminToken(Stores),
    /// Compare each running quota's state with the ledger and the journals. It changes nothing, and fails if any differ
    Reconcile(Stores),
    /// Print the OpenAPI document
    Openapi,
}

// The limiter's commits and the ledger's flushes each get a thread. Every listener has workers of its own.
#[tokio::main(worker_threads = 2)]
async fn main() -> ExitCode {
    let own_news = Targets::new()
        .with_targets([("tallygate", Level::INFO), ("quota_engine", Level::INFO)])
        .with_default(Level::WARN);
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).finish().with(own_news).init();
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    match run(Command::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(Fatal(message)) => {
            eprintln!("error: {message}");
            ExitCode::FAILURE
        }
    }
}

async fn run(command: Command) -> Result<(), Fatal> {
    let output = match command {
        Command::Serve(config) => return server::serve(*config).await,
        Command::Reconcile(stores) => match cluster::reconcile(&stores).await? {
            (report, true) => report,
            (report, false) => {
                writeln!(std::io::stdout(), "{report}")?;
                return Err(Fatal::new("the limit state and the ledger differ"));
            }
        },
        Command::Openapi => server::openapi().to_pretty_json()?,
        Command::ResetAdminToken(stores) => {
            if std::env::var_os("TALLYGATE_ADMIN_TOKEN").is_some() {
                eprintln!("warning: a server that has TALLYGATE_ADMIN_TOKEN set ignores this token");
            }
            auth::reset_root_token(&Db::open_existing(&stores).await?).await?.expose_secret().to_owned()
        }
    };
    Ok(writeln!(std::io::stdout(), "{output}")?)
}
