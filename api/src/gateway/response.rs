//! Passing the upstream's answer back.

use std::io;
use std::time::Duration;

use actix_web::body::{BodyStream, SizedStream};
use actix_web::http::header::{self, HeaderValue};
use actix_web::http::{ConnectionType, Method, StatusCode, Version};
use actix_web::web::Bytes;
use actix_web::{HttpRequest, HttpResponse};
use futures_util::{Stream, StreamExt, stream};

use super::client::Client;
use super::exchange::Exchange;
use super::headers;
use super::unread::WhileRead;
use super::upstream::Answer;

pub fn head(answer: &Answer) -> HttpResponse {
    let mut response = HttpResponse::new(answer.head.status);
    for (name, value) in headers::end_to_end(&answer.head.headers).filter(|(name, _)| *name != header::CONTENT_LENGTH) {
        response.headers_mut().append(name.clone(), value.clone());
    }
    response
}

pub fn stream(
    request: &HttpRequest,
    client: Client,
    answer: Answer,
    mut exchange: Exchange,
    idle: Duration,
) -> HttpResponse {
    let mut response = head(&answer);
    match answer.head.status {
        StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED => {
            return response.set_body(actix_web::body::None::new()).map_into_boxed_body();
        }
        StatusCode::SWITCHING_PROTOCOLS => {
            exchange.leave_flight();
            response.headers_mut().insert(header::UPGRADE, HeaderValue::from_static("websocket"));
            response.head_mut().set_connection_type(ConnectionType::Upgrade);
            return response.set_body(BodyStream::new(metered(answer, exchange, None, idle))).map_into_boxed_body();
        }
        _ => {}
    }
    let length = headers::declared_length(&answer.head.headers);
    let body = metered(answer, exchange, if request.method() == Method::HEAD { Some(0) } else { length }, idle);
    let body = body.take_until(client.left());
    if let Some(length) = length {
        return response.set_body(SizedStream::new(length, body)).map_into_boxed_body();
    }
    // HTTP/1.0 has no chunks, and actix writes none once a client has asked for a WebSocket.
    if request.version() < Version::HTTP_11 || headers::asks_for_websocket(request.headers()) {
        response.head_mut().no_chunking(true);
        response.head_mut().set_connection_type(ConnectionType::Close);
    }
    response.set_body(BodyStream::new(body)).map_into_boxed_body()
}

/// Paces the answer's body, and ends the exchange with the last of it.
fn metered(
    answer: Answer,
    exchange: Exchange,
    length: Option<u64>,
    idle: Duration,
) -> impl Stream<Item = io::Result<Bytes>> {
    let start = (answer, Some(exchange).filter(|_| length != Some(0)), Bytes::new(), length);
    let body = stream::try_unfold(start, move |(mut answer, mut exchange, mut pending, mut left)| async move {
        while pending.is_empty() {
            match answer.next_piece(idle).await {
                Ok(Some(piece)) => pending = piece,
                Ok(None) => return Ok(None),
                Err(error) => {
                    // An error closes the client's connection at once, so first let what did arrive be written.
                    tokio::task::yield_now().await;
                    return Err(error);
                }
            }
        }
        let mut size = pending.len();
        if let Some((exchange, step)) = exchange.as_ref().and_then(|exchange| Some((exchange, exchange.pace_step()?))) {
            size = size.min(step);
            exchange.pace(size).await;
        }
        left = left.map(|left| left.saturating_sub(size as u64));
        // Before the client has its last byte, so that its next call finds the slot free.
        if left == Some(0) {
            exchange = None;
        }
        Ok(Some((pending.split_to(size), (answer, exchange, pending, left))))
    });
    WhileRead::new(body, idle)
}
