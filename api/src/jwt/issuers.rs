//! A product's own identity providers.

use std::sync::Arc;

use actix_web::web::{Data, Json, Path};
use actix_web::{HttpResponse, delete, get, put};
use arc_swap::ArcSwap;
use quota_engine::{Invalid, Policy, check_name};
use sea_orm::{ColumnTrait, ConnectionTrait, EntityTrait, QueryFilter, QueryOrder};
use serde::{Deserialize, Serialize};
use url::Url;
use utoipa::ToSchema;

use super::jwks::{KeySet, PublicKey, RemoteKeys};
use crate::auth::{Reply, Tx, Viewer, Write};
use crate::catalog::{self, Catalogs};
use crate::platform::changes::Change;
use crate::platform::db::{self, Db, Row, table};
use crate::platform::input::{check_count, check_text};
use crate::platform::list::List;
use crate::platform::throttle::Throttle;
use crate::platform::{Core, Problem, Result, ids};

const MAX_ISSUERS: usize = 50;

table!(mod row = "issuers" {
    #[sea_orm(primary_key, auto_increment = false)]
    pub product_id: i64,
    #[sea_orm(primary_key, auto_increment = false)]
    pub slug: String,
    pub spec: String,
});

/// An identity provider whose RS256, ES256 or EdDSA tokens the product accepts.
#[derive(Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"issuer": "https://login.example.com/", "audience": "https://api.example.com",
    "jwks_url": "https://login.example.com/.well-known/jwks.json", "tenant_claim": "org_id", "user_claim": "sub"}))]
pub struct IssuerSpec {
    /// The `iss` that tokens must have.
    pub issuer: String,
    /// The `aud` that tokens must have.
    pub audience: String,
    /// This or `jwks` is required.
    #[schema(value_type = Option<String>)]
    jwks_url: Option<Url>,
    jwks: Option<KeySet>,
    /// The claim that holds the tenant's id. Dots reach into objects.
    pub tenant_claim: String,
    pub user_claim: Option<String>,
    pub provision: Option<Provision>,
}

/// Creates a tenant at its first valid token.
#[derive(Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Provision {
    pub plan: String,
    /// The most tenants to create in an hour; 1,000 by default.
    per_hour: Option<u32>,
}

/// An identity provider.
#[derive(Serialize, ToSchema)]
pub struct Issuer {
    id: String,
    #[serde(flatten)]
    spec: IssuerSpec,
}

pub struct ActiveIssuer {
    /// Tells its provisioning apart from other issuers'.
    pub serial: i64,
    pub product: i64,
    pub slug: String,
    pub spec: IssuerSpec,
    pub given_keys: Vec<Arc<PublicKey>>,
    pub remote_keys: Option<Arc<RemoteKeys>>,
    pub provisioning: Arc<Policy>,
}

/// Every product's issuers.
#[derive(Default)]
pub struct Issuers(ArcSwap<Vec<Arc<ActiveIssuer>>>);

impl Issuers {
    /// An issuer that has not changed keeps its fetched keys.
    pub async fn reload(&self, db: &Db) -> Result<()> {
        let (before, mut after) = (self.0.load_full(), Vec::new());
        for row in row::Entity::find().all(&db.reader).await? {
            let spec: IssuerSpec = db::from_json(&row.spec)?;
            let same =
                before.iter().find(|old| old.product == row.product_id && old.slug == row.slug && old.spec == spec);
            let per_hour = spec.provision.as_ref().and_then(|provision| provision.per_hour).unwrap_or(1000);
            after.push(match same {
                Some(issuer) => issuer.clone(),
                None => Arc::new(ActiveIssuer {
                    serial: ids::next(),
                    product: row.product_id,
                    slug: row.slug,
                    given_keys: spec.jwks.as_ref().map(KeySet::usable).unwrap_or_default(),
                    remote_keys: spec.jwks_url.clone().map(RemoteKeys::new),
                    provisioning: Throttle::bucket("provisioning", per_hour.into(), "1h")?,
                    spec,
                }),
            });
        }
        self.0.store(after.into());
        Ok(())
    }

    pub(super) fn named(&self, iss: &str) -> Vec<Arc<ActiveIssuer>> {
        self.0.load().iter().filter(|issuer| issuer.spec.issuer == iss).cloned().collect()
    }
}

