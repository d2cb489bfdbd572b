//! The SQLite file. Its `user_version` is the format, and a change to the schema needs a migration.

use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use governor::Source;
use governor::history::{
    Entry, JOBS_KEPT, JobSample, Key, MAX_ENTRIES, Outcome, SAMPLES_USED, Sample, package_of,
};
use governor::text::label;
use rusqlite::{Connection, ErrorCode, OpenFlags, Row, params, types::FromSql};

use super::Batch;
use crate::format::{Stores, history as format};

/// Each takes the file to the next format, and the first makes format 1.
const MIGRATIONS: [&str; 2] = [include_str!("format-1.sql"), include_str!("format-2.sql")];
const VERSION: i64 = MIGRATIONS.len() as i64;
/// The packages whose jobs are kept. Every build keeps its largest job and its longest.
pub(super) const MOST_JOB_LISTS: usize = 5000;
const JOBS_IN_A_ROW: usize = 2;
/// A batch must fit in the 1 MiB that a dispatcher takes at once.
const BUILDS_IN_A_BATCH: usize = 100;
/// "BGOV"
const APPLICATION: i64 = 0x4247_4f56;
const BUSY_PATIENCE: Duration = Duration::from_millis(200);

#[derive(Debug, thiserror::Error)]
pub(super) enum Trouble {
    #[error("it is damaged ({0})")]
    Damaged(String),
    #[error(
        "it has format {0}, and this agent reads {VERSION}; upgrade, or set `history` to another file"
    )]
    Newer(i64),
    #[error("it is another program's database; set `history` to another file")]
    Foreign,
    #[error("{0}; mend the file, or move it away and restart the agent")]
    Refused(String),
    #[error("{0}")]
    Sqlite(rusqlite::Error),
    #[error("{0}")]
    Io(#[from] io::Error),
}

impl From<rusqlite::Error> for Trouble {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
                Self::Damaged(label(&error.to_string()))
            }
            // A sound file gives this too, once a person has changed its table.
            Some(ErrorCode::Unknown) => Self::Refused(label(&error.to_string())),
            _ => Self::Sqlite(error),
        }
    }
}

pub(super) struct Database {
    connection: Connection,
    rows: usize,
}

