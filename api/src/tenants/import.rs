use actix_web::web::Data;
use actix_web::{HttpResponse, post};
use foldhash::HashSet;

use super::record;
use crate::auth::{Reply, Tx, Write};
use crate::catalog::Catalogs;
use crate::platform::changes::Change;
use crate::platform::db::Row;
use crate::platform::import::{self, ImportOptions, ImportReport, RowStatus};
use crate::platform::input::Query;
use crate::platform::{Problem, Result};

/// Import tenants
///
/// Each row is a `PUT` of a tenant, with its `id`. Up to 100,000 rows and 32 MiB, as JSON or CSV.
#[utoipa::path(tag = "Tenants", params(ImportOptions),
    request_body(content((Object = "application/json", example = json!({"tenants": [{"id": "acme", "plan": "paid"}]})),
        (String = "text/csv", example = "id,plan,name\nacme,paid,Acme"))),
    responses((status = 200, description = "A result for each row", body = ImportReport)))]
#[post("/v1/tenants/import")]
pub async fn import_tenants(
    write: Write,
    catalogs: Data<Catalogs>,
    Query(options): Query<ImportOptions>,
) -> Result<HttpResponse> {
    let rows = import::rows(&write.body, "tenants", &["id", "plan"], &options)?;
    let run = async |tx: &Tx| {
        let catalog = catalogs.get(tx.product)?;
        let existing = record::find(&tx.db, tx.product, &import::column(&rows, "id"), tx.now).await?;
        let (mut seen, mut changed) = (HashSet::default(), Vec::new());
        let report = ImportReport::of(rows, options.dry_run, |mut cells| {
            let id = import::take_text(&mut cells, "id")?;
            let tenant = record::put(&catalog, &id, existing.get(&id), &cells, tx.now)?;
            if !seen.insert(id.clone()) {
                return Err(Problem::invalid("id", format!("`{id}` is in an earlier row too")));
            }
            let status = match existing.get(&id) {
                Some(old) if *old == tenant => return Ok((RowStatus::Unchanged, Some(id))),
                Some(old) => {
                    tx.changed(Change::Tenant(old.id));
                    RowStatus::Updated
                }
                None => RowStatus::Created,
            };
            changed.push(tenant);
            Ok((status, Some(id)))
        });
        // No cache holds a new tenant, but one may hold that a token's tenant is missing. Any change ends that.
        changed.iter().take(1).for_each(|tenant| tx.changed(Change::Tenant(tenant.id)));
        Row::save_all(&changed, &tx.db).await?;
        Ok(Reply::ok(report))
    };
    write.commit_unless(options.dry_run, run).await
}
