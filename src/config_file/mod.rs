//! Reading the configuration file and its fragments.

mod fragments;
mod watch;

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use governor::config::{Config, ConfigError, DEFAULT_PATH};
use serde::{Deserialize, Serialize};

pub use fragments::Folder;
pub use watch::ConfigWatch;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// A configuration with its text, or why it is refused.
pub type Loaded = Result<(Config, Texts), ConfigError>;

/// What a configuration was made from.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Texts {
    /// Empty if there is no file.
    text: String,
    /// By name, in order.
    #[serde(default)]
    fragments: Vec<(String, String)>,
}

/// The bytes of the file, and then of each fragment.
type Contents = Vec<(PathBuf, Vec<u8>)>;

/// What could not be read, and why.
struct Unreadable(PathBuf, io::Error);

/// Takes them as they are now. A named file must exist, and the default one need not.
pub fn load(named: Option<&Path>) -> Result<Config, ConfigError> {
    let contents = read_all(path(named), named.is_none(), |it| open(it).and_then(read_bounded));
    parse(contents).map(|(config, _)| config)
}

pub fn path(named: Option<&Path>) -> &Path {
    named.unwrap_or(Path::new(DEFAULT_PATH))
}

impl Texts {
    pub fn parse(&self, file: &Path) -> Result<Config, ConfigError> {
        let parts = self.with_paths(file);
        Config::merge(parts.iter().map(|(path, text)| (path.as_path(), text.as_bytes())))
    }

    fn with_paths(&self, file: &Path) -> Vec<(PathBuf, &String)> {
        let folder = Folder::beside(file);
        let fragments = self.fragments.iter().map(|(name, text)| (folder.join(name), text));
        [(file.to_owned(), &self.text)].into_iter().chain(fragments).collect()
    }
}

fn read_all(
    file: &Path,
    may_be_absent: bool,
    read: impl Fn(&Path) -> io::Result<Vec<u8>>,
) -> Result<Contents, Unreadable> {
    let own = match read(file) {
        Err(error) if may_be_absent && error.kind() == io::ErrorKind::NotFound => Vec::new(),
        outcome => outcome.map_err(|error| Unreadable(file.to_owned(), error))?,
    };
    let folder = Folder::list(file).map_err(|error| Unreadable(Folder::beside(file), error))?;
    let fragments = folder.fragments.into_iter().map(|path| match read(&path) {
        Ok(bytes) => Ok((path, bytes)),
        Err(error) => Err(Unreadable(path, error)),
    });
    [Ok((file.to_owned(), own))].into_iter().chain(fragments).collect()
}

fn parse(contents: Result<Contents, Unreadable>) -> Loaded {
    let contents = contents.map_err(|Unreadable(path, error)| {
        ConfigError::of_whole_file(&path, format!("cannot read it: {error}"))
    })?;
    let config = Config::merge(contents.iter().map(|(path, bytes)| (&**path, &**bytes)))?;
    let mut texts = contents.iter().map(|(path, bytes)| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        (name.into_owned(), String::from_utf8_lossy(bytes).into_owned())
    });
    let (_, text) = texts.next().unwrap_or_default();
    Ok((config, Texts { text, fragments: texts.collect() }))
}

/// Does not wait, so a FIFO that nobody writes to cannot hang a reload.
fn open(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::empty())?;
    Ok(file)
}

fn read_bounded(file: File) -> io::Result<Vec<u8>> {
    let mut bytes: Vec<u8> = Vec::new();
    file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other("it is larger than the limit of 1 MiB"));
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_endless_file_is_refused() {
        let error = super::load(Some("/dev/zero".as_ref())).unwrap_err();
        assert!(error.to_string().contains("limit of 1 MiB"), "{error}");
    }
}
