//! Errors: RFC 9457 problems for callers, and plain messages for a start that fails.

use std::fmt::Display;

use actix_web::http::{StatusCode, header};
use actix_web::{HttpResponse, ResponseError};
use quota_engine::{Invalid, Unavailable};
use sea_orm::{DbErr, RuntimeErr};
use serde::Serialize;
use utoipa::ToSchema;

pub const PROBLEM_JSON: &str = "application/problem+json";

pub type Result<T, E = Problem> = std::result::Result<T, E>;

/// An error, as RFC 9457 describes it.
#[derive(Debug, Clone, Serialize, ToSchema, thiserror::Error)]
#[error("{detail}")]
#[schema(example = json!({"type": "about:blank", "title": "Unprocessable Entity", "status": 422, "code": "invalid_field",
    "detail": "limits[0].period: `0s` is outside the range of 1ms to 3660d", "field": "limits[0].period"}))]
pub struct Problem {
    #[serde(rename = "type")]
    kind: &'static str,
    title: &'static str,
    pub status: u16,
    /// Stable, for programs.
    pub code: &'static str,
    /// For people.
    pub detail: String,
    /// The field at fault.
    #[serde(skip_serializing_if = "Option::is_none")]
    field: Option<String>,
}

impl Problem {
    pub fn new(status: u16, code: &'static str, detail: impl Into<String>) -> Self {
        let title = status_code(status).canonical_reason().unwrap_or("Refused");
        Self { kind: "about:blank", title, status, code, detail: detail.into(), field: None }
    }

    pub fn invalid(field: impl Into<String>, reason: impl Into<String>) -> Self {
        Invalid::new(field, reason).into()
    }

    pub fn not_found(kind: &str, id: impl Display) -> Self {
        Self::new(404, "not_found", format!("there is no {kind} `{id}`"))
    }

    pub fn conflict(detail: impl Into<String>) -> Self {
        Self::new(409, "conflict", detail)
    }

    pub fn forbidden(detail: impl Into<String>) -> Self {
        Self::new(403, "forbidden", detail)
    }

    pub fn key_reused() -> Self {
        Self::new(422, "idempotency_key_reused", "this Idempotency-Key was used for a different request")
    }

    /// The cause goes to the log, not to the caller.
    pub fn internal(cause: impl Display) -> Self {
        tracing::error!(%cause, "internal error");
        Self::new(500, "internal_error", "something went wrong; the server's log has the cause")
    }
}

pub fn status_code(status: u16) -> StatusCode {
    StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
}

impl ResponseError for Problem {
    fn status_code(&self) -> StatusCode {
        status_code(self.status)
    }

    fn error_response(&self) -> HttpResponse {
        let mut response = HttpResponse::build(self.status_code());
        match self.status {
            401 => response.insert_header((header::WWW_AUTHENTICATE, "Bearer")),
            429 | 503 => response.insert_header((header::RETRY_AFTER, "1")),
            _ => &mut response,
        };
        response.content_type(PROBLEM_JSON).json(self)
    }
}

impl From<Invalid> for Problem {
    fn from(invalid: Invalid) -> Self {
        Self { field: Some(invalid.field.clone()), ..Self::new(422, "invalid_field", invalid.to_string()) }
    }
}

impl From<Unavailable> for Problem {
    fn from(_: Unavailable) -> Self {
        Self::new(503, "store_unavailable", "the limit store is not available; nothing was changed")
    }
}

impl From<DbErr> for Problem {
    fn from(error: DbErr) -> Self {
        if !is_outage(&error) {
            return Self::internal(error);
        }
        tracing::warn!(%error, "the database is not available");
        Self::new(503, "store_unavailable", "the database is not available")
    }
}

fn is_outage(error: &DbErr) -> bool {
    match error {
        DbErr::ConnectionAcquire(_) | DbErr::Conn(_) => true,
        DbErr::Exec(RuntimeErr::SqlxError(cause)) | DbErr::Query(RuntimeErr::SqlxError(cause)) => match &**cause {
            sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut => true,
            // PostgreSQL: connection, resources, shutdown. SQLite: busy, full.
            sqlx::Error::Database(cause) => cause.code().is_some_and(|code| {
                matches!(&*code, "5" | "13") || (code.len() == 5 && matches!(&code[..2], "08" | "53" | "57"))
            }),
            _ => false,
        },
        _ => false,
    }
}

/// Why the program cannot go on.
#[derive(Debug)]
pub struct Fatal(pub String);

impl Fatal {
    pub fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }

    /// For `map_err`: says what was being done.
    pub fn while_<E: Display>(doing: impl Display) -> impl FnOnce(E) -> Self {
        move |error| Self(format!("cannot {doing}: {error}"))
    }
}

impl<E: std::error::Error> From<E> for Fatal {
    fn from(error: E) -> Self {
        Self(error.to_string())
    }
}
