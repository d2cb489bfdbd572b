//! A bad file is refused with its line, and a good one takes effect without a restart.

use std::fs;

use test_kit::Via::Run;
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::{MIB, SHARED_DIRECTORY, attempt, cases, sh, wait_until};

cases![bad_reload_keeps_the_old_file_in_force, larger_offer_admits_a_waiting_build, sighup_reloads,];

fn bad_reload_keeps_the_old_file_in_force() {
    let folder = "/etc/buildgovernor/config.d";
    sh(&format!("mkdir -p {folder}; echo 'features = \"fragment\"' >{folder}/a.toml"));
    agent::offer(USUAL_OFFER);
    let (pid, features) = (agent::pid(), agent::status().features);
    assert!(features.contains(&"fragment".to_owned()));
    agent::write_config("cpu:2 mem:lots", "");
    wait_until("the agent names the line", || {
        sh(&format!("journalctl --quiet --output cat --lines 1 _PID={pid}"))
            .contains("config.toml:1")
    });

    let status = agent::status();
    assert_eq!(status.capacity["mem"], 512 * MIB);
    assert_eq!((agent::pid(), &status.features), (pid, &features));
    Run.running("unharmed", "mem:512M").finish();

    sh(&format!("rm -r {folder}"));
    // The second time, nothing is left in /run, as after a boot.
    for meanwhile in ["true", "rm /run/buildgovernor/state/last-good-config.json"] {
        sh(&format!("{meanwhile}; systemctl restart buildgovernor.service"));
        assert_eq!(agent::status().features, status.features);
    }
    attempt("buildgovernor status").said("config.toml:1").said("last good configuration");
    agent::write_config(USUAL_OFFER, "");
    wait_until("it is no longer said", || !sh("buildgovernor status").contains("last good"));
}

fn larger_offer_admits_a_waiting_build() {
    agent::offer(USUAL_OFFER);
    let holder = Run.running("holder", "mem:512M");
    let patient = Run.waiting("patient", "mem:256M");
    agent::offer("cpu:2 mem:768M");
    patient.finish();
    holder.finish();
}

fn sighup_reloads() {
    agent::offer(USUAL_OFFER);
    // A write through a link in another directory is one that a watch on this one cannot see.
    let link = format!("{SHARED_DIRECTORY}/linked.toml");
    fs::hard_link(agent::CONFIG, &link).unwrap();
    fs::write(&link, "features = \"cpu:2 mem:512M matlab:3\"\n").unwrap();
    fs::remove_file(link).unwrap();
    let pid = agent::pid();
    sh("systemctl reload buildgovernor.service");
    agent::wait_for("the new offer is in force", |status| {
        status.capacity.get("matlab") == Some(&3)
    });
    assert_eq!(agent::pid(), pid);
}
