//! A product's settings.

use quota_engine::{Factor, Invalid, LimitSpec, Span};
use serde::{Deserialize, Serialize};
use url::Url;
use utoipa::ToSchema;

use crate::platform::input::{Network, check_count, check_text};
use crate::platform::outbound::{Guard, Leave};

/// A product's settings. In a `PATCH`, each field given replaces the old value, and null restores the default.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(example = json!({"upstream": "https://api.internal.example.com", "load": {"in_flight": 500}}))]
pub struct Settings {
    pub name: Option<String>,
    /// Where the gateway sends calls. Unset, it answers 502 and spends nothing.
    pub upstream: Option<Upstream>,
    /// The host names by which the gateway picks this product. Root only.
    pub hosts: Vec<String>,
    /// Private ranges that this product's upstream and JWKS URLs may reach. Root only.
    pub private_networks: Vec<Network>,
    /// Limits `per` `product` or `ip`, on top of every plan.
    pub limits: Vec<LimitSpec>,
    /// The plan of callers without a credential.
    pub anonymous_plan: String,
    pub load: LoadSettings,
    /// The header in which the gateway and forward-auth find the end user.
    pub user_header: Option<String>,
    /// Linked from refusals.
    #[schema(value_type = Option<String>)]
    pub documentation_url: Option<Url>,
    /// How long the upstream may take to start its answer, once it has the whole request.
    pub header_timeout: Span,
    /// How long a body or a WebSocket may stay silent.
    pub idle_timeout: Span,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            name: None,
            upstream: None,
            hosts: Vec::new(),
            private_networks: Vec::new(),
            limits: Vec::new(),
            anonymous_plan: "anonymous".into(),
            load: LoadSettings::default(),
            user_header: None,
            documentation_url: None,
            header_timeout: Span::seconds(60),
            idle_timeout: Span::seconds(300),
        }
    }
}

/// What to measure of the product's load. Each value marks load 1.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LoadSettings {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latency: Option<LatencyRange>,
    /// Calls in flight from the gateway to the upstream.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub in_flight: Option<u32>,
    /// The share of upstream calls that fail or answer 5xx.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub errors: Option<Factor>,
    /// Whether the CPU of Tallygate's host counts.
    pub cpu: bool,
}

/// The upstream's mean time to its response headers: load 0 up to `healthy`, and 1 from `full`.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LatencyRange {
    pub healthy: Span,
    pub full: Span,
}

/// A URL, or several that share the calls by weight. A URL's path is put before each call's.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a URL such as http://10.0.0.1:3000, or a list of {\"url\", \"weight\"}")]
pub enum Upstream {
    #[schema(value_type = String)]
    One(Url),
    Weighted(Vec<WeightedUrl>),
}

/// One of several upstreams.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct WeightedUrl {
    #[schema(value_type = String)]
    url: Url,
    /// 1 by default; 0 takes no calls.
    weight: Option<u16>,
}

impl Upstream {
    fn targets(&self) -> impl Iterator<Item = (&Url, u32)> + Clone {
        let (one, many) = match self {
            Self::One(url) => (Some((url, 1)), &[][..]),
            Self::Weighted(list) => (None, &list[..]),
        };
        one.into_iter().chain(many.iter().map(|target| (&target.url, target.weight.map_or(1, u32::from))))
    }

    /// A URL drawn by weight from those that have not `failed`.
    pub fn pick(&self, failed: &[&Url]) -> Option<&Url> {
        let mut targets = self.targets().filter(|(url, _)| !failed.contains(url));
        let mut lot = fastrand::u32(..targets.clone().map(|(_, weight)| weight).sum::<u32>().max(1));
        let drawn = targets.find(|&(_, weight)| lot.checked_sub(weight).map(|rest| lot = rest).is_none());
        drawn.map(|(url, _)| url)
    }

    pub(super) async fn vet(
        &self,
        field: &str,
        guard: &Guard,
        leave: &mut Leave,
        by_root: bool,
    ) -> Result<(), Invalid> {
        check_count(field, self.targets().count(), 64)?;
        Invalid::unless(self.targets().any(|(_, weight)| weight > 0), field, "needs a URL with a weight above 0")?;
        for (url, _) in self.targets() {
            Invalid::unless(
                url.query().is_none() && url.fragment().is_none(),
                field,
                "must have no query or fragment",
            )?;
            guard.vet(field, url, leave, by_root).await?;
        }
        Ok(())
    }
}

impl Settings {
    /// Checks what can be checked without the rest of the catalog, and puts host names in lower case.
    pub(super) fn normalize(&mut self) -> Result<(), Invalid> {
        self.name.iter().try_for_each(|name| check_text("name", name, 200))?;
        check_count("hosts", self.hosts.len(), 100)?;
        check_count("private_networks", self.private_networks.len(), 100)?;
        for host in &mut self.hosts {
            let parsed = url::Host::parse(host).ok().filter(|_| !host.contains('*'));
            let reason =
                || Invalid::new("hosts", format!("`{host}` is not a host name without scheme, port or wildcard"));
            *host = parsed.ok_or_else(reason)?.to_string();
        }
        let header_name = |name: &String| actix_web::http::header::HeaderName::try_from(name).is_ok();
        Invalid::unless(self.user_header.iter().all(header_name), "user_header", "is not a header name")?;
        let web_link = |url: &Url| matches!(url.scheme(), "http" | "https");
        Invalid::unless(
            self.documentation_url.iter().all(web_link),
            "documentation_url",
            "must be an http or https URL",
        )?;
        let LoadSettings { latency, in_flight, errors, .. } = self.load;
        Invalid::unless(
            latency.is_none_or(|range| range.healthy < range.full),
            "load.latency.full",
            "must be above `healthy`",
        )?;
        Invalid::unless(in_flight != Some(0), "load.in_flight", "must be at least 1")?;
        let is_share = |share| Factor::ZERO < share && share <= Factor::ONE;
        Invalid::unless(errors.is_none_or(is_share), "load.errors", "must be above 0 and at most 1")
    }
}

impl LoadSettings {
    pub fn measures_anything(&self) -> bool {
        self.latency.is_some() || self.in_flight.is_some() || self.errors.is_some() || self.cpu
    }
}
