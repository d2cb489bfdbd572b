//! `status` and `why`.

use std::time::Duration;

use anyhow::{Result, ensure};
use governor::feature::{MIB, spell_rounded};
use governor::text::{briefly, join, label, size};
use governor::{GrantView, HostView, RestartsView, State, Status};

use crate::cli::locate;

pub async fn status(json: bool) -> Result<()> {
    let status = locate::connect().await?.status().await?;
    print_line!("{}", if json { serde_json::to_string_pretty(&status)? } else { render(&status) });
    Ok(())
}

pub async fn why(name: &str) -> Result<()> {
    let stories = locate::connect().await?.call(|agent| agent.why(name)).await?;
    ensure!(
        !stories.is_empty(),
        "no running, waiting or recent build matches `{}`; `buildgovernor status` lists them",
        label(name)
    );
    for (id, name, state, lines) in stories {
        let remark = if lines.is_empty() { "; it did not wait, and was not killed" } else { "" };
        print_line!("{name} ({id}): {state}{remark}");
        lines.iter().for_each(|line| print_line!("  {line}"));
    }
    Ok(())
}

fn render(status: &Status) -> String {
    let host = &status.host;
    let counted = host.capacity.iter().map(|(name, offered)| {
        let spell = |amount: u64| spell_rounded(name, amount);
        [name.to_owned(), spell(offered), spell(host.remaining.get(name))]
    });
    let uncounted =
        host.features.iter().map(|name| [name.clone(), "unlimited".to_owned(), String::new()]);
    let units = status.units.iter().map(|unit| {
        let holder = unit.holder.map(|id| id.to_string()).unwrap_or_default();
        let nodes = join(unit.nodes.iter().map(|node| node.display()), " ");
        [format!("{}/{}", unit.feature, unit.index), unit.state.clone(), holder, nodes]
    });
    let grant_columns = ["ID", "NAME", "FROM", "STATE", "AGE", "JOBS", "NEEDS", "NOTE"];
    let sections: [String; 5] = [
        format!("{}\n{}", summary(status), health(host)),
        table(["FEATURE", "OFFERED", "LEFT"], counted.chain(uncounted)),
        table(["UNIT", "STATE", "HOLDER", "NODES"], units),
        table(grant_columns, status.grants.iter().map(grant_row)),
        join(status.unenforced.iter().map(|sentence| format!("warning: {sentence}")), "\n"),
    ];
    join(sections.iter().filter(|section| !section.is_empty()), "\n\n")
}

pub fn summary(status: &Status) -> String {
    let host = &status.host;
    let running = status.grants.iter().filter(|grant| grant.state == State::Granted).count();
    let mut summary = format!("{running} running, {} waiting; load {:.2}", host.waiting, host.load);
    summary.extend((!host.accepting).then(|| format!("; not accepting: {}", host.reason)));
    summary.extend(status.overrides.iter().map(|set| format!("; set to {set}")));
    summary.extend(restarts(status.restarts).map(|restarts| format!("; {restarts}")));
    summary
}

/// Nothing, if there were none.
pub fn restarts(RestartsView { count, lost_cpu_seconds }: RestartsView) -> Option<String> {
    let lost = briefly(lost_cpu_seconds.saturating_mul(1000));
    (count > 0).then(|| format!("restarts: {count}, at a cost of {lost} of CPU time"))
}

fn health(host: &HostView) -> String {
    let pressure = host.pressure.iter().map(|(name, share)| format!("{name} {share:.2}"));
    let (speed, disk, pressure) = (host.speed, host.free_disk / MIB, join(pressure, ", "));
    let accepting = if host.accepting { "accepting; " } else { "" };
    format!("{accepting}speed {speed}; {disk} MiB of disk free; pressure [{pressure}]")
}

fn grant_row(grant: &GrantView) -> [String; 8] {
    let held = grant.held.iter().filter(|(name, _)| grant.estimated.iter().any(|it| it == name));
    let estimates = held.map(|(name, amount)| format!("{name}:~{}", spell_rounded(name, amount)));
    let mut notes: Vec<String> = grant.groups.iter().map(|group| format!("in {group}")).collect();
    notes.extend(grant.units.iter().flat_map(|(feature, indices)| {
        indices.iter().map(move |index| format!("holds {feature}/{index}"))
    }));
    notes.extend(grant.handles.iter().map(|(feature, open)| format!("{open} open on {feature}")));
    let (vms, disk_bytes) = grant.usage.as_ref().map_or((0, 0), |it| (it.vms, it.disk_bytes));
    notes.extend((vms > 0).then(|| format!("{vms} VM{}", if vms == 1 { "" } else { "s" })));
    notes.extend((disk_bytes >= MIB).then(|| format!("{} on disk", size(disk_bytes))));
    notes.extend(grant.overrides.iter().map(|set| format!("set to {set}")));
    notes.extend(restarts(grant.restarts));
    notes.extend(Some(grant.reason.clone()).filter(|reason| !reason.is_empty()));
    [
        grant.id.to_string(),
        grant.name.clone(),
        grant.source.name().to_owned(),
        grant.state.name().to_owned(),
        humantime::format_duration(Duration::from_secs(grant.age_seconds)).to_string(),
        if grant.jobs > 0 { grant.jobs.to_string() } else { String::new() },
        join(grant.needs.iter().cloned().chain(estimates), ","),
        notes.join(", "),
    ]
}

/// Empty if there are no rows.
pub fn table<const N: usize>(titles: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<[String; N]> = [titles.map(str::to_owned)].into_iter().chain(rows).collect();
    let width = |at: usize| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}"));
        join(cells, "  ").trim_end().to_owned()
    };
    if rows.len() > 1 { join(rows.iter().map(line), "\n") } else { String::new() }
}
