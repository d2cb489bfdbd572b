//! Host rules: needs for builds that do not, or should not, declare their own.

use std::path::PathBuf;

use wildmatch::WildMatch;

use crate::feature::{CPU, Feature, MEM, Needs};
use crate::history::Role;
use crate::text::label;

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub name: Option<WildMatch>,
    pub feature: Option<Feature>,
    pub needs: Needs,
    pub priority: Option<i32>,
    pub restart: Option<bool>,
    pub line: usize,
    /// Absent for a rule of the file itself.
    pub fragment: Option<PathBuf>,
}

impl Rule {
    pub fn place(&self) -> String {
        let of = |path: &PathBuf| format!(" of {}", label(&path.to_string_lossy()));
        format!("line {}{}", self.line, self.fragment.as_ref().map(of).unwrap_or_default())
    }

    pub fn matches(&self, name: &str, declared: &Needs) -> bool {
        let is_declared = |wanted: &Feature| declared.has(wanted.group.as_deref(), &wanted.name);
        self.name.as_ref().is_none_or(|pattern| pattern.matches(name))
            && self.feature.as_ref().is_none_or(is_declared)
    }

    /// What it gives to a build that matches. A package's name does not size the package's sources,
    /// wrappers and grafts.
    pub fn needs_for(&self, name: &str, role: Role) -> Needs {
        let pattern = self.name.as_ref().filter(|_| self.feature.is_none());
        let is_meant = pattern.is_none_or(|pattern| role.is_meant_by(pattern, name));
        // What looks like a wrapper may be a test, which would fail without its device.
        let is_vital =
            |it: &Feature| role == Role::Wrapper && ![CPU, MEM].contains(&it.name.as_str());
        self.needs.features().filter(|feature| is_meant || is_vital(feature)).collect()
    }
}
