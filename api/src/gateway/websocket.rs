//! WebSocket: the handshake is metered as one call, and the frames pass through unread.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Instant;

use actix_web::body::BodyStream;
use actix_web::http::header::{self, HeaderValue};
use actix_web::http::{ConnectionType, Method, StatusCode};
use actix_web::web::{BytesMut, Payload};
use actix_web::{HttpRequest, HttpResponse, ResponseError};
use awc::error::{SendRequestError, WsClientError};
use futures_util::{FutureExt, StreamExt, stream};
use quota_engine::Span;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::exchange::Exchange;
use super::headers;
use super::response::{self, Failure};
use super::upstream::{self, Outgoing};
use crate::platform::problem::Problem;

const READ_BYTES: usize = 16 << 10;

pub fn is_handshake(request: &HttpRequest) -> bool {
    let headers = request.headers();
    headers.get(header::UPGRADE).is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))
        && headers::connection_options(headers).any(|option| option.eq_ignore_ascii_case("upgrade"))
        && headers.contains_key(header::SEC_WEBSOCKET_KEY)
        && request.method() == Method::GET
}

type Socket = actix_codec::Framed<awc::BoxedSocket, awc::ws::Codec>;

async fn connect(outgoing: &Outgoing<'_>) -> Result<(awc::ClientResponse, Socket), Problem> {
    let mut unreachable = Vec::new();
    while let Some(base) = outgoing.upstream.pick(&unreachable) {
        let mut request = outgoing.client.ws(outgoing.url_at(base));
        for (name, value) in outgoing.headers.iter().filter(|(name, _)| **name != header::SEC_WEBSOCKET_KEY) {
            request = request.header(name.clone(), value.clone());
        }
        match tokio::time::timeout(outgoing.header_timeout, request.connect())
            .await
            .map_err(|_| upstream::timed_out())?
        {
            Ok(connected) => return Ok(connected),
            Err(WsClientError::InvalidResponseStatus(status))
                if status.is_client_error() || status.is_server_error() =>
            {
                return Err(Problem::new(status.as_u16(), "upgrade_refused", "the upstream refused the WebSocket"));
            }
            Err(error) => {
                upstream::note_failure(base, &error);
                if !matches!(error, WsClientError::SendRequest(SendRequestError::Connect(_))) {
                    break;
                }
                unreachable.push(base);
            }
        }
    }
    Err(upstream::failed())
}

pub async fn tunnel(
    outgoing: Outgoing<'_>,
    mut payload: Payload,
    mut exchange: Exchange,
    started: Instant,
    idle: Span,
) -> HttpResponse {
    let (answer, socket) = match connect(&outgoing).await {
        Ok(connected) => connected,
        Err(problem) => {
            exchange.failed(&problem, started.elapsed()).await;
            return problem.error_response();
        }
    };
    exchange.answered(answer.status(), answer.headers(), started.elapsed()).await;
    exchange.leave_flight();

    let parts = socket.into_parts();
    let (reader, mut writer) = tokio::io::split(parts.io);
    let active_at = Rc::new(Cell::new(Instant::now()));
    let noted = active_at.clone();
    // A task of its own, so that a client which is not reading can still write. It ends when the payload does.
    let upload = actix_web::rt::spawn(async move {
        while let Some(Ok(chunk)) = payload.next().await {
            noted.set(Instant::now());
            if writer.write_all(&chunk).await.and(writer.flush().await).is_err() {
                break;
            }
        }
    });
    let download = stream::try_unfold((reader, parts.read_buf), move |(mut reader, mut buffer): (_, BytesMut)| {
        let active_at = active_at.clone();
        async move {
            while buffer.is_empty() {
                buffer.reserve(READ_BYTES);
                let left = std::time::Duration::from(idle)
                    .checked_sub(active_at.get().elapsed())
                    .ok_or("the socket is idle")?;
                if let Ok(read) = tokio::time::timeout(left, reader.read_buf(&mut buffer)).await
                    && read? == 0
                {
                    return Ok::<_, Failure>(None);
                }
            }
            active_at.set(Instant::now());
            Ok(Some((buffer.split().freeze(), (reader, buffer))))
        }
    });

    let mut response = response::head(StatusCode::SWITCHING_PROTOCOLS, answer.headers());
    let key = outgoing.request.headers().get(header::SEC_WEBSOCKET_KEY).map_or(&[][..], HeaderValue::as_bytes);
    let accept = HeaderValue::from_bytes(&actix_http::ws::hash_key(key)).expect("base64 is a valid header value");
    response.headers_mut().insert(header::SEC_WEBSOCKET_ACCEPT, accept);
    response.headers_mut().insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    response.head_mut().set_connection_type(ConnectionType::Upgrade);
    let body = response::metered(download.take_until(upload.map(drop)), exchange, None);
    response.set_body(BodyStream::new(body)).map_into_boxed_body()
}
