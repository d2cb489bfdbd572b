//! What a derivation asks for, read from the stopped builder. A remote build has no .drv here, so
//! the process is the only source that always exists.

use std::fs::File;
use std::io::{BufReader, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use governor::text::label;
use serde::Deserialize;

use super::properties;
use crate::host::Process;

const FEATURES: &str = "requiredSystemFeatures";
const MAX_ATTRIBUTES_BYTES: u64 = 64 << 20;
const MAX_LIST_BYTES: u64 = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Daemon {
    Nix,
    Guix,
}

#[derive(Debug, PartialEq)]
pub struct Declaration {
    pub daemon: Daemon,
    pub lists: Vec<String>,
    pub is_download: bool,
    pub prefers_local_build: bool,
}

impl Declaration {
    pub fn read(process: &Process) -> Result<Self> {
        Self::from_environment(&process.read("environ")?, &process.proc_path("cwd"))
    }

    fn from_environment(environment: &[u8], directory: &Path) -> Result<Self> {
        let text =
            |name: &str| Some(String::from_utf8_lossy(variable(environment, name)?.1).into_owned());
        let mut lists: Vec<String> = text(FEATURES).into_iter().collect();
        let is_set = |name: &str| text(name).as_deref() == Some("1");
        let mut prefers_local_build = is_set("preferLocalBuild");
        if let Some(path) = text("NIX_ATTRS_JSON_FILE") {
            #[derive(Deserialize)]
            struct Attributes {
                #[serde(rename = "requiredSystemFeatures")]
                features: Option<Vec<String>>,
                #[serde(rename = "preferLocalBuild")]
                prefers_local_build: Option<bool>,
            }
            let file = BufReader::new(open_in(directory, &path, MAX_ATTRIBUTES_BYTES)?);
            let attributes: Attributes = serde_json::from_reader(file)
                .context("its structured attributes cannot be read")?;
            prefers_local_build = attributes.prefers_local_build == Some(true);
            lists.extend(attributes.features.unwrap_or_default());
        } else if let Some(path) = text(&format!("{FEATURES}Path")) {
            let mut list = String::new();
            open_in(directory, &path, MAX_LIST_BYTES)?.read_to_string(&mut list)?;
            lists.push(list);
        }
        if let Some(alist) = text("guix properties") {
            lists.extend(properties::needs(&alist)?);
        }
        let is_guix = text("NIX_STORE").as_deref() == Some("/gnu/store");
        let daemon = if is_guix { Daemon::Guix } else { Daemon::Nix };
        Ok(Self { daemon, lists, is_download: is_set("NIX_OUTPUT_CHECKED"), prefers_local_build })
    }
}

/// The derivation chooses `path`, so only a plain file directly in the build directory is opened.
fn open_in(directory: &Path, path: &str, max_bytes: u64) -> Result<impl Read + use<>> {
    let cannot = || format!("cannot read {} in its build directory", label(path));
    let name = Path::new(path).file_name().with_context(cannot)?;
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;
    let opened = File::options().read(true).custom_flags(flags).open(directory.join(name));
    let file = opened.with_context(cannot)?;
    let (found, max_kib) = (file.metadata()?, max_bytes >> 10);
    let is_plain = found.is_file() && found.len() <= max_bytes;
    ensure!(is_plain, "{} is not a plain file of at most {max_kib} KiB", label(path));
    Ok(file.take(max_bytes))
}

/// The value, and its offset in the block.
fn variable<'a>(environment: &'a [u8], name: &str) -> Option<(usize, &'a [u8])> {
    let mut offset: usize = 0;
    environment.split(|byte| *byte == 0).find_map(|entry| {
        offset += entry.len() + 1;
        let value = entry.strip_prefix(name.as_bytes())?.strip_prefix(b"=")?;
        Some((offset - 1 - value.len(), value))
    })
}

/// Rewrites `NIX_BUILD_CORES` in the memory of a builder that has not started.
pub fn lower_build_cores(process: &Process, cores: u64) -> Result<()> {
    let Some((offset, replacement)) = cores_patch(&process.read("environ")?, cores) else {
        return Ok(());
    };
    let memory = File::options().write(true).open(process.proc_path("mem"))?;
    let start =
        process.stat()?.env_start.context("the kernel does not say where its environment is")?;
    Ok(memory.write_all_at(&replacement, start + offset as u64)?)
}

