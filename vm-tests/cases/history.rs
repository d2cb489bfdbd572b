//! The history file on a real file system that is full.

use test_kit::{assert_contains, cases, sh};

cases![loads_on_a_full_disk_and_catches_up];

fn loads_on_a_full_disk_and_catches_up() {
    let script = r#"cd $(mktemp -d); mkdir disk; mount -t tmpfs -o size=256k,nr_inodes=8 full disk
        echo "history = \"$PWD/disk/history\"" >c.toml
        under_agent() { buildgovernor daemon --config c.toml -- sh -ec "$1"; }
        under_agent "buildgovernor run --name before -- true"
        cat /dev/zero >disk/filler || true
        under_agent "buildgovernor history | grep before"
        touch disk/filler1 disk/filler2 disk/filler3 disk/filler4 disk/filler5 disk/filler6 || true
        under_agent "buildgovernor history | grep before
            buildgovernor run --name meanwhile -- true; rm disk/filler*""#;
    let stored = r#"under_agent "buildgovernor history""#;
    assert_contains(&sh(&format!("unshare --mount sh -ec '{script}; {stored}'")), "meanwhile");
}
