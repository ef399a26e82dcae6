//! A tenant manages its own keys, with a key that was made with `manage_keys`.

use std::sync::Arc;

use actix_web::web::{Data, Json, Path, Payload};
use actix_web::{HttpRequest, HttpResponse, delete, get, post};
use quota_engine::Timestamp;
use sea_orm::{ColumnTrait, Condition, PaginatorTrait, QueryFilter};

use super::Me;
use crate::auth::{Access, Reply, Role, Tx, Write};
use crate::catalog::Catalogs;
use crate::keys::{self, ActiveKey, Key, KeyFields, Keys, Rotation};
use crate::ledger::Ledger;
use crate::penalties;
use crate::platform::input::Query;
use crate::platform::list::{List, Paging};
use crate::platform::{Core, Problem, Result, ids};

/// Each key has its own share of the limits that count by key.
const MAX_LIVE_KEYS: u64 = 100;

impl Me {
    fn manager(&self) -> Result<&Arc<ActiveKey>> {
        let key = self.0.key.as_ref().filter(|key| key.manages_keys && !self.0.by_jwt);
        key.ok_or_else(|| Problem::forbidden("managing keys needs a key that was made with `manage_keys`"))
    }

    async fn write(&self, request: &HttpRequest, payload: Payload) -> Result<Write> {
        let key = self.manager()?;
        let access = Access { product: key.product, role: Role::Viewer, token: Some(key.terms.id) };
        Ok(Write::new(request, &mut payload.into_inner(), access).await?.by(Some(ids::KEY.show(key.terms.id))))
    }

    async fn own_key(&self, tx: &Tx, id: &str) -> Result<keys::row::Model> {
        Some(keys::require(&tx.db, tx.product, id).await?)
            .filter(|key| key.tenant_id == self.0.tenant.account.tenant)
            .ok_or_else(|| ids::KEY.missing(id))
    }

    /// Read again, since the key may have been revoked or narrowed while the body was arriving.
    async fn manager_fields(&self, tx: &Tx) -> Result<KeyFields> {
        let row = self.own_key(tx, &ids::KEY.show(self.manager()?.terms.id)).await?;
        let key = ActiveKey::new(&row)?;
        if !key.manages_keys || key.works_until <= tx.now {
            return Err(Problem::forbidden("the key may no longer manage keys"));
        }
        Ok(row.fields()?)
    }

    async fn check_room(&self, tx: &Tx) -> Result<()> {
        use keys::row::Column::RevokedAt;
        let live = Condition::any().add(RevokedAt.is_null()).add(RevokedAt.gt(tx.now.micros()));
        match keys::of_tenant(tx.product, self.0.tenant.account.tenant).filter(live).count(&tx.db).await? {
            ..MAX_LIVE_KEYS => Ok(()),
            _ => Err(Problem::conflict(format!("the account has {MAX_LIVE_KEYS} keys; revoke one first"))),
        }
    }
}

/// A managing key must not be a way around its own restrictions.
fn check_within(fields: &KeyFields, manager: &KeyFields) -> Result<()> {
    fn within<T>(own: &Option<Vec<T>>, allowed: &Option<Vec<T>>, covers: impl Fn(&T, &T) -> bool) -> bool {
        let inside = |allowed: &Vec<T>| {
            own.as_ref().is_some_and(|own| own.iter().all(|item| allowed.iter().any(|outer| covers(outer, item))))
        };
        allowed.as_ref().is_none_or(inside)
    }
    let end = |fields: &KeyFields| fields.expires_at.unwrap_or(Timestamp::NEVER);
    let wider = [
        ("routes", !within(&fields.routes, &manager.routes, PartialEq::eq)),
        ("allowed_ips", !within(&fields.allowed_ips, &manager.allowed_ips, |outer, range| outer.0.contains(&range.0))),
        ("expires_at", end(manager) < end(fields)),
        ("limits", !manager.limits.iter().all(|limit| fields.limits.contains(limit))),
    ];
    match wider.into_iter().find(|(_, wider)| *wider) {
        Some((field, _)) => {
            Err(Problem::forbidden(format!("{field}: the key would allow more than the key that you are using")))
        }
        None => Ok(()),
    }
}

