//! What a dispatcher gains from knowing its builders' capacity, and how soon it knows.

use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use test_kit::TOOLS;
use test_kit::cases;
use test_kit::compare::compare;
use test_kit::farm::{Builder, Dispatcher, PORT, ROOT};

cases![freed_capacity.timeout_secs(600), mixed_batch.timeout_secs(3000)];

/// Long beside the seconds that an emulated ssh and Nix take to start a build.
const BUILD_SECONDS: u32 = 15;
const BATCH: [(&str, usize); 3] = [("512M", 2), ("256M", 4), ("128M", 2)];
const ROUNDS: usize = 3;

fn freed_capacity() {
    let builder = Builder::start("big", 2, "cpu:4 mem:512M");
    let dispatcher = Dispatcher::start("one", &[&builder]);
    let followed = || {
        let mut hog = builder.hold("mem:512M");
        dispatcher.wait_for_room_on(&[]);
        // The files are written at most five times a second, and this is to time one change.
        sleep(Duration::from_millis(250));
        let freed = Instant::now();
        hog.release();
        while dispatcher.max_jobs() == [0] {
            sleep(Duration::from_millis(2));
        }
        let taken = freed.elapsed();
        hog.outcome().succeeded();
        taken
    };
    let polled = || {
        let asked = Instant::now();
        let ssh = "ssh -q -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null";
        let poll =
            format!("{ssh} -i {ROOT}/key -p {PORT} {} buildgovernor status", builder.address);
        assert!(Command::new("sh").args(["-c", &poll]).output().unwrap().status.success());
        asked.elapsed()
    };
    compare(
        "a build's end reaches the dispatcher's file, against one poll over ssh",
        followed,
        polled,
    );
}

/// The builds only sleep, since the builders share two cores. Memory is what they compete for.
fn mixed_batch() {
    let big = Builder::start("big", 2, "cpu:4 mem:1");
    let small = Builder::start("small", 3, "cpu:4 mem:256M");
    let dispatcher = Dispatcher::start("one", &[&big, &small]);
    let time = |round: usize, options: &str| {
        let sizes = BATCH.iter().flat_map(|(size, count)| vec![size; *count]);
        // Nix goes by name, so each round has another order, and both choosers the same.
        let builds = sizes.enumerate().map(|(index, size)| {
            format!(
                r#"(derivation {{ name = "job-{}"; system = "x86_64-linux"; builder = "{TOOLS}/sh"; stock = {}; round = {round};
                args = [ "-c" "{TOOLS}/sleep {BUILD_SECONDS}; : >$out" ]; requiredSystemFeatures = [ "mem:{size}" ]; }})"#,
                (index * (2 * round + 3) + round) % 8,
                options.is_empty()
            )
        });
        let started = Instant::now();
        let mut client =
            dispatcher.build_expression(&format!("[ {} ]", String::from_iter(builds)), options);
        while !client.has_exited() {
            sleep(Duration::from_millis(100));
        }
        client.wait().succeeded();
        started.elapsed()
    };
    let mut ratios: Vec<f64> = Vec::new();
    for round in 0..ROUNDS {
        let (ours, stock) = (time(round, &dispatcher.hook_option()), time(round, ""));
        println!("order {round}: {ours:.1?} against {stock:.1?}");
        ratios.push(stock.div_duration_f64(ours));
    }
    ratios.sort_by(f64::total_cmp);
    println!(
        "=> a mixed batch, against Nix's own choice: {:.2} times as fast ({:.2} to {:.2})",
        ratios[ROUNDS / 2],
        ratios[0],
        ratios[ROUNDS - 1]
    );
}
