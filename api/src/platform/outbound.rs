//! Calls to URLs that a product's admin sets, and where they may not go.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use actix_tls::connect::rustls_0_23::{TlsConnector, native_roots_cert_store};
use actix_tls::connect::{ConnectError, ConnectInfo, Connection};
use actix_web::dev::{Service, fn_service};
use actix_web::http::{Uri, Version};
use foldhash::HashMap;
use ipnet::IpNet;
use quota_engine::Invalid;
use rustls::{ClientConfig, RootCertStore};
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use url::Url;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Servers commonly close idle connections after 5 s, and a call on one that is closing fails.
pub const KEEP_IDLE: Duration = Duration::from_secs(4);

pub type Socket = awc::BoxedSocket;

/// Trusts the system's certificates, or those in `SSL_CERT_FILE` and `SSL_CERT_DIR`.
static TLS: LazyLock<Arc<ClientConfig>> = LazyLock::new(|| {
    let roots = native_roots_cert_store().unwrap_or_else(|error| {
        tracing::error!(%error, "cannot read the trusted certificates; set SSL_CERT_FILE");
        RootCertStore::empty()
    });
    let builder = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().expect("the provider has the default versions");
    builder.with_root_certificates(roots).with_no_client_auth().into()
});

/// The name that a certificate must have. A plain string would be cut at an IPv6 address's first colon.
struct ServerName(String);

impl actix_tls::connect::Host for ServerName {
    fn hostname(&self) -> &str {
        self.0.trim_matches(['[', ']'])
    }
}

fn endpoint(url: &Url) -> String {
    format!("{}:{}", url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or(80))
}

/// Link-local ranges, the metadata services outside them, and addresses that name no host.
static NEVER: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    ranges(&[
        "169.254.0.0/16",
        "fe80::/10",
        "fd00:ec2::/32",
        "100.100.100.200/32",
        "0.0.0.0/8",
        "::/128",
        "224.0.0.0/3",
        "ff00::/8",
    ])
});
static PRIVATE: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    ranges(&[
        "127.0.0.0/8",
        "10.0.0.0/8",
        "172.16.0.0/12",
        "192.168.0.0/16",
        "100.64.0.0/10",
        "192.0.0.0/24",
        "198.18.0.0/15",
        "::/96",
        "fc00::/7",
        "fec0::/10",
        "64:ff9b:1::/48",
    ])
});

fn ranges(texts: &[&str]) -> Vec<IpNet> {
    texts.iter().map(|text| text.parse().expect("the range is written correctly")).collect()
}

/// The private places that the root operator lets one product reach.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Leave {
    pub networks: Vec<IpNet>,
    /// Each `host:port` of a URL that the root token itself set.
    pub endpoints: BTreeSet<String>,
}

#[derive(Clone, Default)]
pub struct Guard {
    /// Tallygate's own stores, and its gateway, which would call itself without end.
    own: Arc<[SocketAddr]>,
}

impl Guard {
    pub fn new(own: Vec<SocketAddr>) -> Self {
        Self { own: own.into() }
    }

    /// Checks a URL as it is set. A name that does not resolve yet passes: each connection is judged again.
    pub async fn vet(&self, field: &str, url: &Url, leave: &mut Leave, by_root: bool) -> Result<(), Invalid> {
        Invalid::unless(matches!(url.scheme(), "http" | "https"), field, "must be an http or https URL")?;
        Invalid::unless(
            url.username().is_empty() && url.password().is_none(),
            field,
            "must not hold a user or password",
        )?;
        Invalid::unless(url.as_str().parse::<Uri>().is_ok(), field, "is not a valid URL")?;
        let endpoint = endpoint(url);
        if by_root {
            leave.endpoints.insert(endpoint.clone());
        }
        let resolved = tokio::time::timeout(CONNECT_TIMEOUT, tokio::net::lookup_host(&endpoint)).await;
        let mut addresses = resolved.into_iter().flatten().flatten();
        addresses
            .try_for_each(|address| self.judge(&endpoint, address, leave))
            .map_err(|reason| Invalid::new(field, reason))
    }

    /// This thread's client for a product. Products share no connections, since their leaves differ.
    pub fn client(&self, product: i64, leave: &Leave) -> awc::Client {
        thread_local!(static CLIENTS: RefCell<HashMap<i64, (Leave, awc::Client)>> = RefCell::default());
        CLIENTS.with_borrow_mut(|clients| match clients.get(&product) {
            Some((known, client)) if known == leave => client.clone(),
            _ => clients.entry(product).insert_entry((leave.clone(), self.new_client(leave.clone()))).get().1.clone(),
        })
    }

