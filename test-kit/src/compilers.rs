//! Counting the compilers that compete for the cores.

use std::time::Duration;

/// Samples while `work` runs. Only moments with at least eight compilers, in any state, count.
pub fn median_runnable_compilers(work: impl FnOnce() + Send) -> usize {
    let mut counts: Vec<usize> = Vec::new();
    std::thread::scope(|scope| {
        let worker = scope.spawn(work);
        while !worker.is_finished() {
            let states = crate::process::attempt("ps -C cc1,as -o state=").stdout;
            counts.extend((states.lines().count() >= 8).then(|| states.matches('R').count()));
            std::thread::sleep(Duration::from_millis(300));
        }
    });
    counts.sort_unstable();
    println!("(runnable: {counts:?})");
    *counts.get(counts.len() / 2).expect("there were eight compilers at some moment")
}
