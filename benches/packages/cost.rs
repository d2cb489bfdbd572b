//! What it costs to see jobs, against an agent that has `tools = []`.

use std::time::{Duration, Instant};

use test_kit::compare::compare_in;

use crate::agent::Agent;
use crate::catalogue::{Package, package};
use crate::sources;

const ROUNDS: usize = 7;
const FILES: usize = 2000;
/// Each file has a compiler and an assembler.
const JOBS: f64 = 2.0 * FILES as f64;

pub fn compare() {
    let configure = Package { script: "./configure", ..*package("hello") };
    let tiny = Package { name: "tiny", script: "make $J" };
    configure.fetch();
    write_tiny_files();
    let (seconds, cpu_seconds) = time("2,000 tiny files", &tiny);
    let (rate, percent) = (JOBS / seconds, 100.0 * cpu_seconds / seconds);
    println!("=> at {rate:.0} jobs a second, the agent uses {percent:.1}% of one core");
    time("a configure script", &configure);
}

/// Returns the median time under the agent that sees jobs, and the CPU time of that agent.
fn time(title: &str, package: &Package) -> (f64, f64) {
    let (seeing, blind) = (Agent::start("seeing", ""), Agent::start("blind", "tools = []"));
    let build = |agent: &Agent| -> Duration {
        package.unpack();
        let started = Instant::now();
        assert!(agent.command(package).status().unwrap().success());
        started.elapsed()
    };
    let medians = compare_in(ROUNDS, title, || build(&seeing), || build(&blind));
    let cpu_seconds = seeing.cpu_seconds() / (ROUNDS + 1) as f64;
    [seeing, blind].into_iter().for_each(Agent::stop);
    (medians.ours.as_secs_f64(), cpu_seconds)
}

fn write_tiny_files() {
    let directory = sources::directory().join("source/tiny");
    std::fs::create_dir_all(&directory).unwrap();
    let makefile = "all: $(patsubst %.c,%.o,$(wildcard *.c))\n".to_owned();
    let files =
        (0..FILES).map(|n| (format!("{n}.c"), format!("int f{n}(void) {{ return {n}; }}\n")));
    for (name, text) in files.chain([("Makefile".to_owned(), makefile)]) {
        std::fs::write(directory.join(name), text).unwrap();
    }
}
