//! Starting: the root token, and settings that must stop a start.

use harness::{Client, Options, START, Server, Stores};
use serde_json::json;

async fn refuses(options: Options, cause: &str) -> String {
    let Err(log) = options.try_start().await else { panic!("it started, in spite of `{cause}`") };
    assert!(log.contains(cause) && !log.contains("panicked"), "`{cause}` is not in: {log}");
    log
}

fn printed_token(server: &Server) -> Option<String> {
    server.log().lines().find_map(|line| line.trim().strip_prefix("export TOKEN=")).map(String::from)
}

#[tokio::test]
async fn the_root_token_is_shown_at_the_first_start_only() {
    let server = Server::options().unset("ADMIN_TOKEN").start().await;
    let token = printed_token(&server).unwrap();
    let server = server.stop().await.start().await;
    assert!(printed_token(&server).is_none() && !server.log().contains(&token));
    server.with_token(&token).get("/v1/products").await.ok();
    server.get("/v1/products").await.problem(401, "token");
}

#[tokio::test]
async fn a_configured_root_token_is_never_shown() {
    let log = Server::start().await.log();
    assert!(!log.contains("export TOKEN") && !log.contains(harness::ROOT_TOKEN), "{log}");
}

#[tokio::test]
async fn a_bad_setting_is_named_and_nothing_is_written() {
    for (name, value, cause) in [
        ("LISTEN", "8080", "--listen"),
        ("GATEWAY_LISTEN", "127.0.0.1:70000", "--gateway-listen"),
        ("PUBLIC_URL", "not a url", "--public-url"),
        ("WORKERS", "0", "--workers"),
        ("TRUSTED_PROXY", "10.0.0.0/33", "--trusted-proxy"),
        ("TEST_CLOCK", "tomorrow", "RFC 3339"),
        ("ADMIN_TOKEN", "hunter2", "TALLYGATE_ADMIN_TOKEN must have 32 characters"),
        ("SECRET_KEY", "hunter2", "TALLYGATE_SECRET_KEY must have 32 characters"),
        ("DATABASE_URL", "mysql://app:hunter2@127.0.0.1/app", "must start with postgres://"),
        ("DATABASE_URL", "postgres://app:hunter2@127.0.0.1:port/app", "--database-url is not a URL"),
    ] {
        let options = Options::on(Stores::default()).set(name, value);
        assert!(!refuses(options.clone(), cause).await.contains("hunter2"));
        assert!(!options.data_dir().exists(), "{name}={value} made the data directory");
    }
}

#[test]
fn an_unknown_flag_is_named() {
    let output = Options::on(Stores::default()).command("serve").arg("--lisen").output().unwrap();
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("--lisen"), "{output:?}");
}

#[tokio::test]
async fn postgresql_needs_a_secret_key_and_a_database_that_exists() {
    let stores = Stores::postgres();
    refuses(Options::on(stores.clone()).unset("SECRET_KEY"), "needs TALLYGATE_SECRET_KEY").await;
    let missing = format!("{}_missing", stores.postgres.as_ref().unwrap().url);
    refuses(Options::on(stores).set("DATABASE_URL", &missing), "does not exist").await;
}

#[tokio::test]
async fn a_port_in_use_is_named_and_does_not_cost_the_first_token() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, options) = (taken.local_addr().unwrap().to_string(), Server::options().unset("ADMIN_TOKEN"));
    refuses(options.clone().set("LISTEN", &address), &format!("{address} (--listen)")).await;
    refuses(options.clone().set("GATEWAY_LISTEN", &address), &format!("{address} (--gateway-listen)")).await;
    assert!(printed_token(&options.start().await).is_some());
}

#[tokio::test]
async fn data_opens_only_with_the_kind_of_clock_that_made_it() {
    let server = Server::start().await;
    server.set_clock("2027-03-01T00:00:00Z").await;
    server.post("/v1/test-clock", json!({"now": START})).await.problem(422, "only moves forward");
    let options = server.stop().await;
    refuses(options.clone().real_clock(), "made with --test-clock").await;
    assert_eq!(options.start().await.get("/v1/test-clock").await.ok()["now"], "2027-03-01T00:00:00Z");

    let real = Server::options().real_clock().start().await;
    real.post("/v1/test-clock", json!({"now": START})).await.problem(404, "real time");
    refuses(real.stop().await.set("TEST_CLOCK", START), "--test-clock is refused").await;
}

#[tokio::test]
async fn another_secret_key_is_refused_and_the_right_one_still_works() {
    let server = Server::start().await;
    let key = server.tenant("acme", "free").await;
    let options = server.stop().await;
    refuses(options.clone().set("SECRET_KEY", &"x".repeat(32)), "not the key that this data was made with").await;
    assert_eq!(options.start().await.code(&key).await, "ok");
}

#[tokio::test]
async fn a_second_process_on_a_data_directory_is_refused() {
    let server = Options::on(Stores::default()).start().await;
    let key = server.tenant("acme", "free").await;
    refuses(server.options.clone(), "another Tallygate is using the data directory").await;
    assert_eq!(server.code(&key).await, "ok");
}

#[tokio::test]
async fn a_second_node_on_a_database_is_refused() {
    let server = Options::on(Stores::postgres()).start().await;
    let key = server.tenant("acme", "free").await;
    refuses(server.options.clone().elsewhere(), "another node is serving this database").await;
    assert_eq!(server.code(&key).await, "ok");
    Client::new(&server.url).get("/readyz").await.ok();
}
