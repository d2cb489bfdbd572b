//! The files that a guest mounts at `/share`, and that `guest/provision` installs.

use std::fs::File;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use super::Guest;
use super::cache::{Cache, GUEST_SOURCES, output_of};

const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const PACKAGING: &str = "Cargo.lock Cargo.toml default.nix nixos vm-tests/guix vm-tests/nixos";

pub fn fill(cache: &Cache, guest: Guest, program: &Path) -> Result<()> {
    let (share, sources) = (cache.running("share"), Path::new(GUEST_SOURCES));
    let copy = |source: &Path, name: &str| {
        fs::copy(source, share.join(name))
            .with_context(|| format!("cannot copy {}", source.display()))
    };
    copy(&env::current_exe()?, "cases")?;
    copy(program, "buildgovernor")?;
    for (variable, name) in [("VM_EARLIER_PROGRAM", "earlier"), ("VM_SOURCE", "source.tar")] {
        env::var_os(variable).map(|path| copy(path.as_ref(), name)).transpose()?;
    }
    copy(&sources.join("init"), "init")?;
    copy(&sources.join("provision"), "provision")?;
    copy(&sources.join("untidy-builder"), "untidy-builder")?;
    let bare = ["-m32", "-nostdlib", "-fno-pic", "-fno-stack-protector"];
    for (name, options) in
        [("probe", &[][..]), ("dirty", &[]), ("launcher", &[]), ("thirty-two", &bare)]
    {
        output_of(
            Command::new("gcc")
                .args(options)
                .args(["-static", "-O2", "-Wall", "-Wextra", "-o"])
                .arg(share.join(name))
                .arg(sources.join(name).with_extension("c")),
        )?;
    }
    // A guest has nothing to make one with.
    let ext4 =
        "/sbin/mkfs.ext4 -q -m 0 -b 4096 -I 256 -N 2000 -O ^has_journal,quota,project ext4 140M
        tar --create --sparse --remove-files --file ext4.tar ext4";
    output_of(Command::new("sh").args(["-ec", ext4]).current_dir(&share))?;
    output_of(
        Command::new("tar")
            .args(["--create", "--directory", CHECKOUT, "--file"])
            .arg(share.join("checkout.tar"))
            .args(PACKAGING.split(' ')),
    )?;
    if guest == Guest::Current {
        // A failure here fails only the cases that unpack it.
        Command::new(sources.join("render-guix"))
            .arg(program)
            .stdout(File::create(share.join("rendered.tar"))?)
            .stderr(File::create(share.join("rendered.log"))?)
            .status()?;
    }
    Ok(())
}
