//! Addresses that a team has blocked by hand.

use std::collections::BTreeSet;
use std::net::IpAddr;

use actix_web::web::{Data, Json, Path};
use actix_web::{HttpResponse, delete, get, post};
use foldhash::HashMap;
use ipnet::IpNet;
use quota_engine::{Span, Timestamp};
use sea_orm::{ColumnTrait, ConnectionTrait, DbErr, EntityTrait, ExprTrait, PaginatorTrait, QueryFilter, Select};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::auth::{Reply, Tx, Viewer, Write};
use crate::platform::changes::Change;
use crate::platform::db::{self, Row, table};
use crate::platform::input::{Network, Query, check_count, check_text};
use crate::platform::list::{List, Paging};
use crate::platform::{Core, Result, ids};

const MAX_BLOCKS: usize = 10_000;

table!(mod row = "blocks" {
    #[sea_orm(primary_key, auto_increment = false)]
    pub id: i64,
    pub product_id: i64,
    pub cidr: String,
    pub reason: Option<String>,
    pub created_at: i64,
    pub expires_at: i64,
});

/// A product's blocks, for look-up by address.
#[derive(Default)]
pub struct Blocks {
    ends: HashMap<IpNet, Timestamp>,
    prefix_lengths: BTreeSet<u8>,
}

impl Blocks {
    pub(super) async fn load(db: &impl ConnectionTrait, product: i64) -> Result<Self, DbErr> {
        let mut blocks = Self::default();
        for row in of(product).all(db).await? {
            let range: IpNet = row.cidr.parse().map_err(db::unreadable)?;
            blocks.prefix_lengths.insert(range.prefix_len());
            let end = blocks.ends.entry(range).or_default();
            *end = Ord::max(db::time(row.expires_at), *end);
        }
        Ok(blocks)
    }

    /// When the address will be free again, if it is blocked.
    pub fn until(&self, address: IpAddr, now: Timestamp) -> Option<Timestamp> {
        let ranges = self.prefix_lengths.iter().filter_map(|&length| IpNet::new(address, length).ok());
        ranges.filter_map(|range| self.ends.get(&range.trunc()).copied()).max().filter(|&end| now < end)
    }
}

/// Addresses to block.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"cidr": "192.0.2.0/24", "ttl": "24h"}))]
pub struct NewBlock {
    cidr: Network,
    /// Without one, the block lasts until it is deleted.
    ttl: Option<Span>,
    reason: Option<String>,
}

/// Calls from these addresses are refused as `banned`.
#[derive(Serialize, ToSchema)]
pub struct Block {
    id: String,
    cidr: String,
    reason: Option<String>,
    created_at: Timestamp,
    expires_at: Option<Timestamp>,
}

fn view(row: row::Model) -> Result<Block> {
    let expires_at = Some(db::time(row.expires_at)).filter(|&end| end != Timestamp::NEVER);
    Ok(Block {
        id: ids::BLOCK.show(row.id),
        cidr: row.cidr,
        reason: row.reason,
        created_at: db::time(row.created_at),
        expires_at,
    })
}

fn of(product: i64) -> Select<row::Entity> {
    row::Entity::find().filter(row::Column::ProductId.eq(product))
}

/// Block addresses
///
/// Their calls are refused as `banned`.
#[utoipa::path(tag = "Penalties", request_body = NewBlock, responses((status = 201, description = "The block", body = Block)))]
#[post("/v1/blocks")]
pub async fn create_block(write: Write) -> Result<HttpResponse> {
    let NewBlock { cidr, ttl, reason } = write.json()?;
    reason.iter().try_for_each(|reason| check_text("reason", reason, 500))?;
    let create = async |tx: &Tx| {
        let lapsed = row::Column::ProductId.eq(tx.product).and(row::Column::ExpiresAt.lte(tx.now.micros()));
        row::Entity::delete_many().filter(lapsed).exec(&tx.db).await?;
        check_count("blocks", of(tx.product).count(&tx.db).await? as usize + 1, MAX_BLOCKS)?;
        let (created_at, expires_at) = (tx.now.micros(), ttl.map_or(Timestamp::NEVER, |ttl| tx.now + ttl).micros());
        let row = row::Model {
            id: ids::next(),
            product_id: tx.product,
            cidr: cidr.0.to_string(),
            reason,
            created_at,
            expires_at,
        };
        row.save(&tx.db).await?;
        tx.changed(Change::Product(tx.product));
        Ok(Reply::created(view(row)?))
    };
    write.commit(create).await
}

/// List blocks
///
/// Those in force, newest first.
#[utoipa::path(tag = "Penalties", params(Paging), responses((status = 200, description = "A page of blocks", body = List<Block>)))]
#[get("/v1/blocks")]
pub async fn list_blocks(Viewer(access): Viewer, core: Data<Core>, paging: Query<Paging>) -> Result<Json<List<Block>>> {
    let select = of(access.product).filter(row::Column::ExpiresAt.gt(core.clock.now().micros()));
    paging.0.by_id(&core.db.reader, select, (row::Column::Id, ids::BLOCK), |row| row.id).await?.try_map(view).map(Json)
}

/// Lift a block
///
/// Its addresses may call again at once.
#[utoipa::path(tag = "Penalties", responses((status = 204, description = "Lifted")))]
#[delete("/v1/blocks/{id}")]
pub async fn delete_block(write: Write, id: Path<String>) -> Result<HttpResponse> {
    let lift = async |tx: &Tx| {
        let block = row::Entity::delete_by_id(ids::BLOCK.parse(&id)?).filter(row::Column::ProductId.eq(tx.product));
        if block.exec(&tx.db).await?.rows_affected == 0 {
            return Err(ids::BLOCK.missing(&id));
        }
        tx.changed(Change::Product(tx.product));
        Ok(Reply::done())
    };
    write.commit(lift).await
}
