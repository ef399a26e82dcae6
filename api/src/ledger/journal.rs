//! The embedded store: a synced SQLite file that takes each commit as one row.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use foldhash::HashMap;
use quota_engine::store::{Commit, Group, Store, Stored, Swap, applied, applied_entries};
use quota_engine::{Page, Subject, Table, Timestamp, Unavailable, codec};
use sea_orm::sea_query::{Expr, ExprTrait};
use sea_orm::{
    ColumnTrait, ConnectionTrait, DatabaseConnection, DbBackend, DbErr, EntityTrait, QueryFilter, QueryOrder,
    QuerySelect, Statement, TransactionTrait,
};

use super::Claim;
use crate::platform::db::{self, ROWS_PER_STATEMENT, Row, table};
use crate::platform::ids;
use crate::platform::problem::Fatal;

const FORMAT: i64 = 1;
const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS journal (id INTEGER PRIMARY KEY, format INTEGER NOT NULL);
    CREATE TABLE IF NOT EXISTS commits (sequence INTEGER PRIMARY KEY, states BLOB NOT NULL, entries BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS states (
        paged BOOLEAN NOT NULL, subject BLOB NOT NULL, state BLOB NOT NULL, expires_at INTEGER NOT NULL,
        PRIMARY KEY (paged, subject)) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS states_by_expiry ON states (expires_at);";
/// Commits share the connection, so each step of housekeeping is kept short.
const COMMITS_PER_READ: u64 = 128;
const STATES_PER_FOLD: usize = 50_000;

table!(mod identity = "journal" {
    #[sea_orm(primary_key, auto_increment = false)]
    pub id: i64,
    pub format: i64,
});

table!(mod commit_row = "commits" {
    #[sea_orm(primary_key, auto_increment = false)]
    pub sequence: i64,
    pub states: Vec<u8>,
    pub entries: Vec<u8>,
});

table!(mod state_row = "states" {
    #[sea_orm(primary_key, auto_increment = false)]
    pub paged: bool,
    #[sea_orm(primary_key, auto_increment = false)]
    pub subject: Vec<u8>,
    pub state: Vec<u8>,
    pub expires_at: i64,
});

type StateWrite = (Subject, Option<Stored>);

/// `commits` is the log. `states` has the resident states as of some earlier commit, and the paged ones as they are.
#[derive(Clone)]
pub struct Journal {
    db: DatabaseConnection,
    pub id: i64,
}

impl Journal {
    /// Named for its records, so that one directory never mixes the state of two databases.
    pub fn path(directory: &Path, installation: i64) -> PathBuf {
        directory.join(format!("journal-{installation:x}.sqlite"))
    }

    pub async fn open(path: &Path) -> Result<Self, Fatal> {
        let db = db::sqlite(path, 1).await?;
        db.execute_unprepared(SCHEMA).await?;
        let stored = identity::Entity::find().one(&db).await?;
        let identity = stored.clone().unwrap_or(identity::Model { id: ids::next(), format: FORMAT });
        if identity.format != FORMAT {
            return Err(Fatal::new(format!("{} was written by a newer version of Tallygate", path.display())));
        }
        if stored.is_none() {
            identity.save(&db).await?;
        }
        Ok(Self { db, id: identity.id })
    }

    /// Fills `table` with the resident states and hands over each page. Gives the number of the last commit.
    pub async fn replay(&self, table: &mut Table, mut page: impl FnMut(Page)) -> Result<u64, DbErr> {
        let mut after = Vec::new();
        loop {
            let resident = state_row::Entity::find().filter(state_row::Column::Paged.eq(false));
            let next = resident.filter(state_row::Column::Subject.gt(after)).order_by_asc(state_row::Column::Subject);
            let rows = next.limit(STATES_PER_FOLD as u64).all(&self.db).await?;
            let Some(last) = rows.last() else { break };
            after = last.subject.clone();
            for row in rows {
                let (subject, state) = row.read()?;
                table.set(subject, Some(state));
            }
        }
        let mut last = 0;
        while let commits @ [_, ..] = &self.commits_after(last).await?[..] {
            for commit in commits {
                commit.writes().try_for_each(|write| write.map(|(subject, state)| table.set(subject, state)))?;
                last = commit.sequence;
                page(Page { sequence: last as u64, entries: commit.entries.as_slice().into() });
            }
        }
        Ok(last as u64)
    }

    /// Forgets every state, when the ledger shows that they are out of date.
    pub async fn clear_states(&self) -> Result<(), DbErr> {
        self.db.execute_unprepared("BEGIN; DELETE FROM states; UPDATE commits SET states = x''; COMMIT").await.map(drop)
    }

    /// Folds into `states` the commits whose entries the ledger has, and deletes them.
    /// The last commit stays: it carries the sequence, and may be one that failed and is about to be replaced.
    pub async fn compact(&self, flushed: u64) -> Result<(), DbErr> {
        let newest = commit_row::Entity::find().select_only().column(commit_row::Column::Sequence);
        let newest = newest.order_by_desc(commit_row::Column::Sequence).into_tuple().one(&self.db).await?.unwrap_or(0);
        let done_with = |commit: &&commit_row::Model| {
            commit.sequence < newest && (commit.sequence as u64 <= flushed || commit.entries.is_empty())
        };
        let (mut states, mut through) = (HashMap::default(), 0);
        loop {
            let commits = self.commits_after(through).await?;
            let mut taken = 0;
            for commit in commits.iter().take_while(done_with) {
                commit
                    .writes()
                    .try_for_each(|write| write.map(|(subject, state)| drop(states.insert(subject, state))))?;
                (through, taken) = (commit.sequence, taken + 1);
            }
            let finished = taken < COMMITS_PER_READ;
            if finished || states.len() >= STATES_PER_FOLD {
                // A crash between these steps is harmless: the commits are replayed over the states.
                save_states(&self.db, states.iter().map(|(subject, state)| (*subject, state.as_ref()))).await?;
                commit_row::Entity::delete_many()
                    .filter(commit_row::Column::Sequence.lte(through))
                    .exec(&self.db)
                    .await?;
                states.clear();
            }
            if finished {
                return Ok(());
            }
        }
    }

    pub async fn drop_expired(&self, now: Timestamp) -> Result<(), DbErr> {
        let sql = "DELETE FROM states WHERE (paged, subject) IN (SELECT paged, subject FROM states WHERE expires_at <= ? LIMIT 2000)";
        let some = Statement::from_sql_and_values(DbBackend::Sqlite, sql, [now.micros().into()]);
        while self.db.execute_raw(some.clone()).await?.rows_affected() > 0 {}
        Ok(())
    }

    async fn commits_after(&self, sequence: i64) -> Result<Vec<commit_row::Model>, DbErr> {
        let later = commit_row::Entity::find().filter(Expr::col(commit_row::Column::Sequence).gt(sequence));
        later.order_by_asc(commit_row::Column::Sequence).limit(COMMITS_PER_READ).all(&self.db).await
    }

    pub async fn paged_states(&self, subjects: &[Subject]) -> Result<HashMap<Subject, Stored>, DbErr> {
        let mut found = HashMap::default();
        for subjects in subjects.chunks(ROWS_PER_STATEMENT) {
            let paged = state_row::Entity::find().filter(state_row::Column::Paged.eq(true));
            for row in paged
                .filter(state_row::Column::Subject.is_in(subjects.iter().map(Subject::to_bytes)))
                .all(&self.db)
                .await?
            {
                found.extend([row.read()?]);
            }
        }
        Ok(found)
    }
}

impl commit_row::Model {
    fn writes(&self) -> impl Iterator<Item = Result<StateWrite, DbErr>> {
        codec::decode_all(&self.states).map(|write| write.map_err(db::unreadable))
    }
}

impl state_row::Model {
    fn read(self) -> Result<(Subject, Stored), DbErr> {
        let subject = codec::decode(&self.subject).map_err(db::unreadable)?;
        Ok((subject, Stored { bytes: self.state.into(), expires_at: db::time(self.expires_at) }))
    }
}

async fn save_states<'s>(
    db: &impl ConnectionTrait,
    writes: impl Iterator<Item = (Subject, Option<&'s Stored>)>,
) -> Result<(), DbErr> {
    let (mut kept, mut deleted) = (Vec::new(), Vec::new());
    for (subject, state) in writes {
        let (paged, subject) = (subject.is_paged(), subject.to_bytes());
        match state {
            Some(state) => kept.push(state_row::Model {
                paged,
                subject,
                state: state.bytes.to_vec(),
                expires_at: state.expires_at.micros(),
            }),
            None => deleted.push(subject),
        }
    }
    kept.sort_unstable_by(|a, b| a.subject.cmp(&b.subject));
    for subjects in deleted.chunks(ROWS_PER_STATEMENT) {
        let either = state_row::Entity::delete_many().filter(state_row::Column::Paged.is_in([false, true]));
        either.filter(state_row::Column::Subject.is_in(subjects.to_vec())).exec(db).await?;
    }
    Row::save_all(&kept, db).await
}

/// The journal as the limiter's store.
pub struct JournalStore {
    journal: Journal,
    claim: Arc<Claim>,
    /// The last commit failed, and may have left a row that the next one must replace.
    in_doubt: bool,
}

impl JournalStore {
    pub fn new(journal: Journal, claim: Arc<Claim>) -> Self {
        Self { journal, claim, in_doubt: false }
    }

    async fn write(&self, sequence: u64, groups: &[Group]) -> Result<Vec<Swap>, DbErr> {
        let presumed = groups.iter().flat_map(|group| &group.accesses).filter(|access| access.presumed_absent);
        let stored = self.journal.paged_states(&Vec::from_iter(presumed.map(|access| access.subject))).await?;
        let swaps: Vec<_> = groups.iter().map(|group| group.verify(|subject| stored.get(subject).cloned())).collect();
        let (mut resident, mut paged) = (Vec::with_capacity(groups.len() * 128), Vec::new());
        for write in applied(groups, &swaps).flat_map(Group::writes) {
            if write.0.is_paged() { paged.push(write) } else { codec::append(&write, &mut resident) }
        }
        let entries = applied_entries(groups, &swaps);
        if resident.is_empty() && paged.is_empty() && entries.is_empty() && !self.in_doubt {
            return Ok(swaps);
        }
        let values = [(sequence as i64).into(), resident.into(), entries.into()];
        let insert = Statement::from_sql_and_values(
            DbBackend::Sqlite,
            "INSERT OR REPLACE INTO commits VALUES (?, ?, ?)",
            values,
        );
        if paged.is_empty() {
            self.journal.db.execute_raw(insert).await?;
        } else {
            let transaction = self.journal.db.begin().await?;
            transaction.execute_raw(insert).await?;
            save_states(&transaction, paged.into_iter()).await?;
            transaction.commit().await?;
        }
        Ok(swaps)
    }
}

impl Store for JournalStore {
    async fn commit(&mut self, Commit { sequence, groups, .. }: Commit<'_>) -> Result<Vec<Swap>, Unavailable> {
        if !self.claim.is_certain() {
            return Err(Unavailable::because("PostgreSQL cannot confirm that this is the only node"));
        }
        let result = self.write(sequence, groups).await;
        self.in_doubt = result.is_err();
        result.map_err(Unavailable::because)
    }
}
