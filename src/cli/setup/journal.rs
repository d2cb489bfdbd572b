//! What `setup` has changed, so that `--undo` can restore it. Each change is noted before it is made.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::host::{self, AtPath};

const VERSION: u32 = 1;
const DIRECTORY: &str = "/var/lib/buildgovernor/setup";

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Journal {
    version: u32,
    /// Files that were written, each with a copy of what was there, if anything was.
    pub files: BTreeMap<PathBuf, Option<PathBuf>>,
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

fn path() -> PathBuf {
    Path::new(DIRECTORY).join("journal.json")
}

impl Journal {
    pub fn load() -> Result<Self> {
        match fs::read(path()) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            bytes => Self::parse(&bytes.at(&path())?).with_context(|| {
                format!("cannot use {}; move it away to start afresh", path().display())
            }),
        }
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let journal: Self = serde_json::from_slice(bytes)?;
        ensure!(
            journal.version == VERSION,
            "it has format {}, and this program reads {VERSION}",
            journal.version
        );
        Ok(journal)
    }

    pub fn is_empty(&self) -> bool {
        *self == Self { version: self.version, ..Self::default() }
    }

    pub fn note(&mut self, change: impl FnOnce(&mut Self)) -> Result<()> {
        change(self);
        self.version = VERSION;
        host::make_directory(Path::new(DIRECTORY), 0o755).at(Path::new(DIRECTORY))?;
        Ok(host::replace_file(&path(), &serde_json::to_vec_pretty(self)?, 0o644).at(&path())?)
    }

    pub fn next_backup(&self) -> PathBuf {
        Path::new(DIRECTORY).join(format!("original-{}", self.files.len()))
    }

    pub fn discard(self) -> Result<()> {
        let directory = Path::new(DIRECTORY);
        fs::remove_dir_all(directory).at(directory)?;
        // It stays if anything else is kept there.
        let _ = directory.parent().map(fs::remove_dir);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_whole() {
        let stored = include_bytes!("../../../tests/data/setup-1/journal.json");
        let journal = Journal::parse(stored).unwrap();
        assert_eq!(
            serde_json::to_value(journal).unwrap(),
            serde_json::from_slice::<serde_json::Value>(stored).unwrap()
        );
        assert!(Journal::parse(br#"{"version": 2}"#).is_err());
    }
}
