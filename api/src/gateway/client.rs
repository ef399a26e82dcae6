//! The client's side of a call: its body, and whether it is still there.

use std::cell::RefCell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use actix_web::HttpRequest;
use actix_web::error::PayloadError;
use actix_web::http::Version;
use actix_web::web::{Bytes, Payload};
use futures_util::{FutureExt, Stream, StreamExt};

const LOOK_EVERY: Duration = Duration::from_millis(250);

/// As a stream, it is the request's body.
#[derive(Clone)]
pub struct Client {
    body: Rc<RefCell<Body>>,
    version: Version,
}

struct Body {
    payload: Payload,
    /// A piece that looking for a reset brought up.
    ahead: Option<Result<Bytes, PayloadError>>,
    /// The upload is waiting for a piece, and a look would take its wake-up away.
    awaited: bool,
    failed: bool,
}

impl Client {
    pub fn new(request: &HttpRequest, payload: Payload) -> Self {
        let body = Body { payload, ahead: None, awaited: false, failed: false };
        Self { body: Rc::new(body.into()), version: request.version() }
    }

    /// actix drops an HTTP/1 call whose client leaves, but lets an HTTP/2 one run on. There the only sign is that
    /// the body gives an error, even after its end, and nothing wakes us for that.
    pub async fn left(self) {
        if self.version != Version::HTTP_2 {
            return std::future::pending().await;
        }
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            let body = &mut *self.body.borrow_mut();
            if !body.awaited && body.ahead.is_none() {
                body.ahead = body.payload.next().now_or_never().flatten();
            }
            if body.failed || matches!(body.ahead, Some(Err(_))) {
                return;
            }
        }
    }
}

impl Stream for Client {
    type Item = Result<Bytes, PayloadError>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        let body = &mut *self.body.borrow_mut();
        let polled = match body.ahead.take() {
            Some(piece) => Poll::Ready(Some(piece)),
            None => body.payload.poll_next_unpin(context),
        };
        body.awaited = polled.is_pending();
        body.failed |= matches!(polled, Poll::Ready(Some(Err(_))));
        polled
    }
}
