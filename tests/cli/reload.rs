//! A half-written configuration never takes effect. Each part that is written here is a good file
//! without `licence`, so it would fail the request that waits for one.

use super::*;

/// `rewrite` must leave `features = 'licence:2'` in the file.
fn assert_waiter_outlasts(rewrite: &str) {
    under_agent("features = 'licence:1'", &with_waiter(rewrite));
}

/// Here it is the fragment `c.d/a.toml` that has the licence.
fn assert_waiter_outlasts_in_fragment(rewrite: &str) {
    let add = "mkdir c.d; echo \"features = 'licence:1'\" >c.d/a.toml
        until buildgovernor status --json | grep -q licence; do sleep 0.02; done";
    under_agent("# nothing", &format!("{add}\n{}", with_waiter(rewrite)));
}

fn with_waiter(rewrite: &str) -> String {
    format!(
        "mkfifo release
        buildgovernor run --name holder --need licence:1 -- cat release & await holder
        buildgovernor run --name waiter --need licence:1 -- true & waiter=$!; await waiter
        refused() {{ until buildgovernor status | grep -qF \"$1\"; do kill -0 $waiter; done; }}
        finish() {{ echo \"features = 'licence:2'\"; }}
        {rewrite}
        wait $waiter; : >release"
    )
}

#[test]
fn a_file_that_is_emptied_and_then_written() {
    assert_waiter_outlasts(": >c.toml; refused 'it is empty'; finish >c.toml");
}

#[test]
fn a_writer_that_pauses_with_the_file_open() {
    // The second, brief writer is what makes the agent look.
    assert_waiter_outlasts(
        "exec 3>c.toml; echo '# part' >&3; : >>c.toml
        refused 'open for writing'; finish >&3; exec 3>&-",
    );
}

#[test]
fn a_series_of_appends() {
    assert_waiter_outlasts(
        "echo '# part' >c.toml
        for part in 1 2 3 4; do sleep 0.3; echo '# part' >>c.toml; done; finish >>c.toml",
    );
}

#[test]
fn a_file_that_is_removed_and_made_again() {
    assert_waiter_outlasts(
        "rm c.toml; sleep 0.3; echo '# part' >c.toml; sleep 0.3; finish >>c.toml",
    );
}

#[test]
fn a_fragment_that_is_emptied_held_open_or_wrong() {
    assert_waiter_outlasts_in_fragment(
        ": >c.d/a.toml; refused 'a.toml: cannot read it: it is empty'
        exec 3>c.d/a.toml; echo '# part' >&3; : >>c.d/a.toml; refused 'open for writing'
        echo wrong >&3; exec 3>&-; refused 'c.d/a.toml:2:'; finish >c.d/a.toml",
    );
}

#[test]
fn a_fragment_that_an_editor_moves_aside_and_writes_anew() {
    assert_waiter_outlasts_in_fragment(
        "mv c.d/a.toml c.d/a.toml~; sleep 0.3; echo '# part' >c.d/a.toml; sleep 0.3
        finish >>c.d/a.toml",
    );
}

#[test]
fn fragments_are_followed_as_they_come_change_and_go() {
    under_agent(
        "features = 'licence:1'",
        "offers() { until buildgovernor status --json | grep -qF \"\\\"$1\\\"\"; do sleep 0.02; done; }
        offer() { echo \"features = '$1'\"; }
        mkdir c.d elsewhere; : >c.d/new.toml; offer licence:2 >c.d/10.toml; offers licence:2
        offer licence:3 >elsewhere/20; ln -s ../elsewhere/20 c.d/20.toml; offers licence:3
        offer licence:4 >elsewhere/20; offers licence:4
        rm c.d/20.toml; offers licence:2
        rm -r c.d; offers licence:1",
    );
}

#[test]
fn check_config_tells_which_fragments_count() {
    let outcome = shell(
        &[("c.toml", "features = 'mem:1 cpu:1'")],
        "mkdir c.d; cd c.d; ln -s nowhere .#9.toml
        for copy in 9.toml~ '#9.toml#' .9.toml.swp 9.toml.dpkg-old; do echo wrong >$copy; done
        echo \"features = 'mem:9'\" >9.toml; echo \"features = 'mem:10 kvm'\" >10.toml; cd ..
        buildgovernor check-config c.toml
        printf '\\nwrong' >c.d/5.toml; ! buildgovernor check-config c.toml
        ln -sf nowhere c.d/5.toml; ! buildgovernor check-config c.toml",
    );
    let lines: Vec<&str> = outcome.stdout.lines().collect();
    assert_eq!(lines[..2], ["with the fragment c.d/10.toml", "with the fragment c.d/9.toml"]);
    assert_eq!(lines.iter().filter(|line| line.starts_with("ignoring c.d/")).count(), 5);
    assert_eq!(lines[7..], ["c.toml is valid; it offers cpu:1,kvm,mem:9"]);
    assert!(outcome.stderr.contains("c.d/5.toml:2: "));
    assert!(outcome.stderr.contains("c.d/5.toml: cannot read it"));
}
