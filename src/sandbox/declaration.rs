//! What a derivation asks for, read from the stopped builder. A remote build has no .drv here, so
//! the process is the only source that always exists.

use std::fs::File;
use std::io::{BufReader, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use governor::history::Role;
use governor::text::label;
use governor::{Declaration, Source};

use super::attributes::Attributes;
use super::properties;
use crate::host::{Process, variable};

const FEATURES: &str = "requiredSystemFeatures";
const MAX_ATTRIBUTES_BYTES: u64 = 64 << 20;
const MAX_LIST_BYTES: u64 = 64 << 10;

/// It leaves out who has asked for the build, and where that works.
pub fn read_declaration(process: &Process) -> Result<Declaration> {
    let builder = process.proc_path("exe").read_link()?;
    let builder = builder.to_string_lossy();
    from_environment(&process.read("environ")?, &process.proc_path("cwd"), &builder)
}

fn from_environment(environment: &[u8], directory: &Path, builder: &str) -> Result<Declaration> {
    let text =
        |name: &str| Some(String::from_utf8_lossy(variable(environment, name)?.1).into_owned());
    let attributes = match text("NIX_ATTRS_JSON_FILE") {
        Some(path) => {
            let file = BufReader::new(open_in(directory, &path, MAX_ATTRIBUTES_BYTES)?);
            serde_json::from_reader(file).context("its structured attributes cannot be read")?
        }
        None => Attributes::from_variables(text),
    };
    let mut needs = attributes.features();
    if let Some(path) = text(&format!("{FEATURES}Path")) {
        let mut list = String::new();
        open_in(directory, &path, MAX_LIST_BYTES)?.read_to_string(&mut list)?;
        needs.push(list);
    }
    let properties = text("guix properties").unwrap_or_default();
    needs.extend(properties::needs(&properties)?);
    let is_guix = text("NIX_STORE").as_deref() == Some("/gnu/store");
    let is_download = text("NIX_OUTPUT_CHECKED").as_deref() == Some("1");
    // Lix runs these as a program, with the daemon's variables in place of the derivation's.
    let is_builtin = builder.ends_with("/builtin-builder");
    let role = match () {
        () if properties::is_graft(&properties) => Role::Graft,
        () if is_download || is_builtin => Role::Source,
        () if attributes.is_wrapper() => Role::Wrapper,
        () => Role::Main,
    };
    Ok(Declaration {
        source: if is_guix { Source::Guix } else { Source::Nix },
        needs,
        is_download,
        is_brief: attributes.prefers_local_build() || is_builtin,
        role,
        variant: attributes.variant(if is_guix { builder } else { "" }),
        ..Declaration::default()
    })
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

/// The offset and the new bytes that lower the variable, whose 0 means every core. Returns `None`
/// if the new number is longer than the old, and tools then count the cores that they see.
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

    fn declared(environment: &str, directory: &Path) -> Result<Declaration> {
        from_environment(environment.replace('|', "\0").as_bytes(), directory, "")
    }

    fn lists(environment: &str, directory: &Path) -> Result<Vec<String>> {
        Ok(declared(environment, directory)?.needs)
    }

    #[test]
    fn small_builds_are_told_from_a_packages_own() {
        let role = |environment| declared(environment, Path::new("/")).unwrap().role;
        let hook = "nativeBuildInputs=/nix/store/a-jq-1 /nix/store/b-make-shell-wrapper-hook|";
        assert_eq!(role("guix properties=((type . graft) (graft (count . 2)))|"), Role::Graft);
        assert_eq!(role("NIX_OUTPUT_CHECKED=1|"), Role::Source);
        assert_eq!(role("buildCommandPath=/b/c|pathsPath=/b/p|preferLocalBuild=1|"), Role::Wrapper);
        let of_lix = from_environment(b"", Path::new("/"), "/lix/builtin-builder").unwrap();
        assert_eq!((of_lix.role, of_lix.is_brief), (Role::Source, true));
        let wrapper = format!("{hook}buildCommand=wrap|");
        assert_eq!(role(&wrapper), Role::Wrapper);
        assert_eq!([role(hook), role("buildCommand=test|preferLocalBuild=1|")], [Role::Main; 2]);
    }

    #[test]
    fn a_variant_follows_the_system_and_the_inputs_and_not_their_versions() {
        let directory = tempfile::tempdir().unwrap();
        let variant = |system: &str, inputs: &str| {
            let environment = format!("system={system}|buildInputs={inputs}|");
            declared(&environment, directory.path()).unwrap().variant
        };
        let usual = variant("x86_64-linux", "/nix/store/a-zlib-1.2 /nix/store/b-python3.12-x-1");
        assert_eq!(
            usual,
            variant("x86_64-linux", "/nix/store/c-python3.13-x-2 /nix/store/d-zlib-1.3")
        );
        assert_ne!(
            usual,
            variant("i686-linux", "/nix/store/a-zlib-1.2 /nix/store/b-python3.12-x-1")
        );
        assert_ne!(usual, variant("x86_64-linux", "/nix/store/a-zlib-1.2 /nix/store/b-cudnn-9"));
        let json = r#"{"system":"x86_64-linux","buildInputs":[null,"/nix/store/a-zlib-1",["/nix/store/b-python3.9-x-1"]]}"#;
        std::fs::write(directory.path().join("a"), json).unwrap();
        assert_eq!(usual, declared("NIX_ATTRS_JSON_FILE=a|", directory.path()).unwrap().variant);
        let of_guix = |builder| {
            from_environment(b"NIX_STORE=/gnu/store", Path::new("/"), builder).unwrap().variant
        };
        assert_ne!(
            of_guix("/gnu/store/a-guile-3/bin/guile"),
            of_guix("/gnu/store/b-guile-3/bin/guile")
        );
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
            governor::fuzz::accepted(from_environment(environment, directory.path(), ""))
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
