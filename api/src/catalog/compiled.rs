//! A product's definitions, compiled for deciding calls, and the cache of all products'.

use std::sync::Arc;

use arc_swap::ArcSwap;
use foldhash::{HashMap, HashSet};
use quota_engine::{Account, Invalid, Limit, LimitSpec, Name, Origin, Policy};
use sea_orm::{ConnectionTrait, EntityTrait};

use super::blocks::Blocks;
use super::router::Router;
use super::routes::RouteTable;
use super::settings::Settings;
use super::{PushedLoad, meters, plans, products};
use crate::auth::Tx;
use crate::platform::changes::Change;
use crate::platform::db::{self, Db};
use crate::platform::input::check_count;
use crate::platform::outbound::Leave;
use crate::platform::{Problem, Result};

/// A product's whole catalog is in memory, and is read again on each change.
const MAX_PLANS: usize = 1000;
const MAX_METERS: usize = 200;

pub struct Catalog {
    pub id: i64,
    pub slug: String,
    pub settings: Settings,
    pub leave: Leave,
    pub router: Router,
    pub default_cost: Option<u64>,
    pub plans: HashMap<String, CompiledPlan>,
    /// The product's limits for callers of no plan: those with a bad credential.
    pub strays: Arc<Policy>,
    pub anonymous: Arc<Account>,
    pub blocks: Blocks,
    pub pushed_load: PushedLoad,
    routes: HashSet<Name>,
    meters: HashSet<Name>,
    dimensions: HashSet<Name>,
}

pub struct CompiledPlan {
    /// With the product's limits for the plan's tier.
    pub policy: Arc<Policy>,
    plan: plans::Plan,
}

impl CompiledPlan {
    pub fn limit(&self, name: &str) -> Option<&Arc<Limit>> {
        self.policy.limits.iter().find(|limit| limit.origin == Origin::Plan && limit.spec.name == name)
    }
}

impl Catalog {
    pub async fn load(db: &impl ConnectionTrait, id: i64) -> Result<Self> {
        let product = products::find(db, id).await?;
        let (settings, routes): (Settings, RouteTable) =
            (db::from_json(&product.settings)?, db::from_json(&product.routes)?);
        let product_limits = Limit::compile_all(&settings.limits, Origin::Product)?;
        let for_tier = |tier: Option<&Name>| {
            let covers = |tiers: &Vec<Name>| tier.is_some_and(|tier| tiers.contains(tier));
            product_limits
                .iter()
                .filter(|limit| limit.spec.tiers.as_ref().is_none_or(covers))
                .cloned()
                .collect::<Vec<_>>()
        };
        let mut compiled = HashMap::default();
        for plan in plans::all(db, id).await? {
            let mut policy = plan.spec.policy()?;
            policy.limits.extend(for_tier(plan.spec.tier.as_ref()));
            compiled.insert(plan.id.clone(), CompiledPlan { policy: policy.into(), plan });
        }
        let custom = meters::all(db, id).await?;
        Ok(Self {
            id,
            router: routes.router()?,
            default_cost: routes.default_cost,
            plans: compiled,
            strays: Arc::new(Policy { limits: for_tier(None), ..Policy::default() }),
            anonymous: Arc::new(Account { product: id, ..Account::default() }),
            blocks: Blocks::load(db, id).await?,
            pushed_load: db::from_json(&product.pushed_load)?,
            leave: db::from_json(&product.leave)?,
            routes: routes.names().collect(),
            meters: custom.iter().map(|meter| meter.id.as_str()).chain(meters::BUILT_IN).map(Name::from).collect(),
            dimensions: custom.into_iter().flat_map(|meter| meter.spec.dimensions).collect(),
            slug: product.slug,
            settings,
        })
    }

    /// Checks that the catalog holds together after a change to it, and announces the change.
    pub(super) async fn verify(tx: &Tx, product: i64) -> Result<()> {
        let catalog = Self::load(&tx.db, product).await?;
        check_count("plans", catalog.plans.len(), MAX_PLANS)?;
        check_count("meters", catalog.meters.len() - meters::BUILT_IN.len(), MAX_METERS)?;
        let unsettled = |error| Problem::conflict(format!("this would break the product's settings: {error}"));
        catalog.check_settings(&catalog.settings).map_err(unsettled)?;
        for (id, plan) in &catalog.plans {
            let still_needed = |error| Problem::conflict(format!("this would break the plan `{id}`: {error}"));
            catalog.check_references(&plan.plan.spec.limits).map_err(still_needed)?;
        }
        tx.changed(Change::Product(product));
        Ok(())
    }

