use sea_orm_migration::prelude::*;
use sea_orm_migration::schema::{
    big_integer as int, big_integer_null as int_null, blob, blob_null, boolean, text, text_null,
};

#[derive(DeriveMigrationName)]
pub struct Migration;

#[async_trait::async_trait]
impl MigrationTrait for Migration {
    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        for table in [installation(), catalog(), customers(), ledger()].concat() {
            manager.create_table(table).await?;
        }
        for index in indexes() {
            manager.create_index(index).await?;
        }
        let first_epoch = Query::insert()
            .into_table("epochs")
            .columns(["id", "epoch", "rebuilt"])
            .values_panic([1.into(), 1.into(), 0.into()])
            .to_owned();
        manager.execute(first_epoch).await
    }
}

#[rustfmt::skip]
fn installation() -> Vec<TableCreateStatement> {
    vec![
        table("installation", &["id"], [
            int("id"), blob_null("root_token_hash"), blob("secret_key_check"), int_null("test_now"),
            int_null("journal"), int("revision"),
        ]),
        table("changes", &["revision", "position"], [int("revision"), int("position"), text("change"), int("made_at")]),
        table("idempotent_replies", &["key_hash"], [
            blob("key_hash"), blob("fingerprint"), int("status"), blob("sealed_body"), int("expires_at"),
        ]),
        table("epochs", &["id"], [int("id"), int("epoch"), int("rebuilt")]),
        table("nodes", &["id"], [
            int("id"), int("journal"), int("acknowledged_epoch"), int("flushed_revision"), text("load"), int("seen_at"),
        ]),
        table("signing_keys", &["id"], [int("id"), blob("sealed_key"), int("created_at"), int_null("retired_at")]),
    ]
}

#[rustfmt::skip]
fn catalog() -> Vec<TableCreateStatement> {
    vec![
        table("products", &["id"], [
            int("id"), text("slug"), text("settings"), text("routes"), text("pushed_load"), text("leave"),
            int("created_at"),
        ]),
        owned("tokens", &["id"], [int("id"), text("name"), text("role"), blob("hash"), int("created_at")]),
        owned("audit_log", &["id"], [
            int("id"), text("actor"), text("method"), text("path"), text_null("body"), int("made_at"),
        ]),
        owned("plans", &["product_id", "slug", "version"], [
            text("slug"), int("version"), text("spec"), boolean("current"), boolean("archived"), int("created_at"),
        ]),
        owned("meters", &["product_id", "slug"], [text("slug"), text("spec")]),
        owned("issuers", &["product_id", "slug"], [text("slug"), text("spec")]),
        owned("blocks", &["id"], [
            int("id"), text("cidr"), text_null("reason"), int("created_at"), int("expires_at"),
        ]),
    ]
}

#[rustfmt::skip]
fn customers() -> Vec<TableCreateStatement> {
    vec![
        owned("tenants", &["id"], [
            int("id"), text("slug"), text("plan"), int("segment"), text_null("next_plan"), int_null("next_plan_at"),
            text_null("name"), text_null("email"), text("timezone"), int("billing_anchor"), text("overrides"),
            text("grants"), text("metadata"), boolean("suspended"), int_null("archived_at"), int("created_at"),
        ]),
        owned("api_keys", &["id"], [
            int("id"), int("tenant_id"), int("lineage"), blob("hash"), text_null("hint"), text("terms"),
            int_null("revoked_at"), int_null("last_used_at"), int("created_at"),
        ]),
    ]
}

/// These tables take rows in bulk from the journal, so they go without foreign keys.
#[rustfmt::skip]
fn ledger() -> Vec<TableCreateStatement> {
    vec![
        table("writers", &["id"], [int("id"), int("mark")]),
        table("usage", &["product_id", "tenant_id", "starts_at", "segment", "key_id", "route", "meter", "dimensions"], [
            int("product_id"), int("tenant_id"), int("starts_at"), int("segment"), int("key_id"), text("route"),
            text("meter"), text("dimensions"), int("quantity"), int("calls"), int("refused"), int("shadow_refused"),
        ]),
        table("quota_totals", &["subject", "counter", "period_start"], [
            blob("subject"), int("counter"), int("period_start"), int("period_end"), int("used"),
        ]),
        table("penalties", &["id"], [
            int("id"), int("product_id"), int("tenant_id"), blob("subject"), text("caller"), text("kind"),
            int("strikes"), int("began_at"), int("ends_at"), int_null("pardoned_at"),
        ]),
    ]
}

fn indexes() -> Vec<IndexCreateStatement> {
    vec![
        index("products", &["slug"]).unique().take(),
        index("tenants", &["product_id", "slug"]).unique().take(),
        index("tenants", &["product_id", "plan", "slug"]),
        index("api_keys", &["hash", "product_id"]).unique().take(),
        index("api_keys", &["tenant_id", "id"]),
        index("audit_log", &["product_id", "id"]),
        index("idempotent_replies", &["expires_at"]),
        index("usage", &["product_id", "starts_at"]),
        index("penalties", &["product_id", "ends_at"]),
        index("penalties", &["subject", "ends_at"]),
        index("penalties", &["product_id", "tenant_id", "id"]),
    ]
}

fn table(
    name: &'static str,
    key: &[&'static str],
    columns: impl IntoIterator<Item = ColumnDef>,
) -> TableCreateStatement {
    let mut table = Table::create();
    for column in columns {
        table.col(column);
    }
    table.table(name).primary_key(&mut over(key)).take()
}

/// A table whose rows belong to a product.
fn owned(
    name: &'static str,
    key: &[&'static str],
    columns: impl IntoIterator<Item = ColumnDef>,
) -> TableCreateStatement {
    table(name, key, std::iter::once(int("product_id")).chain(columns))
        .foreign_key(ForeignKey::create().from(name, "product_id").to("products", "id"))
        .take()
}

fn index(table: &'static str, columns: &[&'static str]) -> IndexCreateStatement {
    over(columns).name(format!("{table}_by_{}", columns.join("_"))).table(table).take()
}

fn over(columns: &[&'static str]) -> IndexCreateStatement {
    let mut index = Index::create();
    for &column in columns {
        index.col(column);
    }
    index
}
