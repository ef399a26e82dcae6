//! The command line and the environment.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use ipnet::IpNet;
use quota_engine::Timestamp;
use quota_engine::store::redis::RedisAddress;
use secrecy::{ExposeSecret, SecretString};
use url::Url;

use super::problem::Fatal;

const MIN_SECRET_CHARS: usize = 32;

#[derive(Debug, Args)]
pub struct Stores {
    /// Where the embedded database and the journal are kept
    #[arg(long, env = "TALLYGATE_DATA_DIR", default_value = "./tallygate-data", value_name = "DIR")]
    pub data_dir: PathBuf,
    /// Keep the records in PostgreSQL, as in postgres://user:password@host/database
    #[arg(long, env = "TALLYGATE_DATABASE_URL", hide_env_values = true, value_name = "URL")]
    database_url: Option<SecretString>,
    /// Share limit state between nodes: redis://host:port (or a Cluster's seeds, with commas),
    /// redis+sentinel://host:port,host:port/primary, or either with `rediss` for TLS
    #[arg(long, env = "TALLYGATE_REDIS_URL", hide_env_values = true, value_name = "URL")]
    redis_url: Option<SecretString>,
}

#[derive(Debug, Args)]
#[command(after_help = "Environment only:\n  \
    TALLYGATE_ADMIN_TOKEN  The root token. Unset, one is made and shown at the first start\n  \
    TALLYGATE_SECRET_KEY   Encrypts stored secrets. Required with --database-url\n\
    Each needs 32 characters or more.")]
pub struct Config {
    /// The REST API, /docs, health and metrics
    #[arg(long, env = "TALLYGATE_LISTEN", default_value = "127.0.0.1:8080", value_name = "ADDRESS")]
    pub listen: SocketAddr,
    /// The metering reverse proxy
    #[arg(long, env = "TALLYGATE_GATEWAY_LISTEN", default_value = "127.0.0.1:8000", value_name = "ADDRESS")]
    pub gateway_listen: SocketAddr,
    /// A listener with only what customers need: /v1/me, the JWKS and their /docs
    #[arg(long, env = "TALLYGATE_PUBLIC_LISTEN", value_name = "ADDRESS")]
    pub public_listen: Option<SocketAddr>,
    /// The URL at which customers reach that listener; the issuer of Tallygate's JWTs
    #[arg(long, env = "TALLYGATE_PUBLIC_URL", value_name = "URL")]
    pub public_url: Option<Url>,
    #[command(flatten)]
    pub stores: Stores,
    /// Believe the forwarding headers of these peers; repeatable
    #[arg(long, env = "TALLYGATE_TRUSTED_PROXY", value_delimiter = ',', value_name = "CIDR", value_parser = network)]
    pub trusted_proxy: Vec<IpNet>,
    /// Serve HTTPS with this PEM certificate chain
    #[arg(long, env = "TALLYGATE_TLS_CERT", requires = "tls_key", value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's PEM private key
    #[arg(long, env = "TALLYGATE_TLS_KEY", requires = "tls_cert", value_name = "FILE")]
    pub tls_key: Option<PathBuf>,
    /// The listeners that serve HTTPS when there is a certificate
    #[arg(
        long,
        env = "TALLYGATE_TLS_ON",
        value_delimiter = ',',
        default_value = "api,gateway,public",
        value_name = "LISTENERS"
    )]
    pub tls_on: Vec<Listener>,
    /// Threads per listener [default: one per core]
    #[arg(long, env = "TALLYGATE_WORKERS", value_name = "COUNT")]
    pub workers: Option<NonZeroUsize>,
    /// Addresses to count apart; further ones share a bucket until some go idle
    #[arg(long, env = "TALLYGATE_MAX_ADDRESSES", default_value = "250000", value_name = "COUNT")]
    pub max_addresses: usize,
    /// Make time stand still at TIME; POST /v1/test-clock moves it
    #[arg(long, env = "TALLYGATE_TEST_CLOCK", value_name = "TIME")]
    pub test_clock: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Listener {
    Api,
    Gateway,
    Public,
}

impl Stores {
    pub fn redis(&self) -> Result<Option<RedisAddress>, Fatal> {
        if self.redis_url.is_some() && self.database_url.is_none() {
            return Err(Fatal::new(
                "--redis-url needs --database-url: nodes that share limits must share their records too",
            ));
        }
        self.redis_url
            .as_ref()
            .map(|url| url.expose_secret().parse())
            .transpose()
            .map_err(Fatal::while_("use --redis-url"))
    }

    /// Parsed here and not by clap, whose error would print the password.
    pub fn database_url(&self) -> Result<Option<Url>, Fatal> {
        let parse = |text: &SecretString| match Url::parse(text.expose_secret()) {
            Ok(url) if matches!(url.scheme(), "postgres" | "postgresql") => Ok(url),
            Ok(_) => Err(Fatal::new("--database-url must start with postgres://; leave it out to use SQLite")),
            Err(error) => {
                Err(Fatal::new(format!("--database-url is not a URL like postgres://user@host/name: {error}")))
            }
        };
        self.database_url.as_ref().map(parse).transpose()
    }
}

/// A secret from the environment. Flags would show it in the process list.
pub fn secret_from_env(name: &str) -> Result<Option<SecretString>, Fatal> {
    match std::env::var(name) {
        Err(std::env::VarError::NotPresent) => Ok(None),
        Ok(value) if value.trim().chars().count() >= MIN_SECRET_CHARS => Ok(Some(value.trim().into())),
        _ => Err(Fatal::new(format!("{name} must have {MIN_SECRET_CHARS} characters or more"))),
    }
}

/// A CIDR range, or one address.
pub fn network(text: &str) -> Result<IpNet, String> {
    let parsed = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    // Callers' addresses are compared as IPv4 where they can be, so a mapped range would match none.
    let unmapped = |range: IpNet| {
        let address = range.addr().to_canonical();
        let mapped = address != range.addr();
        if mapped { IpNet::new_assert(address, range.prefix_len() - 96) } else { range }
    };
    parsed
        .map(|range| unmapped(range.trunc()))
        .map_err(|_| format!("`{text}` is not an address or a range like 192.0.2.0/24"))
}
