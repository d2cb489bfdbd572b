//! Times two things in turns. Emulation makes the times mean little, and only their ratio travels.

use std::time::Duration;

const ROUNDS: usize = 15;

pub struct Medians {
    pub ours: Duration,
    pub peer: Duration,
}

pub fn compare(
    title: &str,
    ours: impl FnMut() -> Duration,
    peer: impl FnMut() -> Duration,
) -> Medians {
    compare_in(ROUNDS, title, ours, peer)
}

/// Each closure takes one sample. Prints the median ratio of the rounds, with its quartiles.
pub fn compare_in(
    round_count: usize,
    title: &str,
    mut ours: impl FnMut() -> Duration,
    mut peer: impl FnMut() -> Duration,
) -> Medians {
    // The first run of each fills caches, the emulator's among them.
    ours();
    peer();
    let mut rounds = Vec::new();
    for round in 0..round_count {
        // Neither always runs in the other's wake.
        rounds.push(if round % 2 == 0 {
            (ours(), peer())
        } else {
            let peer = peer();
            (ours(), peer)
        });
    }
    let [low, ratio, high] =
        quartiles(rounds.iter().map(|(ours, peer)| ours.div_duration_f64(*peer)));
    let [_, ours, _] = quartiles(rounds.iter().map(|round| round.0));
    let [_, peer, _] = quartiles(rounds.iter().map(|round| round.1));
    println!(
        "=> {title}: {ratio:.3} times as long \
         (quartiles {low:.2} to {high:.2}; {ours:.1?} against {peer:.1?})"
    );
    Medians { ours, peer }
}

fn quartiles<T: Copy + PartialOrd>(samples: impl Iterator<Item = T>) -> [T; 3] {
    let mut samples: Vec<_> = samples.collect();
    samples.sort_by(|a, b| a.partial_cmp(b).unwrap());
    [1, 2, 3].map(|quarter| samples[samples.len() * quarter / 4])
}
