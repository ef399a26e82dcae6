use std::fs::File;
use std::ops::Deref;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use chrono::{DateTime, TimeDelta, Utc};
use serde_json::json;
use tempfile::TempDir;

use crate::{Client, Database, Process, Redis, eventually};

pub const ROOT_TOKEN: &str = "root-token-for-tests-0123456789abcdef";
/// Where the test clock starts.
pub const START: &str = "2027-01-01T00:00:00Z";
const SECRET_KEY: &str = "secret-key-for-tests-0123456789abcdef";

/// The `tallygate` that was built beside this program.
pub fn binary() -> PathBuf {
    let here = std::env::current_exe().unwrap();
    let found =
        here.ancestors().skip(1).take(2).map(|directory| directory.join("tallygate")).find(|path| path.is_file());
    found.expect("tallygate is not built; use tests/run")
}

/// What a server keeps its data in. Clones are the same stores.
#[derive(Clone, Default)]
pub struct Stores {
    pub postgres: Option<Arc<Database>>,
    /// One server, a Cluster's shards, or none.
    pub redis: Arc<[Redis]>,
}

impl Stores {
    /// New stores of the kind that `TEST_STORES` names. `tests/run` runs the suite once with each.
    pub fn of_this_run() -> Self {
        match std::env::var("TEST_STORES").as_deref() {
            Ok("sqlite") => Self::default(),
            Ok("postgres") => Self::postgres(),
            Ok("redis") => Self::redis(),
            Ok("cluster") => Self::cluster(),
            other => panic!("TEST_STORES is {other:?}; use tests/run"),
        }
    }

    pub fn postgres() -> Self {
        Self { postgres: Some(Database::create().into()), ..Self::default() }
    }

    pub fn redis() -> Self {
        Self { redis: [Redis::start()].into(), ..Self::postgres() }
    }

    pub fn cluster() -> Self {
        Self { redis: Redis::cluster().into(), ..Self::postgres() }
    }
}

/// How to start a server.
#[derive(Clone)]
pub struct Options {
    pub stores: Stores,
    /// Holds the data directory and the logs.
    pub directory: Arc<TempDir>,
    /// The environment; every flag has a variable.
    settings: Vec<(String, Option<String>)>,
}

impl Options {
    /// With the test clock, the root token and free ports.
    pub fn on(stores: Stores) -> Self {
        let database_url = stores.postgres.as_ref().map(|database| database.url.clone());
        let redis_url = stores.redis.first().map(Redis::url);
        let options = Self { stores, directory: TempDir::new().unwrap().into(), settings: Vec::new() };
        let options = options.set("LISTEN", "127.0.0.1:0").set("GATEWAY_LISTEN", "127.0.0.1:0").set("WORKERS", "2");
        let options = options.set("TEST_CLOCK", START).set("ADMIN_TOKEN", ROOT_TOKEN);
        let options = redis_url.iter().fold(options, |options, url| options.set("REDIS_URL", url));
        database_url.iter().fold(options, |options, url| options.set("DATABASE_URL", url).set("SECRET_KEY", SECRET_KEY))
    }

    /// Sets `TALLYGATE_<name>`.
    pub fn set(self, name: &str, value: &str) -> Self {
        self.env(&format!("TALLYGATE_{name}"), value)
    }

    /// Sets any variable.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.settings.push((name.into(), Some(value.into())));
        self
    }

    pub fn unset(mut self, name: &str) -> Self {
        self.settings.push((format!("TALLYGATE_{name}"), None));
        self
    }

    pub fn real_clock(self) -> Self {
        self.unset("TEST_CLOCK")
    }

    /// Makes the system's clock seem ahead, by an offset such as `+1h`.
    pub fn clock_ahead(self, offset: &str) -> Self {
        let library = std::env::var("TEST_FAKETIME_LIBRARY").expect("TEST_FAKETIME_LIBRARY is not set; use tests/run");
        self.env("LD_PRELOAD", &library).env("FAKETIME", offset).env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
    }

    /// The same, with a new and empty data directory.
    pub fn elsewhere(self) -> Self {
        Self { directory: TempDir::new().unwrap().into(), ..self }
    }

    pub fn data_dir(&self) -> PathBuf {
        self.directory.path().join("data")
    }

    pub fn command(&self, subcommand: &str) -> Command {
        let mut command = Command::new(binary());
        command.arg(subcommand).env_clear().env("TALLYGATE_DATA_DIR", self.data_dir());
        for (name, value) in &self.settings {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        command
    }

    pub async fn start(self) -> Server {
        self.try_start().await.unwrap_or_else(|log| panic!("the server did not start: {log}"))
    }

    /// The error is what the server printed before it exited.
    pub async fn try_start(self) -> Result<Server, String> {
        let log =
            tempfile::Builder::new().suffix(".log").disable_cleanup(true).tempfile_in(self.directory.path()).unwrap();
        let (log, file) = (log.path().to_owned(), File::options().append(true).open(log.path()).unwrap());
        let mut process = Process::spawn(self.command("serve").stdout(file.try_clone().unwrap()).stderr(file));
        let started = async || {
            let exited = process.0.try_wait().unwrap().is_some();
            let printed = std::fs::read_to_string(&log).unwrap();
            if exited { Some(Err(printed)) } else { printed.contains("curl").then_some(Ok(printed)) }
        };
        let printed = eventually("the server starts", started).await?;
        let listener = |label: &str| {
            printed.lines().find_map(|line| line.trim().strip_prefix(label)).map(|url| Client::new(url.trim()))
        };
        let (root, gateway) = (listener("API ").unwrap().with_token(ROOT_TOKEN), listener("Gateway ").unwrap());
        Ok(Server { process, root, gateway, public: listener("Public "), log, options: self })
    }
}

/// A running `tallygate serve`. It stands for a client of its API with the root token.
pub struct Server {
    pub process: Process,
    pub root: Client,
    pub gateway: Client,
    pub public: Option<Client>,
    pub options: Options,
    log: PathBuf,
}

impl Server {
    pub fn options() -> Options {
        Options::on(Stores::of_this_run())
    }

    pub async fn start() -> Self {
        Self::options().start().await
    }

    /// All that it has printed.
    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
    }

    /// `kill -9`. The options start it again on the same data.
    pub fn kill(self) -> Options {
        self.options.clone()
    }

    /// A graceful stop, which must succeed.
    pub async fn stop(mut self) -> Options {
        self.process.signal("TERM");
        assert!(self.process.exit().await.success(), "{}", self.log());
        self.kill()
    }

    pub async fn set_clock(&self, now: &str) {
        self.post("/v1/test-clock", json!({"now": now})).await.ok();
    }

    pub async fn advance_ms(&self, millis: i64) {
        let now: DateTime<Utc> = self.get("/v1/test-clock").await.ok()["now"].as_str().unwrap().parse().unwrap();
        self.set_clock(&(now + TimeDelta::milliseconds(millis)).to_rfc3339()).await;
    }
}

impl Deref for Server {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.root
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the server's log:\n{}", self.log());
        }
    }
}
