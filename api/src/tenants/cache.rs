//! Tenants in memory, so that a warm decision makes no query.

use std::sync::Arc;

use compact_str::CompactString;
use quick_cache::sync::Cache;
use quota_engine::{Account, Cycle, Grant, Timestamp};
use sea_orm::{DbErr, EntityTrait};

use super::{grants, row};
use crate::platform::db::{self, Db};

const CAPACITY: usize = 2_000_000;

/// What deciding a call needs to know of a tenant.
pub struct ActiveTenant {
    pub slug: CompactString,
    pub plan: CompactString,
    pub suspended: bool,
    pub archived: bool,
    pub account: Arc<Account>,
    /// The plan that takes over when `account.known_period` ends.
    next_plan: Option<CompactString>,
}

impl ActiveTenant {
    pub fn new(row: row::Model, now: Timestamp) -> Result<Self, DbErr> {
        let row = row.with_due_plan(now);
        let calendar = row.calendar()?;
        let grant = |grant: grants::Grant| Grant {
            limit: grant.limit,
            amount: grant.amount,
            expires_at: grant.expires_at.unwrap_or(Timestamp::NEVER),
        };
        let account = Account {
            product: row.product_id,
            tenant: row.id,
            calendar,
            created_at: db::time(row.created_at),
            overrides: db::from_json(&row.overrides)?,
            grants: grants::live(&row, now)?.into_iter().map(grant).collect(),
            segment: row.segment as u32,
            known_period: calendar.period(Cycle::Billing, now),
        };
        Ok(Self {
            slug: row.slug.into(),
            plan: row.plan.into(),
            suspended: row.suspended,
            archived: row.archived_at.is_some(),
            account: account.into(),
            next_plan: row.next_plan.map(Into::into),
        })
    }

    /// The tenant in a later period. It needs no query, so a month's start sends no crowd to the database.
    fn rolled(&self, now: Timestamp) -> Self {
        let segment = self.account.segment + u32::from(self.next_plan.is_some());
        let account = Account { segment, known_period: self.account.billing_period(now), ..(*self.account).clone() };
        let plan = self.next_plan.clone().unwrap_or_else(|| self.plan.clone());
        Self { slug: self.slug.clone(), plan, account: account.into(), next_plan: None, ..*self }
    }
}

pub struct Tenants {
    db: Db,
    cache: Cache<i64, Arc<ActiveTenant>>,
}

impl Tenants {
    pub fn new(db: Db) -> Self {
        Self { db, cache: Cache::new(CAPACITY) }
    }

    pub async fn get(&self, id: i64, now: Timestamp) -> Result<Arc<ActiveTenant>, DbErr> {
        let tenant = match self.cache.get(&id) {
            Some(tenant) => tenant,
            None => Box::pin(self.cache.get_or_insert_async(&id, self.load(id, now))).await?,
        };
        if now < tenant.account.known_period.end {
            return Ok(tenant);
        }
        let rolled = Arc::new(tenant.rolled(now));
        // Replaces only the entry that was rolled, never one that a change has brought in since.
        let _ = self.cache.entry(&id, Some(std::time::Duration::ZERO), |_, cached| {
            if Arc::ptr_eq(cached, &tenant) {
                *cached = rolled.clone();
            }
            quick_cache::sync::EntryAction::Retain(())
        });
        Ok(rolled)
    }

    /// Also voids a load that is under way, which may have read the old row.
    pub fn forget(&self, id: i64) {
        self.cache.remove(&id);
    }

    async fn load(&self, id: i64, now: Timestamp) -> Result<Arc<ActiveTenant>, DbErr> {
        let row = row::Entity::find_by_id(id).one(&self.db.reader).await?;
        ActiveTenant::new(row.ok_or_else(|| db::unreadable("a tenant is missing"))?, now).map(Arc::new)
    }
}
