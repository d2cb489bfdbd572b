use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex};

use governor::history::{JobSample, Key, MAX_ENTRIES, Outcome, Recent, Sample, Shape, Spell};
use rusqlite::Connection;

use super::database::{Database, MOST_JOB_LISTS};
use super::*;
use crate::format::Stores;
use crate::format::history::Page;

/// With what the governor would have been told.
struct Opened {
    history: History,
    told: Arc<Mutex<(Recent, Option<String>)>>,
}

impl Opened {
    fn record(&self, entry: Entry) {
        self.told.lock().unwrap().0.add(&entry);
        self.history.record(entry);
    }

    fn problem(&self) -> Option<String> {
        self.told.lock().unwrap().1.clone()
    }
}

fn entry(package: &str, peak_bytes: u64) -> Entry {
    Entry {
        name: format!("{package}-1"),
        package: package.into(),
        source: "nix".into(),
        ended_ms: peak_bytes,
        sample: Sample { peak_bytes, outcome: Outcome::Succeeded, ..Sample::default() },
        ..Entry::default()
    }
}

fn place() -> (tempfile::TempDir, PathBuf) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("history.sqlite");
    (directory, path)
}

fn open(path: &Path) -> Opened {
    let told: Arc<Mutex<(Recent, Option<String>)>> = Arc::default();
    let heard = told.clone();
    let report = move |input| match input {
        Input::HistoryLoaded(recent) => heard.lock().unwrap().0 = recent,
        Input::Problems(_, mut problems) => heard.lock().unwrap().1 = problems.pop(),
        other => panic!("{other:?}"),
    };
    let opened = Opened { history: History::open(Some(path.to_owned()), report).unwrap(), told };
    let _ = stored(&opened);
    opened
}

fn stored(opened: &Opened) -> Result<Vec<Entry>, String> {
    opened.history.page(u64::MAX, MAX_PAGE).blocking_recv().unwrap()
}

fn peaks(opened: &Opened, package: &str) -> Vec<u64> {
    let (recent, _) = &*opened.told.lock().unwrap();
    recent.samples(&Key::new("nix", 7, package)).iter().map(|sample| sample.peak_bytes).collect()
}

#[test]
fn the_latest_samples_outlive_the_agent() {
    let (_directory, path) = place();
    let history = open(&path);
    (1..=7).for_each(|peak| history.record(entry("x'); DROP TABLE builds; --", peak)));
    let mut typo = entry("x'); DROP TABLE builds; --", 8);
    typo.sample.outcome = Outcome::Failed;
    history.record(typo);
    assert_eq!(stored(&history).unwrap().len(), 8);
    drop(history);
    assert_eq!(peaks(&open(&path), "x'); DROP TABLE builds; --"), [7, 6, 5, 4, 3]);
}

#[test]
fn one_client_does_not_size_another() {
    assert_ne!(Key::new("client", 1, "x"), Key::new("client", 2, "x"));
    assert_eq!(Key::new("nix", 1, "x"), Key::new("nix", 2, "x"));
}

#[test]
fn format_1_opens_whole() {
    let (_directory, path) = place();
    Connection::open(&path)
        .unwrap()
        .execute_batch(include_str!("../../tests/data/history-1/history.sql"))
        .unwrap();
    let json = include_str!("../../tests/data/history-1/page.json");
    let expected = serde_json::from_str::<Page>(json).unwrap().builds.live();
    let history = open(&path);
    assert_eq!(stored(&history).unwrap(), expected);
    assert!(expected[0].sample.took_turns && expected[0].sample.ran_out_of_memory());
    let written = serde_json::to_value(Page::of(expected.clone())).unwrap();
    let old = serde_json::from_str::<serde_json::Value>(json).unwrap();
    for (written, old) in
        written["builds"].as_array().unwrap().iter().zip(old["builds"].as_array().unwrap())
    {
        old.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&written[key], value));
    }
    history.record(expected[0].clone());
    assert_eq!(stored(&history).unwrap()[0], Entry { id: 42, ..expected[0].clone() });
}

#[test]
fn the_packages_of_format_1_are_named_anew() {
    let (_directory, path) = place();
    let sql = include_str!("../../tests/data/history-1/history.sql");
    let rename =
        "UPDATE builds SET name = 'python3.12-x-a1b2c3d', package = 'python3.12-x-a1b2c3d'";
    Connection::open(&path).unwrap().execute_batch(&format!("{sql} {rename}")).unwrap();
    assert_eq!(
        stored(&open(&path)).unwrap()[0].package,
        governor::history::package_of("python3.13-x-e4f5a6b")
    );
}

