use std::collections::BTreeMap;

use actix_web::web::{Data, Json, Path};
use actix_web::{HttpResponse, get, patch, post};
use quota_engine::{Factor, Timestamp};
use sea_orm::{ColumnTrait, ConnectionTrait, DbErr, EntityTrait, QueryFilter};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::routes::RouteTable;
use super::settings::Settings;
use super::{Catalog, plans};
use crate::auth::{self, Reply, Role, Tx, Viewer, Write};
use crate::platform::changes::Change;
use crate::platform::db::{self, Row, table};
use crate::platform::input::{self, Query};
use crate::platform::list::{List, Paging};
use crate::platform::outbound::Leave;
use crate::platform::{Core, Problem, Result, ids};

pub(super) const DEFAULT: &str = "default";

table!(pub(super) mod row = "products" {
    #[sea_orm(primary_key, auto_increment = false)]
    pub id: i64,
    pub slug: String,
    pub settings: String,
    pub routes: String,
    pub pushed_load: String,
    pub leave: String,
    pub created_at: i64,
});

/// Load signals that were pushed, by the name of their source.
pub type PushedLoad = BTreeMap<String, Signal>;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Signal {
    pub load: Factor,
    pub expires_at: Timestamp,
}

/// An API, with its own routes, plans, tenants and tokens.
#[derive(Serialize, ToSchema)]
pub struct Product {
    id: String,
    #[serde(flatten)]
    settings: Settings,
    created_at: Timestamp,
    /// An admin token of the product, shown this once.
    #[serde(skip_serializing_if = "Option::is_none")]
    token: Option<String>,
}

/// A product to create. `PATCH /v1/products/{id}` sets the rest.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"id": "maps", "hosts": ["maps.example.com"]}))]
pub struct NewProduct {
    id: String,
    name: Option<String>,
    #[serde(default)]
    hosts: Vec<String>,
}

fn view(row: row::Model) -> Result<Product> {
    Ok(Product {
        settings: db::from_json(&row.settings)?,
        id: row.slug,
        created_at: db::time(row.created_at),
        token: None,
    })
}

pub(super) async fn find(db: &impl ConnectionTrait, id: i64) -> Result<row::Model, DbErr> {
    row::Entity::find_by_id(id).one(db).await?.ok_or_else(|| db::unreadable("a product is missing"))
}

async fn find_by_slug(db: &impl ConnectionTrait, slug: &str) -> Result<Option<row::Model>, DbErr> {
    row::Entity::find().filter(row::Column::Slug.eq(slug)).one(db).await
}

async fn require(db: &impl ConnectionTrait, slug: &str) -> Result<row::Model> {
    find_by_slug(db, slug).await?.ok_or_else(|| Problem::not_found("product", slug))
}

async fn create(tx: &Tx, slug: &str) -> Result<row::Model> {
    let row = row::Model {
        id: ids::next(),
        slug: slug.into(),
        settings: db::to_json(&Settings::default()),
        routes: db::to_json(&RouteTable::default()),
        pushed_load: db::to_json(&PushedLoad::new()),
        leave: db::to_json(&Leave::default()),
        created_at: tx.now.micros(),
    };
    row.save(&tx.db).await?;
    plans::add_starters(tx, row.id).await?;
    Ok(row)
}

/// The id of the product `default`, which is made at the first start.
pub async fn ensure_default_product(core: &Core) -> Result<i64> {
    let tx = Tx::begin(core, 0).await?;
    let product = match find_by_slug(&tx.db, DEFAULT).await? {
        Some(product) => product,
        None => create(&tx, DEFAULT).await?,
    };
    tx.save().await?;
    Ok(product.id)
}

/// The id of the product `default`, once there has been a start.
pub async fn default_product(db: &impl ConnectionTrait) -> Result<i64, DbErr> {
    Ok(find_by_slug(db, DEFAULT).await?.ok_or_else(|| db::unreadable("the product `default` is missing"))?.id)
}

/// Changes one of the JSON documents in the product's row.
async fn update_document<T: Serialize + serde::de::DeserializeOwned>(
    tx: &Tx,
    column: fn(&mut row::Model) -> &mut String,
    change: impl FnOnce(&mut T) -> Result<()>,
) -> Result<()> {
    let mut row = find(&tx.db, tx.product).await?;
    let mut document = db::from_json(column(&mut row))?;
    change(&mut document)?;
    *column(&mut row) = db::to_json(&document);
    tx.changed(Change::Product(tx.product));
    Ok(row.save(&tx.db).await?)
}

pub async fn update_pushed_load(tx: &Tx, change: impl FnOnce(&mut PushedLoad) -> Result<()>) -> Result<()> {
    update_document(tx, |row| &mut row.pushed_load, change).await
}

/// Keeps the endpoints that vetting added to `vetted`.
pub async fn update_leave(tx: &Tx, vetted: Leave) -> Result<()> {
    let add = |leave: &mut Leave| {
        leave.endpoints.extend(vetted.endpoints);
        Ok(())
    };
    update_document(tx, |row| &mut row.leave, add).await
}

