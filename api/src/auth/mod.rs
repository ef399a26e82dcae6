//! Who may use the REST API, and the transaction in which each of their changes is made and audited.

mod access;
mod audit;
mod tokens;
mod write;

use utoipa_actix_web::service_config::ServiceConfig;

pub use self::access::{Access, Checker, Role, Viewer, bearer};
pub use self::tokens::{Token, Tokens, issue_token, reset_root_token};
pub use self::write::{Reply, Tx, Write, forget_old_replies};

pub fn configure(config: &mut ServiceConfig) {
    config
        .service(tokens::create_token)
        .service(tokens::list_tokens)
        .service(tokens::revoke_token)
        .service(audit::list_audit_log);
}
