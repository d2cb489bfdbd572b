//! Getting Debian's sources, and a fresh copy of one to build in.

use std::collections::BTreeMap;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::catalogue::{Package, TOOLS};

/// A hash of each program, library and object file.
pub type Outputs = BTreeMap<PathBuf, u64>;

/// It is the same in every run, since debugging information has it.
pub fn directory() -> PathBuf {
    std::env::temp_dir().join("buildgovernor-packages")
}

fn shell(script: &str) {
    let status = Command::new("sh").args(["-ec", script]).current_dir(directory()).status();
    assert!(status.unwrap().success(), "{script}");
}

pub fn install_tools() {
    fs::create_dir_all(directory()).unwrap();
    shell(&format!("{}/scripts/apt-install {TOOLS}", env!("CARGO_MANIFEST_DIR")));
}

impl Package {
    pub fn fetch(&self) {
        shell(&format!("{}/scripts/debian-source {} .", env!("CARGO_MANIFEST_DIR"), self.name));
    }

    pub fn unpack(&self) {
        shell(&format!("rm -rf {0} {0}.log; cp -a source/{0} {0}", self.name));
    }

    /// `launcher` is put before its shell.
    pub fn command(&self, launcher: &[String], jobs: &str, ninja_jobs: &str) -> Command {
        let words =
            Vec::from_iter(launcher.iter().map(String::as_str).chain(["sh", "-ec", self.script]));
        let log = fs::File::create(directory().join(format!("{}.log", self.name))).unwrap();
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).current_dir(directory().join(self.name));
        let is_cargos = |name: &String| name.starts_with("CARGO_") && name != "CARGO_HOME";
        for name in std::env::vars().map(|(name, _)| name).filter(is_cargos) {
            command.env_remove(name);
        }
        command.env_remove("MAKEFLAGS").env_remove("LD_LIBRARY_PATH");
        command.env("J", jobs).env("NINJA_J", ninja_jobs).env("SOURCE_DATE_EPOCH", "1");
        command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        command
    }

    pub fn outputs(&self) -> Outputs {
        let mut outputs = Outputs::new();
        add_outputs(&directory().join(self.name), &mut outputs);
        outputs
    }
}

fn add_outputs(path: &Path, outputs: &mut Outputs) {
    if path.is_symlink() {
    } else if let Ok(entries) = fs::read_dir(path) {
        entries.for_each(|entry| add_outputs(&entry.unwrap().path(), outputs));
    } else {
        let (bytes, mut hasher) = (fs::read(path).unwrap(), DefaultHasher::new());
        if bytes.starts_with(b"\x7fELF") || bytes.starts_with(b"!<arch>") {
            bytes.hash(&mut hasher);
            outputs.insert(path.to_owned(), hasher.finish());
        }
    }
}