async fn save_settings(tx: &Tx, mut row: row::Model, mut settings: Settings, vetted: Leave) -> Result<Product> {
    settings.normalize()?;
    Catalog::load(&tx.db, row.id).await?.check_settings(&settings)?;
    for other in row::Entity::find().filter(row::Column::Id.ne(row.id)).all(&tx.db).await? {
        let taken = db::from_json::<Settings>(&other.settings)?.hosts;
        if let Some(host) = settings.hosts.iter().find(|host| taken.contains(host)) {
            return Err(Problem::conflict(format!("hosts: `{host}` belongs to the product `{}`", other.slug)));
        }
    }
    let mut leave: Leave = db::from_json(&row.leave)?;
    leave.endpoints.extend(vetted.endpoints);
    leave.networks = settings.private_networks.iter().map(|network| network.0).collect();
    (row.settings, row.leave) = (db::to_json(&settings), db::to_json(&leave));
    row.save(&tx.db).await?;
    Catalog::verify(tx, row.id).await?;
    view(row)
}

async fn update(write: Write, row: row::Model) -> Result<HttpResponse> {
    let changes: Map<String, Value> = write.json()?;
    let current: Settings = db::from_json(&row.settings)?;
    let wanted = input::overlay(&current, &changes)?;
    if changes.contains_key("hosts") || changes.contains_key("private_networks") {
        write.access.require_root("set `hosts` and `private_networks`")?;
    }
    // Vetting resolves names, so it comes before the transaction that other writers wait for.
    let mut leave: Leave = db::from_json(&row.leave)?;
    if let Some(upstream) = wanted.upstream.filter(|_| changes.contains_key("upstream")) {
        upstream.vet("upstream", &write.core.outbound, &mut leave, write.access.is_root()).await?;
    }
    let save = async |tx: &Tx| {
        let row = find(&tx.db, row.id).await?;
        let settings = input::overlay(&db::from_json(&row.settings)?, &changes)?;
        Ok(Reply::ok(save_settings(tx, row, settings, leave).await?))
    };
    write.commit(save).await
}

/// Get your product
///
/// The product that the token belongs to.
#[utoipa::path(tag = "Products", responses((status = 200, description = "The product", body = Product)))]
#[get("/v1/product")]
pub async fn get_own_product(Viewer(access): Viewer, core: Data<Core>) -> Result<Json<Product>> {
    view(find(&core.db.reader, access.product).await?).map(Json)
}

/// Change your product
///
/// Each field given replaces the old value.
#[utoipa::path(tag = "Products", request_body = Settings, responses((status = 200, description = "The product", body = Product)))]
#[patch("/v1/product")]
pub async fn update_own_product(write: Write) -> Result<HttpResponse> {
    let row = find(&write.core.db.reader, write.access.product).await?;
    update(write, row).await
}

/// Create a product
///
/// Root only. It starts with the four starter plans, and the answer has its first admin token.
#[utoipa::path(tag = "Products", request_body = NewProduct, responses((status = 201, description = "The product", body = Product)))]
#[post("/v1/products")]
pub async fn create_product(write: Write) -> Result<HttpResponse> {
    write.access.require_root("create products")?;
    let NewProduct { id, name, hosts } = write.json()?;
    quota_engine::check_name("id", &id)?;
    let add = async |tx: &Tx| {
        if find_by_slug(&tx.db, &id).await?.is_some() {
            return Err(Problem::conflict(format!("the product `{id}` exists")));
        }
        let row = create(tx, &id).await?;
        let token = auth::issue_token(tx, row.id, "first admin token".into(), Role::Admin).await?.secret;
        let product = save_settings(tx, row, Settings { name, hosts, ..Settings::default() }, Leave::default()).await?;
        Ok(Reply::created(Product { token, ..product }))
    };
    write.commit(add).await
}

/// List products
///
/// Root only.
#[utoipa::path(tag = "Products", params(Paging), responses((status = 200, description = "A page of products", body = List<Product>)))]
#[get("/v1/products")]
pub async fn list_products(
    Viewer(access): Viewer,
    core: Data<Core>,
    paging: Query<Paging>,
) -> Result<Json<List<Product>>> {
    access.require_root("list products")?;
    paging
        .0
        .by_name(&core.db.reader, row::Entity::find(), row::Column::Slug, |row| &row.slug)
        .await?
        .try_map(view)
        .map(Json)
}

/// Get any product
///
/// Root only.
#[utoipa::path(tag = "Products", responses((status = 200, description = "The product", body = Product)))]
#[get("/v1/products/{id}")]
pub async fn get_product(Viewer(access): Viewer, core: Data<Core>, id: Path<String>) -> Result<Json<Product>> {
    access.require_root("read other products")?;
    view(require(&core.db.reader, &id).await?).map(Json)
}

/// Change any product
///
/// Root only. This is where `hosts` and `private_networks` are assigned.
#[utoipa::path(tag = "Products", request_body = Settings, responses((status = 200, description = "The product", body = Product)))]
#[patch("/v1/products/{id}")]
pub async fn update_product(mut write: Write, id: Path<String>) -> Result<HttpResponse> {
    write.access.require_root("change other products")?;
    let row = require(&write.core.db.reader, &id).await?;
    write.access.product = row.id;
    update(write, row).await
}

/// Create an admin token for any product
///
/// Root only: for a team that has lost its own.
#[utoipa::path(tag = "Products", responses((status = 201, description = "The token", body = auth::Token)))]
#[post("/v1/products/{id}/tokens")]
pub async fn create_product_token(mut write: Write, id: Path<String>) -> Result<HttpResponse> {
    write.access.require_root("make tokens for other products")?;
    write.json::<input::NoFields>()?;
    write.access.product = require(&write.core.db.reader, &id).await?.id;
    write
        .commit(async |tx| {
            Ok(Reply::created(auth::issue_token(tx, tx.product, "made by root".into(), Role::Admin).await?))
        })
        .await
}
