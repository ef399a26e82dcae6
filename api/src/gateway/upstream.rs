//! Sending a request on to the upstream.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use actix_web::HttpRequest;
use actix_web::body::SizedStream;
use actix_web::http::header::{self, HeaderMap};
use actix_web::web::Payload;
use awc::error::SendRequestError;
use futures_util::{StreamExt, stream};
use tokio::time::Instant;
use url::Url;

use crate::catalog::{RequestPath, Upstream};
use crate::platform::{Problem, Result};

pub type Answer = awc::ClientResponse;

pub struct Outgoing<'a> {
    pub client: awc::Client,
    pub upstream: &'a Upstream,
    pub path: RequestPath<'a>,
    pub request: &'a HttpRequest,
    pub headers: HeaderMap,
    pub header_timeout: Duration,
}

/// The client's body, which outlives a connection that fails before any of it is read.
struct Upload {
    payload: RefCell<Payload>,
    progressed_at: Cell<Instant>,
    /// The last thing asked of the client is still to come, so a failure now is the client's.
    awaits_client: Cell<bool>,
}

impl Outgoing<'_> {
    pub fn url_at(&self, base: &Url) -> String {
        let query = self.request.uri().query();
        [base.as_str().trim_end_matches('/'), self.path.as_str(), query.map_or("", |_| "?"), query.unwrap_or_default()]
            .concat()
    }

    /// Tries another upstream if one cannot be reached, which is safe because nothing was sent.
    pub async fn send(&self, payload: Option<Payload>) -> Result<Answer> {
        let headers = self.request.headers();
        let length =
            headers.get(header::CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.trim().parse::<u64>().ok());
        let chunked = headers.contains_key(header::TRANSFER_ENCODING);
        let upload = payload.filter(|_| chunked || length.is_some()).map(|payload| {
            Rc::new(Upload {
                payload: payload.into(),
                progressed_at: Instant::now().into(),
                awaits_client: false.into(),
            })
        });
        let (mut unreachable, mut may_repeat) = (Vec::new(), upload.is_none() && self.request.method().is_safe());
        while let Some(base) = self.upstream.pick(&unreachable) {
            match self.send_to(base, upload.as_ref(), length.filter(|_| !chunked)).await {
                Ok(answer) => return Ok(answer),
                Err(_) if upload.as_ref().is_some_and(|upload| upload.awaits_client.get()) => {
                    return Err(Problem::new(400, "malformed_body", "the request's body broke off"));
                }
                Err(SendRequestError::Timeout) => return Err(timed_out()),
                // The upstream may have closed an idle connection just as it was taken up again.
                Err(
                    SendRequestError::Connect(awc::error::ConnectError::Disconnected)
                    | SendRequestError::Send(_)
                    | SendRequestError::Response(_),
                ) if may_repeat => {
                    may_repeat = false;
                }
                Err(SendRequestError::Connect(error)) if !matches!(error, awc::error::ConnectError::Disconnected) => {
                    note_failure(base, &error);
                    unreachable.push(base);
                }
                Err(error) => {
                    note_failure(base, &error);
                    break;
                }
            }
        }
        Err(failed())
    }

    async fn send_to(
        &self,
        base: &Url,
        upload: Option<&Rc<Upload>>,
        length: Option<u64>,
    ) -> Result<Answer, SendRequestError> {
        let mut request = self.client.request(self.request.method().clone(), self.url_at(base)).no_decompress();
        *request.headers_mut() = self.headers.clone();
        let Some(upload) = upload else {
            return tokio::time::timeout(self.header_timeout, request.send())
                .await
                .unwrap_or(Err(SendRequestError::Timeout));
        };
        let source = upload.clone();
        let body = stream::poll_fn(move |context| {
            let polled = source.payload.borrow_mut().poll_next_unpin(context);
            source.awaits_client.set(!matches!(polled, std::task::Poll::Ready(Some(Ok(_)) | None)));
            if polled.is_ready() {
                source.progressed_at.set(Instant::now());
            }
            polled
        });
        let mut sending = match length {
            Some(length) => request.send_body(SizedStream::new(length, body)),
            None => request.send_stream(body),
        };
        // The time runs from the last piece of the upload, so a long one is not cut short.
        upload.progressed_at.set(Instant::now());
        loop {
            match tokio::time::timeout_at(upload.progressed_at.get() + self.header_timeout, &mut sending).await {
                Ok(answer) => return answer,
                Err(_) if upload.progressed_at.get().elapsed() >= self.header_timeout => {
                    return Err(SendRequestError::Timeout);
                }
                Err(_) => {}
            }
        }
    }
}

/// Counts each failure, and logs one a second: an outage would otherwise flood the log.
pub fn note_failure(base: &Url, error: &dyn std::fmt::Display) {
    thread_local!(static LOGGED_AT: Cell<Option<Instant>> = const { Cell::new(None) });
    metrics::counter!("tallygate_upstream_failures_total").increment(1);
    if LOGGED_AT.get().is_none_or(|at| at.elapsed() >= Duration::from_secs(1)) {
        LOGGED_AT.set(Some(Instant::now()));
        tracing::warn!(upstream = base.authority(), %error, "the upstream did not answer");
    }
}

pub fn failed() -> Problem {
    Problem::new(502, "upstream_unreachable", "the upstream did not answer; the call is not billed")
}

pub fn timed_out() -> Problem {
    Problem::new(504, "upstream_timeout", "the upstream took too long to answer; the call is not billed")
}
