//! Real nginx and Caddy, started from the files in deploy/forward-auth with only their ports changed.

use std::process::Command;

use harness::{Client, Process, Reply, Server, eventually, free_port, repository};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::gateway::{billed, calls, get, per_minute};
use crate::mock_upstream::{Upstream, sha256};
use crate::shorthand::with;

/// Stands in for the distribution's nginx.conf, whose paths need root.
const NGINX_MAIN: &str = "daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
    http { access_log off; client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
           uwsgi_temp_path uwsgi; scgi_temp_path scgi; include nginx.conf; }";

struct Proxied {
    server: Server,
    upstream: Upstream,
    proxy: Client,
    _process: Process,
    _directory: TempDir,
}

impl Proxied {
    async fn start(example: &str, command: impl FnOnce(&TempDir) -> Command) -> Self {
        let (server, upstream) = (super::trusting().await, Upstream::start().await);
        let (directory, port) = (TempDir::new().unwrap(), free_port());
        let config = std::fs::read_to_string(repository().join("deploy/forward-auth").join(example)).unwrap();
        let config = config.replace(":8088", &format!(":{port}")).replace("127.0.0.1:3000", &upstream.url[7..]);
        std::fs::write(directory.path().join(example), config.replace("127.0.0.1:8080", &server.url[7..])).unwrap();
        let log = directory.path().join("log");
        let mut process =
            Process::spawn(command(&directory).current_dir(&directory).stderr(std::fs::File::create(&log).unwrap()));
        let proxy = Client::new(&format!("http://127.0.0.1:{port}"));
        let answers = async || {
            assert_eq!(process.0.try_wait().unwrap(), None, "{}", std::fs::read_to_string(&log).unwrap());
            Reply::try_of(proxy.request("GET", "/")).await.ok().filter(|reply| reply.status == 401)
        };
        eventually("the proxy answers", answers).await;
        Self { server, upstream, proxy, _process: process, _directory: directory }
    }

    async fn caller(&self, tenant: &str, limits: Value) -> Client {
        self.proxy.with_token(&self.server.tenant_with_limits(tenant, limits).await)
    }

    async fn behaves(self) {
        self.limits_reach_the_client_and_each_call_is_charged_once().await;
        self.the_upstream_sees_the_real_tenant_and_never_the_key().await;
        self.a_client_cannot_choose_what_is_decided().await;
        self.a_large_body_arrives_whole().await;
        self.every_refusal_keeps_its_status().await;
    }

