//! Benchmarks against a peer, each within one boot of a QEMU guest. See docs/performance.md.

mod cost;
mod devices;
mod fleet;
mod sizing;
mod soak;
mod tries;

fn main() -> std::process::ExitCode {
    let mut cases = cost::cases();
    cases.extend(devices::cases());
    cases.extend(fleet::cases());
    cases.extend(sizing::cases());
    cases.extend(soak::cases());
    cases.extend(tries::cases());
    test_kit::harness::main(env!("CARGO_BIN_EXE_buildgovernor"), cases)
}
