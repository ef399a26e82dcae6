use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use tempfile::TempDir;

use crate::{free_port, repository};

/// A new, empty database on the server that `tests/run` starts.
pub struct Database {
    pub url: String,
    name: String,
}

fn server_url() -> String {
    std::env::var("TEST_POSTGRES_URL").expect("TEST_POSTGRES_URL is not set; use tests/run")
}

impl Database {
    pub fn create() -> Self {
        static CREATED: AtomicU32 = AtomicU32::new(0);
        let name = format!("test_{}_{}", std::process::id(), CREATED.fetch_add(1, Ordering::Relaxed));
        psql(&format!("{}/postgres", server_url()), &format!("CREATE DATABASE {name}"));
        Self { url: format!("{}/{name}", server_url()), name }
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        let drop = format!("DROP DATABASE {} WITH (FORCE)", self.name);
        let _ = Command::new("psql").args([&format!("{}/postgres", server_url()), "-XAtqc", &drop]).output();
    }
}

/// Runs SQL, and gives what it prints.
pub fn psql(url: &str, sql: &str) -> String {
    let output = Command::new("psql").args([url, "-XAtqc", sql]).output().expect("cannot run psql; use tests/run");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

/// A PostgreSQL server for one test, which may stop it.
pub struct OwnPostgres {
    pub url: String,
    port: u16,
    directory: TempDir,
}

impl OwnPostgres {
    pub fn start() -> Self {
        let port = free_port();
        let mut server = Self {
            url: format!("postgres://tests@127.0.0.1:{port}/postgres"),
            port,
            directory: TempDir::new().unwrap(),
        };
        assert!(server.run("create_postgres"));
        server.resume();
        server
    }

    pub fn stop(&mut self) {
        assert!(self.run("stop_postgres"));
    }

    pub fn resume(&mut self) {
        assert!(self.run("run_postgres"));
    }

    fn run(&self, function: &str) -> bool {
        let mut bash = Command::new("bash");
        bash.args(["-ec", r#"source tests/tools.sh; "$@""#, "bash", function])
            .arg(self.directory.path())
            .arg(self.port.to_string());
        bash.current_dir(repository()).status().unwrap().success()
    }
}

impl Drop for OwnPostgres {
    fn drop(&mut self) {
        self.run("stop_postgres");
    }
}
