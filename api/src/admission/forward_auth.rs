//! Deciding for a proxy that asks before it forwards: nginx, Traefik, Caddy, APISIX or Envoy.

use actix_web::http::StatusCode;
use actix_web::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use actix_web::web::{self, Data};
use actix_web::{HttpRequest, HttpResponse, ResponseError};
use utoipa_actix_web::service_config::ServiceConfig;

use super::proxying::API_KEY;
use super::{
    Admission, Decision, Inquiry, Refusal, TENANT_HEADER, rate_limit_headers, refusal, tenant_header, withhold_keys,
};
use crate::auth::{Access, Role};
use crate::catalog::{Catalog, Catalogs, RequestPath};
use crate::platform::{Denial, Problem, Result, peer};

const PATH: &str = "/v1/forward-auth";
const STATUS_HEADER: HeaderName = HeaderName::from_static("x-tallygate-status");
const CODE_HEADER: HeaderName = HeaderName::from_static("x-tallygate-code");
const ENVOY_REMOVES: HeaderName = HeaderName::from_static("x-envoy-auth-headers-to-remove");

#[derive(utoipa::OpenApi)]
#[openapi(paths(forward_auth))]
pub struct ForwardAuthDocs;

/// Envoy asks with the client's own method, and with the client's path after ours.
pub fn configure(config: &mut ServiceConfig) {
    config.map(|config| config.service(web::resource([PATH, "/v1/forward-auth/{original:.*}"]).to(forward_auth)));
}

/// Decide for a proxy
///
/// Open to peers in `--trusted-proxy`, and to a checker's token in `X-Tallygate-Token`. It reads the caller's credential
/// from `Authorization` or `X-API-Key`, and waits out any delay. Any method works, and the original path may
/// follow this one in place of `X-Forwarded-Uri`, as Envoy sends it.
#[utoipa::path(get, path = "/v1/forward-auth", tag = "Deciding", security(("proxy_token" = [])),
    params(
        ("X-Forwarded-Uri" = String, Header, description = "The original path", example = "/search?q=1"),
        ("X-Forwarded-Method" = Option<String>, Header, description = "The original method"),
        ("X-Forwarded-Host" = Option<String>, Header, description = "Picks the product, where there is no token"),
        ("X-Forwarded-For" = Option<String>, Header, description = "The client's address"),
        ("X-Tallygate-Proxy" = Option<String>, Header,
            description = "`nginx` makes each refusal a 403 with the real status in `X-Tallygate-Status`")),
    responses(
        (status = 200, description = "Allowed", headers(("X-Tallygate-Tenant" = String, description = "The tenant, or `-`"))),
        (status = 429, description = "Refused; so too with the other statuses", body = Refusal, content_type = "application/problem+json")))]
async fn forward_auth(
    request: HttpRequest,
    admission: Data<Admission>,
    catalogs: Data<Catalogs>,
) -> Result<HttpResponse> {
    let (headers, proxies) = (request.headers(), &admission.core.proxies);
    let original = Original::of(&request);
    let catalog = match text(headers, "x-tallygate-token") {
        None if proxies.trusts_peer(&request) => catalogs.for_host(original.host),
        None => {
            proxies.note_untrusted(&request);
            return Err(Problem::new(
                401,
                "unauthorized",
                "name this peer in --trusted-proxy, or send a checker's token as X-Tallygate-Token",
            ));
        }
        token => catalogs.get(Access::of_token(&request, token, &[Role::Admin, Role::Checker])?.product),
    };
    let answered = async { answer(&request, original, &admission, &*catalog?).await };
    let mut response = answered.await.unwrap_or_else(|problem| with_code(problem.error_response(), problem.code));
    // nginx turns any refusal but 401 and 403 into a 500.
    if text(headers, "x-tallygate-proxy") == Some("nginx") && response.status() != StatusCode::OK {
        let status = std::mem::replace(response.status_mut(), StatusCode::FORBIDDEN);
        response.headers_mut().insert(STATUS_HEADER, status.as_u16().into());
    }
    Ok(response)
}

/// The call that the proxy asks about.
struct Original<'a> {
    method: Option<&'a str>,
    path: Option<&'a str>,
    host: &'a str,
}

impl<'a> Original<'a> {
    fn of(request: &'a HttpRequest) -> Self {
        let (forwarded, host) = (|name| text(request.headers(), name), peer::host(request));
        // With a path of its own the request is the client's, and so are any X-Forwarded headers that it came with.
        match request.uri().path().strip_prefix(PATH).filter(|rest| !rest.is_empty()) {
            Some(path) => Self { method: Some(request.method().as_str()), path: Some(path), host },
            None => Self {
                method: forwarded("x-forwarded-method"),
                path: forwarded("x-forwarded-uri"),
                host: forwarded("x-forwarded-host").unwrap_or(host),
            },
        }
    }
}

async fn answer(
    request: &HttpRequest,
    Original { method, path, .. }: Original<'_>,
    admission: &Admission,
    catalog: &Catalog,
) -> Result<HttpResponse> {
    let headers = request.headers();
    let path = path.ok_or_else(|| {
        Problem::new(400, "missing_header", "the proxy must send the original path as X-Forwarded-Uri")
    })?;
    // The proxy forwards the path as it came, which need not be the one that was priced.
    if RequestPath::has_dot_segments(path) {
        return Err(Denial::path("the path has a `.` or `..` segment").into());
    }
    let address = admission.core.proxies.reported(headers).or_else(|| peer::peer(request));
    if super::is_preflight(method.unwrap_or_default(), headers) && !admission.blocks(catalog, address) {
        return Ok(allow(headers, None));
    }
    let inquiry = Inquiry { method, path: Some(path), address, ..Inquiry::from_headers(headers, catalog) };
    let decision = admission.decide(catalog, inquiry).await;
    if !decision.verdict.is_allowed() {
        return Ok(with_code(refusal(&decision, catalog), decision.verdict.code.name()));
    }
    decision.wait_out_delay().await;
    Ok(allow(headers, Some(&decision)))
}

/// Repeats the credentials that may go on to the upstream. The proxy puts them in place of the client's.
fn allow(asked: &HeaderMap, decision: Option<&Decision>) -> HttpResponse {
    let mut response = HttpResponse::Ok().finish();
    let headers = response.headers_mut();
    let names = [header::AUTHORIZATION, API_KEY];
    for (name, value) in names.iter().filter_map(|name| Some((name, asked.get(name)?))) {
        headers.insert(name.clone(), value.clone());
    }
    withhold_keys(headers, decision);
    let withheld: Vec<_> = names.iter().filter(|name| !headers.contains_key(*name)).map(HeaderName::as_str).collect();
    if !withheld.is_empty() {
        headers.insert(ENVOY_REMOVES, withheld.join(",").try_into().expect("header names are valid values"));
    }
    headers.insert(TENANT_HEADER, decision.map_or(HeaderValue::from_static("-"), tenant_header));
    decision.iter().for_each(|decision| rate_limit_headers(&decision.verdict, headers));
    response
}

/// For nginx, which drops a refusal's body.
fn with_code(mut response: HttpResponse, code: &'static str) -> HttpResponse {
    response.headers_mut().insert(CODE_HEADER, HeaderValue::from_static(code));
    response
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    str::from_utf8(headers.get(name)?.as_bytes()).ok()
}
