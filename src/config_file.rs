//! Reading the configuration file.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use governor::config::{Config, ConfigError, DEFAULT_PATH};

const MAX_FILE_BYTES: u64 = 1 << 20;

/// A named file must exist. Without a name, the default file is read if there is one.
pub fn load(named: Option<&Path>) -> Result<Config, ConfigError> {
    load_with_text(named).map(|(config, _)| config)
}

pub fn load_with_text(named: Option<&Path>) -> Result<(Config, String), ConfigError> {
    let path = named.unwrap_or(Path::new(DEFAULT_PATH));
    match read_bounded(path) {
        Ok(bytes) => Ok((Config::parse(path, &bytes)?, String::from_utf8_lossy(&bytes).into())),
        Err(error) if named.is_none() && error.kind() == io::ErrorKind::NotFound => {
            Ok((Config::default(), String::new()))
        }
        Err(error) => Err(ConfigError::of_whole_file(path, format!("cannot read it: {error}"))),
    }
}

/// Where `disk` is measured. Recent versions of Nix no longer build in /tmp.
pub fn build_directory(config: &Config) -> &Path {
    let of_nix = Some(Path::new("/nix/var/nix/builds")).filter(|directory| directory.is_dir());
    config.build_directory.as_deref().or(of_nix).unwrap_or(Path::new("/tmp"))
}

fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    // Opening does not wait, so a FIFO that nobody writes to cannot hang a reload.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::empty())?;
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
