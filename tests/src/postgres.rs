use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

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
