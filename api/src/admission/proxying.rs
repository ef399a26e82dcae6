//! What the gateway and forward-auth both do to a call besides deciding it.

use std::net::IpAddr;

use actix_web::http::header::{AUTHORIZATION, HeaderMap, HeaderName};

use super::{Admission, Decision};
use crate::auth::bearer;
use crate::catalog::{Auth, Catalog};

pub(super) const API_KEY: HeaderName = HeaderName::from_static("x-api-key");

impl Admission {
    /// A preflight is not decided, so it is checked against the blocks with this.
    pub fn blocks(&self, catalog: &Catalog, address: Option<IpAddr>) -> bool {
        address.is_some_and(|address| catalog.blocks.until(address, self.core.clock.now()).is_some())
    }
}

/// Removes API keys from the headers of a call that was allowed, or of a preflight. A JWT stays, since the upstream
/// may read its claims, and so does the upstream's own `Authorization` beside an `X-API-Key`.
pub fn withhold_keys(headers: &mut HeaderMap, decision: Option<&Decision>) {
    let facts = decision.map(|decision| &decision.facts);
    if facts.and_then(|facts| facts.route.as_ref()).is_some_and(|route| route.auth == Auth::None) {
        return;
    }
    let by_jwt = facts.and_then(|facts| facts.caller.as_ref()).is_some_and(|caller| caller.by_jwt);
    let api_key = headers.remove(API_KEY).next().filter(|key| !key.is_empty());
    let is_key = |token: &str| token.starts_with("tg_") || api_key.as_ref().map_or(!by_jwt, |key| key == token);
    if bearer(headers).is_some_and(is_key) {
        headers.remove(AUTHORIZATION);
    }
}
