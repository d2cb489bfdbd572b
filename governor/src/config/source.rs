//! The text of the file and its fragments, the values in it, and errors that name the line of a wrong one.

use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::str::from_utf8;

use toml::Spanned;

use super::Config;
use super::devices::Devices;
use super::file::File;
use crate::feature::{MEM, parse_amount};
use crate::text::{label, steers_display};

/// The error is a message, with the span that it is about.
pub(super) type Result<T> = std::result::Result<T, Spanned<String>>;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

/// The file or one fragment, once it is known to have the right shape.
struct Source<'a> {
    path: &'a Path,
    text: &'a str,
    file: File,
}

impl ConfigError {
    pub fn of_whole_file(path: &Path, message: String) -> Self {
        Self(format!("{}: {message}", path.display()).replace(steers_display, "?"))
    }

    fn at(path: &Path, line: usize, message: &str) -> Self {
        let message = format!("{}:{line}: {}", path.display(), message.replace('\n', "; "));
        Self(message.replace(steers_display, "?"))
    }

    fn within(path: &Path, text: &str, mistake: Spanned<String>) -> Self {
        Self::at(path, line_at(text.as_bytes(), mistake.span().start), mistake.get_ref())
    }
}

impl Config {
    pub fn parse(path: &Path, bytes: &[u8]) -> std::result::Result<Self, ConfigError> {
        Self::merge([(path, bytes)])
    }

    /// The file, and then its fragments. Where two say the same thing, the later one counts.
    pub fn merge<'a>(
        parts: impl IntoIterator<Item = (&'a Path, &'a [u8])>,
    ) -> std::result::Result<Self, ConfigError> {
        let sources = parts.into_iter().map(Source::parse);
        let sources: Vec<Source<'_>> = sources.collect::<std::result::Result<_, _>>()?;
        let mut config = Config::default();
        // Groups decide how the features in any of them are read, and devices are held against all features.
        if sources.iter().any(|source| source.file.has_groups()) {
            config.groups.clear();
        }
        for source in &sources {
            source.locate(source.file.add_groups(&mut config.groups))?;
        }
        for (index, source) in sources.iter().enumerate() {
            let fragment = (index > 0).then_some(source.path);
            source.locate(source.file.apply(&mut config, source.text, fragment))?;
        }
        config.tools.extend(sources.iter().flat_map(|source| source.file.extra_tools()));
        let mut devices = Devices::default();
        for source in sources.iter().rev() {
            source.locate(devices.add(&source.file.devices, &mut config))?;
        }
        devices.add_usual_kvm(&mut config);
        Ok(config)
    }
}

impl<'a> Source<'a> {
    fn parse((path, bytes): (&'a Path, &'a [u8])) -> std::result::Result<Self, ConfigError> {
        let fail = |line: usize, message: &str| ConfigError::at(path, line, message);
        if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") || bytes.contains(&0) {
            return Err(fail(1, "the file is UTF-16 or binary; save it as UTF-8"));
        }
        let advice = "this line is not UTF-8; save the file as UTF-8";
        let text = from_utf8(bytes).map_err(|it| fail(line_at(bytes, it.valid_up_to()), advice))?;
        let text = text.trim_start_matches('\u{feff}');
        let refuse = |error| ConfigError::within(path, text, syntax_error(text, &error));
        Ok(Self { path, text, file: toml::from_str(text).map_err(refuse)? })
    }

    fn locate(&self, outcome: Result<()>) -> std::result::Result<(), ConfigError> {
        outcome.map_err(|mistake| ConfigError::within(self.path, self.text, mistake))
    }
}

/// Adds the line itself, since the TOML parser's messages do not name the key.
fn syntax_error(text: &str, error: &toml::de::Error) -> Spanned<String> {
    let span = error.span().unwrap_or_default();
    let line = text.lines().nth(line_at(text.as_bytes(), span.start) - 1).unwrap_or_default();
    let mut message = format!("{}, in: {}", error.message().trim(), label(line.trim()));
    let is_lookalike = |c: &char| c.is_whitespace() || ('\u{2018}'..='\u{201f}').contains(c);
    if let Some(c) = line.chars().find(|c| !c.is_ascii() && is_lookalike(c)) {
        message += &format!("; replace its U+{:04X} with a plain space or quote", u32::from(c));
    }
    Spanned::new(span, message)
}

pub(super) fn line_at(bytes: &[u8], offset: usize) -> usize {
    1 + bytes.iter().take(offset).filter(|byte| **byte == b'\n').count()
}

pub(super) fn mistake<T, U>(written: &Spanned<T>, message: impl fmt::Display) -> Result<U> {
    Err(Spanned::new(written.span(), message.to_string()))
}

pub(super) fn optional<T, U>(
    it: &Option<T>,
    read: impl FnMut(&T) -> Result<U>,
) -> Result<Option<U>> {
    it.as_ref().map(read).transpose()
}

pub(super) fn each<T, U>(list: &[T], read: impl FnMut(&T) -> Result<U>) -> Result<Vec<U>> {
    list.iter().map(read).collect()
}

pub(super) fn read_size(written: &Spanned<String>) -> Result<u64> {
    match written.get_ref().trim() {
        "0" => Ok(0),
        text => {
            parse_amount(MEM, text).or_else(|flaw| mistake(written, format!("`{text}` {flaw}")))
        }
    }
}

pub(super) fn read_path(written: &Spanned<PathBuf>) -> Result<PathBuf> {
    let path = written.get_ref();
    if !path.is_absolute() || path.components().any(|part| part == Component::ParentDir) {
        let advice = "start it with / and leave out `..`";
        return mistake(written, format!("`{}` is not a full path; {advice}", path.display()));
    }
    Ok(path.components().collect())
}
