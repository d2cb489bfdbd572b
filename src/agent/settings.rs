//! What an agent runs with, and the copy of its last good configuration.
//!
//! A reload that is refused leaves the old configuration in force. The copy makes that hold through
//! a restart and a reboot too, so that a typo never takes the agent down days later.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use governor::config::{self, Config, ConfigError};
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::{Mode, Paths, paths};
use crate::config_file::{ConfigWatch, Loaded};
use crate::host::durable;

const COPY_VERSION: u32 = 1;
const COPY_FILE: &str = "last-good-config.json";

#[derive(Clone, Debug, Default)]
pub struct ExtraUsers {
    pub daemons: Vec<String>,
    pub acquirers: Vec<String>,
}

pub struct Settings {
    pub config: Config,
    config_text: String,
    /// As named on the command line.
    config_path: Option<PathBuf>,
    /// Why `config` is not what the file has now.
    pub(super) refusal: Option<ConfigError>,
    /// In addition to those in the configuration.
    pub users: ExtraUsers,
    pub paths: Paths,
    pub mode: Mode,
}

#[derive(Serialize, Deserialize)]
struct ConfigCopy {
    version: u32,
    path: PathBuf,
    text: String,
    /// Those that were named on the command line.
    daemon_users: Vec<String>,
}

impl Settings {
    pub fn new(
        config: Config,
        config_path: Option<PathBuf>,
        users: ExtraUsers,
        paths: Paths,
        mode: Mode,
    ) -> Self {
        Self { config, config_text: String::new(), config_path, refusal: None, users, paths, mode }
    }

    /// Fails only if the file is bad and has never been good.
    pub async fn standing(
        config_path: Option<PathBuf>,
        users: ExtraUsers,
        paths: Paths,
        watch: &mut ConfigWatch,
    ) -> Result<Self, ConfigError> {
        let mut settings = Self::new(Config::default(), config_path, users, paths, Mode::Standing);
        let mut copies = copy_files(&settings.paths).filter_map(|file| ConfigCopy::read(&file));
        let copy = copies.find(|copy| copy.path == settings.config_file());
        let good = copy.and_then(|copy| Some((copy.parse()?, copy.text)));
        let first = watch.first(good.as_ref().map(|(_, text)| text.as_str())).await;
        if let Err(refusal) = settings.take_config(first) {
            (settings.config, settings.config_text) = good.ok_or(refusal.clone())?;
            settings.refusal = Some(refusal);
        }
        Ok(settings)
    }

    pub(super) fn config_file(&self) -> PathBuf {
        let path: &Path = self.config_path.as_deref().unwrap_or(Path::new(config::DEFAULT_PATH));
        std::path::absolute(path).unwrap_or(path.to_owned())
    }

    /// Puts the file in force, if it is good.
    pub(super) fn take_config(&mut self, loaded: Loaded) -> Result<(), ConfigError> {
        (self.config, self.config_text) = loaded?;
        self.refusal = None;
        Ok(())
    }

    /// For the agent that has the lock on the state.
    pub(super) fn keep_copy(&self) {
        let (path, text) = (self.config_file(), self.config_text.clone());
        let daemon_users = self.users.daemons.clone();
        let copy = ConfigCopy { version: COPY_VERSION, path, text, daemon_users };
        for file in copy_files(&self.paths).filter(|_| self.mode == Mode::Standing) {
            if let Err(error) = copy.write(&file) {
                warn!("cannot keep a copy of the configuration in {}: {error}", file.display());
            }
        }
    }

    pub(super) fn problem(&self) -> Option<String> {
        let refusal = self.refusal.as_ref()?;
        Some(format!("{refusal}; the last good configuration stays in force"))
    }
}

/// That of the standing agent that ran last.
pub(super) fn last_config(paths: &Paths) -> Option<Config> {
    let copy = copy_files(paths).find_map(|file| ConfigCopy::read(&file))?;
    let mut config = copy.parse()?;
    config.daemon_users.extend(copy.daemon_users);
    Some(config)
}

pub(super) fn remove_lasting_copy() {
    paths::lasting_directory().inspect(|it| drop(fs::remove_file(it.join(COPY_FILE))));
}

/// The second outlives the boot, and the first is there even if the disk is full.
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
        Config::parse(&self.path, self.text.as_bytes()).ok()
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
