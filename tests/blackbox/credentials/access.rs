//! Every operation in the served OpenAPI document, tried by every kind of caller.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;
use harness::Reply;

use self::Who::*;
use super::provider::{TestKey, issuer, key_set};
use super::*;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Who {
    Nobody,
    Jwt,
    Key,
    ManagingKey,
    Metrics,
    Checker,
    Viewer,
    Admin,
    Root,
}

const ANYONE: &[Who] = &[Nobody, Jwt, Key, ManagingKey, Metrics, Checker, Viewer, Admin, Root];
const READERS: &[Who] = &[Viewer, Admin, Root];
const CHECKERS: &[Who] = &[Checker, Admin, Root];
const ADMINS: &[Who] = &[Admin, Root];

/// Who may do what, by operation id. Everyone else must get a 401 or a 403.
const TABLE: &[(&[Who], &str)] = &[
    (ANYONE, "get_health get_readiness get_jwks"),
    (&[Jwt, Key, ManagingKey], "get_my_account get_my_usage get_my_limits"),
    (&[Key, ManagingKey], "create_my_token"),
    (&[ManagingKey], "list_my_keys create_my_key rotate_my_key revoke_my_key"),
    (&[Metrics, Root], "get_metrics"),
    (CHECKERS, "check check_batch forward_auth get_hold extend_hold settle_hold release_hold push_load"),
    (&[Checker, Viewer, Admin, Root], "get_load"),
    (
        READERS,
        "get_own_product get_routes list_plans get_plan list_plan_versions list_meters get_meter list_blocks \
         list_tenants get_tenant list_grants list_keys get_key list_issuers get_issuer list_tokens list_audit_log \
         get_tenant_usage get_product_usage get_tenant_limits list_penalties list_tenant_penalties get_traffic \
         list_refusals get_test_clock",
    ),
    (
        ADMINS,
        "update_own_product put_routes put_plan update_plan archive_plan put_meter delete_meter create_block \
         delete_block import_tenants put_tenant update_tenant change_plan archive_tenant create_grant delete_grant \
         reset_limit pardon_penalty pardon_tenant clear_load import_keys create_key update_key rotate_key revoke_key \
         create_tenant_token put_issuer delete_issuer create_token revoke_token",
    ),
    (
        &[Root],
        "list_products get_product create_product update_product create_product_token rotate_signing_key move_test_clock",
    ),
];

/// Operations other than `GET` that change no record, and so leave no audit entry.
const UNAUDITED: &str = "check check_batch extend_hold settle_hold release_hold push_load create_my_token";

/// Every name in the first product has this, so a reply that leaks one shows it.
const MARK: &str = "zeta";

struct Operation {
    id: String,
    method: String,
    path: String,
    allowed: &'static [Who],
}

async fn operations(listener: &Client) -> Vec<Operation> {
    let document = listener.get("/openapi.json").await.ok();
    let mut operations = Vec::new();
    for (path, methods) in document["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            let id = text(&operation["operationId"]);
            let row = TABLE.iter().find(|(_, ids)| ids.split(' ').any(|listed| listed == id));
            let allowed = row.unwrap_or_else(|| panic!("the table does not say who may {id}")).0;
            operations.push(Operation { id, method: method.to_uppercase(), path: path.clone(), allowed });
        }
    }
    operations
}

/// One real object of each kind in the product `default`.
struct Objects {
    /// By the path segment that comes before the id.
    ids: BTreeMap<&'static str, String>,
    tenant: String,
    issuer: Value,
    key: String,
}

impl Objects {
    async fn create(server: &Server, serial: usize) -> Self {
        let name = format!("{MARK}{serial}");
        let issuer = issuer(json!({"audience": name, "jwks": key_set(&[&TestKey::new("EdDSA", "a")])}));
        let penalties =
            json!({"episode": "10s", "tolerance": 1, "memory": "1h", "steps": [{"strikes": 1, "cooldown": "1h"}]});
        let rate = json!([{"name": "rate", "algorithm": "token_bucket", "limit": 1, "period": "1h", "per": "key"}]);
        let tenant = format!("/v1/tenants/{name}");
        server.put(&format!("/v1/plans/{MARK}"), json!({"limits": rate, "penalties": penalties})).await.ok();
        server.put(&format!("/v1/plans/{name}"), json!({"limits": []})).await.ok();
        server.put(&format!("/v1/meters/{name}"), json!({"aggregation": "sum"})).await.ok();
        server.put(&format!("/v1/issuers/{name}"), issuer.clone()).await.ok();
        let heedless = server.tenant(&name, MARK).await;
        let hold = text(&server.check(json!({"credential": heedless, "hold": "1h"})).await["hold"]);
        server.code(&heedless).await;
        server.advance_ms(1000).await;
        codes(server, &[heedless.as_str(); 5]).await;
        let made = async |path: &str, body: Value| text(&server.post(path, body).await.ok()["id"]);
        let (key_id, key) = server.key(&name, json!({})).await;
        let mut ids = BTreeMap::from([
            ("products", "default".into()),
            ("limits", "rate".into()),
            ("holds", hold),
            ("keys", key_id),
            ("tokens", made("/v1/tokens", json!({"name": name, "role": "viewer"})).await),
            ("blocks", made("/v1/blocks", json!({"cidr": format!("192.0.2.{serial}"), "reason": name})).await),
            ("grants", made(&format!("{tenant}/grants"), json!({"limit": "rate", "amount": 1, "ttl": "1h"})).await),
            ("penalties", text(&server.get(&format!("{tenant}/penalties")).await.ok()["data"][0]["id"])),
        ]);
        ids.extend(["tenants", "plans", "meters", "issuers"].map(|kind| (kind, name.clone())));
        Self { ids, tenant: name, issuer, key }
    }

