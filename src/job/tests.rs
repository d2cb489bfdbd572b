//! Holding and rewinding real compilers and linkers.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use super::examine::{cpu_time, words};
use super::*;
use crate::host::{self, Process};

/// A script that runs in a directory of its own. Its shell is another thread's child, which leaves
/// this thread only its tracees to wait for.
struct Script {
    directory: tempfile::TempDir,
    shell: Process,
    thread: std::thread::JoinHandle<bool>,
}

impl Script {
    fn start(script: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let function = |number: usize| {
            format!(
                "long f{number}(long *v, int n) {{ long s = 0; for (int i = 0; i < n; i++) for (int j = 0; j < i; j++) s += v[i] * (v[j] ^ {number}) % (j + 3); return s; }}\n"
            )
        };
        let source = String::from_iter((0..100).map(function)) + "int main(void) { return 0; }\n";
        fs::write(directory.path().join("a.c"), source).unwrap();
        let mut command = Command::new("sh");
        command.args(["-ec", script]).current_dir(directory.path()).stdin(Stdio::null());
        let (report, started) = mpsc::channel();
        let thread = std::thread::spawn(move || {
            let mut shell = command.spawn().unwrap();
            report.send(Process::open(shell.id()).unwrap()).unwrap();
            shell.wait().unwrap().success()
        });
        Self { directory, shell: started.recv().unwrap(), thread }
    }

    /// Holds the first such process for which `is_due` says so. Nothing, if the script ends first.
    fn hold(&self, tool: &str, is_due: impl Fn(&Process) -> bool) -> Option<(Process, Hold)> {
        while self.shell.is_alive() {
            let mut unvisited = self.shell.children();
            while let Some(process) = unvisited.pop() {
                unvisited.extend(process.children());
                let mut hold = Hold::default();
                if tool_of(process.pid()).as_deref() == Some(tool)
                    && is_due(&process)
                    && hold.seize(&process).is_ok()
                {
                    while !hold.has_stopped() {
                        collect_stops().for_each(|(thread, stop)| hold.note(thread, Some(stop)));
                    }
                    return Some((process, hold));
                }
            }
            std::thread::sleep(Duration::from_micros(500));
        }
        None
    }

    /// Returns the files that it has left.
    fn finish(self) -> BTreeMap<PathBuf, Vec<u8>> {
        assert!(self.thread.join().unwrap());
        let files = host::entries(self.directory.path()).filter(|path| path.is_file());
        files.map(|path| (path.file_name().unwrap().into(), fs::read(path).unwrap())).collect()
    }
}

fn has_run_for(process: &Process, time: Duration) -> bool {
    cpu_time(process.pid()) >= Some(time)
}

fn has_written(process: &Process) -> bool {
    process.parse::<procfs::process::Io>("io").is_ok_and(|io| io.wchar > 0)
}

#[test]
#[ignore = "needs g++, gold and x86-64"]
fn each_form_leaves_the_same_files_when_it_is_rewound_twice() {
    let mut random = fastrand::Rng::with_seed(1);
    for (tool, mark, script) in [
        ("cc1", "a.c", "gcc -O2 -MD -c a.c"),
        ("cc1", "a.c", "gcc -O2 -save-temps -S a.c"),
        // make gives its second job an empty pipe to read.
        ("cc1", "a.c", "echo 'b:; sleep 0.1' >Makefile; make -s -j2 CFLAGS=-O2 b a.o"),
        ("cc1plus", "a.c", "g++ -O2 -pipe -include regex -c a.c"),
        ("as", "b.s", "yes 'add $1, %eax' | head -n 600000 >b.s; as -o b.o b.s"),
        ("lto1", "-fltrans", "gcc -O2 -flto -flto-partition=one -rdynamic a.c"),
        (
            "ld.bfd",
            "-static",
            "gcc -static -Wl,--whole-archive -lstdc++ -Wl,--no-whole-archive -lm a.c",
        ),
    ] {
        let expected = Script::start(script).finish();
        let (mut moment, mut rewinds) = (Duration::from_millis(random.u64(100..400)), 0);
        // Too late a moment is refused or missed, which must change nothing either.
        while rewinds < 2 {
            assert!(moment > Duration::from_micros(100), "`{script}` was never rewound");
            let (run, mut start, mut due) = (Script::start(script), Start::default(), moment);
            rewinds = 0;
            let is_it =
                |job: &Process| words(job, "cmdline").is_ok_and(|it| it.contains(&mark.to_owned()));
            for _ in 0..2 {
                let Some((job, mut hold)) =
                    run.hold(tool, |job| is_it(job) && has_run_for(job, due))
                else {
                    break;
                };
                if let Ok(lost) = rewind(&job, &mut hold, &mut start) {
                    assert!(host::private_memory(job.pid()).unwrap() < 1 << 20);
                    (due, rewinds) = (lost + moment.mul_f64(random.f64()), rewinds + 1);
                }
                hold.release();
            }
            assert!(run.finish() == expected, "`{script}` has left other files");
            moment /= 2;
        }
    }
}

