//! Ending and extending holds.

use std::collections::BTreeMap;

use actix_web::web::{Data, Json, Path, Payload};
use actix_web::{get, post};
use quota_engine::{
    Ending, HoldId, HoldStatus, HoldView, Invalid, Name, POINTS, REQUESTS, Span, Timestamp, Transaction,
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::auth::Checker;
use crate::catalog::{Catalog, Catalogs, check_quantity};
use crate::cluster::Limiters;
use crate::platform::input::{NoFields, read};
use crate::platform::{Problem, Result};

const PREFIX: &str = "hold_";
const LONGEST_HOLD: Span = Span::days(7);

/// A call whose usage is reserved, or was.
#[derive(Serialize, ToSchema)]
pub struct Hold {
    id: String,
    status: HoldStatus,
    expires_at: Timestamp,
    /// As reserved or, once settled, as used.
    #[schema(value_type = BTreeMap<String, u64>)]
    usage: BTreeMap<Name, u64>,
}

/// What a call really used.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"usage": {"points": 42}}))]
pub struct Settlement {
    /// By meter. One that is left out counts as it was reserved.
    #[serde(default)]
    #[schema(value_type = BTreeMap<String, u64>)]
    usage: BTreeMap<Name, u64>,
}

/// More time for a hold.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"ttl": "60s"}))]
pub struct Extension {
    /// From now. By default, as long as the hold was made for. It may also be called `hold`, as in a check.
    #[serde(alias = "hold")]
    ttl: Option<Span>,
}

pub fn show_hold_id(id: HoldId) -> String {
    format!("{PREFIX}{}", hex::encode(id.0))
}

pub(super) fn check_ttl(field: &str, ttl: Span) -> Result<Span, Invalid> {
    Invalid::unless(ttl <= LONGEST_HOLD, field, format_args!("must be at most {LONGEST_HOLD}")).map(|()| ttl)
}

pub(super) fn check_amounts(amounts: &BTreeMap<Name, u64>, catalog: &Catalog) -> Result<(), Invalid> {
    amounts.iter().try_for_each(|(meter, &amount)| {
        Invalid::unless(meter != REQUESTS, "usage.requests", "is counted by Tallygate, and cannot be set")?;
        catalog.check_meter("usage", meter)?;
        check_quantity(meter, amount).map_err(|error| error.within("usage"))
    })
}

async fn with_hold(
    limiters: &Limiters,
    product: i64,
    id: &str,
    work: impl Fn(&mut Transaction, HoldId) -> Option<HoldView> + Clone + Send + 'static,
) -> Result<Json<Hold>> {
    let missing = || Problem::not_found("hold", id);
    let parsed = id
        .strip_prefix(PREFIX)
        .and_then(|digits| hex::FromHex::from_hex(digits).ok())
        .map(HoldId)
        .ok_or_else(missing)?;
    let work = move |transaction: &mut Transaction| work(transaction, parsed);
    let mut found = limiters.of(product).run(work.clone()).await;
    if let (Ok(None) | Err(_), Some(local)) = (&found, limiters.local())
        && let Some(hold) = local.run(work).await?
    {
        limiters.note_fallback_use();
        found = Ok(Some(hold));
    }
    let HoldView { status, expires_at, usage } = found?.ok_or_else(missing)?;
    let usage = usage.custom.into_iter().chain([(POINTS.into(), usage.points)]).collect();
    Ok(Json(Hold { id: id.into(), status, expires_at, usage }))
}

/// Settle a hold
///
/// Records the real usage, in full even above the hold, and corrects the limits in the window that admitted it.
/// It counts for 7 days after expiry or release. A repeat changes nothing, and one with other amounts is a 409.
#[utoipa::path(tag = "Deciding", request_body = Settlement, responses((status = 200, description = "The hold", body = Hold)))]
#[post("/v1/holds/{id}/settle")]
pub async fn settle_hold(
    Checker(access): Checker,
    payload: Payload,
    limiters: Data<Limiters>,
    catalogs: Data<Catalogs>,
    id: Path<String>,
) -> Result<Json<Hold>> {
    let Settlement { usage } = read(payload).await?;
    check_amounts(&usage, &*catalogs.get(access.product)?)?;
    let ending = Ending::Settled(usage.clone());
    let hold = with_hold(&limiters, access.product, &id, move |transaction, id| {
        transaction.end_hold(access.product, id, &ending)
    })
    .await?;
    match usage.iter().all(|(meter, amount)| hold.usage.get(meter) == Some(amount)) {
        true => Ok(hold),
        false => Err(Problem::conflict("the hold was settled with other amounts; they stand")),
    }
}

/// Release a hold
///
/// Returns its quota and slots, but not its rate allowance. Safe to repeat; a settled hold stays settled.
#[utoipa::path(tag = "Deciding", responses((status = 200, description = "The hold", body = Hold)))]
#[post("/v1/holds/{id}/release")]
pub async fn release_hold(
    Checker(access): Checker,
    payload: Payload,
    limiters: Data<Limiters>,
    id: Path<String>,
) -> Result<Json<Hold>> {
    read::<NoFields>(payload).await?;
    with_hold(&limiters, access.product, &id, move |transaction, id| {
        transaction.end_hold(access.product, id, &Ending::Released)
    })
    .await
}

/// Extend a hold
///
/// Only an open hold can be extended; any other is a 409.
#[utoipa::path(tag = "Deciding", request_body = Extension, responses((status = 200, description = "The hold", body = Hold)))]
#[post("/v1/holds/{id}/extend")]
pub async fn extend_hold(
    Checker(access): Checker,
    payload: Payload,
    limiters: Data<Limiters>,
    id: Path<String>,
) -> Result<Json<Hold>> {
    let ttl = read::<Extension>(payload).await?.ttl.map(|ttl| check_ttl("ttl", ttl)).transpose()?;
    let hold = with_hold(&limiters, access.product, &id, move |transaction, id| {
        transaction.extend_hold(access.product, id, ttl)
    })
    .await?;
    if hold.status == HoldStatus::Open { Ok(hold) } else { Err(Problem::conflict("the hold has expired or ended")) }
}

/// Get a hold
///
/// It is remembered for 7 days after it expires.
#[utoipa::path(tag = "Deciding", responses((status = 200, description = "The hold", body = Hold)))]
#[get("/v1/holds/{id}")]
pub async fn get_hold(Checker(access): Checker, limiters: Data<Limiters>, id: Path<String>) -> Result<Json<Hold>> {
    with_hold(&limiters, access.product, &id, move |transaction, id| transaction.hold(access.product, id)).await
}
