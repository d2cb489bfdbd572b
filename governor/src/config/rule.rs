//! Host rules: needs for builds that do not, or should not, declare their own.

use wildmatch::WildMatch;

use crate::feature::{Feature, Needs};

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub name: Option<WildMatch>,
    pub feature: Option<Feature>,
    pub needs: Needs,
    pub priority: Option<i32>,
    pub restart: Option<bool>,
    pub line: usize,
}

impl Rule {
    pub fn matches(&self, name: &str, declared: &Needs) -> bool {
        let is_declared = |wanted: &Feature| declared.has(wanted.group.as_deref(), &wanted.name);
        self.name.as_ref().is_none_or(|pattern| pattern.matches(name))
            && self.feature.as_ref().is_none_or(is_declared)
    }
}
