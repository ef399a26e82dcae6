//! Driving a listener with wrk, on a core of its own.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::TempDir;
use tokio::process::Command;

pub const CONNECTIONS: u64 = 256;
/// No answer should take this long.
const PATIENCE_SECONDS: usize = 60;

/// Reads the requests, which have a zero byte after each, and takes them in turn.
const REQUESTS: &str = r#"
local requests, turn = {}, 0
function init(args)
  for text in io.open(args[1]):read("*a"):gmatch("%Z+") do requests[#requests + 1] = text end
end
local function next_request() turn = turn % #requests + 1 return requests[turn] end
"#;

const TIMED: &str = r#"
request = next_request
function done(run, latency)
  local e = run.errors
  print(('{"answered": %d, "failed": %d, "micros": %d, "p50_micros": %d, "p99_micros": %d}'):format(run.requests,
    e.connect + e.read + e.write + e.status + e.timeout, run.duration, latency:percentile(50), latency:percentile(99)))
end
"#;

/// A connection asks for a request only once its last is answered, and an empty one leaves it idle.
const DRAINED: &str = r#"
local stop_at, idle, answers = os.time() + SECONDS, 0, {}
function response(status) answers[status] = (answers[status] or 0) + 1 end
function request()
  if os.time() <= stop_at then return next_request() end
  idle = idle + 1
  if idle < CONNECTIONS then return "" end
  local pairs_of = {}
  for status, count in pairs(answers) do pairs_of[#pairs_of + 1] = ('"%d": %d'):format(status, count) end
  print("{" .. table.concat(pairs_of, ", ") .. "}")
  os.exit(0)
end
"#;

#[derive(Deserialize)]
pub struct Timing {
    pub answered: u64,
    /// Socket errors, timeouts, and statuses from 400 up.
    pub failed: u64,
    pub micros: f64,
    pub p50_micros: f64,
    pub p99_micros: f64,
}

pub fn get(path: &str, headers: &str) -> String {
    format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\n")
}

pub fn post(path: &str, body: &Value) -> String {
    let (body, token) = (body.to_string(), harness::ROOT_TOKEN);
    let headers = format!("Authorization: Bearer {token}\r\nContent-Type: application/json");
    format!("POST {path} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

/// Stops on time, which leaves up to one call on each connection unanswered.
pub async fn timed(url: &str, requests: &[String], seconds: usize) -> Timing {
    run(url, requests, TIMED, seconds).await
}

/// Stops sending after about `seconds`, and waits for every answer. Gives how many had each status.
pub async fn drained(url: &str, requests: &[String], seconds: usize) -> std::collections::BTreeMap<u16, u64> {
    let script = format!("local SECONDS, CONNECTIONS = {seconds}, {CONNECTIONS}{DRAINED}");
    run(url, requests, &script, seconds + PATIENCE_SECONDS).await
}

async fn run<T: DeserializeOwned>(url: &str, requests: &[String], script: &str, seconds: usize) -> T {
    let directory = TempDir::new().unwrap();
    std::fs::write(directory.path().join("script.lua"), [REQUESTS, script].concat()).unwrap();
    std::fs::write(directory.path().join("requests"), requests.join("\0")).unwrap();
    let core = std::env::var("BENCH_WRK_CORE").expect("BENCH_WRK_CORE is not set; use tests/bench");
    let options = format!("-t 1 -c {CONNECTIONS} -d {seconds} --timeout {PATIENCE_SECONDS} -s script.lua");
    let mut wrk = Command::new("taskset");
    wrk.args(["--cpu-list", &core, "wrk"]).args(options.split(' ')).args([url, "--", "requests"]);
    let output = wrk.current_dir(&directory).output().await.expect("cannot run taskset");
    let printed = String::from_utf8_lossy(&output.stdout);
    serde_json::from_str(printed.lines().last().unwrap_or_default())
        .unwrap_or_else(|_| panic!("wrk did not finish: {printed}{}", String::from_utf8_lossy(&output.stderr)))
}
