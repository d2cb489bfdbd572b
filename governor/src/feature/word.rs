//! One word of a feature list.

use std::fmt;

use super::{CPU, DISK, KVM, MAX_WORDS, MEM, parse_amount, spell_amount};
use crate::text::label;

const MAX_NAME_BYTES: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Feature {
    pub group: Option<String>,
    pub name: String,
    pub amount: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{word}` {flaw}")]
pub struct FeatureError {
    pub word: String,
    pub flaw: Flaw,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Flaw {
    #[error(
        "is not a name; use up to {MAX_NAME_BYTES} letters, digits and - _ . +, as in `kvm` or `mem:4`"
    )]
    BadName,
    #[error("has no amount; write it with no space, as in `mem:4`")]
    NoAmount,
    #[error("is not a size; write whole GiB, or add K, M, G or T, as in `mem:4` or `mem:512M`")]
    NotASize,
    #[error(
        "is not a count; write a whole number, as in `cpu:2`, since only `mem` and `disk` take a size"
    )]
    NotANumber,
    #[error("is zero; write at least 1, or leave the feature out")]
    Zero,
    #[error("is too large; the most is {most}")]
    TooLarge { most: String },
    #[error("is one word too many; a list has at most {MAX_WORDS}")]
    TooMany,
}

pub fn split_list(list: &str) -> impl Iterator<Item = &str> {
    list.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty())
}

/// Names become file names in the gate, so they start with neither a dot nor a dash.
pub fn is_valid_name(name: &str) -> bool {
    name.len() <= MAX_NAME_BYTES
        && name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.+".contains(&byte))
}

impl Feature {
    /// A prefix counts as a group only if `groups` lists it.
    pub fn parse(word: &str, groups: &[String]) -> Result<Self, FeatureError> {
        let fail = |flaw: Flaw| FeatureError { word: label(word), flaw };
        let (mut feature, amount) = Self::split(word, groups);
        if !is_valid_name(&feature.name) {
            return Err(fail(Flaw::BadName));
        }
        feature.amount =
            amount.map(|text| parse_amount(&feature.name, text)).transpose().map_err(fail)?;
        Ok(feature)
    }

    /// The bare feature, unchecked, and the text of its amount.
    pub fn split<'a>(word: &'a str, groups: &[String]) -> (Self, Option<&'a str>) {
        let parts = word.split_once([':', '=']);
        let (path, amount) = parts.map_or((word, None), |(path, amount)| (path, Some(amount)));
        let grouped =
            path.split_once('.').filter(|(prefix, _)| groups.iter().any(|it| it == prefix));
        let (group, name) = grouped.map_or((None, path), |(group, name)| (Some(group), name));
        // `MEM:4` would otherwise be a resource of its own, counted and silently not enforced.
        let built_in =
            [CPU, MEM, DISK, KVM].into_iter().find(|known| known.eq_ignore_ascii_case(name));
        let name = built_in.unwrap_or(name).to_owned();
        (Self { group: group.map(str::to_owned), name, amount: None }, amount)
    }
}

impl fmt::Display for Feature {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(group) = &self.group {
            write!(out, "{group}.")?;
        }
        out.write_str(&self.name)?;
        self.amount.map_or(Ok(()), |amount| write!(out, ":{}", spell_amount(&self.name, amount)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::feature::{GIB, MIB};

    fn parse(word: &str) -> Result<Feature, FeatureError> {
        Feature::parse(word, &["test".to_owned()])
    }

    #[test]
    fn sizes_are_powers_of_1024_and_default_to_gib() {
        for word in ["mem:4", "mem=4", "mem:4G", "mem:4GiB", "mem:4gb", "MEM:4096m"] {
            let feature = parse(word).unwrap();
            assert_eq!((feature.name.as_str(), feature.amount), ("mem", Some(4 * GIB)), "{word}");
        }
        assert_eq!(parse("disk:512M").unwrap().amount, Some(512 * MIB));
        assert_eq!(parse("matlab:2").unwrap().amount, Some(2));
    }

    #[test]
    fn only_a_listed_prefix_is_a_group() {
        let grouped = parse("test.gpu:1").unwrap();
        assert_eq!((grouped.group.as_deref(), grouped.name.as_str()), (Some("test"), "gpu"));
        let plain = parse("gccarch-armv8.2-a").unwrap();
        assert_eq!((plain.group, plain.name.as_str()), (None, "gccarch-armv8.2-a"));
    }

    #[test]
    fn each_flaw_is_named() {
        let flaw = |word| parse(word).unwrap_err().flaw;
        assert_eq!(flaw("mem:lots"), Flaw::NotASize);
        assert_eq!(flaw("mem:1.5"), Flaw::NotASize);
        assert_eq!(flaw("cpu:2G"), Flaw::NotANumber);
        assert_eq!(flaw("cpu:-1"), Flaw::NotANumber);
        assert_eq!(flaw("mem:0"), Flaw::Zero);
        assert_eq!(flaw("mem:"), Flaw::NoAmount);
        assert_eq!(flaw("../x"), Flaw::BadName);
        assert_eq!(flaw("test."), Flaw::BadName);
        assert!(matches!(flaw("mem:17179869184"), Flaw::TooLarge { .. }));
        assert!(matches!(flaw("cpu:99999999999999999999999"), Flaw::TooLarge { .. }));
    }

    proptest! {
        #![proptest_config(crate::seeded(512))]

        #[test]
        fn what_parses_is_spelled_back_to_the_same(word in "(test\\.)?(mem|cpu|.{0,4})([:=][0-9]{0,9}[kMGt]?.?)?") {
            if let Ok(feature) = parse(&word) {
                prop_assert_eq!(parse(&feature.to_string()), Ok(feature));
            }
        }
    }
}
