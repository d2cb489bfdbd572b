//! What `top` draws.

use governor::feature::{CPU, MEM, counts_bytes};
use governor::text::{briefly, ordinal, size};
use governor::{GrantView, State, Status};
use ratatui::Frame;
use ratatui::layout::Constraint::{self, Fill, Length};
use ratatui::layout::Layout;
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Paragraph, Row, Table, TableState, Wrap};

use crate::cli::inspect::status::summary;

const MOST_METERS: usize = 6;
const METER_NAME: usize = 8;
const METER_FIGURES: usize = 38;
const COLUMNS: [(&str, Constraint); 10] = [
    ("ID", Length(5)),
    ("NAME", Fill(1)),
    ("FROM", Length(6)),
    ("STATE", Length(7)),
    ("MEM", Length(6)),
    ("OF", Length(7)),
    ("CPU", Length(4)),
    ("JOBS", Length(6)),
    ("TIME", Length(7)),
    ("LEFT", Length(7)),
];

pub struct Screen {
    status: Status,
    is_stale: bool,
    selection: TableState,
}

impl Screen {
    pub fn new(mut status: Status) -> Self {
        status.grants.sort_by_key(|grant| (grant.place, grant.id));
        Self { status, is_stale: false, selection: TableState::new() }
    }

    /// With nothing, the last status stays, marked as old.
    pub fn update(&mut self, status: Option<Status>) {
        self.is_stale = status.is_none();
        let Some(mut status) = status else { return };
        status.grants.sort_by_key(|grant| (grant.place, grant.id));
        let selected = self.selected().map(|grant| grant.id);
        let moved = status.grants.iter().position(|grant| Some(grant.id) == selected);
        self.selection.select(moved.or(self.selection.selected()));
        self.status = status;
    }

    pub fn move_by(&mut self, rows: isize) {
        let last = self.status.grants.len().saturating_sub(1);
        let moved = self.selection.selected().map_or(0, |row| row.saturating_add_signed(rows));
        self.selection.select(Some(moved.min(last)));
    }

    pub fn draw(&mut self, frame: &mut Frame<'_>) {
        let heading = self.heading(frame.area().width.into());
        let parts = [Length(heading.len() as u16 + 1), Fill(1), Length(3)];
        let [top, middle, bottom] = Layout::vertical(parts).areas(frame.area());
        frame.render_widget(Paragraph::new(heading), top);
        frame.render_widget(Paragraph::new(self.footing()).wrap(Wrap { trim: true }), bottom);
        let table = Table::new(self.status.grants.iter().map(row), COLUMNS.map(|(_, width)| width))
            .header(Row::new(COLUMNS.map(|(title, _)| title)).bold())
            .column_spacing(2)
            .row_highlight_style(ratatui::style::Modifier::REVERSED);
        frame.render_stateful_widget(table, middle, &mut self.selection);
    }

    fn selected(&self) -> Option<&GrantView> {
        self.status.grants.get(self.selection.selected()?)
    }

    fn heading(&self, width: usize) -> Vec<Line<'static>> {
        let mut names: Vec<&str> = self.status.host.capacity.iter().map(|(name, _)| name).collect();
        names.sort_by_key(|name| ![CPU, MEM].contains(name));
        let mut lines: Vec<Line<'static>> =
            vec![Line::from(vec!["buildgovernor  ".bold(), summary(&self.status).into()])];
        lines.extend(names.into_iter().take(MOST_METERS).map(|name| self.meter(name, width)));
        let stale = self.is_stale.then_some("the agent does not answer, so this is old");
        let warnings = stale.into_iter().chain(self.status.unenforced.iter().map(String::as_str));
        lines.extend(warnings.take(2).map(|warning| format!("warning: {warning}").yellow().into()));
        lines
    }

    /// Solid for what is in use, and shaded for what is only granted.
    fn meter(&self, name: &str, width: usize) -> Line<'static> {
        let (host, usages) =
            (&self.status.host, self.status.grants.iter().filter_map(|grant| grant.usage.as_ref()));
        let total = host.capacity.get(name) as f64;
        let granted = total - host.remaining.get(name) as f64;
        let used: Option<f64> = match name {
            CPU => Some(usages.fold(0.0, |sum, usage| sum + usage.cores)),
            MEM => Some(usages.fold(0.0, |sum, usage| sum + usage.memory_bytes as f64)),
            _ => None,
        };
        let spell = |amount: f64| match name {
            _ if counts_bytes(name) => size(amount as u64),
            _ => ((amount * 10.0).round() / 10.0).to_string(),
        };
        let in_use = used.map(|used| format!("{} in use, ", spell(used))).unwrap_or_default();
        let length = width.saturating_sub(METER_NAME + METER_FIGURES + 1);
        let cells =
            |amount: f64| ((amount / total.max(1.0) * length as f64).round() as usize).min(length);
        let solid = cells(used.unwrap_or(granted));
        let shaded = cells(granted).saturating_sub(solid);
        Line::from(vec![
            Span::from(format!("{name:METER_NAME$.7}")),
            "█".repeat(solid).green(),
            "▒".repeat(shaded).green(),
            "·".repeat(length - solid - shaded).dark_gray(),
            format!(" {in_use}{} granted of {}", spell(granted), spell(total)).into(),
        ])
    }

    /// Why the selected build waits, or else the first that does.
    fn footing(&self) -> Vec<Line<'static>> {
        let first_waiter = || self.status.grants.iter().find(|grant| !grant.reason.is_empty());
        let account = match self.selected().or_else(first_waiter) {
            Some(it) if !it.reason.is_empty() => format!("{}: {}", it.name, it.reason),
            Some(it) if it.needs.is_empty() => format!("{} declares nothing", it.name),
            Some(it) => format!("{} has {}", it.name, it.needs.join(",")),
            None => String::new(),
        };
        vec!["↑↓ select   q quit".dark_gray().into(), account.into()]
    }
}

fn row(grant: &GrantView) -> Row<'static> {
    let usage = grant.usage.as_ref();
    let (state, colour) = match grant.state {
        State::Waiting => (ordinal(grant.place as usize), Color::Yellow),
        _ if grant.paused => ("paused".to_owned(), Color::Magenta),
        _ if usage.is_some_and(|usage| usage.frozen) => ("frozen".to_owned(), Color::Cyan),
        _ if usage.is_none() => ("held".to_owned(), Color::Reset),
        _ if grant.restarts.count > 0 => {
            (format!("try {}", grant.restarts.count + 1), Color::Reset)
        }
        _ => ("running".to_owned(), Color::Reset),
    };
    let about = if grant.estimated.iter().any(|name| name == MEM) { "~" } else { "" };
    let seconds = |seconds: u64| {
        if seconds < 10 { format!("{seconds}s") } else { briefly(seconds.saturating_mul(1000)) }
    };
    let cells: [Option<String>; 10] = [
        Some(grant.id.to_string()),
        Some(grant.name.clone()),
        Some(grant.source.name().to_owned()),
        Some(state),
        usage.map(|usage| size(usage.memory_bytes)),
        grant.held.stated(MEM).map(|bytes| format!("{about}{}", size(bytes))),
        usage.map(|usage| format!("{:.1}", usage.cores)),
        usage.map(|it| format!("{}+{}", it.running_jobs, it.held_jobs)),
        Some(seconds(usage.map_or(grant.age_seconds, |usage| usage.running_seconds))),
        usage.and_then(|usage| usage.seconds_left).filter(|left| *left > 0).map(seconds),
    ];
    Row::new(cells.map(Option::unwrap_or_default)).fg(colour)
}
