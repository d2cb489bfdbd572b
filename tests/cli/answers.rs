//! What a command is told, and what is passed on for it, where no kernel feature takes part.

use std::time::{Duration, Instant};

use super::{shell, under_agent};

const OFFER: &str = "features = 'cpu:2 mem:512M matlab:3'";
const RUN: &str = "buildgovernor run --need mem:64M";

/// Runs `script` while a command holds these needs, and `afterwards` once it has ended.
fn beside_a_holder(needs: &str, script: &str, afterwards: &str) -> super::Outcome {
    let script = format!(
        "mkfifo release; buildgovernor run --need {needs} -- cat release & await '1 running'
        {script}
        : >release; wait; await '0 running'
        {afterwards}"
    );
    under_agent(OFFER, &script)
}

#[test]
fn mistakes_in_the_configuration_are_refused_with_their_line() {
    for (line, culprit) in [
        (r#"features = ["mem:lots"]"#, "lots"),
        (r#"features = ["mem:0"]"#, "mem:0"),
        (r#"features = ["mem:99999999999999999999"]"#, "99999999999999999999"),
        // The fix for a misspelt key is the right spelling.
        (r#"faetures = ["mem:4"]"#, "features"),
    ] {
        let files = [("bad.toml", &*format!("# A comment.\n\n{line}\n"))];
        for command in ["check-config bad.toml", "daemon --config bad.toml -- true"] {
            let outcome = shell(&files, &format!("buildgovernor {command} 2>&1"));
            assert_eq!(outcome.code, Some(78));
            assert!(outcome.stdout.contains("bad.toml:3") && outcome.stdout.contains(culprit));
        }
    }
}

#[test]
fn the_exit_status_is_passed_on() {
    let script = format!(
        "status() {{ {RUN} -- \"$@\" && printf '0 ' || printf '%s ' $?; }}
        status true; status sh -c 'exit 42'; status sh -c 'kill -USR1 $$'
        status /etc/passwd; status no-such-program"
    );
    assert_eq!(under_agent(OFFER, &script).stdout, "0 42 138 126 127 ");
}

#[test]
fn input_and_output_are_passed_on() {
    let script =
        format!("echo in | {RUN} -- sh -c 'cat; echo err >&2' 2>errors; sed 's/^/2 /' errors");
    assert_eq!(under_agent(OFFER, &script).stdout, "in\n2 err\n");
}

#[test]
fn no_wait_gives_up_only_while_there_is_no_room() {
    let run = format!("{RUN} --no-wait -- echo ran");
    let outcome = beside_a_holder("mem:512M", &format!("{run} || echo $?"), &run);
    assert_eq!(outcome.stdout, "75\nran\n");
    assert!(outcome.stderr.contains("waiting for memory (needs 64M;"));
}

#[test]
fn a_timeout_is_waited_out() {
    let started = Instant::now();
    let script = format!("{RUN} --timeout 1s -- echo ran || echo $?");
    assert_eq!(beside_a_holder("mem:512M", &script, "").stdout, "75\n");
    assert!(started.elapsed() >= Duration::from_secs(1));
}

#[test]
fn a_timeout_limits_the_wait_and_not_the_command() {
    let script = format!("{RUN} --timeout 1s -- sh -c 'sleep 1.5; echo done'");
    assert_eq!(under_agent(OFFER, &script).stdout, "done\n");
}

#[test]
fn any_name_is_counted() {
    let script = "buildgovernor status --json >status
        buildgovernor run --need matlab=2 -- touch ran & await '1 waiting'; test ! -e ran";
    let outcome = beside_a_holder("matlab:2", script, "rm ran; cat status");
    let status: serde_json::Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert_eq!(status["remaining"]["matlab"], 1);
}

#[test]
fn unknown_names_are_refused_by_name() {
    for (needs, name) in [("octave:1", "octave"), ("teapot", "teapot"), ("mem:0", "mem:0")] {
        let script = format!("buildgovernor run --need {needs} -- true || echo $?");
        let outcome = under_agent(OFFER, &script);
        assert_eq!(outcome.stdout, "125\n");
        assert!(outcome.stderr.contains(name));
    }
}

#[test]
fn early_failures_put_no_estimate_or_rule_under_a_later_success() {
    const PEAK: u64 = 2400 << 20;
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("history.sqlite");
    let config = format!("features = 'cpu:1 mem:8'\nhistory = {file:?}");
    under_agent(
        &config,
        "for end in false false true; do buildgovernor run --name big-1 -- $end || :; done",
    );
    let history = rusqlite::Connection::open(&file).unwrap();
    for (id, peak) in [(1, 294 << 20), (2, 295 << 20), (3, PEAK)] {
        let change = "UPDATE builds SET peak_bytes = ?2 WHERE id = ?1";
        assert_eq!(history.execute(change, (id, peak)), Ok(1));
    }
    drop(history);

    let rules = under_agent(&config, "buildgovernor history --rules").stdout;
    assert_eq!(
        under_agent(&format!("{config}\n{rules}"), "buildgovernor history --rules").stdout.trim(),
        ""
    );
    // A grant under the rule shows what it comes to in bytes.
    let granted = |config: &str| {
        let script = "buildgovernor run --name big-1 -- sh -c 'cat $BUILDGOVERNOR_DIR/grant'";
        let grant: serde_json::Value =
            serde_json::from_str(&under_agent(config, script).stdout).unwrap();
        grant["held"]["mem"].as_u64().unwrap()
    };
    let [estimate, rule] =
        [&config, &format!("features = 'cpu:1 mem:8'\n{rules}")].map(|it| granted(it));
    assert!(estimate >= PEAK && rule >= PEAK, "an estimate of {estimate}, and a rule of {rule}");
}
