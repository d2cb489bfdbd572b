//! Batches of Nix builds that declare nothing, and run to their end by themselves.

use std::fs;
use std::time::{Duration, Instant};

use super::{Process, TOOLS, nix};

/// The last line of a build that passes.
pub const END: &str = "reached its end";

/// A package's name, and its script.
pub type Package = (String, String);

pub struct Run {
    pub lost: usize,
    pub took: Duration,
    pub log: String,
}

/// It grows to `mebibytes` at `rate` MiB a second at most, and then uses `seconds` of CPU time.
pub fn package(name: &str, mebibytes: u64, rate: u64, seconds: f64) -> Package {
    (name.to_owned(), format!("probe work {mebibytes} {rate} {seconds}"))
}

/// Four of 600 MiB, then twelve small ones. Nix starts builds in the order of their names.
pub fn four_large_and_twelve_small(seconds: f64) -> Vec<Package> {
    let large = ('a'..='d').map(|letter| package(&format!("large-{letter}"), 600, 9999, seconds));
    let small = ('a'..='l').map(|letter| package(&format!("small-{letter}"), 8, 9999, seconds));
    large.chain(small).collect()
}

/// make and gcc on `files` sources, each of which takes the compiler about `mebibytes`.
pub fn c_project(name: &str, files: usize, mebibytes: usize) -> Package {
    let directory = format!("/usr/local/src/{}-{name}", std::process::id());
    fs::create_dir_all(&directory).unwrap();
    // The compiler holds a literal three times over, and never writes this one out.
    let ballast = format!(
        "#define TEN(x) x x x x x x x x x x\nstatic const unsigned long BALLAST = sizeof TEN(TEN(TEN(TEN(\"{}\"))));\n",
        "x".repeat((mebibytes - 30) * 34)
    );
    let mut main = String::from("int main(void) { long sum = 0;\n");
    for file in 0..files {
        let function = format!(
            "long part{file}(int n) {{ long sum = 0; while (n) sum += BALLAST % n--; return sum + 1; }}\n"
        );
        fs::write(format!("{directory}/part{file}.c"), format!("{ballast}{function}")).unwrap();
        main += &format!("long part{file}(int); sum += part{file}(9);\n");
    }
    fs::write(format!("{directory}/main.c"), main + "return sum == 0; }\n").unwrap();
    let makefile = "SHELL := /usr/bin/sh\nCC := gcc\nCFLAGS := -O2\nmain: $(patsubst %.c,%.o,$(wildcard *.c))\n";
    fs::write(format!("{directory}/Makefile"), makefile).unwrap();
    (
        name.to_owned(),
        format!(
            "cp {directory}/* . && echo cores $NIX_BUILD_CORES && make -j$NIX_BUILD_CORES && ./main"
        ),
    )
}

/// Builds them all, with a new `version`, and goes on past failures.
pub fn build(packages: &[Package], version: u32, options: &str) -> Run {
    finish(start(packages, version, options), packages.len())
}

pub fn start(packages: &[Package], version: u32, options: &str) -> Process {
    let derivation = |(name, script): &Package| {
        format!(
            r#"(derivation {{ name = "{name}-{version}.{}"; system = "x86_64-linux"; builder = "{TOOLS}/sh"; PATH = "{TOOLS}:/usr/bin"; args = [ "-c" "{script} && echo >$out && echo {END}" ]; }})"#,
            std::process::id()
        )
    };
    let list = packages.iter().map(derivation).collect::<Vec<_>>().join(" ");
    let options = format!("--keep-going --cores 2 {} {options}", nix::WITH_GUEST_PROGRAMS);
    nix::build_expression("mix", &format!("[ {list} ]"), &options)
}

/// Waits for a client of this many builds, and counts those that did not reach their end.
pub fn finish(mut client: Process, builds: usize) -> Run {
    let started = Instant::now();
    // The case's own time limit bounds this.
    while !client.has_exited() {
        std::thread::sleep(Duration::from_millis(100));
    }
    let (took, log) = (started.elapsed(), client.wait().stderr);
    println!("(the batch took {took:.1?})");
    let finished = log.lines().filter(|line| *line == END).count();
    Run { lost: builds.saturating_sub(finished), took, log }
}
