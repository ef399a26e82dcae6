//! Deciding calls. The check API, forward-auth and the gateway all come through [`Admission`].

mod answer;
mod check;
mod credentials;
mod decision;
mod forward_auth;
mod holds;
mod inquiry;
mod proxying;

use utoipa_actix_web::service_config::ServiceConfig;

pub use self::answer::{Refusal, TENANT_HEADER, rate_limit_headers, refusal, tenant_header};
pub use self::credentials::{Caller, Credentials, credential_of, is_preflight};
pub use self::decision::{Admission, Decision};
pub use self::forward_auth::ForwardAuthDocs;
pub use self::holds::show_hold_id;
pub use self::inquiry::{Holding, Inquiry};
pub use self::proxying::withhold_keys;

pub fn configure(config: &mut ServiceConfig) {
    config
        .service(check::check)
        .configure(forward_auth::configure)
        .service(check::check_batch)
        .service(holds::settle_hold)
        .service(holds::release_hold)
        .service(holds::extend_hold)
        .service(holds::get_hold);
}
