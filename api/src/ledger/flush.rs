//! Adding committed pages to the ledger, each exactly once.

use std::sync::Arc;

use quota_engine::{Backlog, Page, Timestamp, Totals};
use sea_orm::sea_query::{Expr, OnConflict};
use sea_orm::{
    ActiveModelTrait, ColumnTrait, ConnectionTrait, DatabaseTransaction, DbErr, EntityTrait, IdenStatic, Iterable,
    PrimaryKeyToColumn, QueryFilter, QuerySelect, QueryTrait, TransactionTrait,
};
use tokio::sync::Mutex;

use super::journal::Journal;
use super::tables::{penalty_row, quota_row, usage_row, writer_row};
use crate::platform::db::{self, Db, ROWS_PER_STATEMENT, Row};
use crate::platform::ids;

/// Bounds the memory and the length of one transaction.
const BYTES_PER_TRANSACTION: usize = 64 << 20;
/// Totals stop here, so that adding two can never overflow and block the flush for every tenant.
const LARGEST_TOTAL: i64 = i64::MAX / 2;

pub struct Ledger {
    db: Db,
    journal: Journal,
    backlog: Arc<Backlog>,
    /// The last page that the ledger is known to have. Its lock makes flushes take turns.
    flushed: Mutex<u64>,
}

impl Ledger {
    pub(super) fn new(db: Db, journal: Journal, backlog: Arc<Backlog>, flushed: u64) -> Self {
        Self { db, journal, backlog, flushed: Mutex::new(flushed) }
    }

    pub fn backlog_bytes(&self) -> usize {
        self.backlog.bytes()
    }

    /// Brings the ledger up to the last commit. Reports call it first, so they are current.
    pub async fn flush(&self) -> Result<(), DbErr> {
        let Some(target) = self.backlog.last_sequence() else { return Ok(()) };
        let mut flushed = self.flushed.lock().await;
        while *flushed < target {
            *flushed = self.absorb(self.backlog.oldest(BYTES_PER_TRANSACTION)).await?;
            self.backlog.forget_through(*flushed);
        }
        Ok(())
    }

    /// Drops from the journal what the ledger has, and from both what has expired.
    pub async fn tidy(&self, now: Timestamp) -> Result<(), DbErr> {
        let flushed = *self.flushed.lock().await;
        self.journal.compact(flushed).await?;
        self.journal.drop_expired(now).await
    }

    pub async fn drop_ended_quotas(&self, now: Timestamp) -> Result<(), DbErr> {
        let ended = quota_row::Column::PeriodEnd.lte(now.micros());
        quota_row::Entity::delete_many().filter(ended).exec(&self.db.writer).await.map(drop)
    }

    /// The mark moves in the transaction that adds the usage, so a page that is offered again is skipped.
    async fn absorb(&self, mut pages: Vec<Page>) -> Result<u64, DbErr> {
        let transaction = self.db.writer.begin().await?;
        // Writing first takes the lock: SQLite's on the file, PostgreSQL's on the row.
        let lock = writer_row::Entity::update_many().col_expr(writer_row::Column::Id, Expr::value(self.journal.id));
        lock.filter(writer_row::Column::Id.eq(self.journal.id)).exec(&transaction).await?;
        let mark = mark(&transaction, self.journal.id).await?;
        pages.retain(|page| page.sequence > mark);
        let last = pages.last().map_or(mark, |page| page.sequence);
        let totals = tokio::task::spawn_blocking(move || Totals::of(&pages)).await.map_err(db::unreadable)?;
        add(&transaction, totals.map_err(db::unreadable)?).await?;
        writer_row::Model { id: self.journal.id, mark: last as i64 }.save(&transaction).await?;
        transaction.commit().await?;
        Ok(last)
    }
}

pub(super) async fn mark(db: &impl ConnectionTrait, writer: i64) -> Result<u64, DbErr> {
    let mark = writer_row::Entity::find_by_id(writer).select_only().column(writer_row::Column::Mark);
    Ok(mark.into_tuple::<i64>().one(db).await?.unwrap_or(0) as u64)
}

async fn add(transaction: &DatabaseTransaction, totals: Totals) -> Result<(), DbErr> {
    let bounded = |total: i128| total.clamp((-LARGEST_TOTAL).into(), LARGEST_TOTAL.into()) as i64;
    let usage = totals.usage.into_iter().map(|((source, meter), tally)| usage_row::Model {
        product_id: source.product,
        tenant_id: source.tenant,
        starts_at: source.starts_at.micros(),
        segment: source.segment.into(),
        key_id: source.key,
        route: source.route.into(),
        meter: meter.into(),
        dimensions: db::to_json(&source.dimensions),
        quantity: bounded(tally.quantity),
        calls: bounded(tally.calls),
        refused: bounded(tally.refused),
        shadow_refused: bounded(tally.shadow_refused),
    });
    let mut usage: Vec<_> = usage.collect();
    // In index order, neighbouring rows share pages.
    usage.sort_unstable_by_key(|row| (row.product_id, row.tenant_id));
    use usage_row::Column::{Calls, Quantity, Refused, ShadowRefused};
    add_rows::<_, usage_row::Entity>(transaction, usage, &[Quantity, Calls, Refused, ShadowRefused]).await?;

    let quotas = totals.quotas.into_iter().map(|(key, change)| quota_row::Model {
        subject: key.subject.to_bytes(),
        counter: key.counter as i64,
        period_start: key.period.start.micros(),
        period_end: key.period.end.micros(),
        used: bounded(change),
    });
    let mut quotas: Vec<_> = quotas.collect();
    quotas.sort_unstable_by(|a, b| a.subject.cmp(&b.subject));
    add_rows::<_, quota_row::Entity>(transaction, quotas, &[quota_row::Column::Used]).await?;

    let penalties = totals.penalties.into_iter().map(|record| penalty_row::Model {
        id: ids::next(),
        product_id: record.subject.product,
        tenant_id: record.subject.tenant,
        subject: record.subject.to_bytes(),
        caller: record.caller.into(),
        kind: db::to_json(&record.penalty.kind),
        strikes: record.strikes.into(),
        began_at: record.began_at.micros(),
        ends_at: record.penalty.until.micros(),
        pardoned_at: None,
    });
    Row::save_all(&penalties.collect::<Vec<_>>(), transaction).await
}

/// Inserts rows or, where one exists, adds `sums` to it.
async fn add_rows<R, E>(transaction: &DatabaseTransaction, rows: Vec<R>, sums: &[E::Column]) -> Result<(), DbErr>
where
    R: Row<Active: ActiveModelTrait<Entity = E>>,
    E: EntityTrait,
{
    let mut add = OnConflict::columns(E::PrimaryKey::iter().map(PrimaryKeyToColumn::into_column));
    for &column in sums {
        let sum =
            format!("\"{table}\".{name} + excluded.{name}", table = E::default().table_name(), name = column.as_str());
        add.value(column, Expr::cust(format!("CASE WHEN {sum} > {LARGEST_TOTAL} THEN {LARGEST_TOTAL} ELSE {sum} END")));
    }
    let mut rows = rows.into_iter().map(R::Active::from).peekable();
    while rows.peek().is_some() {
        let insert = E::insert_many(rows.by_ref().take(ROWS_PER_STATEMENT)).on_conflict(add.clone()).into_query();
        transaction.execute(&insert).await?;
    }
    Ok(())
}
