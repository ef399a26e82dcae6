//! From a JWT to the tenant that it stands for. A token's signature is checked once a minute, not on each call.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use actix_web::web::Data;
use compact_str::CompactString;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Header, Validation};
use quick_cache::sync::Cache;
use quota_engine::{Span, Timestamp};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::issuers::{ActiveIssuer, Issuers};
use super::jwks::PublicKey;
use super::own::Claims;
use super::signing_keys::Signer;
use crate::auth::Tx;
use crate::catalog::Catalogs;
use crate::platform::input::{check_id, check_text};
use crate::platform::secrets::Digest;
use crate::platform::{Core, Denial, ids};
use crate::tenants;

const CAPACITY: usize = 200_000;
const MAX_TOKEN_BYTES: usize = 16 << 10;
const RECHECK_AFTER: Duration = Duration::from_secs(60);
/// A token of a tenant that does not exist is looked up this often, or after a change, so it cannot flood
/// the database.
const RECHECK_UNKNOWN_AFTER: Duration = Duration::from_millis(500);
/// An issuer's clock may run this far ahead of ours. Expiry gets no such leeway.
const NOT_BEFORE_LEEWAY: Span = Span::seconds(30);

const MALFORMED: Denial = Denial::credential("the credential is unknown");
const EXPIRED: Denial = Denial::credential("the token has expired");

/// Whom a token stands for.
#[derive(Clone)]
pub struct Holder {
    pub tenant: i64,
    pub key: Option<i64>,
    pub user: Option<CompactString>,
}

#[derive(Clone)]
struct Verified {
    holder: Result<Holder, Denial>,
    expires_at: Timestamp,
    /// Tallygate's own tokens follow the test clock, and outside ones real time.
    own: bool,
    /// Gone once the key or its issuer is withdrawn.
    signed_by: Weak<PublicKey>,
    checked_at: Instant,
    /// The revision of the records at which the tenant was looked for.
    revision: i64,
}

pub struct Verifier {
    core: Data<Core>,
    catalogs: Data<Catalogs>,
    signer: Data<Signer>,
    issuers: Data<Issuers>,
    verified: Cache<(Option<i64>, Digest), Verified>,
    /// A tenant's id never changes, so its tokens work while the database is away.
    tenant_ids: Cache<(i64, CompactString), i64>,
}

impl Verifier {
    pub fn new(core: Data<Core>, catalogs: Data<Catalogs>, signer: Data<Signer>, issuers: Data<Issuers>) -> Self {
        Self { core, catalogs, signer, issuers, verified: Cache::new(CAPACITY), tenant_ids: Cache::new(CAPACITY) }
    }

    /// With no `product`, the token must fit exactly one.
    pub async fn holder(
        &self,
        product: Option<i64>,
        token: &str,
        digest: Digest,
        now: Timestamp,
    ) -> Result<Holder, Denial> {
        let current = |verified: &Verified| {
            let lifetime = match verified.holder {
                Ok(_) => RECHECK_AFTER,
                Err(_) if verified.revision == self.core.feed.applied() => RECHECK_UNKNOWN_AFTER,
                Err(_) => Duration::ZERO,
            };
            verified.signed_by.strong_count() > 0 && verified.checked_at.elapsed() < lifetime
        };
        let verified = match self.verified.get(&(product, digest)).filter(current) {
            Some(verified) => verified,
            None => {
                let verified = Box::pin(self.verify(product, token)).await?;
                self.verified.insert((product, digest), verified.clone());
                verified
            }
        };
        let now = if verified.own || !self.core.clock.stands_still() { now } else { Timestamp::system() };
        if now < verified.expires_at { verified.holder } else { Err(EXPIRED) }
    }

