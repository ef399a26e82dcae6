use quota_engine::{Interval, QuotaKey, Subject, Timestamp, codec};
use sea_orm::{ColumnTrait, DbErr, EntityTrait, QueryFilter, QueryOrder, Select};

use crate::platform::db::{self, table};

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

impl usage_row::Model {
    pub(super) fn key(&self) -> impl Ord {
        (
            self.product_id,
            self.tenant_id,
            self.starts_at,
            self.segment,
            self.key_id,
            &self.route,
            &self.meter,
            &self.dimensions,
        )
    }
}

impl quota_row::Model {
    pub fn key(&self) -> Result<QuotaKey, DbErr> {
        let period = Interval { start: db::time(self.period_start), end: db::time(self.period_end) };
        Ok(QuotaKey {
            subject: codec::decode(&self.subject).map_err(db::unreadable)?,
            counter: self.counter as u64,
            period,
        })
    }
}

impl quota_row::Entity {
    /// Oldest first, so that where a period has begun early the latest is restored last.
    pub fn running(now: Timestamp) -> Select<Self> {
        Self::find().filter(quota_row::Column::PeriodEnd.gt(now.micros())).order_by_asc(quota_row::Column::PeriodStart)
    }
}

impl penalty_row::Model {
    pub fn subject(&self) -> Result<Subject, DbErr> {
        codec::decode(&self.subject).map_err(db::unreadable)
    }
}

impl penalty_row::Entity {
    pub fn in_force(now: Timestamp) -> Select<Self> {
        Self::find()
            .filter(penalty_row::Column::EndsAt.gt(now.micros()))
            .filter(penalty_row::Column::PardonedAt.is_null())
    }
}
