//! `status` and `why`.

use std::time::Duration;

use anyhow::{Result, ensure};
use governor::feature::{MIB, spell_rounded};
use governor::text::{join, label};

use crate::agent::{GrantView, HostView, State, Status};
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
    let sections: [String; 5] = [
        format!("{}\n{}", summary(status), health(host)),
        table(["FEATURE", "OFFERED", "LEFT"], counted.chain(uncounted).collect()),
        table(["UNIT", "STATE", "HOLDER", "NODES"], units.collect()),
        table(
            ["ID", "NAME", "FROM", "STATE", "AGE", "JOBS", "NEEDS", "NOTE"],
            status.grants.iter().map(grant_row).collect(),
        ),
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
    summary
}

fn health(host: &HostView) -> String {
    let pressure = host.pressure.iter().map(|(name, share)| format!("{name} {share:.2}"));
    format!(
        "{}speed {}; {} MiB of disk free; pressure [{}]",
        if host.accepting { "accepting; " } else { "" },
        host.speed,
        host.free_disk / MIB,
        join(pressure, ", ")
    )
}

fn grant_row(grant: &GrantView) -> [String; 8] {
    let estimates =
        grant.held.iter().filter(|(name, _)| grant.estimated.iter().any(|it| it == name));
    let estimates =
        estimates.map(|(name, amount)| format!("{name}:~{}", spell_rounded(name, amount)));
    let mut notes: Vec<String> = grant.groups.iter().map(|group| format!("in {group}")).collect();
    notes.extend(grant.units.iter().flat_map(|(feature, indices)| {
        indices.iter().map(move |index| format!("holds {feature}/{index}"))
    }));
    notes.extend(grant.handles.iter().map(|(feature, open)| format!("{open} open on {feature}")));
    notes.extend(grant.overrides.iter().map(|set| format!("set to {set}")));
    notes.extend(Some(grant.reason.clone()).filter(|reason| !reason.is_empty()));
    let age = humantime::format_duration(Duration::from_secs(grant.age_seconds)).to_string();
    [
        grant.id.to_string(),
        grant.name.clone(),
        grant.source.name().to_owned(),
        grant.state.name().to_owned(),
        age,
        if grant.jobs > 0 { grant.jobs.to_string() } else { String::new() },
        join(grant.needs.iter().cloned().chain(estimates), ","),
        notes.join(", "),
    ]
}

/// Empty if there are no rows.
pub fn table<const N: usize>(heading: [&str; N], rows: Vec<[String; N]>) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let rows: Vec<[String; N]> = [heading.map(str::to_owned)].into_iter().chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}"));
        join(cells, "  ").trim_end().to_owned()
    };
    join(rows.iter().map(line), "\n")
}
