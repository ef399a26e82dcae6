//! Which headers cross the gateway, and which it adds.

use std::collections::BTreeMap;
use std::net::IpAddr;

use actix_web::HttpRequest;
use actix_web::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use quota_engine::{MAX_QUANTITY, Name, REQUESTS, check_name};

use crate::admission::{self, Decision, TENANT_HEADER};
use crate::platform::peer::{self, Proxies};

const USAGE: HeaderName = HeaderName::from_static("x-tallygate-usage");
const HOLD: HeaderName = HeaderName::from_static("x-tallygate-hold");
const REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");
const MAX_METERS_REPORTED: usize = 32;

/// The tokens of `Connection`, on however many lines.
fn connection_options(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    headers
        .get_all(header::CONNECTION)
        .filter_map(|line| line.to_str().ok())
        .flat_map(|line| line.split(','))
        .map(str::trim)
}

pub fn asks_for_websocket(headers: &HeaderMap) -> bool {
    headers.get_all(header::UPGRADE).any(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))
        && connection_options(headers).any(|option| option.eq_ignore_ascii_case("upgrade"))
}

/// `Content-Length`, unless chunks overrule it.
pub fn declared_length(headers: &HeaderMap) -> Option<u64> {
    let declared = headers.get(header::CONTENT_LENGTH).filter(|_| !headers.contains_key(header::TRANSFER_ENCODING));
    declared?.to_str().ok()?.trim().parse().ok()
}

/// Many servers read `_` in a name as `-`, so both spellings count.
fn has_prefix(name: &HeaderName, prefix: &str) -> bool {
    let dashed = name.as_str().bytes().map(|byte| if byte == b'_' { b'-' } else { byte });
    dashed.take(prefix.len()).eq(prefix.bytes())
}

/// The headers that are meant for the far end: none about this hop, and none of Tallygate's own.
pub fn end_to_end(headers: &HeaderMap) -> impl Iterator<Item = (&HeaderName, &HeaderValue)> {
    let named: smallvec::SmallVec<[&str; 2]> = connection_options(headers).collect();
    headers.iter().filter(move |(name, _)| {
        let hop = matches!(
            name.as_str(),
            "connection"
                | "keep-alive"
                | "proxy-connection"
                | "proxy-authenticate"
                | "proxy-authorization"
                | "te"
                | "trailer"
                | "transfer-encoding"
                | "upgrade"
                | "expect"
        );
        !hop && !has_prefix(name, "x-tallygate-")
            && !named.iter().any(|option| option.eq_ignore_ascii_case(name.as_str()))
    })
}

pub fn for_upstream(request: &HttpRequest, proxies: &Proxies, client: Option<IpAddr>) -> HeaderMap {
    let trusted = proxies.trusts_peer(request);
    let mut headers = HeaderMap::with_capacity(request.headers().len() + 6);
    for (name, value) in end_to_end(request.headers()) {
        let about_origin =
            has_prefix(name, "x-forwarded-") || has_prefix(name, "x-real-ip") || name == header::FORWARDED;
        // Some frameworks would serve the method or path that these name, in place of what was priced.
        let reroutes = ["x-original-url", "x-rewrite-url", "x-http-method", "x-method-override"]
            .iter()
            .any(|known| has_prefix(name, known));
        if name != header::HOST && name != header::CONTENT_LENGTH && !reroutes && (trusted || !about_origin) {
            headers.append(name.clone(), value.clone());
        }
    }
    let address = |address: Option<IpAddr>| address.map(|address| address.to_string()).unwrap_or_default();
    let mut hops: Vec<_> =
        headers.get_all(header::X_FORWARDED_FOR).filter_map(|line| line.to_str().ok()).map(String::from).collect();
    hops.push(address(peer::peer(request)));
    let scheme = if request.app_config().secure() { "https" } else { "http" };
    for (name, value, replaces) in [
        (header::X_FORWARDED_FOR, &*hops.join(", "), true),
        (REAL_IP, &address(client), true),
        (header::X_FORWARDED_HOST, peer::host(request), false),
        (header::X_FORWARDED_PROTO, scheme, false),
    ] {
        if let Ok(value) = HeaderValue::from_str(value)
            && (replaces || !headers.contains_key(&name))
        {
            headers.insert(name, value);
        }
    }
    // HTTP/2 may send each cookie on a line of its own, which HTTP/1.1 does not allow.
    if headers.get_all(header::COOKIE).len() > 1 {
        let cookies: Vec<_> = headers.get_all(header::COOKIE).map(HeaderValue::as_bytes).collect();
        let joined = HeaderValue::from_bytes(&cookies.join(&b"; "[..])).expect("the parts are valid header values");
        headers.insert(header::COOKIE, joined);
    }
    headers
}

/// Puts the caller's identity in place of its key.
pub fn identify(headers: &mut HeaderMap, decision: &Decision) {
    let route = decision.facts.route.as_deref();
    admission::withhold_keys(headers, Some(decision));
    if decision.tenant().is_some() {
        headers.insert(TENANT_HEADER, admission::tenant_header(decision));
    }
    let stored_hold = decision.verdict.hold.filter(|_| route.is_some_and(|route| !route.reserve.is_empty()));
    if let Some(id) = stored_hold.and_then(|id| admission::show_hold_id(id).try_into().ok()) {
        headers.insert(HOLD, id);
    }
}

/// What the upstream says that the call used.
#[derive(Debug, PartialEq)]
pub enum Reported {
    Nothing,
    /// The upstream will settle the hold itself.
    Pending,
    Amounts(BTreeMap<Name, u64>),
}

/// Reads `X-Tallygate-Usage: points=42, tokens=900`. A malformed item is logged, and the others still count.
pub fn reported_usage(headers: &HeaderMap) -> Reported {
    let mut amounts = BTreeMap::new();
    for line in headers.get_all(USAGE).map(|line| String::from_utf8_lossy(line.as_bytes())) {
        for item in line.split([',', ';']).map(str::trim).filter(|item| !item.is_empty()) {
            if item.eq_ignore_ascii_case("pending") {
                return Reported::Pending;
            }
            let parsed = item
                .split_once('=')
                .and_then(|(meter, amount)| Some((meter.trim(), amount.trim().parse::<u64>().ok()?)));
            let usable = |&(meter, amount): &(&str, u64)| {
                meter != REQUESTS && check_name("", meter).is_ok() && amount <= MAX_QUANTITY
            };
            match parsed.filter(usable).filter(|_| amounts.len() < MAX_METERS_REPORTED) {
                Some((meter, amount)) => drop(amounts.insert(meter.into(), amount)),
                None => tracing::warn!(?item, "ignoring an item of X-Tallygate-Usage; write it as meter=whole number"),
            }
        }
    }
    if amounts.is_empty() { Reported::Nothing } else { Reported::Amounts(amounts) }
}
