//! The metering reverse proxy. It streams both ways, and forwards the very path that it priced.

mod exchange;
mod headers;
mod response;
mod upstream;
mod websocket;

use std::time::Instant;

use actix_web::web::{Data, Payload};
use actix_web::{HttpRequest, HttpResponse, ResponseError};
use quota_engine::Span;

use self::exchange::{Exchange, SLOT_LEASE};
use self::upstream::Outgoing;
use crate::admission::{self, Admission, Holding, Inquiry};
use crate::catalog::{Catalog, Catalogs, RequestPath, Upstream};
use crate::platform::{Denial, Problem, Result, peer};

pub async fn proxy(
    request: HttpRequest,
    payload: Payload,
    admission: Data<Admission>,
    catalogs: Data<Catalogs>,
) -> Result<HttpResponse> {
    let catalog = catalogs.for_host(peer::host(&request))?;
    let (method, address) = (request.method().as_str(), admission.core.proxies.client(&request));
    let inquiry = Inquiry {
        method: Some(method),
        path: Some(request.uri().path()),
        address,
        holding: Holding::Watched(SLOT_LEASE),
        ..Inquiry::from_headers(request.headers(), &catalog)
    };
    let preflight = admission::is_preflight(method, request.headers());
    let Ok((path, upstream)) = destination(&request, &catalog, preflight) else {
        return Ok(admission::refusal(&admission.decide(&catalog, inquiry).await, &catalog));
    };
    let upstream = upstream.ok_or_else(|| {
        Problem::new(
            502,
            "no_upstream",
            r#"the product has no upstream; set one with PATCH /v1/product {"upstream": "http://..."}"#,
        )
    })?;
    let client = admission.core.outbound.client(catalog.id, &catalog.leave);
    let mut outgoing = Outgoing {
        client,
        upstream,
        path,
        request: &request,
        headers: headers::for_upstream(&request, &admission.core.proxies, address),
        header_timeout: catalog.settings.header_timeout.into(),
    };
    if preflight && address.is_none_or(|address| catalog.blocks.until(address, admission.core.clock.now()).is_none()) {
        return response::preflight(outgoing.send(None).await?).await;
    }

    let mut decision = admission.decide(&catalog, inquiry).await;
    let Some(mut exchange) = Exchange::begin(&admission.limiter, &mut decision) else {
        return Ok(admission::refusal(&decision, &catalog));
    };
    decision.wait_out_delay().await;
    headers::identify(&mut outgoing.headers, &decision);
    exchange.forward(admission.loads.begin_call(&catalog));
    let (started, idle) = (Instant::now(), catalog.settings.idle_timeout);
    let mut response = if websocket::is_handshake(&request) {
        Box::pin(websocket::tunnel(outgoing, payload, exchange, started, idle)).await
    } else {
        relay(outgoing, payload, exchange, started, idle).await
    };
    admission::rate_limit_headers(&decision.verdict, response.headers_mut());
    Ok(response)
}

/// The path to forward, and where to. This is settled before anything is spent.
fn destination<'a>(
    request: &'a HttpRequest,
    catalog: &'a Catalog,
    preflight: bool,
) -> Result<(RequestPath<'a>, Option<&'a Upstream>), Denial> {
    let path = RequestPath::parse(request.uri().path()).map_err(Denial::path)?;
    let asked = request
        .headers()
        .get("access-control-request-method")
        .filter(|_| preflight)
        .and_then(|value| value.to_str().ok());
    let route = catalog.router.find(asked.or(Some(request.method().as_str())), &path).map_err(Denial::path)?;
    Ok((path, route.and_then(|route| route.upstream.as_ref()).or(catalog.settings.upstream.as_ref())))
}

async fn relay(
    outgoing: Outgoing<'_>,
    payload: Payload,
    mut exchange: Exchange,
    started: Instant,
    idle: Span,
) -> HttpResponse {
    match outgoing.send(Some(payload)).await {
        Ok(answer) => {
            exchange.answered(answer.status(), answer.headers(), started.elapsed()).await;
            let bodiless = outgoing.request.method() == actix_web::http::Method::HEAD;
            response::stream(answer, bodiless, exchange, idle)
        }
        Err(problem) => {
            exchange.failed(&problem, started.elapsed()).await;
            problem.error_response()
        }
    }
}
