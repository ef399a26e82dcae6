//! The usage report, as JSON or CSV.

use std::collections::BTreeMap;

use actix_web::http::header;
use actix_web::web::{Data, Path};
use actix_web::{HttpRequest, HttpResponse, get};
use quota_engine::{Calendar, Cycle, Dimensions, Interval, Invalid, QUARTER_HOUR, Span, Timestamp};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::query::{self, Figures, Grouping, Window};
use crate::auth::Viewer;
use crate::catalog::{Catalog, Catalogs};
use crate::ledger::Ledger;
use crate::platform::input::Query;
use crate::platform::{Core, Result, ids, service, sheet};
use crate::tenants;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct UsageQuery {
    /// By default, the start of the billing period. It is moved back to a quarter hour or a period's start.
    from: Option<Timestamp>,
    /// Exclusive. By default, the end of the current billing period. It is moved on to a quarter hour or a period's end.
    to: Option<Timestamp>,
    /// A row for each hour, day or month.
    window: Option<Window>,
    /// Any of `route`, `key`, `tenant` and the names of dimensions, with commas between.
    group_by: Option<String>,
    /// `csv`, or `json`. `Accept: text/csv` does the same.
    format: Option<Format>,
}

/// The form of a report.
#[derive(Deserialize, ToSchema, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Json,
    Csv,
}

/// Usage within a range of time.
#[derive(Serialize, ToSchema)]
pub struct UsageReport {
    /// The range that is really covered.
    from: Timestamp,
    to: Timestamp,
    #[serde(flatten)]
    figures: Figures,
    rows: Vec<UsageRow>,
}

/// The usage of one group. It has the fields that it is grouped by; null stands for calls without one.
#[derive(Serialize, ToSchema)]
pub struct UsageRow {
    /// The start of its window.
    #[serde(skip_serializing_if = "Option::is_none")]
    start: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant: Option<Option<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    route: Option<Option<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<Option<String>>,
    #[serde(skip_serializing_if = "Dimensions::is_empty")]
    #[schema(value_type = BTreeMap<String, String>)]
    dimensions: Dimensions,
    #[serde(flatten)]
    figures: Figures,
}

impl UsageQuery {
    fn grouping(&self, catalog: &Catalog) -> Result<Grouping, Invalid> {
        let mut grouping = Grouping { window: self.window, ..Grouping::default() };
        for name in self.group_by.iter().flat_map(|list| list.split(',')).map(str::trim).filter(|name| !name.is_empty())
        {
            match name {
                "tenant" => grouping.tenant = true,
                "route" => grouping.route = true,
                "key" => grouping.key = true,
                _ => {
                    let reason = format!("`{name}` is not route, key, tenant or a meter's dimension");
                    catalog.check_dimension("", name).map_err(|_| Invalid::new("group_by", reason))?;
                    grouping.dimensions.push(name.into());
                }
            }
        }
        Ok(grouping)
    }

    /// The range, widened to the edges of the ledger's rows.
    fn range(&self, calendar: &Calendar, now: Timestamp) -> Result<Interval, Invalid> {
        let period = |instant| calendar.period(Cycle::Billing, instant);
        let to = self.to.unwrap_or(period(now.max(self.from.unwrap_or(now))).end);
        let last = to - Span::from_micros(1);
        let from = self.from.unwrap_or(period(last).start);
        Invalid::unless(from < to, "to", "must be after `from`")?;
        Ok(Interval {
            start: from.floor(QUARTER_HOUR).max(period(from).start),
            end: (last.floor(QUARTER_HOUR) + QUARTER_HOUR).min(period(last).end),
        })
    }
}

