//! Deciding for a proxy that asks before it forwards: nginx, Traefik, Caddy, APISIX or Envoy.

use actix_web::http::StatusCode;
use actix_web::http::header::{self, HeaderName};
use actix_web::web::{self, Data};
use actix_web::{HttpRequest, HttpResponse};
use utoipa_actix_web::service_config::ServiceConfig;

use super::{Admission, Inquiry, Refusal, TENANT_HEADER, rate_limit_headers, refusal, tenant_header};
use crate::auth::{Access, Role};
use crate::catalog::{Catalogs, RequestPath};
use crate::platform::{Denial, Problem, Result, peer};

const PATH: &str = "/v1/forward-auth";
const STATUS_HEADER: HeaderName = HeaderName::from_static("x-tallygate-status");
const CODE_HEADER: HeaderName = HeaderName::from_static("x-tallygate-code");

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
    let headers = request.headers();
    let text = |name: &str| headers.get(name).and_then(|value| str::from_utf8(value.as_bytes()).ok());
    // With a path of its own the request is the client's, and so are any X-Forwarded headers that it came with.
    let own_path = request.uri().path().strip_prefix(PATH).filter(|rest| !rest.is_empty());
    let (method, path, host) = match own_path {
        Some(path) => (Some(request.method().as_str()), Some(path), text("host")),
        None => (text("x-forwarded-method"), text("x-forwarded-uri"), text("x-forwarded-host").or(text("host"))),
    };
    let proxies = &admission.core.proxies;
    let catalog = match text("x-tallygate-token") {
        None if proxies.trusts_peer(&request) => catalogs.for_host(host.unwrap_or_default())?,
        None => {
            proxies.client(&request);
            return Err(Problem::new(
                401,
                "unauthorized",
                "name this peer in --trusted-proxy, or send a checker's token as X-Tallygate-Token",
            ));
        }
        token => catalogs.get(Access::of_token(&request, token, &[Role::Admin, Role::Checker])?.product)?,
    };
    let path = path.ok_or_else(|| {
        Problem::new(400, "missing_header", "the proxy must send the original path as X-Forwarded-Uri")
    })?;
    let address = proxies.reported(headers).or_else(|| peer::peer(&request));

    let mut response = if RequestPath::has_dot_segments(path) {
        // The proxy forwards the path as it came, which need not be the one that was priced.
        actix_web::ResponseError::error_response(&Problem::from(Denial::path("the path has a `.` or `..` segment")))
    } else if super::is_preflight(method.unwrap_or_default(), headers) {
        HttpResponse::Ok().insert_header((TENANT_HEADER, "-")).finish()
    } else {
        let inquiry = Inquiry { method, path: Some(path), address, ..Inquiry::from_headers(headers, &catalog) };
        let decision = admission.decide(&catalog, inquiry).await;
        if decision.verdict.is_allowed() {
            decision.wait_out_delay().await;
            let mut response = HttpResponse::Ok().insert_header((TENANT_HEADER, tenant_header(&decision))).finish();
            rate_limit_headers(&decision.verdict, response.headers_mut());
            response
        } else {
            let mut response = refusal(&decision, &catalog);
            response.headers_mut().insert(CODE_HEADER, header::HeaderValue::from_static(decision.verdict.code.name()));
            response
        }
    };
    // nginx turns any refusal but 401 and 403 into a 500.
    if text("x-tallygate-proxy") == Some("nginx") && response.status() != StatusCode::OK {
        let status = std::mem::replace(response.status_mut(), StatusCode::FORBIDDEN);
        response.headers_mut().insert(STATUS_HEADER, status.as_u16().into());
    }
    Ok(response)
}
