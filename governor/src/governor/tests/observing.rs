//! A host that only observes, and the verdict on what it saw.

use proptest::prelude::*;

use super::*;
use crate::history::{Episode, Findings, Outcome};
use crate::scheduler::{Birth, JobReading};
use crate::{JobNews, MemoryKill, ProcessIdentity, Readings};

fn observing() -> World {
    World::configured("cpu:2 mem:8", "observe_only = true")
}

fn pass(world: &mut World, count: u64) {
    (0..count).for_each(|_| world.idle(seconds(1)));
}

fn start_compilers(world: &mut World, id: Id, pids: std::ops::Range<u32>) {
    let born = |pid| {
        let process = ProcessIdentity { pid, start_ticks: 0 };
        Input::Job(pid, JobNews::Born(id, Box::new(Birth { process, ..Birth::default() })))
    };
    world.step(pids.map(born).collect());
}

#[test]
fn it_names_the_time_the_causes_and_the_victim_of_a_shortage() {
    let mut world = observing();
    let [llvm, gcc, hello] = [("llvm-19", ""), ("gcc-14", "mem:2"), ("hello-2", "mem:1")]
        .map(|(name, needs)| world.nix(name, needs));
    [(llvm, 4 * GIB), (gcc, 3 * GIB), (hello, MIB)]
        .into_iter()
        .for_each(|(id, bytes)| world.grow(id, bytes));
    pass(&mut world, 9);
    world.grow(llvm, 6 * GIB);
    pass(&mut world, 11);
    // The host is too short to take samples.
    world.idle(seconds(10));
    world.tell(llvm, News::OutOfMemory(MemoryKill::default()));
    pass(&mut world, 10);
    [gcc, hello].into_iter().for_each(|id| world.end(id, Outcome::Succeeded));

    let findings = Findings::of(&world.finished).unwrap();
    let (used, causes) = (9 * GIB + MIB, vec![("llvm", 6 * GIB), ("gcc", 3 * GIB)]);
    let episode = Episode { from_ms: 1_010_000, to_ms: 1_030_000, used, offered: 8 * GIB, causes };
    assert_eq!((findings.short_of_memory, findings.short_of_cores), (vec![episode], vec![]));
    assert_eq!(findings.killed, [&world.finished[0]]);
    assert_eq!(findings.past_their_caps, [&world.finished[1]]);
    let declared = world.finished.iter().map(|it| it.was_declared.then_some(it.granted_bytes));
    assert_eq!(Vec::from_iter(declared), [None, Some(2 * GIB), Some(GIB)]);
}

#[test]
fn a_full_host_or_a_kill_is_a_shortage_within_the_offer_too() {
    let mut world = observing();
    let id = world.nix("small-1", "");
    world.grow(id, GIB);
    for host_room in [Some(100 * GIB), Some(0), None] {
        world.time += seconds(10);
        let builds = world.readings.clone();
        world.step(vec![Input::Sampled(Readings { builds, host_room, ..Readings::default() })]);
    }
    world.tell(id, News::OutOfMemory(MemoryKill::default()));
    let episodes = Findings::of(&world.finished).unwrap().short_of_memory;
    assert_eq!(Vec::from_iter(episodes.iter().map(|it| it.from_ms)), [1_020_000, 1_030_000]);
}

#[test]
fn only_compilers_that_keep_wanting_a_core_crowd_the_host() {
    let mut world = observing();
    let [wide, narrow] = ["wide-1", "narrow-1"].map(|name| world.nix(name, ""));
    start_compilers(&mut world, narrow, 100..103);
    pass(&mut world, 1);
    let asleep =
        [101, 102].map(|pid| (pid, JobReading { is_asleep: true, ..JobReading::default() }));
    let (builds, jobs) = (world.readings.clone(), asleep.into());
    world.step(vec![Input::Sampled(Readings { builds, jobs, ..Readings::default() })]);
    pass(&mut world, 8);
    start_compilers(&mut world, wide, 200..208);
    pass(&mut world, 6);
    [wide, narrow].into_iter().for_each(|id| world.end(id, Outcome::Succeeded));

    let causes = vec![("wide", 8)];
    let episode = Episode { from_ms: 1_010_000, to_ms: 1_015_000, used: 9, offered: 2, causes };
    assert_eq!(Findings::of(&world.finished).unwrap().short_of_cores, [episode]);
}

#[test]
fn a_governed_host_has_no_verdict() {
    let mut world = World::new("cpu:2 mem:8");
    let id = world.nix("llvm-19", "mem:1");
    world.tell(id, News::OutOfMemory(MemoryKill::default()));
    assert!(world.finished.len() == 1 && Findings::of(&world.finished).is_none());
}

proptest! {
    #![proptest_config(crate::seeded(32))]

    #[test]
    fn it_finds_each_shortage_once_as_builds_come_and_go(
        phases in prop::collection::vec((0..3usize, 1..7u64, any::<bool>(), 5..9u64), 1..12)
    ) {
        let mut world = observing();
        let mut builds = ["a-1", "b-1", "c-1"].map(|name| world.nix(name, ""));
        let (mut expected, mut was_short) = (Vec::<(u64, u64)>::new(), false);
        for (index, gibibytes, is_replaced, length) in phases {
            if is_replaced {
                world.end(builds[index], Outcome::Succeeded);
                builds[index] = world.nix("next-1", "");
            }
            world.grow(builds[index], gibibytes * GIB);
            let from_ms = world.now().unix_ms + 1000;
            pass(&mut world, length);
            let is_short = world.readings.values().map(|it| it.resident).sum::<u64>() > 8 * GIB;
            match expected.last_mut().filter(|_| was_short && is_short) {
                Some(last) => last.1 = world.now().unix_ms,
                None => expected.extend(is_short.then_some((from_ms, world.now().unix_ms))),
            }
            was_short = is_short;
        }
        builds.into_iter().for_each(|id| world.end(id, Outcome::Succeeded));
        let found = Findings::of(&world.finished).unwrap().short_of_memory;
        prop_assert_eq!(Vec::from_iter(found.iter().map(|it| (it.from_ms, it.to_ms))), expected);
    }
}