/// The report of one tenant or, without one, of the whole product.
pub async fn usage_of(
    request: &HttpRequest,
    product: i64,
    tenant: Option<i64>,
    calendar: Calendar,
    query: UsageQuery,
) -> Result<HttpResponse> {
    let core = service::<Core>(request);
    let grouping = query.grouping(&*service::<Catalogs>(request).get(product)?)?;
    let range = query.range(&calendar, core.clock.now())?;
    service::<Ledger>(request).flush().await?;
    let (figures, groups) = query::sum(&core.db.reader, (product, tenant), range, &grouping, &calendar).await?;
    let slugs = tenants::slugs(&core.db.reader, product, groups.keys().map(|group| group.tenant)).await?;
    let rows = groups.into_iter().map(|(group, figures)| UsageRow {
        start: group.start,
        tenant: grouping.tenant.then(|| slugs.get(&group.tenant).cloned()),
        route: grouping.route.then(|| Some(group.route).filter(|route| !route.is_empty())),
        key: grouping.key.then(|| (group.key != 0).then(|| ids::KEY.show(group.key))),
        dimensions: group.dimensions,
        figures,
    });
    let report = UsageReport { from: range.start, to: range.end, figures, rows: rows.collect() };

    let accepts_csv =
        request.headers().get(header::ACCEPT).is_some_and(|accept| accept.as_bytes().starts_with(b"text/csv"));
    if !query.format.map_or(accepts_csv, |format| format == Format::Csv) {
        return Ok(HttpResponse::Ok().json(report));
    }
    let mut response = HttpResponse::Ok();
    response
        .content_type("text/csv; charset=utf-8")
        .insert_header((header::CONTENT_DISPOSITION, "attachment; filename=usage.csv"));
    Ok(response.body(csv(&report, &grouping)?))
}

fn csv(report: &UsageReport, grouping: &Grouping) -> Result<Vec<u8>> {
    let grouped = [
        ("start", grouping.window.is_some()),
        ("tenant", grouping.tenant),
        ("route", grouping.route),
        ("key", grouping.key),
    ];
    let names = grouped.iter().filter(|(_, wanted)| *wanted).map(|(name, _)| name.to_string());
    let meters = report.figures.totals.keys();
    let header = names
        .chain(grouping.dimensions.iter().cloned())
        .chain(meters.clone().cloned())
        .chain(["refused".into(), "shadow_refused".into()]);
    let line = |row: &UsageRow| {
        let labels =
            [&row.tenant, &row.route, &row.key].into_iter().flatten().map(|label| label.clone().unwrap_or_default());
        let values = grouping
            .dimensions
            .iter()
            .map(|name| row.dimensions.get(name.as_str()).map(ToString::to_string).unwrap_or_default());
        let totals: &BTreeMap<_, _> = &row.figures.totals;
        let numbers = meters
            .clone()
            .map(|meter| totals.get(meter).copied().unwrap_or(0))
            .chain([row.figures.refused, row.figures.shadow_refused]);
        row.start
            .iter()
            .map(ToString::to_string)
            .chain(labels)
            .chain(values)
            .chain(numbers.map(|number| number.to_string()))
            .collect()
    };
    sheet::write(std::iter::once(header.collect()).chain(report.rows.iter().map(line)))
}

/// Get a tenant's usage
///
/// It is current: every call that has been answered is in it.
#[utoipa::path(tag = "Usage", params(UsageQuery),
    responses((status = 200, description = "The report", content((UsageReport = "application/json"), (String = "text/csv")))))]
#[get("/v1/tenants/{id}/usage")]
pub async fn get_tenant_usage(
    Viewer(access): Viewer,
    request: HttpRequest,
    core: Data<Core>,
    id: Path<String>,
    Query(query): Query<UsageQuery>,
) -> Result<HttpResponse> {
    let tenant = tenants::require(&core.db.reader, access.product, &id, core.clock.now()).await?;
    usage_of(&request, access.product, Some(tenant.id), tenant.calendar()?, query).await
}

/// Get the product's usage
///
/// Every tenant's and the anonymous callers'. Its periods are calendar months in UTC.
#[utoipa::path(tag = "Usage", params(UsageQuery),
    responses((status = 200, description = "The report", content((UsageReport = "application/json"), (String = "text/csv")))))]
#[get("/v1/usage")]
pub async fn get_product_usage(
    Viewer(access): Viewer,
    request: HttpRequest,
    Query(query): Query<UsageQuery>,
) -> Result<HttpResponse> {
    usage_of(&request, access.product, None, Calendar::default(), query).await
}
