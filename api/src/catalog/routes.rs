use std::collections::BTreeMap;
use std::sync::Arc;

use actix_web::web::{Data, Json};
use actix_web::{HttpResponse, get, put};
use quota_engine::{Invalid, MAX_QUANTITY, Name, check_name};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::router::Router;
use super::{Catalog, Upstream, meters, products};
use crate::auth::{Reply, Tx, Viewer, Write};
use crate::platform::db::{self, Row};
use crate::platform::input::check_count;
use crate::platform::{Core, Result};

const MAX_ROUTES: usize = 2000;
const METHODS: [&str; 9] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "QUERY"];

/// A product's routes and what they cost.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"routes": [{"name": "lookup", "method": "GET", "path": "/items/{id}", "cost": 1},
    {"name": "search", "path": "/search", "cost": 10}], "default_cost": 1}))]
pub struct RouteTable {
    routes: Vec<Route>,
    /// The cost of a path that no route matches. Null refuses such paths.
    #[serde(default = "default_cost")]
    pub default_cost: Option<u64>,
}

/// Some calls of the API. Several routes may share a name, and then count as one in limits and reports.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Route {
    #[schema(value_type = String)]
    pub name: Name,
    /// All methods if absent. `GET` covers `HEAD`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub method: Option<String>,
    /// Segments are text, `{name}` or, last, `{*name}`. Letter case does not matter.
    pub path: String,
    /// In points; 1 by default.
    #[serde(default = "one")]
    pub cost: u64,
    #[serde(default)]
    pub auth: Auth,
    /// What the gateway holds of each meter until the real usage is known. A new meter is created.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schema(value_type = BTreeMap<String, u64>)]
    pub reserve: BTreeMap<Name, u64>,
    /// In place of the product's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upstream: Option<Upstream>,
}

/// `optional`: a call without a credential is anonymous. `none`: every call is, and credentials pass on unread.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Auth {
    #[default]
    Required,
    Optional,
    None,
}

fn one() -> u64 {
    1
}

fn default_cost() -> Option<u64> {
    Some(1)
}

impl Default for RouteTable {
    fn default() -> Self {
        Self { routes: Vec::new(), default_cost: default_cost() }
    }
}

impl RouteTable {
    pub(super) fn names(&self) -> impl Iterator<Item = Name> {
        self.routes.iter().map(|route| route.name.clone())
    }

    pub(super) fn router(&self) -> Result<Router, Invalid> {
        check_count("routes", self.routes.len(), MAX_ROUTES)?;
        check_quantity("default_cost", self.default_cost.unwrap_or(0))?;
        let mut router = Router::default();
        for (index, route) in self.routes.iter().enumerate() {
            let added = route.check().and_then(|()| router.add(Arc::new(route.clone())));
            added.map_err(|error| error.within(format!("routes[{index}]")))?;
        }
        Ok(router)
    }
}

impl Route {
    fn check(&self) -> Result<(), Invalid> {
        check_name("name", &self.name)?;
        check_quantity("cost", self.cost)?;
        let known = self.method.as_deref().is_none_or(|method| METHODS.contains(&method));
        Invalid::unless(known, "method", format_args!("must be one of {}", METHODS.join(", ")))?;
        check_count("reserve", self.reserve.len(), 16)?;
        self.reserve.iter().try_for_each(|(meter, &amount)| {
            check_name("reserve", meter).and_then(|()| check_quantity(&format!("reserve.{meter}"), amount))
        })
    }
}

pub fn check_quantity(field: &str, amount: u64) -> Result<(), Invalid> {
    Invalid::unless(amount <= MAX_QUANTITY, field, format_args!("must be at most {MAX_QUANTITY}"))
}

/// Replace the routes
///
/// The most specific route wins. A route that a limit names cannot be left out.
#[utoipa::path(tag = "Routes and meters", request_body = RouteTable, responses((status = 200, description = "The routes", body = RouteTable)))]
#[put("/v1/routes")]
pub async fn put_routes(write: Write) -> Result<HttpResponse> {
    let mut table: RouteTable = write.json()?;
    table.routes.iter_mut().filter_map(|route| route.method.as_mut()).for_each(|method| method.make_ascii_uppercase());
    table.router()?;
    let mut leave = db::from_json(&products::find(&write.core.db.reader, write.access.product).await?.leave)?;
    for (index, route) in table.routes.iter().enumerate() {
        if let Some(upstream) = &route.upstream {
            upstream
                .vet(&format!("routes[{index}].upstream"), &write.core.outbound, &mut leave, write.access.is_root())
                .await?;
        }
    }
    let save = async |tx: &Tx| {
        products::update_leave(tx, leave).await?;
        let product = products::find(&tx.db, tx.product).await?;
        products::row::Model { routes: db::to_json(&table), ..product }.save(&tx.db).await?;
        meters::add_missing(tx, table.routes.iter().flat_map(|route| route.reserve.keys())).await?;
        Catalog::verify(tx, tx.product).await?;
        Ok(Reply::ok(&table))
    };
    write.commit(save).await
}

/// Get the routes
///
/// In the form that `PUT` takes.
#[utoipa::path(tag = "Routes and meters", responses((status = 200, description = "The routes", body = RouteTable)))]
#[get("/v1/routes")]
pub async fn get_routes(Viewer(access): Viewer, core: Data<Core>) -> Result<Json<RouteTable>> {
    Ok(Json(db::from_json(&products::find(&core.db.reader, access.product).await?.routes)?))
}
