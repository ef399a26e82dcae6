//! A decision as HTTP: the rate-limit headers, and the body of a refusal.

use actix_web::HttpResponse;
use actix_web::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use quota_engine::{Code, Role, Span, Standing, Verdict};
use serde::Serialize;
use utoipa::ToSchema;

use super::Decision;
use crate::catalog::Catalog;
use crate::platform::problem::{PROBLEM_JSON, status_code};

pub const TENANT_HEADER: HeaderName = HeaderName::from_static("x-tallygate-tenant");
const RATE_LIMIT: HeaderName = HeaderName::from_static("ratelimit");
const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");
/// Structured fields allow 15 digits.
const LARGEST_INTEGER: u64 = 999_999_999_999_999;

/// Sets `Retry-After`, the IETF `RateLimit` fields, and `X-RateLimit-*` for the limit with the fewest such calls left.
pub fn rate_limit_headers(verdict: &Verdict, headers: &mut HeaderMap) {
    if let Some(wait) = verdict.retry_after {
        headers.insert(header::RETRY_AFTER, wait.seconds_rounded_up().into());
    }
    let shown = verdict.limits.iter().filter(|limit| matches!(limit.role, Role::Enforced | Role::Overage));
    let calls_left = |limit: &&Standing| limit.remaining.checked_div(limit.need).unwrap_or(u64::MAX);
    let Some(tightest) = shown.clone().min_by_key(|limit| (limit.role, limit.shortfall.is_none(), calls_left(limit)))
    else {
        return;
    };
    headers.insert(LIMIT, tightest.capacity.into());
    headers.insert(REMAINING, tightest.remaining.into());
    if let Some(reset) = tightest.reset {
        headers
            .insert(RESET, ((verdict.decided_at + reset) - quota_engine::Timestamp::EPOCH).seconds_rounded_up().into());
    }

    let (mut policy, mut state) = (Field::new(), Field::new());
    for limit in shown {
        policy.item(&limit.name).number(";q=", limit.capacity).seconds(";w=", limit.window);
        if limit.counts_slots {
            policy.0.push_str(";qu=\"concurrent-requests\"");
        }
        // `Retry-After` should not be earlier than `t`, so a limit that refuses gives its wait.
        state
            .item(&limit.name)
            .number(";r=", limit.remaining)
            .seconds(";t=", limit.shortfall.map_or(limit.reset, |lack| lack.wait));
    }
    for (name, field) in [(POLICY, policy), (RATE_LIMIT, state)] {
        headers.insert(name, field.0.try_into().expect("names of limits are plain ASCII"));
    }
}

/// A structured field: a list of quoted names with parameters.
struct Field(String);

impl Field {
    fn new() -> Self {
        Self(String::with_capacity(96))
    }

    fn item(&mut self, name: &str) -> &mut Self {
        self.0.extend([if self.0.is_empty() { "\"" } else { ", \"" }, name, "\""]);
        self
    }

    fn number(&mut self, label: &str, value: u64) -> &mut Self {
        self.0.extend([label, itoa::Buffer::new().format(value.min(LARGEST_INTEGER))]);
        self
    }

    fn seconds(&mut self, label: &str, span: Option<Span>) {
        if let Some(span) = span {
            self.number(label, span.seconds_rounded_up());
        }
    }
}

/// The tenant's id with `%` and anything but ASCII escaped. It is `-` for an anonymous caller, because some proxies
/// pass on the client's own header where the answer has none.
pub fn tenant_header(decision: &Decision) -> HeaderValue {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
    let escaped = std::borrow::Cow::from(utf8_percent_encode(decision.tenant().unwrap_or("-"), ESCAPED));
    HeaderValue::from_str(&escaped).expect("the id is escaped to printable ASCII")
}

/// The body with which the gateway and forward-auth refuse a call: a problem, with `error` and `message` besides.
#[derive(Serialize, ToSchema)]
pub struct Refusal<'a> {
    #[serde(rename = "type")]
    kind: &'a str,
    title: &'a str,
    status: u16,
    code: Code,
    detail: &'a str,
    /// The same as `code`.
    error: Code,
    /// The same as `detail`.
    message: &'a str,
    documentation_url: Option<&'a str>,
    violated: Vec<&'a str>,
    retry_after_ms: Option<u64>,
}

pub fn refusal(decision: &Decision, catalog: &Catalog) -> HttpResponse {
    let verdict = &decision.verdict;
    let violated: Vec<_> = verdict.violated().map(|limit| limit.name.as_str()).collect();
    let mut message = decision.reason.unwrap_or_else(|| cause(verdict.code)).to_owned();
    if !violated.is_empty() {
        message += &format!(" ({})", violated.join(", "));
    }
    if let Some(wait) = verdict.retry_after {
        message += &format!("; retry in {} s", wait.seconds_rounded_up());
    }
    let status = status_code(verdict.status);
    let mut response = HttpResponse::build(status);
    if verdict.code == Code::InvalidCredential {
        response.insert_header((header::WWW_AUTHENTICATE, "Bearer"));
    }
    // A refusal holds nothing private to a browser's user, and a script that cannot read it cannot obey it.
    response
        .insert_header((header::ACCESS_CONTROL_ALLOW_ORIGIN, "*"))
        .insert_header((header::ACCESS_CONTROL_EXPOSE_HEADERS, "*"));
    let mut response = response.content_type(PROBLEM_JSON).json(Refusal {
        kind: "about:blank",
        title: status.canonical_reason().unwrap_or("Refused"),
        status: verdict.status,
        code: verdict.code,
        detail: &message,
        error: verdict.code,
        message: &message,
        documentation_url: catalog.settings.documentation_url.as_ref().map(|url| url.as_str()),
        violated,
        retry_after_ms: verdict.retry_after.map(Span::millis_rounded_up),
    });
    rate_limit_headers(verdict, response.headers_mut());
    response
}

fn cause(code: Code) -> &'static str {
    match code {
        Code::Banned => "the caller is banned for ignoring Retry-After",
        Code::Cooldown => "the caller is in a cooldown for ignoring Retry-After",
        Code::CostTooHigh => "the call costs more than a limit can ever allow",
        Code::QuotaExceeded => "the quota is used up",
        Code::RateLimitExceeded => "the rate limit is reached",
        Code::Overloaded => "the service is under heavy load",
        _ => "the call cannot be decided just now",
    }
}
