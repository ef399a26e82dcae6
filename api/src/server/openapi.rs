//! The OpenAPI document, generated from the handlers.

use serde_json::{Value, json};
use utoipa::OpenApi as _;
use utoipa::openapi::OpenApi;
use utoipa::openapi::path::Operation;
use utoipa_actix_web::AppExt;
use utoipa_actix_web::service_config::ServiceConfig;

use crate::admission::ForwardAuthDocs;
use crate::me;
use crate::platform::Problem;
use crate::platform::problem::PROBLEM_JSON;

#[derive(utoipa::OpenApi)]
#[openapi(
    info(
        title = "Tallygate",
        description = "Keys, limits and metered usage for an API.\n\n\
            Times are RFC 3339, and durations look like `250ms`, `10s`, `1h` or `30d`. Quantities are whole numbers up to \
            2^53 - 1. A body may have 1 MiB, and an unknown field in it is an error. Errors are RFC 9457 problems with a \
            stable `code`. Another product's or tenant's object is a 404."
    ),
    components(schemas(
        Problem,
        quota_engine::Span,
        quota_engine::Timestamp,
        crate::usage::Window,
        crate::usage::Format
    ))
)]
struct Base;

const TAGS: [(&str, &str); 13] = [
    ("Deciding", "Authenticate, limit and meter a call."),
    ("Your account", "For a customer, with its own key or JWT."),
    ("Plans", "Versioned sets of limits."),
    ("Tenants", "A product's customers."),
    ("Keys", "Tenants' API keys."),
    ("JWTs", "Tokens that Tallygate issues, and identity providers that it trusts."),
    ("Usage", "What was used, and what is left."),
    ("Routes and meters", "What calls cost, and what else is counted."),
    ("Penalties", "Cooldowns, bans and blocked addresses."),
    ("Load and traffic", "The load that limits adapt to, and who is calling now."),
    ("Products", "Separate APIs on one server."),
    ("Access", "Product teams' tokens, and the audit log."),
    ("Operations", "Health, metrics and the test clock."),
];

pub fn full() -> OpenApi {
    generate(Base::openapi().merge_from(ForwardAuthDocs::openapi()), super::routes::operations)
}

pub fn for_customers() -> OpenApi {
    generate(Base::openapi(), me::configure)
}

fn generate(base: OpenApi, operations: fn(&mut ServiceConfig)) -> OpenApi {
    let (_, mut document) =
        actix_web::App::new().into_utoipa_app().openapi(base).configure(operations).split_for_parts();
    let mut used = Vec::new();
    for (path, item) in &mut document.paths.paths {
        let operations = [
            ("get", &mut item.get),
            ("post", &mut item.post),
            ("put", &mut item.put),
            ("patch", &mut item.patch),
            ("delete", &mut item.delete),
        ];
        for (method, operation) in
            operations.into_iter().filter_map(|(method, operation)| Some((method, operation.as_mut()?)))
        {
            used.extend(operation.tags.clone().unwrap_or_default());
            complete(path, method, operation);
        }
    }
    let tags = TAGS.iter().filter(|(name, _)| used.iter().any(|tag| tag == name));
    document.tags =
        Some(tags.map(|(name, description)| typed(json!({"name": name, "description": description}))).collect());
    document.components.get_or_insert_default().security_schemes = typed(json!({
        "token": {"type": "http", "scheme": "bearer", "description": "The root token, or a product's token."},
        "tenant_bearer": {"type": "http", "scheme": "bearer", "description": "A tenant's key or JWT."},
        "tenant_key": {"type": "apiKey", "in": "header", "name": "X-API-Key", "description": "A tenant's key."},
        "proxy_token": {"type": "apiKey", "in": "header", "name": "X-Tallygate-Token", "description": "A checker's token."},
    }));
    document
}

/// Adds what operations have in common: their security, their errors and `Idempotency-Key`.
fn complete(path: &str, method: &str, operation: &mut Operation) {
    let open = operation.security.as_ref().is_some_and(|security| *security == typed::<Vec<_>>(json!([{}])));
    let for_tenants = path == "/v1/me" || path.starts_with("/v1/me/");
    operation.security.get_or_insert_with(|| {
        typed(if for_tenants { json!([{"tenant_bearer": []}, {"tenant_key": []}]) } else { json!([{"token": []}]) })
    });
    let (writes, has_body) = (method != "get", operation.request_body.is_some());
    for (status, applies, description) in [
        ("400", !open, "The URL or the body is malformed"),
        ("401", !open, "The credential is missing, unknown or revoked"),
        ("403", !open, "The credential does not allow this"),
        ("404", path.contains('{') || path.ends_with("clock") || path.ends_with("auth"), "There is no such object"),
        ("409", writes, "The change conflicts with what exists"),
        ("413", has_body, "The body is too large"),
        ("422", writes || operation.parameters.is_some(), "A field is not valid; `field` names it"),
        ("429", true, "Too many requests from this tenant, or from this address without a valid credential"),
        ("503", true, "A store is not available"),
    ] {
        if applies {
            let content = json!({PROBLEM_JSON: {"schema": {"$ref": "#/components/schemas/Problem"}}});
            let response = typed(json!({"description": description, "content": content}));
            operation.responses.responses.entry(status.into()).or_insert(response);
        }
    }
    // A hold's calls are safe to repeat as they are, and a traded token spends nothing.
    if method == "post" && !path.starts_with("/v1/holds") && path != "/v1/me/tokens" {
        operation.parameters.get_or_insert_default().push(typed(json!({
            "name": "Idempotency-Key", "in": "header", "required": false, "schema": {"type": "string", "minLength": 1, "maxLength": 255},
            "description": "For 24 hours, a repeat with the same key and body gets the first success and changes nothing.",
        })));
    }
}

fn typed<T: serde::de::DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).expect("the fragment is valid OpenAPI")
}