impl Database {
    pub fn open(path: Option<&Path>) -> Result<Self, Trouble> {
        let mut connection = match path {
            Some(path) => create_private(path).map(|()| Connection::open(path))??,
            None => Connection::open_in_memory()?,
        };
        connection.busy_timeout(BUSY_PATIENCE)?;
        migrate(&mut connection)?;
        connection.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA cache_size = -256;
             PRAGMA journal_size_limit = 1048576",
        )?;
        let verdict: String = value(&connection, "PRAGMA quick_check(1)")?;
        if verdict != "ok" {
            return Err(Trouble::Damaged(label(&verdict)));
        }
        Ok(Self { rows: value(&connection, "SELECT count(*) FROM builds")?, connection })
    }

    /// For a look at a store on a full disk, where `open` has no room for the log and its index.
    /// It may lock others out, so it is not to be kept.
    pub fn open_to_read(path: &Path) -> Option<Self> {
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_URI;
        let connection = if with_suffix(path, "-wal").metadata().is_ok_and(|log| log.len() > 0) {
            Connection::open_with_flags(path, flags)
        } else {
            let bytes = path.as_os_str().as_bytes().iter();
            let escaped = String::from_iter(bytes.map(|byte| format!("%{byte:02x}")));
            Connection::open_with_flags(format!("file:{escaped}?immutable=1"), flags)
        };
        let connection = connection.ok()?;
        connection.busy_timeout(BUSY_PATIENCE).ok()?;
        // The log's index is then kept in memory.
        connection.execute_batch("PRAGMA locking_mode = EXCLUSIVE").ok()?;
        (format_of(&connection).ok()? > 0).then_some(Self { connection, rows: 0 })
    }

    /// Oldest first.
    pub fn for_each(&self, visit: impl FnMut(Entry)) -> Result<(), Trouble> {
        self.select("ORDER BY id", [], visit)
    }

    pub fn page(&self, before: u64, count: u32) -> Result<Vec<Entry>, Trouble> {
        let mut entries: Vec<Entry> = Vec::new();
        let bounds = (i64::try_from(before).unwrap_or(i64::MAX), count);
        self.select("WHERE id < ? ORDER BY id DESC LIMIT ?", bounds, |entry| entries.push(entry))?;
        Ok(entries)
    }

    /// The next few after the id `after`, oldest first, and each with all the jobs that are kept of it.
    pub fn export(&self, after: u64) -> Result<Batch, Trouble> {
        let newest = value(&self.connection, "SELECT coalesce(max(seq), 0) FROM sqlite_sequence")?;
        let (mut batch, mut jobs) = (Batch { entries: Vec::new(), next: newest, newest }, 0);
        let query = "SELECT * FROM builds WHERE id > ? ORDER BY id";
        let mut statement = self.connection.prepare(query)?;
        let mut rows = statement.query([i64::try_from(after).unwrap_or(i64::MAX)])?;
        while let Some(row) = rows.next()? {
            let Ok(mut entry) = read(row) else { continue };
            let all = entry.key().filter(|_| !entry.jobs.is_empty()).map(|key| self.jobs_of(&key));
            entry.jobs = all.filter(|all| all.starts_with(&entry.jobs)).unwrap_or(entry.jobs);
            let id = entry.id;
            jobs += entry.jobs.len();
            batch.entries.push(Entry { profile: Vec::new(), observed: None, ..entry });
            if batch.entries.len() == BUILDS_IN_A_BATCH || jobs > JOBS_KEPT {
                return Ok(Batch { next: id, ..batch });
            }
        }
        Ok(batch)
    }

    /// Adds those that it does not have, and returns them.
    pub fn merge(&mut self, mut entries: Vec<Entry>) -> Result<Vec<Entry>, Trouble> {
        let identity = |it: &Entry| {
            let Sample { duration_ms, cpu_ms, peak_bytes, .. } = it.sample;
            (it.ended_ms, it.name.clone(), duration_ms, cpu_ms, peak_bytes)
        };
        entries.sort_by_cached_key(identity);
        entries.dedup_by_key(|entry| identity(entry));
        let query = "SELECT 1 FROM builds
            WHERE ended_ms = ? AND name = ? AND duration_ms = ? AND cpu_ms = ? AND peak_bytes = ?";
        let mut fresh: Vec<Entry> = Vec::new();
        for entry in entries {
            let is_known = self.connection.prepare_cached(query)?.exists(identity(&entry))?;
            fresh.extend((!is_known).then_some(entry));
        }
        self.add(&fresh).map(|()| fresh)
    }

    /// Those of the package's last build that had any, and of the same variant if there is one.
    pub fn jobs_of(&self, key: &Key) -> Vec<JobSample> {
        let query = "SELECT jobs FROM package_jobs WHERE package = ? AND source = ? AND owner = ?
            ORDER BY variant = ? DESC, id DESC";
        let key = params![key.package, key.source, key.owner.unwrap_or(0), key.variant];
        jobs_in(self.connection.query_row(query, key, |row| row.get(0)))
    }

    /// All of them, or none.
    pub fn add(&mut self, entries: &[Entry]) -> Result<(), Trouble> {
        // This makes SQLite notice a table that a person has mended.
        format_of(&self.connection)?;
        let transaction = self.connection.transaction()?;
        entries.iter().try_for_each(|entry| insert(&transaction, entry))?;
        entries.iter().try_for_each(|entry| keep_jobs(&transaction, entry))?;
        let oldest = "SELECT id FROM package_jobs ORDER BY id DESC LIMIT -1 OFFSET ?";
        if entries.iter().any(|entry| !entry.jobs.is_empty()) {
            transaction.execute(
                &format!("DELETE FROM package_jobs WHERE id IN ({oldest})"),
                [MOST_JOB_LISTS],
            )?;
        }
        let mut rows = self.rows + entries.len();
        if rows > MAX_ENTRIES {
            rows -= prune(&transaction, rows - MAX_ENTRIES + MAX_ENTRIES / 10)?.min(rows);
        }
        transaction.commit()?;
        self.rows = rows;
        Ok(())
    }

    /// A row that somebody has edited into nonsense is passed over.
    fn select(
        &self,
        clauses: &str,
        parameters: impl rusqlite::Params,
        mut visit: impl FnMut(Entry),
    ) -> Result<(), Trouble> {
        let mut statement = self.connection.prepare(&format!("SELECT * FROM builds {clauses}"))?;
        let mut rows = statement.query(parameters)?;
        while let Some(row) = rows.next()? {
            read(row).into_iter().for_each(&mut visit);
        }
        Ok(())
    }
}

