//! Benchmarks against a peer, each within one boot of a QEMU guest. See docs/performance.md.

// The benchmarks use a part of what the tests do.
#[allow(dead_code, unused_imports)]
#[path = "../../vm-tests/harness/mod.rs"]
mod harness;
#[allow(dead_code, unused_imports)]
#[path = "../../vm-tests/kit/mod.rs"]
mod kit;

mod compare;
mod devices;
mod fleet;
mod sizing;
mod start_up;

fn main() -> std::process::ExitCode {
    let mut cases = start_up::cases();
    cases.extend(devices::cases());
    cases.extend(sizing::cases());
    cases.extend(fleet::cases());
    harness::main(cases)
}
