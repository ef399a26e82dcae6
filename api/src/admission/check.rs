//! The check API.

use std::borrow::Cow;
use std::collections::BTreeMap;

use actix_web::http::header::{self, HeaderValue};
use actix_web::web::{Data, Payload};
use actix_web::{HttpRequest, HttpResponse, post};
use quota_engine::{Attempt, Code, Dimensions, Invalid, Name, POINTS, Role, Span};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use utoipa::ToSchema;

use super::holds::{check_amounts, check_ttl, show_hold_id};
use super::{Admission, Decision, Holding, Inquiry, rate_limit_headers};
use crate::auth::Checker;
use crate::catalog::{Catalog, Catalogs, check_quantity};
use crate::platform::input::{self, check_count, check_text};
use crate::platform::{Problem, Result, db, peer};

/// They are part of the ledger's key, and PostgreSQL bounds the size of an index entry.
const MAX_DIMENSION_BYTES: usize = 2000;
const MAX_BATCH: usize = 1000;
/// Room for a full batch of JWTs.
const MAX_BATCH_BODY: usize = 8 << 20;

/// A call to decide. Every field is optional.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"credential": "tg_...", "method": "GET", "path": "/search", "ip": "192.0.2.7"}))]
pub struct Check<'a> {
    /// The caller's key or JWT.
    #[serde(borrow)]
    credential: Option<Text<'a>>,
    #[serde(borrow)]
    method: Option<Text<'a>>,
    #[serde(borrow)]
    path: Option<Text<'a>>,
    /// The caller's address.
    #[serde(borrow)]
    ip: Option<Text<'a>>,
    /// The end user, unless the JWT names one.
    #[serde(borrow)]
    user: Option<Text<'a>>,
    /// In place of the route's.
    cost: Option<u64>,
    /// Amounts of custom meters.
    #[schema(value_type = Option<BTreeMap<String, u64>>)]
    usage: Option<BTreeMap<Name, u64>>,
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    dimensions: Option<Dimensions>,
    /// Reserve the cost and any concurrency slot for this long, up to 7 days, and settle later.
    hold: Option<Span>,
}

/// Text.
#[derive(Deserialize, ToSchema)]
#[schema(value_type = String)]
pub struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// A verdict.
#[derive(Serialize, ToSchema)]
pub struct CheckResult<'a> {
    allowed: bool,
    code: Code,
    /// The status to answer the caller with.
    status: u16,
    tenant: Option<&'a str>,
    cost: u64,
    /// How long an allowed call must wait before it goes on.
    delay_ms: u64,
    /// When a refused call would pass. Null where time alone will not help.
    retry_after_ms: Option<u64>,
    /// Every limit that applies: the plan's in order, then the key's and the product's.
    #[schema(value_type = Vec<LimitState>)]
    limits: SmallVec<[LimitState<'a>; 4]>,
    /// On a refusal, the limits that refuse.
    #[serde(skip_serializing_if = "Option::is_none")]
    violated: Option<Vec<&'a str>>,
    /// The shadow limits that would have refused.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    shadow_violated: Vec<&'a str>,
    /// Why the call was refused, where no limit is the reason.
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    hold: Option<String>,
}

/// A limit after the call.
#[derive(Serialize, ToSchema)]
pub struct LimitState<'a> {
    name: &'a str,
    limit: u64,
    remaining: u64,
    /// Until it is whole again. Null if it never will be.
    reset_ms: Option<u64>,
    /// Present for a limit in shadow mode.
    #[serde(skip_serializing_if = "Option::is_none")]
    shadow: Option<bool>,
}

impl Check<'_> {
    fn inquiry(&mut self, catalog: &Catalog) -> Result<Inquiry<'_>, Invalid> {
        let (mut amounts, dimensions) =
            (self.usage.take().unwrap_or_default(), self.dimensions.take().unwrap_or_default());
        fn text<'t>(field: &'t Option<Text>) -> Option<&'t str> {
            field.as_ref().map(|text| &*text.0)
        }
        check_amounts(&amounts, catalog)?;
        check_quantity("cost", self.cost.unwrap_or(0))?;
        let points = amounts.remove(POINTS);
        Invalid::unless(points.zip(self.cost).is_none_or(|(a, b)| a == b), "cost", "differs from `usage.points`")?;
        check_count("dimensions", dimensions.len(), 8)?;
        for (name, value) in &dimensions {
            catalog.check_dimension("dimensions", name)?;
            check_text("dimensions", value, 64)?;
        }
        let short = dimensions.is_empty() || db::to_json(&dimensions).len() <= MAX_DIMENSION_BYTES;
        Invalid::unless(short, "dimensions", format_args!("may have at most {MAX_DIMENSION_BYTES} bytes in all"))?;
        let user = text(&self.user).filter(|user| !user.is_empty());
        user.iter().try_for_each(|user| check_text("user", user, 255))?;
        let address = |ip| peer::address(ip).ok_or_else(|| Invalid::new("ip", "is not an IPv4 or IPv6 address"));
        Ok(Inquiry {
            credential: text(&self.credential),
            method: text(&self.method),
            path: text(&self.path),
            address: text(&self.ip).map(address).transpose()?,
            user,
            amounts,
            cost: self.cost.or(points),
            dimensions,
            holding: self.hold.map(|ttl| check_ttl("hold", ttl)).transpose()?.map_or(Holding::Never, Holding::Reserved),
        })
    }
}

