//! Builds that do not fit on their disk together.

use test_kit::Via::{Nix, Run};
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::mix::{self, Package};
use test_kit::tries::{RESTARTED, checked, own_sandbox};
use test_kit::{MIB, assert_contains, attempt, cases, sh};

use Kind::{Ext4, Tmpfs};

cases![
    three_writers_pass_together(Ext4, Tmpfs),
    a_declared_amount_is_a_cap(Ext4, Tmpfs),
    disk_waits_for_free_space,
];

/// The first has project quotas.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Ext4,
    Tmpfs,
}

/// 140 MiB at /mnt/builds.
struct Disk;

impl Disk {
    fn mount(kind: Kind) -> Disk {
        sh("mkdir -p /mnt/builds");
        sh(match kind {
            Ext4 => {
                "tar -xf /share/ext4.tar -C /var/tmp; mount -o loop,prjquota /var/tmp/ext4 /mnt/builds"
            }
            Tmpfs => "mount -t tmpfs -o size=140M,mode=755 builds /mnt/builds",
        });
        Disk
    }

    fn build(&self, packages: &[Package], version: u32) -> mix::Run {
        let options = format!("-j3 --option build-dir /mnt/builds {}", own_sandbox());
        mix::finish(mix::start(packages, version, &options), packages.len())
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        attempt("umount --lazy /mnt/builds; rm -f /var/tmp/ext4");
    }
}

fn writers(prefix: &str, script: &str) -> Vec<Package> {
    ["a", "b", "c"].map(|name| checked((format!("{prefix}-{name}"), script.to_owned()))).into()
}

fn three_writers_pass_together(kind: Kind) {
    agent::offer(USUAL_OFFER);
    let disk = Disk::mount(kind);
    let at_once = writers("known", "dd if=/dev/zero of=data bs=1M count=70 && sleep 0.3");
    let [first_sight, with_history] = [1, 2].map(|version| disk.build(&at_once, version));
    assert_eq!((first_sight.lost, with_history.lost), (0, 0));
    assert_contains(&first_sight.log, "waiting for disk");
    assert_contains(&with_history.log, "waiting for disk");
    assert_contains(&with_history.log, " (needs about 79M;");
    assert!(!with_history.log.contains(RESTARTED));
    assert_contains(&with_history.log, " on /mnt/builds");
    for build in agent::history(6) {
        assert_eq!(build["build_directory_bytes"].as_u64().unwrap() / MIB, 70);
    }

    assert_eq!(disk.build(&writers("grown", "true"), 1).lost, 0);
    let slowly = "for n in $(seq 35); do fallocate -l 2M f$n || exit; usleep 80000; done";
    let grown = disk.build(&writers("grown", slowly), 2);
    assert_eq!(grown.lost, 0);
    assert_contains(&grown.log, "since /mnt/builds is about to fill");
    assert_contains(&grown.log, RESTARTED);
}

fn a_declared_amount_is_a_cap(kind: Kind) {
    let disk = Disk::mount(kind);
    let rule = "[[rule]]\nname = 'capped-*'\nneeds = 'disk:32M'";
    agent::configure(
        &format!("{USUAL_OFFER} disk"),
        &format!("build_directory = '/mnt/builds'\n{rule}"),
    );
    let greedy = match kind {
        Ext4 => "fallocate -l 60M data",
        Tmpfs => "fallocate -l 60M data && sleep 600",
    };
    let packages =
        [("capped-greedy", greedy), ("capped-modest", "fallocate -l 30M data && sleep 1")];
    let run = disk.build(&packages.map(|(name, script)| (name.to_owned(), script.to_owned())), 1);
    assert_eq!(run.lost, 1);
    assert_contains(&run.log, "most of it to /mnt/builds, past the declared disk:32M; raise it");
    assert_eq!(run.log.contains("Disk quota exceeded"), kind == Ext4);
    let modest = agent::history(2).into_iter().find(|it| it["package"] == "capped-modest");
    assert_eq!(modest.unwrap()["outcome"], "succeeded");
}

fn disk_waits_for_free_space() {
    let _disk = Disk::mount(Tmpfs);
    agent::configure(&format!("{USUAL_OFFER} disk"), "build_directory = '/mnt/builds'");
    Run.submit("huge", "disk:1").refused().said("this host offers disk:140M");
    sh("fallocate --length 40M /mnt/builds/filler");
    let first = Run.running("first", "disk:64M");
    let second = Nix.waiting("second", "disk:64M");
    assert_contains(&second.client.log(), "on /mnt/builds, 40M taken by files");
    sh("rm /mnt/builds/filler");
    second.finish();
    first.finish();
}
