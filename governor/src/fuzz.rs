//! Fuzzing a parser from its unit test. Under `scripts/fuzz` libFuzzer follows the coverage. Under
//! `cargo test` there is a quick seeded pass, which mutates further whatever the parser accepts.

#[cfg(fuzzing)]
mod guided;

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

const ROUNDS: u64 = 1000;
const MOST_KEPT: usize = 500;
const MOST_BYTES: usize = 4096;

#[rustfmt::skip]
const TROUBLE: &[&[u8]] = &[
    b"\0", b"\n", b"\r\n", b"\t", b" ", b"\x1b[2J", b"\xff", b"\xc2\x9b", b"\xc2\xa0", b"\xc3\xa9",
    b"\xef\xbb\xbf", b"\xe2\x80\xae", b"\xf0\x9f\x92\xa3", b"\\u001b", b"\\n", b"\\", b"\"", b"'",
    b"#", b";", b",", b":", b"=", b".", b"..", b"/", b"-", b"*", b"?", b"@", b"(", b")", b"[", b"]",
    b"{", b"}", b"0", b"-1", b"0.5", b"1e308", b"nan", b"inf", b"65536", b"4294967296",
    b"9223372036854775807", b"18446744073709551615", b"99999999999999999999", b"\xff\xff\xff\x7f",
];

/// `parse` says whether it accepted the input, and panics if it has found a fault.
pub fn bytes(examples: &[&[u8]], parse: impl Fn(&[u8]) -> bool) {
    assert!(examples.iter().all(|example| parse(example)), "an example is refused");
    mutate_blindly(examples, &parse);
    #[cfg(fuzzing)]
    guided::run(examples, &parse);
}

fn mutate_blindly(examples: &[&[u8]], parse: impl Fn(&[u8]) -> bool) {
    let mut random = Rng::with_seed(1);
    let mut kept: Vec<Vec<u8>> = examples.iter().map(|example| example.to_vec()).collect();
    for _ in 0..ROUNDS {
        let among = if random.bool() { examples.len() } else { kept.len() };
        let mut input = kept[random.usize(..among)].clone();
        for _ in 0..random.usize(1..4) {
            let donor = random.usize(..kept.len());
            mutate(&mut input, &kept[donor], &mut random);
        }
        match catch_unwind(AssertUnwindSafe(|| parse(&input))) {
            Ok(true) if kept.len() < MOST_KEPT => kept.push(input),
            Ok(true) => kept[random.usize(examples.len()..MOST_KEPT)] = input,
            Ok(false) => {}
            Err(_) => panic!("the input was b\"{}\"", input.escape_ascii()),
        }
    }
}

pub fn text(examples: &[&str], parse: impl Fn(&str) -> bool) {
    let examples: Vec<&[u8]> = examples.iter().map(|example| example.as_bytes()).collect();
    bytes(&examples, |input| parse(&String::from_utf8_lossy(input)));
}

/// Whether it is `Ok`. An error must be fit for a terminal.
pub fn accepted<T>(outcome: Result<T, impl std::fmt::Display>) -> bool {
    outcome.inspect_err(|error| assert_plain(&format!("{error:#}"))).is_ok()
}

pub fn assert_plain(shown: &str) {
    assert!(!shown.contains(crate::text::steers_display), "{shown:?} can steer a terminal");
}

fn mutate(input: &mut Vec<u8>, donor: &[u8], random: &mut Rng) {
    let mut part_of = |length: usize| {
        let start = random.usize(..=length);
        start..length.min(start + random.choice([0, 0, 1, 1, 2, 4, 8, 40]).unwrap())
    };
    let (place, borrowed) = (part_of(input.len()), &donor[part_of(donor.len())]);
    let replacement: Vec<u8> = match random.u8(..8) {
        0 => Vec::new(),
        1 => place.clone().map(|_| random.u8(..)).collect(),
        2 => input[place.clone()].repeat(random.usize(2..100)),
        3 | 4 => borrowed.to_vec(),
        _ => random.choice(TROUBLE).unwrap().to_vec(),
    };
    input.splice(place, replacement);
    input.truncate(MOST_BYTES);
}
