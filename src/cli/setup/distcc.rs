//! Connecting distccd: wrappers for the compilers that it allows, and a drop-in that names them.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::distcc_wrappers::{Commands, LIST_VARIABLE, PATH_VARIABLE, plain_path, quote};
use super::installer::{Installer, is_loaded};
use crate::daemon::{output_of, unit_property};

const SERVICES: [&str; 2] = ["distcc.service", "distccd.service"];
const WRAPPERS: &str = "/usr/local/libexec/buildgovernor-distcc";
/// The variables go in a file, because the service's own `EnvironmentFile=` would override an
/// `Environment=` of ours.
const ENVIRONMENT: &str = "/usr/local/libexec/buildgovernor-distcc/environment";
/// distccd runs only the compilers that have a link here: by name, or from /usr/bin or /bin.
const ALLOWED: [&str; 2] = ["/usr/lib/distcc", "/usr/lib64/distcc"];

pub struct Daemon {
    pub service: &'static str,
    pub user: String,
    search_path: String,
    compilers: BTreeSet<String>,
}

fn drop_in(service: &str) -> PathBuf {
    format!("/etc/systemd/system/{service}.d/buildgovernor.conf").into()
}

pub fn is_connected(installer: &Installer) -> bool {
    SERVICES.iter().any(|service| installer.has_written(&drop_in(service)))
}

impl Daemon {
    pub fn find() -> Result<Self> {
        let service = SERVICES.into_iter().find(|service| is_loaded(service));
        let service =
            service.context("there is no distcc service; install distcc, and run setup again")?;
        let environment = own_environment(service);
        ensure!(
            value_of(LIST_VARIABLE, &environment).is_none_or(|list| list.starts_with(WRAPPERS)),
            "{service} has a {LIST_VARIABLE} of its own, which setup would replace; take it out, or use `buildgovernor distcc-wrappers`"
        );
        let path = value_of(PATH_VARIABLE, &environment).or(value_of("PATH", &environment));
        let search_path = path.context(format!("cannot tell the PATH of {service}"))?.to_owned();
        let links = ALLOWED.iter().flat_map(fs::read_dir).flatten().flatten();
        let working = links.filter(|link| link.path().is_file());
        let compilers: BTreeSet<String> =
            working.flat_map(|link| plain_path(link.file_name().as_ref())).collect();
        ensure!(
            !compilers.is_empty(),
            "distccd has no compiler to run; install one, and run update-distcc-symlinks"
        );
        // A distccd that is started as root becomes the user `distcc`.
        let user = unit_property(service, "User");
        let user = if user.is_empty() { "distcc".to_owned() } else { user };
        Ok(Self { service, user, search_path, compilers })
    }

    /// True if anything has changed.
    pub fn prepare(&self, installer: &mut Installer, program: &Path) -> Result<bool> {
        let within = |directory: &str| {
            self.compilers.iter().map(|name| format!("{directory}/{name}")).collect()
        };
        let commands = Commands {
            program: plain_path(program)?,
            directory: WRAPPERS.to_owned(),
            search_path: self.search_path.clone(),
            // A name is looked up on the service's path, as distccd itself would.
            names: self.compilers.iter().map(|name| (name.clone(), name.clone())).collect(),
            paths: within("/usr/bin"),
            unwrapped: within("/bin"),
        };
        let mut changed = false;
        let mut put = |path: &Path, contents: &[u8], mode: u32| {
            installer.write(path, contents, mode).map(|is_new| changed |= is_new)
        };
        commands.write(&mut put)?;
        let lines = commands.environment().map(|(name, it)| format!("{name}={}\n", quote(&it)));
        put(Path::new(ENVIRONMENT), lines.concat().as_bytes(), 0o644)?;
        let settings = format!(
            "# Written by `buildgovernor setup --distcc`.\n[Unit]\nWants=buildgovernor.service\nAfter=buildgovernor.service\n\n\
             [Service]\nEnvironmentFile={ENVIRONMENT}\n"
        );
        put(&drop_in(self.service), settings.as_bytes(), 0o644).map(|()| changed)
    }
}

pub fn disconnect(installer: &mut Installer) -> Result<()> {
    for service in SERVICES {
        if installer.restore(&drop_in(service))? {
            installer.systemctl(&["daemon-reload"])?;
            installer.restart_if_active(service)?;
        }
    }
    Ok(())
}

/// What the service is started with, less our file. It has an assignment a line, and later ones win.
fn own_environment(service: &str) -> String {
    let systemd = output_of(Command::new("systemctl").arg("show-environment")).unwrap_or_default();
    let mut texts = vec![systemd, unit_property(service, "Environment").replace(' ', "\n")];
    let files = unit_property(service, "EnvironmentFiles");
    let files = files.lines().filter_map(|line| Some(line.rsplit_once(" (")?.0));
    texts.extend(files.filter(|file| *file != ENVIRONMENT).flat_map(crate::host::read_text));
    texts.join("\n")
}

fn value_of<'a>(variable: &str, environment: &'a str) -> Option<&'a str> {
    let is_padding = |character: char| character.is_whitespace() || "\"'".contains(character);
    let mut assignments = environment.lines().filter_map(|line| line.split_once('='));
    let (_, value) = assignments.rfind(|(name, _)| name.trim_matches(is_padding) == variable)?;
    Some(value.trim_matches(is_padding))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_environment() {
        let example = "PATH=/bin\nPATH = \"/opt/bin:/bin\"\n# PATH=/old\nDISTCCD_PATH=/other\n";
        assert_eq!(value_of("PATH", example), Some("/opt/bin:/bin"));
        governor::fuzz::text(&[example], |text| {
            value_of("PATH", text).inspect(|value| assert!(!value.contains('\n'))).is_some()
        });
    }
}
