//! Builds that declare nothing, on two cores and 1 GiB, against the same agent with restarts off.

use test_kit::mix::{self, Package, package};
use test_kit::{agent, cases, tries};

cases![
    four_large_and_twelve_small.timeout_secs(900),
    varied.timeout_secs(900),
    with_c_compiles.timeout_secs(900),
];

fn four_large_and_twelve_small() {
    compare(&mix::four_large_and_twelve_small(2.5));
}

/// Large ones come among and after the small, and some grow slowly.
fn varied() {
    let sizes = [20, 8, 700, 60, 8, 350, 120, 8, 40, 500, 8, 200, 8, 650];
    let rates = [9999, 60, 9999, 200].into_iter().cycle();
    let seconds = [1.0, 4.0, 2.5].into_iter().cycle();
    let packages = ('a'..).zip(sizes).zip(rates.zip(seconds));
    compare(&Vec::from_iter(packages.map(|((letter, size), (rate, seconds))| {
        package(&format!("varied-{letter}"), size, rate, seconds)
    })));
}

fn with_c_compiles() {
    let mut packages = vec![
        mix::c_project("c-heavy", 4, 380),
        mix::c_project("c-light", 6, 60),
        package("big", 600, 9999, 2.5),
    ];
    packages.extend(('a'..='h').map(|letter| package(&format!("small-{letter}"), 8, 9999, 2.5)));
    compare(&packages);
}

fn compare(packages: &[Package]) {
    let [off, on] = [false, true].map(|restarts| {
        agent::configure("cpu:2 mem:1", &format!("restart_builds = {restarts}"));
        // So that each has a history of its own.
        let renamed = packages.iter().map(|(name, it)| (format!("{restarts}-{name}"), it.clone()));
        let (renamed, options) =
            (Vec::from_iter(renamed), format!("-j16 {}", tries::own_sandbox()));
        [1, 2].map(|version| mix::build(&renamed, version, &options))
    });
    for (title, (off, on)) in ["first sight", "with history"].iter().zip(off.iter().zip(&on)) {
        let (ratio, restarts) =
            (on.took.div_duration_f64(off.took), on.log.matches(tries::RESTARTED).count());
        println!(
            "=> {title}: {ratio:.2} times as long ({:.1?}, {restarts} restarts; {} lost with restarts off)",
            on.took, off.lost
        );
        assert_eq!(on.lost, 0);
    }
}
