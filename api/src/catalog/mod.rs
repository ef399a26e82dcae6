//! What a product team defines: products, routes, meters, plans and blocks.
//! They refer to one another, so they are checked and compiled together, as a [`Catalog`].

mod blocks;
mod compiled;
mod meters;
mod paths;
mod plans;
mod products;
mod router;
mod routes;
mod settings;

use utoipa_actix_web::service_config::ServiceConfig;

pub use self::compiled::{Catalog, Catalogs};
pub use self::paths::RequestPath;
pub use self::products::{
    PushedLoad, Signal, default_product, ensure_default_product, update_leave, update_pushed_load,
};
pub use self::routes::{Auth, Route, check_quantity};
pub use self::settings::{LatencyRange, LoadSettings, Upstream};

pub fn configure(config: &mut ServiceConfig) {
    config
        .service(products::get_own_product)
        .service(products::update_own_product)
        .service(products::create_product)
        .service(products::list_products)
        .service(products::get_product)
        .service(products::update_product)
        .service(products::create_product_token)
        .service(routes::put_routes)
        .service(routes::get_routes)
        .service(meters::put_meter)
        .service(meters::get_meter)
        .service(meters::list_meters)
        .service(meters::delete_meter)
        .service(plans::put_plan)
        .service(plans::update_plan)
        .service(plans::get_plan)
        .service(plans::list_plans)
        .service(plans::list_plan_versions)
        .service(plans::archive_plan)
        .service(blocks::create_block)
        .service(blocks::list_blocks)
        .service(blocks::delete_block);
}
