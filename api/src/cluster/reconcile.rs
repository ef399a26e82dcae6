//! `tallygate reconcile`: does each running quota's state equal the ledger plus the journals? It changes nothing.

use std::time::Duration;

use foldhash::HashMap;
use quota_engine::store::Stored;
use quota_engine::store::redis::Partition;
use quota_engine::{Page, Part, QuotaKey, Span, Subject, Table, Timestamp, Totals};
use sea_orm::{DatabaseTransaction, DbBackend, IsolationLevel, TransactionTrait};

use super::partition_of;
use crate::ledger::{self, Journal, quota_row};
use crate::platform::config::Stores;
use crate::platform::db::{self, Db};
use crate::platform::problem::Fatal;
use crate::platform::{ids, installation};
use crate::tenants;

/// Stores cannot be read at one instant, so a difference counts only if it is still the same this much later.
const SECOND_LOOK_AFTER: Duration = Duration::from_secs(3);
const READ_AT_ONCE: usize = 1000;

enum Source {
    Redis(Vec<Partition>),
    File(Journal),
}

#[derive(Default, Clone, Copy, PartialEq)]
struct Figures {
    ledger: i128,
    journal: i128,
    /// `None` if the state cannot be read.
    state: Option<i128>,
}

/// The report, and whether everything agrees.
pub async fn reconcile(stores: &Stores) -> Result<(String, bool), Fatal> {
    let db = Db::open_existing(stores).await?;
    let installation = installation::read(&db.reader).await?;
    let now = installation.test_now.map_or_else(Timestamp::system, db::time);
    let path = Journal::path(&stores.data_dir, installation.id);
    let source = match stores.redis()? {
        Some(address) => Source::Redis(
            Partition::connect(address, installation.id, Span::ZERO)
                .await
                .map_err(Fatal::while_("connect to Redis"))?,
        ),
        None if installation.journal == Some(ledger::NO_JOURNAL) => {
            return Err(Fatal::new("the limit state is in Redis; give --redis-url"));
        }
        None if path.exists() => Source::File(Journal::open(&path).await?),
        None => return Err(Fatal::new(format!("there is no journal at {}; check --data-dir", path.display()))),
    };
    let mut quotas = look(&db, &source, now).await?;
    let (checked, unflushed) = (quotas.len(), quotas.values().filter(|figures| figures.journal != 0).count());
    quotas.retain(|_, figures| figures.state != Some(figures.ledger + figures.journal));
    let suspects = quotas.len();
    if suspects > 0 {
        tokio::time::sleep(SECOND_LOOK_AFTER).await;
        let later = look(&db, &source, now).await?;
        let totals = |figures: &Figures| (figures.ledger + figures.journal, figures.state);
        quotas.retain(|key, figures| later.get(key).map(totals) == Some(totals(figures)));
    }

    let mut lines = Vec::new();
    for (key, Figures { ledger, journal, state }) in &quotas {
        let state = state.map_or_else(|| "unreadable".into(), |used| used.to_string());
        let whose = describe(&db, key.subject).await?;
        lines.push(format!(
            "{whose}, period from {}: state {state}, ledger {ledger}, journal {journal}",
            key.period.start
        ));
    }
    lines.sort();
    let (differing, busy) = (quotas.len(), suspects - quotas.len());
    lines.push(format!("{checked} quotas: {differing} differ, {busy} were in use and could not be compared, {unflushed} have usage still in a journal"));
    Ok((lines.join("\n"), differing == 0))
}

async fn look(db: &Db, source: &Source, now: Timestamp) -> Result<HashMap<QuotaKey, Figures>, Fatal> {
    // One snapshot, so that the totals and the marks agree.
    let isolation = (db.reader.get_database_backend() == DbBackend::Postgres).then_some(IsolationLevel::RepeatableRead);
    let snapshot = db.reader.begin_with_config(isolation, None).await?;
    let mut quotas: HashMap<QuotaKey, Figures> = HashMap::default();
    for row in quota_row::Entity::running(now).all(&snapshot).await? {
        quotas.entry(row.key()?).or_default().ledger = row.used.into();
    }
    let mut table = Table::new(usize::MAX);
    for (key, change) in Totals::of(&unflushed(&snapshot, source, &mut table).await?)?.quotas {
        quotas.entry(key).or_default().journal = change;
    }
    quotas.retain(|key, _| now < key.period.end);

    // The shared states first, then the leases that they name.
    let mut wanted: Vec<_> = quotas.keys().map(|key| (*key, key.subject)).collect();
    quotas.values_mut().for_each(|figures| figures.state = Some(0));
    while !wanted.is_empty() {
        let some = wanted.split_off(wanted.len().saturating_sub(READ_AT_ONCE));
        let states = states(source, &table, some.iter().map(|(_, subject)| *subject).collect()).await?;
        for (key, subject) in some {
            let Some(state) = states.get(&subject) else { continue };
            let (figures, read) = (quotas.entry(key).or_default(), state.quota_use(&key).ok());
            figures.state = figures.state.zip(read.as_ref()).map(|(sum, (used, _))| sum + i128::from(*used));
            wanted.extend(
                read.into_iter().flat_map(|(_, holders)| holders).map(|holder| (key, Subject { holder, ..subject })),
            );
        }
    }
    Ok(quotas)
}

/// The pages that the ledger lacks. A journal file also fills `table`.
async fn unflushed(snapshot: &DatabaseTransaction, source: &Source, table: &mut Table) -> Result<Vec<Page>, Fatal> {
    let mut pages = Vec::new();
    match source {
        Source::File(journal) => {
            let mark = ledger::mark(snapshot, journal.id).await?;
            journal.replay(table, |page| pages.extend((page.sequence > mark).then_some(page))).await?;
        }
        Source::Redis(partitions) => {
            for partition in partitions {
                for writer in partition.writers().await? {
                    let mut mark = ledger::mark(snapshot, writer).await?;
                    while let more @ [.., last] = &partition.pages_after(writer, mark).await?[..] {
                        mark = last.sequence;
                        pages.extend_from_slice(more);
                    }
                }
            }
        }
    }
    Ok(pages)
}

async fn states(source: &Source, table: &Table, subjects: Vec<Subject>) -> Result<HashMap<Subject, Stored>, Fatal> {
    match source {
        Source::File(journal) => {
            let mut states = journal.paged_states(&subjects).await?;
            states.extend(subjects.iter().filter_map(|subject| Some((*subject, table.get(subject)?.clone()?))));
            Ok(states)
        }
        Source::Redis(partitions) => {
            let mut states = HashMap::default();
            for (index, partition) in partitions.iter().enumerate() {
                let here: Vec<_> = subjects
                    .iter()
                    .copied()
                    .filter(|subject| partition_of(subject.product, partitions.len()) == index)
                    .collect();
                states.extend(
                    here.iter()
                        .zip(partition.states(&here).await?)
                        .filter_map(|(subject, state)| Some((*subject, state?))),
                );
            }
            Ok(states)
        }
    }
}

async fn describe(db: &Db, subject: Subject) -> Result<String, Fatal> {
    let tenant =
        tenants::slugs(&db.reader, subject.product, [subject.tenant].into_iter()).await?.remove(&subject.tenant);
    let owner = tenant.map_or_else(|| "the product".into(), |slug| format!("tenant {slug}"));
    Ok(match subject.part {
        Part::Key(lineage) => format!("{owner}, {}", ids::KEY.show(lineage)),
        Part::User(_) => format!("{owner}, one user"),
        Part::Address(_) | Part::Overflow => format!("{owner}, one address"),
        _ => owner,
    })
}
