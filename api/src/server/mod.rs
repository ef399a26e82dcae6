//! Starting, wiring and stopping the server.

mod health;
mod jobs;
mod listeners;
mod openapi;
mod routes;
mod services;
mod test_clock;

use actix_web::dev::Server;
use futures_util::future::{join_all, try_join_all};
use secrecy::{ExposeSecret, SecretString};
use tokio::signal::unix::{SignalKind, signal};

use self::listeners::Listeners;
pub use self::openapi::full as openapi;
use self::services::{Services, Started};
use crate::platform::config::{self, Config};
use crate::platform::problem::Fatal;

pub async fn serve(config: Config) -> Result<(), Fatal> {
    let configured_root = config::secret_from_env("TALLYGATE_ADMIN_TOKEN")?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let listeners = Listeners::bind(&config)?;
    let Started { services, upkeep, new_root_token } =
        Services::start(&config, configured_root.as_ref(), listeners.gateway.address).await?;
    let banner = banner(&listeners, &config, new_root_token)?;
    let servers = listeners.serve(&services, &config)?;
    let handles: Vec<_> = servers.iter().map(Server::handle).collect();
    let mut serving = tokio::spawn(try_join_all(servers));
    let jobs = jobs::spawn(&services);
    // It runs on through the stop, since calls that end then still need the journal.
    let mut guard = tokio::spawn(jobs::guard_claim(services.clone()));
    println!("{banner}");

    let outcome = tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        reason = &mut guard => Err(reason?),
        ended = &mut serving => return Err(Fatal::new(format!("a listener stopped: {ended:?}"))),
    };
    tracing::info!("stopping: finishing the calls in flight");
    join_all(handles.iter().map(|handle| handle.stop(true))).await;
    serving.await??;
    drop(jobs);
    services.finish(upkeep).await;
    outcome
}

fn banner(listeners: &Listeners, config: &Config, new_root: Option<SecretString>) -> Result<String, Fatal> {
    let api = listeners.api.url();
    let records = match (config.stores.database_url()?, config.stores.redis()?) {
        (None, _) => "SQLite",
        (Some(_), None) => "PostgreSQL",
        (Some(_), Some(_)) => "PostgreSQL and Redis",
    };
    let mut lines = vec![
        format!(
            "Tallygate {} on {records}, with its data in {}",
            env!("CARGO_PKG_VERSION"),
            config.stores.data_dir.display()
        ),
        format!("  API      {api}"),
        format!("  Docs     {api}/docs"),
        format!("  Gateway  {}", listeners.gateway.url()),
    ];
    lines.extend(listeners.public.as_ref().map(|public| format!("  Public   {}", public.url())));
    if let Some(token) = new_root {
        lines.push(format!("\nAdmin token, shown only this once:\n  export TOKEN={}", token.expose_secret()));
    }
    lines.push("\nNext, add a customer on the free plan:".into());
    lines.push(format!(
        r#"  curl -X PUT {api}/v1/tenants/acme -H "Authorization: Bearer $TOKEN" -d '{{"plan": "free"}}'"#
    ));
    Ok(lines.join("\n"))
}
