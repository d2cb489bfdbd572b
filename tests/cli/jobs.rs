use super::*;

/// Each job notes how many are running, and the first waits until three have been.
const JOB: &str = "mkdir running/$$; ls running | wc -l >>counts
until grep -qx 3 counts; do sleep 0.02; done; sleep 0.2; rmdir running/$$";

const MAKEFILE: &str = "all: a b c d e f\na b c d e f:\n\tsh job\n";

fn most_at_once(files: &[(&str, &str)], script: &str) -> String {
    let own = [("c.toml", "features = 'cpu:8 mem:64'"), ("job", JOB), ("script", script)];
    let run = "mkdir running; buildgovernor daemon --config c.toml -- buildgovernor run --jobserver --need cpu:3 -- sh -e script";
    let outcome = shell(&[&own, files].concat(), &format!("{run} >&2; sort -n counts | tail -n 1"));
    assert_eq!(outcome.code, Some(0));
    outcome.stdout
}

#[test]
fn make_runs_the_granted_jobs() {
    assert_eq!(most_at_once(&[("Makefile", MAKEFILE)], "make"), "3\n");
}

/// In parallel, `copy` reads the file before `generate` has written it.
const RIGHT_ONLY_IN_SERIES: &str =
    "all: generate copy\ngenerate:\n\t@sleep 0.3; echo fresh >file\ncopy:\n\t@cat file\n";

#[test]
fn a_serial_makefile_stays_serial() {
    let script = format!(
        "printf '{RIGHT_ONLY_IN_SERIES}' >Makefile; unset MAKEFLAGS
        run() {{ echo stale >file; buildgovernor run --need cpu:3 \"$@\" -- make -s; }}
        run; export MAKEFLAGS=-j1; run; run --jobserver"
    );
    assert_eq!(under_agent("features = 'cpu:8'", &script).stdout, "fresh\n".repeat(3));
}

#[test]
fn a_command_is_told_of_its_slots_only_on_request() {
    let script = "export MAKEFLAGS=-j2 CARGO_MAKEFLAGS=-j3; env | sort >outside
        changed() { \"$@\" env | sort | comm -3 outside - | tr -d '\\t' | cut -d= -f1 | uniq | xargs; }
        changed buildgovernor run
        changed buildgovernor run buildgovernor run
        changed buildgovernor run env -u BUILDGOVERNOR_DIR buildgovernor bazel-test
        changed buildgovernor run --jobserver";
    assert_eq!(
        under_agent("", script).stdout,
        "BUILDGOVERNOR_DIR\n".repeat(3)
            + "BUILDGOVERNOR_DIR BUILDSOCKET BUILDTOKEN CARGO_MAKEFLAGS MAKEFLAGS\n"
    );
}

#[test]
fn the_jobserver_serves_a_make_that_run_could_not_see() {
    let script = r#"mkdir running; program=$(command -v buildgovernor); path=$PATH
        PATH=/nowhere "$program" daemon --config c.toml -- \
            "$program" run --jobserver --need cpu:3 -- /usr/bin/env PATH="$path" make >&2
        sort -n counts | tail -n 1"#;
    let files = [("c.toml", "features = 'cpu:8 mem:64'"), ("job", JOB), ("Makefile", MAKEFILE)];
    assert_eq!(shell(&files, script).stdout, "3\n");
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
        wrappers/bin/cc 'a  b' 2>errors; test ! -s errors"#;
    let outcome = under_agent("", script);
    assert!(outcome.stdout.starts_with("a  b\n") && outcome.stdout.contains("distcc-cc"));
}
