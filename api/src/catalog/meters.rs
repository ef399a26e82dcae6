use actix_web::web::{Data, Json, Path};
use actix_web::{HttpResponse, delete, get, put};
use quota_engine::{Invalid, Name, POINTS, REQUESTS, check_name};
use sea_orm::{ColumnTrait, ConnectionTrait, EntityTrait, ModelTrait, QueryFilter, Select};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Catalog;
use crate::auth::{Reply, Tx, Viewer, Write};
use crate::platform::db::{self, Row, table};
use crate::platform::input::{Query, check_count, check_text};
use crate::platform::list::{List, Paging};
use crate::platform::{Core, Problem, Result};

pub(super) const BUILT_IN: [&str; 2] = [POINTS, REQUESTS];

table!(mod row = "meters" {
    #[sea_orm(primary_key, auto_increment = false)]
    pub product_id: i64,
    #[sea_orm(primary_key, auto_increment = false)]
    pub slug: String,
    pub spec: String,
});

/// Something to count besides points and requests.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(example = json!({"aggregation": "sum", "dimensions": ["model"]}))]
pub struct MeterSpec {
    /// A label: the kind of event that the meter counts.
    event_type: Option<String>,
    /// A label: the field of that event that holds the amount.
    value: Option<String>,
    aggregation: Aggregation,
    /// The names that checks may use in `dimensions`, and limits in `where`.
    #[schema(value_type = Vec<String>)]
    pub dimensions: Vec<Name>,
}

/// Whether the amounts that checks report are quantities or numbers of events. Both add up.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Aggregation {
    #[default]
    Sum,
    Count,
}

/// A custom meter.
#[derive(Serialize, ToSchema)]
pub struct Meter {
    pub id: String,
    #[serde(flatten)]
    pub spec: MeterSpec,
}

fn view(row: row::Model) -> Result<Meter> {
    Ok(Meter { spec: db::from_json(&row.spec)?, id: row.slug })
}

fn of(product: i64) -> Select<row::Entity> {
    row::Entity::find().filter(row::Column::ProductId.eq(product))
}

async fn find(db: &impl ConnectionTrait, product: i64, id: &str) -> Result<Option<row::Model>> {
    Ok(of(product).filter(row::Column::Slug.eq(id)).one(db).await?)
}

pub(super) async fn all(db: &impl ConnectionTrait, product: i64) -> Result<Vec<Meter>> {
    of(product).all(db).await?.into_iter().map(view).collect()
}

pub(super) async fn add_missing(tx: &Tx, names: impl Iterator<Item = &Name>) -> Result<()> {
    for name in names.filter(|name| !BUILT_IN.contains(&name.as_str())) {
        if find(&tx.db, tx.product, name).await?.is_none() {
            let spec = db::to_json(&MeterSpec::default());
            row::Model { product_id: tx.product, slug: name.to_string(), spec }.save(&tx.db).await?;
        }
    }
    Ok(())
}

/// Create or replace a meter
///
/// Checks, holds and upstreams report amounts of it, and limits can count it.
#[utoipa::path(tag = "Routes and meters", request_body = MeterSpec, responses(
    (status = 200, description = "Replaced", body = Meter), (status = 201, description = "Created", body = Meter)))]
#[put("/v1/meters/{id}")]
pub async fn put_meter(write: Write, id: Path<String>) -> Result<HttpResponse> {
    let spec: MeterSpec = write.json()?;
    check_name("id", &id)?;
    Invalid::unless(!BUILT_IN.contains(&id.as_str()), "id", "is the name of a built-in meter")?;
    spec.event_type.iter().try_for_each(|text| check_text("event_type", text, 255))?;
    spec.value.iter().try_for_each(|text| check_text("value", text, 255))?;
    check_count("dimensions", spec.dimensions.len(), 8)?;
    for name in &spec.dimensions {
        check_name("dimensions", name)?;
        let reason = format_args!("`{name}` has its own meaning in a report's `group_by`");
        Invalid::unless(!matches!(name.as_str(), "tenant" | "route" | "key"), "dimensions", reason)?;
    }
    let save = async |tx: &Tx| {
        let created = find(&tx.db, tx.product, &id).await?.is_none();
        let row = row::Model { product_id: tx.product, slug: id.clone(), spec: db::to_json(&spec) };
        row.save(&tx.db).await?;
        Catalog::verify(tx, tx.product).await?;
        Ok(Reply::put(created, view(row)?))
    };
    write.commit(save).await
}

/// Get a meter
///
/// `points` and `requests` are built in, and have no entry.
#[utoipa::path(tag = "Routes and meters", responses((status = 200, description = "The meter", body = Meter)))]
#[get("/v1/meters/{id}")]
pub async fn get_meter(Viewer(access): Viewer, core: Data<Core>, id: Path<String>) -> Result<Json<Meter>> {
    view(find(&core.db.reader, access.product, &id).await?.ok_or_else(|| Problem::not_found("meter", &id))?).map(Json)
}

/// List meters
///
/// The custom ones, by id.
#[utoipa::path(tag = "Routes and meters", params(Paging), responses((status = 200, description = "A page of meters", body = List<Meter>)))]
#[get("/v1/meters")]
pub async fn list_meters(Viewer(access): Viewer, core: Data<Core>, paging: Query<Paging>) -> Result<Json<List<Meter>>> {
    paging
        .0
        .by_name(&core.db.reader, of(access.product), row::Column::Slug, |row| &row.slug)
        .await?
        .try_map(view)
        .map(Json)
}

/// Delete a meter
///
/// Its recorded usage stays. A meter that a plan or the product limits cannot be deleted.
#[utoipa::path(tag = "Routes and meters", responses((status = 204, description = "Deleted")))]
#[delete("/v1/meters/{id}")]
pub async fn delete_meter(write: Write, id: Path<String>) -> Result<HttpResponse> {
    let delete = async |tx: &Tx| {
        find(&tx.db, tx.product, &id).await?.ok_or_else(|| Problem::not_found("meter", &id))?.delete(&tx.db).await?;
        Catalog::verify(tx, tx.product).await?;
        Ok(Reply::done())
    };
    write.commit(delete).await
}