    async fn verify(&self, product: Option<i64>, token: &str) -> Result<Verified, Denial> {
        if token.len() > MAX_TOKEN_BYTES {
            return Err(MALFORMED);
        }
        // Read unverified only to choose the keys that must then verify it.
        let unverified = jsonwebtoken::dangerous::insecure_decode::<Value>(token).map_err(|_| MALFORMED)?;
        if let Some(key) = self.signer.public_key(&unverified.header) {
            return self.verify_own(product, token, &key).await;
        }
        let issuers = self.issuers.named(unverified.claims["iss"].as_str().unwrap_or_default());
        let mut accepted: Option<(&ActiveIssuer, _)> = None;
        let mut denial = Denial::credential("the token's issuer or signing key is unknown");
        for issuer in issuers.iter().filter(|issuer| product.is_none_or(|product| product == issuer.product)) {
            match self.signed_claims(issuer, &unverified.header, token).await {
                Ok(_) if accepted.as_ref().is_some_and(|(first, _)| first.product != issuer.product) => {
                    return Err(Denial::AMBIGUOUS);
                }
                Ok(signed) => drop(accepted.get_or_insert((issuer, signed))),
                Err(refused) => denial = refused,
            }
        }
        let (issuer, (key, claims)) = accepted.ok_or(denial)?;
        self.accept_outside(issuer, &key, &claims).await
    }

    async fn verify_own(&self, product: Option<i64>, token: &str, key: &Arc<PublicKey>) -> Result<Verified, Denial> {
        let catalogs = self.catalogs.all();
        let audiences = catalogs.iter().filter(|catalog| product.is_none_or(|product| product == catalog.id));
        let claims: Claims = decode(token, key, &self.signer.issuer, audiences.map(|catalog| &catalog.slug))?;
        let product = catalogs.iter().find(|catalog| catalog.slug == claims.aud).ok_or(MALFORMED)?.id;
        let holder = Holder {
            tenant: self.find_tenant(product, &claims.sub).await?.ok_or(MALFORMED)?,
            key: claims.key.map(|id| ids::KEY.parse(&id)).transpose().map_err(|_| MALFORMED)?,
            user: claims.user.map(Into::into),
        };
        let expires_at = Timestamp::from_micros(claims.exp.saturating_mul(1_000_000));
        Ok(Verified {
            holder: Ok(holder),
            expires_at,
            own: true,
            signed_by: Arc::downgrade(key),
            checked_at: Instant::now(),
            revision: self.core.feed.applied(),
        })
    }

    async fn signed_claims(
        &self,
        issuer: &ActiveIssuer,
        header: &Header,
        token: &str,
    ) -> Result<(Arc<PublicKey>, Value), Denial> {
        let keys = match &issuer.remote_keys {
            Some(remote) => {
                let client = self.core.outbound.client(issuer.product, &self.catalogs.get(issuer.product)?.leave);
                let unreachable = Denial { reason: "the issuer's keys cannot be fetched", ..Denial::UNAVAILABLE };
                remote.candidates(header, client).await.ok_or(unreachable)?
            }
            None => issuer.given_keys.iter().filter(|key| key.fits(header)).cloned().collect(),
        };
        let mut outcome = Err(Denial::credential("the issuer has no key with the token's id and algorithm"));
        for key in keys {
            outcome = outcome.or_else(|_| {
                decode(token, &key, &issuer.spec.issuer, [&issuer.spec.audience]).map(|claims| (key, claims))
            });
        }
        outcome
    }

