//! Experiments on the real binary, each with a check of its own. `tests/bench` provides what they need.

mod bare;
mod check;
mod gateway;
mod overload;
mod report;
mod setup;
mod upstream;
mod wrk;

use std::process::ExitCode;

/// The error says which promise was broken.
type Outcome = Result<(), String>;

#[tokio::main]
async fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let outcome = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["gateway"] => gateway::run().await,
        ["check"] => check::run().await,
        ["overload"] => overload::run().await,
        ["bare", address] => bare::serve(address).await.map_err(|error| error.to_string()),
        _ => Err("name one experiment: gateway, check or overload".into()),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(reason) => {
            eprintln!("Failed: {reason}");
            ExitCode::FAILURE
        }
    }
}
