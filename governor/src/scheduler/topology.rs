//! Which cores go together.
//!
//! What we call a core is one of the kernel's CPUs, and so may be one thread of a physical core.

use std::cmp::Reverse;
use std::collections::BTreeMap;

/// By core. One that is not listed is a whole physical core, of the only kind and node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Topology(pub BTreeMap<u32, Seat>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seat {
    /// Whether it is an efficiency core.
    pub is_slow: bool,
    pub node: u32,
    /// The lowest number among the threads of its physical core.
    pub physical: u32,
}

impl Topology {
    fn seat(&self, core: u32) -> Seat {
        self.0.get(&core).copied().unwrap_or(Seat { physical: core, ..Seat::default() })
    }

    /// The first so many are then whole physical cores, fast ones, and on few nodes.
    pub fn in_order(&self, mut cores: Vec<u32>) -> Vec<u32> {
        cores.sort_by_key(|core| (self.seat(*core), *core));
        cores
    }

    /// Adds the cheapest of `costs` until there are `wanted`. Among those it takes fast cores, keeps
    /// to one node, and shares no physical core with another build.
    pub(super) fn add_cores<Cost: Ord + Copy>(
        &self,
        cores: &mut Vec<u32>,
        wanted: usize,
        mut costs: BTreeMap<u32, Cost>,
        is_anothers: impl Fn(u32) -> bool,
    ) {
        let taken = costs.keys().filter(|core| is_anothers(**core));
        let shared: Vec<u32> = taken.map(|core| self.seat(*core).physical).collect();
        costs.retain(|core, _| !cores.contains(core));
        while cores.len() < wanted {
            let rank = |core: &u32, cost: &Cost| {
                let seat = self.seat(*core);
                (*cost, shared.contains(&seat.physical), seat.is_slow)
            };
            let Some(best) = costs.iter().map(|(core, cost)| rank(core, cost)).min() else {
                return;
            };
            let mut by_node: BTreeMap<u32, Vec<u32>> = BTreeMap::new();
            for (core, _) in costs.iter().filter(|(core, cost)| rank(core, cost) == best) {
                by_node.entry(self.seat(*core).node).or_default().push(*core);
            }
            let missing = wanted - cores.len();
            let is_home = |node: u32| cores.iter().any(|own| self.seat(*own).node == node);
            let chosen = by_node
                .into_iter()
                .min_by_key(|(node, spare)| (!is_home(*node), Reverse(spare.len().min(missing))));
            for core in self.in_order(chosen.unwrap_or_default().1).into_iter().take(missing) {
                costs.remove(&core);
                cores.push(core);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Two nodes of four physical cores, whose second threads are 8 to 15, and four slow cores.
    fn host() -> Topology {
        let fast = (0..16)
            .map(|core| (core, Seat { is_slow: false, node: core % 8 / 4, physical: core % 8 }));
        let slow = (16..20).map(|core| (core, Seat { is_slow: true, node: 0, physical: core }));
        Topology(fast.chain(slow).collect())
    }

    fn hand_out(requests: &[usize]) -> Vec<Vec<u32>> {
        let mut given: Vec<Vec<u32>> = Vec::new();
        for wanted in requests {
            let sharers = |core: u32| given.iter().filter(|it| it.contains(&core)).count();
            let (mut cores, costs) = (Vec::new(), (0..20).map(|it| (it, sharers(it))).collect());
            host().add_cores(&mut cores, *wanted, costs, |core| sharers(core) > 0);
            given.push(cores);
        }
        given
    }

    #[test]
    fn a_build_gets_whole_fast_cores_on_one_node() {
        assert_eq!(hand_out(&[2, 1, 1]), [vec![0, 8], vec![1], vec![2]]);
        assert_eq!(hand_out(&[4, 6])[1], [4, 12, 5, 13, 6, 14]);
        assert_eq!(hand_out(&[16, 2])[1], [16, 17]);
        assert_eq!(host().in_order((0..20).rev().collect())[..4], [0, 8, 1, 9]);
    }

    proptest! {
        #![proptest_config(crate::seeded(128))]

        #[test]
        fn no_core_is_shared_while_one_is_free(requests in prop::collection::vec(1..8usize, 1..8)) {
            let given = hand_out(&requests);
            prop_assert_eq!(Vec::from_iter(given.iter().map(Vec::len)), &requests[..]);
            let used = std::collections::BTreeSet::from_iter(given.concat());
            prop_assert_eq!(used.len(), requests.iter().sum::<usize>().min(20));
        }
    }
}