fn value<T: FromSql>(connection: &Connection, query: &str) -> rusqlite::Result<T> {
    connection.query_row(query, [], |row| row.get(0))
}

/// 0 for an empty database, and an error for one that is not ours to use.
fn format_of(connection: &Connection) -> Result<usize, Trouble> {
    let number = |query: &str| value::<i64>(connection, query);
    let is_empty = number("SELECT count(*) FROM sqlite_schema")? == 0;
    match (number("PRAGMA application_id")?, number("PRAGMA user_version")?) {
        (APPLICATION, known @ 1..=VERSION) => Ok(known as usize),
        (APPLICATION, newer) if newer > VERSION => Err(Trouble::Newer(newer)),
        _ if is_empty => Ok(0),
        _ => Err(Trouble::Foreign),
    }
}

fn migrate(connection: &mut Connection) -> Result<(), Trouble> {
    let format = format_of(connection)?;
    if format == MIGRATIONS.len() {
        return Ok(());
    }
    let transaction = connection.transaction()?;
    transaction.execute_batch(&format!(
        "{} PRAGMA application_id = {APPLICATION}; PRAGMA user_version = {VERSION}",
        MIGRATIONS[format..].concat()
    ))?;
    if format == 1 {
        rename_packages(&transaction)?;
    }
    Ok(transaction.commit()?)
}

/// Format 1 took less of a name for its version.
fn rename_packages(connection: &Connection) -> rusqlite::Result<()> {
    let mut select = connection.prepare("SELECT id, name FROM builds WHERE package != ''")?;
    let rows: Vec<(i64, String)> = select.query_map([], |row| row.try_into())?.flatten().collect();
    let mut update = connection.prepare("UPDATE builds SET package = ? WHERE id = ?")?;
    rows.iter().try_for_each(|(id, name)| update.execute((package_of(name), id)).map(drop))
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Anyone who could read the file could lock it.
fn create_private(path: &Path) -> io::Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    let created = File::options().write(true).create_new(true).mode(0o600).open(path);
    crate::host::unless(io::ErrorKind::AlreadyExists, created)
}

/// Returns its new name. Its log goes with it, since it may have the newest rows.
pub(super) fn set_aside(path: &Path, stamp: u64) -> io::Result<PathBuf> {
    let aside = with_suffix(path, &format!(".damaged-{stamp}"));
    if !path.is_file() {
        return Err(io::Error::other("it is not a plain file"));
    }
    for suffix in ["-wal", "-shm"] {
        let _ = fs::rename(with_suffix(path, suffix), with_suffix(&aside, suffix));
    }
    fs::rename(path, &aside).map(|()| aside)
}

/// The oldest go: first those that no estimate rests on, and other hosts' before our own.
fn prune(connection: &Connection, count: usize) -> rusqlite::Result<usize> {
    connection.execute(
        "DELETE FROM builds WHERE id IN (
           SELECT id FROM builds
           ORDER BY package != '' AND outcome != ?4 AND row_number() OVER (
             PARTITION BY package, variant, source, iif(source = ?1, user, 0),
               outcome = 'succeeded', outcome = ?4
             ORDER BY id DESC) <= ?2, learned_from = '', id
           LIMIT ?3)",
        params![Source::Client.name(), SAMPLES_USED, count, Outcome::NeverStarted.name()],
    )
}

