//! How loaded each product is, from 0 to 1: the highest fresh signal, pushed or measured.

mod api;
mod gauges;

use std::sync::Arc;

use arc_swap::ArcSwap;
use foldhash::HashMap;
use quota_engine::{Factor, Timestamp};
use utoipa_actix_web::service_config::ServiceConfig;

use self::gauges::Gauges;
pub use self::gauges::{InFlight, SAMPLE_EVERY};
use crate::catalog::{Catalog, Catalogs};

/// The source name under which an admin's override is kept.
const OVERRIDE: &str = "override";

pub fn configure(config: &mut ServiceConfig) {
    config.service(api::push_load).service(api::get_load).service(api::clear_load);
}

/// The gauges of the products that measure anything.
#[derive(Default)]
pub struct Loads(ArcSwap<HashMap<i64, Arc<Gauges>>>);

impl Loads {
    pub fn current(&self, catalog: &Catalog, now: Timestamp) -> Option<Factor> {
        let fresh = catalog.pushed_load.iter().filter(|(_, signal)| now < signal.expires_at);
        if let Some((_, signal)) = fresh.clone().find(|(source, _)| *source == OVERRIDE) {
            return Some(signal.load);
        }
        fresh.map(|(_, signal)| signal.load).chain(self.measured(catalog).map(|(_, load)| load)).max()
    }

    /// Counts a call to the upstream until the guard is dropped.
    pub fn begin_call(&self, catalog: &Catalog) -> Option<InFlight> {
        self.gauges(catalog).map(InFlight::new)
    }

    /// Takes one sample for each product. `cpu` is asked only if some product wants it.
    pub fn sample(&self, catalogs: &Catalogs, mut cpu: impl FnMut() -> Option<f64>) {
        for catalog in catalogs.all() {
            if let Some(gauges) = self.gauges(&catalog) {
                gauges.sample(&catalog.settings.load, &mut cpu);
            }
        }
    }

    fn measured(&self, catalog: &Catalog) -> impl Iterator<Item = (&'static str, Factor)> {
        self.gauges(catalog).map(|gauges| gauges.signals(&catalog.settings.load)).into_iter().flatten()
    }

    fn gauges(&self, catalog: &Catalog) -> Option<Arc<Gauges>> {
        if !catalog.settings.load.measures_anything() {
            return None;
        }
        if !self.0.load().contains_key(&catalog.id) {
            self.0.rcu(|known| {
                let mut known = HashMap::clone(known);
                known.entry(catalog.id).or_default();
                known
            });
        }
        self.0.load().get(&catalog.id).cloned()
    }
}
