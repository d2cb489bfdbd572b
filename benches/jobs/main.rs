//! Real compiles under a private agent with no settings, against each fixed jobs-by-cores setting.
//!
//! Heats choose the best fixed setting for each mix, which then takes turns with the agent.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::time::Instant;
use std::{env, fs, thread};

const GOVERNOR: &str = env!("CARGO_BIN_EXE_buildgovernor");
const HEATS: usize = 2;
const ROUNDS: usize = 7;
const FUNCTIONS_PER_FILE: usize = 120;

#[derive(Clone, Copy)]
enum Shape {
    /// Files that can all be compiled at once.
    Wide(usize),
    /// Files that each wait for the one before.
    Narrow(usize),
}

struct Timing {
    seconds: f64,
    busy_cores: f64,
}

#[derive(Clone, Copy, Debug)]
enum Setting {
    Fixed { jobs: usize, cores: usize },
    Governed,
}

fn main() {
    if env::var_os("BUILDGOVERNOR_SOCKET").is_none() {
        let under_agent = Command::new(GOVERNOR)
            .args(["daemon", "--config", "/dev/null", "--"])
            .arg(env::current_exe().unwrap())
            .status();
        std::process::exit(under_agent.unwrap().code().unwrap_or(1));
    }
    let cores = thread::available_parallelism().unwrap().get();
    let (wide, narrow) = (Shape::Wide(8 * cores), Shape::Narrow(4));
    compare("one wide project", &[wide], cores);
    compare("narrow projects", &vec![narrow; 2 * cores], cores);
    compare("both", &[&[wide][..], &vec![narrow; cores + 1]].concat(), cores);
}

fn compare(mix: &str, shapes: &[Shape], cores: usize) {
    let directory = tempfile::tempdir().unwrap();
    let projects: Vec<PathBuf> = shapes
        .iter()
        .enumerate()
        .map(|(index, shape)| write_project(directory.path(), index, *shape))
        .collect();
    let doublings = |most: usize| {
        (0..).map(|power| 1usize << power).take_while(move |count| *count < most).chain([most])
    };
    let fixed =
        doublings(projects.len()).flat_map(|jobs| doublings(cores).map(move |cores| (jobs, cores)));
    // A setting that cannot fill the host is never the best.
    let fixed = fixed
        .filter(|(jobs, each)| jobs * each >= cores)
        .map(|(jobs, cores)| Setting::Fixed { jobs, cores });
    let best_of_heats = |setting: Setting| {
        let heats = (0..HEATS).map(|_| build_all(&projects, setting).seconds);
        (setting, heats.fold(f64::MAX, f64::min))
    };
    let (best, _) = fixed.map(best_of_heats).min_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
    // The winner's own time was picked for being low, so it runs again, in turns with the agent.
    let round = |index: usize| {
        let mut settings = [Setting::Governed, best];
        settings.rotate_left(index % 2);
        let mut timings = settings.map(|setting| build_all(&projects, setting));
        timings.rotate_left(index % 2);
        timings
    };
    let rounds: Vec<[Timing; 2]> = (0..ROUNDS).map(round).collect();
    let spread = |figure: fn(&[Timing; 2]) -> f64| {
        let mut figures: Vec<f64> = rounds.iter().map(figure).collect();
        figures.sort_by(f64::total_cmp);
        format!("{:.3} ({:.3} to {:.3})", figures[ROUNDS / 2], figures[0], figures[ROUNDS - 1])
    };
    println!(
        "=> {mix}: {} times as long as {best:?}; cores busy: {} against {}",
        spread(|[ours, peer]| ours.seconds / peer.seconds),
        spread(|[ours, _]| ours.busy_cores),
        spread(|[_, peer]| peer.busy_cores),
    );
}

fn cpu_seconds_of_children() -> f64 {
    let stat = procfs::process::Process::myself().unwrap().stat().unwrap();
    (stat.cutime + stat.cstime) as f64 / procfs::ticks_per_second() as f64
}

fn build_all(projects: &[PathBuf], setting: Setting) -> Timing {
    let (workers, words): (usize, Vec<String>) = match setting {
        Setting::Fixed { jobs, cores } => (jobs, vec!["make".into(), format!("-j{cores}")]),
        Setting::Governed => (
            projects.len(),
            [GOVERNOR, "run", "--jobserver", "--", "make"].map(String::from).into(),
        ),
    };
    let queue = Mutex::new(projects.iter());
    let next = || queue.lock().unwrap().next();
    let (started, cpu_before) = (Instant::now(), cpu_seconds_of_children());
    thread::scope(|scope| {
        for _ in 0..workers {
            scope.spawn(|| {
                while let Some(project) = next() {
                    let status = Command::new(&words[0])
                        .args(&words[1..])
                        .args(["-sB", "-C"])
                        .arg(project)
                        .env_remove("MAKEFLAGS")
                        .status();
                    assert!(status.unwrap().success());
                }
            });
        }
    });
    let seconds = started.elapsed().as_secs_f64();
    Timing { seconds, busy_cores: (cpu_seconds_of_children() - cpu_before) / seconds }
}

fn write_project(parent: &Path, index: usize, shape: Shape) -> PathBuf {
    let directory = parent.join(index.to_string());
    fs::create_dir(&directory).unwrap();
    let (Shape::Wide(files) | Shape::Narrow(files)) = shape;
    let function = |number: usize| {
        format!(
            "long f{number}(long *v, int n) {{ long s = 0; for (int i = 0; i < n; i++) for (int j = 0; j < i; j++) s += v[i] * (v[j] ^ {number}) % (j + 3); return s; }}\n"
        )
    };
    let mut makefile = String::from("CFLAGS = -O2\nall:\n");
    for file in 0..files {
        fs::write(
            directory.join(format!("f{file}.c")),
            (0..FUNCTIONS_PER_FILE).map(function).collect::<String>(),
        )
        .unwrap();
        makefile += &format!("all: f{file}.o\n");
        if matches!(shape, Shape::Narrow(_)) && file > 0 {
            makefile += &format!("f{file}.o: f{}.o\n", file - 1);
        }
    }
    fs::write(directory.join("Makefile"), makefile).unwrap();
    directory
}
