//! Reading requests: bounded bodies, and errors that name the field at fault.

use std::future::{Ready, ready};
use std::time::Duration;

use actix_web::dev::Payload;
use actix_web::web::{Bytes, BytesMut};
use actix_web::{FromRequest, HttpRequest};
use chrono_tz::Tz;
use futures_util::StreamExt;
use ipnet::IpNet;
use quota_engine::Invalid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Problem, Result};

pub const MAX_BODY: usize = 1 << 20;
pub const MAX_IMPORT_BODY: usize = 32 << 20;
/// A sender that is silent for this long only holds a connection.
const BODY_SILENCE: Duration = Duration::from_secs(30);

/// Reads the body, whatever its declared type. An empty one stands for `{}`.
pub async fn body(payload: &mut Payload, limit: usize) -> Result<Bytes> {
    let mut body = Bytes::new();
    loop {
        let chunk = match tokio::time::timeout(BODY_SILENCE, payload.next()).await {
            Ok(Some(Ok(chunk))) => chunk,
            Ok(None) if body.is_empty() => return Ok(Bytes::from_static(b"{}")),
            Ok(None) => return Ok(body),
            Ok(Some(Err(error))) => return Err(Problem::new(400, "malformed_body", error.to_string())),
            Err(_) => return Err(Problem::new(408, "body_timeout", "the body stopped arriving")),
        };
        if body.len() + chunk.len() > limit {
            return Err(Problem::new(413, "body_too_large", format!("the body may have at most {limit} bytes")));
        }
        body = if body.is_empty() {
            chunk
        } else {
            let mut joined = BytesMut::from(body);
            joined.extend_from_slice(&chunk);
            joined.freeze()
        };
    }
}

pub fn json<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let malformed = |error: &dyn std::fmt::Display| {
        Problem::new(400, "malformed_json", format!("the body is not valid JSON: {error}"))
    };
    // serde would also read an array as a struct, field by field.
    if !body.trim_ascii_start().starts_with(b"{") {
        return Err(malformed(&"it must be an object"));
    }
    // Tracking the path costs time, so only a body that failed is read that way.
    serde_json::from_slice(body).map_err(|plain| {
        match serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_slice(body)) {
            Err(error) if plain.is_data() => field_problem(&error),
            _ => malformed(&plain),
        }
    })
}

/// Reads a JSON body of ordinary size.
pub async fn read<T: DeserializeOwned>(payload: actix_web::web::Payload) -> Result<T> {
    json(&body(&mut payload.into_inner(), MAX_BODY).await?)
}

pub fn from_value<T: DeserializeOwned>(value: Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| field_problem(&error))
}

/// `current` with the top-level fields of `changes` in place of its own. A null puts a field back to its default.
pub fn overlay<T: Serialize + DeserializeOwned>(current: &T, changes: &Map<String, Value>) -> Result<T> {
    let mut merged: Map<String, Value> = from_value(serde_json::to_value(current).map_err(Problem::internal)?)?;
    for (field, value) in changes {
        if !value.is_null() || merged.shift_remove(field).is_none() {
            merged.insert(field.clone(), value.clone());
        }
    }
    from_value(merged.into())
}

fn field_problem(error: &serde_path_to_error::Error<impl std::fmt::Display>) -> Problem {
    let message = error.inner().to_string();
    let reason = message.rsplit_once(" at line ").map_or(message.as_str(), |(reason, _)| reason);
    let missing = reason.strip_prefix("missing field `").and_then(|rest| rest.strip_suffix('`'));
    match (error.path().to_string().as_str(), missing) {
        (".", Some(field)) => Problem::invalid(field, "is required"),
        (parent, Some(field)) => Problem::invalid(format!("{parent}.{field}"), "is required"),
        (".", None) => Problem::invalid("body", reason),
        (field, None) => Problem::invalid(field, reason.replace("expected u64", "expected a whole number, 0 or more")),
    }
}

/// The query string, typed.
pub struct Query<T>(pub T);

impl<T: DeserializeOwned> FromRequest for Query<T> {
    type Error = Problem;
    type Future = Ready<Result<Self>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let pairs = url::form_urlencoded::parse(request.query_string().as_bytes());
        let parsed = serde_path_to_error::deserialize(serde_urlencoded::Deserializer::new(pairs));
        ready(parsed.map(Self).map_err(|error| field_problem(&error)))
    }
}

/// Checks text that is shown to people or stored in a column of its own.
pub fn check_text(field: &str, text: &str, max_chars: usize) -> Result<(), Invalid> {
    let valid = !text.is_empty() && text.chars().count() <= max_chars && !text.contains(char::is_control);
    Invalid::unless(valid, field, format_args!("must be 1 to {max_chars} characters, with no control characters"))
}

pub fn check_count(field: &str, count: usize, most: usize) -> Result<(), Invalid> {
    Invalid::unless(count <= most, field, format_args!("may hold at most {most}, not {count}"))
}

/// A time zone, by its name in any letter case.
pub fn zone(name: &str) -> Result<Tz, Invalid> {
    let any_case = || chrono_tz::TZ_VARIANTS.into_iter().find(|zone| zone.name().eq_ignore_ascii_case(name));
    let unknown = || Invalid::new("timezone", format!("`{name}` is not an IANA time zone such as Europe/Berlin"));
    name.parse().ok().or_else(any_case).ok_or_else(unknown)
}

/// A CIDR range, or one address.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(try_from = "String")]
#[schema(value_type = String, example = "192.0.2.0/24")]
pub struct Network(pub IpNet);

impl TryFrom<String> for Network {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        super::config::network(&text).map(Self)
    }
}

/// The `Idempotency-Key` header, quoted or bare.
pub fn idempotency_key(request: &HttpRequest) -> Result<Option<&[u8]>> {
    let Some(value) = request.headers().get("idempotency-key") else { return Ok(None) };
    let value = value.as_bytes();
    let key = value.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\"")).unwrap_or(value);
    Invalid::unless((1..=255).contains(&key.len()), "Idempotency-Key", "must have 1 to 255 characters")?;
    Ok(Some(key))
}

/// The body of a request that takes none.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NoFields {}

/// Checks an id that the caller chooses. It must survive a URL's path and a header.
pub fn check_id(field: &str, id: &str) -> Result<(), Invalid> {
    check_text(field, id, 255)?;
    // A path's bytes that are not UTF-8 all decode to this character, so different ids would name one object.
    Invalid::unless(!id.contains(char::REPLACEMENT_CHARACTER), field, "must be UTF-8")?;
    Invalid::unless(
        id.trim() == id && !matches!(id, "." | ".." | "-"),
        field,
        "must not be `.`, `..` or `-`, or start or end with a space",
    )
}
