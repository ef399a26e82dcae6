//! An upstream for proxies to call, and HTTP/1.1 by hand for both ends of them.

use std::sync::{Arc, Mutex};

use aws_lc_rs::digest::{SHA256, digest};
use harness::Client;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::mpsc;

/// A first line, and headers with their names in lower case.
#[derive(Debug, Clone)]
pub struct Head {
    pub line: String,
    pub headers: Vec<(String, String)>,
}

impl Head {
    /// A request's target, or an answer's status.
    pub fn subject(&self) -> &str {
        self.line.split(' ').nth(1).unwrap()
    }

    pub fn all(&self, name: &str) -> Vec<&str> {
        self.headers.iter().filter(|(own, _)| own == name).map(|(_, value)| value.as_str()).collect()
    }

    #[track_caller]
    pub fn get(&self, name: &str) -> Option<&str> {
        assert!(self.all(name).len() < 2, "{name} is repeated in {self:?}");
        self.all(name).pop()
    }

    pub fn mentions(&self, text: &str) -> bool {
        format!("{self:?}").contains(text)
    }
}

/// Fails a test that would otherwise hang.
pub async fn soon<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(std::time::Duration::from_secs(60), work).await.expect("gave up waiting")
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(digest(&SHA256, bytes))
}

/// A URL that refuses connections for as long as the socket keeps its port.
pub fn unreachable() -> (String, TcpSocket) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    (format!("http://{}", socket.local_addr().unwrap()), socket)
}

pub struct Wire(pub BufReader<TcpStream>);

impl Wire {
    fn new(stream: TcpStream) -> Self {
        stream.set_nodelay(true).unwrap();
        Self(BufReader::with_capacity(1 << 16, stream))
    }

    pub async fn to(listener: &Client) -> Self {
        Self::new(TcpStream::connect(listener.url.trim_start_matches("http://")).await.unwrap())
    }

    /// Sends a request's head exactly as given. `call` is a method and a target.
    pub async fn ask(&mut self, call: &str, headers: &[&str]) {
        let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
        self.send(format!("{call} HTTP/1.1\r\nHost: api.test\r\n{headers}\r\n")).await;
    }

    pub async fn send(&mut self, bytes: impl AsRef<[u8]>) {
        soon(self.0.write_all(bytes.as_ref())).await.unwrap();
    }

    /// Sends that many zeros, unless the other end hangs up first.
    pub async fn flood(&mut self, count: u64) -> std::io::Result<u64> {
        soon(tokio::io::copy(&mut tokio::io::repeat(0).take(count), &mut self.0)).await
    }

    pub async fn send_chunk(&mut self, text: &str) {
        self.send(format!("{:x}\r\n{text}\r\n", text.len())).await;
    }

    async fn line(&mut self) -> Option<String> {
        let mut line = String::new();
        self.0.read_line(&mut line).await.ok()?;
        line.strip_suffix("\r\n").map(String::from)
    }

    async fn try_head(&mut self) -> Option<Head> {
        let mut head = Head { line: self.line().await?, headers: Vec::new() };
        while let Some((name, value)) = self.line().await?.split_once(':') {
            head.headers.push((name.to_lowercase(), value.trim().into()));
        }
        Some(head)
    }

    pub async fn head(&mut self) -> Head {
        soon(self.try_head()).await.expect("the connection closed before a head")
    }

    pub async fn take(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        soon(self.0.read_exact(&mut bytes)).await.unwrap();
        bytes
    }

    /// Empty for the last chunk.
    pub async fn chunk(&mut self) -> Vec<u8> {
        let size = usize::from_str_radix(&soon(self.line()).await.unwrap(), 16).unwrap();
        self.take(size + 2).await[..size].into()
    }

    pub async fn body(&mut self, head: &Head) -> Vec<u8> {
        let mut body = self.take(head.get("content-length").map_or(0, |length| length.parse().unwrap())).await;
        while head.get("transfer-encoding").is_some() {
            let chunk = self.chunk().await;
            if chunk.is_empty() {
                break;
            }
            body.extend(chunk);
        }
        body
    }

    /// All that comes until the other end closes.
    pub async fn rest(&mut self) -> String {
        let mut bytes = Vec::new();
        let _reset = soon(self.0.read_to_end(&mut bytes)).await;
        String::from_utf8_lossy(&bytes).into()
    }
}

/// Hands calls with `/manual` in their target to the test. It answers any other with the SHA-256 of its body, the
/// status in its `X-Reply-Status`, and the header line in its `X-Reply-Header`.
pub struct Upstream {
    pub url: String,
    calls: Arc<Mutex<Vec<Head>>>,
    manual: tokio::sync::Mutex<mpsc::UnboundedReceiver<(Head, Wire)>>,
}

impl Upstream {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (calls, (hand_over, manual)) = (Arc::<Mutex<Vec<Head>>>::default(), mpsc::unbounded_channel());
        let seen = calls.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(serve(Wire::new(stream), seen.clone(), hand_over.clone()));
            }
        });
        Self { url, calls, manual: manual.into() }
    }

    /// Starts one, and makes it the upstream of this admin's product.
    pub async fn of(admin: &Client) -> Self {
        let upstream = Self::start().await;
        admin.patch("/v1/product", json!({"upstream": upstream.url})).await.ok();
        upstream
    }

    pub fn calls(&self) -> Vec<Head> {
        self.calls.lock().unwrap().clone()
    }

    pub fn last(&self) -> Head {
        self.calls().pop().expect("the upstream had no call")
    }

    /// The next manual call, with its body unread.
    pub async fn next(&self) -> (Head, Wire) {
        soon(self.manual.lock().await.recv()).await.unwrap()
    }
}

async fn serve(mut wire: Wire, calls: Arc<Mutex<Vec<Head>>>, hand_over: mpsc::UnboundedSender<(Head, Wire)>) {
    while let Some(head) = wire.try_head().await {
        calls.lock().unwrap().push(head.clone());
        if head.subject().contains("/manual") {
            return drop(hand_over.send((head, wire)));
        }
        let (hash, status) = (sha256(&wire.body(&head).await), head.get("x-reply-status").unwrap_or("200"));
        let header = head.get("x-reply-header").unwrap_or("Server: mock");
        wire.send(format!("HTTP/1.1 {status} Mock\r\n{header}\r\nContent-Length: 64\r\n\r\n{hash}")).await;
    }
}
