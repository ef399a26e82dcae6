//! The schema of Tallygate's records: one set of migrations for PostgreSQL and SQLite.
//!
//! Times are microseconds since the Unix epoch, and documents are JSON text, so both databases hold the same values.

mod m0001_records;

use sea_orm_migration::MigrationTrait;
pub use sea_orm_migration::MigratorTrait;

pub struct Migrator;

impl MigratorTrait for Migrator {
    fn migrations() -> Vec<Box<dyn MigrationTrait>> {
        vec![Box::new(m0001_records::Migration)]
    }
}
