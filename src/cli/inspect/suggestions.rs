//! The rules that `history` suggests.

use std::collections::BTreeSet;

use governor::feature::{CPU, Feature, GIB, MEM, MIB, spell_amount};
use governor::history::{
    Entry, Outcome, Role, Sample, add_sample, estimate_memory, had_all, is_outgrown, pattern_for,
    since_last_success,
};
use governor::text::{join, label, size};
use wildmatch::WildMatch;

use super::history::Package;

/// No rule is suggested for a build under this fraction of the offer, since its estimate will do.
const SHARE_WORTH_A_RULE: u64 = 8;
const OTHERS_NAMED: usize = 3;

/// A pattern, and its needs.
type Rule = (String, Vec<String>);

/// It is TOML. The first rule to give an amount wins, so where a `configured` one gives `mem`, the
/// advice can only be to change that one.
pub(super) fn suggest_rules(
    packages: &[Package<'_>],
    all: &[Entry],
    configured: &[Rule],
) -> String {
    let names: BTreeSet<(&str, &str)> =
        all.iter().map(|entry| (entry.name.as_str(), entry.package.as_str())).collect();
    let mut rules: Vec<(String, String)> = Vec::new();
    for (pattern, _) in configured {
        let is_idle = names.iter().all(|(name, _)| name != pattern);
        if let Some((name, _)) = names.iter().find(|(_, package)| is_idle && package == pattern) {
            let (old, new) = (label(pattern), pattern_for(name));
            let text = format!("# The rule for {old:?} does not match {name}. Write {new:?}.");
            rules.push((new, text));
        }
    }
    for package in packages {
        let Some((cap, cores)) = fitting_size(package) else { continue };
        let Entry { name, package: own, offered_cores, .. } = package.last;
        let (pattern, peak) = (pattern_for(name), size(package.peak_bytes()));
        // The largest variant comes first, and its rule holds the others.
        let is_known = rules.iter().any(|(known, _)| *known == pattern);
        let matcher = WildMatch::new(&pattern);
        if is_known || !sizes(&matcher, name, own) {
            continue;
        }
        let mem = |bytes| format!("{MEM}:{}", spell_amount(MEM, bytes));
        if let Some((its_pattern, bytes)) = configured_amount(configured, package.last, MEM) {
            let (its_pattern, old, new) = (label(its_pattern), mem(bytes), mem(cap));
            let text = format!(
                "# {own} has reached {peak}. In the rule for {its_pattern:?}, raise {old} to {new}."
            );
            rules.extend(
                (bytes < cap && is_too_little(bytes, package.last)).then_some((pattern, text)),
            );
            continue;
        }
        // A rule that declares mem also ends the lowering of its cores.
        let is_narrowed =
            cores < *offered_cores && configured_amount(configured, package.last, CPU).is_none();
        let needs = [mem(cap)].into_iter().chain(is_narrowed.then(|| format!("{CPU}:{cores}")));
        let others = names.iter().filter(|it| it.1 != own && sizes(&matcher, it.0, it.1));
        let others = join(others.map(|(name, _)| name).take(OTHERS_NAMED), ", ");
        let caution = if others.is_empty() { "" } else { "; it also matches " };
        let (name, needs) =
            (toml::Value::from(pattern.as_str()), toml::Value::from(Vec::from_iter(needs)));
        let text =
            format!("[[rule]] # peak {peak}{caution}{others}\nname = {name}\nneeds = {needs}");
        rules.push((pattern, text));
    }
    if rules.is_empty() {
        return String::new();
    }
    // The first rule that matches wins, so the narrower patterns go first.
    rules.sort_by_key(|(pattern, _)| std::cmp::Reverse(pattern.len()));
    let heading = "# Suggested rules. Each guarantees its amounts, and caps the build at them.";
    join([heading].into_iter().chain(rules.iter().map(|(_, text)| text.as_str())), "\n\n")
}

/// Its memory and cores, if it is worth a rule. A rule is a cap, so it has a quarter more than the estimate.
fn fitting_size(Package { builds, last, .. }: &Package<'_>) -> Option<(u64, u64)> {
    let telling = builds.iter().map(|entry| entry.sample).filter(Sample::is_telling);
    let mut samples: Vec<Sample> = Vec::new();
    telling.for_each(|sample| add_sample(&mut samples, sample));
    let last_success = samples.iter().find(|sample| sample.is_complete());
    let (offered, cores) = (last.offered_bytes, last_success.or(samples.first())?.cores);
    let estimate = estimate_memory(&samples, cores)?;
    let was_killed = samples.iter().any(|sample| sample.outcome == Outcome::OutOfMemory);
    let cap = estimate.saturating_add(estimate / 4).min(offered);
    let cap = cap.next_multiple_of(if cap > 4 * GIB { GIB } else { 64 * MIB }).min(offered);
    let mut unfinished = since_last_success(&samples);
    let is_too_large =
        unfinished.any(|it| it.ran_out_of_memory() && had_all(it.peak_bytes, offered));
    let is_wanted = match last.was_declared {
        true => {
            cap > last.granted_bytes
                && (last.sample.ran_out_of_memory() || last.has_passed_its_cap())
        }
        false => was_killed || (estimate >= offered / SHARE_WORTH_A_RULE && !is_outgrown(&samples)),
    };
    // The host ran out, so it may have been killed at any part of its size.
    let is_size_unknown = last.observed.is_some() && last.sample.ran_out_of_memory();
    let would_fit = !is_too_large && last_success.is_none_or(|sample| cap >= sample.peak_bytes);
    (is_wanted && !is_size_unknown && would_fit && !last.package.is_empty()).then_some((cap, cores))
}

fn sizes(pattern: &WildMatch, name: &str, package: &str) -> bool {
    pattern.matches(name) && Role::of_package(package).or_by_name(name).is_meant_by(pattern, name)
}

/// With the pattern of the rule that gives it.
fn configured_amount<'a>(
    rules: &'a [Rule],
    entry: &Entry,
    resource: &str,
) -> Option<(&'a str, u64)> {
    let mut matching =
        rules.iter().filter(|it| sizes(&WildMatch::new(&it.0), &entry.name, &entry.package));
    matching.find_map(|(pattern, needs)| {
        let mut features = needs.iter().filter_map(|word| Feature::parse(word, &[]).ok());
        Some((pattern.as_str(), features.find(|feature| feature.name == resource)?.amount?))
    })
}