    async fn accept_outside(
        &self,
        issuer: &ActiveIssuer,
        key: &Arc<PublicKey>,
        claims: &Value,
    ) -> Result<Verified, Denial> {
        let time = |name: &str| claims[name].as_f64().map(|seconds| Timestamp::from_micros((seconds * 1e6) as i64));
        let (now, expires_at) = (Timestamp::system(), time("exp").ok_or(MALFORMED)?);
        if expires_at <= now {
            return Err(EXPIRED);
        }
        if !claims["nbf"].is_null() && time("nbf").is_none_or(|start| now + NOT_BEFORE_LEEWAY < start) {
            return Err(Denial::credential("the token is not valid yet"));
        }
        let slug = claim(claims, &issuer.spec.tenant_claim).filter(|slug| check_id("", slug).is_ok());
        let slug = slug.ok_or(Denial::credential("the token has no usable tenant claim"))?;
        let user = issuer
            .spec
            .user_claim
            .as_ref()
            .and_then(|name| claim(claims, name))
            .filter(|user| check_text("", user, 255).is_ok());
        let revision = self.core.feed.applied();
        let tenant = match self.find_tenant(issuer.product, &slug).await? {
            Some(tenant) => Ok(tenant),
            None => self.provision(issuer, &slug).await,
        };
        let holder = tenant.map(|tenant| Holder { tenant, key: None, user: user.map(Into::into) });
        Ok(Verified {
            holder,
            expires_at,
            own: false,
            signed_by: Arc::downgrade(key),
            checked_at: Instant::now(),
            revision,
        })
    }

    async fn find_tenant(&self, product: i64, slug: &str) -> Result<Option<i64>, Denial> {
        let name = (product, slug.into());
        if let Some(id) = self.tenant_ids.get(&name) {
            return Ok(Some(id));
        }
        let found = tenants::find(&self.core.db.reader, product, &[slug], self.core.clock.now()).await?;
        Ok(found.get(slug).map(|row| row.id).inspect(|&id| self.tenant_ids.insert(name, id)))
    }

    async fn provision(&self, issuer: &ActiveIssuer, slug: &str) -> Result<i64, Denial> {
        let plan = &issuer.spec.provision.as_ref().ok_or(Denial::forbidden("the token's tenant does not exist"))?.plan;
        let tx = Tx::begin(&self.core, issuer.product).await?;
        // Another first call may have got here before this one.
        if let Some(tenant) = tenants::find(&tx.db, tx.product, &[slug], tx.now).await?.get(slug) {
            return Ok(tenant.id);
        }
        let counted = self.core.throttle.count(issuer.provisioning.clone(), issuer.serial).await;
        counted.map_err(|_| Denial::forbidden("too many tenants have been created in the last hour"))?;
        let catalog = self.catalogs.get(tx.product)?;
        catalog.open_plan("", plan).map_err(|_| Denial::forbidden("the plan for new tenants is archived"))?;
        let tenant = tenants::provision(&tx, &catalog, slug, plan).await?;
        tx.audit(format!("issuer:{}", issuer.slug), "PUT", &format!("/v1/tenants/{slug}")).await?;
        tx.save().await?;
        Ok(tenant.id)
    }
}

/// Checks the signature, with the key's own algorithm, and the issuer and audience. Times are left to the caller,
/// because the library reads the system clock.
fn decode<'a, T: DeserializeOwned>(
    token: &str,
    key: &PublicKey,
    issuer: &str,
    audiences: impl IntoIterator<Item = &'a String>,
) -> Result<T, Denial> {
    let mut validation = Validation::new(key.algorithm);
    validation.set_issuer(&[issuer]);
    validation.set_audience(&Vec::from_iter(audiences));
    validation.set_required_spec_claims(&["exp", "iss", "aud"]);
    validation.validate_exp = false;
    jsonwebtoken::decode(token, &key.key, &validation).map(|data| data.claims).map_err(|error| match error.kind() {
        ErrorKind::InvalidAudience | ErrorKind::InvalidIssuer => {
            Denial::credential("the token is for another audience or issuer")
        }
        ErrorKind::MissingRequiredClaim(_) => Denial::credential("the token needs `iss`, `aud` and `exp`"),
        _ => Denial::credential("the token's signature or form is not valid"),
    })
}

/// A text or whole-number claim, by its own name or by a dotted path.
fn claim(claims: &Value, name: &str) -> Option<String> {
    match claims.get(name).or_else(|| name.split('.').try_fold(claims, |value, step| value.get(step)))? {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) if !number.is_f64() => Some(number.to_string()),
        _ => None,
    }
}
