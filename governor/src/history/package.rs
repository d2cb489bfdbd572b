//! A build's name without its version.

/// After a version, these are a part of it.
const STAGES: [&str; 8] = ["unstable", "git", "pre", "rc", "alpha", "beta", "dirty", "release"];
/// With a number, these stand for a version.
const COUNTERS: [&str; 7] = ["v", "r", "b", "rev", "git", "svn", "hg"];
const PROCESSORS: [&str; 9] =
    ["x86_64", "i686", "aarch64", "armv", "riscv", "powerpc", "mips", "wasm", "s390"];

/// Other words after the version stay: `hello-2.12.tar.gz` and `linux-6.1-modules` are other work
/// than `hello-2.12` and `linux-6.1`.
pub fn package_of(name: &str) -> String {
    respell(name, "", "")
}

/// A rule's pattern for every version of it.
pub fn pattern_for(name: &str) -> String {
    respell(&name.replace('*', "?"), "*", "-*")
}

fn respell(name: &str, for_language_version: &str, for_version: &str) -> String {
    let parts: Vec<&str> = name.split('-').collect();
    let (before, after) = parts.split_at(start_of_version(&parts));
    let mut spelled = before.join("-");
    if let Some(language) = before.first().and_then(|it| language_of(it)) {
        spelled.replace_range(language.len()..before[0].len(), for_language_version);
    }
    if !after.is_empty() {
        spelled += for_version;
    }
    for part in after {
        let is_processor = PROCESSORS.iter().any(|processor| part.starts_with(processor));
        if (has_digit(part) && !is_processor) || STAGES.contains(part) {
            spelled += extensions(part);
        } else {
            spelled.extend(["-", part]);
        }
    }
    spelled
}

/// The index of the version's first part, which is never 0. With no version, it is `parts.len()`.
fn start_of_version(parts: &[&str]) -> usize {
    let first = |is_it: fn(&str) -> bool| (1..parts.len()).find(|at| is_it(stem(parts[*at])));
    let Some(mut start) = first(is_surely_version).or_else(|| first(may_be_version)) else {
        return parts.len();
    };
    // A date or a count comes before a commit, as in `tool-0-unstable-2026-01-31-a1b2c3d`.
    let is_commit = stem(parts[start]).rsplit('.').next().is_some_and(is_hash);
    let is_number = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
    while start > 1 && (parts[start - 1] == "unstable" || is_commit && is_number(parts[start - 1]))
    {
        start -= 1;
    }
    start
}

/// A hash, or a number with a dot. `13`, `v2` and `100dpi` are part of the name if one follows.
fn is_surely_version(part: &str) -> bool {
    let number = part.strip_prefix('v').unwrap_or(part);
    is_hash(part) || number.starts_with(|c: char| c.is_ascii_digit()) && number.contains('.')
}

fn may_be_version(part: &str) -> bool {
    let letters = part.find(|c: char| c.is_ascii_digit()).map(|digit| &part[..digit]);
    letters.is_some_and(|letters| letters.is_empty() || COUNTERS.contains(&letters))
}

/// Whether it is the hash of a commit or of a store path.
fn is_hash(part: &str) -> bool {
    let commit = part.strip_prefix('g').unwrap_or(part);
    let is_commit = commit.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    let is_store_digit = |c: char| c.is_ascii_alphanumeric() && !"eotu".contains(c);
    let is_store_hash = part.len() == 32 && part.chars().all(is_store_digit);
    has_digit(part) && part != "ed25519" && (is_commit && commit.len() >= 7 || is_store_hash)
}

/// `python` in `python3.12`, which nixpkgs puts before the name of each library.
fn language_of(part: &str) -> Option<&str> {
    let (language, version) = part.split_at(part.find(|c: char| c.is_ascii_digit())?);
    let is_version = version.contains('.') && !version.contains(char::is_alphabetic);
    (is_version && !language.is_empty()).then_some(language)
}