    async fn limits_reach_the_client_and_each_call_is_charged_once(&self) {
        let caller = self.caller("steady", json!([per_minute(2)])).await;
        for (status, left, wait) in [(200, "1", None), (200, "0", None), (429, "0", Some("60"))] {
            let reply = caller.get("/items/page.html?q=a%20b").await;
            assert_eq!((reply.status, reply.header("retry-after")), (status, wait));
            assert_eq!(
                ["ratelimit", "ratelimit-policy", "x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset"]
                    .map(|name| reply.header(name)),
                [&format!(r#""minute";r={left};t=60"#), r#""minute";q=2;w=60"#, "2", left, "1798761660"].map(Some)
            );
        }
        caller.get("/page.html").await.problem(429, "rate_limit_exceeded");
        assert_eq!((self.upstream.calls().len(), self.upstream.last().subject()), (2, "/items/page.html?q=a%20b"));
        billed(&self.server, "steady", calls(2)).await;
    }

    async fn the_upstream_sees_the_real_tenant_and_never_the_key(&self) {
        let key = self.server.tenant_with_limits("acme", json!([])).await;
        let token = self.server.post("/v1/tenants/acme/tokens", json!({"ttl": "1h"})).await.ok();
        let (bearer, jwt) = (format!("Bearer {key}"), format!("Bearer {}", token["token"].as_str().unwrap()));
        let claims = ["X-Tallygate-Tenant", "X_Tallygate_Tenant", "X-Tallygate-Hold"].map(|name| (name, "steady"));
        for (credentials, passed_on) in [
            (&[("Authorization", &*bearer)][..], None),
            (&[("X-API-Key", &key)], None),
            (&[("X-API-Key", &key), ("Authorization", "Basic own")], Some("Basic own")),
            (&[("Authorization", &jwt)], Some(&*jwt)),
        ] {
            let reply = get(&self.proxy, "/", &[credentials, &claims].concat()).await;
            assert_eq!((reply.status, reply.header("ratelimit"), reply.header("authorization")), (200, None, None));
            let seen = self.upstream.last();
            assert_eq!(
                ["x-tallygate-tenant", "authorization", "x-api-key"].map(|name| seen.get(name)),
                [Some("acme"), passed_on, None]
            );
            assert!(!seen.mentions("steady") && !seen.mentions(&key), "{seen:?}");
        }
        billed(&self.server, "acme", calls(4)).await;
    }

    async fn a_client_cannot_choose_what_is_decided(&self) {
        let routes = json!([{"name": "open", "path": "/open", "auth": "none"}]);
        self.server.put("/v1/routes", json!({"routes": routes})).await.ok();
        get(&self.proxy, "/open", &[("X-Tallygate-Tenant", "acme")]).await.ok();
        assert_eq!(self.upstream.last().get("x-tallygate-tenant"), Some("-"));
        assert_eq!(get(&self.proxy, "/", &[("X-Forwarded-Uri", "/open")]).await.status, 401);

        let (_, key) = self.server.key("acme", json!({"allowed_ips": ["192.0.2.7"]})).await;
        assert_eq!(get(&self.proxy.with_token(&key), "/", &[("X-Forwarded-For", "192.0.2.7")]).await.status, 403);

        let other = self.server.post("/v1/products", json!({"id": "other"})).await.ok();
        let token = other["token"].as_str().unwrap();
        let outsider = self.proxy.with_token(&self.server.with_token(token).tenant("acme", "free").await);
        assert_eq!(get(&outsider, "/", &[("X-Tallygate-Token", token)]).await.status, 401);
    }

    async fn a_large_body_arrives_whole(&self) {
        let (caller, body) = (self.caller("uploader", json!([])).await, "0123456789".repeat(110_000));
        assert_eq!(Reply::of(caller.request("POST", "/").body(body.clone())).await.text, sha256(body.as_bytes()));
        billed(&self.server, "uploader", calls(1)).await;
    }

    async fn every_refusal_keeps_its_status(&self) {
        let paying = self.caller("paying", json!([with(per_minute(1), json!({"status": 402}))])).await;
        paying.get("/").await.ok();
        let ceiling = with(per_minute(1), json!({"name": "ceiling", "per": "product", "routes": ["busy"]}));
        self.server.put("/v1/routes", json!({"routes": [{"name": "busy", "path": "/busy"}]})).await.ok();
        self.server.patch("/v1/product", json!({"limits": [ceiling]})).await.ok();
        let crowded = self.caller("crowded", json!([per_minute(9)])).await;
        crowded.get("/busy").await.ok();
        let forwarded = self.upstream.calls().len();

        for (reply, status, code) in
            [(paying.get("/").await, 402, "rate_limit_exceeded"), (crowded.get("/busy").await, 503, "overloaded")]
        {
            reply.problem(status, code);
            assert_eq!(reply.header("retry-after"), Some("60"));
            assert!(reply.header("ratelimit").is_some() && reply.header("x-ratelimit-remaining").is_some());
        }
        let stranger = self.proxy.with_token("unknown").get("/").await;
        stranger.problem(401, "invalid_credential");
        assert_eq!(stranger.header("www-authenticate"), Some("Bearer"));
        crowded.get("/busy;a").await.problem(400, "invalid_path");
        self.server.post("/v1/blocks", json!({"cidr": "127.0.0.1/32", "ttl": "1h"})).await.ok();
        let blocked = crowded.get("/").await;
        blocked.problem(403, "banned");
        assert_eq!(blocked.header("retry-after"), Some("3600"));
        assert_eq!(self.upstream.calls().len(), forwarded);
    }
}

#[tokio::test]
async fn the_nginx_example_works() {
    let nginx = |directory: &TempDir| {
        std::fs::write(directory.path().join("main.conf"), NGINX_MAIN).unwrap();
        let mut nginx = Command::new("nginx");
        nginx.args(["-e", "stderr", "-c", "main.conf", "-p"]).arg(directory.path());
        nginx
    };
    Proxied::start("nginx.conf", nginx).await.behaves().await;
}

#[tokio::test]
async fn the_caddy_example_works() {
    let caddy = |directory: &TempDir| {
        let mut caddy = Command::new("caddy");
        caddy.args(["run", "--config", "Caddyfile"]);
        caddy.envs(["HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"].map(|name| (name, directory.path())));
        caddy
    };
    Proxied::start("Caddyfile", caddy).await.behaves().await;
}
