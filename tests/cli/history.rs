//! `history`, `report` and `top`, and `run` on a terminal.

use super::{shell, under_agent};

#[test]
fn a_named_command_is_remembered_by_the_next_agent() {
    let outcome = shell(
        &[],
        r#"echo "history = '$PWD/history.sqlite'" >c.toml
        buildgovernor daemon --config c.toml -- sh -c '
          buildgovernor run --name "<b>tool-1.0" -- true
          buildgovernor run --name "<b>tool-1.1" -- false
          buildgovernor run -- true'
        buildgovernor daemon --config c.toml -- sh -c '
          buildgovernor history; buildgovernor history tool-1.0; buildgovernor report'"#,
    );
    let lines: Vec<Vec<&str>> =
        outcome.stdout.lines().map(|line| line.split_whitespace().collect()).collect();
    let row = |first: &str| lines.iter().find(|line| line.first() == Some(&first)).unwrap();
    assert_eq!((row("<b>tool")[2], *row("<b>tool").last().unwrap()), ("2", "failed"));
    assert_eq!(row("(true)")[2], "1");
    assert!(
        lines.iter().any(|line| line.get(1..4) == Some(&["<b>tool-1.0", "client", "succeeded"]))
    );
    assert!(outcome.stdout.contains("<td>&lt;b&gt;tool-1.1<td>"));
}

#[test]
fn history_and_report_agree_on_waits_and_have_those_who_left_the_line() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("history.sqlite");
    let config = format!("history = {file:?}");
    under_agent(
        &config,
        r#"buildgovernor run --name tool-1 -- true
        buildgovernor drain
        buildgovernor run --name tool-2 -- true &
        await tool-2; buildgovernor cancel tool-2; ! wait $!
        ! buildgovernor run --name tool-3 --timeout 1s -- true
        until buildgovernor history --json | grep -q tool-3; do sleep 0.02; done"#,
    );
    let change = "UPDATE builds SET wait_ms = 200, frozen_ms = 30000 WHERE name = 'tool-1';
        UPDATE builds SET wait_ms = 20000 WHERE name = 'tool-2';
        UPDATE builds SET wait_ms = 3000 WHERE name = 'tool-3' AND wait_ms > 0";
    rusqlite::Connection::open(&file).unwrap().execute_batch(change).unwrap();
    let script = "buildgovernor history; buildgovernor history tool; buildgovernor report";
    let shown = under_agent(&config, script).stdout;
    let row = |name: &str| {
        let mut rows = shown.lines().map(|line| Vec::from_iter(line.split_whitespace()));
        rows.find(|row| row.contains(&name)).unwrap()
    };
    assert_eq!((row("tool")[2], &row("tool")[8..]), ("3", &["20s", "never-started"][..]));
    assert!(shown.contains("<b>20s</b>longest wait") && shown.contains("<b>2</b>never started"));
    assert_eq!((&row("tool-1")[9..], row("tool-2")[9]), (&["0.2s", "30s"][..], "20s"));
    assert_eq!(row("tool-3")[9], "3.0s");
    for name in ["tool-1", "tool-2", "tool-3"] {
        let [_, _, _, outcome, peak, granted, cpu, _, took, waited, frozen] = row(name)[..] else {
            panic!("{name}")
        };
        let cells = [name, peak, granted, cpu, took, waited, frozen, outcome].join("<td>");
        assert!(shown.contains(&cells), "{cells}");
    }
}

#[test]
fn observing_ends_in_a_verdict() {
    let outcome = under_agent(
        "features = 'mem:1'\nobserve_only = true",
        r#"buildgovernor history
        buildgovernor run --name tool-1 --need mem:3 -- true
        until buildgovernor history --json | grep -q tool-1; do sleep 0.02; done
        buildgovernor history tool; buildgovernor history; buildgovernor report"#,
    );
    for (part, times) in [
        ("no verdict yet", 1),
        (" 3G ", 1),
        ("Verdict on 1 observed build,", 2),
        ("No build was killed", 2),
        ("observe_only out", 2),
    ] {
        assert_eq!(outcome.stdout.matches(part).count(), times, "{part}");
    }
}

#[test]
fn a_rule_gives_priority() {
    let outcome = under_agent(
        "features = 'licence:1'\n[[rule]]\nname = 'urgent'\npriority = 1",
        r#"buildgovernor drain
        buildgovernor run --quiet --need licence:1 --name usual -- echo usual &
        await usual
        buildgovernor run --quiet --need licence:1 --name urgent -- echo urgent &
        await urgent
        buildgovernor undrain; wait"#,
    );
    assert_eq!(outcome.stdout, "urgent\nusual\n");
}

#[test]
fn a_terminal_shows_the_place_in_line() {
    let outcome = under_agent(
        "",
        r#"buildgovernor drain
        { until grep -qs 'so far' screen; do sleep 0.05; done; buildgovernor undrain; } &
        TERM=xterm script -qefc 'buildgovernor run -- echo started' screen"#,
    );
    assert!(outcome.stdout.contains("\r\x1b[Kbuildgovernor: 1st in line, "));
    assert!(outcome.stdout.contains("so far\r\x1b[Kbuildgovernor: admitted"));
}

#[test]
fn top_draws_the_line_and_gives_the_terminal_back() {
    let outcome = under_agent(
        "features = 'licence:1'",
        r#"buildgovernor drain
        buildgovernor run --quiet --need licence:1 --name waiter -- true &
        await waiter
        { until grep -qs waiter screen; do sleep 0.05; done; printf q; } |
          TERM=xterm script -qefc 'stty rows 24 cols 100; buildgovernor top' screen
        buildgovernor undrain; wait
        ! buildgovernor top"#,
    );
    for part in ["licence", "1st", "undrain", "\x1b[?1049l"] {
        assert!(outcome.stdout.contains(part), "{part}");
    }
    assert!(outcome.stderr.contains("top needs a terminal"));
}

#[test]
fn an_export_merges_without_doubling_however_it_was_saved() {
    let outcome = under_agent(
        "",
        r#"buildgovernor daemon --config c.toml -- sh -ec '
          for version in 1 2; do buildgovernor run --name tool-$version -- true; done
          until buildgovernor history --export | grep -q tool-2; do sleep 0.02; done
          buildgovernor history --export >export; buildgovernor history --import export'
        printf '\357\273\277' | cat - export | sed 's/,"/,\r\n "/g' >saved
        buildgovernor history --import saved; buildgovernor history --import - <export
        buildgovernor history --export | grep -o '"learned_from":"a file"' | wc -l
        sed 's/"version":1/"version":9/' export >newer; head -c 99 export >cut; truncate -s 1G vast
        for file in newer cut vast; do ! buildgovernor history --import $file; done"#,
    );
    assert_eq!(
        outcome.stdout,
        "added 0 of 2 builds\nadded 2 of 2 builds\nadded 0 of 2 builds\n2\n"
    );
    for cause in [
        "newer: it has version 9",
        "cut: it is not what",
        "at line 1",
        "vast: an export has at most",
    ] {
        assert!(outcome.stderr.contains(cause), "{cause}");
    }
}
