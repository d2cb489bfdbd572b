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
const UNIT_COMMAND: &str = "/usr/bin/buildgovernor daemon";

/// The unit, starting the agent with these words.
pub fn unit(program: &Path, more_arguments: &[String]) -> String {
    let words = [program.display().to_string(), "daemon".to_owned()]
        .into_iter()
        .chain(more_arguments.iter().cloned());
    UNIT.replace(
        UNIT_COMMAND,
        &governor::text::join(words.map(|word| quote_for_systemd(&word)), " "),
    )
}

fn quote_for_systemd(word: &str) -> String {
    if word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._+-=".contains(&byte)) {
        return word.to_owned();
    }
    format!(
        "\"{}\"",
        word.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n").replace('%', "%%")
    )
}

pub fn write_all(prefix: &Path) -> Result<()> {
    let prefix = std::path::absolute(prefix)?;
    let write = |relative: &str, contents: &[u8]| {
        let path = prefix.join(relative);
        path.parent()
            .map_or(Ok(()), fs::create_dir_all)
            .and_then(|()| fs::write(&path, contents))
            .at(&path)
    };
    write(
        "lib/systemd/system/buildgovernor.service",
        unit(&prefix.join("bin/buildgovernor"), &[]).as_bytes(),
    )?;
    let program = quote_for_systemd(&prefix.join("bin/buildgovernor").display().to_string());
    write(
        "lib/systemd/system/buildgovernor-fleet.service",
        FLEET_UNIT.replace("/usr/bin/buildgovernor", &program).as_bytes(),
    )?;
    write("lib/systemd/system/buildgovernor.slice", SLICE.as_bytes())?;
    write(&format!("share/dbus-1/system.d/{}.conf", dbus::NAME), dbus::POLICY.as_bytes())?;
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
    Ok(fs::create_dir_all(&manuals)
        .and_then(|()| clap_mangen::generate_to(Arguments::command(), &manuals))
        .at(&manuals)?)
}