impl IssuerSpec {
    fn check(&self) -> Result<(), Invalid> {
        for (field, text) in
            [("issuer", &self.issuer), ("audience", &self.audience), ("tenant_claim", &self.tenant_claim)]
        {
            check_text(field, text, 500)?;
        }
        self.user_claim.iter().try_for_each(|claim| check_text("user_claim", claim, 500))?;
        Invalid::unless(self.jwks.is_some() != self.jwks_url.is_some(), "jwks_url", "give either this or `jwks`")?;
        if let Some(set) = &self.jwks {
            let secret = set.keys.iter().any(|key| key.contains_key("d") || key.contains_key("k"));
            Invalid::unless(!secret, "jwks", "holds a private or shared key; give only public ones")?;
            Invalid::unless(!set.usable().is_empty(), "jwks", "has no RS256, ES256 or EdDSA signing key")?;
        }
        Invalid::unless(
            self.provision.as_ref().is_none_or(|provision| provision.per_hour != Some(0)),
            "provision.per_hour",
            "must be at least 1",
        )
    }
}

async fn all(db: &impl ConnectionTrait, product: i64) -> Result<Vec<Issuer>> {
    let rows =
        row::Entity::find().filter(row::Column::ProductId.eq(product)).order_by_asc(row::Column::Slug).all(db).await?;
    rows.into_iter().map(|row| Ok(Issuer { spec: db::from_json(&row.spec)?, id: row.slug })).collect()
}

/// Create or replace an issuer
///
/// Its tokens then work as credentials. They must have its `iss` and `aud`, and an `exp`.
#[utoipa::path(tag = "JWTs", request_body = IssuerSpec, responses(
    (status = 200, description = "Replaced", body = Issuer), (status = 201, description = "Created", body = Issuer)))]
#[put("/v1/issuers/{id}")]
pub async fn put_issuer(write: Write, catalogs: Data<Catalogs>, id: Path<String>) -> Result<HttpResponse> {
    let spec: IssuerSpec = write.json()?;
    check_name("id", &id)?;
    spec.check()?;
    let catalog = catalogs.get(write.access.product)?;
    spec.provision.iter().try_for_each(|provision| catalog.open_plan("provision.plan", &provision.plan).map(drop))?;
    let mut leave = catalog.leave.clone();
    if let Some(url) = &spec.jwks_url {
        write.core.outbound.vet("jwks_url", url, &mut leave, write.access.is_root()).await?;
    }
    let save = async |tx: &Tx| {
        let (same, others): (Vec<_>, Vec<_>) =
            all(&tx.db, tx.product).await?.into_iter().partition(|other| other.id == *id);
        check_count("issuers", others.len() + 1, MAX_ISSUERS)?;
        if let Some(twin) =
            others.iter().find(|other| other.spec.issuer == spec.issuer && other.spec.audience == spec.audience)
        {
            return Err(Problem::conflict(format!("`{}` has the same issuer and audience", twin.id)));
        }
        row::Model { product_id: tx.product, slug: id.clone(), spec: db::to_json(&spec) }.save(&tx.db).await?;
        catalog::update_leave(tx, leave).await?;
        tx.changed(Change::Issuers);
        Ok(Reply::put(same.is_empty(), Issuer { id: id.clone(), spec }))
    };
    write.commit(save).await
}

/// Get an issuer
///
/// As it was set.
#[utoipa::path(tag = "JWTs", responses((status = 200, description = "The issuer", body = Issuer)))]
#[get("/v1/issuers/{id}")]
pub async fn get_issuer(Viewer(access): Viewer, core: Data<Core>, id: Path<String>) -> Result<Json<Issuer>> {
    let found = all(&core.db.reader, access.product).await?.into_iter().find(|issuer| issuer.id == *id);
    found.map(Json).ok_or_else(|| Problem::not_found("issuer", &id))
}

/// List issuers
///
/// By id.
#[utoipa::path(tag = "JWTs", responses((status = 200, description = "The issuers", body = List<Issuer>)))]
#[get("/v1/issuers")]
pub async fn list_issuers(Viewer(access): Viewer, core: Data<Core>) -> Result<Json<List<Issuer>>> {
    Ok(Json(List::whole(all(&core.db.reader, access.product).await?)))
}

/// Delete an issuer
///
/// Its tokens stop working at once. The tenants that it provisioned stay.
#[utoipa::path(tag = "JWTs", responses((status = 204, description = "Deleted")))]
#[delete("/v1/issuers/{id}")]
pub async fn delete_issuer(write: Write, id: Path<String>) -> Result<HttpResponse> {
    let delete = async |tx: &Tx| {
        if row::Entity::delete_by_id((tx.product, id.clone())).exec(&tx.db).await?.rows_affected == 0 {
            return Err(Problem::not_found("issuer", &id));
        }
        tx.changed(Change::Issuers);
        Ok(Reply::done())
    };
    write.commit(delete).await
}