    /// A new connection to the URL's origin, with TLS if it is `https`.
    pub async fn connect(&self, url: &Url, leave: &Leave) -> io::Result<Socket> {
        let connect = async {
            let stream = self.dial(&endpoint(url), leave).await?;
            if url.scheme() != "https" {
                return Ok(Box::new(stream) as Socket);
            }
            let plain = Connection::new(ServerName(url.host_str().unwrap_or_default().into()), stream);
            Ok(Box::new(TlsConnector::service(TLS.clone()).call(plain).await?.into_parts().0) as Socket)
        };
        tokio::time::timeout(CONNECT_TIMEOUT, connect).await?
    }

    /// Connects only to addresses that were judged, so a name cannot be repointed past the guard.
    async fn dial(&self, endpoint: &str, leave: &Leave) -> io::Result<TcpStream> {
        let addresses: Vec<_> = tokio::net::lookup_host(endpoint).await?.collect();
        addresses.iter().try_for_each(|&address| self.judge(endpoint, address, leave)).map_err(io::Error::other)?;
        let stream = TcpStream::connect(&*addresses).await?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    fn new_client(&self, leave: Leave) -> awc::Client {
        let shared = Arc::new((self.clone(), leave));
        let connect = fn_service(move |target: ConnectInfo<Uri>| {
            let shared = shared.clone();
            async move {
                let endpoint = format!("{}:{}", target.hostname(), target.port());
                let stream = shared.0.dial(&endpoint, &shared.1).await.map_err(ConnectError::Io)?;
                Ok(Connection::new(target.request().clone(), stream))
            }
        });
        let connector = awc::Connector::new().connector(connect).timeout(CONNECT_TIMEOUT).conn_keep_alive(KEEP_IDLE);
        let connector = connector.limit(0).max_http_version(Version::HTTP_11);
        awc::Client::builder().connector(connector).disable_redirects().disable_timeout().no_default_headers().finish()
    }

    fn judge(&self, endpoint: &str, socket: SocketAddr, leave: &Leave) -> Result<(), String> {
        let address = embedded_ipv4(socket.ip());
        let within = |ranges: &[IpNet]| ranges.iter().any(|range| range.contains(&address));
        let is_own = |own: &SocketAddr| {
            let local = address.is_loopback() && own.ip().is_unspecified();
            own.port() == socket.port() && (own.ip().to_canonical() == address || local)
        };
        if within(&NEVER) {
            Err(format!("{address} is a link-local or reserved address"))
        } else if self.own.iter().any(is_own) {
            Err(format!("{socket} is Tallygate's own database or gateway"))
        } else if within(&PRIVATE) && !within(&leave.networks) && !leave.endpoints.contains(endpoint) {
            Err(format!(
                "{address} is a private address; the root operator can allow it in the product's `private_networks`"
            ))
        } else {
            Ok(())
        }
    }
}

/// The IPv4 address behind a mapped or NAT64 one.
fn embedded_ipv4(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(v6) if v6.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
            Ipv4Addr::from_bits(v6.to_bits() as u32).into()
        }
        other => other.to_canonical(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(socket: &str, leave: &Leave) -> bool {
        let guard = Guard::new(vec!["10.0.0.5:5432".parse().unwrap(), "0.0.0.0:8000".parse().unwrap()]);
        guard.judge("api.internal:80", socket.parse().unwrap(), leave).is_ok()
    }

    #[test]
    fn no_leave_opens_link_local_addresses_or_own_stores() {
        let everything =
            Leave { networks: ranges(&["0.0.0.0/0", "::/0"]), endpoints: ["api.internal:80".into()].into() };
        for socket in [
            "169.254.169.254:80",
            "[::ffff:169.254.169.254]:80",
            "[64:ff9b::a9fe:a9fe]:80",
            "[fe80::1]:80",
            "[fd00:ec2::254]:80",
            "0.0.0.0:80",
            "10.0.0.5:5432",
            "127.0.0.1:8000",
        ] {
            assert!(!allows(socket, &everything), "{socket}");
        }
        assert!(allows("10.0.0.5:80", &everything));
    }

    #[test]
    fn private_addresses_need_leave_and_public_ones_do_not() {
        for socket in
            ["127.0.0.1:80", "[::1]:80", "10.1.2.3:80", "[::ffff:192.168.0.1]:80", "[fd12::1]:80", "100.64.0.1:80"]
        {
            assert!(!allows(socket, &Leave::default()), "{socket}");
        }
        let leave = Leave { networks: ranges(&["10.1.0.0/16"]), ..Leave::default() };
        assert!(allows("10.1.2.3:80", &leave));
        assert!(!allows("10.2.2.3:80", &leave));
        assert!(allows("203.0.113.9:443", &Leave::default()));
    }
}