fn result(decision: &Decision) -> CheckResult<'_> {
    let verdict = &decision.verdict;
    let limits = verdict.limits.iter().map(|limit| LimitState {
        name: &limit.name,
        limit: limit.capacity,
        remaining: limit.remaining,
        reset_ms: limit.reset.map(Span::millis_rounded_up),
        shadow: (limit.role == Role::Shadow).then_some(true),
    });
    CheckResult {
        allowed: verdict.is_allowed(),
        code: verdict.code,
        status: verdict.status,
        tenant: decision.tenant(),
        cost: decision.facts.cost,
        delay_ms: verdict.delay.millis_rounded_up(),
        retry_after_ms: verdict.retry_after.map(Span::millis_rounded_up),
        limits: limits.collect(),
        violated: (!verdict.is_allowed()).then(|| verdict.violated().map(|limit| limit.name.as_str()).collect()),
        shadow_violated: verdict.shadow_violated().map(|limit| limit.name.as_str()).collect(),
        message: decision.reason,
        hold: verdict.hold.map(show_hold_id),
    }
}

fn json(value: &impl Serialize, results: usize) -> Result<HttpResponse> {
    let mut body = Vec::with_capacity(384 * results);
    serde_json::to_writer(&mut body, value).map_err(Problem::internal)?;
    let mut response = HttpResponse::with_body(actix_web::http::StatusCode::OK, body).map_into_boxed_body();
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    Ok(response)
}

/// Decide a call
///
/// Authenticates the caller, prices the call, enforces every limit and records the usage, all before it answers.
/// Every verdict is a 200; its `status` and the reply's rate-limit headers are what to send on.
#[utoipa::path(tag = "Deciding", request_body = Check, responses((status = 200, description = "The verdict", body = CheckResult, headers(
    ("RateLimit" = String, description = "What is left of each limit"),
    ("RateLimit-Policy" = String, description = "The size and window of each limit"),
    ("X-RateLimit-Limit" = u64, description = "The size of the limit with the fewest such calls left"),
    ("X-RateLimit-Remaining" = u64, description = "What is left of it"),
    ("X-RateLimit-Reset" = u64, description = "When it is whole again, in epoch seconds"),
    ("Retry-After" = u64, description = "On a refusal that time will lift, in seconds")))))]
#[post("/v1/check")]
pub async fn check(
    Checker(access): Checker,
    request: HttpRequest,
    payload: Payload,
    admission: Data<Admission>,
    catalogs: Data<Catalogs>,
) -> Result<HttpResponse> {
    let body = input::body(&mut payload.into_inner(), input::MAX_BODY).await?;
    let catalog = catalogs.get(access.product)?;
    let attempt = input::idempotency_key(&request)?.map(|key| Attempt::new(key, &body));
    let mut check: Check = input::json(&body)?;
    let decision =
        admission.queue(&catalog, check.inquiry(&catalog)?, attempt).await.await.map_err(|_| Problem::key_reused())?;
    let mut response = json(&result(&decision), 1)?;
    rate_limit_headers(&decision.verdict, response.headers_mut());
    Ok(response)
}

/// Calls to decide.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"checks": [{"credential": "tg_...", "path": "/search"}, {"credential": "tg_...", "cost": 5}]}))]
pub struct Batch<'a> {
    /// Up to 1,000.
    #[serde(borrow)]
    checks: Vec<Check<'a>>,
}

/// A verdict for each check, in order.
#[derive(Serialize, ToSchema)]
pub struct BatchResult<'a> {
    results: Vec<CheckResult<'a>>,
}

/// Decide many calls
///
/// They are decided in order, each on its own. If any is malformed, none is decided.
#[utoipa::path(tag = "Deciding", request_body = Batch, responses((status = 200, description = "The verdicts", body = BatchResult)))]
#[post("/v1/check/batch")]
pub async fn check_batch(
    Checker(access): Checker,
    request: HttpRequest,
    payload: Payload,
    admission: Data<Admission>,
    catalogs: Data<Catalogs>,
) -> Result<HttpResponse> {
    let body = input::body(&mut payload.into_inner(), MAX_BATCH_BODY).await?;
    let catalog = catalogs.get(access.product)?;
    let Batch { mut checks } = input::json(&body)?;
    check_count("checks", checks.len(), MAX_BATCH)?;
    let inquiries = checks
        .iter_mut()
        .enumerate()
        .map(|(index, one)| one.inquiry(&catalog).map_err(|error| error.within(format_args!("checks[{index}]"))));
    let inquiries = inquiries.collect::<Result<Vec<_>, _>>()?;
    let attempt = input::idempotency_key(&request)?.map(|key| Attempt::new(key, &body));
    if let Some(attempt) = attempt {
        // Claimed first, so that a reused key spends nothing even where the earlier batch was shorter.
        admission
            .limiters
            .of(access.product)
            .run(move |transaction| transaction.claim(access.product, attempt))
            .await?
            .map_err(|_| Problem::key_reused())?;
    }
    let mut queued = Vec::with_capacity(inquiries.len());
    for (index, inquiry) in inquiries.into_iter().enumerate() {
        queued.push(admission.queue(&catalog, inquiry, attempt.map(|attempt| attempt.part(index))).await);
    }
    let mut decisions = Vec::with_capacity(queued.len());
    for decision in queued {
        decisions.push(decision.await.map_err(|_| Problem::key_reused())?);
    }
    json(&BatchResult { results: decisions.iter().map(result).collect() }, decisions.len())
}
