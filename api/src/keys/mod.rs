//! API keys: random, stored hashed, shown once.

mod api;
mod cache;
mod import;
mod record;

use utoipa_actix_web::service_config::ServiceConfig;

pub use self::api::{Rotation, list};
pub use self::cache::{ActiveKey, Keys};
pub use self::record::{Key, KeyFields, create, of_tenant, require, row};

pub fn configure(config: &mut ServiceConfig) {
    config
        .service(import::import_keys)
        .service(api::create_key)
        .service(api::list_keys)
        .service(api::get_key)
        .service(api::update_key)
        .service(api::rotate_key)
        .service(api::revoke_key);
}