fn keep_jobs(connection: &Connection, entry: &Entry) -> rusqlite::Result<()> {
    let Some(key) = entry.key().filter(|_| !entry.jobs.is_empty()) else { return Ok(()) };
    let values =
        params![key.package, key.source, key.owner.unwrap_or(0), key.variant, json_of(&entry.jobs)];
    // Another host sends a whole list only with its package's last build. If that was cut short,
    // it has not kept what our list knows.
    let is_whole = entry.jobs.len() > JOBS_IN_A_ROW && entry.sample.is_complete();
    let or = if is_whole || entry.learned_from.is_empty() { "REPLACE" } else { "IGNORE" };
    let statement = format!("INSERT OR {or} INTO package_jobs VALUES (NULL, ?, ?, ?, ?, ?)");
    connection.execute(&statement, values).map(drop)
}

fn json_of(jobs: &[JobSample]) -> String {
    serde_json::to_string(&Vec::<format::Job>::of(jobs.to_vec())).unwrap_or_default()
}

fn jobs_in(json: rusqlite::Result<String>) -> Vec<JobSample> {
    let stored: Vec<format::Job> =
        serde_json::from_str(&json.unwrap_or_default()).unwrap_or_default();
    let mut jobs: Vec<JobSample> = stored.live();
    for JobSample { call, .. } in &mut jobs {
        (call.program, call.output) = (label(&call.program), label(&call.output));
    }
    jobs
}

/// Defines `insert` and `read` from one list of the columns, which are named as the stored fields.
macro_rules! columns {
    (Entry { $($own:ident),+ } Sample { $($used:ident),+ }) => {
        fn insert(connection: &Connection, entry: &Entry) -> rusqlite::Result<()> {
            let jobs = json_of(entry.jobs.get(..JOBS_IN_A_ROW).unwrap_or(&entry.jobs));
            let entry = format::Entry::of(entry.clone());
            let profile = serde_json::to_string(&entry.profile).unwrap_or_default();
            let observed = serde_json::to_string(&entry.observed).unwrap_or_default();
            let values = params![$(entry.$own,)+ $(entry.sample.$used,)+ profile, entry.sample.floor_bytes, entry.sample.job_bytes, jobs, entry.variant, entry.sample.build_directory_bytes, entry.sample.output_bytes, entry.sample.vms, entry.sample.alone_ms, entry.learned_from, observed];
            let statement = format!("INSERT INTO builds VALUES (NULL{})", ", ?".repeat(values.len()));
            connection.prepare_cached(&statement)?.execute(values).map(drop)
        }

        fn read(row: &Row<'_>) -> rusqlite::Result<Entry> {
            // A file of format 1 is read as it is, if there is no room to migrate it.
            let later = ["floor_bytes", "job_bytes", "build_directory_bytes", "output_bytes", "vms", "alone_ms"];
            let [floor_bytes, job_bytes, build_directory_bytes, output_bytes, vms, alone_ms] = later.map(|name| row.get(name).unwrap_or(0));
            let learned_from = label(&row.get::<_, String>("learned_from").unwrap_or_default());
            let sample = format::Sample { floor_bytes, job_bytes, build_directory_bytes, output_bytes, vms, alone_ms, $($used: row.get(stringify!($used))?),+ };
            let profile = serde_json::from_str(&row.get::<_, String>("profile")?).unwrap_or_default();
            let observed = serde_json::from_str(&row.get::<_, String>("observed").unwrap_or_default()).unwrap_or_default();
            let it = format::Entry { id: row.get("id")?, variant: row.get("variant").unwrap_or(0), learned_from, sample, profile, observed, jobs: Vec::new(), $($own: row.get(stringify!($own))?),+ };
            let [name, package, source] = [&it.name, &it.package, &it.source].map(|text| label(text));
            Ok(Entry { jobs: jobs_in(row.get("jobs")), ..format::Entry { name, package, source, ..it }.live() })
        }
    };
}
columns! {
    Entry { name, package, source, user, ended_ms, wait_ms, granted_bytes, was_declared, offered_bytes, offered_cores }
    Sample { peak_bytes, tmpfs_bytes, largest_process_bytes, large_processes, was_thinned, cores, cpu_ms, duration_ms, frozen_ms, outcome }
}
