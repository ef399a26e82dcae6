//! Sending a request on to the upstream, and reading its answer.

use std::cell::Cell;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::time::{Duration, Instant};

use actix_codec::{Decoder, Encoder};
use actix_http::h1::{ClientCodec, ClientPayloadCodec, MessageType};
use actix_http::{RequestHead, RequestHeadType, ResponseHead};
use actix_web::HttpRequest;
use actix_web::body::BodySize;
use actix_web::http::header::{self, HeaderMap, HeaderValue};
use actix_web::http::{ConnectionType, Method, StatusCode, Version};
use actix_web::web::{Bytes, BytesMut};
use futures_util::{FutureExt, StreamExt};
use url::Url;

use super::client::Client;
use super::headers;
use super::pool::{self, Pool};
use super::wire::{Stage, Upload, Wire};
use crate::catalog::{RequestPath, Upstream};
use crate::platform::{Problem, Result};

/// Each `100 Continue` or `103 Early Hints` restarts the wait, so their number is bounded.
const MAX_INTERIM_ANSWERS: usize = 100;

pub struct Outgoing<'a> {
    pub pool: Rc<Pool>,
    pub upstream: &'a Upstream,
    pub path: RequestPath<'a>,
    pub request: &'a HttpRequest,
    pub headers: HeaderMap,
    pub header_timeout: Duration,
}

impl Outgoing<'_> {
    /// Tries another upstream if one cannot be reached, which is safe because nothing was sent.
    pub async fn send(&self, client: Option<Client>) -> Result<Answer> {
        let (size, mut upload) = client.map_or((BodySize::None, None), |client| self.body(client));
        // A WebSocket's frames wait for the 101. An upstream that refused it would read them as unmetered calls.
        let mut frames = upload.take_if(|_| size == BodySize::None);
        let repeatable = upload.is_none() && self.request.method().is_safe();
        let (mut unreachable, mut may_reuse) = (Vec::new(), true);
        while let Some(base) = self.upstream.pick(&unreachable) {
            let idle = may_reuse.then(|| self.pool.reuse(base)).flatten();
            let reused = idle.is_some();
            let mut wire = Wire::new(match idle {
                Some(socket) => socket,
                None => match Box::pin(self.pool.connect(base)).await {
                    Ok(socket) => socket,
                    Err(error) => {
                        note_failure(base, &error);
                        unreachable.push(base);
                        continue;
                    }
                },
            });
            let mut codec = self.pool.codec();
            let head = self.encode_head(base, size, frames.is_some(), &mut codec).map_err(|_| failed())?;
            wire.send(head, upload.take());
            let error = match self.read_head(&mut wire, &mut codec).await {
                Ok(head) if head.status != StatusCode::SWITCHING_PROTOCOLS => {
                    return Ok(Answer::new(head, wire, codec, self.pool.clone(), base));
                }
                Ok(head) if frames.is_some() => {
                    wire.send(BytesMut::new(), frames.take());
                    return Ok(Answer { head, rest: Rest::Frames(wire) });
                }
                Ok(_) => io::Error::other("it switched protocols unasked"),
                Err(error) => error,
            };
            match (wire.stage(), error.kind() == io::ErrorKind::TimedOut) {
                (Stage::BrokeOff, _) => {
                    return Err(Problem::new(400, "malformed_body", "the request's body broke off"));
                }
                (Stage::AwaitsClient, true) => {
                    return Err(Problem::new(408, "request_timeout", "the request's body stalled"));
                }
                // The upstream may have closed an idle connection just as it was taken up again.
                (_, false) if reused && repeatable => may_reuse = false,
                (_, too_slow) => {
                    note_failure(base, &error);
                    return Err(if too_slow { timed_out() } else { failed() });
                }
            }
        }
        Err(failed())
    }

    /// How the client's body is framed, and its pieces. Pieces without a size are a WebSocket's frames.
    fn body(&self, client: Client) -> (BodySize, Option<Upload>) {
        let (headers, mut pieces) = (self.request.headers(), client.peekable());
        let chunked = match self.request.version() {
            // HTTP/2 announces no body: there is one unless the stream has ended.
            Version::HTTP_2 => !matches!(Pin::new(&mut pieces).peek().now_or_never(), Some(None)),
            _ => headers.contains_key(header::TRANSFER_ENCODING),
        };
        let handshake = self.request.method() == Method::GET && headers::asks_for_websocket(headers);
        let size = match headers::declared_length(headers) {
            None | Some(0) if handshake && !chunked => BodySize::None,
            Some(0) => return (BodySize::Sized(0), None),
            Some(length) => BodySize::Sized(length),
            None if chunked => BodySize::Stream,
            None => return (BodySize::None, None),
        };
        (size, Some(Upload { pieces: pieces.boxed_local(), chunked: size == BodySize::Stream }))
    }

    fn encode_head(&self, base: &Url, size: BodySize, upgrade: bool, codec: &mut ClientCodec) -> io::Result<BytesMut> {
        let query = self.request.uri().query();
        let target = [
            base.path().trim_end_matches('/'),
            self.path.as_str(),
            query.map_or("", |_| "?"),
            query.unwrap_or_default(),
        ];
        let mut head = RequestHead::default();
        (head.method, head.headers) = (self.request.method().clone(), self.headers.clone());
        head.uri = target.concat().try_into().map_err(io::Error::other)?;
        head.headers.insert(header::HOST, base.authority().try_into().map_err(io::Error::other)?);
        if upgrade {
            head.headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
            head.set_connection_type(ConnectionType::Upgrade);
        }
        let mut output = BytesMut::new();
        codec.encode((RequestHeadType::Owned(head), size).into(), &mut output)?;
        Ok(output)
    }

    /// The final head. The time runs from the last piece of the upload, so a long one is not cut short.
    async fn read_head(&self, wire: &mut Wire, codec: &mut ClientCodec) -> io::Result<ResponseHead> {
        let mut interim = 0;
        while interim <= MAX_INTERIM_ANSWERS {
            match codec.decode(&mut wire.input).map_err(io::Error::other)? {
                Some(head) if matches!(head.status.as_u16(), 100 | 102..200) => interim += 1,
                Some(head) => return Ok(head),
                None if wire.read(self.header_timeout).await? => {}
                None => return Err(io::Error::other("it closed the connection")),
            }
        }
        Err(io::Error::other("it sent only interim answers"))
    }
}