    /// Checks that all that `settings` name exists.
    pub(super) fn check_settings(&self, settings: &Settings) -> Result<(), Invalid> {
        self.check_references(&settings.limits)?;
        for (index, limit) in settings.limits.iter().enumerate() {
            let exists = |tier: &&Name| self.plans.values().any(|plan| plan.plan.spec.tier.as_ref() == Some(tier));
            if let Some(tier) = limit.tiers.iter().flatten().find(|tier| !exists(tier)) {
                return Err(Invalid::new(format!("limits[{index}].tiers"), format!("no plan has the tier `{tier}`")));
            }
        }
        self.open_plan("anonymous_plan", &settings.anonymous_plan).map(drop)
    }

    /// A misspelt route, meter or dimension would make a limit that never applies.
    pub fn check_references(&self, limits: &[LimitSpec]) -> Result<(), Invalid> {
        for (index, limit) in limits.iter().enumerate() {
            let check = || {
                self.check_routes(limit.routes.as_deref().unwrap_or_default())?;
                limit.meter.iter().try_for_each(|meter| self.check_meter("meter", meter))?;
                limit.dimensions.keys().try_for_each(|name| self.check_dimension("where", name))
            };
            check().map_err(|error| error.within(format!("limits[{index}]")))?;
        }
        Ok(())
    }

    /// Plans may be written before there are any routes. The first routes must then have the names that they use.
    pub fn check_routes(&self, names: &[Name]) -> Result<(), Invalid> {
        let unknown = names.iter().find(|name| !self.routes.is_empty() && !self.routes.contains(*name));
        unknown.map_or(Ok(()), |name| Err(Invalid::new("routes", format!("there is no route `{name}`"))))
    }

    pub fn check_meter(&self, field: &str, meter: &str) -> Result<(), Invalid> {
        let reason = format_args!("there is no meter `{meter}`; create it with PUT /v1/meters/{{id}}");
        Invalid::unless(self.meters.contains(meter), field, reason)
    }

    pub fn check_dimension(&self, field: &str, name: &str) -> Result<(), Invalid> {
        Invalid::unless(self.dimensions.contains(name), field, format_args!("no meter has the dimension `{name}`"))
    }

    /// A plan that tenants may join.
    pub fn open_plan(&self, field: &str, id: &str) -> Result<&CompiledPlan, Invalid> {
        let plan = self.plans.get(id).ok_or_else(|| Invalid::new(field, format!("there is no plan `{id}`")))?;
        Invalid::unless(!plan.plan.archived, field, format_args!("the plan `{id}` is archived"))?;
        Ok(plan)
    }

    /// The plan that a tenant is on. Plans are archived and never deleted.
    pub fn plan(&self, id: &str) -> Result<&CompiledPlan> {
        self.plans.get(id).ok_or_else(|| Problem::internal(format_args!("the plan `{id}` is missing")))
    }
}

#[derive(Default)]
pub struct Catalogs(ArcSwap<Index>);

#[derive(Default)]
struct Index {
    by_id: HashMap<i64, Arc<Catalog>>,
    by_host: HashMap<String, Arc<Catalog>>,
    /// Takes every call until some product has hosts.
    default: Option<Arc<Catalog>>,
}

impl Catalogs {
    pub async fn load_all(db: &Db) -> Result<Self> {
        let catalogs = Self::default();
        for product in products::row::Entity::find().all(&db.reader).await? {
            catalogs.reload(db, product.id).await?;
        }
        Ok(catalogs)
    }

    /// Only the follower of the change feed calls this, so reloads never overtake one another.
    pub async fn reload(&self, db: &Db, product: i64) -> Result<()> {
        let catalog = Arc::new(Catalog::load(&db.reader, product).await?);
        let mut by_id = self.0.load().by_id.clone();
        by_id.insert(product, catalog);
        let hosts = by_id
            .values()
            .flat_map(|catalog| catalog.settings.hosts.iter().map(|host| (host.clone(), catalog.clone())));
        let by_host: HashMap<_, _> = hosts.collect();
        let default = by_id.values().find(|catalog| by_host.is_empty() && catalog.slug == products::DEFAULT).cloned();
        self.0.store(Arc::new(Index { by_id, by_host, default }));
        Ok(())
    }

    pub fn get(&self, product: i64) -> Result<Arc<Catalog>> {
        self.0
            .load()
            .by_id
            .get(&product)
            .cloned()
            .ok_or_else(|| Problem::new(503, "store_unavailable", "the product is not loaded yet"))
    }

    /// The product of a `Host` header's value.
    pub fn for_host(&self, authority: &str) -> Result<Arc<Catalog>> {
        let index = self.0.load();
        let by_name = || {
            let host =
                authority.rsplit_once(':').filter(|(_, port)| !port.contains(']')).map_or(authority, |(host, _)| host);
            index.by_host.get(&host.trim_end_matches('.').to_ascii_lowercase())
        };
        let unknown = || Problem::new(404, "unknown_host", format!("no product is served at `{authority}`"));
        index.default.as_ref().or_else(by_name).cloned().ok_or_else(unknown)
    }

    pub fn all(&self) -> Vec<Arc<Catalog>> {
        self.0.load().by_id.values().cloned().collect()
    }
}
