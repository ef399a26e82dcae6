//! The real binary, through its listeners. `tests/run` runs all of it once on each kind of store.

mod bad_input;
mod catalog;
mod checks;
mod credentials;
mod durability;
mod forward_auth;
mod gateway;
mod holds;
mod main_job;
mod mock_upstream;
mod nodes;
mod operations;
mod penalties;
mod pushed_load;
mod readme;
mod reports;
mod scopes;
mod shorthand;
mod startup;
mod tenants;
