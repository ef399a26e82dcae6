//! The ES256 keys with which Tallygate signs.

use std::sync::Arc;

use actix_web::web::{Data, Json};
use actix_web::{HttpResponse, get, post};
use arc_swap::ArcSwap;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use quota_engine::{Span, Timestamp};
use sea_orm::{ColumnTrait, DbErr, EntityTrait, QueryFilter, QueryOrder, sea_query::Expr};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::jwks::{KeySet, PublicKey};
use crate::auth::{Reply, Tx, Write};
use crate::platform::changes::Change;
use crate::platform::db::{self, Row, table};
use crate::platform::{Core, Problem, Result, ids};

/// A retired key verifies for this long, so no token may live longer.
pub(super) const LONGEST_TTL: Span = Span::days(30);
const ROTATE_EVERY: Span = Span::days(90);

table!(mod row = "signing_keys" {
    #[sea_orm(primary_key, auto_increment = false)]
    pub id: i64,
    pub sealed_key: Vec<u8>,
    pub created_at: i64,
    pub retired_at: Option<i64>,
});

struct SigningKey {
    id: String,
    private: EncodingKey,
    jwk: Map<String, Value>,
    public: Arc<PublicKey>,
    created_at: Timestamp,
}

pub struct Signer {
    /// The `iss` of Tallygate's tokens.
    pub issuer: String,
    /// Newest first.
    keys: ArcSwap<Vec<SigningKey>>,
}

impl SigningKey {
    fn open(row: &row::Model, core: &Core) -> Result<Self, DbErr> {
        let pkcs8 = core.vault.open(&row.sealed_key)?;
        let pair = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &pkcs8).map_err(db::unreadable)?;
        // An uncompressed point: a tag byte, then x and y.
        let (x, y) = pair.public_key().as_ref()[1..].split_at(32);
        let (id, x, y) = (ids::SIGNING_KEY.show(row.id), URL_SAFE_NO_PAD.encode(x), URL_SAFE_NO_PAD.encode(y));
        let fields =
            [("kty", "EC"), ("crv", "P-256"), ("alg", "ES256"), ("use", "sig"), ("kid", &id), ("x", &x), ("y", &y)];
        let jwk = fields.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        let public = PublicKey::from_jwk(&jwk).ok_or_else(|| db::unreadable("a signing key has no public half"))?;
        Ok(Self { id, private: EncodingKey::from_ec_der(&pkcs8), jwk, public, created_at: db::time(row.created_at) })
    }
}

impl Signer {
    pub fn new(issuer: String) -> Self {
        Self { issuer, keys: ArcSwap::default() }
    }

    pub async fn reload(&self, core: &Core) -> Result<(), DbErr> {
        let rows = row::Entity::find().order_by_desc(row::Column::Id).all(&core.db.reader).await?;
        self.keys.store(rows.iter().map(|row| SigningKey::open(row, core)).collect::<Result<Vec<_>, _>>()?.into());
        Ok(())
    }

    /// Makes the first key, and a new one every 90 days.
    pub async fn rotate_if_due(&self, core: &Core) -> Result<()> {
        if self.keys.load().first().is_none_or(|key| key.created_at + ROTATE_EVERY <= core.clock.now()) {
            let tx = Tx::begin(core, 0).await?;
            rotate(&tx, core, false).await?;
            tx.save().await?;
            self.reload(core).await?;
        }
        Ok(())
    }

    pub(super) fn sign(&self, claims: &impl Serialize) -> Result<String> {
        let keys = self.keys.load();
        let key = keys.first().ok_or_else(|| Problem::internal("there is no signing key"))?;
        let header = Header { kid: Some(key.id.clone()), ..Header::new(Algorithm::ES256) };
        jsonwebtoken::encode(&header, claims, &key.private).map_err(Problem::internal)
    }

    pub(super) fn public_key(&self, header: &Header) -> Option<Arc<PublicKey>> {
        self.keys.load().iter().find(|key| header.kid.as_ref() == Some(&key.id)).map(|key| key.public.clone())
    }
}

async fn rotate(tx: &Tx, core: &Core, revoke: bool) -> Result<String> {
    let retire = row::Entity::update_many().col_expr(row::Column::RetiredAt, Expr::value(tx.now.micros()));
    retire.filter(row::Column::RetiredAt.is_null()).exec(&tx.db).await?;
    let useless_before = if revoke { Timestamp::NEVER } else { tx.now - LONGEST_TTL };
    row::Entity::delete_many().filter(row::Column::RetiredAt.lt(useless_before.micros())).exec(&tx.db).await?;
    let pair = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).and_then(|pair| pair.to_pkcs8v1());
    let sealed_key = core.vault.seal(pair.map_err(Problem::internal)?.as_ref());
    let row = row::Model { id: ids::next(), sealed_key, created_at: tx.now.micros(), retired_at: None };
    row.save(&tx.db).await?;
    tx.changed(Change::SigningKeys);
    Ok(ids::SIGNING_KEY.show(row.id))
}

/// Get the public keys
///
/// They verify the JWTs that Tallygate issues. Fetch them again on an unknown `kid`.
#[utoipa::path(tag = "JWTs", security(()), responses((status = 200, description = "The key set", body = KeySet)))]
#[get("/.well-known/jwks.json")]
pub async fn get_jwks(signer: Data<Signer>) -> Json<KeySet> {
    Json(KeySet { keys: signer.keys.load().iter().map(|key| key.jwk.clone()).collect() })
}

/// How to rotate the signing key.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"revoke": false}))]
pub struct SigningKeyRotation {
    /// Also withdraw the earlier keys, which ends every token that they signed.
    #[serde(default)]
    revoke: bool,
}

/// The key that signs from now on.
#[derive(Serialize, ToSchema)]
pub struct NewSigningKey {
    kid: String,
}

/// Rotate the signing key
///
/// Root only. This also happens by itself every 90 days.
#[utoipa::path(tag = "JWTs", request_body = SigningKeyRotation, responses((status = 201, description = "The new key", body = NewSigningKey)))]
#[post("/v1/signing-keys/rotate")]
pub async fn rotate_signing_key(write: Write) -> Result<HttpResponse> {
    write.access.require_root("rotate the signing key")?;
    let SigningKeyRotation { revoke } = write.json()?;
    write.commit(async |tx| Ok(Reply::created(NewSigningKey { kid: rotate(tx, &write.core, revoke).await? }))).await
}
