//! The metering reverse proxy. It streams both ways, and forwards the very path that it priced.

mod client;
mod exchange;
mod headers;
mod pool;
mod response;
mod unread;
mod upstream;
mod wire;

use std::time::Instant;

use actix_web::http::header::ACCESS_CONTROL_REQUEST_METHOD;
use actix_web::web::{Data, Payload};
use actix_web::{HttpRequest, HttpResponse, ResponseError};

use self::client::Client;
use self::exchange::{Exchange, SLOT_LEASE};
use self::pool::Pool;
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
    let client = Client::new(&request, payload);
    tokio::select! {
        biased;
        response = relay(&request, client.clone(), &admission, &catalogs) => response,
        () = client.left() => Err(Problem::new(400, "client_left", "the client closed the call")),
    }
}

async fn relay(
    request: &HttpRequest,
    client: Client,
    admission: &Admission,
    catalogs: &Catalogs,
) -> Result<HttpResponse> {
    let catalog = catalogs.for_host(peer::host(request))?;
    let address = admission.core.proxies.client(request);
    let preflight = admission::is_preflight(request.method().as_str(), request.headers());
    // A preflight goes where the call that it announces would go.
    let announced = request.headers().get(ACCESS_CONTROL_REQUEST_METHOD).filter(|_| preflight);
    let method = announced.and_then(|value| value.to_str().ok()).unwrap_or(request.method().as_str());
    let inquiry = Inquiry {
        method: Some(method),
        path: Some(request.uri().path()),
        address,
        holding: Holding::Watched(SLOT_LEASE),
        ..Inquiry::from_headers(request.headers(), &catalog)
    };
    let Ok((path, upstream)) = destination(request, &catalog, method) else {
        return Ok(admission::refusal(&admission.decide(&catalog, inquiry).await, &catalog));
    };
    let upstream = upstream.ok_or_else(|| {
        Problem::new(
            502,
            "no_upstream",
            r#"the product has no upstream; set one with PATCH /v1/product {"upstream": "http://..."}"#,
        )
    })?;
    let mut outgoing = Outgoing {
        pool: Pool::of(&catalog, &admission.core.outbound),
        upstream,
        path,
        request,
        headers: headers::for_upstream(request, &admission.core.proxies, address),
        header_timeout: catalog.settings.header_timeout.into(),
    };
    if preflight && !admission.blocks(&catalog, address) {
        admission::withhold_keys(&mut outgoing.headers, None);
        // It is not metered, so it may not carry a real answer out.
        return Ok(response::head(&outgoing.send(None).await?));
    }

    let mut decision = admission.decide(&catalog, inquiry).await;
    let Some(mut exchange) = Exchange::begin(&mut decision) else {
        return Ok(admission::refusal(&decision, &catalog));
    };
    decision.wait_out_delay().await;
    headers::identify(&mut outgoing.headers, &decision);
    exchange.forward(admission.loads.begin_call(&catalog));
    let started = Instant::now();
    let mut response = match outgoing.send(Some(client.clone())).await {
        Ok(answer) => {
            exchange.answered(answer.head.status, &answer.head.headers, started.elapsed()).await;
            response::stream(request, client, answer, exchange, catalog.settings.idle_timeout.into())
        }
        Err(problem) => {
            exchange.failed(&problem, started.elapsed()).await;
            problem.error_response()
        }
    };
    admission::rate_limit_headers(&decision.verdict, response.headers_mut());
    Ok(response)
}

/// The path to forward, and where to. This is settled before anything is spent.
fn destination<'a>(
    request: &'a HttpRequest,
    catalog: &'a Catalog,
    method: &str,
) -> Result<(RequestPath<'a>, Option<&'a Upstream>), Denial> {
    let path = RequestPath::parse(request.uri().path()).map_err(Denial::path)?;
    let route = catalog.router.find(Some(method), &path).map_err(Denial::path)?;
    Ok((path, route.and_then(|route| route.upstream.as_ref()).or(catalog.settings.upstream.as_ref())))
}
