//! Benchmarks against a peer, each within one boot of a QEMU guest. See docs/performance.md.

// The benchmarks use a part of what the tests do.
#[allow(dead_code, unused_imports)]
#[path = "../../vm-tests/harness/mod.rs"]
mod harness;
#[allow(dead_code, unused_imports)]
#[path = "../../vm-tests/kit/mod.rs"]
mod kit;

mod compare;
mod cost;
mod devices;
mod fleet;
mod sizing;
mod soak;

fn main() -> std::process::ExitCode {
    let mut cases = cost::cases();
    cases.extend(devices::cases());
    cases.extend(sizing::cases());
    cases.extend(fleet::cases());
    cases.extend(soak::cases());
    harness::main(cases)
}
