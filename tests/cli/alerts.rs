//! The alerts in `dist`, as promtool evaluates them on what real agents serve.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::metrics::free_address;
use super::{shell, under_agent};

const ALERTS: &str = include_str!("../../dist/alerts.yml");
const OFFER: &str = "features = 'cpu:4 mem:8'";
const MINUTES_BEFORE: u32 = 10;

/// The value of each series.
type Scrape = BTreeMap<String, String>;

/// At the agent's start, and at the `scrape` in `script`.
fn scrapes(config: &str, script: &str) -> [Scrape; 2] {
    let port = free_address().port();
    let script = format!(
        "get() {{ curl --silent --fail --noproxy '*' http://127.0.0.1:{port}/metrics; }}
        scrape() {{ get >metrics; promtool check metrics <metrics >&2; cat metrics; echo ===; }}
        until get >/dev/null; do sleep 0.02; done; scrape
        {script}"
    );
    let text = under_agent(&format!("metrics_listen = {port}\n{OFFER}\n{config}"), &script).stdout;
    let mut scrapes = text.split("===").map(|text| {
        let samples = text.lines().filter(|line| line.starts_with("buildgovernor_"));
        let samples = samples.filter_map(|line| line.rsplit_once(' ')).chain([("up", "1")]);
        samples.map(|(series, value)| (series.to_owned(), value.to_owned())).collect()
    });
    [(); 2].map(|()| scrapes.next().unwrap())
}

/// For what would take hours or a guest to bring about.
fn with([before, mut after]: [Scrape; 2], series: &str, value: u32) -> [Scrape; 2] {
    *after.get_mut(series).expect(series) = value.to_string();
    [before, after]
}

/// The second scrape stays for `minutes`. Then exactly these fire, leaving aside what the machine
/// that runs this test cannot enforce.
fn case([before, after]: &[Scrape; 2], minutes: u32, firing: &[&str]) -> Value {
    let own_warnings: u32 = before["buildgovernor_unenforced"].parse::<u32>().unwrap()
        - before["buildgovernor_observe_only"].parse::<u32>().unwrap();
    let series = |name: &String| {
        let values = |scrape: &Scrape, minutes: u32| match scrape.get(name) {
            Some(count) if name == "buildgovernor_unenforced" => {
                format!("{}+0x{minutes}", count.parse::<u32>().unwrap() - own_warnings)
            }
            Some(value) => format!("{value}+0x{minutes}"),
            None => format!("stale _x{minutes}"),
        };
        let (metric, labels) = name.split_once('{').unwrap_or((name, "}"));
        json!({
            "series": format!("{metric}{{job=\"any\",instance=\"builder\",{labels}"),
            "values": format!("{} {}", values(before, MINUTES_BEFORE), values(after, minutes)),
        })
    };
    let names = BTreeSet::from_iter(before.keys().chain(after.keys()));
    let sample =
        |name| json!({"labels": format!("{{alertname=\"Buildgovernor{name}\"}}"), "value": 1});
    json!({
        "interval": "1m",
        "input_series": Vec::from_iter(names.into_iter().map(series)),
        "promql_expr_test": [{
            "expr": "group by (alertname) (ALERTS{alertstate=\"firing\"})",
            "eval_time": format!("{}m", MINUTES_BEFORE + minutes),
            "exp_samples": Vec::from_iter(firing.iter().map(sample)),
        }],
    })
}

#[test]
#[ignore = "needs promtool, curl and root; scripts/test-peers runs it"]
fn each_alert_fires_for_its_cause_and_for_no_other() {
    let run = "buildgovernor run --quiet";
    let ended = |count| {
        format!("until get | grep -q '^buildgovernor_builds_total.* {count}$'; do sleep 0.02; done")
    };
    let eleven =
        |command| format!("for _ in $(seq 11); do {run} -- {command} || :; done; {}", ended(11));
    let idle = scrapes("", "scrape");
    let held = format!(
        "{run} --name holder --need mem:7 -- sleep 99 & await holder; {run} --name waiter --need mem:7 -- true &
        await waiter; scrape; buildgovernor cancel waiter; buildgovernor cancel holder; wait"
    );
    let held = scrapes("", &held);
    let killed = scrapes(
        "",
        &format!(
            "{run} --need mem:32M -- dd if=/dev/zero of=/dev/null bs=256M count=1 || :; {}; scrape",
            ended(1)
        ),
    );
    let drained = scrapes("", "buildgovernor drain; scrape");
    let observing = scrapes("observe_only = true", "scrape");
    let missing = scrapes("[devices.card]\nunits = [['/absent']]", "scrape");
    let full = scrapes("[health]\nminimum_free_disk = '1000T'", "scrape");
    let gone = [idle[0].clone(), [("up".to_owned(), "0".to_owned())].into()];
    let restarts = |count| with(idle.clone(), "buildgovernor_restarts_total", count);
    let three_hours = |scrapes| with(scrapes, "buildgovernor_longest_wait_seconds", 10_800);
    let expectations: [(&[Scrape; 2], u32, &[&str]); 18] = [
        (&idle, 300, &[]),
        (&observing, 30, &[]),
        (&gone, 3, &[]),
        (&gone, 10, &["Down"]),
        (&killed, 5, &["KillsBuilds"]),
        (&killed, 70, &[]),
        (&restarts(3), 30, &[]),
        (&restarts(20), 30, &["RestartsOften"]),
        (&scrapes("", &format!("{}; scrape", eleven("false"))), 30, &["MostBuildsFail"]),
        (&scrapes("", &format!("{}; {}; scrape", eleven("false"), eleven("true"))), 30, &[]),
        (&held, 30, &[]),
        (&held, 70, &["GrantedMemoryIsIdle"]),
        (&three_hours(held.clone()), 5, &["LongWait"]),
        (&three_hours(drained.clone()), 60, &[]),
        (&drained, 250, &["LeftDrained"]),
        (&scrapes("", "buildgovernor pause; scrape"), 250, &["LeftDrained"]),
        (&full, 40, &["ShortOfDisk"]),
        (&[idle[0].clone(), missing[1].clone()], 20, &["DeviceMissing", "NotEnforcing"]),
    ];

    let words = |text: &'static str| text.split(|c: char| !c.is_alphanumeric() && c != '_');
    for metric in words(ALERTS).filter(|word| word.starts_with("buildgovernor_")) {
        assert!(missing[1].keys().any(|it| it.split('{').next() == Some(metric)), "{metric}");
    }
    for alert in words(ALERTS).filter_map(|word| word.strip_prefix("Buildgovernor")) {
        assert!(expectations.iter().any(|(_, _, firing)| firing.contains(&alert)), "{alert}");
    }
    let cases = expectations.map(|(scrapes, minutes, firing)| case(scrapes, minutes, firing));
    let installed = "share/buildgovernor/alerts.yml";
    let tests = json!({"rule_files": [installed], "evaluation_interval": "1m", "tests": cases});
    let script = format!(
        "buildgovernor generate .; promtool check rules {installed}; promtool test rules tests.json"
    );
    assert_eq!(shell(&[("tests.json", &tests.to_string())], &script).code, Some(0));
}
