//! `status`. On a terminal it keeps to one screen, so that the first line is never scrolled away.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use governor::text::{join, size};
use governor::{Activity, GrantView, HostView, Id};

use super::overview::{Meter, Notes, Overview, restarts, wrap};
use super::table::table;
use crate::cli::locate;

const NOTE_INDENT: &str = "    ";
/// The builds get this many lines, however much there is to say of the host.
const LEAST_ROWS: usize = 8;

/// A pipe has no bounds.
#[derive(Clone, Copy)]
pub struct Space {
    pub columns: usize,
    pub rows: usize,
}

pub async fn status(json: bool, all: bool) -> Result<()> {
    let status = locate::connect().await?.status().await?;
    if json {
        print_line!("{}", serde_json::to_string_pretty(&status)?);
        return Ok(());
    }
    let terminal = rustix::termios::tcgetwinsize(std::io::stdout()).ok();
    let bound = |count: u16| if count == 0 { usize::MAX } else { count.into() };
    let [columns, rows] = terminal.map_or([0, 0], |it| [it.ws_col, it.ws_row]).map(bound);
    print_line!("{}", render(&Overview::new(status), Space { columns, rows }, all).join("\n"));
    Ok(())
}

pub fn render(overview: &Overview, Space { columns, rows }: Space, all: bool) -> Vec<String> {
    let mut lines = host(overview, columns, all);
    let grants: Vec<&GrantView> = overview.status.grants.iter().collect();
    if grants.is_empty() {
        return lines;
    }
    lines.push(String::new());
    // The prompt needs a row too.
    let rows = rows.saturating_sub(lines.len() + 1).max(LEAST_ROWS);
    let whole = builds(overview, &grants, |_| true, columns);
    lines.extend(if all || whole.len() <= rows {
        whole
    } else {
        selection(overview, Space { columns, rows })
    });
    lines
}

fn host(overview: &Overview, columns: usize, all: bool) -> Vec<String> {
    let status = &overview.status;
    let paragraphs =
        |texts: Vec<String>| texts.into_iter().flat_map(|text| wrap(&text, "", columns));
    let opening = [vec![overview.headline()], overview.warnings(), overview.steering()].concat();
    let mut lines: Vec<String> = paragraphs(opening).chain([String::new()]).collect();
    let meters = overview.meters(columns.min(100)).into_iter();
    lines.extend(
        meters.map(|Meter { name, taken, rest, figures }| [name, taken, rest, figures].concat()),
    );
    let features = &status.host.features;
    let remarks = [
        (!features.is_empty())
            .then(|| format!("Offered without a count: {}.", join(features, ", "))),
        restarts(status.restarts).map(|it| format!("Since the agent started: {it}.")),
        all.then(|| for_dispatchers(&status.host)),
    ];
    lines.extend(paragraphs(remarks.into_iter().flatten().collect()));
    let units = status.units.iter().map(|unit| {
        let holder = unit.holder.map(|id| id.to_string()).unwrap_or_default();
        let nodes = join(unit.nodes.iter().map(|node| node.display()), " ");
        [format!("{}/{}", unit.feature, unit.index), unit.state.clone(), holder, nodes]
    });
    if !status.units.is_empty() {
        lines.push(String::new());
        lines.extend(table(["UNIT", "STATE", "HOLDER", "NODES"], units).lines().map(str::to_owned));
    }
    lines
}

fn for_dispatchers(host: &HostView) -> String {
    let verdict = if host.accepting {
        "accepting".to_owned()
    } else {
        format!("not accepting: {}", host.reason)
    };
    let pressure =
        join(host.pressure.iter().map(|(name, share)| format!("; {name} pressure {share:.2}")), "");
    let (load, speed, disk) = (host.load, host.speed, size(host.free_disk));
    format!(
        "Dispatchers are told: {verdict}; load {load:.2}; speed {speed}; {disk} of disk free{pressure}."
    )
}

fn builds(
    overview: &Overview,
    grants: &[&GrantView],
    has_note: impl Fn(Id) -> bool,
    columns: usize,
) -> Vec<String> {
    let mut rows = overview.table(grants, Notes::Apart, columns).into_iter();
    let mut lines = Vec::from_iter(rows.next());
    for (grant, row) in grants.iter().zip(rows) {
        lines.push(row);
        let note = Some(overview.note(grant)).filter(|note| has_note(grant.id) && !note.is_empty());
        lines.extend(note.iter().flat_map(|note| wrap(note, NOTE_INDENT, columns)));
    }
    lines
}

/// As many builds as fit, of each activity in turn, and the viewer's own before others.
fn selection(overview: &Overview, Space { columns, rows }: Space) -> Vec<String> {
    let grants = &overview.status.grants;
    let explained = overview.first_waiter().map(|grant| grant.id);
    let mut ranked: Vec<&GrantView> = grants.iter().collect();
    let mut turns: BTreeMap<(Activity, bool), usize> = BTreeMap::new();
    let turn_of = |grant: &GrantView| {
        let turn = turns.entry((grant.activity, grant.user == overview.viewer)).or_default();
        *turn += 1;
        (grant.id, *turn)
    };
    let turns: BTreeMap<Id, usize> = grants.iter().map(turn_of).collect();
    ranked.sort_by_key(|it| {
        (Some(it.id) != explained, turns.get(&it.id), it.user != overview.viewer)
    });
    let with = |count: usize| {
        let chosen: BTreeSet<Id> = ranked.iter().take(count).map(|grant| grant.id).collect();
        let (shown, hidden): (Vec<&GrantView>, Vec<&GrantView>) =
            grants.iter().partition(|it| chosen.contains(&it.id));
        let lines = builds(overview, &shown, |id| Some(id) == explained, columns);
        [lines, wrap(&sum_up(&hidden), "", columns)].concat()
    };
    (2..rows).rev().map(with).find(|lines| lines.len() <= rows).unwrap_or_else(|| with(1))
}

fn sum_up(hidden: &[&GrantView]) -> String {
    let mut counts: BTreeMap<(Activity, &str), usize> = BTreeMap::new();
    for grant in hidden {
        let cause = if grant.activity == Activity::Waiting { grant.cause.as_str() } else { "" };
        *counts.entry((grant.activity, cause)).or_default() += 1;
    }
    let phrase = |((activity, cause), count): ((Activity, &str), usize)| match cause {
        "" => format!("{count} {activity}"),
        _ => format!("{count} waiting for {cause}"),
    };
    let more = (!hidden.is_empty())
        .then(|| format!("Not shown: {}. ", join(counts.into_iter().map(phrase), ", ")));
    format!("{}`status --all` shows everything.", more.unwrap_or_default())
}