    fn path(&self, operation: &Operation) -> String {
        let segments: Vec<_> = operation.path.split('/').collect();
        let fill = |pair: &[&str]| format!("/{}", if pair[1].starts_with('{') { &self.ids[pair[0]] } else { pair[1] });
        segments.windows(2).map(fill).collect()
    }

    /// A body with which the operation succeeds.
    fn body(&self, operation: &Operation) -> Value {
        match operation.id.as_str() {
            "check" => json!({"credential": self.key}),
            "check_batch" => json!({"checks": [{"credential": self.key}]}),
            "push_load" => json!({"load": 0.1}),
            "put_routes" => json!({"routes": []}),
            "put_plan" => json!({"limits": quota(9)}),
            "put_meter" => json!({"aggregation": "sum"}),
            "put_issuer" => self.issuer.clone(),
            "put_tenant" | "update_tenant" | "update_plan" | "update_key" | "update_own_product" => {
                json!({"name": "New"})
            }
            "change_plan" => json!({"plan": "paid", "effective": "period_end"}),
            "create_block" => json!({"cidr": "198.51.100.0/24"}),
            "create_grant" => json!({"limit": "rate", "amount": 1, "ttl": "1h"}),
            "create_token" => json!({"role": "viewer"}),
            "create_product" => json!({"id": "another"}),
            "import_tenants" => json!({"tenants": [{"id": self.tenant, "name": "New"}]}),
            "import_keys" => json!({"keys": [{"tenant": self.tenant, "sha256": sha256(&self.key)}]}),
            "move_test_clock" => json!({"now": "2027-01-01T00:10:00Z"}),
            _ => json!({}),
        }
    }

    async fn attempt(&self, listener: &Client, operation: &Operation, token: Option<&str>) -> Reply {
        let client = token.map_or(listener.without_token(), |token| listener.with_token(token));
        let mut request = client.request(&operation.method, &self.path(operation));
        if operation.id == "forward_auth" {
            request = listener.with_token(&self.key).request("GET", &operation.path).header("x-forwarded-uri", "/");
            request = token.into_iter().fold(request, |request, token| request.header("x-tallygate-token", token));
        }
        Reply::of(if operation.method == "GET" { request } else { request.json(&self.body(operation)) }).await
    }

    async fn credential(&self, server: &Server, who: Who) -> Option<String> {
        Some(match who {
            Nobody => return None,
            Jwt => tenant_jwt(server, &self.tenant, json!({})).await,
            Key | ManagingKey => server.key(&self.tenant, json!({"manage_keys": who == ManagingKey})).await.1,
            Root => harness::ROOT_TOKEN.into(),
            role => team_token(server, &format!("{role:?}").to_lowercase()).await,
        })
    }

    async fn callers(&self, server: &Server) -> Vec<(Who, Option<String>)> {
        join_all(ANYONE.iter().map(async |&who| (who, self.credential(server, who).await))).await
    }

    /// All that the product's team can read of its records.
    async fn snapshot(&self, server: &Server) -> BTreeMap<String, Value> {
        let mut snapshot = BTreeMap::new();
        for operation in operations(server).await.iter().filter(|operation| operation.method == "GET") {
            // Traffic is counted in real time, so it moves by itself.
            if operation.allowed.contains(&Viewer) && operation.id != "get_traffic" || operation.id == "get_hold" {
                snapshot.insert(operation.id.clone(), server.get(&self.path(operation)).await.ok());
            }
        }
        // Even a refused request is a use of its key.
        snapshot.get_mut("list_keys").unwrap()["data"]
            .as_array_mut()
            .unwrap()
            .iter_mut()
            .for_each(|key| key["last_used_at"] = Value::Null);
        snapshot
    }
}

