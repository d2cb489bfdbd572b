//! What people are told of the time, held against what then happens.

use proptest::prelude::*;

use super::*;
use crate::history::{Outcome, Sample};
use crate::{Activity, Declaration, Origin, ProcessIdentity, Source, Status};

fn learn(world: &mut World, package: &str, wall_seconds: u64, cpu_seconds: u64) {
    let (duration_ms, cpu_ms) = (wall_seconds * 1000, cpu_seconds * 1000);
    world.learn(package, Sample { peak_bytes: MIB, duration_ms, cpu_ms, ..Sample::default() });
}

fn status(world: &World) -> Status {
    world.governor.status(world.now())
}

fn times_left(world: &World) -> Vec<Option<u64>> {
    status(world).grants.iter().map(|grant| grant.seconds_left()).collect()
}

#[test]
fn a_waiter_is_told_the_cause_first_and_then_the_time() {
    let mut world = World::new("cpu:8 mem:32");
    learn(&mut world, "llvm", 240, 240);
    learn(&mut world, "firefox", 600, 600);
    world.nix("llvm-1", "mem:24");
    let waiter = world.nix("firefox-1", "mem:24");
    assert_eq!(
        world.lines[&waiter],
        [
            "waiting for memory, about 4 min (needs 24G; 8G of 32G free; llvm-1 holds 24G); 1st in line"
        ]
    );
    assert_eq!(times_left(&world), [Some(240), Some(840)]);
    assert_eq!(status(&world).seconds_left, Some(840));
}

#[test]
fn a_wait_for_a_person_has_no_time() {
    let mut world = World::new("cpu:8 mem:32");
    learn(&mut world, "llvm", 240, 240);
    let [_, waiter] = ["llvm-1", "llvm-2"].map(|name| world.nix(name, "mem:24"));
    world.command(ROOT, Command::PauseAll(true)).unwrap();
    assert!(world.last_said(waiter).starts_with("waiting for resume (root"));
}

#[test]
fn builds_that_share_the_cores_take_longer_than_they_did_alone() {
    let mut world = World::new("cpu:2 mem:32");
    learn(&mut world, "wide", 100, 200);
    let first = world.nix("wide-1", "");
    assert_eq!(times_left(&world), [Some(100)]);
    world.nix("wide-2", "");
    assert_eq!(times_left(&world), [Some(200); 2]);
    world.readings.get_mut(&first).unwrap().cpu_time = seconds(150);
    world.idle(seconds(1));
    assert_eq!(status(&world).seconds_left, Some(125));
}

#[test]
fn a_users_limits_put_their_builds_off() {
    for (table, times) in [("max_builds = 1", [100, 200]), ("limit = 'cpu:2'", [400, 400])] {
        let mut world = World::configured("cpu:8 mem:32", &format!("[users.'*']\n{table}"));
        learn(&mut world, "wide", 100, 400);
        ["wide-1", "wide-2"].into_iter().for_each(|name| _ = world.nix_of(7, name, ""));
        assert_eq!(times_left(&world), times.map(Some), "{table}");
    }
}

#[test]
fn a_build_that_mostly_waits_is_timed_by_the_clock() {
    let mut world = World::new("cpu:2 mem:32");
    learn(&mut world, "download", 100, 1);
    world.nix("download-1", "");
    world.idle(seconds(40));
    assert_eq!(times_left(&world), [Some(60)]);
}

#[test]
fn no_time_is_given_that_history_cannot_tell() {
    let mut world = World::new("cpu:8 mem:32");
    learn(&mut world, "known", 60, 60);
    let unknown = world.nix("new-1", "mem:32");
    let waiter = world.nix("known-1", "mem:1");
    assert!(world.lines[&waiter][0].starts_with("waiting for memory (needs 1G;"));
    assert_eq!((times_left(&world), status(&world).without_history), (vec![None; 2], 1));
    world.end(unknown, Outcome::Stopped);
    assert_eq!(status(&world).seconds_left, Some(60));

    world.command(ROOT, Command::Pause(waiter, true)).unwrap();
    assert_eq!(
        (world.view(waiter).activity, status(&world).seconds_left),
        (Activity::Paused, None)
    );
    world.command(ROOT, Command::Pause(waiter, false)).unwrap();
    world.command(ROOT, Command::Drain(None, true)).unwrap();
    world.nix("known-2", "mem:1");
    assert_eq!((times_left(&world), status(&world).seconds_left), (vec![Some(60), None], None));
}

#[test]
fn a_very_long_line_has_times_only_at_its_front() {
    let mut world = World::new("cpu:2 mem:1");
    learn(&mut world, "small", 10, 10);
    let arrive = |id: Id| {
        let (source, process) =
            (Source::Nix, Some(ProcessIdentity { pid: id as u32, start_ticks: 0 }));
        let origin = Origin { id, name: "small-1".into(), source, process, ..Origin::default() };
        let declared =
            Declaration { source, needs: vec!["mem:1".into()], ..Declaration::default() };
        [Input::Arrived(origin.into()), Input::Build(id, News::Declared(declared.into()))]
    };
    world.step((1..=4000).flat_map(arrive).collect());
    let times = times_left(&world);
    assert_eq!((times[999], times[3999], status(&world).seconds_left), (Some(10_000), None, None));
}

proptest! {
    #![proptest_config(crate::seeded(64))]

    /// The timetable's rule for passing is simpler than the line's, so it is not exact.
    #[test]
    fn the_time_for_all_is_near_what_the_line_then_takes(
        builds in prop::collection::vec((1..=8u64, 10..100u64), 20..40),
    ) {
        let mut world = World::new("cpu:64 mem:16");
        let name = |index: usize| format!("p{}", "x".repeat(index));
        (0..).zip(&builds).for_each(|(index, (_, time))| learn(&mut world, &name(index), *time, 0));
        for (index, (memory, _)) in builds.iter().enumerate() {
            world.nix(&name(index), &format!("mem:{memory}"));
        }
        let (predicted, began) = (status(&world).seconds_left.unwrap() as f64, world.time);
        while world.governor.has_builds() {
            let left = |id: Id| (builds[id as usize - 1].1 - world.view(id).usage.unwrap().running_seconds, id);
            let (time, id) = world.runnable().into_iter().map(left).min().unwrap();
            world.time += seconds(time);
            world.end(id, Outcome::Stopped);
        }
        let ratio = predicted / (world.time - began).as_secs_f64();
        prop_assert!((0.8..1.2).contains(&ratio), "{ratio}");
    }
}