#[test]
fn each_variant_keeps_its_jobs_and_a_new_one_gets_the_last() {
    let built = |variant| {
        let shape = Shape { peak_bytes: u64::from(variant), ..Shape::default() };
        let job = JobSample { shape, is_complete: variant == 9, ..JobSample::default() };
        Entry { variant, jobs: vec![job], ..entry("x", 1) }
    };
    let mut database = Database::open(None).unwrap();
    database.add(&[built(9), built(5)]).unwrap();
    let recalled = [9, 5, 7].map(|variant| database.jobs_of(&built(variant).key().unwrap()));
    assert_eq!(recalled, [9, 5, 5].map(|variant| built(variant).jobs));
}

#[test]
fn format_2_opens_whole() {
    let (_directory, path) = place();
    let sql = include_str!("../../tests/data/history-2/history.sql");
    Connection::open(&path).unwrap().execute_batch(sql).unwrap();
    let call = governor::tool::Call { program: "cc1".into(), output: "a.c".into() };
    let shape = Shape { peak_bytes: 90_000_000, half_way_bytes: 60_000_000, cpu_ms: 1500 };
    let database = Database::open(Some(&path)).unwrap();
    let Entry { jobs, sample, variant, learned_from, observed, .. } =
        database.page(u64::MAX, 1).unwrap().remove(0);
    assert_eq!(observed.unwrap().memory, [Spell { from_ms: 1, to_ms: 2, total: 9, own: 3 }]);
    assert_eq!((variant, &*learned_from), (77, "ssh://big"));
    assert_eq!(
        (sample.build_directory_bytes, sample.output_bytes, sample.vms),
        (70 << 20, 4096, 3)
    );
    assert_eq!(jobs, [JobSample { call, shape, is_complete: false }]);
    assert_eq!((sample.floor_bytes, sample.job_bytes), (7_000_000, 90_000_000));
    assert_eq!(database.jobs_of(&Key::new("nix", 0, "hello")), jobs);
}

#[test]
fn a_package_keeps_the_jobs_of_its_last_build_and_each_build_its_first_two() {
    let job = |peak_bytes| JobSample {
        shape: Shape { peak_bytes, ..Shape::default() },
        ..JobSample::default()
    };
    let (mut database, key) = (Database::open(None).unwrap(), Key::new("nix", 0, "x"));
    let entries =
        [[9, 8, 7], [3, 2, 1]].map(|peaks| Entry { jobs: peaks.map(job).into(), ..entry("x", 1) });
    database.add(&[&entries[..], &[entry("x", 1)]].concat()).unwrap();
    let mut failed = Entry { learned_from: "ssh://other".into(), ..entries[0].clone() };
    failed.sample.outcome = Outcome::Failed;
    database.add(&[failed]).unwrap();
    assert_eq!(database.jobs_of(&key), entries[1].jobs);
    assert_eq!(database.page(u64::MAX, 4).unwrap()[3].jobs, entries[0].jobs[..2]);
    let others = (0..MOST_JOB_LISTS)
        .map(|number| Entry { jobs: vec![job(1)], ..entry(&number.to_string(), 1) });
    database.add(&Vec::from_iter(others)).unwrap();
    assert_eq!(database.jobs_of(&key), []);
}

#[test]
fn a_damaged_file_is_set_aside() {
    let garbage: fn(&mut Vec<u8>) = |bytes| bytes.fill(b'x');
    let bad_page: fn(&mut Vec<u8>) = |bytes| bytes[4096..8192].fill(0xff);
    let cut_short: fn(&mut Vec<u8>) = |bytes| bytes.truncate(6000);
    for damage in [garbage, bad_page, cut_short] {
        let (directory, path) = place();
        Database::open(Some(&path)).unwrap().add(&[entry("old", 1)]).unwrap();
        let mut bytes = fs::read(&path).unwrap();
        damage(&mut bytes);
        fs::write(&path, &bytes).unwrap();
        let history = open(&path);
        history.record(entry("new", 2));
        assert_eq!((stored(&history).unwrap().len(), history.problem()), (1, None));
        let mut files = fs::read_dir(directory.path()).unwrap().map(|file| file.unwrap().path());
        assert!(files.any(|file| file != path && fs::read(file).unwrap() == bytes));
    }
}

