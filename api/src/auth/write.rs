//! A change to the records. Its effect, audit entry, feed entries and idempotent reply commit together.

use actix_web::dev::Payload;
use actix_web::http::Method;
use actix_web::web::{Bytes, Data};
use actix_web::{FromRequest, HttpRequest, HttpResponse};
use futures_util::future::LocalBoxFuture;
use parking_lot::Mutex;
use quota_engine::{Span, Timestamp};
use sea_orm::{ColumnTrait, DatabaseTransaction, DbErr, EntityTrait, QueryFilter, TransactionTrait};
use serde::{Deserialize, Serialize};

use super::{Access, Role, audit};
use crate::platform::changes::{self, Change};
use crate::platform::db::{self, Row, table};
use crate::platform::problem::status_code;
use crate::platform::secrets::Digest;
use crate::platform::{Core, Problem, Result, input, service};

const REPLY_MEMORY: Span = Span::days(1);

table!(mod replies = "idempotent_replies" {
    #[sea_orm(primary_key, auto_increment = false)]
    pub key_hash: Vec<u8>,
    pub fingerprint: Vec<u8>,
    pub status: i64,
    /// Encrypted, since a reply may show a new key.
    pub sealed_body: Vec<u8>,
    pub expires_at: i64,
});

/// A request to change something. As an extractor it needs an admin's token.
pub struct Write {
    pub core: Data<Core>,
    pub access: Access,
    pub body: Bytes,
    actor: Option<String>,
    request: HttpRequest,
}

/// The open transaction of a change, within one product.
pub struct Tx {
    pub db: DatabaseTransaction,
    pub product: i64,
    pub now: Timestamp,
    revision: i64,
    changes: Mutex<Vec<Change>>,
}

pub struct Reply {
    status: u16,
    body: Vec<u8>,
}

impl Reply {
    pub fn ok(view: impl Serialize) -> Self {
        Self::put(false, view)
    }

    pub fn created(view: impl Serialize) -> Self {
        Self::put(true, view)
    }

    pub fn put(created: bool, view: impl Serialize) -> Self {
        Self { status: if created { 201 } else { 200 }, body: db::to_json(&view).into_bytes() }
    }

    pub fn done() -> Self {
        Self { status: 204, body: Vec::new() }
    }

    pub fn into_response(self) -> HttpResponse {
        let mut response = HttpResponse::build(status_code(self.status));
        if !self.body.is_empty() {
            response.content_type("application/json").insert_header(("cache-control", "no-store"));
        }
        response.body(self.body)
    }
}

impl Tx {
    pub async fn begin(core: &Core, product: i64) -> Result<Self, DbErr> {
        let db = core.db.writer.begin().await?;
        let revision = changes::begin(&db).await?;
        Ok(Self { db, product, now: core.clock.now(), revision, changes: Mutex::default() })
    }

    pub fn changed(&self, change: Change) {
        self.changes.lock().push(change);
    }

    /// Adds an audit entry for something that no request of its own asked for.
    pub async fn audit(&self, actor: String, method: &str, path: &str) -> Result<(), DbErr> {
        audit::record(self, actor, method, path, &[]).await
    }

    /// Commits, and gives the revision that the caches must reach if anything changed for them.
    pub async fn save(self) -> Result<Option<i64>, DbErr> {
        let changes = self.changes.into_inner();
        changes::publish(&self.db, self.revision, &changes).await?;
        self.db.commit().await?;
        Ok((!changes.is_empty()).then_some(self.revision))
    }

    /// Commits, and waits until the change is in force.
    pub async fn commit(self, core: &Core) -> Result<()> {
        match self.save().await? {
            Some(revision) => core.feed.reach(revision).await,
            None => Ok(()),
        }
    }
}

impl Write {
    /// For a request whose sender is already known.
    pub async fn new(request: &HttpRequest, payload: &mut Payload, access: Access) -> Result<Self> {
        let limit = if is_import(request) { input::MAX_IMPORT_BODY } else { input::MAX_BODY };
        let body = input::body(payload, limit).await?;
        let core = service::<Core>(request).clone();
        Ok(Self { core, access, body, actor: Some(access.actor()), request: request.clone() })
    }

