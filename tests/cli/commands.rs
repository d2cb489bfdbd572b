use super::*;

#[test]
fn check_config_names_the_line_and_exits_with_78() {
    let bad =
        shell(&[("c.toml", "\nfeatures = ['mem:lots']")], "buildgovernor check-config c.toml");
    assert_eq!(bad.code, Some(78));
    assert!(bad.stderr.starts_with("buildgovernor: c.toml:2: `mem:lots` is not a size"));
    let good = shell(
        &[("c.toml", "features = 'mem:1'\n[[rule]]\nname = 'a'\nneeds = 'mem:2'")],
        "buildgovernor check-config c.toml",
    );
    assert_eq!((good.code, good.stdout.as_str()), (Some(0), "c.toml is valid; it offers mem:1\n"));
    assert!(good.stderr.contains("the rule on line 2 can never run"));
}

#[test]
fn check_config_suggests_the_name_that_was_meant() {
    let rules = "[[rule]]\nname = 'a'\nneeds = 'mme:2'\n[[rule]]\nname = 'b'\nneeds = 'matlab'";
    let said = shell(&[("c.toml", rules)], "buildgovernor check-config c.toml").stderr;
    assert!(said.contains("it needs mme:2, which this host does not offer; write `mem` if"));
    assert!(
        said.contains("it needs matlab, which this host does not offer; choose among cpu,mem,")
    );
}

#[test]
fn drain_waits_for_what_runs_and_tells_of_the_line() {
    let outcome = under_agent(
        "features = 'licence:1'",
        "mkfifo go; run() { buildgovernor run --quiet --need licence:1 --name $1 -- sh -c \"$2\"; }
        run first 'cat go; echo first ends' & await '1 running'
        run second 'echo second runs' & await '1 waiting'
        buildgovernor drain --wait & drain=$!
        await drained; : >go; wait $drain
        buildgovernor doctor --config c.toml | grep -o 'the host is drained'
        buildgovernor undrain; wait",
    );
    assert_eq!(
        outcome.stdout,
        "first ends\nnothing is running\nthe host is drained\nsecond runs\n"
    );
    assert!(outcome.stderr.contains("1 in line will wait for `buildgovernor undrain`"));
}

#[test]
fn pause_with_no_name_keeps_new_builds_from_starting() {
    let outcome = under_agent(
        "",
        "buildgovernor pause; buildgovernor run -- echo it runs >out & await '1 waiting'
        buildgovernor status --json | grep -Eo '\"paused\": ?true' | tr -d ' '
        cat out; buildgovernor resume; wait $!; cat out; buildgovernor resume",
    );
    assert_eq!(
        outcome.stdout,
        "no new build starts until `buildgovernor resume`\n\"paused\":true\nnew builds may start\nit runs\nnothing of yours is paused\n"
    );
    assert!(outcome.stderr.contains("waiting for resume (root has paused the host until"));
}

#[test]
fn cancel_passes_over_a_build_that_ended_with_another() {
    // As a daemon's client does, they all give up when one fails.
    let script = "buildgovernor drain
        for n in $(seq 20); do { buildgovernor run --quiet --name bob$n -- true || kill 0; } & done; wait";
    let outcome = under_agent(
        "",
        &format!("setsid sh -c '{script}' & await '20 waiting'; buildgovernor cancel 'bob*'"),
    );
    assert!(outcome.stdout.contains("cancelled bob") && !outcome.stderr.contains("no grant"));
}

#[test]
fn a_private_agent_ends_as_its_command_does_and_removes_its_directory() {
    let script =
        "buildgovernor daemon --config c.toml -- sh -c 'dirname $BUILDGOVERNOR_SOCKET; exit 9'";
    let outcome = shell(&[("c.toml", "")], script);
    assert_eq!(outcome.code, Some(9));
    assert!(
        outcome.stdout.starts_with('/') && !std::path::Path::new(outcome.stdout.trim()).exists()
    );
}

#[test]
fn status_as_json_counts_memory_in_bytes() {
    let outcome = under_agent(
        "features = 'cpu:3 mem:1 kvm'",
        "buildgovernor run --need mem:256M -- buildgovernor status --json",
    );
    let status: serde_json::Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert_eq!(status["remaining"], serde_json::json!({"cpu": 3, "mem": 768 << 20}));
    assert_eq!(status["features"], serde_json::json!(["kvm"]));
    assert_eq!(status["grants"][0]["state"], "granted");
}

#[test]
fn generate_writes_what_a_package_installs() {
    let script = "buildgovernor generate 'a b'; cd 'a b'
        grep ^ExecStart= lib/systemd/system/buildgovernor.service
        grep -l 'no.-wait' share/man/man1/buildgovernor-run.1
        grep -l no-wait share/*/*/*buildgovernor share/fish/*/*
        ls share/dbus-1/*/*";
    let outcome = shell(&[], script);
    let lines: Vec<&str> = outcome.stdout.lines().collect();
    assert!(
        lines[0].starts_with("ExecStart=\"/")
            && lines[0].ends_with("/a b/bin/buildgovernor\" daemon")
    );
    assert_eq!((outcome.code, lines.len()), (Some(0), 8));
}

#[test]
fn a_users_limit_holds_back_and_refuses_commands() {
    let outcome = under_agent(
        "features = 'cpu:8 mem:8'",
        "mkfifo release; buildgovernor run --name holder --need mem:2 -- cat release & await holder
        mkdir c.d; printf '[users.\"%s\"]\\nlimit = \"mem:2\"\\n' \"$(id -un)\" >c.d/own.toml
        until buildgovernor run --no-wait --need mem:1 -- true 2>&1 | grep -q limit; do :; done
        buildgovernor run --need mem:3 -- echo it is too large || true
        buildgovernor run --name waiter --need mem:1 -- echo it runs & await waiter
        echo it waits; : >release; wait",
    );
    assert_eq!(outcome.stdout, "it waits\nit runs\n");
    assert!(outcome.stderr.contains("it needs mem:3, and the limit of user "));
    assert!(outcome.stderr.contains(" holds 2G of 2G)"));
}
