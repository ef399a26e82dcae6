//! From a key or a JWT to the caller.

use std::sync::Arc;

use actix_web::http::header::{ACCESS_CONTROL_REQUEST_METHOD, HeaderMap, ORIGIN};
use actix_web::web::Data;
use compact_str::CompactString;
use quota_engine::Timestamp;

use crate::auth::bearer;
use crate::jwt::{Holder, Verifier};
use crate::keys::{ActiveKey, Keys};
use crate::platform::Denial;
use crate::platform::secrets::Digest;
use crate::tenants::{ActiveTenant, Tenants};

const UNKNOWN: Denial = Denial::credential("the credential is unknown");

pub struct Caller {
    pub tenant: Arc<ActiveTenant>,
    pub key: Option<Arc<ActiveKey>>,
    /// The user that a JWT names.
    pub user: Option<CompactString>,
    pub by_jwt: bool,
}

pub struct Credentials {
    pub keys: Data<Keys>,
    pub tenants: Data<Tenants>,
    pub verifier: Verifier,
}

impl Credentials {
    /// With a `product`, another product's credential is as good as unknown.
    pub async fn identify(&self, product: Option<i64>, credential: &str, now: Timestamp) -> Result<Caller, Denial> {
        let digest = Digest::of(credential);
        // An imported secret can have any shape, so keys are looked for first.
        let (key, holder) = match self.keys.id_of(product, digest)? {
            Some(id) => (Some(id), None),
            None if is_jwt(credential) => {
                let holder = self.verifier.holder(product, credential, digest, now).await?;
                (holder.key, Some(holder))
            }
            None => return Err(UNKNOWN),
        };
        let key = match key {
            Some(id) => Some(self.keys.get(id).await?),
            None => None,
        };
        if let Some(key) = &key {
            if product.is_some_and(|product| product != key.product) {
                return Err(UNKNOWN);
            }
            if key.works_until <= now {
                return Err(Denial::credential("the key is expired, disabled or revoked"));
            }
            self.keys.note_use(key, now);
        }
        let id = key.as_ref().map(|key| key.tenant).or(holder.as_ref().map(|holder| holder.tenant)).ok_or(UNKNOWN)?;
        let tenant = self.tenants.get(id, now).await?;
        if tenant.archived {
            return Err(Denial::credential("the credential's tenant is archived"));
        }
        Ok(Caller { tenant, key, by_jwt: holder.is_some(), user: holder.and_then(|Holder { user, .. }| user) })
    }
}

fn is_jwt(credential: &str) -> bool {
    credential.bytes().filter(|&byte| byte == b'.').count() == 2
}

/// `X-API-Key` comes first, which leaves `Authorization` free for the upstream's own use.
pub fn credential_of(headers: &HeaderMap) -> Option<&str> {
    let key = headers.get("x-api-key").filter(|value| !value.is_empty());
    key.map(|value| value.to_str().unwrap_or("not text")).or_else(|| bearer(headers))
}

/// A browser asks this before a cross-origin call, and never sends a credential with it.
pub fn is_preflight(method: &str, headers: &HeaderMap) -> bool {
    method == "OPTIONS" && headers.contains_key(ORIGIN) && headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD)
}
