//! A tenant's row, and the rules for writing it.

use std::collections::BTreeMap;

use foldhash::HashMap;
use quota_engine::{Calendar, Cycle, Invalid, Name, Override, Timestamp};
use sea_orm::{ColumnTrait, ConnectionTrait, DbErr, EntityTrait, QueryFilter, Select};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::auth::Tx;
use crate::catalog::Catalog;
use crate::platform::changes::Change;
use crate::platform::db::{self, ROWS_PER_STATEMENT, Row, table};
use crate::platform::input::{self, check_id, check_text};
use crate::platform::{Problem, Result, ids};

const MAX_METADATA_BYTES: usize = 16 << 10;

table!(pub mod row = "tenants" {
    #[sea_orm(primary_key, auto_increment = false)]
    pub id: i64,
    pub product_id: i64,
    pub slug: String,
    pub plan: String,
    /// How many plan changes came before `plan`.
    pub segment: i64,
    pub next_plan: Option<String>,
    pub next_plan_at: Option<i64>,
    pub name: Option<String>,
    pub email: Option<String>,
    pub timezone: String,
    pub billing_anchor: i64,
    pub overrides: String,
    pub grants: String,
    pub metadata: String,
    pub suspended: bool,
    pub archived_at: Option<i64>,
    pub created_at: i64,
});

/// What a team sets of a tenant. On an existing one, fields that are left out keep their values.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(example = json!({"plan": "paid", "name": "Acme", "timezone": "Europe/Berlin", "overrides": {"hourly": {"limit": 50000}}}))]
pub struct TenantFields {
    /// Required for a new tenant. Later it changes through `plan-changes`.
    plan: Option<String>,
    name: Option<String>,
    email: Option<String>,
    /// The IANA zone in which its days and months begin; `UTC` by default. It cannot change.
    timezone: Option<String>,
    /// A boundary of its billing periods; its creation by default. It cannot change.
    billing_anchor: Option<Timestamp>,
    /// Its own values for limits of its plan, by their names.
    #[schema(value_type = BTreeMap<String, Override>)]
    overrides: BTreeMap<Name, Override>,
    /// Anything, up to 16 KiB.
    #[schema(value_type = Object)]
    metadata: Map<String, Value>,
    /// Its calls are refused as `suspended`.
    suspended: bool,
}

/// A customer of the product.
#[derive(Serialize, ToSchema)]
pub struct Tenant {
    id: String,
    #[serde(flatten)]
    fields: TenantFields,
    /// The plan that takes over at `next_plan_at`.
    next_plan: Option<String>,
    next_plan_at: Option<Timestamp>,
    period_start: Timestamp,
    period_end: Timestamp,
    archived_at: Option<Timestamp>,
    created_at: Timestamp,
}

impl row::Model {
    /// Applies a plan change that has come due. It needs no job: every reader does this.
    pub(super) fn with_due_plan(mut self, now: Timestamp) -> Self {
        if self.next_plan_at.take_if(|at| *at <= now.micros()).is_some()
            && let Some(plan) = self.next_plan.take()
        {
            (self.plan, self.segment) = (plan, self.segment + 1);
        }
        self
    }

    pub fn calendar(&self) -> Result<Calendar, DbErr> {
        Ok(Calendar {
            zone: self.timezone.parse().map_err(db::unreadable)?,
            anchor: db::time(self.billing_anchor),
            months: 1,
        })
    }

    pub(super) fn view(self, now: Timestamp) -> Result<Tenant> {
        let period = self.calendar()?.period(Cycle::Billing, now);
        Ok(Tenant {
            fields: self.fields()?,
            id: self.slug,
            next_plan: self.next_plan,
            next_plan_at: self.next_plan_at.map(db::time),
            period_start: period.start,
            period_end: period.end,
            archived_at: self.archived_at.map(db::time),
            created_at: db::time(self.created_at),
        })
    }

    pub(super) async fn store(&self, tx: &Tx) -> Result<(), DbErr> {
        tx.changed(Change::Tenant(self.id));
        self.save(&tx.db).await
    }

    fn fields(&self) -> Result<TenantFields, DbErr> {
        Ok(TenantFields {
            plan: Some(self.plan.clone()),
            name: self.name.clone(),
            email: self.email.clone(),
            timezone: Some(self.timezone.clone()),
            billing_anchor: Some(db::time(self.billing_anchor)),
            overrides: db::from_json(&self.overrides)?,
            metadata: db::from_json(&self.metadata)?,
            suspended: self.suspended,
        })
    }
}

pub(super) fn of(product: i64) -> Select<row::Entity> {
    row::Entity::find().filter(row::Column::ProductId.eq(product))
}