/// A rule that has been raised since a kill has yet to be tried.
fn is_too_little(bytes: u64, last: &Entry) -> bool {
    let was_killed_with_it = last.sample.ran_out_of_memory() && last.was_declared;
    bytes <= last.sample.peak_bytes || was_killed_with_it && bytes <= last.granted_bytes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::inspect::history::packages;
    use governor::history::{Shortages, package_of};

    fn entry(name: &str, peak_bytes: u64, outcome: Outcome) -> Entry {
        Entry {
            name: name.into(),
            package: package_of(name),
            offered_bytes: 32 * GIB,
            offered_cores: 8,
            sample: Sample { peak_bytes, cores: 8, outcome, ..Sample::default() },
            ..Entry::default()
        }
    }

    #[test]
    fn no_rule_is_suggested_that_a_configured_one_has_or_would_hide() {
        let advice = |entry: &Entry, pattern: &str, needs: &str| {
            let configured = [(pattern.to_owned(), vec![needs.to_owned()])];
            let text = suggest_rules(&packages(&[entry], |_| 0), &[], &configured);
            text.lines().last().unwrap_or_default().to_owned()
        };
        let mut built = entry("llvm-19", 10 * GIB, Outcome::Succeeded);
        built.sample.cores = 2;
        assert_eq!(advice(&built, "gcc-*", "mem:15"), r#"needs = ["mem:15", "cpu:2"]"#);
        assert_eq!(advice(&built, "llvm-*", "cpu:4"), r#"needs = ["mem:15"]"#);
        assert_eq!(advice(&built, "llvm-*", "mem:15"), "");
        assert_eq!(advice(&built, "*", "mem:12"), "");
        let raise = r#"# llvm has reached 10G. In the rule for "ll*", raise mem:8 to mem:15."#;
        assert_eq!(advice(&built, "ll*", "mem:8"), raise);

        let declared = |entry| Entry { was_declared: true, granted_bytes: 4 * GIB, ..entry };
        let killed = declared(entry("llvm-19", 4 * GIB - MIB, Outcome::OutOfMemory));
        assert!(advice(&killed, "llvm-*", "mem:4").ends_with("raise mem:4 to mem:10."));
        assert_eq!(advice(&killed, "llvm-*", "mem:6"), "");

        let mut observed = declared(entry("llvm-19", GIB, Outcome::Succeeded));
        observed.observed = Some(Shortages::default());
        assert_eq!(advice(&observed, "gcc-*", "mem:1"), "");
        observed.granted_bytes = GIB / 2;
        assert_eq!(advice(&observed, "gcc-*", "mem:1"), r#"needs = ["mem:1472M"]"#);
        observed.sample.outcome = Outcome::OutOfMemory;
        assert_eq!(advice(&observed, "gcc-*", "mem:1"), "");
    }

    #[test]
    fn a_rule_that_lacks_the_version_is_pointed_out() {
        let all = [entry("hello-2.12", MIB, Outcome::Succeeded)];
        let advice = |pattern: &str| suggest_rules(&[], &all, &[(pattern.to_owned(), Vec::new())]);
        assert!(advice("hello").ends_with(r#"does not match hello-2.12. Write "hello-*"."#));
        assert_eq!(advice("hello-*") + &advice("hello-2.12") + &advice("other"), "");
    }

    #[test]
    fn large_and_killed_packages_get_rules_that_are_valid_toml() {
        let all = [
            entry("hello-2.12", 100 * MIB, Outcome::Succeeded),
            entry("llvm-19.1", 10 * GIB, Outcome::Succeeded),
            Entry { was_declared: true, ..entry("ruled-1", 10 * GIB, Outcome::Succeeded) },
            entry("interrupted-1", 4 * GIB, Outcome::Stopped),
            entry("outgrown-1", 2 * GIB, Outcome::Succeeded),
            entry("outgrown-2", 4 * GIB, Outcome::Failed),
            entry("too-large-1", 32 * GIB, Outcome::OutOfMemory),
            entry("llvm-src-19.1", MIB, Outcome::Succeeded),
            entry("llvm-19.1.tar.xz", MIB, Outcome::Succeeded),
            Entry { variant: 1, ..entry("llvm-19.1", 5 * GIB, Outcome::Succeeded) },
            Entry { package: "big (graft)".into(), ..entry("big-1", 9 * GIB, Outcome::Succeeded) },
            entry("\"'*]-1", 100 * MIB, Outcome::OutOfMemory),
        ];
        let text = suggest_rules(&packages(&all.each_ref(), |entry| entry.variant), &all, &[]);
        let expected = r#"rule = [{name = "llvm-*", needs = ["mem:15"]}, {name = "\"'?]-*", needs = ["mem:256M"]}]"#;
        assert_eq!(text.parse::<toml::Table>().unwrap(), expected.parse().unwrap());
        assert!(text.contains("it also matches llvm-src-19.1\n"), "{text}");
    }
}
