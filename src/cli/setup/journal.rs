//! What `setup` has changed, so that `--undo` can restore it. Each change is saved before it is made.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::host::{AtPath, durable};

const VERSION: u32 = 2;
const FILE: &str = "journal.json";
/// How long after the journal was saved a file of format 1 may have been written.
const WRITE_DELAY_NS: i128 = 100_000_000;

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Journal {
    #[serde(skip)]
    directory: PathBuf,
    version: u32,
    /// Files that were written, each with a copy of what was there, if anything was.
    pub files: BTreeMap<PathBuf, Option<PathBuf>>,
    /// Digests of what those files were given, newest last. Any other contents are a person's.
    written: BTreeMap<PathBuf, Vec<String>>,
    /// Text that was added to the end of a file of the user's.
    pub appended: BTreeMap<PathBuf, Appendix>,
    /// Parents first.
    pub directories: Vec<PathBuf>,
    pub groups: Vec<String>,
    pub users: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Appendix {
    pub text: String,
    pub created_file: bool,
}

/// FNV-1a, which is the same in every version. It has only to notice an edit.
fn digest(contents: &[u8]) -> String {
    let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    format!("{:016x}", contents.iter().fold(0xcbf2_9ce4_8422_2325, step))
}

fn changed_ns(path: &Path) -> Option<i128> {
    let file = path.symlink_metadata().ok()?;
    Some(i128::from(file.ctime()) * 1_000_000_000 + i128::from(file.ctime_nsec()))
}

impl Journal {
    pub fn load(directory: &Path) -> Result<Self> {
        let path = directory.join(FILE);
        let mut journal = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Self::default(),
            bytes => Self::parse(&bytes.at(&path)?).with_context(|| {
                format!("cannot use {}; move it away to start afresh", path.display())
            })?,
        };
        journal.directory = directory.to_owned();
        if journal.version == 1 {
            journal.add_digests();
        }
        Ok(journal)
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let journal @ Self { version, .. } = serde_json::from_slice(bytes)?;
        let is_known = (1..=VERSION).contains(&version);
        ensure!(is_known, "it has format {version}, and this program reads up to {VERSION}");
        Ok(journal)
    }

    /// Format 1 had no digests. It was saved just before each write, so a file that has not changed
    /// since then is ours.
    fn add_digests(&mut self) {
        let Some(saved) = changed_ns(&self.directory.join(FILE)) else { return };
        let is_ours = |path: &Path| changed_ns(path).is_some_and(|it| it <= saved + WRITE_DELAY_NS);
        let entry = |path: &PathBuf| Some((path.clone(), vec![digest(&fs::read(path).ok()?)]));
        self.written = self.files.keys().filter(|path| is_ours(path)).filter_map(entry).collect();
    }

    pub fn is_empty(&self) -> bool {
        *self
            == Self { directory: self.directory.clone(), version: self.version, ..Self::default() }
    }

    pub fn save(&mut self) -> Result<()> {
        self.version = VERSION;
        durable::make_directory(&self.directory, 0o755).at(&self.directory)?;
        let (path, json) = (self.directory.join(FILE), serde_json::to_vec_pretty(self)?);
        Ok(durable::replace_file(&path, &json, 0o644, None).at(&path)?)
    }

    /// Notes the digest of `contents`. That of `before` is kept too, since the write may be cut
    /// short.
    pub fn will_write(&mut self, path: &Path, before: Option<&[u8]>, contents: &[u8]) {
        let before = before.map(digest);
        let digests = self.written.entry(path.to_owned()).or_default();
        digests.retain(|known| Some(known) == before.as_ref());
        digests.push(digest(contents));
    }

    pub fn forget(&mut self, path: &Path) -> Result<()> {
        self.files.remove(path);
        self.written.remove(path);
        self.save()
    }

    /// Whether we wrote these contents, or have a copy of them.
    pub fn knows(&self, path: &Path, contents: &[u8]) -> bool {
        let backup = self.files.get(path).and_then(Option::as_ref);
        self.written.get(path).is_some_and(|digests| digests.contains(&digest(contents)))
            || backup.is_some_and(|backup| fs::read(backup).is_ok_and(|copy| copy == contents))
    }

    pub fn last_wrote(&self, path: &Path, contents: &[u8]) -> bool {
        self.written.get(path).and_then(|digests| digests.last()) == Some(&digest(contents))
    }

    /// Returns a name that nothing has yet.
    pub fn next_backup(&self) -> Result<PathBuf> {
        durable::make_directory(&self.directory, 0o755).at(&self.directory)?;
        let mut names = (0u32..).map(|number| self.directory.join(format!("original-{number}")));
        names.find(|name| !name.exists()).context("no name is free")
    }

    /// A directory stays if anything else is kept there, such as the copies of a journal that was moved away.
    pub fn discard(self) -> Result<()> {
        let path = self.directory.join(FILE);
        durable::remove_file(&path).at(&path)?;
        let _ = self.directory.ancestors().take(2).try_for_each(fs::remove_dir);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn each_format_opens_whole() {
        let first = include_str!("../../../tests/data/setup-1/journal.json");
        for stored in [first, include_str!("../../../tests/data/setup-2/journal.json")] {
            let mut expected: Value = serde_json::from_str(stored).unwrap();
            expected.as_object_mut().unwrap().entry("written").or_insert(json!({}));
            assert_eq!(json!(Journal::parse(stored.as_bytes()).unwrap()), expected);
        }
        assert!(Journal::parse(br#"{"version": 3}"#).is_err());
        assert_eq!(digest(b"foobar"), "85944171f73967e8");
    }

    #[test]
    fn format_1_tells_our_files_from_edited_ones() {
        let directory = tempfile::tempdir().unwrap();
        let [stored, ours, edited] = [FILE, "ours", "edited"].map(|it| directory.path().join(it));
        let files = BTreeMap::from([(&ours, ()), (&edited, ())]);
        fs::write(&ours, "text").unwrap();
        fs::write(&stored, json!({"version": 1, "files": files}).to_string()).unwrap();
        while changed_ns(&edited) <= changed_ns(&stored).map(|saved| saved + WRITE_DELAY_NS) {
            fs::write(&edited, "text").unwrap();
        }
        // The second time, the journal is newer than both.
        for version in [1, VERSION] {
            let mut journal = Journal::load(directory.path()).unwrap();
            assert_eq!((journal.version, journal.files.len()), (version, 2));
            assert!(journal.knows(&ours, b"text") && !journal.knows(&edited, b"text"));
            journal.save().unwrap();
        }
    }
}
