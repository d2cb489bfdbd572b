//! The small builds that go by the name of a package, and are none of its real work.

use wildmatch::WildMatch;

use super::package_of;

const SOURCE_ENDINGS: [&str; 17] = [
    ".tar",
    ".gz",
    ".bz2",
    ".xz",
    ".zst",
    ".lz",
    ".tgz",
    ".zip",
    ".crate",
    ".gem",
    ".whl",
    ".deb",
    ".patch",
    ".diff",
    "-checkout",
    "-source",
    "-src",
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    #[default]
    Main,
    /// It downloads, patches or repacks.
    Source,
    /// It makes scripts and links around another package.
    Wrapper,
    /// Guix copies a package, with some references replaced.
    Graft,
}

impl Role {
    /// A build that its sandbox showed as `Main` is still a source if it is named like one.
    pub fn or_by_name(self, name: &str) -> Self {
        let is_source = SOURCE_ENDINGS.iter().any(|ending| name.ends_with(ending));
        if self == Role::Main && is_source { Role::Source } else { self }
    }

    /// Its name in history. A source has a name of its own already.
    pub fn package(self, name: &str) -> String {
        package_of(name) + self.suffix()
    }

    pub fn of_package(package: &str) -> Self {
        let marked = [Role::Wrapper, Role::Graft];
        marked.into_iter().find(|role| package.ends_with(role.suffix())).unwrap_or_default()
    }

    fn suffix(self) -> &'static str {
        match self {
            Role::Main | Role::Source => "",
            Role::Wrapper => " (wrapper)",
            Role::Graft => " (graft)",
        }
    }

    /// Whether a pattern that matches `name` was written for this build.
    pub fn is_meant_by(self, pattern: &WildMatch, name: &str) -> bool {
        let pattern = pattern.to_string();
        match (self, pattern.strip_suffix('*')) {
            (Role::Main, _) | (_, Some("")) | (Role::Source, None) => true,
            // The last star must stand for the version alone.
            (Role::Source, Some(stem)) => {
                WildMatch::new(stem.trim_end_matches('-')).matches(&package_of(name))
            }
            (Role::Wrapper, _) => pattern == name,
            (Role::Graft, _) => false,
        }
    }
}
