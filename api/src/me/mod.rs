//! What a tenant can see and do with its own credential.

mod keys;

use actix_web::dev::Payload;
use actix_web::web::{self, Data, Json};
use actix_web::{FromRequest, HttpRequest, HttpResponse, get, post};
use futures_util::future::LocalBoxFuture;
use quota_engine::{Code, Timestamp};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_actix_web::service_config::ServiceConfig;

use crate::admission::{Caller, Credentials, credential_of};
use crate::auth::Reply;
use crate::catalog::Catalogs;
use crate::jwt::{self, IssuedToken, Signer, TokenRequest};
use crate::platform::input::{self, Query};
use crate::platform::{Core, Denial, Problem, Result, ids, service};
use crate::usage::{self, Limits, UsageQuery, UsageReport, Whose};

pub fn configure(config: &mut ServiceConfig) {
    config
        .service(get_my_account)
        .service(get_my_usage)
        .service(get_my_limits)
        .service(create_my_token)
        .service(keys::list_my_keys)
        .service(keys::create_my_key)
        .service(keys::rotate_my_key)
        .service(keys::revoke_my_key)
        .service(jwt::get_jwks);
}

/// The tenant behind a request's key or JWT.
pub struct Me(Caller);

impl Me {
    async fn of(request: HttpRequest) -> Result<Self> {
        let core = service::<Core>(&request);
        let credential = credential_of(request.headers())
            .ok_or(Denial::credential("send your key or JWT as `Authorization: Bearer` or `X-API-Key`"))?;
        let (credentials, now) = (service::<Credentials>(&request), core.clock.now());
        // The host's product comes first, so that another cannot get in its way by trusting the same issuer.
        let by_host = service::<Catalogs>(&request).for_host(crate::platform::peer::host(&request));
        let product = by_host.ok().map(|catalog| catalog.id);
        let caller = match credentials.identify(product, credential, now).await {
            Err(denial) if product.is_some() && denial.code == Code::InvalidCredential => {
                credentials.identify(None, credential, now).await?
            }
            identified => identified?,
        };
        if caller.key.as_ref().is_some_and(|key| !key.works_from(core.proxies.client(&request))) {
            return Err(Problem::forbidden("the key may not be used from this address"));
        }
        core.throttle.tenant(caller.tenant.account.tenant).await?;
        Ok(Self(caller))
    }

    fn require_active(&self) -> Result<()> {
        if self.0.tenant.suspended { Err(Problem::new(403, "suspended", "the account is suspended")) } else { Ok(()) }
    }
}

impl FromRequest for Me {
    type Error = Problem;
    type Future = LocalBoxFuture<'static, Result<Self>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        Box::pin(Self::of(request.clone()))
    }
}

/// The account that a credential belongs to.
#[derive(Serialize, ToSchema)]
struct Account {
    id: String,
    plan: String,
    suspended: bool,
    timezone: &'static str,
    period_start: Timestamp,
    period_end: Timestamp,
}

/// Get your account
///
/// Its plan and current billing period.
#[utoipa::path(tag = "Your account", responses((status = 200, description = "The account", body = Account)))]
#[get("/v1/me")]
async fn get_my_account(Me(Caller { tenant, .. }): Me) -> Json<Account> {
    let (period, timezone) = (tenant.account.known_period, tenant.account.calendar.zone.name());
    let (id, plan) = (tenant.slug.to_string(), tenant.plan.to_string());
    Json(Account {
        id,
        plan,
        suspended: tenant.suspended,
        timezone,
        period_start: period.start,
        period_end: period.end,
    })
}

/// Get your usage
///
/// By default, of the current billing period.
#[utoipa::path(tag = "Your account", params(UsageQuery),
    responses((status = 200, description = "The report", content((UsageReport = "application/json"), (String = "text/csv")))))]
#[get("/v1/me/usage")]
async fn get_my_usage(Me(caller): Me, request: HttpRequest, Query(query): Query<UsageQuery>) -> Result<HttpResponse> {
    let account = &caller.tenant.account;
    usage::usage_of(&request, account.product, Some(account.tenant), account.calendar, query).await
}

/// Get your limits
///
/// As they stand for this credential. It spends nothing, and works during a penalty.
#[utoipa::path(tag = "Your account", responses((status = 200, description = "The limits", body = Limits)))]
#[get("/v1/me/limits")]
async fn get_my_limits(Me(caller): Me, request: HttpRequest, core: Data<Core>) -> Result<Json<Limits>> {
    let key = caller.key.map(|key| ids::KEY.show(key.terms.id));
    let whose = Whose { key, user: caller.user.map(Into::into), ip: core.proxies.client(&request) };
    let mut limits = usage::limits_of(&request, &caller.tenant, &whose).await?;
    // One end user's token must not reveal who the others are.
    limits.penalties.retain(|penalty| whose.user.is_none() || penalty.user.is_none() || penalty.user == whose.user);
    Ok(limits)
}

/// Trade your key for a JWT
///
/// It inherits the key's restrictions, limits and penalties, and dies with the key. It cannot manage keys.
#[utoipa::path(tag = "Your account", request_body = TokenRequest, responses((status = 201, description = "The token", body = IssuedToken)))]
#[post("/v1/me/tokens")]
async fn create_my_token(
    me: Me,
    payload: web::Payload,
    core: Data<Core>,
    signer: Data<Signer>,
    catalogs: Data<Catalogs>,
) -> Result<HttpResponse> {
    me.require_active()?;
    let key =
        me.0.key
            .as_deref()
            .filter(|_| !me.0.by_jwt)
            .ok_or_else(|| Problem::forbidden("only a key can be traded for a token"))?;
    let wanted = input::read(payload).await?;
    let token = jwt::issue(
        &signer,
        (&catalogs.get(key.product)?.slug, &me.0.tenant.slug),
        Some(key),
        wanted,
        core.clock.now(),
    )?;
    Ok(Reply::created(token).into_response())
}
