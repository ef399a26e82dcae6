//! Adding pages to the ledger's totals, each exactly once.

use quota_engine::{Page, PenaltyRecord, Totals};
use sea_orm::sea_query::{Expr, OnConflict};
use sea_orm::{
    ActiveModelTrait, ColumnTrait, ConnectionTrait, DatabaseTransaction, DbErr, EntityTrait, IdenStatic, Iterable,
    PrimaryKeyToColumn, QueryFilter, QuerySelect, QueryTrait, TransactionTrait,
};

use super::tables::{penalty_row, quota_row, usage_row, writer_row};
use crate::platform::db::{self, Db, ROWS_PER_STATEMENT, Row};
use crate::platform::ids;

/// Totals stop here, so that adding two can never overflow and block the flush for every tenant.
const LARGEST_TOTAL: i64 = i64::MAX / 2;

/// Adds a writer's pages, and gives its mark. The mark moves in the same transaction, so a page that is offered
/// again, by any node, is skipped.
pub async fn absorb(db: &Db, writer: i64, pages: Vec<Page>) -> Result<u64, DbErr> {
    let transaction = db.writer.begin().await?;
    db::limit_idling(&transaction).await?;
    // Writing first takes the lock: SQLite's on the file, PostgreSQL's on the row.
    add_rows::<_, writer_row::Entity>(
        &transaction,
        vec![writer_row::Model { id: writer, mark: 0 }],
        &[writer_row::Column::Mark],
    )
    .await?;
    let mark = mark(&transaction, writer).await?;
    let summed = tokio::task::spawn_blocking(move || Totals::after(mark, &pages)).await.map_err(db::unreadable)?;
    let (totals, mark) = summed.map_err(db::unreadable)?;
    add(&transaction, totals).await?;
    writer_row::Model { id: writer, mark: mark as i64 }.save(&transaction).await?;
    transaction.commit().await?;
    Ok(mark)
}

pub async fn mark(db: &impl ConnectionTrait, writer: i64) -> Result<u64, DbErr> {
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
    // In index order neighbouring rows share pages, and nodes that flush at once cannot deadlock.
    usage.sort_unstable_by(|a, b| a.key().cmp(&b.key()));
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
    quotas
        .sort_unstable_by(|a, b| (&a.subject, a.counter, a.period_start).cmp(&(&b.subject, b.counter, b.period_start)));
    add_rows::<_, quota_row::Entity>(transaction, quotas, &[quota_row::Column::Used]).await?;

    for record in totals.penalties {
        add_penalty(transaction, record).await?;
    }
    Ok(())
}

/// A caller has one penalty at a time, so a new one ends the one before.
async fn add_penalty(transaction: &DatabaseTransaction, record: PenaltyRecord) -> Result<(), DbErr> {
    use penalty_row::Column::{BeganAt, EndsAt, ProductId, Subject};
    let began_at = record.began_at.micros();
    let earlier = penalty_row::Entity::update_many()
        .filter(ProductId.eq(record.subject.product))
        .filter(Subject.eq(record.subject.to_bytes()));
    earlier
        .filter(BeganAt.lte(began_at))
        .filter(EndsAt.gt(began_at))
        .col_expr(EndsAt, Expr::value(began_at))
        .exec(transaction)
        .await?;
    let row = penalty_row::Model {
        id: ids::next(),
        product_id: record.subject.product,
        tenant_id: record.subject.tenant,
        subject: record.subject.to_bytes(),
        caller: record.caller.into(),
        kind: db::to_json(&record.penalty.kind),
        strikes: record.strikes.into(),
        began_at,
        ends_at: record.penalty.until.micros(),
        pardoned_at: None,
    };
    row.save(transaction).await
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
