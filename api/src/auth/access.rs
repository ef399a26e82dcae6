use std::future::{Ready, ready};

use actix_web::dev::Payload;
use actix_web::http::header::{self, HeaderMap};
use actix_web::{FromRequest, HttpRequest};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Tokens;
use crate::platform::{Problem, Result, ids, service};

/// `admin` may do anything in its product, `viewer` may read, and `checker` may check, end holds and push load.
/// `metrics` reads `/metrics` and nothing else; only the root token makes one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Admin,
    Viewer,
    Checker,
    Metrics,
}

/// What a token gives.
#[derive(Debug, Clone, Copy)]
pub struct Access {
    pub product: i64,
    pub role: Role,
    /// `None` for the root token.
    pub token: Option<i64>,
}

impl Access {
    /// The access of the request's bearer token, which must have one of `roles`.
    pub fn of(request: &HttpRequest, roles: &[Role]) -> Result<Self> {
        Self::of_token(request, bearer(request.headers()), roles)
    }

    pub fn of_token(request: &HttpRequest, token: Option<&str>, roles: &[Role]) -> Result<Self> {
        let unauthorized = |detail| Problem::new(401, "unauthorized", detail);
        let token = token.ok_or_else(|| unauthorized("send a token as `Authorization: Bearer TOKEN`"))?;
        let access =
            service::<Tokens>(request).find(token).ok_or_else(|| unauthorized("the token is unknown or revoked"))?;
        if roles.contains(&access.role) {
            Ok(access)
        } else {
            Err(Problem::forbidden("the token's role does not allow this"))
        }
    }

    pub fn is_root(self) -> bool {
        self.token.is_none()
    }

    pub fn require_root(self, to: &str) -> Result<()> {
        if self.is_root() { Ok(()) } else { Err(Problem::forbidden(format!("only the root token may {to}"))) }
    }

    pub(super) fn actor(self) -> String {
        self.token.map_or_else(|| "root".into(), |id| ids::TOKEN.show(id))
    }
}

pub fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

macro_rules! extractor {
    ($(#[$doc:meta])* $name:ident: $($role:ident),+) => {
        $(#[$doc])*
        pub struct $name(pub Access);

        impl FromRequest for $name {
            type Error = Problem;
            type Future = Ready<Result<Self>>;

            fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
                ready(Access::of(request, &[$(Role::$role),+]).map(Self))
            }
        }
    };
}

extractor! {
    /// A token that may read its product.
    Viewer: Admin, Viewer
}
extractor! {
    /// A token that may decide calls.
    Checker: Admin, Checker
}
