//! `generate`: the files that a package installs beside the program.

use std::fs;
use std::path::Path;

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use crate::cli::arguments::Arguments;
use crate::dbus;
use crate::host::AtPath;

const UNIT: &str = include_str!("../../../dist/buildgovernor.service");
pub const SLICE: &str = include_str!("../../../dist/buildgovernor.slice");
const FLEET_UNIT: &str = include_str!("../../../dist/buildgovernor-fleet.service");
const ALERTS: &str = include_str!("../../../dist/alerts.yml");
const PROGRAM_IN_UNITS: &str = "/usr/bin/buildgovernor";

/// The agent's unit, with further arguments for `daemon`.
pub fn unit(program: &Path, arguments: impl IntoIterator<Item = String>) -> String {
    let words = [program.display().to_string(), "daemon".to_owned()].into_iter().chain(arguments);
    let command = governor::text::join(words.map(|word| quote_for_systemd(&word)), " ");
    UNIT.replace(&format!("{PROGRAM_IN_UNITS} daemon"), &command)
}

pub fn fleet_unit(program: &Path) -> String {
    FLEET_UNIT.replace(PROGRAM_IN_UNITS, &quote_for_systemd(&program.to_string_lossy()))
}

fn quote_for_systemd(word: &str) -> String {
    if word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._+-=".contains(&byte)) {
        return word.to_owned();
    }
    let escaped = word.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    format!("\"{}\"", escaped.replace('%', "%%"))
}

pub fn write_all(prefix: &Path) -> Result<()> {
    let prefix = std::path::absolute(prefix)?;
    let write = |relative: &str, contents: &[u8]| {
        let path = prefix.join(relative);
        fs::create_dir_all(path.parent().unwrap_or(&prefix)).at(&path)?;
        fs::write(&path, contents).at(&path)
    };
    let program = prefix.join("bin/buildgovernor");
    write("lib/systemd/system/buildgovernor.service", unit(&program, []).as_bytes())?;
    write("lib/systemd/system/buildgovernor-fleet.service", fleet_unit(&program).as_bytes())?;
    write("lib/systemd/system/buildgovernor.slice", SLICE.as_bytes())?;
    write(&format!("share/dbus-1/system.d/{}.conf", dbus::NAME), dbus::POLICY.as_bytes())?;
    write("share/buildgovernor/alerts.yml", ALERTS.as_bytes())?;
    for (name, xml) in dbus::INTERFACES {
        write(&format!("share/dbus-1/interfaces/{name}.xml"), xml.as_bytes())?;
    }
    for (shell, path) in [
        (Shell::Bash, "share/bash-completion/completions/buildgovernor"),
        (Shell::Zsh, "share/zsh/site-functions/_buildgovernor"),
        (Shell::Fish, "share/fish/vendor_completions.d/buildgovernor.fish"),
    ] {
        let mut script: Vec<u8> = Vec::new();
        clap_complete::generate(shell, &mut Arguments::command(), "buildgovernor", &mut script);
        write(path, &script)?;
    }
    let manuals = prefix.join("share/man/man1");
    fs::create_dir_all(&manuals).at(&manuals)?;
    Ok(clap_mangen::generate_to(Arguments::command(), &manuals).at(&manuals)?)
}
