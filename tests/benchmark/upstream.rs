//! An upstream with a fixed capacity, past which calls queue.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use actix_web::dev::ServerHandle;
use actix_web::web::{self, Data};
use actix_web::{App, HttpResponse, HttpServer};
use tokio::sync::Semaphore;

pub const WORKERS: usize = 40;
/// Long beside a busy machine's scheduling delays, which would otherwise be what is measured.
pub const SERVICE_TIME: Duration = Duration::from_millis(200);
/// Calls a second.
pub const CAPACITY: f64 = WORKERS as f64 / SERVICE_TIME.as_secs_f64();
/// Twenty calls for each worker. Past it a call gets 503, which bounds the open connections.
const MOST_CALLS: usize = 20 * WORKERS;

pub struct Served {
    pub arrived: Instant,
    pub began: Instant,
    pub ended: Instant,
}

struct State {
    places: Semaphore,
    workers: Semaphore,
    served: Mutex<Vec<Served>>,
}

pub struct Upstream {
    pub url: String,
    state: Data<State>,
    handle: ServerHandle,
}

async fn work(state: Data<State>) -> HttpResponse {
    let arrived = Instant::now();
    let Ok(_place) = state.places.try_acquire() else { return HttpResponse::ServiceUnavailable().finish() };
    let _worker = state.workers.acquire().await;
    let began = Instant::now();
    tokio::time::sleep(SERVICE_TIME).await;
    state.served.lock().unwrap().push(Served { arrived, began, ended: Instant::now() });
    HttpResponse::Ok().finish()
}

impl Upstream {
    pub fn start() -> Self {
        let (places, workers) = (Semaphore::new(MOST_CALLS), Semaphore::new(WORKERS));
        let state = Data::new(State { places, workers, served: Mutex::default() });
        let shared = state.clone();
        let server = HttpServer::new(move || App::new().app_data(shared.clone()).default_service(web::to(work)));
        let server = server.workers(1).disable_signals().bind("127.0.0.1:0").unwrap();
        let (url, server) = (format!("http://{}", server.addrs()[0]), server.run());
        let handle = server.handle();
        tokio::spawn(server);
        Self { url, state, handle }
    }

    pub async fn stop(self) -> Vec<Served> {
        self.handle.stop(false).await;
        std::mem::take(&mut self.state.served.lock().unwrap())
    }
}
