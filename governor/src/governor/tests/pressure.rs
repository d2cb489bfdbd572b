//! Unknown builds that grow, in a pool that is far too small for all of them, with no swap.

use proptest::prelude::*;

use super::*;
use crate::MemoryKill;
use crate::history::{DEFAULT_ESTIMATE, Outcome, Sample};
use crate::scheduler::SOONEST_LOOK;

/// Grows by `step` at each sample, up to `peak`, and ends after `samples` more.
#[derive(Clone, Copy, Debug)]
struct Growth {
    peak: u64,
    step: u64,
    samples: u64,
}

/// Returns those that met their kill limit, or the pool's limit alone.
fn play(mut world: World, mut builds: Vec<Growth>, restart_every: u64) -> Vec<usize> {
    let ids = Vec::from_iter((0..builds.len()).map(|index| world.nix(&format!("p{index}"), "")));
    let mut killed = Vec::new();
    for round in 1.. {
        if round % restart_every == 0 {
            world.restart();
        }
        world.pass(SOONEST_LOOK);
        let runnable = world.runnable();
        if world.targets.is_empty() {
            break;
        }
        assert!(!runnable.is_empty(), "every build is frozen");
        for id in runnable {
            let index = ids.iter().position(|other| *other == id).unwrap();
            let (build, is_alone) = (&mut builds[index], world.readings.len() == 1);
            let size = build.peak.min(world.readings[&id].resident + build.step);
            world.grow(id, size);
            build.samples -= u64::from(size == build.peak);
            let limit = world.confinement(id).unwrap().kill_limit.or(is_alone.then_some(GIB));
            if limit.is_some_and(|most| size > most) {
                killed.push(index);
                world.tell(
                    id,
                    News::OutOfMemory(MemoryKill { peak_bytes: size, ..Default::default() }),
                );
                assert!(world.last_said(id).starts_with("out of memory"));
            } else if build.samples == 0 {
                world.end(id, Outcome::Succeeded);
            }
            let total: u64 = world.readings.values().map(|reading| reading.resident).sum();
            assert!(total <= GIB, "the kernel would choose a victim: {:?}", world.readings);
        }
    }
    killed
}

fn builds() -> impl Strategy<Value = Vec<Growth>> {
    let peak = prop_oneof![2 => 1..40u64, 1 => 40..680u64];
    let build = (peak, 1..8u64, 1..100u64);
    let build = build.prop_map(|(peak, step, samples)| Growth {
        peak: peak * MIB,
        step: step * MIB,
        samples,
    });
    prop::collection::vec(build, 1..16)
}

fn cores() -> impl Strategy<Value = u64> {
    prop_oneof![Just(4), Just(64)]
}

fn small_world(cores: u64) -> World {
    World::new(&format!("cpu:{cores} mem:1"))
}

#[test]
fn a_large_build_that_was_cut_short_does_not_wait_for_a_small_unknown_one() {
    let mut world = small_world(4);
    let earlier = world.nix("large", "");
    world.grow(earlier, 400 * MIB);
    world.end(earlier, Outcome::Stopped);
    let small = world.run("small", "");
    world.grow(small, 5 * MIB);
    world.pass(SOONEST_LOOK);
    let large = world.nix("large", "");
    assert_eq!(world.runnable(), [small, large]);
}

proptest! {
    #![proptest_config(crate::seeded(40))]

    #[test]
    fn no_unknown_build_of_up_to_two_thirds_of_the_pool_is_lost(cores in cores(), builds in builds(), restart_every in 200..2000u64) {
        prop_assert_eq!(play(small_world(cores), builds, restart_every), Vec::<usize>::new());
    }

    #[test]
    fn no_such_build_is_lost_for_having_been_cut_short_before(cores in cores(), builds in builds(), parts in prop::array::uniform16(1..100u64), outcome in prop::sample::select(vec![Outcome::Failed, Outcome::Stopped, Outcome::Ended, Outcome::OutOfMemory]), was_small_once: bool) {
        let mut world = small_world(cores);
        let builds = Vec::from_iter(builds.into_iter().map(|it| Growth { peak: 680 * MIB - it.peak / 2, ..it }));
        for (index, (build, percent)) in builds.iter().zip(parts).enumerate() {
            if was_small_once {
                world.learn(&format!("p{index}"), Sample { peak_bytes: 120 * MIB, ..Sample::default() });
            }
            let id = world.nix(&format!("p{index}"), "");
            world.grow(id, DEFAULT_ESTIMATE + (build.peak - DEFAULT_ESTIMATE) * percent / 100);
            world.end(id, outcome);
        }
        prop_assert_eq!(play(world, builds, u64::MAX), Vec::<usize>::new());
    }

    #[test]
    fn a_runaway_is_the_only_one_killed(cores in cores(), mut builds in builds(), index: usize, step in 1..8u64) {
        let index = index % builds.len();
        builds[index] = Growth { peak: u64::MAX / 2, step: step * MIB, samples: 1 };
        prop_assert_eq!(play(small_world(cores), builds, u64::MAX), [index]);
    }
}
