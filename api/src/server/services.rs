//! The long-lived parts that handlers and jobs share.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use actix_web::web::{Data, ServiceConfig};
use metrics_exporter_prometheus::PrometheusHandle;
use quota_engine::store::redis::RedisAddress;
use secrecy::SecretString;
use tokio::task::JoinSet;

use crate::admission::{Admission, Credentials};
use crate::auth::{self, Tokens};
use crate::catalog::{self, Catalogs};
use crate::cluster::{Cluster, Limiters};
use crate::jwt::{Issuers, Signer, Verifier};
use crate::keys::Keys;
use crate::ledger::{self, Claim, Ledger};
use crate::load::Loads;
use crate::platform::changes::Feed;
use crate::platform::config::Config;
use crate::platform::db::Db;
use crate::platform::outbound::Guard;
use crate::platform::peer::Proxies;
use crate::platform::problem::Fatal;
use crate::platform::secrets::Vault;
use crate::platform::throttle::Throttle;
use crate::platform::{Core, installation};
use crate::tenants::Tenants;
use crate::traffic::Traffic;

const LAST_FLUSH_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Services {
    pub core: Data<Core>,
    pub tokens: Data<Tokens>,
    pub catalogs: Data<Catalogs>,
    pub signer: Data<Signer>,
    pub issuers: Data<Issuers>,
    pub ledger: Data<Ledger>,
    pub admission: Data<Admission>,
    pub metrics: Data<PrometheusHandle>,
    pub claim: Arc<Claim>,
    pub cluster: Option<Arc<Cluster>>,
}

pub struct Started {
    pub services: Services,
    /// The cluster's upkeep, which ends when this is dropped.
    pub upkeep: Option<JoinSet<()>>,
    /// Made at the first start, unless one is configured.
    pub new_root_token: Option<SecretString>,
}

impl Services {
    pub async fn start(
        config: &Config,
        root_token: Option<&SecretString>,
        gateway: SocketAddr,
    ) -> Result<Started, Fatal> {
        let redis = config.stores.redis()?;
        let vault = Vault::new(&installation::secret_key(config)?);
        let claim = Arc::new(Claim::take(&config.stores).await?);
        let db = Db::open(&config.stores).await?;
        let _setup = db.lock_for_setup().await?;
        db.migrate().await?;
        let (installation, clock) = installation::open(&db, config, &vault).await?;
        let mut own_addresses = vec![gateway];
        if let Some(url) = config.stores.database_url()? {
            own_addresses.extend(url.socket_addrs(|| Some(5432)).unwrap_or_default());
        }
        own_addresses.extend(
            redis
                .iter()
                .flat_map(RedisAddress::endpoints)
                .flat_map(|endpoint| endpoint.to_socket_addrs().into_iter().flatten()),
        );
        let core = Data::new(Core {
            db: db.clone(),
            clock,
            vault,
            feed: Feed::starting_at(installation.revision),
            outbound: Guard::new(own_addresses),
            proxies: Proxies::new(config.trusted_proxy.clone()),
            throttle: Throttle::start()?,
            installation: installation.id,
        });

        let tokens = Data::new(Tokens::new(root_token, catalog::ensure_default_product(&core).await?));
        tokens.reload(&db).await?;
        let catalogs = Data::new(Catalogs::load_all(&db).await?);
        let issuer = config.public_url.as_ref().map_or("tallygate", |url| url.as_str().trim_end_matches('/'));
        let (signer, issuers) = (Data::new(Signer::new(issuer.into())), Data::new(Issuers::default()));
        signer.reload(&core).await?;
        signer.rotate_if_due(&core).await?;
        issuers.reload(&db).await?;
        let credentials = Credentials {
            keys: Data::new(Keys::load(db.clone()).await?),
            tenants: Data::new(Tenants::new(db)),
            verifier: Verifier::new(core.clone(), catalogs.clone(), signer.clone(), issuers.clone()),
        };

        let metrics = Data::new(super::health::install_recorder()?);
        let (limiter, ledger) = ledger::open(&core, claim.clone(), config.max_addresses).await?;
        let (limiters, ledger, cluster, upkeep) = match redis {
            None => (Data::new(Limiters::sole(limiter)), Data::new(ledger), None, None),
            Some(address) => {
                let (cluster, upkeep) =
                    Cluster::join(core.clone(), address, limiter, ledger, config.max_addresses).await?;
                (cluster.limiters(), cluster.ledger(), Some(cluster), Some(upkeep))
            }
        };
        let admission = Data::new(Admission {
            core: core.clone(),
            credentials: Data::new(credentials),
            limiters,
            loads: Data::new(Loads::default()),
            traffic: Data::new(Traffic::new()),
        });

        // Last, so that a start that fails is never the one that makes the root token.
        let mut new_root_token = None;
        if root_token.is_none() && installation.root_token_hash.is_none() {
            new_root_token = Some(auth::reset_root_token(&core.db).await?);
            tokens.reload(&core.db).await?;
        }
        let services = Self { core, tokens, catalogs, signer, issuers, ledger, admission, metrics, claim, cluster };
        Ok(Started { services, upkeep, new_root_token })
    }

    pub fn register(&self, config: &mut ServiceConfig) {
        let Admission { credentials, limiters, loads, traffic, .. } = &**self.admission;
        config
            .app_data(self.core.clone())
            .app_data(self.tokens.clone())
            .app_data(self.catalogs.clone())
            .app_data(self.signer.clone())
            .app_data(self.ledger.clone())
            .app_data(self.admission.clone())
            .app_data(self.metrics.clone())
            .app_data(credentials.clone())
            .app_data(credentials.keys.clone())
            .app_data(limiters.clone())
            .app_data(Data::new(self.cluster.clone()))
            .app_data(loads.clone())
            .app_data(traffic.clone());
    }

    /// Hands the ledger all that was decided. If it cannot take it now, the next start does so from the journal.
    pub async fn finish(&self, upkeep: Option<JoinSet<()>>) {
        let flush = async {
            // This waits for the corrections of calls that just ended.
            let _ = self.admission.limiters.probe().await;
            if let Some(mut upkeep) = upkeep {
                upkeep.shutdown().await;
            }
            self.admission.credentials.keys.save_last_use().await?;
            self.ledger.flush().await?;
            match &self.cluster {
                Some(cluster) => cluster.leave().await,
                None => Ok(()),
            }
        };
        if !matches!(tokio::time::timeout(LAST_FLUSH_TIMEOUT, flush).await, Ok(Ok(()))) {
            tracing::warn!("the ledger did not take the last usage; it is in the journal, so keep the data directory");
        }
    }
}
