//! What `top` draws.

use governor::{Activity, GrantView};
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::Layout;
use ratatui::style::{Color, Modifier, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{List, ListState, Paragraph};

use crate::cli::inspect::overview::{Meter, Notes, Overview, wrap};

/// The rest of the screen is for the builds.
const MOST_METERS: usize = 4;
const MOST_WARNING_LINES: usize = 3;
const NOTE_LINES: u16 = 3;

pub struct Screen {
    overview: Overview,
    is_stale: bool,
    selection: ListState,
}

impl Screen {
    pub fn new(overview: Overview) -> Self {
        Self { overview, is_stale: false, selection: ListState::default() }
    }

    /// With nothing, the last one stays, marked as old.
    pub fn update(&mut self, overview: Option<Overview>) {
        self.is_stale = overview.is_none();
        let Some(overview) = overview else { return };
        let selected = self.selected().map(|grant| grant.id);
        let moved = overview.status.grants.iter().position(|grant| Some(grant.id) == selected);
        self.selection.select(moved.or(self.selection.selected()));
        self.overview = overview;
    }

    pub fn move_by(&mut self, rows: isize) {
        let last = self.overview.status.grants.len().saturating_sub(1);
        let moved = self.selection.selected().map_or(0, |row| row.saturating_add_signed(rows));
        self.selection.select(Some(moved.min(last)));
    }

    pub fn draw(&mut self, frame: &mut Frame<'_>) {
        let width = usize::from(frame.area().width);
        let grants: Vec<&GrantView> = self.overview.status.grants.iter().collect();
        let mut rows = self.overview.table(&grants, Notes::WhereTheyFit, width).into_iter();
        let mut heading = self.heading(width);
        heading.extend([Line::default(), rows.next().unwrap_or_default().bold().into()]);
        let parts = [Length(heading.len() as u16), Fill(1), Length(NOTE_LINES), Length(1)];
        let [top, middle, note, keys] = Layout::vertical(parts).areas(frame.area());
        let rows = rows.zip(&grants).map(|(row, grant)| row.fg(colour(grant.activity)));
        let list = List::new(rows).highlight_style(Modifier::REVERSED);
        frame.render_widget(Paragraph::new(heading), top);
        frame.render_stateful_widget(list, middle, &mut self.selection);
        frame.render_widget(Paragraph::new(wrap(&self.note(), "", width).join("\n")), note);
        let (first, all) = (self.selection.offset(), grants.len());
        let last = all.min(first + usize::from(middle.height));
        let range =
            (last - first.min(last) < all).then(|| format!("   {} to {last} of {all}", first + 1));
        frame.render_widget(format!("↑↓ select   q quit{}", range.unwrap_or_default()).dim(), keys);
    }

    fn selected(&self) -> Option<&GrantView> {
        self.overview.status.grants.get(self.selection.selected()?)
    }

    fn heading(&self, width: usize) -> Vec<Line<'static>> {
        let headline = match self.is_stale {
            true => "The agent does not answer, so this is old.".to_owned(),
            false => self.overview.headline(),
        };
        let mut lines =
            Vec::from_iter(wrap(&headline, "", width).into_iter().map(|it| Line::from(it).bold()));
        let warnings = [self.overview.steering(), self.overview.warnings()].concat();
        let warnings = warnings.iter().flat_map(|text| wrap(text, "", width));
        lines.extend(warnings.take(MOST_WARNING_LINES).map(|line| Line::from(line).yellow()));
        let meter = |Meter { name, taken, rest, figures }| {
            Line::from(vec![name.into(), taken.green(), rest.dim(), figures.into()])
        };
        lines.extend(self.overview.meters(width).into_iter().take(MOST_METERS).map(meter));
        lines
    }

    /// Of the selected build, or else of one that waits.
    fn note(&self) -> String {
        let Some(grant) = self.selected().or(self.overview.first_waiter()) else {
            return String::new();
        };
        let note = Some(self.overview.note(grant)).filter(|note| !note.is_empty());
        format!("{}: {}", grant.name, note.as_deref().unwrap_or("asked for nothing"))
    }
}

fn colour(activity: Activity) -> Color {
    match activity {
        Activity::Waiting => Color::Yellow,
        Activity::Paused => Color::Magenta,
        Activity::Frozen | Activity::Restarting => Color::Cyan,
        _ => Color::Reset,
    }
}
