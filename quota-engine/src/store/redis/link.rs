//! The connection to a single Redis, a Sentinel's primary or a Cluster. It is made anew after any failure.

use std::sync::Arc;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::io::tcp::TcpSettings;
use redis::sentinel::{Sentinel, SentinelNodeConnectionInfo};
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ConnectionInfo, FromRedisValue, IntoConnectionInfo,
    RedisResult, TlsMode,
};
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::Unavailable;

/// For one command, with any connecting that it needs.
const TIMEOUT: Duration = Duration::from_secs(2);
/// For one server of several, so that a silent one leaves time for the next.
const SERVER_TIMEOUT: Duration = Duration::from_millis(700);
const FORMS: &str = "it must look like redis://[user:password@]host:port[,host:port][/db], or like \
    redis+sentinel://[user:password@]host:port[,host:port]/primary[/db][?sentinel_password=...]; `rediss` means TLS";

/// Where Redis is. Several hosts are the Sentinels, or seeds of a Cluster.
#[derive(Clone)]
pub struct RedisAddress {
    servers: Vec<ConnectionInfo>,
    /// The primary's name, and how to talk to it.
    sentinel: Option<(String, SentinelNodeConnectionInfo)>,
}

impl std::str::FromStr for RedisAddress {
    /// It never repeats the URL, which may hold a password.
    type Err = &'static str;

    fn from_str(url: &str) -> Result<Self, Self::Err> {
        let (scheme, rest) = url.split_once("://").ok_or(FORMS)?;
        let (scheme, by_sentinel) = scheme.strip_suffix("+sentinel").map_or((scheme, false), |scheme| (scheme, true));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (login, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
        let at_each_host = |login: &str, db: &str| {
            let info = |host| {
                format!("{scheme}://{login}{host}/{db}").into_connection_info().map(|info| info.set_tcp_settings(tcp()))
            };
            hosts.split(',').map(info).collect::<RedisResult<Vec<_>>>().map_err(|_| FORMS)
        };
        let sentinel_password = query.strip_prefix("sentinel_password=").filter(|_| by_sentinel);
        if !matches!(scheme, "redis" | "rediss") || (!query.is_empty() && sentinel_password.is_none()) {
            return Err(FORMS);
        }
        if !by_sentinel {
            return Ok(Self { servers: at_each_host(login, path)?, sentinel: None });
        }
        let (name, db) =
            Some(path.split_once('/').unwrap_or((path, ""))).filter(|(name, _)| !name.is_empty()).ok_or(FORMS)?;
        let settings = at_each_host(login, db)?[0].redis_settings().clone();
        let mut primary =
            SentinelNodeConnectionInfo::default().set_redis_connection_info(settings).set_tcp_settings(tcp());
        if scheme == "rediss" {
            primary = primary.set_tls_mode(TlsMode::Secure);
        }
        let servers = at_each_host(&sentinel_password.map(|password| format!(":{password}@")).unwrap_or_default(), "")?;
        Ok(Self { servers, sentinel: Some((name.into(), primary)) })
    }
}

fn tcp() -> TcpSettings {
    TcpSettings::default().set_nodelay(true)
}

impl RedisAddress {
    /// Each `host:port` that the address names.
    pub fn endpoints(&self) -> impl Iterator<Item = (&str, u16)> {
        self.servers.iter().filter_map(|server| match server.addr() {
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => Some((host.as_str(), *port)),
            _ => None,
        })
    }

    async fn connect(&self) -> Result<Connection, Unavailable> {
        let mut failure = Unavailable::because("no server is named");
        for (index, server) in self.servers.iter().enumerate() {
            let patience = if index + 1 < self.servers.len() { SERVER_TIMEOUT } else { TIMEOUT };
            match timeout(patience, self.connect_through(server)).await {
                Ok(Ok(connection)) => return Ok(connection),
                Ok(Err(error)) => failure = Unavailable::because(error),
                Err(_) => failure = Unavailable::because("Redis does not answer"),
            }
        }
        Err(failure)
    }

