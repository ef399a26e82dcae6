//! Adding up the ledger.

use std::collections::BTreeMap;

use chrono::Offset;
use quota_engine::{Calendar, Cycle, Dimensions, Interval, Invalid, POINTS, REQUESTS, Span, Timestamp};
use sea_orm::sea_query::Expr;
use sea_orm::{
    ColumnTrait, ConnectionTrait, DatabaseConnection, DbErr, EntityTrait, IdenStatic, QueryFilter, QueryResult,
    QuerySelect, QueryTrait,
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::ledger::usage_row::{self, Column};
use crate::platform::{Result, db};

/// Bounds a report's memory. A year of quarter hours on two meters is 70,000.
const MAX_SUMS_READ: u64 = 1_000_000;
const MAX_ROWS: usize = 100_000;
const HALF_BITS: i128 = 1 << 32;

/// The length of a report's rows. Days and months are in the tenant's zone.
#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Window {
    Hour,
    Day,
    Month,
}

#[derive(Default)]
pub struct Grouping {
    pub window: Option<Window>,
    pub tenant: bool,
    pub key: bool,
    pub route: bool,
    pub dimensions: Vec<String>,
}

/// What tells one row of a report from another. What is not grouped by keeps its default.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Group {
    pub start: Option<Timestamp>,
    pub tenant: i64,
    pub route: String,
    pub key: i64,
    pub dimensions: Dimensions,
}

/// Amounts used, and calls refused.
#[derive(Serialize, ToSchema)]
pub struct Figures {
    /// By meter: `requests`, `points` and any custom ones.
    #[schema(value_type = BTreeMap<String, u64>, example = json!({"requests": 3, "points": 21}))]
    pub totals: BTreeMap<String, i128>,
    #[schema(value_type = u64)]
    pub refused: i128,
    /// Allowed calls that a shadow limit would have refused.
    #[schema(value_type = u64)]
    pub shadow_refused: i128,
}

impl Default for Figures {
    fn default() -> Self {
        Self { totals: [(REQUESTS.into(), 0), (POINTS.into(), 0)].into(), refused: 0, shadow_refused: 0 }
    }
}

impl Figures {
    fn add(&mut self, row: &QueryResult) -> Result<(), DbErr> {
        let number = |name| row.try_get::<i64>("", name).map(i128::from);
        *self.totals.entry(row.try_get("", "meter")?).or_default() += number("high")? * HALF_BITS + number("low")?;
        *self.totals.entry(REQUESTS.into()).or_default() += number("calls")?;
        self.refused += number("refused")?;
        self.shadow_refused += number("shadow_refused")?;
        Ok(())
    }
}

impl Window {
    fn holding(self, instant: Timestamp, calendar: &Calendar) -> Interval {
        match self {
            Self::Day => calendar.period(Cycle::Day, instant),
            Self::Month => calendar.period(Cycle::Month, instant),
            Self::Hour => {
                // Some zones are off UTC by a part of an hour.
                let shift =
                    Span::seconds(calendar.local(instant).offset().fix().local_minus_utc().rem_euclid(3600) as u64);
                let start = (instant + shift).floor(Span::seconds(3600)) - shift;
                Interval { start, end: start + Span::seconds(3600) }
            }
        }
    }
}

/// The figures of a product, or of one of its tenants: in all, and by group.
pub async fn sum(
    db: &DatabaseConnection,
    (product, tenant): (i64, Option<i64>),
    range: Interval,
    grouping: &Grouping,
    calendar: &Calendar,
) -> Result<(Figures, BTreeMap<Group, Figures>)> {
    let mut select = usage_row::Entity::find()
        .select_only()
        .filter(Column::ProductId.eq(product))
        .apply_if(tenant, |select, tenant| select.filter(Column::TenantId.eq(tenant)))
        .filter(Column::StartsAt.gte(range.start.micros()))
        .filter(Column::StartsAt.lt(range.end.micros()));
    for (column, wanted) in [
        (Column::StartsAt, grouping.window.is_some()),
        (Column::TenantId, grouping.tenant),
        (Column::KeyId, grouping.key),
        (Column::Route, grouping.route),
        (Column::Dimensions, !grouping.dimensions.is_empty()),
        (Column::Meter, true),
    ] {
        if wanted {
            select = select.column(column).group_by(column);
        }
    }
    // Quantities are summed in halves, since a sum of whole ones could overflow SQLite's integers.
    let halves = [("high", format!("quantity / {HALF_BITS}")), ("low", format!("quantity % {HALF_BITS}"))];
    let counts = [Column::Calls, Column::Refused, Column::ShadowRefused]
        .map(|column| (column.as_str(), column.as_str().to_owned()));
    for (name, term) in halves.into_iter().chain(counts) {
        select = select.expr_as(Expr::cust(format!("CAST(SUM({term}) AS BIGINT)")), name);
    }
    let rows = db.query_all(&select.limit(MAX_SUMS_READ + 1).into_query()).await?;

    let (mut all, mut groups, mut window) = (Figures::default(), BTreeMap::<_, Figures>::new(), Interval::default());
    for row in &rows {
        let mut group = Group::default();
        if let Some(length) = grouping.window {
            let instant = db::time(row.try_get("", "starts_at")?);
            if !window.contains(instant) {
                window = length.holding(instant, calendar);
            }
            group.start = Some(window.start);
        }
        if grouping.tenant {
            group.tenant = row.try_get("", "tenant_id")?;
        }
        if grouping.key {
            group.key = row.try_get("", "key_id")?;
        }
        if grouping.route {
            group.route = row.try_get("", "route")?;
        }
        if !grouping.dimensions.is_empty() {
            group.dimensions = db::from_json(&row.try_get::<String>("", "dimensions")?)?;
            group.dimensions.retain(|name, _| grouping.dimensions.iter().any(|wanted| wanted == name));
        }
        all.add(row)?;
        groups.entry(group).or_default().add(row)?;
    }
    let fits = rows.len() as u64 <= MAX_SUMS_READ && groups.len() <= MAX_ROWS;
    Invalid::unless(fits, "group_by", "the report would be too large; shorten its range or group by less")?;
    Ok((all, groups))
}
