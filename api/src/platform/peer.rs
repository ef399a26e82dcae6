//! Who is really calling, when proxies stand in between.

use std::net::{IpAddr, SocketAddr};
use std::sync::Once;

use actix_web::HttpRequest;
use actix_web::http::header::{self, HeaderMap};
use ipnet::IpNet;

pub struct Proxies {
    trusted: Vec<IpNet>,
    warned: Once,
}

impl Proxies {
    pub fn new(trusted: Vec<IpNet>) -> Self {
        Self { trusted, warned: Once::new() }
    }

    pub fn trusts_peer(&self, request: &HttpRequest) -> bool {
        peer(request).is_some_and(|peer| self.trusts(peer))
    }

    /// The peer or, if that is a trusted proxy, the address that it reports.
    pub fn client(&self, request: &HttpRequest) -> Option<IpAddr> {
        let peer = peer(request)?;
        if self.trusts(peer) {
            return Some(self.reported(request.headers()).unwrap_or(peer));
        }
        self.note_untrusted(request);
        Some(peer)
    }

    /// Says once why forwarding headers have no effect.
    pub fn note_untrusted(&self, request: &HttpRequest) {
        let forwards = || request.headers().keys().any(|name| name.as_str().starts_with("x-forwarded-"));
        if let Some(peer) = peer(request).filter(|_| !self.warned.is_completed() && forwards()) {
            self.warned.call_once(|| {
                tracing::warn!(%peer, "ignoring X-Forwarded headers; if this peer is your proxy, name it in --trusted-proxy");
            });
        }
    }

    /// The nearest hop in `X-Forwarded-For` that is not a trusted proxy. Anything before it is the client's own claim.
    pub fn reported(&self, headers: &HeaderMap) -> Option<IpAddr> {
        let lines: Vec<_> = headers.get_all(header::X_FORWARDED_FOR).collect();
        let hops = lines.iter().rev().flat_map(|line| line.as_bytes().rsplit(|&byte| byte == b','));
        let mut nearest = None;
        for hop in hops.map_while(|hop| address(str::from_utf8(hop).ok()?)) {
            nearest = Some(hop);
            if !self.trusts(hop) {
                break;
            }
        }
        nearest
    }

    fn trusts(&self, address: IpAddr) -> bool {
        self.trusted.iter().any(|range| range.contains(&address))
    }
}

pub fn peer(request: &HttpRequest) -> Option<IpAddr> {
    request.peer_addr().map(|peer| peer.ip().to_canonical())
}

/// An address as proxies write it: perhaps with a port, perhaps in brackets.
pub fn address(text: &str) -> Option<IpAddr> {
    let text = text.trim();
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    let parsed = bare.parse().or_else(|_| text.parse::<SocketAddr>().map(|socket| socket.ip()));
    parsed.ok().map(|address: IpAddr| address.to_canonical())
}

/// The host that the request names, perhaps with a port.
pub fn host(request: &HttpRequest) -> &str {
    let named = request.uri().authority().map(|authority| authority.as_str());
    named.or_else(|| request.headers().get(header::HOST)?.to_str().ok()).unwrap_or_default()
}
