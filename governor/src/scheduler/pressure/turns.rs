//! Making the processes of one build take turns.

use std::collections::BTreeSet;

/// Of one build's busy processes, given with their sizes, those to freeze. The largest run, as long
/// as each has room to double, and so end and return what they have.
pub fn processes_to_freeze(mut processes: Vec<(u32, u64)>, room: u64) -> BTreeSet<u32> {
    processes.sort_unstable_by_key(|(pid, size)| (std::cmp::Reverse(*size), *pid));
    let largest = processes.first().map_or(0, |(_, size)| *size);
    let mut running: u64 = 0;
    let mut must_wait = |size: u64| {
        running += size.max(largest / 2);
        running > room.max(largest)
    };
    // The small ones are make, the shells and the drivers, which the large ones wait for.
    let large = processes.into_iter().filter(|(_, size)| *size > largest / 16);
    large.filter(|(_, size)| must_wait(*size)).map(|(pid, _)| pid).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn compilers_take_turns_and_make_goes_on() {
        let processes = || vec![(1, 2), (2, 300), (3, 290), (4, 40)];
        assert_eq!(processes_to_freeze(processes(), 400), [3, 4].into());
        assert_eq!(processes_to_freeze(processes(), 600), [4].into());
        assert_eq!(processes_to_freeze(processes(), 800), [].into());
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn the_largest_always_runs_and_more_room_freezes_no_more(sizes in prop::collection::vec(0..1000u64, 1..20), room in 0..5000u64) {
            let processes: Vec<(u32, u64)> = (0..).zip(sizes.iter().copied()).collect();
            let frozen = processes_to_freeze(processes.clone(), room);
            let largest_running = processes.iter().filter(|(pid, _)| !frozen.contains(pid)).map(|(_, size)| size).max();
            prop_assert_eq!(largest_running, sizes.iter().max());
            prop_assert!(processes_to_freeze(processes, room + 100).is_subset(&frozen));
        }
    }
}
