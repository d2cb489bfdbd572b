//! Who may pause what, and for how long.

use super::*;
use crate::history::Outcome;
use crate::{Declaration, Origin, Verdict};

fn pause(world: &mut World, caller: Caller, id: Id, paused: bool) -> bool {
    world.command(caller, Command::Pause(id, paused)).is_ok()
}

fn pause_all(world: &mut World, caller: Caller, paused: bool) {
    world.command(caller, Command::PauseAll(paused)).unwrap();
}

#[test]
fn a_sandbox_is_steered_by_who_asked_for_it_and_not_enlarged() {
    let mut world = World::new("cpu:4 mem:8");
    let (own, waiting) = (world.nix_of(7, "own", "cpu:1 mem:8"), world.nix_of(7, "next", "mem:1"));
    assert!(!pause(&mut world, stranger(8), own, true));
    assert!(world.command(stranger(8), Command::Cancel(own)).is_err());
    assert!(pause(&mut world, stranger(7), own, true) && world.runnable().is_empty());
    assert!(!pause(&mut world, stranger(8), own, false));
    assert!(pause(&mut world, stranger(7), own, false) && world.runnable() == [own]);
    assert!(world.command(member(7), Command::Resize(own, vec!["cpu:4".into()], None)).is_err());
    for id in [waiting, own] {
        world.command(stranger(7), Command::Cancel(id)).unwrap();
    }
    assert!(world.targets.is_empty());
}

#[test]
fn roots_pause_replaces_a_users_and_not_the_reverse() {
    let mut world = World::new("cpu:4");
    let own = world.nix_of(7, "own", "");
    for caller in [stranger(7), ROOT, stranger(7)] {
        assert!(pause(&mut world, caller, own, true));
    }
    assert!(!pause(&mut world, stranger(7), own, false));
    pause_all(&mut world, stranger(7), false);
    world.nix_of(8, "other", "cpu:4 mem:200");
    world.tell(own, News::WantedBy(vec![8]));
    world.idle(seconds(3600));
    assert!(world.view(own).paused);
}

#[test]
fn a_users_pause_ends_once_others_have_waited_for_ten_minutes() {
    let mut world = World::new("cpu:4 gpu:1");
    let own = world.nix_of(7, "own", "gpu:1");
    world.nix_of(7, "next", "gpu:1");
    assert!(pause(&mut world, stranger(7), own, true));
    world.idle(seconds(86_400));
    world.nix_of(8, "other", "gpu:1");
    for _ in 0..2 {
        assert!(world.view(own).paused);
        // Pausing afresh buys no time.
        assert!([false, true].iter().all(|it| pause(&mut world, stranger(7), own, *it)));
        world.idle(seconds(300));
    }
    assert_eq!(world.runnable(), [own]);
    assert!(world.last_said(own).contains("other users have waited beside it for 10m"));
    assert!(!pause(&mut world, stranger(7), own, true));
}

#[test]
fn a_users_pause_ends_too_if_another_wants_a_build_that_waits_behind_it() {
    let mut world = World::new("cpu:4 gpu:1");
    let [own, next] = ["own", "next"].map(|name| world.nix_of(7, name, "gpu:1"));
    assert!(pause(&mut world, stranger(7), own, true));
    world.tell(next, News::WantedBy(vec![8]));
    world.idle(seconds(600));
    assert_eq!(world.runnable(), [own]);
}

#[test]
fn a_users_pause_does_not_hold_what_another_wants_too() {
    let mut world = World::new("cpu:4");
    let running = world.nix_of(7, "running", "");
    pause_all(&mut world, stranger(7), true);
    let waiting = world.nix_of(7, "waiting", "");
    for (user, runnable) in [(7, vec![]), (8, vec![running, waiting])] {
        [running, waiting].iter().for_each(|id| world.tell(*id, News::WantedBy(vec![user])));
        world.idle(seconds(1));
        assert_eq!(world.runnable(), runnable);
    }
    assert!(!pause(&mut world, stranger(7), running, true));
}

#[test]
fn a_users_pause_of_all_holds_only_theirs_keeps_no_room_and_outlives_the_agent() {
    let mut world = World::new("cpu:4 mem:8");
    let (running, earlier) = (world.nix_of(7, "a", "mem:4"), world.nix_of(7, "b", "mem:8"));
    pause_all(&mut world, stranger(7), true);
    world.restart();
    let (later, other) = (world.nix_of(7, "c", "mem:1"), world.nix_of(8, "d", "mem:1"));
    assert_eq!(world.runnable(), [other]);
    for id in [earlier, later] {
        assert!(world.last_said(id).contains("waiting for resume (its user has paused"));
    }
    let status = world.governor.status(world.now());
    assert_eq!((status.host.paused, status.paused_users), (false, vec![7]));
    pause_all(&mut world, stranger(8), false);
    assert_eq!(world.runnable(), [other]);
    pause_all(&mut world, stranger(7), false);
    assert_eq!(world.runnable(), [running, other]);
    [running, other].into_iter().for_each(|id| world.end(id, Outcome::Succeeded));
    assert_eq!(world.runnable(), [earlier]);
}

#[test]
fn a_paused_host_starts_only_what_a_resumed_build_waits_for() {
    let mut world = World::new("cpu:4 mem:8");
    let (parent, token) = (world.run("parent", "mem:1"), world.reserve("job", "mem:1").unwrap());
    pause_all(&mut world, ROOT, true);
    world.restart();
    pause_all(&mut world, stranger(7), false);
    let claim = Request { reservation: Some(token), ..request("job", "mem:1") };
    let waiting = [world.acquire(ROOT, claim).unwrap(), world.nix_of(7, "other", "")];
    let declaration = Declaration { parent: Some(parent), ..Declaration::default() };
    let child = world.sandbox(Origin::default(), declaration);
    assert_eq!(world.runnable(), [0; 0]);
    assert!(world.last_said(waiting[1]).contains("root has paused the host"));
    assert!(matches!(world.governor.fits(&request("any", "")), Ok(Verdict::Later(_))));
    let host = world.governor.host_view();
    assert!(host.paused && !host.accepting);
    assert!(pause(&mut world, ROOT, parent, false));
    assert_eq!(world.runnable(), [parent, child]);
    pause_all(&mut world, ROOT, false);
    assert_eq!(world.runnable(), [parent, waiting[0], waiting[1], child]);
}

#[test]
fn the_time_in_which_the_host_was_empty_does_not_end_a_pause() {
    let mut world = World::new("cpu:4 gpu:1");
    world.time += seconds(3600);
    let own = world.nix_of(7, "own", "gpu:1");
    world.nix_of(8, "other", "gpu:1");
    assert!(pause(&mut world, stranger(7), own, true));
    world.idle(seconds(1));
    assert!(world.view(own).paused);
}
