use crate::platform::db::table;

table!(pub mod writer_row = "writers" {
    #[sea_orm(primary_key, auto_increment = false)]
    pub id: i64,
    /// The last of the writer's pages that the totals include.
    pub mark: i64,
});

table!(pub mod usage_row = "usage" {
    #[sea_orm(primary_key, auto_increment = false)]
    pub product_id: i64,
    #[sea_orm(primary_key, auto_increment = false)]
    pub tenant_id: i64,
    #[sea_orm(primary_key, auto_increment = false)]
    pub starts_at: i64,
    #[sea_orm(primary_key, auto_increment = false)]
    pub segment: i64,
    #[sea_orm(primary_key, auto_increment = false)]
    pub key_id: i64,
    #[sea_orm(primary_key, auto_increment = false)]
    pub route: String,
    #[sea_orm(primary_key, auto_increment = false)]
    pub meter: String,
    #[sea_orm(primary_key, auto_increment = false)]
    pub dimensions: String,
    pub quantity: i64,
    pub calls: i64,
    pub refused: i64,
    pub shadow_refused: i64,
});

table!(pub mod quota_row = "quota_totals" {
    #[sea_orm(primary_key, auto_increment = false)]
    pub subject: Vec<u8>,
    #[sea_orm(primary_key, auto_increment = false)]
    pub counter: i64,
    #[sea_orm(primary_key, auto_increment = false)]
    pub period_start: i64,
    pub period_end: i64,
    pub used: i64,
});

table!(pub mod penalty_row = "penalties" {
    #[sea_orm(primary_key, auto_increment = false)]
    pub id: i64,
    pub product_id: i64,
    pub tenant_id: i64,
    pub subject: Vec<u8>,
    pub caller: String,
    pub kind: String,
    pub strikes: i64,
    pub began_at: i64,
    pub ends_at: i64,
    pub pardoned_at: Option<i64>,
});

impl penalty_row::Model {
    pub fn subject(&self) -> Result<quota_engine::Subject, sea_orm::DbErr> {
        quota_engine::codec::decode(&self.subject).map_err(crate::platform::db::unreadable)
    }
}

impl penalty_row::Entity {
    pub fn in_force(now: quota_engine::Timestamp) -> sea_orm::Select<Self> {
        use sea_orm::{ColumnTrait, EntityTrait, QueryFilter};
        Self::find()
            .filter(penalty_row::Column::EndsAt.gt(now.micros()))
            .filter(penalty_row::Column::PardonedAt.is_null())
    }
}
