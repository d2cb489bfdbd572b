//! Columns of text.

use governor::text::join;
use textwrap::core::display_width;
use unicode_truncate::{Alignment, UnicodeTruncateStr};

pub const GAP: &str = "  ";

/// Empty if there are no rows.
pub fn table<const N: usize>(titles: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<[String; N]> = [titles.map(str::to_owned)].into_iter().chain(rows).collect();
    let widths = widths(&rows);
    if rows.len() > 1 {
        join(rows.iter().map(|row| line(row, &widths)), "\n")
    } else {
        String::new()
    }
}

/// What each column needs.
pub fn widths<const N: usize>(rows: &[[String; N]]) -> [usize; N] {
    std::array::from_fn(|at| rows.iter().map(|row| display_width(&row[at])).max().unwrap_or(0))
}

/// A column of no width is left out.
pub fn line(cells: &[String], widths: &[usize]) -> String {
    let shown = cells.iter().zip(widths).filter(|(_, width)| **width > 0);
    join(shown.map(|(cell, width)| fit(cell, *width)), GAP).trim_end().to_owned()
}

pub fn fit(text: &str, width: usize) -> String {
    let cut = || format!("{}…", text.unicode_truncate(width.saturating_sub(1)).0);
    let text = if display_width(text) > width { cut() } else { text.to_owned() };
    text.unicode_pad(width, Alignment::Left, false).into_owned()
}
