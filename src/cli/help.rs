//! `--help`, with the commands grouped by task. clap has only one list.

use clap::Command;

const TASKS: [(&str, &[&str]); 6] = [
    ("Set up", &["setup", "doctor", "check-config"]),
    ("See what happens", &["status", "top", "why", "history", "report"]),
    ("Run and steer builds", &["run", "pause", "resume", "cancel"]),
    ("Steer the host", &["set", "drain", "undrain"]),
    ("Work with other hosts and tools", &["fleet", "export", "distcc-wrappers"]),
    ("Run by other programs", &["daemon", "build-hook", "bazel-test", "relay", "generate"]),
];

pub fn by_task(program: Command) -> Command {
    let mut lists = String::new();
    for (task, names) in TASKS {
        lists += &format!("{task}:\n");
        for command in names.iter().filter_map(|name| program.find_subcommand(name)) {
            let about = command.get_about().map(ToString::to_string).unwrap_or_default();
            lists += &format!("  {:17}{about}\n", command.get_name());
        }
        lists += "\n";
    }
    program.help_template(format!(
        "{{about-with-newline}}\n{{usage-heading}} {{usage}}\n\n{lists}`buildgovernor COMMAND --help` says more."
    ))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::cli::arguments::Arguments;

    #[test]
    fn every_command_has_one_task_and_one_line() {
        let program = Arguments::command();
        let shown = program.get_subcommands().filter(|it| !it.is_hide_set());
        let mut names = Vec::from_iter(shown.map(Command::get_name));
        let mut listed = TASKS.map(|(_, names)| names).concat();
        names.sort_unstable();
        listed.sort_unstable();
        assert_eq!(listed, names);
        let help = by_task(Arguments::command()).render_long_help().to_string();
        assert!(help.contains("Steer the host:\n  set  "), "{help}");
        assert_eq!(help.lines().find(|line| line.len() > 80), None);
    }
}