#[tokio::test]
async fn everyone_outside_the_table_is_refused_and_changes_nothing() {
    let server = Server::start().await;
    let (objects, operations) = (Objects::create(&server, 0).await, operations(&server).await);
    let listed: Vec<_> = TABLE.iter().flat_map(|(_, ids)| ids.split(' ')).collect();
    assert_eq!(listed.len(), operations.len(), "the table names an operation twice, or one that is gone");
    let callers = objects.callers(&server).await;
    let before = objects.snapshot(&server).await;
    for operation in &operations {
        for (who, token) in callers.iter().filter(|(who, _)| !operation.allowed.contains(who)) {
            let reply = objects.attempt(&server, operation, token.as_deref()).await;
            assert!(matches!(reply.status, 401 | 403), "{who:?} may {}: {reply:?}", operation.id);
        }
    }
    assert_eq!(objects.snapshot(&server).await, before);
}

#[tokio::test]
async fn everyone_in_the_table_succeeds_and_each_change_is_audited() {
    let server = Server::start().await;
    let newest_entry = async || server.get("/v1/audit-log?limit=1").await.ok()["data"][0].clone();
    let (mut objects, mut serial) = (Objects::create(&server, 0).await, 0);
    let mut callers = objects.callers(&server).await;
    for operation in operations(&server).await {
        let audited = operation.method != "GET" && !UNAUDITED.split(' ').any(|id| id == operation.id);
        let uses_up = operation.method == "DELETE" || operation.path.ends_with("/rotate");
        let allowed = callers.iter().filter(|(who, _)| operation.allowed.contains(who));
        // What can be done only once is done by the least of those who may.
        for (who, token) in allowed.take(if uses_up { 1 } else { usize::MAX }) {
            let before = if audited { newest_entry().await } else { Value::Null };
            if operation.id == "forward_auth" {
                objects.key = server.key(&objects.tenant, json!({})).await.1;
            }
            let reply = objects.attempt(&server, &operation, token.as_deref()).await;
            assert!((200..300).contains(&reply.status), "{who:?} may not {}: {reply:?}", operation.id);
            if audited {
                let entry = newest_entry().await;
                assert_ne!(entry["id"], before["id"], "{} left no entry", operation.id);
                assert_eq!(
                    json!([entry["method"], entry["path"]]),
                    json!([operation.method, objects.path(&operation)])
                );
            }
        }
        if uses_up {
            serial += 1;
            objects = Objects::create(&server, serial).await;
            for (who, token) in callers.iter_mut().filter(|(who, _)| matches!(who, Jwt | Key | ManagingKey)) {
                *token = objects.credential(&server, *who).await;
            }
        }
    }
}

#[tokio::test]
async fn another_products_callers_see_nothing_and_change_nothing() {
    let server = Server::start().await;
    let objects = Objects::create(&server, 0).await;
    let admin = text(&server.post("/v1/products", json!({"id": "maps"})).await.ok()["token"]);
    let maps = server.with_token(&admin);
    maps.tenant("globex", "free").await;
    let (_, key) = maps.key("globex", json!({"manage_keys": true})).await;
    let before = objects.snapshot(&server).await;
    // A PUT makes the caller an object of its own under that id, and an import is audited, so they go last.
    let mut operations = operations(&server).await;
    operations.sort_by_key(|operation| operation.method == "PUT" || operation.id.starts_with("import"));
    for operation in &operations {
        let (who, token) = if operation.path.starts_with("/v1/me/") { (ManagingKey, &key) } else { (Admin, &admin) };
        let reply = objects.attempt(&server, operation, Some(token)).await;
        let context = format!("{}: {reply:?}", operation.id);
        if !operation.allowed.contains(&who) {
            assert!(matches!(reply.status, 401 | 403), "{context}");
        } else if operation.id == "put_tenant" {
            reply.problem(422, "plan");
        } else if operation.id.starts_with("import") {
            assert_eq!(reply.json["rejected"], 1, "{context}");
        } else if operation.path.contains('{') {
            assert_eq!(reply.status, if operation.method == "PUT" { 201 } else { 404 }, "{context}");
        } else {
            assert!(reply.status < 300 || reply.json["code"] == INVALID, "{context}");
            let ids = objects.ids.values().filter(|id| id.contains('_'));
            assert!(ids.map(String::as_str).chain([MARK]).all(|name| !reply.text.contains(name)), "{context}");
        }
    }
    assert_eq!(objects.snapshot(&server).await, before);
}

#[tokio::test]
async fn the_public_listener_has_only_what_customers_need() {
    let server = Server::options().set("PUBLIC_LISTEN", "127.0.0.1:0").start().await;
    let (public, objects) = (server.public.as_ref().unwrap(), Objects::create(&server, 0).await);
    let mut served = BTreeSet::new();
    for operation in operations(&server).await {
        if objects.attempt(public, &operation, Some(harness::ROOT_TOKEN)).await.status != 404 {
            let own = operation.path == "/v1/me" || operation.path.starts_with("/v1/me/");
            assert!(own || operation.id == "get_jwks", "{} is public", operation.id);
            served.insert(operation.id);
        }
    }
    assert_eq!(served, operations(public).await.into_iter().map(|operation| operation.id).collect());
    assert_eq!(public.with_token(&objects.key).get("/v1/me").await.ok()["id"], objects.tenant);
}
