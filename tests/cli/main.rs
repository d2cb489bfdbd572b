//! The program as a user runs it. These need no privilege: each test has a private agent, and
//! relies on its counting alone. What the kernel enforces is tested in the guests.

mod alerts;
mod answers;
mod bazel;
mod commands;
mod compilers;
mod export;
mod fleet;
mod health;
mod history;
mod jobs;
mod long_line;
mod manual;
mod metrics;
mod reload;
mod run;
mod scheme;

use std::process::{Command, Stdio};

struct Outcome {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

/// `await TEXT` waits until the agent's status has that text in it.
const PRELUDE: &str =
    "await() { until buildgovernor status | grep -qF -- \"$1\"; do sleep 0.02; done; }\n";

fn shell(files: &[(&str, &str)], script: &str) -> Outcome {
    shell_for(60, files, script)
}

fn shell_for(most_seconds: u32, files: &[(&str, &str)], script: &str) -> Outcome {
    let directory = tempfile::tempdir().unwrap();
    files
        .iter()
        .for_each(|(name, text)| std::fs::write(directory.path().join(name), text).unwrap());
    let programs = std::path::Path::new(env!("CARGO_BIN_EXE_buildgovernor")).parent().unwrap();
    let output = Command::new("timeout")
        .args(["--kill-after=5", &most_seconds.to_string(), "sh", "-ec", script])
        .env("PATH", format!("{}:{}", programs.display(), std::env::var("PATH").unwrap()))
        .current_dir(directory.path())
        .stdin(Stdio::null())
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    let outcome = Outcome {
        code: output.status.code(),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    };
    println!("{}{}", outcome.stdout, outcome.stderr);
    outcome
}

/// Runs a script that must succeed, under a private agent that has `c.toml`.
fn under_agent(config: &str, script: &str) -> Outcome {
    let files = [("c.toml", config), ("script", &format!("{PRELUDE}{script}"))];
    let outcome = shell(&files, "buildgovernor daemon --config c.toml -- sh -e script");
    assert_eq!(outcome.code, Some(0));
    outcome
}
