//! Telling batch work from a compiler that a test has started, and may be timing.

/// They start tools for a build, and wait for them however long that takes.
pub const BUILD_SYSTEMS: [&str; 18] = [
    "make",
    "gmake",
    "bmake",
    "ninja",
    "samu",
    "n2",
    "cargo",
    "go",
    "scons",
    "waf",
    "b2",
    "bjam",
    "cabal",
    "Setup",
    "dune",
    "gprbuild",
    "gnatmake",
    "build-script-build",
];
/// They stand between a build system and a tool.
const GO_BETWEENS: [&str; 26] = [
    "sh",
    "bash",
    "dash",
    "ash",
    "busybox",
    "env",
    "xargs",
    "nice",
    "cmake",
    "ccache",
    "cc",
    "c++",
    "gcc",
    "g++",
    "gfortran",
    "collect2",
    "lto-wrapper",
    "ld",
    "ld.bfd",
    "ld.gold",
    "clang",
    "rustc",
    "ghc",
    "nvcc",
    "swiftc",
    "swift-driver",
];
/// Even a build system runs against a clock beneath these.
const TIMERS: [&str; 11] = [
    "timeout", "test", "ctest", "expect", "runtest", "prove", "pytest", "unittest", "lit",
    "llvm-lit", "bats",
];

/// `ancestors` go from a job's parent up to its build's first process, each with the names that it goes by.
/// What we do not know is taken for a test, unless it only starts the outermost build system.
pub fn has_deadline(ancestors: &[Vec<String>]) -> bool {
    let is_among = |list: &[&str], names: &[String]| names.iter().any(|it| list.contains(&&**it));
    let outermost = ancestors.iter().rposition(|names| is_among(&BUILD_SYSTEMS, names));
    let is_unknown =
        |names: &Vec<String>| !is_among(&GO_BETWEENS, names) && !is_among(&BUILD_SYSTEMS, names);
    ancestors.iter().any(|names| is_among(&TIMERS, names))
        || ancestors.iter().take(outermost.unwrap_or(usize::MAX)).any(is_unknown)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_what_a_build_system_or_a_script_has_started_can_wait() {
        let has_deadline = |line: &str| {
            let names = |word: &str| word.split('/').map(str::to_owned).collect();
            super::has_deadline(&Vec::from_iter(line.split(' ').map(names)))
        };
        for batch in ["gcc bash/cc make guile", "gcc bash/configure bash", "gcc python3/scons"] {
            assert!(!has_deadline(batch), "{batch}");
        }
        for test in [
            "gcc python3 make",
            "gcc busybox/timeout bash",
            "gcc make bash ctest",
            "gcc make python3/meson/test",
            "go-compile go x.test go bash",
        ] {
            assert!(has_deadline(test), "{test}");
        }
    }
}
