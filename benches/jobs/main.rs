//! Real compiles under a private agent with no settings, against each fixed jobs-by-cores setting.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::time::Instant;
use std::{env, fs, thread};

const GOVERNOR: &str = env!("CARGO_BIN_EXE_buildgovernor");
const ROUNDS: usize = 3;

#[derive(Clone, Copy)]
enum Shape {
    /// Files that can all be compiled at once.
    Wide(usize),
    /// Files that each wait for the one before.
    Narrow(usize),
}

#[derive(Clone, Copy, PartialEq)]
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
    let mut best: Vec<(Setting, f64)> =
        fixed.chain([Setting::Governed]).map(|setting| (setting, f64::MAX)).collect();
    for _ in 0..ROUNDS {
        best.iter_mut()
            .for_each(|(setting, seconds)| *seconds = seconds.min(build_all(&projects, *setting)));
    }
    let (_, governed) = best.pop().unwrap();
    for (setting, seconds) in &best {
        if let Setting::Fixed { jobs, cores } = setting {
            println!("{mix}: {jobs} at a time with -j{cores}: {seconds:.2} s");
        }
    }
    let fastest = best.iter().map(|(_, seconds)| *seconds).fold(f64::MAX, f64::min);
    println!(
        "=> {mix}: governed {governed:.2} s, {:.3} of the best fixed setting",
        governed / fastest
    );
}

fn build_all(projects: &[PathBuf], setting: Setting) -> f64 {
    let (workers, words): (usize, Vec<String>) = match setting {
        Setting::Fixed { jobs, cores } => (jobs, vec!["make".into(), format!("-j{cores}")]),
        Setting::Governed => {
            (projects.len(), [GOVERNOR, "run", "--", "make"].map(String::from).into())
        }
    };
    let queue = Mutex::new(projects.iter());
    let next = || queue.lock().unwrap().next();
    let started = Instant::now();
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
    started.elapsed().as_secs_f64()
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
        fs::write(directory.join(format!("f{file}.c")), (0..250).map(function).collect::<String>())
            .unwrap();
        makefile += &format!("all: f{file}.o\n");
        if matches!(shape, Shape::Narrow(_)) && file > 0 {
            makefile += &format!("f{file}.o: f{}.o\n", file - 1);
        }
    }
    fs::write(directory.join("Makefile"), makefile).unwrap();
    directory
}