fn has_digit(part: &str) -> bool {
    part.contains(|c: char| c.is_ascii_digit())
}

fn stem(part: &str) -> &str {
    &part[..part.len() - extensions(part).len()]
}

fn extensions(part: &str) -> &str {
    // A digit is part of `.bz2` and `.m4`, and a version in `.rc1`.
    let is_extension = |word: &&str| {
        ["bz2", "lz4", "m4"].contains(word)
            || (2..=5).contains(&word.len()) && word.bytes().all(|byte| byte.is_ascii_lowercase())
    };
    let length: usize = part.rsplit('.').take_while(is_extension).map(|word| word.len() + 1).sum();
    part.len().checked_sub(length).and_then(|start| part.get(start..)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use wildmatch::WildMatch;

    use super::*;

    #[test]
    fn versions_go_and_the_rest_stays() {
        for (name, package) in [
            ("hello-2.12.1", "hello"),
            ("hello-2.12.tar.bz2", "hello.tar.bz2"),
            ("linux-6.1.0-rc1-modules", "linux-modules"),
            ("python3.12-numpy-1.26.4", "python-numpy"),
            ("perl5.38.2-URI-5.21", "perl-URI"),
            ("tool-a1b2c3d", "tool"),
            ("tool-1.0-g12abcde.tar.gz", "tool.tar.gz"),
            ("tool-unstable-2026-01-31", "tool"),
            ("x264-r3108", "x264"),
            ("xf86-video-r128-6.12", "xf86-video-r128"),
            ("font-adobe-100dpi-1.0.4", "font-adobe-100dpi"),
            ("gcc-13.2-aarch64-unknown-linux-gnu", "gcc-aarch64-unknown-linux-gnu"),
            ("guile-git-0.5-1.a1b2c3d", "guile-git"),
            ("tool-0-unstable-2026-01-31", "tool"),
            ("tool-v1.2", "tool"),
            ("7zip-24.09", "7zip"),
            ("source", "source"),
        ] {
            assert_eq!(package_of(name), package);
        }
        assert_eq!(pattern_for("linux-6.1.0-rc1-modules"), "linux-*-modules");
        assert_eq!(pattern_for("*-1"), "?-*");
        assert_eq!(pattern_for("python3.12-torch-2.5.1"), "python*-torch-*");
    }

    #[test]
    fn real_names_have_their_packages_and_match_their_patterns() {
        let lines = include_str!("names.txt").lines().filter(|line| !line.starts_with('#'));
        let mut count = 0;
        for (package, names) in lines.map(|line| line.split_once(": ").unwrap()) {
            for name in names.split(' ') {
                assert_eq!(package_of(name), package, "{name}");
                assert!(WildMatch::new(&pattern_for(name)).matches(name), "{name}");
                count += 1;
            }
        }
        assert!(count >= 300);
    }

    proptest! {
        #![proptest_config(crate::seeded(512))]

        #[test]
        fn a_new_version_is_the_same_package(stem in "[a-zé*]{1,5}(-[a-u]{1,3})?", old in "[0-9][0-9.]{0,4}", new in "[0-9][0-9.]{0,4}", rest in "(-[a-z]{1,4})?") {
            let (old, new) = (format!("{stem}-{old}{rest}"), format!("{stem}-{new}{rest}"));
            prop_assert_eq!(package_of(&old), package_of(&new));
            prop_assert!(WildMatch::new(&pattern_for(&old)).matches(&new));
        }

        #[test]
        fn no_name_grows(name in "[-.a-z0-9é]{0,20}") {
            prop_assert!(package_of(&name).len() <= name.len());
        }
    }

    #[test]
    fn fuzz_names() {
        crate::fuzz::text(&["linux-v6.1.0-rc1-modules.tar.bz2"], |name| {
            assert!(
                package_of(name).len() <= name.len() && pattern_for(name).matches('*').count() <= 2
            );
            true
        });
    }
}
