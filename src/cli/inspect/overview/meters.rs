//! A bar for each counted feature.

use governor::feature::{CPU, MEM};
use governor::text::{plain_name, with_unit};
use textwrap::core::display_width;

use super::Overview;
use crate::cli::inspect::table::{GAP, fit};

const LONGEST_NAME: usize = 16;
const LONGEST_BAR: usize = 60;

/// Its parts make one line.
pub struct Meter {
    pub name: String,
    /// Solid for what is in use, and shaded for what is only granted.
    pub taken: String,
    pub rest: String,
    pub figures: String,
}

impl Overview {
    pub fn meters(&self, width: usize) -> Vec<Meter> {
        let mut names: Vec<&str> = self.status.host.capacity.iter().map(|(name, _)| name).collect();
        names.sort_by_key(|name| ![CPU, MEM].contains(name));
        let readings = Vec::from_iter(names.iter().map(|name| (plain_name(name), self.read(name))));
        let name_width =
            readings.iter().map(|it| display_width(it.0)).max().unwrap_or(0).min(LONGEST_NAME);
        let figures_width = readings.iter().map(|(_, it)| it.1.len()).max().unwrap_or(0);
        // In steps, so that the bars keep their length while the figures change.
        let beside = (name_width + figures_width + 2 * GAP.len()).next_multiple_of(8);
        let length = width.saturating_sub(beside).min(LONGEST_BAR);
        let meter = |(name, (parts, figures)): (&str, ([f64; 2], String))| {
            let [used, granted] =
                parts.map(|it| ((it * length as f64).round() as usize).min(length));
            Meter {
                name: fit(name, name_width) + GAP,
                taken: "█".repeat(used) + &"▒".repeat(granted.saturating_sub(used)),
                rest: "·".repeat(length - used.max(granted)),
                figures: format!("{GAP}{figures}"),
            }
        };
        readings.into_iter().map(meter).collect()
    }

    /// The parts that are in use and granted, and the same in words.
    fn read(&self, name: &str) -> ([f64; 2], String) {
        let total = self.status.host.capacity.get(name);
        let granted = total.saturating_sub(self.status.host.remaining.get(name));
        let usages = self.status.grants.iter().filter_map(|grant| grant.usage.as_ref());
        let of_total =
            format!("{} of {} granted", with_unit(name, granted), with_unit(name, total));
        let (used, figures): (f64, String) = match name {
            CPU => {
                let used = usages.fold(0.0, |sum, usage| sum + usage.cores).min(total as f64);
                let declared = (granted > 0).then(|| format!(", {granted} granted"));
                (used, format!("{used:.1} of {total} in use{}", declared.unwrap_or_default()))
            }
            MEM => {
                let used: u64 = usages.map(|usage| usage.memory_bytes).sum();
                (used as f64, format!("{of_total}, {} in use", with_unit(name, used)))
            }
            _ => (granted as f64, of_total),
        };
        ([used, granted as f64].map(|amount| amount / total.max(1) as f64), figures)
    }
}
