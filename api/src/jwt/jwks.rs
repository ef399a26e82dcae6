//! An issuer's public keys: given, or fetched and cached through rotations and outages.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jsonwebtoken::{Algorithm, DecodingKey, Header};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use url::Url;
use utoipa::ToSchema;

const REFRESH_AFTER: Duration = Duration::from_secs(300);
/// How long the last good keys serve while their issuer is down.
const STALE_LIMIT: Duration = Duration::from_secs(86_400);
/// Tokens with unknown key ids cause one fetch in this time, however many there are.
const COOL_DOWN: Duration = Duration::from_secs(2);
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_DOCUMENT_BYTES: usize = 256 << 10;
const MAX_KEYS: usize = 32;

/// Public keys, as RFC 7517 writes them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct KeySet {
    #[schema(value_type = Vec<Object>)]
    pub keys: Vec<Map<String, Value>>,
}

/// A public key, and the one algorithm that it may be used with.
pub struct PublicKey {
    id: Option<String>,
    pub algorithm: Algorithm,
    pub key: DecodingKey,
}

impl PublicKey {
    /// `None` for anything but an RS256, ES256 or EdDSA signing key.
    pub fn from_jwk(jwk: &Map<String, Value>) -> Option<Arc<Self>> {
        let text = |name: &str| jwk.get(name).and_then(Value::as_str);
        let (algorithm, name, key) = match (text("kty")?, text("crv")) {
            ("RSA", _) => (Algorithm::RS256, "RS256", DecodingKey::from_rsa_components(text("n")?, text("e")?)),
            ("EC", Some("P-256")) => {
                (Algorithm::ES256, "ES256", DecodingKey::from_ec_components(text("x")?, text("y")?))
            }
            ("OKP", Some("Ed25519")) => (Algorithm::EdDSA, "EdDSA", DecodingKey::from_ed_components(text("x")?)),
            _ => return None,
        };
        let meant_for_this =
            text("alg").is_none_or(|alg| alg == name) && text("use").is_none_or(|purpose| purpose == "sig");
        meant_for_this.then_some(Arc::new(Self { id: text("kid").map(Into::into), algorithm, key: key.ok()? }))
    }

    pub fn fits(&self, header: &Header) -> bool {
        self.algorithm == header.alg && (self.id.is_none() || header.kid.is_none() || self.id == header.kid)
    }
}

impl KeySet {
    pub fn usable(&self) -> Vec<Arc<PublicKey>> {
        self.keys.iter().filter_map(PublicKey::from_jwk).take(MAX_KEYS).collect()
    }
}

pub struct RemoteKeys {
    url: Url,
    fetched: Mutex<Option<(Instant, Vec<Arc<PublicKey>>)>>,
    /// When a fetch last ended. Its lock makes callers share one fetch.
    tried_at: tokio::sync::Mutex<Option<Instant>>,
}

struct Cached {
    keys: Vec<Arc<PublicKey>>,
    /// Whether it is time to fetch them again.
    due: bool,
}

impl RemoteKeys {
    pub fn new(url: Url) -> Arc<Self> {
        Arc::new(Self { url, fetched: Mutex::default(), tried_at: Default::default() })
    }

    /// The keys that could have signed a token. `None` if the issuer's keys cannot be had at all.
    pub async fn candidates(self: &Arc<Self>, header: &Header, client: awc::Client) -> Option<Vec<Arc<PublicKey>>> {
        match self.cached(header, Instant::now()) {
            Some(Cached { keys, due }) if !keys.is_empty() => {
                if due && self.tried_at.try_lock().is_ok() {
                    actix_web::rt::spawn(self.clone().refresh(client));
                }
                Some(keys)
            }
            _ => {
                // Its own task, so that a caller who hangs up cannot cut the fetch short of its cool-down.
                let _ = actix_web::rt::spawn(self.clone().refresh(client)).await;
                self.cached(header, Instant::now()).map(|cached| cached.keys)
            }
        }
    }

    fn cached(&self, header: &Header, now: Instant) -> Option<Cached> {
        let fetched = self.fetched.lock();
        let (at, keys) = fetched.as_ref().filter(|(at, _)| now - *at < STALE_LIMIT)?;
        Some(Cached {
            keys: keys.iter().filter(|key| key.fits(header)).cloned().collect(),
            due: now - *at >= REFRESH_AFTER,
        })
    }

    async fn refresh(self: Arc<Self>, client: awc::Client) {
        let mut tried_at = self.tried_at.lock().await;
        if tried_at.is_some_and(|at| at.elapsed() < COOL_DOWN) {
            return;
        }
        match tokio::time::timeout(FETCH_TIMEOUT, self.fetch(&client)).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(keys) => *self.fetched.lock() = Some((Instant::now(), keys)),
            Err(error) => tracing::warn!(host = self.url.host_str(), %error, "cannot fetch an issuer's keys"),
        }
        *tried_at = Some(Instant::now());
    }

    async fn fetch(&self, client: &awc::Client) -> Result<Vec<Arc<PublicKey>>, Box<dyn std::error::Error>> {
        let mut response = client.get(self.url.as_str()).insert_header(("user-agent", "tallygate")).send().await?;
        if !response.status().is_success() {
            return Err(format!("it answered {}", response.status()).into());
        }
        Ok(serde_json::from_slice::<KeySet>(&response.body().limit(MAX_DOCUMENT_BYTES).await?)?.usable())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// How many keys serve at this age, and whether a fetch is due.
    fn at_age(seconds: u64) -> Option<(usize, bool)> {
        let set = json!({"keys": [{"kty": "OKP", "crv": "Ed25519", "x": "A".repeat(43)}]});
        let (remote, fetched_at) = (RemoteKeys::new("https://issuer.invalid/".parse().unwrap()), Instant::now());
        *remote.fetched.lock() = Some((fetched_at, serde_json::from_value::<KeySet>(set).unwrap().usable()));
        let cached = remote.cached(&Header::new(Algorithm::EdDSA), fetched_at + Duration::from_secs(seconds));
        cached.map(|cached| (cached.keys.len(), cached.due))
    }

    #[test]
    fn a_fetch_is_due_after_five_minutes() {
        assert_eq!([at_age(299), at_age(300)], [Some((1, false)), Some((1, true))]);
    }

    #[test]
    fn the_last_good_keys_serve_for_a_day() {
        assert_eq!([at_age(600), at_age(86_399), at_age(86_400)], [Some((1, true)), Some((1, true)), None]);
    }
}
