//! The packaging's files, carried into the guest inside this executable.

use std::fs;
use std::path::Path;

pub const CHECKOUT: &str = "/opt/vm-tests/checkout";

macro_rules! files {
    ($($path:literal),+ $(,)?) => {
        [$(($path, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/", $path)))),+]
    };
}

pub fn install() {
    let files = files![
        "Cargo.lock",
        "Cargo.toml",
        "default.nix",
        "guix/buildgovernor/configuration.scm",
        "guix/buildgovernor/daemon.scm",
        "guix/buildgovernor/distcc.scm",
        "guix/buildgovernor/doorbell.scm",
        "guix/buildgovernor/fleet.scm",
        "guix/buildgovernor/jobserver.scm",
        "guix/buildgovernor/package.scm",
        "guix/buildgovernor/service.scm",
        "guix/buildgovernor/toml.scm",
        "nixos/agent.nix",
        "nixos/assertions.nix",
        "nixos/distcc.nix",
        "nixos/fleet.nix",
        "nixos/guix-daemon.nix",
        "nixos/lib.nix",
        "nixos/module.nix",
        "nixos/nix-daemon.nix",
        "nixos/options.nix",
        "nixos/package.nix",
        "vm-tests/guix/build.scm",
        "vm-tests/guix/folding.scm",
        "vm-tests/guix/jobserver.scm",
        "vm-tests/guix/lower.scm",
        "vm-tests/guix/manual.scm",
        "vm-tests/guix/render-shepherd.scm",
        "vm-tests/guix/service-test.scm",
        "vm-tests/nixos/nixos-test.nix",
        "vm-tests/nixos/stand-in/default.nix",
        "vm-tests/nixos/stand-in/lib.nix",
        "vm-tests/nixos/stand-in/modules.nix",
        "vm-tests/nixos/stand-in/options.nix",
        "vm-tests/nixos/stand-in/pkgs.nix",
        "vm-tests/nixos/stand-in/types.nix",
    ];
    for (path, text) in files {
        let path = Path::new(CHECKOUT).join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
}
