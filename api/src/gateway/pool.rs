//! Idle connections to upstreams. Each thread has its own for each product, since products' leaves differ.

use std::cell::RefCell;
use std::io;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use actix_http::ServiceConfig;
use actix_http::h1::ClientCodec;
use foldhash::HashMap;
use futures_util::FutureExt;
use tokio::io::AsyncReadExt;
use url::{Position, Url};

use crate::catalog::Catalog;
use crate::platform::outbound::{Guard, KEEP_IDLE, Leave, Socket};

const SWEEP_EVERY: Duration = Duration::from_secs(2);
/// Bounds the descriptors that a past surge keeps open.
const MAX_IDLE_PER_ORIGIN: usize = 1024;

pub struct Pool {
    guard: Guard,
    leave: Leave,
    /// Shared, because each new one starts a timer task.
    codec_config: ServiceConfig,
    idle: RefCell<HashMap<String, Vec<(Socket, Instant)>>>,
}

pub fn origin(url: &Url) -> &str {
    &url[..Position::BeforePath]
}

impl Pool {
    /// A change of leave starts a new pool, so no connection outlives the leave that it was made under.
    pub fn of(catalog: &Catalog, guard: &Guard) -> Rc<Self> {
        thread_local!(static POOLS: RefCell<HashMap<i64, Rc<Pool>>> = RefCell::default());
        POOLS.with_borrow_mut(|pools| match pools.get(&catalog.id) {
            Some(pool) if pool.leave == catalog.leave => pool.clone(),
            _ => {
                let (guard, leave) = (guard.clone(), catalog.leave.clone());
                let pool = Rc::new(Self { guard, leave, codec_config: Default::default(), idle: Default::default() });
                actix_web::rt::spawn(sweep(Rc::downgrade(&pool)));
                pools.insert(catalog.id, pool.clone());
                pool
            }
        })
    }

    pub fn codec(&self) -> ClientCodec {
        ClientCodec::new(self.codec_config.clone())
    }

    pub async fn connect(&self, url: &Url) -> io::Result<Socket> {
        self.guard.connect(url, &self.leave).await
    }

    /// The newest idle connection that is silent. One with anything to read is closed or out of step.
    pub fn reuse(&self, url: &Url) -> Option<Socket> {
        let mut idle = self.idle.borrow_mut();
        let sockets = idle.get_mut(origin(url))?;
        std::iter::from_fn(|| sockets.pop()).find_map(|(mut socket, since)| {
            let silent = tokio::task::unconstrained(socket.read(&mut [0])).now_or_never().is_none();
            (silent && since.elapsed() < KEEP_IDLE).then_some(socket)
        })
    }

    pub fn keep(&self, origin: String, socket: Socket) {
        let mut idle = self.idle.borrow_mut();
        let sockets = idle.entry(origin).or_default();
        if sockets.len() < MAX_IDLE_PER_ORIGIN {
            sockets.push((socket, Instant::now()));
        }
    }
}

async fn sweep(pool: Weak<Pool>) {
    loop {
        tokio::time::sleep(SWEEP_EVERY).await;
        let Some(pool) = pool.upgrade() else { return };
        pool.idle.borrow_mut().retain(|_, sockets| {
            sockets.retain(|(_, since)| since.elapsed() < KEEP_IDLE);
            !sockets.is_empty()
        });
    }
}
