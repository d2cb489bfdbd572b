//! Builds that can be restarted, in a pool that is far too small for all of them.

use std::collections::BTreeMap;

use proptest::prelude::*;

use super::*;
use crate::history::{Outcome, Sample};
use crate::scheduler::SOONEST_LOOK;
use crate::{Declaration, MemoryKill, Origin};

/// It idles, grows by `step` at each sample up to `peak`, and stays there. All in samples and MiB.
#[derive(Clone, Copy, Debug)]
struct Growth {
    idle: u64,
    step: u64,
    peak: u64,
    stay: u64,
    remembered: Option<u64>,
}

fn restartable(world: &mut World, name: &str) -> Id {
    world.sandbox(Origin { name: name.to_owned(), ..Origin::default() }, Declaration::default())
}

fn name_of(world: &World, id: Id) -> String {
    world.targets[&id].record.origin.name.clone()
}

/// Returns the names of those that were killed.
fn play(cores: u64, builds: &[Growth], agent_restarts_every: u64) -> Vec<String> {
    let mut world = World::new(&format!("cpu:{cores} mem:1"));
    for (index, build) in builds.iter().enumerate() {
        let sample = |size: u64| Sample { peak_bytes: size * MIB, ..Sample::default() };
        build.remembered.inspect(|size| world.learn(&format!("p{index}"), sample(*size)));
        restartable(&mut world, &format!("p{index}"));
    }
    let (mut ages, mut killed) = (BTreeMap::<Id, u64>::new(), Vec::new());
    for round in 1..100_000 {
        if round % agent_restarts_every == 0 {
            world.restart();
        }
        world.pass(SOONEST_LOOK);
        if world.targets.is_empty() {
            return killed;
        }
        assert_eq!(world.runnable().len(), world.readings.len(), "a build is frozen");
        for id in world.runnable() {
            let name = name_of(&world, id);
            let build = builds[name[1..].parse::<usize>().unwrap()];
            let age = ages.entry(id).and_modify(|age| *age += 1).or_default();
            let grown = age.saturating_sub(build.idle);
            world.grow(id, build.peak.min(1 + grown * build.step) * MIB);
            if world.readings.values().map(|it| it.resident).sum::<u64>() > GIB {
                assert_eq!(world.readings.len(), 1, "the kernel would choose a victim");
                let kill = MemoryKill { peak_bytes: GIB, ..MemoryKill::default() };
                world.tell(id, News::OutOfMemory(kill));
                assert!(world.last_said(id).contains("which is too little for it"));
                killed.push(name);
            } else if grown > build.peak / build.step + build.stay {
                world.end(id, Outcome::Succeeded);
            }
        }
    }
    panic!("the batch never ends: {:?}", world.governor.status(world.now()).grants);
}

fn builds() -> impl Strategy<Value = Vec<Growth>> {
    let (peak, remembered) = (prop_oneof![1..40u64, 40..1020u64], prop::option::of(1..900u64));
    let build = (0..60u64, 2..9u64, peak, 0..40u64, remembered);
    let build = build.prop_map(|(idle, step, peak, stay, remembered)| Growth {
        idle,
        step,
        peak,
        stay,
        remembered,
    });
    prop::collection::vec(build, 1..12)
}

proptest! {
    #![proptest_config(crate::seeded(40))]

    #[test]
    fn no_build_that_fits_alone_is_lost_or_frozen(cores in prop_oneof![Just(2u64), Just(64)], builds in builds(), every in 200..2000u64) {
        prop_assert_eq!(play(cores, &builds, every), Vec::<String>::new());
    }

    #[test]
    fn only_a_build_that_is_too_large_alone_is_killed(mut builds in builds(), index: usize) {
        let index = index % builds.len();
        builds[index].peak = 2000;
        prop_assert_eq!(play(4, &builds, u64::MAX), [format!("p{index}")]);
    }
}

/// An old build and a young one, which have just filled the pool.
fn crowded(configuration: &str) -> (World, Id, Id) {
    let mut world = World::configured("cpu:2 mem:1", configuration);
    let old = restartable(&mut world, "old");
    world.pass(seconds(60));
    let young = restartable(&mut world, "young");
    world.grow(old, 400 * MIB);
    world.grow(young, 600 * MIB);
    world.pass(seconds(1));
    (world, old, young)
}

