//! The screens of a real governor, against `tests/data/screens`. `UPDATE_EXPECT=1` rewrites those.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use governor::config::Config;
use governor::feature::{GIB, MIB};
use governor::health::Vitals;
use governor::history::{Entry, Outcome, Recent, Sample};
use governor::*;
use ratatui::Terminal;
use ratatui::backend::TestBackend;
use textwrap::core::display_width;

use super::Overview;
use crate::cli::inspect::status::{Space, render};
use crate::cli::inspect::top::Screen;

const VIEWER: u32 = 1001;
/// The name, what it declares, and from history its memory, minutes and cores.
const PACKAGES: [(&str, &str, u64, u64, u64); 6] = [
    ("llvm-19.1.7", "mem:20", 18 * GIB, 40, 6),
    ("python3.12-scikit-learn-1.5.2", "", 3 * GIB, 9, 2),
    ("firefox-unwrapped-133.0.3", "mem:24", 22 * GIB, 55, 7),
    ("hello-2.12.1", "", 90 * MIB, 1, 1),
    ("vm-test-run-installer-simple-uefi-systemd-boot", "mem:4 licence:1", 3 * GIB, 6, 1),
    ("ripgrep-14.1.1", "", 900 * MIB, 2, 3),
];

/// A busy host of 8 cores and 32G, five minutes after `count` builds came.
fn overview(count: u64, load: f64) -> Overview {
    let text = b"features = 'cpu:8 mem:32 licence:2 big-parallel'";
    let config = Config::parse(Path::new("test"), text).unwrap();
    let resources = Resources {
        cores: (0..8).collect(),
        cpu: 8,
        memory_bytes: 64 * GIB,
        ..Resources::default()
    };
    let host = Arc::new(Host { config, resources, has_cgroups: true, ..Host::default() });
    let mut governor = Governor::new(host, Steering::default(), Vec::new(), Now::default());
    let mut history = Recent::default();
    for (name, _, peak_bytes, minutes, cores) in PACKAGES {
        let (duration_ms, outcome) = (minutes * 60_000, Outcome::Succeeded);
        let sample = Sample {
            peak_bytes,
            duration_ms,
            cpu_ms: duration_ms * cores,
            cores: 8,
            outcome,
            ..Sample::default()
        };
        history.add(&Entry {
            package: history::package_of(name),
            source: "nix".into(),
            sample,
            ..Entry::default()
        });
    }
    let at = |seconds| Now { awake: Duration::from_secs(seconds), ..Now::default() };
    let vitals = Vitals { load, free_disk: 100 * GIB, ..Vitals::default() };
    governor.step([Input::HistoryLoaded(history), Input::VitalsRead(vitals)], at(100));
    let mut readings = Readings::default();
    for (id, (name, needs, bytes, _, cores)) in (1..=count).zip(PACKAGES.into_iter().cycle()) {
        let (source, process) =
            (Source::Nix, Some(ProcessIdentity { pid: id as u32, start_ticks: 0 }));
        let origin = Origin {
            id,
            name: name.into(),
            source,
            process,
            arrived: at(100).awake,
            ..Origin::default()
        };
        let user = Some(if id % 50 == 3 { VIEWER } else { 1000 });
        let declared =
            Declaration { source, needs: vec![needs.into()], user, ..Declaration::default() };
        let news = [News::Declared(declared.into()), News::Started].map(|it| Input::Build(id, it));
        governor.step([Input::Arrived(origin.into())].into_iter().chain(news), at(100));
        let (resident, cpu_time) = (bytes / 3 * 2, Duration::from_secs(30 * cores));
        readings.builds.insert(
            id,
            Reading { resident, cores: cores as f64 * 0.9, cpu_time, ..Reading::default() },
        );
    }
    readings.builds.retain(|id, _| governor.grant_view(*id).unwrap().state == State::Granted);
    governor.step([Input::Sampled(readings), Input::Tick], at(135));
    Overview::for_user(governor.status(at(135)), VIEWER, |uid| {
        Some(if uid == VIEWER { "member" } else { "ci" }.into())
    })
}

fn top(overview: Overview, Space { columns, rows }: Space) -> Vec<String> {
    let mut terminal = Terminal::new(TestBackend::new(columns as u16, rows as u16)).unwrap();
    let mut screen = Screen::new(overview);
    terminal.draw(|frame| screen.draw(frame)).unwrap();
    let lines = terminal.backend().buffer().content().chunks(columns.max(1));
    lines
        .map(|line| String::from_iter(line.iter().map(|cell| cell.symbol())).trim_end().to_owned())
        .collect()
}

#[test]
fn the_screens_are_as_they_were_seen() {
    for (columns, rows) in [(80, 24), (200, 50)] {
        for count in [3, 300] {
            let space = Space { columns, rows };
            let status = render(&overview(count, 1.0), space, false);
            assert!(status.len() < rows && status.iter().all(|it| display_width(it) <= columns));
            for (command, lines) in [("status", status), ("top", top(overview(count, 1.0), space))]
            {
                let name =
                    format!("tests/data/screens/{command}-{count}-builds-{columns}x{rows}.txt");
                let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(name);
                expect_test::expect_file![path].assert_eq(&(lines.join("\n") + "\n"));
            }
        }
    }
}

#[test]
fn a_busy_host_is_well_and_only_dispatchers_hear_of_its_load() {
    let (busy, space) = (overview(3, 1.0), Space { columns: usize::MAX, rows: usize::MAX });
    assert!(busy.headline().starts_with("All is well. "));
    assert!(!render(&busy, space, false).concat().contains("overloaded"));
    assert!(render(&busy, space, true).concat().contains("not accepting: overloaded"));
}

#[test]
fn a_frozen_build_is_called_so_in_the_first_line() {
    let mut overview = overview(3, 0.0);
    let grant = &mut overview.status.grants[1];
    (grant.activity, grant.cause) = (Activity::Frozen, "memory".to_owned());
    let lines = render(&overview, Space { columns: 80, rows: 24 }, false);
    assert!(lines[0].starts_with("Short of memory. 1 running, 1 frozen, 1 waiting;"));
    assert!(lines.concat().contains("  frozen: memory  "));
}

#[test]
fn a_pipe_gets_every_build_with_its_whole_name() {
    let lines = render(&overview(300, 0.0), Space { columns: usize::MAX, rows: usize::MAX }, false);
    assert_eq!(
        lines.iter().filter(|it| it.contains(&format!("  {}  ", PACKAGES[4].0))).count(),
        50
    );
}

#[test]
fn no_screen_is_too_small_and_wide_characters_keep_the_columns() {
    let wide = || {
        let mut overview = overview(6, 0.0);
        overview.status.grants[0].name = "日本語".repeat(30);
        overview
    };
    for (columns, rows) in [(0, 0), (1, 1), (7, 3), (40, 5), (61, 100)] {
        let lines = render(&wide(), Space { columns, rows }, false);
        assert!(columns < 60 || lines.iter().all(|it| display_width(it) <= columns), "{lines:#?}");
        assert_eq!(top(wide(), Space { columns, rows }).len(), rows);
    }
}