    async fn connect_through(&self, server: &ConnectionInfo) -> RedisResult<Connection> {
        let client = match &self.sentinel {
            Some((name, primary)) => {
                Sentinel::build(vec![server.clone()])?.async_master_for(name, Some(primary)).await?
            }
            None => Client::open(server.clone())?,
        };
        let config = AsyncConnectionConfig::new().set_response_timeout(None).set_connection_timeout(None);
        let mut single = client.get_multiplexed_async_connection_with_config(&config).await?;
        let info: String = redis::cmd("INFO").arg("cluster").query_async(&mut single).await?;
        if !info.contains("cluster_enabled:1") {
            return Ok(Connection::Single(single));
        }
        let cluster = ClusterClient::builder(self.servers.clone())
            .tcp_settings(tcp())
            .connection_timeout(SERVER_TIMEOUT)
            .retries(3);
        Ok(Connection::Cluster(cluster.max_retry_wait(100).min_retry_wait(10).build()?.get_async_connection().await?))
    }
}

#[derive(Clone)]
enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

/// Clones share the connection.
#[derive(Clone)]
pub struct Link {
    address: Arc<RedisAddress>,
    connection: Arc<Mutex<Option<Arc<Connection>>>>,
}

impl Link {
    pub fn new(address: RedisAddress) -> Self {
        Self { address: address.into(), connection: Arc::default() }
    }

    pub async fn is_cluster(&self) -> Result<bool, Unavailable> {
        Ok(matches!(*self.connection().await?, Connection::Cluster(_)))
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, Unavailable> {
        self.try_query(command).await?.map_err(Unavailable::because)
    }

    /// Runs a script by its hash or, where Redis has forgotten it, by its text. Nothing ran in that case, so that is safe.
    pub async fn eval<T: FromRedisValue>(
        &self,
        script: &Script,
        arguments: impl Fn(&mut Cmd),
    ) -> Result<T, Unavailable> {
        let command = |verb, script: &str| {
            let mut command = redis::cmd(verb);
            arguments(command.arg(script));
            command
        };
        match self.try_query(&command("EVALSHA", &script.hash)).await? {
            Err(error) if is_no_script(&error) => self.query(&command("EVAL", script.text)).await,
            result => result.map_err(Unavailable::because),
        }
    }

    /// The next command finds the primary afresh.
    pub async fn disconnect(&self) {
        *self.connection.lock().await = None;
    }

    async fn try_query<T: FromRedisValue>(&self, command: &Cmd) -> Result<RedisResult<T>, Unavailable> {
        let silent = |_| Unavailable::because("Redis does not answer");
        let used = timeout(TIMEOUT, self.connection()).await.map_err(silent)??;
        let query = async {
            match Connection::clone(&used) {
                Connection::Single(mut connection) => command.query_async(&mut connection).await,
                Connection::Cluster(mut connection) => command.query_async(&mut connection).await,
            }
        };
        let result = timeout(TIMEOUT, query).await;
        // A demoted primary keeps its sockets open, so any error may mean that this is the wrong server.
        if !result.as_ref().is_ok_and(|result| result.as_ref().err().is_none_or(is_no_script)) {
            self.connection.lock().await.take_if(|current| Arc::ptr_eq(current, &used));
        }
        result.map_err(silent)
    }

    async fn connection(&self) -> Result<Arc<Connection>, Unavailable> {
        let mut slot = self.connection.lock().await;
        match &*slot {
            Some(connection) => Ok(connection.clone()),
            None => Ok(slot.insert(self.address.connect().await?.into()).clone()),
        }
    }
}

fn is_no_script(error: &redis::RedisError) -> bool {
    error.code() == Some("NOSCRIPT")
}

pub struct Script {
    text: &'static str,
    hash: String,
}

impl Script {
    pub fn new(text: &'static str) -> Self {
        Self { text, hash: redis::Script::new(text).get_hash().into() }
    }
}