#[test]
fn a_sound_file_that_refuses_a_statement_stays() {
    let (_directory, path) = place();
    Database::open(Some(&path)).unwrap().add(&[entry("old", 1)]).unwrap();
    let person = Connection::open(&path).unwrap();
    person.execute_batch("ALTER TABLE builds ADD COLUMN remark").unwrap();
    let history = open(&path);
    history.record(entry("new", 2));
    assert_eq!(stored(&history).unwrap()[0].package, "old");
    assert!(history.problem().unwrap().contains("columns"));
    person.execute_batch("ALTER TABLE builds DROP COLUMN remark").unwrap();
    assert_eq!((stored(&history).unwrap().len(), history.problem()), (2, None));
}

/// A link stands in for the full disk, since SQLite will not make its index through one.
#[test]
fn a_store_with_no_room_for_its_index_is_read_and_catches_up() {
    for has_crashed in [false, true] {
        let (directory, original) = place();
        let mut database = Database::open(Some(&original)).unwrap();
        database.add(&[entry("old", 1)]).unwrap();
        let named = |suffix: &str| directory.path().join(format!("a copy?{suffix}"));
        if has_crashed {
            fs::copy(original.with_extension("sqlite-wal"), named("-wal")).unwrap();
        } else {
            drop(database);
        }
        fs::copy(&original, named("")).unwrap();
        std::os::unix::fs::symlink("nowhere/index", named("-shm")).unwrap();

        let history = open(&named(""));
        assert_eq!(peaks(&history, "old"), [1]);
        history.record(entry("new", 2));
        assert_eq!((stored(&history).unwrap().len(), history.problem().is_some()), (1, true));
        fs::remove_file(named("-shm")).unwrap();
        assert_eq!((stored(&history).unwrap().len(), history.problem()), (2, None));
        assert_eq!((peaks(&history, "old"), peaks(&history, "new")), (vec![1], vec![2]));
    }
}

#[test]
fn a_locked_store_still_sizes_builds_and_catches_up() {
    let (_directory, path) = place();
    let history = open(&path);
    let other = Connection::open(&path).unwrap();
    other.execute_batch("BEGIN EXCLUSIVE").unwrap();
    history.record(entry("x", 5));
    assert_eq!((stored(&history).unwrap().len(), peaks(&history, "x")), (0, vec![5]));
    assert!(history.problem().unwrap().contains("locked"));
    drop(other);
    assert_eq!((stored(&history).unwrap().len(), history.problem()), (1, None));
}

#[test]
fn what_is_not_ours_to_read_is_left_alone() {
    for (sql, why) in [
        ("CREATE TABLE notes (x)", "another program's"),
        (
            "CREATE TABLE t (x); PRAGMA application_id = 1111969622; PRAGMA user_version = 3",
            "format 3",
        ),
    ] {
        let (_directory, path) = place();
        Connection::open(&path).unwrap().execute_batch(sql).unwrap();
        let before = fs::read(&path).unwrap();
        let history = open(&path);
        history.record(entry("x", 5));
        assert!(stored(&history).unwrap_err().contains(why));
        assert_eq!((peaks(&history, "x"), fs::read(&path).unwrap()), (vec![5], before));
    }
}

#[test]
fn the_store_is_bounded_and_a_busy_package_does_not_push_out_a_rare_one() {
    let mut database = Database::open(None).unwrap();
    let rare =
        |outcome| Entry { sample: Sample { outcome, ..Sample::default() }, ..entry("rare", 1) };
    database.add(&[entry("rare", 1), rare(Outcome::OutOfMemory)]).unwrap();
    database.add(&vec![rare(Outcome::NeverStarted); 9]).unwrap();
    database.add(&vec![entry("busy", 2); MAX_ENTRIES]).unwrap();
    let kept = database.page(12, 12).unwrap().into_iter().map(|it| it.sample.outcome);
    assert_eq!(Vec::from_iter(kept), [Outcome::OutOfMemory, Outcome::Succeeded]);
    let mut count = 0;
    database.for_each(|_| count += 1).unwrap();
    assert_eq!(count, MAX_ENTRIES - MAX_ENTRIES / 10);
}

#[test]
fn the_copy_in_memory_is_bounded() {
    let mut recent = Recent::default();
    (0..=MAX_ENTRIES as u64).for_each(|number| recent.add(&entry(&number.to_string(), number)));
    let knows = |package: &str| !recent.samples(&Key::new("nix", 0, package)).is_empty();
    assert_eq!((knows("0"), knows("49999")), (false, true));
}
