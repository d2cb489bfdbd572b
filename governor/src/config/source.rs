//! The file's text, and errors that point at places in it.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::{Config, file};
use crate::text::{label, steers_display};

#[derive(Clone, Debug, thiserror::Error)]
pub struct ConfigError {
    path: PathBuf,
    line: Option<usize>,
    message: String,
}

impl ConfigError {
    pub fn of_whole_file(path: &Path, message: String) -> Self {
        Self { path: path.to_owned(), line: None, message }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = self.line.map_or(String::new(), |line| format!(":{line}"));
        write!(out, "{}{line}: {}", self.path.display(), self.message)
    }
}

pub(super) struct Source<'a> {
    path: &'a Path,
    pub text: &'a str,
}

impl Source<'_> {
    pub fn line(&self, span: &Range<usize>) -> usize {
        line_at(self.text.as_bytes(), span.start)
    }

    pub fn error(&self, span: Range<usize>, message: impl fmt::Display) -> ConfigError {
        let message = message.to_string().replace('\n', "; ").replace(steers_display, "?");
        ConfigError { path: self.path.to_owned(), line: Some(self.line(&span)), message }
    }

    /// Adds the line itself, since the TOML parser's messages do not name the key.
    pub fn syntax_error(&self, error: &toml::de::Error) -> ConfigError {
        let span = error.span().unwrap_or_default();
        let line = self.text.lines().nth(self.line(&span) - 1).unwrap_or_default();
        let is_lookalike = |c: &char| {
            !c.is_ascii() && (c.is_whitespace() || ('\u{2018}'..='\u{201f}').contains(c))
        };
        let hint = line
            .chars()
            .find(is_lookalike)
            .map(|c| format!("; replace its U+{:04X} with a plain space or quote", u32::from(c)));
        self.error(
            span,
            format_args!(
                "{}, in: {}{}",
                error.message().trim(),
                label(line.trim()),
                hint.unwrap_or_default()
            ),
        )
    }
}

fn line_at(bytes: &[u8], offset: usize) -> usize {
    1 + bytes.iter().take(offset).filter(|byte| **byte == b'\n').count()
}

impl Config {
    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Self, ConfigError> {
        let fail = |offset: usize, message: &str| ConfigError {
            path: path.to_owned(),
            line: Some(line_at(bytes, offset)),
            message: message.to_owned(),
        };
        if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") || bytes.contains(&0) {
            return Err(fail(0, "the file is UTF-16 or binary; save it as UTF-8"));
        }
        let text = std::str::from_utf8(bytes).map_err(|error| {
            fail(error.valid_up_to(), "this line is not UTF-8; save the file as UTF-8")
        })?;
        file::parse(&Source { path, text: text.trim_start_matches('\u{feff}') })
    }
}
