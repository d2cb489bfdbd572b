//! A build's name without its version.

/// What follows the version stays, if it has no digit: `hello-2.12.tar.gz` and `linux-6.1-modules`
/// are other work than `hello-2.12` and `linux-6.1`.
pub fn package_of(name: &str) -> String {
    respell(name, "")
}

/// A rule's pattern for every version of it.
pub fn pattern_for(name: &str) -> String {
    respell(&name.replace('*', "?"), "-*")
}

fn respell(name: &str, in_place_of_version: &str) -> String {
    let mut parts = name.split('-');
    let mut spelled: String = parts.next().unwrap_or_default().to_owned();
    let mut is_past_version = false;
    for part in parts {
        let is_version =
            part.strip_prefix('v').unwrap_or(part).starts_with(|c: char| c.is_ascii_digit());
        if is_version && !std::mem::replace(&mut is_past_version, true) {
            spelled += in_place_of_version;
        }
        if is_past_version && part.contains(|c: char| c.is_ascii_digit()) {
            spelled += extensions(part);
        } else {
            spelled.extend(["-", part]);
        }
    }
    spelled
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
            ("python3.12-numpy-1.26.4", "python3.12-numpy"),
            ("guile-git-0.5-1.a1b2c3d", "guile-git"),
            ("tool-0-unstable-2026-01-31", "tool-unstable"),
            ("tool-v1.2", "tool"),
            ("7zip-24.09", "7zip"),
            ("source", "source"),
        ] {
            assert_eq!(package_of(name), package);
        }
        assert_eq!(pattern_for("linux-6.1.0-rc1-modules"), "linux-*-modules");
        assert_eq!(pattern_for("*-1"), "?-*");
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
                package_of(name).len() <= name.len() && pattern_for(name).matches('*').count() <= 1
            );
            true
        });
    }
}
