//! Sandboxes on a disk that is too small for all of them.

use std::collections::BTreeMap;

use proptest::prelude::*;

use super::*;
use crate::history::{Outcome, Sample};
use crate::scheduler::{Disk, SOONEST_LOOK, Space, Writer};
use crate::{Declaration, Origin};

const SIZE: u64 = 1000;

/// It writes `step` at each sample up to `peak`, and stays there. All in samples and MiB.
#[derive(Clone, Copy, Debug)]
struct Writing {
    step: u64,
    peak: u64,
    stay: u64,
    remembered: Option<u64>,
}

fn small_world(features: &str) -> World {
    let mut world = World::new(features);
    world.disk_bytes = SIZE * MIB;
    world
}

fn submit(world: &mut World, name: &str, declaration: Declaration) -> Id {
    let (name, workplace) = (name.to_owned(), Some(world.workplace()));
    world.sandbox(Origin { name, ..Origin::default() }, Declaration { workplace, ..declaration })
}

fn remember(world: &mut World, name: &str, mebibytes: u64) {
    world.learn(
        name,
        Sample { build_directory_bytes: mebibytes * MIB, output_bytes: 1, ..Sample::default() },
    );
}

fn write(world: &mut World, id: Id, mebibytes: u64) {
    world.readings.get_mut(&id).unwrap().disk_bytes[0] = mebibytes * MIB;
}

/// Returns how many restarts it took.
fn play(builds: &[Writing], agent_restarts_every: u64) -> usize {
    let mut world = small_world("cpu:8 mem:64");
    for (index, build) in builds.iter().enumerate() {
        build.remembered.inspect(|size| remember(&mut world, &format!("p{index}"), *size));
        submit(&mut world, &format!("p{index}"), Declaration::default());
    }
    let mut ages = BTreeMap::<Id, u64>::new();
    for round in 1..100_000 {
        if round % agent_restarts_every == 0 {
            world.restart();
        }
        world.pass(SOONEST_LOOK);
        if world.targets.is_empty() {
            return world.finished.len() - builds.len();
        }
        for id in world.runnable() {
            let build =
                builds[world.targets[&id].record.origin.name[1..].parse::<usize>().unwrap()];
            let age = *ages.entry(id).and_modify(|age| *age += 1).or_default();
            write(&mut world, id, build.peak.min(age * build.step));
            assert!(world.space().free > 0, "the disk is full");
            if age > build.peak / build.step + build.stay {
                world.end(id, Outcome::Succeeded);
            }
        }
    }
    panic!("the batch never ends: {:?}", world.governor.status(world.now()).grants);
}

fn builds() -> impl Strategy<Value = Vec<Writing>> {
    let (peak, remembered) = (prop_oneof![1..40u64, 40..SIZE - 10], prop::option::of(1..900u64));
    let build = (1..7u64, peak, 0..40u64, remembered);
    let build =
        build.prop_map(|(step, peak, stay, remembered)| Writing { step, peak, stay, remembered });
    prop::collection::vec(build, 1..10)
}

proptest! {
    #![proptest_config(crate::seeded(40))]

    #[test]
    fn a_disk_never_fills_with_builds_that_fit_alone(builds in builds(), every in 200..2000u64) {
        play(&builds, every);
    }

    #[test]
    fn builds_whose_files_are_known_are_not_restarted(mut builds in builds()) {
        builds.iter_mut().for_each(|build| build.remembered = Some(build.peak));
        prop_assert_eq!(play(&builds, u64::MAX), 0);
    }
}

#[test]
fn what_a_declared_build_has_written_counts_once_and_its_amount_is_a_cap() {
    let mut world = small_world("cpu:4 mem:4 disk");
    let declare = |world: &mut World, name| {
        submit(
            world,
            name,
            Declaration { needs: vec!["disk:448M".into()], ..Declaration::default() },
        )
    };
    let first = declare(&mut world, "first");
    write(&mut world, first, 440);
    world.pass(seconds(1));
    let [second, third] = ["second", "third"].map(|name| declare(&mut world, name));
    assert!(world.is_running(second) && !world.is_running(third));
    write(&mut world, second, 460);
    world.pass(seconds(1));
    assert!(world.last_said(second).contains("to /builds, past the declared disk:448M"));
    assert!(world.is_running(first) && !world.is_running(second));
}

#[test]
fn the_others_stop_writing_as_soon_as_one_is_to_be_restarted() {
    let (space, mut disk) = (Space { size: SIZE * MIB, free: 60 * MIB }, Disk::default());
    disk.observe(space, seconds(1));
    let writer = |id| {
        let (is_writing, can_restart, can_freeze) = (true, true, true);
        Writer {
            id,
            bytes: 470 * MIB,
            work: seconds(id),
            is_writing,
            can_restart,
            can_freeze,
            ..Writer::default()
        }
    };
    let plan = disk.plan(&[writer(1), writer(2)]);
    assert_eq!((plan.restart, plan.frozen), (Some(1), [2].into()));
}

#[test]
fn of_two_that_cannot_be_restarted_the_smaller_is_frozen_until_the_other_ends() {
    let mut world = small_world("cpu:4 mem:4");
    let fixed =
        || Declaration { restart_obstacle: Some("a test".into()), ..Declaration::default() };
    let [large, small] = ["large", "small"].map(|name| submit(&mut world, name, fixed()));
    write(&mut world, large, 400);
    write(&mut world, small, 300);
    world.pass(seconds(1));
    assert_eq!(world.runnable(), [large]);
    assert!(world.last_said(small).contains("frozen while other builds have the rest of /builds"));
    world.end(large, Outcome::Succeeded);
    world.pass(seconds(1));
    assert_eq!(world.runnable(), [small]);
}

#[test]
fn a_writer_is_not_kept_frozen_for_one_that_waits_for_its_device() {
    let mut world = small_world("cpu:4 mem:4 gpu:1");
    let [waiter, holder] = ["test.gpu:1", "gpu:1"].map(|needs| {
        let (needs, restart_obstacle) = (vec![needs.into()], Some("a test".into()));
        submit(&mut world, "it", Declaration { needs, restart_obstacle, ..Declaration::default() })
    });
    write(&mut world, waiter, 400);
    write(&mut world, holder, 300);
    world.pass(seconds(1));
    assert_eq!(world.runnable(), [waiter]);
    world.tell(waiter, News::Entering("test".into(), 1));
    world.pass(seconds(1));
    assert!(world.runnable().contains(&holder));
}
