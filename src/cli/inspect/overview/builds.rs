//! The table of builds. On a narrow screen the lesser columns give way to the name.

use governor::feature::{MEM, MIB};
use governor::text::{briefly, counted, join, ordinal, size};
use governor::{Activity, GrantView, RestartsView};

use super::Overview;
use crate::cli::inspect::table::{GAP, line, widths};

const TITLES: [&str; 12] = [
    "ID", "NAME", "USER", "FROM", "STATE", "MEMORY", "GRANT", "CORES", "JOBS", "TIME", "LEFT",
    "NOTE",
];
const GIVE_WAY: [&str; 5] = ["FROM", "JOBS", "GRANT", "CORES", "USER"];
/// Columns give way until a name has this much, and it gets no more than the second beside a note.
const NAME_WIDTHS: [usize; 2] = [24, 44];
const LONGEST_USER: usize = 10;
const LONGEST_STATE: usize = 16;
const SHORTEST_NOTE: usize = 30;

#[derive(Clone, Copy, PartialEq)]
pub enum Notes {
    Apart,
    WhereTheyFit,
}

impl Overview {
    /// The titles, and then a line for each of `grants`.
    pub fn table(&self, grants: &[&GrantView], notes: Notes, width: usize) -> Vec<String> {
        let rows = [TITLES.map(str::to_owned)].into_iter();
        let rows = Vec::from_iter(rows.chain(grants.iter().map(|grant| self.cells(grant))));
        let widths = share_width(widths(&rows), notes, width);
        rows.iter().map(|row| line(row, &widths)).collect()
    }

    /// Why it waits, and whatever else the columns leave out.
    pub fn note(&self, grant: &GrantView) -> String {
        let mut notes = Vec::from_iter(Some(grant.reason.clone()).filter(|it| !it.is_empty()));
        notes.extend(
            (!grant.needs.is_empty()).then(|| format!("asked for {}", join(&grant.needs, ","))),
        );
        notes.extend(grant.groups.iter().map(|group| format!("in {group}")));
        notes.extend(grant.units.iter().flat_map(|(feature, indices)| {
            indices.iter().map(move |index| format!("holds {feature}/{index}"))
        }));
        notes.extend(
            grant.handles.iter().map(|(feature, open)| format!("{open} open on {feature}")),
        );
        let (vms, disk_bytes) = grant.usage.as_ref().map_or((0, 0), |it| (it.vms, it.disk_bytes));
        notes.extend((vms > 0).then(|| counted(vms as usize, "VM")));
        notes.extend((disk_bytes >= 1024 * MIB).then(|| format!("{} on disk", size(disk_bytes))));
        notes.extend(grant.overrides.iter().map(|set| format!("set to {set}")));
        notes.extend(restarts(grant.restarts));
        notes.join("; ")
    }

    fn cells(&self, grant: &GrantView) -> [String; 12] {
        let (usage, wait) = (grant.usage.as_ref(), grant.wait.as_ref());
        let state = match grant.activity {
            Activity::Waiting => format!("{}: {}", ordinal(grant.place as usize), grant.cause),
            Activity::Running if !grant.cause.is_empty() => format!("needs {}", grant.cause),
            Activity::Frozen => format!("frozen: {}", grant.cause),
            activity => activity.to_string(),
        };
        let about = if grant.estimated.iter().any(|name| name == MEM) { "~" } else { "" };
        let memory = wait.map_or(&grant.held, |wait| &wait.wanted).stated(MEM);
        let jobs = usage.map(|it| (it.running_jobs, it.held_jobs)).filter(|jobs| *jobs != (0, 0));
        let cells: [Option<String>; 12] = [
            Some(grant.id.to_string()),
            Some(grant.name.clone()),
            Some(self.user_name(grant.user).to_owned()),
            Some(grant.source.name().to_owned()),
            Some(state),
            usage.map(|usage| size(usage.memory_bytes)),
            memory.map(|bytes| format!("{about}{}", size(bytes))),
            usage.map(|usage| format!("{:.1}", usage.cores)),
            jobs.map(|(running, held)| format!("{running} of {}", running + held)),
            Some(in_one_unit(usage.map_or(grant.age_seconds, |usage| usage.running_seconds))),
            grant.seconds_left().map(|seconds| format!("~{}", in_one_unit(seconds.max(1)))),
            Some(self.note(grant)),
        ];
        cells.map(Option::unwrap_or_default)
    }
}

/// Nothing, if there were none.
pub fn restarts(RestartsView { count, lost_cpu_seconds }: RestartsView) -> Option<String> {
    let (restarts, lost) =
        (counted(count as usize, "restart"), briefly(lost_cpu_seconds.saturating_mul(1000)));
    (count > 0).then(|| format!("{restarts}, at a cost of {lost} of CPU time"))
}

fn share_width(mut widths: [usize; 12], notes: Notes, width: usize) -> [usize; 12] {
    let at = |title: &str| TITLES.iter().position(|it| *it == title).unwrap_or_default();
    let [name, note] = ["NAME", "NOTE"].map(|title| std::mem::take(&mut widths[at(title)]));
    let left = |widths: &[usize]| {
        width.saturating_sub(widths.iter().filter(|it| **it > 0).map(|it| it + GAP.len()).sum())
    };
    if left(&widths) < name {
        widths[at("USER")] = widths[at("USER")].min(LONGEST_USER);
        widths[at("STATE")] = widths[at("STATE")].min(LONGEST_STATE);
    }
    for title in GIVE_WAY {
        if left(&widths) < name.min(NAME_WIDTHS[0]) {
            widths[at(title)] = 0;
        }
    }
    let for_note = left(&widths).saturating_sub(name.min(NAME_WIDTHS[1]) + GAP.len());
    if notes == Notes::WhereTheyFit && for_note >= SHORTEST_NOTE {
        widths[at("NOTE")] = note.min(for_note);
    }
    widths[at("NAME")] = name.min(left(&widths)).max(1);
    widths
}

fn in_one_unit(seconds: u64) -> String {
    match seconds {
        0..100 => format!("{seconds}s"),
        100..5970 => format!("{}m", (seconds + 30) / 60),
        _ => format!("{:.1}h", seconds as f64 / 3600.0),
    }
}
