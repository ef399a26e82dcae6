//! Lists, a page at a time.

use quota_engine::Invalid;
use sea_orm::{ColumnTrait, DatabaseConnection, EntityTrait, QueryFilter, QueryOrder, QuerySelect, Select};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::ids::Kind;
use super::{Problem, Result};

/// One page of a list.
#[derive(Serialize, ToSchema)]
pub struct List<T> {
    pub data: Vec<T>,
    /// Pass it as `cursor` for the next page. Null on the last.
    pub next_cursor: Option<String>,
}

impl<T> List<T> {
    pub fn whole(data: Vec<T>) -> Self {
        Self { data, next_cursor: None }
    }

    pub fn try_map<U>(self, view: impl FnMut(T) -> Result<U>) -> Result<List<U>> {
        Ok(List { data: self.data.into_iter().map(view).collect::<Result<_>>()?, next_cursor: self.next_cursor })
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// Items per page, from 1 to 1,000. The default is 100.
    pub limit: Option<u64>,
    /// The `next_cursor` of the page before.
    pub cursor: Option<String>,
}

impl Paging {
    /// Newest first.
    pub async fn by_id<E: EntityTrait>(
        &self,
        db: &DatabaseConnection,
        select: Select<E>,
        (column, kind): (E::Column, Kind),
        id: impl Fn(&E::Model) -> i64,
    ) -> Result<List<E::Model>> {
        let before = self.cursor.as_deref().map_or(Ok(i64::MAX), |cursor| kind.parse(cursor)).map_err(bad_cursor)?;
        self.fetch(db, select.filter(column.lt(before)).order_by_desc(column), |row| kind.show(id(row))).await
    }

    /// In the order of a text column.
    pub async fn by_name<E: EntityTrait>(
        &self,
        db: &DatabaseConnection,
        select: Select<E>,
        column: E::Column,
        name: impl Fn(&E::Model) -> &str,
    ) -> Result<List<E::Model>> {
        let after = hex::decode(self.cursor.as_deref().unwrap_or_default()).map_err(bad_cursor)?;
        let after = String::from_utf8(after).ok().filter(|text| !text.contains('\0')).ok_or_else(|| bad_cursor(()))?;
        self.fetch(db, select.filter(column.gt(after)).order_by_asc(column), |row| hex::encode(name(row))).await
    }

    async fn fetch<E: EntityTrait>(
        &self,
        db: &DatabaseConnection,
        select: Select<E>,
        cursor: impl Fn(&E::Model) -> String,
    ) -> Result<List<E::Model>> {
        let limit = page_size(self.limit)?;
        let mut data = select.limit(limit + 1).all(db).await?;
        let more = data.len() as u64 > limit;
        data.truncate(limit as usize);
        Ok(List { next_cursor: data.last().filter(|_| more).map(cursor), data })
    }
}

fn bad_cursor<E>(_: E) -> Problem {
    Problem::invalid("cursor", "is not a `next_cursor` of this list")
}

pub fn page_size(limit: Option<u64>) -> Result<u64, Invalid> {
    let limit = limit.unwrap_or(100);
    Invalid::unless((1..=1000).contains(&limit), "limit", "must be from 1 to 1000").map(|()| limit)
}
