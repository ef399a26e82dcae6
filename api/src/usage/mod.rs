//! Reports: what was used, and where the limits stand.

mod limits;
mod query;
mod report;

use utoipa_actix_web::service_config::ServiceConfig;

pub use self::limits::{Limits, Whose, limits_of};
pub use self::query::Window;
pub use self::report::{Format, UsageQuery, UsageReport, usage_of};

pub fn configure(config: &mut ServiceConfig) {
    config
        .service(report::get_tenant_usage)
        .service(report::get_product_usage)
        .service(limits::get_tenant_limits)
        .service(limits::reset_limit);
}
