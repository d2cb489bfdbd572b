//! The agent's own log, on standard error. Whatever collects it adds the time.

use std::fmt;

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;

const LEVEL_VARIABLE: &str = "BUILDGOVERNOR_LOG";

struct Lines {
    to_journal: bool,
}

pub fn start(usual: Level) {
    let level: Level =
        std::env::var(LEVEL_VARIABLE).ok().and_then(|level| level.parse().ok()).unwrap_or(usual);
    let lines = Lines { to_journal: is_journal() };
    let output = tracing_subscriber::fmt()
        .log_internal_errors(false)
        .event_format(lines)
        .with_writer(std::io::stderr)
        .with_max_level(level);
    let _ = tracing::subscriber::set_global_default(
        output.finish().with(Targets::new().with_target(env!("CARGO_CRATE_NAME"), level)),
    );
}

/// The variable alone is not enough, since a service's children inherit it with any redirection.
fn is_journal() -> bool {
    let stream = rustix::fs::fstat(std::io::stderr())
        .map(|stream| format!("{}:{}", stream.st_dev, stream.st_ino));
    stream
        .is_ok_and(|stream| std::env::var("JOURNAL_STREAM").is_ok_and(|journal| journal == stream))
}

impl<S, N> FormatEvent<S, N> for Lines
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let (priority, word) = match *event.metadata().level() {
            Level::ERROR => (3, "error: "),
            Level::WARN => (4, "warning: "),
            Level::INFO => (6, ""),
            _ => (7, ""),
        };
        if self.to_journal {
            write!(line, "<{priority}>")?
        } else {
            write!(line, "buildgovernor: {word}")?
        }
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}
