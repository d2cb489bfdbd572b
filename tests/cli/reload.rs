//! A half-written configuration never takes effect. Each part that is written here is a good file
//! without `licence`, so it would fail the request that waits for one.

use super::*;

/// `rewrite` must leave `features = 'licence:2'` in the file.
fn assert_waiter_outlasts(rewrite: &str) {
    let script = format!(
        "mkfifo release
        buildgovernor run --name holder --need licence:1 -- cat release & await holder
        buildgovernor run --name waiter --need licence:1 -- true & waiter=$!; await waiter
        refused() {{ until buildgovernor status | grep -qF \"$1\"; do kill -0 $waiter; done; }}
        finish() {{ echo \"features = 'licence:2'\"; }}
        {rewrite}
        wait $waiter; : >release"
    );
    under_agent("features = 'licence:1'", &script);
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
