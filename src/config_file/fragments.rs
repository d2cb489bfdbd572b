//! The folder of fragments: `config.d` for `config.toml`.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

const MOST_FRAGMENTS: usize = 1000;

#[derive(Default)]
pub struct Folder {
    /// In the order of their names' bytes, which no locale changes.
    pub fragments: Vec<PathBuf>,
    /// Whatever else is there, such as editors' and package managers' copies.
    pub ignored: Vec<PathBuf>,
}

impl Folder {
    pub fn beside(file: &Path) -> PathBuf {
        file.with_extension("d")
    }

    /// One that does not exist is empty.
    pub fn list(file: &Path) -> io::Result<Self> {
        let is_absent = |error: &io::Error| {
            [ErrorKind::NotFound, ErrorKind::NotADirectory].contains(&error.kind())
        };
        let entries = match Self::beside(file).read_dir() {
            Err(error) if is_absent(&error) => return Ok(Self::default()),
            outcome => outcome?,
        };
        let mut paths: Vec<PathBuf> =
            entries.map(|it| Ok(it?.path())).collect::<io::Result<_>>()?;
        paths.sort();
        let (fragments, ignored): (Vec<PathBuf>, _) =
            paths.into_iter().partition(|it| is_fragment(it));
        if fragments.len() > MOST_FRAGMENTS {
            let problem = format!("it has more than {MOST_FRAGMENTS} fragments; join some");
            return Err(io::Error::other(problem));
        }
        Ok(Self { fragments, ignored })
    }
}

/// Emacs's lock on `a.toml` is `.#a.toml`.
fn is_fragment(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    !name.starts_with('.') && name.to_ascii_lowercase().ends_with(".toml")
}
