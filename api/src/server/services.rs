//! The long-lived parts that handlers and jobs share.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use actix_web::web::{Data, ServiceConfig};
use metrics_exporter_prometheus::PrometheusHandle;
use quota_engine::Limiter;
use secrecy::SecretString;

use crate::admission::{Admission, Credentials};
use crate::auth::Tokens;
use crate::catalog::{self, Catalogs};
use crate::jwt::{Issuers, Signer, Verifier};
use crate::keys::Keys;
use crate::ledger::{self, Ledger, SoleNode};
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
    pub sole_node: Arc<SoleNode>,
    pub journal: i64,
}

impl Services {
    pub async fn start(config: &Config, root_token: Option<&SecretString>, gateway: SocketAddr) -> Result<Self, Fatal> {
        let vault = Vault::new(&installation::secret_key(config)?);
        let sole_node = Arc::new(SoleNode::claim(&config.stores).await?);
        let db = Db::open(&config.stores).await?;
        db.migrate().await?;
        let (installation, clock) = installation::open(&db, config, &vault).await?;
        let mut own_addresses = vec![gateway];
        if let Some(url) = config.stores.database_url()? {
            own_addresses.extend(url.socket_addrs(|| Some(5432)).unwrap_or_default());
        }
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
        let (limiter, ledger, journal) = ledger::open(&core, config, sole_node.clone()).await?;
        let admission = Data::new(Admission {
            core: core.clone(),
            credentials: Data::new(credentials),
            limiter: Data::new(limiter),
            loads: Data::new(Loads::default()),
            traffic: Data::new(Traffic::new()),
        });
        Ok(Self {
            core,
            tokens,
            catalogs,
            signer,
            issuers,
            ledger: Data::new(ledger),
            admission,
            metrics,
            sole_node,
            journal,
        })
    }

    pub fn register(&self, config: &mut ServiceConfig) {
        let Admission { credentials, limiter, loads, traffic, .. } = &**self.admission;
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
            .app_data::<Data<Limiter>>(limiter.clone())
            .app_data(loads.clone())
            .app_data(traffic.clone());
    }

    /// Hands the ledger all that was decided. If it cannot take it now, the next start does so from the journal.
    pub async fn finish(&self) {
        let flush = async {
            // The queue is served in order, so this waits for the corrections of calls that just ended.
            let _ = self.admission.limiter.run(|_| ()).await;
            self.admission.credentials.keys.save_last_use().await?;
            self.ledger.flush().await
        };
        if !matches!(tokio::time::timeout(LAST_FLUSH_TIMEOUT, flush).await, Ok(Ok(()))) {
            tracing::warn!("the ledger did not take the last usage; it is in the journal, so keep the data directory");
        }
    }
}
