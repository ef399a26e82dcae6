//! Throwaway Redis servers: single, under Sentinel, or as a Cluster.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::{Process, free_port};

/// One `redis-server` that keeps nothing on disk.
pub struct Redis {
    pub port: u16,
    process: Option<Process>,
    settings: String,
    sentinel: bool,
    directory: TempDir,
}

impl Redis {
    pub fn start() -> Self {
        Self::with("")
    }

    /// With more lines for its configuration file.
    pub fn with(settings: &str) -> Self {
        Self::launch(settings, false)
    }

    /// A Sentinel that alone watches `primary`, under the name `main`.
    pub fn sentinel_of(primary: &Self, settings: &str) -> Self {
        let watch = format!(
            "sentinel monitor main 127.0.0.1 {} 1\nsentinel down-after-milliseconds main 1000\nsentinel failover-timeout main 3000",
            primary.port
        );
        Self::launch(&format!("{watch}\n{settings}"), true)
    }

    /// Three shards.
    pub fn cluster() -> Vec<Self> {
        let buses = [free_port(), free_port(), free_port()];
        let shards = buses.map(|bus| Self::with(&format!("cluster-enabled yes\ncluster-port {bus}")));
        for (index, (first, last)) in [(0, 5460), (5461, 10922), (10923, 16383)].into_iter().enumerate() {
            shards[index].command(&format!("cluster addslotsrange {first} {last}"));
            shards[index].command(&format!("cluster set-config-epoch {}", index + 1));
        }
        for (from, to) in [(0, 1), (0, 2), (1, 2)] {
            shards[from].command(&format!("cluster meet 127.0.0.1 {} {}", shards[to].port, buses[to]));
        }
        shards.iter().for_each(|shard| shard.wait_for("cluster info", "cluster_state:ok"));
        shards.into()
    }

    fn launch(settings: &str, sentinel: bool) -> Self {
        let mut redis = Self {
            port: free_port(),
            process: None,
            settings: settings.into(),
            sentinel,
            directory: TempDir::new().unwrap(),
        };
        redis.restart();
        redis
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Kills it if it runs, and starts it empty on the same port.
    pub fn restart(&mut self) {
        self.kill();
        let file = self.directory.path().join("redis.conf");
        let storage = if self.sentinel { "" } else { "save \"\"\nrepl-diskless-sync-delay 0" };
        std::fs::write(&file, format!("bind 127.0.0.1\nport {}\n{storage}\n{}\n", self.port, self.settings)).unwrap();
        let mut command = Command::new("redis-server");
        command
            .arg(file)
            .args(self.sentinel.then_some("--sentinel"))
            .current_dir(self.directory.path())
            .stdout(Stdio::null());
        self.process = Some(Process::spawn(&mut command));
        self.wait_for("ping", "PONG");
    }

    pub fn process(&self) -> &Process {
        self.process.as_ref().expect("it is running")
    }

    /// Runs one line as `redis-cli` reads it, and gives what that prints.
    pub fn command(&self, line: &str) -> String {
        let mut cli = Command::new("sh");
        cli.args(["-c", r#"printf '%s\n' "$1" | redis-cli -p "$2""#, "sh", line, &self.port.to_string()]);
        cli.envs(self.settings.lines().find_map(|line| Some(("REDISCLI_AUTH", line.strip_prefix("requirepass ")?))));
        String::from_utf8_lossy(&cli.output().unwrap().stdout).trim().into()
    }

    /// Blocks until the answer to `line` has `expected` in it.
    pub fn wait_for(&self, line: &str, expected: &str) {
        let started = Instant::now();
        while !self.command(line).contains(expected) {
            assert!(started.elapsed() < Duration::from_secs(60), "`{line}` never gave `{expected}`; use tests/run");
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}
