//! What the kernel's age and settings, and systemd-oomd, cost or risk.

use std::path::Path;

use super::{Problems, note};
use crate::daemon::unit_property;

/// Each version, with what a kernel before it costs.
const IMPROVEMENTS: [((u32, u32), &str); 3] = [
    ((5, 19), "a short peak of memory is missed, and a frozen build is not moved to swap"),
    ((6, 5), "a build that starts just as the gate is replaced is not governed"),
    ((6, 9), "a build that starts just as the gate dies can fail"),
];
const FIRST_SUPPORTED: (u32, u32) = (5, 12);

#[derive(Default)]
struct Findings {
    problems: Vec<String>,
    notes: Vec<String>,
}

pub(super) fn examine(problems: &mut Problems) {
    let findings = judge(|file| std::fs::read_to_string(Path::new("/proc").join(file)).ok());
    findings.notes.iter().for_each(note);
    findings.problems.into_iter().chain(oomd_problem()).for_each(|problem| problems.add(problem));
}

/// `read` gives a file of /proc.
fn judge(read: impl Fn(&str) -> Option<String>) -> Findings {
    let mut found = Findings::default();
    let release = read("sys/kernel/osrelease").unwrap_or_default();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map_while(|it| it.parse().ok());
    let version: (u32, u32) = numbers.next().zip(numbers.next()).unwrap_or((u32::MAX, 0));
    if version < FIRST_SUPPORTED {
        found.problems.push(
            "builds get no directory or devices: the kernel is older than 5.12; upgrade it".into(),
        );
    }
    for ((major, minor), cost) in IMPROVEMENTS.into_iter().filter(|(since, _)| version < *since) {
        found.notes.push(format!("the kernel is older than {major}.{minor}, so {cost}"));
    }
    if read("pressure/memory").is_none() {
        found.notes.push("pressure accounting is off, so builds are still admitted while memory stalls; boot with psi=1".into());
    }
    let is = |file: &str, value: &str| read(file).is_some_and(|text| text.trim() == value);
    if is("sys/vm/panic_on_oom", "2") {
        found.problems.push("the kernel will panic when one build passes its mem: vm.panic_on_oom is 2; set it to 0 or 1".into());
    }
    if is("sys/kernel/yama/ptrace_scope", "3") {
        found.problems.push("no sandbox is governed and no compiler is held: kernel.yama.ptrace_scope is 3; set it to 2 or less, and reboot".into());
    }
    found
}

/// It kills beneath a cgroup that it watches, and a full pool is under pressure by design.
fn oomd_problem() -> Option<String> {
    if unit_property("systemd-oomd.service", "ActiveState") != "active" {
        return None;
    }
    let settings = ["ManagedOOMMemoryPressure", "ManagedOOMSwap"];
    let mut all = ["-.slice", "buildgovernor.slice"]
        .into_iter()
        .flat_map(|it| settings.map(|setting| (it, setting)));
    let (slice, setting) = all.find(|(slice, setting)| unit_property(slice, setting) == "kill")?;
    Some(format!(
        "systemd-oomd may kill a build that would have waited or been restarted; set {setting}=auto on {slice}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn said(release: &str, changed: (&str, Option<&str>)) -> (String, String) {
        let Findings { problems, notes } = judge(|file| match file {
            _ if file == changed.0 => changed.1.map(str::to_owned),
            "sys/kernel/osrelease" => Some(release.to_owned()),
            _ => Some("1\n".to_owned()),
        });
        (problems.concat(), notes.concat())
    }

    #[test]
    fn each_cost_and_risk_is_named() {
        assert_eq!(said("6.12.9-amd64\n", ("", None)), Default::default());
        let (problems, notes) = said("6.6.1\n", ("", None));
        assert!(problems.is_empty() && notes.contains("than 6.9") && !notes.contains("than 6.5"));
        assert!(said("5.10.0-1\n", ("", None)).0.contains("older than 5.12"));
        assert!(said("7.2\n", ("pressure/memory", None)).1.contains("psi=1"));
        assert!(said("7.2\n", ("sys/vm/panic_on_oom", Some("2\n"))).0.contains("will panic"));
        let forbidden = ("sys/kernel/yama/ptrace_scope", Some("3\n"));
        assert!(said("7.2\n", forbidden).0.contains("no sandbox is governed"));
    }
}
