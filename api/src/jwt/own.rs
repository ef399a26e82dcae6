//! The tokens that Tallygate issues.

use actix_web::web::{Data, Path};
use actix_web::{HttpResponse, post};
use quota_engine::{Invalid, Span, Timestamp};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::signing_keys::{LONGEST_TTL, Signer};
use crate::auth::{Reply, Tx, Write};
use crate::catalog::Catalogs;
use crate::keys::ActiveKey;
use crate::platform::input::check_text;
use crate::platform::{Result, ids};
use crate::tenants;

const DEFAULT_TTL: Span = Span::seconds(3600);

#[derive(Serialize, Deserialize)]
pub(super) struct Claims {
    iss: String,
    /// The product's id.
    pub aud: String,
    /// The tenant's id.
    pub sub: String,
    iat: i64,
    pub exp: i64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// The key that the token was traded for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
}

/// A JWT to issue.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"ttl": "15m", "user": "user-17"}))]
pub struct TokenRequest {
    /// One hour by default, and 30 days at most.
    ttl: Option<Span>,
    /// The end user, for limits `per` `user` and for penalties.
    user: Option<String>,
}

/// A JWT that works wherever a key does.
#[derive(Serialize, ToSchema)]
pub struct IssuedToken {
    token: String,
    expires_at: Timestamp,
}

/// A token for a key inherits the key's restrictions, limits and penalties, and dies with it.
pub fn issue(
    signer: &Signer,
    (product, tenant): (&str, &str),
    key: Option<&ActiveKey>,
    request: TokenRequest,
    now: Timestamp,
) -> Result<IssuedToken> {
    let ttl = request.ttl.unwrap_or(DEFAULT_TTL);
    Invalid::unless(
        (Span::seconds(1)..=LONGEST_TTL).contains(&ttl),
        "ttl",
        format_args!("must be from 1s to {LONGEST_TTL}"),
    )?;
    request.user.iter().try_for_each(|user| check_text("user", user, 255))?;
    let expires_at = (now + ttl).min(key.map_or(Timestamp::NEVER, |key| key.works_until)).floor(Span::seconds(1));
    let claims = Claims {
        iss: signer.issuer.clone(),
        aud: product.into(),
        sub: tenant.into(),
        iat: now.to_utc().timestamp(),
        exp: expires_at.to_utc().timestamp(),
        user: request.user,
        key: key.map(|key| ids::KEY.show(key.terms.id)),
    };
    Ok(IssuedToken { token: signer.sign(&claims)?, expires_at })
}

/// Issue a JWT for a tenant
///
/// It shares the tenant's allowance with the tenant's keys. `/.well-known/jwks.json` has the public keys.
#[utoipa::path(tag = "JWTs", request_body = TokenRequest, responses((status = 201, description = "The token", body = IssuedToken)))]
#[post("/v1/tenants/{id}/tokens")]
pub async fn create_tenant_token(
    write: Write,
    signer: Data<Signer>,
    catalogs: Data<Catalogs>,
    id: Path<String>,
) -> Result<HttpResponse> {
    let request = write.json()?;
    let create = async |tx: &Tx| {
        tenants::require_live(tx, &id).await?;
        Ok(Reply::created(issue(&signer, (&catalogs.get(tx.product)?.slug, &id), None, request, tx.now)?))
    };
    write.commit(create).await
}
