//! Passing the upstream's answer back.

use std::error::Error;

use actix_web::HttpResponse;
use actix_web::body::{BodyStream, SizedStream};
use actix_web::http::StatusCode;
use actix_web::http::header::{self, HeaderMap};
use actix_web::web::Bytes;
use futures_util::{Stream, StreamExt, stream};
use quota_engine::Span;

use super::exchange::Exchange;
use super::headers;
use super::upstream::{self, Answer};
use crate::platform::Result;

/// A preflight is not metered, so it may not carry a real answer out.
const MAX_PREFLIGHT_BODY: usize = 4096;

pub type Failure = Box<dyn Error>;

pub fn head(status: StatusCode, headers: &HeaderMap) -> HttpResponse {
    let mut response = HttpResponse::new(status);
    for (name, value) in headers::end_to_end(headers) {
        response.headers_mut().append(name.clone(), value.clone());
    }
    response
}

pub async fn preflight(mut answer: Answer) -> Result<HttpResponse> {
    // Read to the end, so that the connection can be used again.
    answer.body().limit(MAX_PREFLIGHT_BODY).await.map_err(|_| upstream::failed())?;
    Ok(head(answer.status(), answer.headers()))
}

pub fn stream(answer: Answer, bodiless: bool, exchange: Exchange, idle: Span) -> HttpResponse {
    let response = head(answer.status(), answer.headers());
    if matches!(answer.status(), StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED) {
        return response.set_body(actix_web::body::None::new()).map_into_boxed_body();
    }
    let declared =
        answer.headers().get(header::CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.trim().parse().ok());
    let length = declared.filter(|_| !answer.headers().contains_key(header::TRANSFER_ENCODING));
    let chunks = stream::unfold(answer, move |mut answer| async move {
        let chunk = match tokio::time::timeout(idle.into(), answer.next()).await {
            Ok(chunk) => chunk?.map_err(Failure::from),
            Err(silent) => Err(silent.into()),
        };
        Some((chunk, answer))
    });
    let body = metered(chunks, exchange, if bodiless { Some(0) } else { length });
    match length {
        Some(length) => response.set_body(SizedStream::new(length, body)).map_into_boxed_body(),
        None => response.set_body(BodyStream::new(body)).map_into_boxed_body(),
    }
}

/// Paces `chunks`, and ends the exchange with the last of them.
pub fn metered(
    chunks: impl Stream<Item = Result<Bytes, Failure>>,
    exchange: Exchange,
    length: Option<u64>,
) -> impl Stream<Item = Result<Bytes, Failure>> {
    let start = (Box::pin(chunks), Some(exchange).filter(|_| length != Some(0)), Bytes::new(), length);
    stream::try_unfold(start, async |(mut chunks, mut exchange, mut pending, mut left)| {
        while pending.is_empty() {
            match chunks.next().await {
                Some(chunk) => pending = chunk?,
                None => return Ok(None),
            }
        }
        let mut size = pending.len();
        if let Some((exchange, step)) = exchange.as_ref().and_then(|exchange| Some((exchange, exchange.pace_step()?))) {
            size = size.min(step);
            exchange.pace(size).await?;
        }
        left = left.map(|left| left.saturating_sub(size as u64));
        // Before the client has its last byte, so that its next call finds the slot free.
        if left == Some(0) {
            exchange = None;
        }
        Ok(Some((pending.split_to(size), (chunks, exchange, pending, left))))
    })
}