/// The tenants that have these ids, by id.
pub async fn find(
    db: &impl ConnectionTrait,
    product: i64,
    slugs: &[&str],
    now: Timestamp,
) -> Result<HashMap<String, row::Model>, DbErr> {
    let mut found = HashMap::default();
    for slugs in slugs.chunks(ROWS_PER_STATEMENT) {
        let storable = slugs.iter().copied().filter(|slug| !slug.contains('\0'));
        let rows = of(product).filter(row::Column::Slug.is_in(storable)).all(db).await?;
        found.extend(rows.into_iter().map(|row| (row.slug.clone(), row.with_due_plan(now))));
    }
    Ok(found)
}

pub async fn require(db: &impl ConnectionTrait, product: i64, slug: &str, now: Timestamp) -> Result<row::Model> {
    find(db, product, &[slug], now).await?.remove(slug).ok_or_else(|| Problem::not_found("tenant", slug))
}

/// A tenant that may be changed: one that is not archived.
pub async fn require_live(tx: &Tx, slug: &str) -> Result<row::Model> {
    let tenant = require(&tx.db, tx.product, slug, tx.now).await?;
    match tenant.archived_at {
        None => Ok(tenant),
        Some(_) => Err(Problem::conflict(format!("the tenant `{slug}` is archived; a PUT brings it back"))),
    }
}

/// The public ids of tenants, by row id.
pub async fn slugs(
    db: &impl ConnectionTrait,
    product: i64,
    ids: impl Iterator<Item = i64>,
) -> Result<HashMap<i64, String>, DbErr> {
    let ids: Vec<_> = ids.collect::<foldhash::HashSet<_>>().into_iter().collect();
    let mut slugs = HashMap::default();
    for ids in ids.chunks(ROWS_PER_STATEMENT) {
        let rows = row::Entity::find().filter(row::Column::Id.is_in(ids.iter().copied())).all(db).await?;
        slugs.extend(rows.into_iter().filter(|row| row.product_id == product).map(|row| (row.id, row.slug)));
    }
    Ok(slugs)
}

/// Creates a tenant on `plan`, with defaults for the rest.
pub async fn provision(tx: &Tx, catalog: &Catalog, slug: &str, plan: &str) -> Result<row::Model> {
    let tenant = put(catalog, slug, None, &Map::from_iter([("plan".into(), plan.into())]), tx.now)?;
    tenant.store(tx).await?;
    Ok(tenant)
}

/// The row that results from setting `changes` on a tenant, new or existing.
pub(super) fn put(
    catalog: &Catalog,
    slug: &str,
    existing: Option<&row::Model>,
    changes: &Map<String, Value>,
    now: Timestamp,
) -> Result<row::Model> {
    check_id("id", slug)?;
    let fields = input::overlay(&existing.map(row::Model::fields).transpose()?.unwrap_or_default(), changes)?;
    let plan = fields.plan.ok_or_else(|| Invalid::new("plan", "is required"))?;
    let timezone = input::zone(fields.timezone.as_deref().unwrap_or("UTC"))?.name().to_owned();
    let billing_anchor = fields.billing_anchor.unwrap_or(now).micros();
    fields.name.iter().try_for_each(|name| check_text("name", name, 200))?;
    if let Some(email) = &fields.email {
        check_text("email", email, 254)?;
        Invalid::unless(email.contains('@'), "email", "is not an email address")?;
    }
    let metadata = db::to_json(&fields.metadata);
    Invalid::unless(metadata.len() <= MAX_METADATA_BYTES, "metadata", "may have at most 16 KiB")?;

    let compiled = match existing {
        None => catalog.open_plan("plan", &plan)?,
        Some(old) if old.plan != plan => {
            return Err(Problem::conflict(format!(
                "plan: the tenant is on `{}`; change it through its plan-changes",
                old.plan
            )));
        }
        Some(old) if old.timezone != timezone || old.billing_anchor != billing_anchor => {
            return Err(Problem::conflict("timezone and billing_anchor fix the tenant's periods, and cannot change"));
        }
        Some(_) => catalog.plan(&plan)?,
    };
    for (name, &values) in fields.overrides.iter().filter(|_| changes.contains_key("overrides")) {
        let field = format!("overrides.{name}");
        let limit =
            compiled.limit(name).ok_or_else(|| Invalid::new(&field, format!("the plan `{plan}` has no such limit")))?;
        limit.spec.check_override(values).map_err(|error| error.within(field))?;
    }
    Ok(row::Model {
        id: existing.map_or_else(ids::next, |old| old.id),
        product_id: catalog.id,
        slug: slug.into(),
        plan,
        segment: existing.map_or(0, |old| old.segment),
        next_plan: existing.and_then(|old| old.next_plan.clone()),
        next_plan_at: existing.and_then(|old| old.next_plan_at),
        name: fields.name,
        email: fields.email,
        timezone,
        billing_anchor,
        overrides: db::to_json(&fields.overrides),
        grants: existing.map_or_else(|| "[]".into(), |old| old.grants.clone()),
        metadata,
        suspended: fields.suspended,
        archived_at: None,
        created_at: existing.map_or(now.micros(), |old| old.created_at),
    })
}
