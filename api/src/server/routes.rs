//! Which endpoints each listener has.

use actix_web::body::BoxBody;
use actix_web::dev::{ServiceRequest, ServiceResponse};
use actix_web::http::StatusCode;
use actix_web::middleware::Next;
use actix_web::{HttpRequest, HttpResponse, ResponseError, web};
use utoipa::openapi::OpenApi;
use utoipa_actix_web::service_config::ServiceConfig;
use utoipa_swagger_ui::{Config, SwaggerUi};

use super::{health, openapi, test_clock};
use crate::platform::{Core, Problem, service};
use crate::{admission, auth, catalog, jwt, keys, load, me, penalties, tenants, traffic, usage};

/// Routes are tried in order, so deciding comes first.
pub fn operations(config: &mut ServiceConfig) {
    config
        .configure(admission::configure)
        .configure(me::configure)
        .configure(catalog::configure)
        .configure(tenants::configure)
        .configure(keys::configure)
        .configure(jwt::configure)
        .configure(usage::configure)
        .configure(penalties::configure)
        .configure(load::configure)
        .configure(traffic::configure)
        .configure(auth::configure)
        .configure(health::configure)
        .service(test_clock::move_test_clock)
        .service(test_clock::get_test_clock);
}

pub fn api(config: &mut web::ServiceConfig) {
    operations(&mut ServiceConfig::new(config));
    document(config, openapi::full());
}

pub fn public(config: &mut web::ServiceConfig) {
    me::configure(&mut ServiceConfig::new(config));
    document(config, openapi::for_customers());
}

fn document(config: &mut web::ServiceConfig, document: OpenApi) {
    // The page's own default would send the document's address to an outside validator.
    let page =
        SwaggerUi::new("/docs/{_:.*}").url("/openapi.json", document).config(Config::default().validator_url("none"));
    config.service(web::redirect("/docs", "/docs/")).service(page).default_service(web::to(no_such_operation));
}

async fn no_such_operation(request: HttpRequest) -> HttpResponse {
    let (method, path) = (request.method(), request.path());
    match request.resource_map().has_resource(path) {
        true => Problem::new(405, "method_not_allowed", format!("{path} does not take {method}; see /docs")),
        false => Problem::new(404, "not_found", format!("there is no operation {method} {path}; see /docs")),
    }
    .error_response()
}

/// Refuses what no handler should see, and limits requests that come without a valid credential.
pub async fn screen(request: ServiceRequest, next: Next<BoxBody>) -> actix_web::Result<ServiceResponse> {
    let path = request.path();
    // PostgreSQL takes no NUL in text.
    if path.contains("%00") || request.query_string().contains("%00") {
        return Ok(request.error_response(Problem::new(400, "invalid_path", "the URL must not hold %00")));
    }
    let open = path.starts_with("/docs") || path.starts_with("/.well-known") || path == "/openapi.json";
    if open && let Err(problem) = count_stranger(request.request()).await {
        return Ok(request.error_response(problem));
    }
    let response = next.call(request).await?;
    // A proxy's 401 is about its client, and is not the proxy's fault.
    if response.status() == StatusCode::UNAUTHORIZED
        && response.response().error().is_some()
        && let Err(problem) = count_stranger(response.request()).await
    {
        return Ok(response.error_response(problem));
    }
    Ok(response)
}

async fn count_stranger(request: &HttpRequest) -> Result<(), Problem> {
    let core = service::<Core>(request);
    core.throttle.stranger(core.proxies.client(request)).await
}
