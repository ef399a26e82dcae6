//! The README's first screen, run as it is written.

use std::process::Command;

use harness::{Server, repository};
use serde_json::{Value, json};

use crate::shorthand::has;

#[tokio::test]
async fn the_quick_start_reaches_a_200_a_429_and_a_usage_report() {
    let readme = std::fs::read_to_string(repository().join("README.md")).unwrap();
    let blocks: Vec<_> =
        readme.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap().1).collect();
    assert_eq!((blocks[0], blocks[2]), ("cargo run --release -- serve\n", "tests/run\n"));

    let server = Server::options().real_clock().unset("ADMIN_TOKEN").start().await;
    let log = server.log();
    let export = log.lines().find(|line| line.contains("export TOKEN=")).unwrap();
    let commands = blocks[1].replace("http://127.0.0.1:8080", &server.url);
    let commands = commands.replace("http://127.0.0.1:8000", &server.gateway.url);
    let mut bash = Command::new("bash");
    // curl may be unpacked with libraries of its own.
    bash.env_clear().envs(std::env::vars().filter(|(name, _)| name == "PATH" || name == "LD_LIBRARY_PATH"));
    let output = bash.args(["-euo", "pipefail", "-c", &format!("{export}\n{commands}")]).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");

    let printed = String::from_utf8(output.stdout).unwrap();
    let statuses: Vec<_> = printed.lines().filter_map(|line| line.strip_prefix("HTTP/1.1 ")).collect();
    assert_eq!(statuses, ["200 OK", "200 OK", "429 Too Many Requests"], "{printed}");
    assert!(printed.contains("retry-after: "), "{printed}");
    assert_eq!(printed.matches("about:blank").count(), 1, "only the 429 is a problem: {printed}");
    let report: Value = serde_json::from_str(printed.lines().last().unwrap()).unwrap();
    has(&report, json!({"totals": {"requests": 2, "points": 10}, "refused": 1, "rows": [{"route": "ping"}]}));
}
