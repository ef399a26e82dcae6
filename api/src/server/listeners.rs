//! The sockets, and the HTTP servers on them.

use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::time::Duration;

use actix_web::dev::Server;
use actix_web::middleware::{Condition, from_fn};
use actix_web::{App, HttpServer, web};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::{Services, routes};
use crate::gateway;
use crate::platform::config::{Config, Listener};
use crate::platform::problem::Fatal;

/// Longer than the 60 s for which load balancers commonly keep idle connections, so that they close first.
const KEEP_ALIVE: Duration = Duration::from_secs(75);
const DRAIN_SECONDS: u64 = 20;
const BACKLOG: u32 = 4096;

pub struct Listeners {
    pub api: Socket,
    pub gateway: Socket,
    pub public: Option<Socket>,
}

pub struct Socket {
    pub address: SocketAddr,
    kind: Listener,
    listener: TcpListener,
    tls: Option<ServerConfig>,
}

impl Listeners {
    pub fn bind(config: &Config) -> Result<Self, Fatal> {
        let tls =
            config.tls_cert.as_ref().zip(config.tls_key.as_ref()).map(|(chain, key)| tls(chain, key)).transpose()?;
        let bind = |kind, flag: &str, address: SocketAddr| -> Result<Socket, Fatal> {
            let listener = listen(address).map_err(Fatal::while_(format!("listen on {address} ({flag})")))?;
            let tls = tls.clone().filter(|_| config.tls_on.contains(&kind));
            Ok(Socket { address: listener.local_addr()?, kind, listener, tls })
        };
        Ok(Self {
            api: bind(Listener::Api, "--listen", config.listen)?,
            gateway: bind(Listener::Gateway, "--gateway-listen", config.gateway_listen)?,
            public: config
                .public_listen
                .map(|address| bind(Listener::Public, "--public-listen", address))
                .transpose()?,
        })
    }

    pub fn serve(self, services: &Services, config: &Config) -> Result<Vec<Server>, Fatal> {
        [self.api, self.gateway]
            .into_iter()
            .chain(self.public)
            .map(|socket| socket.serve(services.clone(), config))
            .collect()
    }
}

impl Socket {
    pub fn url(&self) -> String {
        format!("{}://{}", if self.tls.is_some() { "https" } else { "http" }, self.address)
    }

    fn serve(self, services: Services, config: &Config) -> Result<Server, Fatal> {
        let kind = self.kind;
        let app = move || {
            let app = App::new().configure(|app| services.register(app));
            let app = match kind {
                Listener::Api => app.configure(routes::api),
                Listener::Public => app.configure(routes::public),
                Listener::Gateway => app.default_service(web::to(gateway::proxy)),
            };
            app.wrap(Condition::new(kind != Listener::Gateway, from_fn(routes::screen)))
        };
        let mut server = HttpServer::new(app)
            .disable_signals()
            .keep_alive(KEEP_ALIVE)
            .shutdown_timeout(DRAIN_SECONDS)
            .tcp_nodelay(true);
        // The gateway must see a client leave, to free its slot and close the upstream.
        server = server.h1_allow_half_closed(kind != Listener::Gateway);
        if let Some(workers) = config.workers {
            server = server.workers(workers.get());
        }
        let server = match self.tls {
            Some(tls) => server.listen_rustls_0_23(self.listener, tls)?,
            None => server.listen(self.listener)?,
        };
        Ok(server.run())
    }
}

fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { tokio::net::TcpSocket::new_v4() } else { tokio::net::TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)?.into_std()
}

fn tls(chain: &Path, key: &Path) -> Result<ServerConfig, Fatal> {
    let certificates = CertificateDer::pem_file_iter(chain).and_then(Iterator::collect);
    let certificates = certificates.map_err(Fatal::while_(format!("read --tls-cert {}", chain.display())))?;
    let key = PrivateKeyDer::from_pem_file(key).map_err(Fatal::while_(format!("read --tls-key {}", key.display())))?;
    let builder = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    builder
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(certificates, key)
        .map_err(Fatal::while_("use --tls-cert with --tls-key"))
}