    /// Names another actor in the audit log, or with `None` leaves the request out of it.
    pub fn by(self, actor: Option<String>) -> Self {
        Self { actor, ..self }
    }

    pub fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        input::json(&self.body)
    }

    /// Runs `change` in a transaction. If it fails, nothing has changed.
    pub async fn commit(&self, change: impl AsyncFnOnce(&Tx) -> Result<Reply>) -> Result<HttpResponse> {
        let attempt = self.attempt()?;
        let tx = Tx::begin(&self.core, self.access.product).await?;
        if let Some(reply) = self.earlier_reply(&tx, attempt).await? {
            return Ok(reply.into_response());
        }
        let reply = change(&tx).await?;
        self.finish(tx, attempt, &reply).await?;
        Ok(reply.into_response())
    }

    /// As [`Self::commit`], but a dry run is rolled back.
    pub async fn commit_unless(
        &self,
        dry_run: bool,
        change: impl AsyncFnOnce(&Tx) -> Result<Reply>,
    ) -> Result<HttpResponse> {
        if !dry_run {
            return self.commit(change).await;
        }
        let tx = Tx::begin(&self.core, self.access.product).await?;
        let reply = change(&tx).await?;
        tx.db.rollback().await?;
        Ok(reply.into_response())
    }

    async fn finish(&self, tx: Tx, attempt: Option<(Digest, Digest)>, reply: &Reply) -> Result<()> {
        if let Some(actor) = self.actor.clone() {
            let body = if is_import(&self.request) { &[][..] } else { &self.body };
            audit::record(&tx, actor, self.request.method().as_str(), self.request.path(), body).await?;
        }
        if let Some((key, fingerprint)) = attempt {
            let row = replies::Model {
                key_hash: key.0.into(),
                fingerprint: fingerprint.0.into(),
                status: reply.status.into(),
                sealed_body: self.core.vault.seal(&reply.body),
                expires_at: (tx.now + REPLY_MEMORY).micros(),
            };
            row.save(&tx.db).await?;
        }
        tx.commit(&self.core).await
    }

    /// The idempotency key, which is the sender's own, and the fingerprint of the request.
    fn attempt(&self) -> Result<Option<(Digest, Digest)>> {
        let key = input::idempotency_key(&self.request)?.filter(|_| self.request.method() == Method::POST);
        Ok(key.map(|key| {
            let sender = format!("{} {:?} ", self.access.product, self.actor);
            let target = format!("{} ", self.request.uri());
            (Digest::of([sender.as_bytes(), key].concat()), Digest::of([target.as_bytes(), &self.body].concat()))
        }))
    }

    async fn earlier_reply(&self, tx: &Tx, attempt: Option<(Digest, Digest)>) -> Result<Option<Reply>> {
        let Some((key, fingerprint)) = attempt else { return Ok(None) };
        let fresh = replies::Entity::find_by_id(key.0.to_vec()).filter(replies::Column::ExpiresAt.gt(tx.now.micros()));
        match fresh.one(&tx.db).await? {
            Some(row) if row.fingerprint != fingerprint.0 => Err(Problem::key_reused()),
            Some(row) => Ok(Some(Reply { status: row.status as u16, body: self.core.vault.open(&row.sealed_body)? })),
            None => Ok(None),
        }
    }
}

/// Judged by the path as it was routed, which is decoded.
fn is_import(request: &HttpRequest) -> bool {
    request.method() == Method::POST && request.match_info().as_str().ends_with("/import")
}

impl FromRequest for Write {
    type Error = Problem;
    type Future = LocalBoxFuture<'static, Result<Self>>;

    fn from_request(request: &HttpRequest, payload: &mut Payload) -> Self::Future {
        let (request, mut payload) = (request.clone(), payload.take());
        Box::pin(async move {
            let admin = || Access::of(&request, &[Role::Admin]);
            let write = Self::new(&request, &mut payload, admin()?).await?;
            // A body sent slowly must not keep a revoked token's rights alive.
            admin().map(|_| write)
        })
    }
}

pub async fn forget_old_replies(core: &Core) -> Result<(), DbErr> {
    let expired = replies::Column::ExpiresAt.lte(core.clock.now().micros());
    replies::Entity::delete_many().filter(expired).exec(&core.db.writer).await.map(drop)
}
