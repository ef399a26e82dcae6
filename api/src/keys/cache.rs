//! Keys in memory. Every hash is there, so an unknown key never reaches the database.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use quick_cache::sync::Cache;
use quota_engine::{KeyTerms, Limit, Name, Origin, Span, Timestamp};
use sea_orm::{
    ColumnTrait, DbErr, EntityTrait, QueryFilter, QueryOrder, QuerySelect, TransactionTrait, sea_query::Expr,
};

use super::row;
use crate::platform::Denial;
use crate::platform::db::{self, Db, ROWS_PER_STATEMENT};
use crate::platform::input::Network;
use crate::platform::secrets::Digest;

const CAPACITY: usize = 2_000_000;
const LOADED_AT_ONCE: u64 = 20_000;
/// Last use is written this often per key, and not on each call.
const LAST_USE_STEP: Span = Span::seconds(60);

/// What deciding a call needs to know of a key.
pub struct ActiveKey {
    pub product: i64,
    pub tenant: i64,
    pub terms: Arc<KeyTerms>,
    pub manages_keys: bool,
    /// Its expiry or revocation, or the epoch if it is disabled.
    pub works_until: Timestamp,
    routes: Option<Vec<Name>>,
    allowed_ips: Option<Vec<Network>>,
    use_noted_at: AtomicI64,
}

impl ActiveKey {
    pub fn new(row: &row::Model) -> Result<Self, DbErr> {
        let fields = row.fields()?;
        let limits = Limit::compile_all(&fields.limits, Origin::Key).map_err(db::unreadable)?;
        let ends = [fields.expires_at, row.revoked_at.map(db::time), fields.disabled.then_some(Timestamp::EPOCH)];
        Ok(Self {
            product: row.product_id,
            tenant: row.tenant_id,
            terms: Arc::new(KeyTerms { id: row.id, lineage: row.lineage, limits }),
            manages_keys: fields.manage_keys,
            works_until: ends.into_iter().flatten().min().unwrap_or(Timestamp::NEVER),
            routes: fields.routes,
            allowed_ips: fields.allowed_ips,
            use_noted_at: AtomicI64::new(row.last_used_at.unwrap_or(0)),
        })
    }

    pub fn may_call(&self, route: &str) -> bool {
        self.routes.as_ref().is_none_or(|routes| routes.iter().any(|name| name == route))
    }

    /// A key that is tied to addresses does not work where the address is unknown.
    pub fn works_from(&self, address: Option<IpAddr>) -> bool {
        let covers = |ranges: &Vec<Network>| {
            address.is_some_and(|address| ranges.iter().any(|range| range.0.contains(&address)))
        };
        self.allowed_ips.as_ref().is_none_or(covers)
    }
}

pub struct Keys {
    db: Db,
    /// By product, since two products may have imported the same secret.
    ids: RwLock<HashMap<i64, HashMap<Digest, i64>>>,
    cache: Cache<i64, Arc<ActiveKey>>,
    /// Keys whose last use is not saved yet, by the second of that use.
    used: Mutex<HashMap<Timestamp, Vec<i64>>>,
}

impl Keys {
    pub async fn load(db: Db) -> Result<Self, DbErr> {
        let keys = Self { db, ids: RwLock::default(), cache: Cache::new(CAPACITY), used: Mutex::default() };
        let mut after = 0;
        while let Some(last) = keys.index(row::Column::Id.gt(after)).await? {
            after = last;
        }
        Ok(keys)
    }

    /// Takes in keys that are new or have changed.
    pub async fn refresh(&self, ids: &[i64]) -> Result<(), DbErr> {
        for id in ids {
            self.cache.remove(id);
        }
        for ids in ids.chunks(ROWS_PER_STATEMENT) {
            self.index(row::Column::Id.is_in(ids.iter().copied())).await?;
        }
        Ok(())
    }

    /// With no `product`, the secret must be a key of only one.
    pub fn id_of(&self, product: Option<i64>, secret: Digest) -> Result<Option<i64>, Denial> {
        let by_product = self.ids.read();
        if let Some(product) = product {
            return Ok(by_product.get(&product).and_then(|ids| ids.get(&secret)).copied());
        }
        let mut found = by_product.values().filter_map(|ids| ids.get(&secret)).copied();
        let first = found.next();
        if found.next().is_some() { Err(Denial::AMBIGUOUS) } else { Ok(first) }
    }

    pub async fn get(&self, id: i64) -> Result<Arc<ActiveKey>, DbErr> {
        if let Some(key) = self.cache.get(&id) {
            return Ok(key);
        }
        let load = async {
            let row = row::Entity::find_by_id(id).one(&self.db.reader).await?;
            ActiveKey::new(&row.ok_or_else(|| db::unreadable("a key is missing"))?).map(Arc::new)
        };
        Box::pin(self.cache.get_or_insert_async(&id, load)).await
    }

    pub fn note_use(&self, key: &ActiveKey, now: Timestamp) {
        if db::time(key.use_noted_at.load(Ordering::Relaxed)) + LAST_USE_STEP <= now {
            key.use_noted_at.store(now.micros(), Ordering::Relaxed);
            self.used.lock().entry(now.floor(Span::seconds(1))).or_default().push(key.terms.id);
        }
    }

    pub async fn save_last_use(&self) -> Result<(), DbErr> {
        let mut used = Vec::from_iter(std::mem::take(&mut *self.used.lock()));
        used.sort();
        if used.is_empty() {
            return Ok(());
        }
        let transaction = self.db.writer.begin().await?;
        for (second, ids) in used {
            for ids in ids.chunks(ROWS_PER_STATEMENT) {
                let update = row::Entity::update_many().col_expr(row::Column::LastUsedAt, Expr::value(second.micros()));
                update.filter(row::Column::Id.is_in(ids.iter().copied())).exec(&transaction).await?;
            }
        }
        transaction.commit().await
    }

    /// Learns the hashes of the first keys that match, and gives the last one's id.
    async fn index(&self, which: Expr) -> Result<Option<i64>, DbErr> {
        use row::Column::{Hash, Id, ProductId};
        let select = row::Entity::find().select_only().columns([Id, ProductId, Hash]).filter(which);
        let rows: Vec<(i64, i64, Vec<u8>)> =
            select.order_by_asc(Id).limit(LOADED_AT_ONCE).into_tuple().all(&self.db.reader).await?;
        let mut ids = self.ids.write();
        for (id, product, hash) in &rows {
            ids.entry(*product).or_default().insert(Digest::from_bytes(hash)?, *id);
        }
        Ok(rows.last().map(|row| row.0))
    }
}
