use super::*;

/// The end of a configuration whose host accepts, however busy the tests keep it.
pub const ALWAYS_WELL: &str =
    "[health]\noverload_threshold = false\nmax_memory_pressure = false\nminimum_free_disk = '0'\n";

#[test]
fn a_host_that_is_short_of_disk_says_so_and_still_admits() {
    let config = "[health]\nminimum_free_disk = '4000T'";
    let status = under_agent(config, "buildgovernor run --no-wait -- buildgovernor status").stdout;
    assert!(status.contains("warning: short of disk (") && !status.contains("All is well"));
}

#[test]
fn the_example_daemon_follows_capacity() {
    let program = std::path::Path::new(env!("CARGO_BIN_EXE_buildgovernor"));
    let example = program.with_file_name("examples/follow_capacity");
    assert!(example.exists(), "`cargo test` builds the example, and `--test cli` does not");
    let script = format!(
        "said() {{ until [ \"$(tail -n 1 log)\" = \"room for $1\" ]; do sleep 0.02; done; }}
        : >log; '{}' >log & follower=$!; said 4
        mkfifo release; buildgovernor run --need mem:5 -- cat release & said 3
        : >release; said 4; buildgovernor drain; said 0; kill $follower; cat log",
        example.display()
    );
    let log = under_agent(&format!("features = 'cpu:4 mem:8'\n{ALWAYS_WELL}"), &script).stdout;
    assert_eq!(log, "room for 4\nroom for 3\nroom for 4\nroom for 0\n");
}
