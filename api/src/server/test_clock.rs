//! Moving time by hand, to rehearse what would take a month.

use std::sync::Arc;

use actix_web::web::{Data, Json};
use actix_web::{HttpResponse, get, post};
use quota_engine::{Invalid, Timestamp};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::auth::{Reply, Tx, Viewer, Write};
use crate::cluster::Cluster;
use crate::ledger::Ledger;
use crate::platform::changes::Change;
use crate::platform::{Core, Problem, Result, db, installation};

/// The time at which the test clock stands.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"now": "2027-02-01T00:00:00Z"}))]
pub struct TestClock {
    now: Timestamp,
}

fn require_test_clock(core: &Core) -> Result<()> {
    match core.clock.stands_still() {
        true => Ok(()),
        false => Err(Problem::new(404, "not_found", "the server keeps real time; start it with --test-clock")),
    }
}

/// Move the test clock
///
/// Root only, and only forward. It answers once every node has the new time, and all usage is in the ledger.
#[utoipa::path(tag = "Operations", request_body = TestClock, responses((status = 200, description = "The new time", body = TestClock)))]
#[post("/v1/test-clock")]
pub async fn move_test_clock(
    write: Write,
    ledger: Data<Ledger>,
    cluster: Data<Option<Arc<Cluster>>>,
) -> Result<HttpResponse> {
    write.access.require_root("move the clock")?;
    require_test_clock(&write.core)?;
    let TestClock { now } = write.json()?;
    let advance = async |tx: &Tx| {
        let stored = db::time(installation::read(&tx.db).await?.test_now.unwrap_or_default());
        Invalid::unless(stored <= now, "now", format_args!("the clock is at {stored}, and only moves forward"))?;
        installation::set(&tx.db, installation::row::Column::TestNow, now.micros()).await?;
        tx.changed(Change::Clock);
        Ok(Reply::ok(TestClock { now }))
    };
    let response = write.commit(advance).await?;
    ledger.flush().await?;
    if let Some(cluster) = cluster.get_ref() {
        cluster.await_everyone(write.core.feed.applied()).await?;
    }
    Ok(response)
}

/// Get the test clock
///
/// A 404 unless the server runs with `--test-clock`.
#[utoipa::path(tag = "Operations", responses((status = 200, description = "The time", body = TestClock)))]
#[get("/v1/test-clock")]
pub async fn get_test_clock(_: Viewer, core: Data<Core>) -> Result<Json<TestClock>> {
    require_test_clock(&core).map(|()| Json(TestClock { now: core.clock.now() }))
}
