use super::*;

/// The end of a configuration whose host accepts, however busy the tests keep it.
pub const ALWAYS_WELL: &str =
    "[health]\noverload_threshold = false\nmax_memory_pressure = false\nminimum_free_disk = '0'\n";

#[test]
fn a_host_that_is_short_of_disk_says_so_and_still_admits() {
    let config = "[health]\nminimum_free_disk = '4000T'";
    let status = under_agent(config, "buildgovernor run --no-wait -- buildgovernor status").stdout;
    assert!(status.contains("not accepting: ") && status.contains("short of disk ("));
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

#[test]
#[ignore = "needs promtool and curl; scripts/test-peers runs it"]
fn promtool_accepts_the_metrics() {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let config = format!(
        "features = 'cpu:4 mem:8'\nmetrics_listen = {port}\n[devices.card]\nunits = [['/absent']]"
    );
    let script = format!(
        "buildgovernor run --name 'a\"b' --need mem:1 -- \
            curl --silent --fail --noproxy '*' --output metrics http://127.0.0.1:{port}/metrics
        promtool check metrics <metrics; cat metrics"
    );
    let metrics = under_agent(&config, &script).stdout;
    for sample in [
        "buildgovernor_capacity{resource=\"cpu\"} 4",
        "buildgovernor_remaining_bytes{resource=\"mem\"} 7516192768",
        "buildgovernor_requests{source=\"client\",state=\"granted\"} 1",
        "buildgovernor_unit_state{resource=\"card\",unit=\"0\",state=\"missing\"} 1",
    ] {
        assert!(metrics.lines().any(|line| line == sample), "{sample}");
    }
}
