use std::net::IpAddr;

use actix_web::get;
use actix_web::web::{Data, Json};
use foldhash::HashMap;
use quota_engine::{Code, Invalid, Name, Span, Timestamp};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{Count, Kind, MEMORY, SLICE, Sample, Traffic};
use crate::auth::Viewer;
use crate::platform::input::Query;
use crate::platform::list::{List, page_size};
use crate::platform::{Core, Result, ids};
use crate::tenants;

const GROUPS: [&str; 4] = ["tenant", "ip", "route", "code"];

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct TrafficQuery {
    /// How far back to look, rounded out to whole minutes: 5m by default, and 1h at most.
    last: Option<Span>,
    /// Any of `tenant`, `ip`, `route` and `code`, with commas between. The default is `tenant`.
    group_by: Option<String>,
    /// How many of the heaviest to give, from 1 to 1,000. The default is 100.
    limit: Option<u64>,
}

/// The calls of one group. A field is null if it is not grouped by, not known, or too light to have been kept apart.
#[derive(Serialize, ToSchema)]
pub struct TrafficRow {
    tenant: Option<String>,
    #[schema(value_type = Option<String>)]
    ip: Option<IpAddr>,
    #[schema(value_type = Option<String>)]
    route: Option<Name>,
    code: Option<Code>,
    /// Allowed and refused.
    requests: u64,
    refused: u64,
    /// Of the allowed calls.
    points: u64,
}

/// See who is calling
///
/// The heaviest callers first, from this node's memory.
#[utoipa::path(tag = "Load and traffic", params(TrafficQuery), responses((status = 200, description = "The heaviest groups", body = List<TrafficRow>)))]
#[get("/v1/traffic")]
pub async fn get_traffic(
    Viewer(access): Viewer,
    core: Data<Core>,
    traffic: Data<Traffic>,
    Query(query): Query<TrafficQuery>,
) -> Result<Json<List<TrafficRow>>> {
    let (last, size) = (query.last.unwrap_or(Span::seconds(300)), page_size(query.limit)?);
    Invalid::unless(last <= MEMORY, "last", format_args!("must be at most {MEMORY}"))?;
    let groups: Vec<_> = query.group_by.as_deref().unwrap_or("tenant").split(',').map(str::trim).collect();
    Invalid::unless(groups.iter().all(|group| GROUPS.contains(group)), "group_by", "takes tenant, ip, route and code")?;
    let [by_tenant, by_ip, by_route, by_code] = GROUPS.map(|group| groups.contains(&group));

    // Copied out, so that calls are not kept waiting while this adds up.
    let since = core.clock.now() - last;
    let slices: Vec<_> = match traffic.products.lock().get(&access.product) {
        Some(recent) => {
            recent.slices.iter().filter(|(start, _)| since < *start + SLICE).map(|slice| slice.1.clone()).collect()
        }
        None => Vec::new(),
    };
    let mut sums: HashMap<_, (Count, u64)> = HashMap::default();
    for (Kind { tenant, address, route, code }, count) in slices.into_iter().flatten() {
        let route = Some(route).filter(|route| by_route && !route.is_empty());
        let sum = sums
            .entry((if by_tenant { tenant } else { 0 }, address.filter(|_| by_ip), route, by_code.then_some(code)))
            .or_default();
        sum.0.add(count);
        sum.1 += if code == Code::Ok { 0 } else { count.calls };
    }
    let mut sums = Vec::from_iter(sums);
    sums.sort_unstable_by(|a, b| b.1.0.calls.cmp(&a.1.0.calls).then_with(|| a.0.cmp(&b.0)));
    sums.truncate(size as usize);
    let slugs = tenants::slugs(&core.db.reader, access.product, sums.iter().map(|(group, _)| group.0)).await?;
    let rows = sums.into_iter().map(|((tenant, ip, route, code), (count, refused))| TrafficRow {
        tenant: slugs.get(&tenant).cloned(),
        ip,
        route,
        code,
        requests: count.calls,
        refused,
        points: count.points,
    });
    Ok(Json(List::whole(rows.collect())))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct RefusalQuery {
    /// Only this tenant's.
    tenant: Option<String>,
    /// Only those with this code.
    code: Option<Code>,
    /// From 1 to 1,000. The default is 100.
    limit: Option<u64>,
}

/// A call that was refused, or that a shadow limit would have refused.
#[derive(Serialize, ToSchema)]
pub struct RefusedCall {
    at: Timestamp,
    tenant: Option<String>,
    key: Option<String>,
    #[schema(value_type = Option<String>)]
    ip: Option<IpAddr>,
    route: Option<String>,
    code: Code,
    violated: Vec<String>,
    shadow_violated: Vec<String>,
    message: Option<&'static str>,
    retry_after_ms: Option<u64>,
}

/// See recent refusals
///
/// A sample, newest first: the last 1,000, with at most ten a minute that are alike.
#[utoipa::path(tag = "Load and traffic", params(RefusalQuery), responses((status = 200, description = "The sample", body = List<RefusedCall>)))]
#[get("/v1/refusals")]
pub async fn list_refusals(
    Viewer(access): Viewer,
    core: Data<Core>,
    traffic: Data<Traffic>,
    Query(query): Query<RefusalQuery>,
) -> Result<Json<List<RefusedCall>>> {
    let size = page_size(query.limit)? as usize;
    let samples =
        traffic.products.lock().get(&access.product).map(|recent| recent.refusals.clone()).unwrap_or_default();
    let slugs =
        tenants::slugs(&core.db.reader, access.product, samples.iter().map(|sample| sample.kind.tenant)).await?;
    let calls = samples.into_iter().map(|Sample { kind, key, verdict, reason }| RefusedCall {
        at: verdict.decided_at,
        tenant: slugs.get(&kind.tenant).cloned(),
        key: key.map(|id| ids::KEY.show(id)),
        ip: kind.address,
        route: (!kind.route.is_empty()).then(|| kind.route.into()),
        code: kind.code,
        violated: verdict.violated().map(|limit| limit.name.to_string()).collect(),
        shadow_violated: verdict.shadow_violated().map(|limit| limit.name.to_string()).collect(),
        message: reason,
        retry_after_ms: verdict.retry_after.map(Span::millis_rounded_up),
    });
    let wanted = |call: &RefusedCall| {
        (query.tenant.is_none() || query.tenant == call.tenant) && query.code.is_none_or(|code| code == call.code)
    };
    Ok(Json(List::whole(calls.filter(wanted).take(size).collect())))
}