/// 0 means every core. It stays if the number is too long for its place, and tools then count
/// the cores that they see.
fn cores_patch(environment: &[u8], cores: u64) -> Option<(usize, Vec<u8>)> {
    let (offset, old) = variable(environment, "NIX_BUILD_CORES")?;
    let stated: u64 = std::str::from_utf8(old).ok()?.parse().ok()?;
    let mut new = cores.to_string().into_bytes();
    if (1..=cores).contains(&stated) || new.len() > old.len() {
        return None;
    }
    new.resize(old.len(), 0);
    Some((offset, new))
}

/// Both daemons keep a sandbox's root in `HASH-NAME.drv.chroot`.
pub(super) fn derivation_name(mount_point: &Path) -> Option<String> {
    let derivation =
        mount_point.iter().find_map(|part| part.to_str()?.strip_suffix(".drv.chroot"))?;
    Some(label(derivation.split_once('-')?.1))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lists(environment: &str, directory: &Path) -> Result<Vec<String>> {
        Ok(Declaration::from_environment(environment.replace('|', "\0").as_bytes(), directory)?
            .lists)
    }

    #[test]
    fn features_are_found_wherever_the_daemon_puts_them() {
        let directory = tempfile::tempdir().unwrap();
        let directory = directory.path();
        std::fs::write(
            directory.join(".attrs.json"),
            r#"{"a":[{}],"requiredSystemFeatures":["mem:2"]}"#,
        )
        .unwrap();
        std::fs::write(directory.join(".attr-1"), "mem:3").unwrap();
        assert_eq!(
            lists("a=b|requiredSystemFeatures=mem:1 kvm|", directory).unwrap(),
            ["mem:1 kvm"]
        );
        assert_eq!(lists("NIX_ATTRS_JSON_FILE=/build/.attrs.json|", directory).unwrap(), ["mem:2"]);
        assert_eq!(
            lists("requiredSystemFeaturesPath=/build/.attr-1|", directory).unwrap(),
            ["mem:3"]
        );
        assert_eq!(
            lists("guix properties=((buildgovernor . \"mem=4\"))|", directory).unwrap(),
            ["mem=4"]
        );
        assert_eq!(lists("myrequiredSystemFeatures=mem:1|", directory).unwrap(), [""; 0]);
    }

    #[test]
    fn a_derivation_cannot_make_us_read_another_file_or_wait() {
        let directory = tempfile::tempdir().unwrap();
        let directory = directory.path();
        std::os::unix::fs::symlink("/proc/version", directory.join("link")).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, directory.join("fifo"), rustix::fs::Mode::RUSR)
            .unwrap();
        File::create(directory.join("huge")).unwrap().set_len(1 << 30).unwrap();
        for path in ["/proc/version", "..", "link", "fifo", "huge"] {
            assert!(
                lists(&format!("requiredSystemFeaturesPath={path}|"), directory).is_err(),
                "{path}"
            );
        }
    }

    #[test]
    fn cores_are_lowered_in_place_and_never_raised() {
        let patch = |stated: &str, cores| {
            cores_patch(format!("A=1\0NIX_BUILD_CORES={stated}\0B=2\0").as_bytes(), cores)
        };
        assert_eq!(patch("64", 2), Some((20, b"2\0".to_vec())));
        assert_eq!(patch("0", 4), Some((20, b"4".to_vec())));
        assert_eq!([patch("2", 4), patch("0", 16), patch("many", 1)], [None, None, None]);
    }

    #[test]
    fn the_root_names_the_derivation() {
        let name = |path| derivation_name(Path::new(path));
        assert_eq!(name("/nix/store/0abc-llvm-19.1.drv.chroot/root/dev").unwrap(), "llvm-19.1");
        assert_eq!(name("/nix/store/0abc-llvm-19.1"), None);
    }

    #[test]
    fn fuzz_declaration() {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join("list"), "mem:1").unwrap();
        let example = b"requiredSystemFeatures=mem:1\0NIX_BUILD_CORES=16\0requiredSystemFeaturesPath=/b/list\0\
        guix properties=((a #\\( #{x )}# \"\\\"\") (buildgovernor . \"mem=4\"))\0";
        governor::fuzz::bytes(&[example], |environment| {
            if let Some((offset, patch)) = cores_patch(environment, 2) {
                assert!(
                    !environment[offset..offset + patch.len()].contains(&0),
                    "it stays in its variable"
                );
            }
            governor::fuzz::accepted(Declaration::from_environment(environment, directory.path()))
        });
        governor::fuzz::bytes(
            &[br#"{"a":[{}],"requiredSystemFeatures":["mem:2"]}"#],
            |attributes| {
                std::fs::write(directory.path().join("a"), attributes).unwrap();
                governor::fuzz::accepted(lists("NIX_ATTRS_JSON_FILE=a|", directory.path()))
            },
        );
    }
}