#[test]
#[ignore = "needs g++, gold and x86-64"]
fn a_job_that_could_not_be_repeated_is_only_held() {
    type Moment = fn(&Process) -> bool;
    let has_begun: Moment = |job| has_run_for(job, Duration::from_millis(20));
    let hazards: [(&str, Moment, &str, &str); 15] = [
        ("cc1", has_begun, "gcc -O2 -xc -c - -o a.o <a.c", "that form"),
        ("cc1", has_begun, "cat a.c | gcc -O2 -xc -c /dev/stdin -o a.o", "that form"),
        ("cc1", has_begun, "DEPENDENCIES_OUTPUT=a.d gcc -O2 -c a.c", "that form"),
        ("cc1", has_begun, "echo '#include </dev/stdin>' >b.c; cat a.c | gcc -O2 -c b.c", "a pipe"),
        ("cc1", has_begun, "mkfifo b.c; cat a.c >b.c & gcc -O2 -c b.c", "a pipe"),
        ("cc1", has_begun, "ln -s /dev/stdin b.c; cat a.c | gcc -O2 -c b.c; rm b.c", "a pipe"),
        (
            "as",
            has_begun,
            "yes 'add $X, %eax' | head -n 600000 >b.s; as --defsym X=1 -o b.o b.s",
            "changed",
        ),
        ("cc1", has_begun, "$(gcc -print-prog-name=cc1) -quiet -O2 -o a.s <a.c", "standard input"),
        (
            "cc1",
            has_begun,
            "bash -c 'for n in {1..300}; do exec {it}<a.c; done; gcc -O2 -c a.c'",
            "too many files",
        ),
        ("cc1", has_written, "gcc -O2 -pipe -c a.c", "has written"),
        ("cc1", has_written, "gcc -O2 -S a.c -o - >a.s", "has written"),
        ("cc1plus", has_written, "g++ -E -include bits/stdc++.h a.c >a.i", "has written"),
        (
            "cc1",
            has_written,
            "echo '#warning' >b.h; gcc -O2 -include b.h -c a.c 2>warnings",
            "has written",
        ),
        ("ld.bfd", |job| !job.children().is_empty(), "gcc -O2 -flto -rdynamic a.c", "a child"),
        (
            "ld.gold",
            |_| true,
            "gcc -fuse-ld=gold -static -Wl,--whole-archive -lstdc++ -Wl,--no-whole-archive -lm a.c",
            "that form",
        ),
    ];
    for (tool, is_due, script, reason) in hazards {
        let caught = (0..20).find_map(|_| {
            let run = Script::start(script);
            let held = run.hold(tool, is_due);
            let outcome = held.map(|(job, mut hold)| {
                (rewind(&job, &mut hold, &mut Start::default()), hold.release()).0
            });
            Some(run.finish()).zip(outcome)
        });
        let (files, outcome) = caught.expect(script);
        assert!(
            outcome.as_ref().is_err_and(|why| why.to_string().contains(reason)),
            "`{script}`: {outcome:?}"
        );
        assert!(files == Script::start(script).finish(), "`{script}` has left other files");
    }
}

#[test]
#[ignore = "needs gcc"]
fn a_held_job_stands_still_and_goes_on_when_its_holder_ends() {
    let run = Script::start("gcc -O2 -c a.c");
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let (job, _hold) = run.hold("cc1", |_| true).unwrap();
            assert_eq!(job.stat().unwrap().state, 't');
        });
    });
    assert!(run.finish().contains_key(&PathBuf::from("a.o")));
}