/// List your keys
///
/// Newest first, without their secrets. Needs a key with `manage_keys`.
#[utoipa::path(tag = "Your account", params(Paging), responses((status = 200, description = "A page of keys", body = List<Key>)))]
#[get("/v1/me/keys")]
pub async fn list_my_keys(
    me: Me,
    core: Data<Core>,
    cache: Data<Keys>,
    paging: Query<Paging>,
) -> Result<Json<List<Key>>> {
    let key = me.manager()?;
    keys::list(&core, &cache, key.product, (key.tenant, &me.0.tenant.slug), &paging.0).await
}

/// Create a key
///
/// Needs a key with `manage_keys`, whose restrictions the new one inherits and may only tighten.
/// If that key has limits of its own, both draw on the same allowance.
/// Refused while one of your keys is banned.
#[utoipa::path(tag = "Your account", request_body = KeyFields, responses((status = 201, description = "The key, with its secret", body = Key)))]
#[post("/v1/me/keys")]
pub async fn create_my_key(
    me: Me,
    request: HttpRequest,
    payload: Payload,
    catalogs: Data<Catalogs>,
    ledger: Data<Ledger>,
) -> Result<HttpResponse> {
    let (write, tenant) = (me.write(&request, payload).await?, &me.0.tenant);
    me.require_active()?;
    let changes = write.json()?;
    ledger.flush().await?;
    let create = async |tx: &Tx| {
        if penalties::has_banned_key(tx, tenant.account.tenant).await? {
            return Err(Problem::new(403, "banned", "no key can be made while one of yours is banned"));
        }
        me.check_room(tx).await?;
        let manager = me.manager_fields(tx).await?;
        let inherited = KeyFields { name: None, manage_keys: false, ..manager.clone() };
        let fields = crate::platform::input::overlay(&inherited, &changes)?;
        check_within(&fields, &manager)?;
        write.core.throttle.new_key(tenant.account.tenant).await?;
        // With counters of its own, each new key would be a fresh copy of the managing key's allowance.
        let lineage = (!manager.limits.is_empty()).then_some(me.manager()?.terms.lineage);
        let owner = (tenant.account.tenant, tenant.slug.as_str());
        Ok(Reply::created(keys::create(tx, &*catalogs.get(tx.product)?, owner, &fields, lineage).await?))
    };
    write.commit(create).await
}

/// Rotate one of your keys
///
/// Needs a key with `manage_keys`. The new key keeps the old one's terms, allowance and penalties.
#[utoipa::path(tag = "Your account", request_body = Rotation, responses((status = 201, description = "The new key, with its secret", body = Key)))]
#[post("/v1/me/keys/{id}/rotate")]
pub async fn rotate_my_key(me: Me, request: HttpRequest, payload: Payload, id: Path<String>) -> Result<HttpResponse> {
    let write = me.write(&request, payload).await?;
    let Rotation { overlap } = write.json()?;
    let rotate = async |tx: &Tx| {
        let key = me.own_key(tx, &id).await?;
        check_within(&key.fields()?, &me.manager_fields(tx).await?)?;
        if overlap.is_some() {
            me.check_room(tx).await?;
        }
        write.core.throttle.new_key(key.tenant_id).await?;
        Ok(Reply::created(key.rotate(tx, &me.0.tenant.slug, overlap).await?))
    };
    write.commit(rotate).await
}

/// Revoke one of your keys
///
/// Needs a key with `manage_keys`.
#[utoipa::path(tag = "Your account", responses((status = 204, description = "Revoked")))]
#[delete("/v1/me/keys/{id}")]
pub async fn revoke_my_key(me: Me, request: HttpRequest, payload: Payload, id: Path<String>) -> Result<HttpResponse> {
    let revoke = async |tx: &Tx| {
        me.manager_fields(tx).await?;
        me.own_key(tx, &id).await?.revoke(tx, tx.now).await?;
        Ok(Reply::done())
    };
    me.write(&request, payload).await?.commit(revoke).await
}
