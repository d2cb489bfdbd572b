//! Builds that declare nothing, on two cores and 1 GiB, against stock Nix under the same cap.

use std::fs;

use test_kit::mix::{self, Package, package};
use test_kit::{MIB, agent, cases, cgroups, nix, sh};

cases![
    four_large_and_twelve_small.timeout_secs(900),
    varied.timeout_secs(900),
    with_c_compiles.timeout_secs(900),
];

const CAP: &str = "/run/systemd/system/nix-daemon.service.d";

fn four_large_and_twelve_small() {
    compare("four large and twelve small", &mix::four_large_and_twelve_small(2.5));
}

/// Large ones come among and after the small, and some grow slowly.
fn varied() {
    let sizes = [20, 8, 700, 60, 8, 350, 120, 8, 40, 500, 8, 200, 8, 650];
    let rates = [9999, 60, 9999, 200].into_iter().cycle();
    let seconds = [1.0, 4.0, 2.5].into_iter().cycle();
    let packages = ('a'..).zip(sizes).zip(rates.zip(seconds));
    let packages = packages.map(|((letter, size), (rate, seconds))| {
        package(&format!("varied-{letter}"), size, rate, seconds)
    });
    compare("varied sizes, order and growth", &packages.collect::<Vec<_>>());
}

fn with_c_compiles() {
    let mut packages = vec![
        mix::c_project("c-heavy", 4, 380),
        mix::c_project("c-light", 6, 60),
        package("big", 600, 9999, 2.5),
    ];
    packages.extend(('a'..='h').map(|letter| package(&format!("small-{letter}"), 8, 9999, 2.5)));
    compare("with parallel C compiles", &packages);
}

fn compare(title: &str, packages: &[Package]) {
    agent::uninstall();
    fs::create_dir_all(CAP).unwrap();
    fs::write(
        format!("{CAP}/cap.conf"),
        "[Service]\nMemoryMax=1G\nMemorySwapMax=0\nOOMPolicy=continue\n",
    )
    .unwrap();
    sh("systemctl daemon-reload; systemctl restart nix-daemon.service");
    nix::assume_daemon_is_fresh();
    let stock = [1, 2, 4].map(|jobs| (jobs, mix::build(packages, jobs, &format!("-j{jobs}"))));
    sh(&format!("rm -r {CAP}; systemctl daemon-reload; systemctl restart nix-daemon.service"));

    agent::offer("cpu:2 mem:1");
    let peak = cgroups::Peak::from_now();
    let [first, second] = [10, 11].map(|version| mix::build(packages, version, "-j16"));
    let describe = |run: &mix::Run| format!("{:.1} s, {} lost", run.took.as_secs_f64(), run.lost);
    for (jobs, run) in &stock {
        println!("=> {title}: stock at -j{jobs}: {}", describe(run));
    }
    let peak = peak.bytes() / MIB;
    println!(
        "=> {title}: governed: first {}; second {}; at most {peak} MiB",
        describe(&first),
        describe(&second)
    );
    let best =
        stock.iter().filter(|(_, run)| run.lost == 0).map(|(_, run)| run.took).min().unwrap();
    println!(
        "=> {title}: the second run is {:.2} times as fast as the best setting that lost none",
        best.div_duration_f64(second.took)
    );
    assert_eq!((first.lost, second.lost), (0, 0));
    assert!(peak <= 1024);
}