/// Dropping it before its end closes the connection.
pub struct Answer {
    pub head: ResponseHead,
    rest: Rest,
}

enum Rest {
    Body {
        wire: Wire,
        codec: ClientPayloadCodec,
        pool: Rc<Pool>,
        origin: String,
    },
    /// A WebSocket's frames pass through unread.
    Frames(Wire),
    Nothing,
}

impl Answer {
    fn new(head: ResponseHead, wire: Wire, codec: ClientCodec, pool: Rc<Pool>, base: &Url) -> Self {
        let bodiless = codec.message_type() == MessageType::None;
        let rest = Rest::Body { wire, codec: codec.into_payload_codec(), pool, origin: pool::origin(base).into() };
        let mut answer = Self { head, rest };
        if bodiless {
            answer.finish();
        }
        answer
    }

    /// Fails if the body breaks off, or stays silent for `idle`.
    pub async fn next_piece(&mut self, idle: Duration) -> io::Result<Option<Bytes>> {
        let piece = match &mut self.rest {
            Rest::Nothing => None,
            Rest::Frames(wire) => {
                (!wire.input.is_empty() || wire.read(idle).await?).then(|| wire.input.split().freeze())
            }
            Rest::Body { wire, codec, .. } => loop {
                if let Some(piece) = codec.decode(&mut wire.input).map_err(io::Error::other)? {
                    break piece;
                }
                if !wire.read(idle).await? {
                    break codec.decode_eof(&mut wire.input).map_err(io::Error::other)?.flatten();
                }
            },
        };
        if piece.is_none() {
            self.finish();
        }
        Ok(piece)
    }

    fn finish(&mut self) {
        if let Rest::Body { wire, codec, pool, origin } = std::mem::replace(&mut self.rest, Rest::Nothing)
            && let Some(socket) = wire.into_socket().filter(|_| codec.keep_alive())
        {
            pool.keep(origin, socket);
        }
    }
}

/// Counts each failure, and logs one a second: an outage would otherwise flood the log.
fn note_failure(base: &Url, error: &io::Error) {
    thread_local!(static LOGGED_AT: Cell<Option<Instant>> = const { Cell::new(None) });
    metrics::counter!("tallygate_upstream_failures_total").increment(1);
    if LOGGED_AT.get().is_none_or(|at| at.elapsed() >= Duration::from_secs(1)) {
        LOGGED_AT.set(Some(Instant::now()));
        tracing::warn!(upstream = base.authority(), %error, "the upstream did not answer");
    }
}

fn failed() -> Problem {
    Problem::new(502, "upstream_unreachable", "the upstream did not answer; the call is not billed")
}

fn timed_out() -> Problem {
    Problem::new(504, "upstream_timeout", "the upstream took too long to answer; the call is not billed")
}
