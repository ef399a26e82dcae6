//! JWTs: those that Tallygate issues, and those from a product's own identity provider.

mod issuers;
mod jwks;
mod own;
mod signing_keys;
mod verify;

use utoipa_actix_web::service_config::ServiceConfig;

pub use self::issuers::Issuers;
pub use self::own::{IssuedToken, TokenRequest, issue};
pub use self::signing_keys::{Signer, get_jwks};
pub use self::verify::{Holder, Verifier};

pub fn configure(config: &mut ServiceConfig) {
    config
        .service(own::create_tenant_token)
        .service(signing_keys::rotate_signing_key)
        .service(issuers::put_issuer)
        .service(issuers::get_issuer)
        .service(issuers::list_issuers)
        .service(issuers::delete_issuer);
}
