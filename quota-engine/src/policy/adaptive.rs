use serde::{Deserialize, Serialize};

use crate::{Factor, Invalid};

const MAX_POINTS: usize = 32;

/// How a plan's rate limits follow the product's load.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct Adaptive {
    /// Pairs of load and factor, by rising load. Linear between them, level beyond them.
    #[serde(default)]
    #[cfg_attr(feature = "openapi", schema(value_type = Vec<Vec<f64>>, example = json!([[0.0, 1.2], [0.6, 1.0], [1.0, 0.5]])))]
    pub curve: Vec<(Factor, Factor)>,
    /// Above this load a share of the plan's calls is refused, rising to all of them at load 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shed_above: Option<Factor>,
}

impl Adaptive {
    pub(super) fn check(&self) -> Result<(), Invalid> {
        let useful = !self.curve.is_empty() || self.shed_above.is_some();
        Invalid::unless(useful, "curve", "needs at least one point, unless `shed_above` is set")?;
        Invalid::unless(self.curve.len() <= MAX_POINTS, "curve", format_args!("may have at most {MAX_POINTS} points"))?;
        let rising = self.curve.is_sorted_by(|a, b| a.0 < b.0) && self.curve.iter().all(|p| p.0 <= Factor::ONE);
        Invalid::unless(rising, "curve", "its loads must rise, from 0 to at most 1")?;
        Invalid::unless(self.shed_above.is_none_or(|load| load < Factor::ONE), "shed_above", "must be below 1")
    }

    /// The factor at `load`. With no signal it is 1.
    pub fn factor(&self, load: Option<Factor>) -> Factor {
        let Some(load) = load else { return Factor::ONE };
        let (below, above) = self.curve.split_at(self.curve.partition_point(|point| point.0 <= load));
        match (below.last(), above.first()) {
            (Some(&(from, factor)), Some(&(to, target))) => {
                factor.towards(target, load.saturating_sub(from).billionths(), to.saturating_sub(from).billionths())
            }
            (Some(&(_, factor)), None) | (None, Some(&(_, factor))) => factor,
            (None, None) => Factor::ONE,
        }
    }

    /// The share of calls to refuse at `load`.
    pub fn shed_share(&self, load: Option<Factor>) -> Factor {
        load.zip(self.shed_above).map_or(Factor::ZERO, |(load, from)| {
            Factor::share(load.saturating_sub(from).billionths(), Factor::ONE.saturating_sub(from).billionths())
        })
    }
}
