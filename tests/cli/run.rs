use super::*;

const ONE_LICENCE: &str = "features = 'licence:1 mem:512M'";
/// Holds the licence until something is written to `release`.
const HOLD: &str = "mkfifo release; buildgovernor run --name holder --need licence:1 -- cat release &\nawait '1 running'\n";

#[test]
fn the_second_command_waits_for_the_first_and_is_told_why() {
    let script = "buildgovernor run --name second --need licence:1 -- echo second &
        await '1 waiting'; buildgovernor why second >&2; echo first >release; wait";
    let outcome = under_agent(ONE_LICENCE, &format!("{HOLD}{script}"));
    assert_eq!(outcome.stdout, "first\nsecond\n");
    let reason = "waiting for licence (needs 1; 0 of 1 free; holder holds 1); 1st in line";
    assert!(outcome.stderr.contains(&format!("buildgovernor: {reason}\n")));
    let (heading, lines) =
        outcome.stderr.split_once("second (2): ").unwrap().1.split_once('\n').unwrap();
    assert!(
        heading.starts_with("waiting; asked for by ")
            && lines.starts_with(&format!("  {reason}\n"))
    );
}

#[test]
fn its_own_statuses_are_apart_from_the_commands() {
    let script = "status() { buildgovernor run \"$@\" || printf '%s ' $?; }
        status -- sh -c 'exit 7'
        status -- sh -c 'kill -TERM $$'
        status --no-wait --need licence:1 -- true
        status --timeout 0.1 --need licence:1 -- true
        status --need licence:2 -- true
        status --need unheard-of -- true
        status --need mem:lots -- true
        status --nonsense -- true
        status -- ./c.toml
        status -- ./absent
        : >release; wait";
    assert_eq!(
        under_agent(ONE_LICENCE, &format!("{HOLD}{script}")).stdout,
        "7 143 75 75 125 125 125 125 126 127 "
    );
}

#[test]
fn capacity_is_back_when_it_returns() {
    let script =
        "for turn in $(seq 20); do buildgovernor run --no-wait --need licence:1 -- printf .; done";
    assert_eq!(under_agent(ONE_LICENCE, script).stdout.len(), 20);
}

#[test]
fn a_waiter_that_is_killed_leaves_the_line() {
    let script = "buildgovernor run --need licence:1 -- echo ran &
        await '1 waiting'; kill -KILL $!; await '0 waiting'; : >release; await '0 running'";
    assert_eq!(under_agent(ONE_LICENCE, &format!("{HOLD}{script}")).stdout, "");
}

#[test]
fn a_rule_wins_and_the_grant_file_shows_it() {
    let config = format!("{ONE_LICENCE}\n[[rule]]\nname = 'big-*'\nneeds = 'mem:128M'");
    let script =
        "buildgovernor run --name big-1 --need mem:64M -- sh -c 'cat $BUILDGOVERNOR_DIR/grant'";
    let grant: serde_json::Value =
        serde_json::from_str(&under_agent(&config, script).stdout).unwrap();
    assert_eq!(grant["held"]["mem"], 128 << 20);
}

#[test]
fn a_changed_file_admits_a_waiter_and_a_bad_one_changes_nothing() {
    let script = "buildgovernor run --need licence:1 -- echo admitted & second=$!
        await '1 waiting'; echo \"features = 'licence:2'\" >c.toml; wait $second; : >release; wait";
    assert_eq!(under_agent(ONE_LICENCE, &format!("{HOLD}{script}")).stdout, "admitted\n");

    let script = "echo \"features = 'licence:0'\" >c.toml
        until grep -q 'c.toml:1: .*last good configuration stays' log; do sleep 0.02; done
        buildgovernor run --need licence:1 -- echo still offered";
    let files = [("c.toml", ONE_LICENCE), ("script", script)];
    assert_eq!(
        shell(&files, "buildgovernor daemon --config c.toml -- sh -e script 2>log").stdout,
        "still offered\n"
    );
}

#[test]
fn a_name_cannot_steer_the_terminal() {
    let outcome = under_agent(
        "",
        "buildgovernor run --name \"$(printf 'a\\033[2Jb')\" -- buildgovernor status",
    );
    assert!(outcome.stdout.contains("a?[2Jb"));
}
