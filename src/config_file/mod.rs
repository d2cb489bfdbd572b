//! Reading the configuration file.

mod watch;

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use governor::config::{Config, ConfigError, DEFAULT_PATH};

pub use watch::ConfigWatch;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// A configuration with its text, or why it is refused.
pub type Loaded = Result<(Config, String), ConfigError>;

/// Takes the file as it is now. A named file must exist, and the default one need not.
pub fn load(named: Option<&Path>) -> Result<Config, ConfigError> {
    parse(named, open(path(named)).and_then(read_bounded)).map(|(config, _)| config)
}

pub fn path(named: Option<&Path>) -> &Path {
    named.unwrap_or(Path::new(DEFAULT_PATH))
}

fn parse(named: Option<&Path>, contents: io::Result<Vec<u8>>) -> Loaded {
    let path = path(named);
    match contents {
        Ok(bytes) => Ok((Config::parse(path, &bytes)?, String::from_utf8_lossy(&bytes).into())),
        Err(error) if named.is_none() && error.kind() == io::ErrorKind::NotFound => {
            Ok((Config::default(), String::new()))
        }
        Err(error) => Err(ConfigError::of_whole_file(path, format!("cannot read it: {error}"))),
    }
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
