use actix_web::web::Data;
use actix_web::{HttpResponse, post};
use foldhash::HashMap;
use quota_engine::Invalid;
use sea_orm::{ColumnTrait, EntityTrait, QueryFilter};
use serde_json::{Map, Value};

use super::record::{KeyFields, row};
use crate::auth::{Reply, Tx, Write};
use crate::catalog::Catalogs;
use crate::platform::db::{ROWS_PER_STATEMENT, Row};
use crate::platform::import::{self, ImportOptions, ImportReport, RowStatus};
use crate::platform::input::{self, Query};
use crate::platform::secrets::Digest;
use crate::platform::{Problem, Result, ids};
use crate::tenants;

fn digest(text: &str) -> Result<Digest> {
    let digest = hex::FromHex::from_hex(text)
        .map(Digest)
        .map_err(|_| Problem::invalid("sha256", "must be 64 hexadecimal digits"))?;
    if digest == Digest::of("") {
        Err(Problem::invalid("sha256", "is the hash of an empty secret"))
    } else {
        Ok(digest)
    }
}

/// An import never changes a key, so a row that differs from the key with its hash must not pass as done.
fn check_same(key: &row::Model, tenant: i64, cells: &Map<String, Value>) -> Result<()> {
    Invalid::unless(key.tenant_id == tenant, "sha256", "is the key of another tenant")?;
    Invalid::unless(key.revoked_at.is_none(), "sha256", "is a key that has been revoked or rotated")?;
    let fields = key.fields()?;
    let same = input::overlay(&fields, cells)? == fields;
    Ok(Invalid::unless(same, "sha256", "is a key that has other terms; a PATCH changes them")?)
}

/// Import keys
///
/// Old secrets keep working: each row has a `tenant`, the `sha256` of the secret in hex, and any other field of a key.
/// Up to 100,000 rows and 32 MiB, as JSON or CSV.
#[utoipa::path(tag = "Keys", params(ImportOptions),
    request_body(content(
        (Object = "application/json", example = json!({"keys": [{"tenant": "acme", "sha256": "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08"}]})),
        (String = "text/csv", example = "tenant,sha256\nacme,9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08"))),
    responses((status = 200, description = "A result for each row", body = ImportReport)))]
#[post("/v1/keys/import")]
pub async fn import_keys(
    write: Write,
    catalogs: Data<Catalogs>,
    Query(options): Query<ImportOptions>,
) -> Result<HttpResponse> {
    let rows = import::rows(&write.body, "keys", &["tenant", "sha256"], &options)?;
    let run = async |tx: &Tx| {
        let catalog = catalogs.get(tx.product)?;
        let tenants = tenants::find(&tx.db, tx.product, &import::column(&rows, "tenant"), tx.now).await?;
        let mut known = HashMap::default();
        for hashes in import::column(&rows, "sha256").chunks(ROWS_PER_STATEMENT) {
            let hashes = hashes.iter().filter_map(|text| Some(digest(text).ok()?.0.to_vec()));
            let select = row::Entity::find().filter(row::Column::ProductId.eq(tx.product));
            for key in select.filter(row::Column::Hash.is_in(hashes)).all(&tx.db).await? {
                known.insert(Digest::from_bytes(&key.hash)?, key);
            }
        }
        let mut added = Vec::new();
        let report = ImportReport::of(rows, options.dry_run, |mut cells| {
            let slug = import::take_text(&mut cells, "tenant")?;
            let tenant =
                tenants.get(&slug).ok_or_else(|| Problem::invalid("tenant", format!("there is no tenant `{slug}`")))?;
            Invalid::unless(tenant.archived_at.is_none(), "tenant", format_args!("`{slug}` is archived"))?;
            let hash = digest(&import::take_text(&mut cells, "sha256")?)?;
            let fields: KeyFields = input::overlay(&KeyFields::default(), &cells)?;
            fields.check(&catalog)?;
            let (status, id) = match known.get(&hash) {
                Some(key) => check_same(key, tenant.id, &cells).map(|()| (RowStatus::Unchanged, key.id))?,
                None => {
                    let key = added.push_mut(row::Model::new(tx, tenant.id, hash, &fields));
                    known.insert(hash, key.clone());
                    (RowStatus::Created, key.id)
                }
            };
            Ok((status, (!options.dry_run).then(|| ids::KEY.show(id))))
        });
        Row::save_all(&added, &tx.db).await?;
        Ok(Reply::ok(report))
    };
    write.commit_unless(options.dry_run, run).await
}