#[test]
fn the_least_work_is_lost_and_the_next_try_waits_with_its_size() {
    let (mut world, old, young) = crowded("");
    let next = *world.targets.keys().last().unwrap();
    assert!(world.is_running(old) && !world.targets.contains_key(&young));
    assert!(
        world.lines[&young][0].starts_with("short of memory: restarting at 600M, since the builds")
    );
    assert!(world.lines[&next][0].contains("this is try 2"));
    assert!(world.last_said(next).starts_with("waiting for memory (needs about 1G;"));
    let counts = [world.view(next).restarts, world.governor.status(world.now()).restarts];
    assert_eq!(counts.map(|it| it.count), [1, 1]);
    world.end(old, Outcome::Succeeded);
    assert!(world.is_running(next));
}

#[test]
fn a_next_try_does_not_wait_for_a_declared_build_unless_it_has_outgrown_the_pool() {
    let mut world = World::new("cpu:4 mem:1");
    world.run("server", "mem:256M");
    let has_jobs = Sample { floor_bytes: MIB, job_bytes: 50 * MIB, ..Sample::default() };
    world.learn("young", has_jobs);
    let old = restartable(&mut world, "old");
    world.pass(seconds(60));
    let young = restartable(&mut world, "young");
    world.grow(old, 300 * MIB);
    world.grow(young, 450 * MIB);
    world.pass(seconds(1));
    world.end(old, Outcome::Succeeded);
    world.pass(seconds(1));
    let second = young + 1;
    world.grow(second, 700 * MIB);
    world.pass(seconds(1));
    assert!(world.is_running(second));
    world.grow(second, 760 * MIB);
    world.pass(seconds(1));
    assert!(world.last_said(second + 1).contains("server holds 256M"));
}

#[test]
fn declared_builds_leave_room_for_a_trial_that_has_no_estimate() {
    let mut world = World::new("cpu:2 mem:1");
    world.learn("large", Sample { peak_bytes: GIB, ..Sample::default() });
    let large = restartable(&mut world, "large");
    let declared = world.run("declared", "mem:1");
    let trial = restartable(&mut world, "trial");
    world.end(large, Outcome::Succeeded);
    assert!(world.is_running(trial) && !world.is_running(declared));
}

#[test]
fn the_key_and_a_rule_turn_restarts_off() {
    let (world, old, young) = crowded("restart_builds = false");
    assert!(world.is_running(old) && world.is_running(young));
    assert!(
        world.last_said(old).ends_with("cannot be restarted, because the configuration says so")
    );
    let (world, old, young) = crowded("[[rule]]\nname = 'young'\nrestart = false");
    assert!(!world.is_running(old) && world.is_running(young));
}

#[test]
fn a_download_that_cannot_be_restarted_is_not_frozen() {
    let mut world = World::new("cpu:2 mem:1");
    let restart_obstacle = Some("it is a test".to_owned());
    let declaration = Declaration { is_download: true, restart_obstacle, ..Declaration::default() };
    let (download, other) = (world.sandbox(Origin::default(), declaration), world.nix("other", ""));
    world.grow(download, 400 * MIB);
    world.grow(other, 600 * MIB);
    world.pass(seconds(1));
    assert_eq!(world.runnable(), [download]);
}

#[test]
fn a_try_that_has_lost_a_process_is_restarted_or_else_killed() {
    for can_restart in [true, false] {
        let mut world = World::new("cpu:2 mem:1");
        world.refuses_restarts = !can_restart;
        world.run("declared", "mem:256M");
        let id = restartable(&mut world, "p");
        let kill = MemoryKill { has_spared_first_process: true, ..MemoryKill::default() };
        world.tell(id, News::OutOfMemory(kill));
        let outcome = if can_restart { Outcome::Restarted } else { Outcome::OutOfMemory };
        assert_eq!(world.finished[0].sample.outcome, outcome);
    }
}

#[test]
fn a_trivial_build_passes_a_large_one_until_that_waits_only_for_trials() {
    let (mut world, old, _) = crowded("");
    let large = *world.targets.keys().last().unwrap();
    world.pass(seconds(100));
    let trial = restartable(&mut world, "trial");
    assert!(world.is_running(trial));
    world.grow(trial, 100 * MIB);
    world.end(old, Outcome::Succeeded);
    world.pass(seconds(1));
    let unknown = restartable(&mut world, "unknown");
    let brief =
        world.sandbox(Origin::default(), Declaration { is_brief: true, ..Declaration::default() });
    assert_eq!([large, unknown, brief].map(|id| world.is_running(id)), [false, false, true]);
    [trial, brief].into_iter().for_each(|id| world.end(id, Outcome::Succeeded));
    assert!(world.is_running(large));
}
