//! A product's customers: their plans, overrides and grants.

mod api;
mod cache;
mod grants;
mod import;
mod record;

use utoipa_actix_web::service_config::ServiceConfig;

pub use self::cache::{ActiveTenant, Tenants};
pub use self::record::{find, provision, require, require_live, row, slugs};

pub fn configure(config: &mut ServiceConfig) {
    config
        .service(import::import_tenants)
        .service(api::put_tenant)
        .service(api::update_tenant)
        .service(api::get_tenant)
        .service(api::list_tenants)
        .service(api::archive_tenant)
        .service(api::change_plan)
        .service(grants::create_grant)
        .service(grants::list_grants)
        .service(grants::delete_grant);
}
