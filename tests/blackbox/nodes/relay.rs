//! A TCP relay that can be cut, for faults on the way to a store.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering::SeqCst};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;

#[derive(Default)]
struct Switches {
    target: AtomicU16,
    down: AtomicBool,
    lose_reply: AtomicBool,
    stay_down: AtomicBool,
    cut: Notify,
}

/// It runs on threads of its own, so a test that blocks does not stall it.
pub struct Relay {
    pub port: u16,
    switches: Arc<Switches>,
    runtime: Option<tokio::runtime::Runtime>,
}

impl Relay {
    pub fn to(target: u16) -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let (port, switches) = (
            listener.local_addr().unwrap().port(),
            Arc::new(Switches { target: target.into(), ..Switches::default() }),
        );
        listener.set_nonblocking(true).unwrap();
        let (runtime, shared) = (
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap(),
            switches.clone(),
        );
        runtime.spawn(async move {
            let listener = TcpListener::from_std(listener).unwrap();
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(pass(client, shared.clone()));
            }
        });
        Self { port, switches, runtime: Some(runtime) }
    }

    pub fn cut(&self) {
        self.switches.down.store(true, SeqCst);
        self.switches.cut.notify_waiters();
    }

    pub fn mend(&self) {
        self.switches.down.store(false, SeqCst);
    }

    /// New connections go there; those that are open stay.
    pub fn repoint(&self, target: u16) {
        self.switches.target.store(target, SeqCst);
    }

    /// The next reply that says a commit was applied is lost with its connection. With `stay_down`, so is the link.
    pub async fn lose_a_commit_reply(&self, stay_down: bool) {
        self.switches.stay_down.store(stay_down, SeqCst);
        self.switches.lose_reply.store(true, SeqCst);
        harness::eventually("a reply is lost", async || (!self.switches.lose_reply.load(SeqCst)).then_some(())).await;
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.runtime.take().unwrap().shutdown_background();
    }
}

async fn pass(mut client: TcpStream, switches: Arc<Switches>) -> std::io::Result<()> {
    let cut = switches.cut.notified();
    if switches.down.load(SeqCst) {
        return Ok(());
    }
    let mut server = TcpStream::connect(("127.0.0.1", switches.target.load(SeqCst))).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) = (client.split(), server.split());
    let replies = async {
        let mut buffer = vec![0; 1 << 16];
        while let read @ 1.. = from_server.read(&mut buffer).await? {
            let applied = buffer[..read].windows(13).any(|text| text == b"done\r\n$1\r\n1\r\n");
            if applied && switches.lose_reply.load(SeqCst) {
                switches.down.store(switches.stay_down.load(SeqCst), SeqCst);
                switches.lose_reply.store(false, SeqCst);
                break;
            }
            to_client.write_all(&buffer[..read]).await?;
        }
        Ok(())
    };
    tokio::select! {
        _ = tokio::io::copy(&mut from_client, &mut to_server) => Ok(()),
        ended = replies => ended,
        () = cut => Ok(()),
    }
}
