//! How loaded each product is, from 0 to 1: the highest fresh signal, pushed or measured.

mod api;
mod gauges;

use std::sync::Arc;

use arc_swap::ArcSwap;
use foldhash::HashMap;
use quota_engine::{Factor, Timestamp};
use smallvec::SmallVec;
use utoipa_actix_web::service_config::ServiceConfig;

use self::gauges::Gauges;
pub use self::gauges::{InFlight, SAMPLE_EVERY};
use crate::catalog::{Catalog, Catalogs};
use crate::platform::db;

/// The source name under which an admin's override is kept.
const OVERRIDE: &str = "override";
const SIGNALS: [&str; 4] = ["latency", "in_flight", "errors", "cpu"];

pub fn configure(config: &mut ServiceConfig) {
    config.service(api::push_load).service(api::get_load).service(api::clear_load);
}

/// The gauges of the products that measure anything.
#[derive(Default)]
pub struct Loads {
    gauges: ArcSwap<HashMap<i64, Arc<Gauges>>>,
    /// What the other nodes have measured.
    heard: ArcSwap<Vec<Report>>,
}

/// One node's measured signals, by product and name.
type Report = HashMap<i64, HashMap<String, Factor>>;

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

    /// This node's measurements, for the other nodes.
    pub fn report(&self, catalogs: &Catalogs) -> String {
        let signals = |catalog: &Catalog| self.measured_here(catalog).map(|(name, load)| (name.into(), load)).collect();
        let measuring = catalogs.all().into_iter().filter(|catalog| catalog.settings.load.measures_anything());
        db::to_json(&measuring.map(|catalog| (catalog.id, signals(&catalog))).collect::<Report>())
    }

    pub fn hear(&self, reports: &[String]) {
        self.heard.store(Arc::new(reports.iter().filter_map(|report| db::from_json(report).ok()).collect()));
    }

    /// Calls in flight add up across nodes. Of any other signal the highest counts.
    fn measured(&self, catalog: &Catalog) -> impl Iterator<Item = (&'static str, Factor)> {
        let heard = self.heard.load();
        let here: SmallVec<[_; 4]> = self.measured_here(catalog).collect();
        let names = if catalog.settings.load.measures_anything() { &SIGNALS[..] } else { &[] };
        names.iter().filter_map(move |&name| {
            let others = heard.iter().filter_map(|report| report.get(&catalog.id)?.get(name).copied());
            let loads = here.iter().filter(|signal| signal.0 == name).map(|signal| signal.1).chain(others);
            let add = |a: Factor, b: Factor| Factor::from_f64(a.to_f64() + b.to_f64()).min(Factor::ONE);
            Some((name, loads.reduce(if name == "in_flight" { add } else { Ord::max })?))
        })
    }

    fn measured_here(&self, catalog: &Catalog) -> impl Iterator<Item = (&'static str, Factor)> {
        self.gauges(catalog).map(|gauges| gauges.signals(&catalog.settings.load)).into_iter().flatten()
    }

    fn gauges(&self, catalog: &Catalog) -> Option<Arc<Gauges>> {
        if !catalog.settings.load.measures_anything() {
            return None;
        }
        if !self.gauges.load().contains_key(&catalog.id) {
            self.gauges.rcu(|known| {
                let mut known = HashMap::clone(known);
                known.entry(catalog.id).or_default();
                known
            });
        }
        self.gauges.load().get(&catalog.id).cloned()
    }
}
