//! The agent's own log: in the journal if standard error leads there, else on standard error.

use std::fmt::Debug;

use governor::text::steers_display;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_journald::{Priority, PriorityMappings};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

const LEVEL_VARIABLE: &str = "BUILDGOVERNOR_LOG";

pub fn start(usual: Level) {
    let level: Level =
        std::env::var(LEVEL_VARIABLE).ok().and_then(|level| level.parse().ok()).unwrap_or(usual);
    let subscriber = tracing_subscriber::registry()
        .with(journal().map_or_else(|| PlainLines.boxed(), Layer::boxed))
        .with(Targets::new().with_target(env!("CARGO_CRATE_NAME"), level));
    let _ = tracing::subscriber::set_global_default(subscriber);
}

/// Present if standard error is the journal. `JOURNAL_STREAM` alone does not show that, since a
/// service's children inherit it even when their output is redirected.
fn journal() -> Option<tracing_journald::Layer> {
    let stderr = rustix::fs::fstat(std::io::stderr()).ok()?;
    let stream = format!("{}:{}", stderr.st_dev, stderr.st_ino);
    std::env::var("JOURNAL_STREAM").ok().filter(|journal| *journal == stream)?;
    let (info, debug) = (Priority::Informational, Priority::Debug);
    let priorities = PriorityMappings { info, debug, ..PriorityMappings::new() };
    Some(tracing_journald::layer().ok()?.with_priority_mappings(priorities))
}

/// In the form of the commands' own messages. Whatever collects them adds the time.
struct PlainLines;

impl<S: Subscriber> Layer<S> for PlainLines {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = String::from(match *event.metadata().level() {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            _ => "",
        });
        event.record(&mut |_: &Field, message: &dyn Debug| line += &format!("{message:?}"));
        super::complain(line.replace(steers_display, "?"));
    }
}
