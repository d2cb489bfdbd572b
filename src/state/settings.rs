//! What an agent runs with, and the copy of its last good configuration.
//!
//! A reload that is refused leaves the old configuration in force. The copy makes that hold through
//! a restart and a reboot too, so that a typo never takes the agent down days later.

use std::path::{Path, PathBuf};
use std::{fs, io};

use governor::config::{Config, ConfigError};
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::{Paths, paths};
use crate::config_file::{self, ConfigWatch, Loaded, Texts};
use crate::host::durable;

const COPY_VERSION: u32 = 1;
const COPY_FILE: &str = "last-good-config.json";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Its gate and builds outlive it.
    Standing,
    /// It lasts as long as one command, and leaves nothing behind.
    Private { gate: PrivateGate, command_pid: u32 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PrivateGate {
    /// The agent has a mount namespace of its own for it.
    Wanted,
    Impossible,
    Unneeded,
}

/// In addition to those in the configuration.
#[derive(Clone, Debug, Default)]
pub struct ExtraUsers {
    pub daemons: Vec<String>,
    pub acquirers: Vec<String>,
}

#[derive(Clone)]
pub struct Settings {
    /// As the file has it.
    pub config: Config,
    texts: Texts,
    /// As named on the command line.
    config_path: Option<PathBuf>,
    /// Why `config` is not what the file has now.
    refusal: Option<ConfigError>,
    users: ExtraUsers,
    pub paths: Paths,
    pub mode: Mode,
}

#[derive(Serialize, Deserialize)]
struct ConfigCopy {
    version: u32,
    path: PathBuf,
    #[serde(flatten)]
    texts: Texts,
    /// Those that were named on the command line.
    daemon_users: Vec<String>,
}

impl Settings {
    pub fn new(config_path: Option<PathBuf>, users: ExtraUsers, paths: Paths, mode: Mode) -> Self {
        let (config, texts, refusal) = Default::default();
        Self { config, texts, config_path, refusal, users, paths, mode }
    }

    /// Fails only if the file is bad and has never been good.
    pub async fn load(&mut self, watch: &mut ConfigWatch) -> Result<(), ConfigError> {
        let mut copies = copy_files(&self.paths).filter_map(|file| ConfigCopy::read(&file));
        let copy = copies.find(|copy| copy.path == self.config_file());
        let good = copy.and_then(|copy| Some((copy.parse()?, copy.texts)));
        let first = watch.first(good.as_ref().map(|(_, texts)| texts)).await;
        if let Err(refusal) = self.take_config(first) {
            (self.config, self.texts) = good.ok_or(refusal)?;
        }
        Ok(())
    }

    pub fn config(&self) -> Config {
        let mut config = self.config.clone();
        config.daemon_users.extend_from_slice(&self.users.daemons);
        config.acquire_users.extend_from_slice(&self.users.acquirers);
        config
    }

    fn config_file(&self) -> PathBuf {
        let path = config_file::path(self.config_path.as_deref());
        std::path::absolute(path).unwrap_or(path.to_owned())
    }

    /// Puts the file in force, if it is good.
    pub fn take_config(&mut self, loaded: Loaded) -> Result<(), ConfigError> {
        self.refusal = loaded.as_ref().err().cloned();
        (self.config, self.texts) = loaded?;
        Ok(())
    }

    /// For the agent that has the lock on the state.
    pub fn keep_copy(&self) {
        let (path, texts) = (self.config_file(), self.texts.clone());
        let daemon_users = self.users.daemons.clone();
        let copy = ConfigCopy { version: COPY_VERSION, path, texts, daemon_users };
        for file in copy_files(&self.paths).filter(|_| self.mode == Mode::Standing) {
            if let Err(error) = copy.write(&file) {
                warn!("cannot keep a copy of the configuration in {}: {error}", file.display());
            }
        }
    }

    pub fn problem(&self) -> Option<String> {
        let refusal = self.refusal.as_ref()?;
        Some(format!("{refusal}; the last good configuration stays in force"))
    }
}

/// That of the standing agent that ran last.
pub fn last_config(paths: &Paths) -> Option<Config> {
    let copy = copy_files(paths).find_map(|file| ConfigCopy::read(&file))?;
    let mut config = copy.parse()?;
    config.daemon_users.extend(copy.daemon_users);
    Some(config)
}

pub fn remove_lasting_copy() {
    paths::lasting_directory().inspect(|it| drop(fs::remove_file(it.join(COPY_FILE))));
}

/// There are two copies. The one in /run can be written when the disk is full, and the other
/// outlives the boot.
fn copy_files(paths: &Paths) -> impl Iterator<Item = PathBuf> + use<> {
    let directories = [Some(paths.state()), paths::lasting_directory()];
    directories.into_iter().flatten().map(|directory| directory.join(COPY_FILE))
}

impl ConfigCopy {
    fn read(file: &Path) -> Option<Self> {
        let copy: Self = serde_json::from_slice(&fs::read(file).ok()?).ok()?;
        (copy.version == COPY_VERSION).then_some(copy)
    }

    fn parse(&self) -> Option<Config> {
        self.texts.parse(&self.path).ok()
    }

    fn write(&self, file: &Path) -> io::Result<()> {
        let bytes: Vec<u8> = serde_json::to_vec(self)?;
        if fs::read(file).is_ok_and(|stored| stored == bytes) {
            return Ok(());
        }
        file.parent().map(|directory| durable::make_directory(directory, 0o755)).transpose()?;
        durable::replace_file(file, &bytes, 0o600, None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_opens_with_fragments_and_without() {
        for (more, offer) in
            [("", "mem:1"), (r#", "fragments": [["a.toml", "features = 'mem:2'"]]"#, "mem:2")]
        {
            let stored = format!(
                r#"{{"version": 1, "path": "/c.toml", "text": "features = 'mem:1'", "daemon_users": []{more}}}"#
            );
            let copy: ConfigCopy = serde_json::from_str(&stored).unwrap();
            assert_eq!(copy.parse().unwrap().features.to_string(), offer);
        }
    }
}
