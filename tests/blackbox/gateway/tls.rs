//! HTTPS on the listeners and to the upstream. curl is the client.

use std::process::Stdio;

use harness::{Options, ROOT_TOKEN, Server, certificate_in};
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::process::Command;

use super::{CHUNKED, Rig, slots};
use crate::mock_upstream::sha256;

async fn output(command: &mut Command) -> String {
    let output = command.output().await.unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Options with a new certificate for 127.0.0.1, and the certificate's file.
fn with_certificate() -> (Options, String) {
    let options = Server::options();
    let [certificate, key] = certificate_in(options.directory.path());
    (options.set("TLS_CERT", &certificate).set("TLS_KEY", &key), certificate)
}

fn curl(certificate: &str, token: &str, url: &str) -> Command {
    let mut curl = Command::new("curl");
    curl.args(["-q", "--silent", "--show-error", "--fail", "--max-time", "60", "--noproxy", "*"]);
    curl.args(["--cacert", certificate, "--oauth2-bearer", token, url]);
    curl
}

#[tokio::test]
async fn every_listener_serves_https() {
    let (options, certificate) = with_certificate();
    let server = options.set("PUBLIC_LISTEN", "127.0.0.1:0").start().await;
    for (listener, path, text) in [
        (&server.root, "/v1/product", "anonymous_plan"),
        (server.public.as_ref().unwrap(), "/.well-known/jwks.json", "keys"),
        (&server.gateway, "/", "no_upstream"),
    ] {
        assert!(listener.url.starts_with("https://"));
        let body = output(curl(&certificate, ROOT_TOKEN, &format!("{}{path}", listener.url)).arg("--no-fail")).await;
        assert!(body.contains(text), "{body}");
    }
}

#[tokio::test]
async fn bodies_and_cookies_cross_the_gateway_over_http_1_and_2() {
    let (options, certificate) = with_certificate();
    let rig = Rig::on(options.set("TLS_ON", "gateway"), json!([])).await;
    let pem = std::fs::read(&certificate).unwrap();
    for (flag, version) in [("--http1.1", "1.1"), ("--http2", "2")] {
        let call = || {
            let mut curl = curl(&certificate, &rig.key, &format!("{}/file", rig.client.url));
            curl.args([flag, "--write-out", " %{http_version}"]);
            curl
        };
        assert_eq!(
            output(call().args(["-H", "Cookie: a=1", "-H", "Cookie: b=2"])).await,
            format!("{} {version}", sha256(b""))
        );
        let seen = rig.upstream.last();
        assert_eq!(
            ["cookie", "x-forwarded-proto", "x-forwarded-host", "transfer-encoding"].map(|name| seen.get(name)),
            [Some("a=1; b=2"), Some("https"), Some(&rig.client.url[8..]), None]
        );
        // From standard input, the upload has no declared length.
        for source in [&certificate, "-"] {
            let input = std::fs::File::open(&certificate).unwrap();
            let uploaded = output(call().args(["--upload-file", source]).stdin(input)).await;
            assert_eq!(uploaded, format!("{} {version}", sha256(&pem)));
        }
    }
}

#[tokio::test]
async fn an_http_2_client_that_leaves_frees_its_slot() {
    let (options, certificate) = with_certificate();
    let rig = Rig::on(options.set("TLS_ON", "gateway"), json!([slots(1)])).await;
    for answered in [false, true] {
        let mut call = curl(&certificate, &rig.key, &format!("{}/manual", rig.client.url));
        let mut client =
            call.args(["--http2", "--no-buffer"]).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        let (_, mut upstream) = rig.upstream.next().await;
        if answered {
            upstream.send(format!("{CHUNKED}\r\n1\r\na\r\n")).await;
            assert_eq!(client.stdout.as_mut().unwrap().read_u8().await.unwrap(), b'a');
        }
        drop(client);
        assert_eq!(upstream.rest().await, "");
        rig.comes_to_use(&[0]).await;
    }
}

#[tokio::test]
async fn an_https_upstream_needs_a_trusted_certificate_for_its_name() {
    let (options, certificate) = with_certificate();
    let upstream = options.start().await;
    let trusting = Rig::on(Server::options().env("SSL_CERT_FILE", &certificate), json!([])).await;
    trusting.configure(json!({"upstream": upstream.url})).await;
    for _ in 0..3 {
        assert!(trusting.get("/openapi.json", &[]).await.ok()["paths"].is_object());
    }

    trusting.configure(json!({"upstream": upstream.url.replace("127.0.0.1", "localhost")})).await;
    let wary = Rig::start(json!([])).await;
    wary.configure(json!({"upstream": upstream.url})).await;
    for rig in [trusting, wary] {
        rig.get("/healthz", &[]).await.problem(502, "upstream_unreachable");
        assert!(rig.server.log().contains("certificate"), "{}", rig.server.log());
    }
}
