//! A key's row, and the rules for writing it.

use quota_engine::{Invalid, Limit, LimitSpec, Name, Origin, Span, Timestamp};
use sea_orm::{ColumnTrait, ConnectionTrait, DbErr, EntityTrait, QueryFilter, Select};
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::auth::Tx;
use crate::catalog::Catalog;
use crate::platform::changes::Change;
use crate::platform::db::{self, Row, table};
use crate::platform::input::{Network, check_count, check_text};
use crate::platform::secrets::{self, Digest};
use crate::platform::{Problem, Result, ids};

const PREFIX: &str = "tg_";
const HINT_CHARS: usize = 7;

table!(pub mod row = "api_keys" {
    #[sea_orm(primary_key, auto_increment = false)]
    pub id: i64,
    pub product_id: i64,
    pub tenant_id: i64,
    pub lineage: i64,
    pub hash: Vec<u8>,
    pub hint: Option<String>,
    pub terms: String,
    /// In the future while a rotation's overlap runs.
    pub revoked_at: Option<i64>,
    pub last_used_at: Option<i64>,
    pub created_at: i64,
});

/// What can be set of a key.
#[derive(Default, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(example = json!({"name": "production", "allowed_ips": ["192.0.2.0/24"]}))]
pub struct KeyFields {
    pub name: Option<String>,
    pub expires_at: Option<Timestamp>,
    /// The only routes that it may call.
    #[schema(value_type = Option<Vec<String>>)]
    pub routes: Option<Vec<Name>>,
    /// The only addresses that may use it.
    pub allowed_ips: Option<Vec<Network>>,
    /// Its own limits, on top of the plan's.
    pub limits: Vec<LimitSpec>,
    /// Refused, until this is false again.
    pub disabled: bool,
    /// Whether it may manage the tenant's keys under `/v1/me/keys`.
    pub manage_keys: bool,
}

/// An API key.
#[derive(Serialize, ToSchema)]
pub struct Key {
    id: String,
    tenant: String,
    /// Shown this once.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(example = "tg_3f9a0c1d2e4b5a69788796a5b4c3d2e1f0a1b2c3d4e5f607")]
    secret: Option<String>,
    /// The start of the secret. Null for an imported key.
    hint: Option<String>,
    #[serde(flatten)]
    fields: KeyFields,
    /// When it stopped working or, after a rotation with overlap, when it will.
    revoked_at: Option<Timestamp>,
    /// Correct to a minute.
    last_used_at: Option<Timestamp>,
    created_at: Timestamp,
}

impl KeyFields {
    pub fn check(&self, catalog: &Catalog) -> Result<(), Invalid> {
        self.name.iter().try_for_each(|name| check_text("name", name, 200))?;
        let lengths =
            [("routes", self.routes.as_ref().map(Vec::len)), ("allowed_ips", self.allowed_ips.as_ref().map(Vec::len))];
        for (field, length) in lengths {
            Invalid::unless(length != Some(0), field, "must name at least one; leave it out to allow all")?;
            check_count(field, length.unwrap_or(0), 200)?;
        }
        catalog.check_routes(self.routes.as_deref().unwrap_or_default())?;
        Limit::compile_all(&self.limits, Origin::Key)?;
        catalog.check_references(&self.limits)
    }
}

impl row::Model {
    pub(super) fn new(tx: &Tx, tenant_id: i64, hash: Digest, fields: &KeyFields) -> Self {
        let id = ids::next();
        tx.changed(Change::Key(id));
        Self {
            id,
            product_id: tx.product,
            tenant_id,
            lineage: id,
            hash: hash.0.into(),
            hint: None,
            terms: db::to_json(fields),
            revoked_at: None,
            last_used_at: None,
            created_at: tx.now.micros(),
        }
    }

    pub fn fields(&self) -> Result<KeyFields, DbErr> {
        db::from_json(&self.terms)
    }

    pub fn view(self, tenant: &str) -> Result<Key> {
        Ok(Key {
            id: ids::KEY.show(self.id),
            tenant: tenant.into(),
            secret: None,
            fields: self.fields()?,
            hint: self.hint,
            revoked_at: self.revoked_at.map(db::time),
            last_used_at: self.last_used_at.map(db::time),
            created_at: db::time(self.created_at),
        })
    }

    pub(super) async fn store(&self, tx: &Tx) -> Result<(), DbErr> {
        tx.changed(Change::Key(self.id));
        self.save(&tx.db).await
    }

    /// Ends the key at `at`, unless it ends sooner.
    pub async fn revoke(self, tx: &Tx, at: Timestamp) -> Result<(), DbErr> {
        Self { revoked_at: Some(self.revoked_at.unwrap_or(i64::MAX).min(at.micros())), ..self }.store(tx).await
    }

    /// Makes a successor with the same terms, allowance and penalties.
    pub async fn rotate(self, tx: &Tx, tenant: &str, overlap: Option<Span>) -> Result<Key> {
        if self.revoked_at.is_some() {
            return Err(Problem::conflict("the key is revoked, or has been rotated already"));
        }
        let fields = self.fields()?;
        if fields.expires_at.is_some_and(|end| end <= tx.now) {
            return Err(Problem::conflict("the key has expired, and its successor would have too"));
        }
        let successor = mint(tx, (self.tenant_id, tenant), &fields, Some(self.lineage)).await?;
        self.revoke(tx, tx.now + overlap.unwrap_or_default()).await?;
        Ok(successor)
    }
}

/// With a `lineage`, the key shares the counters and penalties of the others in it.
pub async fn create(
    tx: &Tx,
    catalog: &Catalog,
    tenant: (i64, &str),
    fields: &KeyFields,
    lineage: Option<i64>,
) -> Result<Key> {
    fields.check(catalog)?;
    Invalid::unless(fields.expires_at.is_none_or(|end| tx.now < end), "expires_at", "must be in the future")?;
    mint(tx, tenant, fields, lineage).await
}

async fn mint(tx: &Tx, (tenant_id, tenant): (i64, &str), fields: &KeyFields, lineage: Option<i64>) -> Result<Key> {
    let secret = secrets::generate(PREFIX).expose_secret().to_owned();
    let mut row = row::Model::new(tx, tenant_id, Digest::of(&secret), fields);
    (row.hint, row.lineage) = (Some(secret[..HINT_CHARS].into()), lineage.unwrap_or(row.id));
    row.save(&tx.db).await?;
    Ok(Key { secret: Some(secret), ..row.view(tenant)? })
}

pub fn of_tenant(product: i64, tenant: i64) -> Select<row::Entity> {
    row::Entity::find().filter(row::Column::ProductId.eq(product)).filter(row::Column::TenantId.eq(tenant))
}

pub async fn require(db: &impl ConnectionTrait, product: i64, id: &str) -> Result<row::Model> {
    let key = row::Entity::find_by_id(ids::KEY.parse(id)?).filter(row::Column::ProductId.eq(product));
    key.one(db).await?.ok_or_else(|| ids::KEY.missing(id))
}
