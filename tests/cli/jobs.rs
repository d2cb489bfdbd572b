use super::*;

/// Each job notes how many are running, and the first waits until three have been.
const JOB: &str = "mkdir running/$$; ls running | wc -l >>counts
until grep -qx 3 counts; do sleep 0.02; done; sleep 0.2; rmdir running/$$";

const MAKEFILE: &str = "all: a b c d e f\na b c d e f:\n\tsh job\n";

fn most_at_once(files: &[(&str, &str)], script: &str) -> String {
    let own = [("c.toml", "features = 'cpu:8 mem:64'"), ("job", JOB), ("script", script)];
    let run = "mkdir running; buildgovernor daemon --config c.toml -- buildgovernor run --need cpu:3 -- sh -e script";
    let outcome = shell(&[&own, files].concat(), &format!("{run} >&2; sort -n counts | tail -n 1"));
    assert_eq!(outcome.code, Some(0));
    outcome.stdout
}

#[test]
fn make_runs_the_granted_jobs() {
    assert_eq!(most_at_once(&[("Makefile", MAKEFILE)], "make"), "3\n");
}

#[test]
fn cargo_runs_the_granted_jobs() {
    let script = format!(
        r#"printf '#!/bin/sh\ncase $* in *--crate-name\\ crate*) (cd %s; sh job) ;; esac\nexec "$@"\n' "$PWD" >wrapper
        chmod +x wrapper
        printf '[workspace]\nmembers = ["crate*"]\nresolver = "2"\n' >Cargo.toml
        for name in crate1 crate2 crate3 crate4 crate5 crate6; do
            mkdir -p $name/src; touch $name/src/lib.rs
            printf '[package]\nname = "%s"\nedition = "2021"\n' $name >$name/Cargo.toml
        done
        RUSTC_WRAPPER=$PWD/wrapper '{}' check --offline --target-dir target"#,
        env!("CARGO")
    );
    assert_eq!(most_at_once(&[], &script), "3\n");
}

#[test]
fn a_build_script_can_hand_cargos_jobserver_to_make() {
    let build = r#"fn main() {
        let flags = std::env::var("CARGO_MAKEFLAGS").unwrap();
        assert!(std::process::Command::new("make").env("MAKEFLAGS", flags).status().unwrap().success());
    }"#;
    let manifest = "[workspace]\n[package]\nname = 'sys'\nedition = '2021'\n[lib]\npath = 'lib.rs'";
    let files =
        [("Makefile", MAKEFILE), ("Cargo.toml", manifest), ("build.rs", build), ("lib.rs", "")];
    assert_eq!(
        most_at_once(&files, &format!("'{}' check --offline --target-dir target", env!("CARGO"))),
        "3\n"
    );
}

#[test]
fn a_distcc_wrapper_runs_its_compiler_under_a_grant_in_silence() {
    let script = r#"mkdir "it's"; printf '#!/bin/sh\necho "$1"; buildgovernor status' >"it's/cc"; chmod +x "it's/cc"
        buildgovernor distcc-wrappers wrappers "$PWD/it's/cc" >/dev/null
        "$(cat wrappers/commands)" 'a  b' 2>errors; test ! -s errors"#;
    let outcome = under_agent("", script);
    assert!(outcome.stdout.starts_with("a  b\n") && outcome.stdout.contains("distcc-cc"));
}
