use super::*;
use crate::history::{Outcome, Sample};
use crate::{Declaration, Origin};

fn estimate_of(world: &World, id: Id) -> u64 {
    world.targets[&id].record.ticket.as_ref().unwrap().estimate.get(MEM) / MIB
}

fn knowing_a_package_of_680m() -> World {
    let mut world = World::new("cpu:4 mem:1");
    world.learn("large", Sample { peak_bytes: 604 * MIB, ..Sample::default() });
    world
}

#[test]
fn a_passing_limit_leaves_the_estimates_of_the_line_as_they_were() {
    for restarts in [false, true] {
        let mut world = knowing_a_package_of_680m();
        let holder = world.run("holder", "mem:1");
        let early = world.nix("large-1", "");
        world.set_offer("mem:128M", Some(seconds(2)));
        let late = [world.nix("large-2", ""), world.nix("large-3", "")];
        world.time += seconds(3);
        if restarts {
            world.restart()
        } else {
            world.pass(seconds(1))
        }
        world.end(holder, Outcome::Succeeded);
        assert_eq!([early, late[0], late[1]].map(|id| estimate_of(&world, id)), [680; 3]);
        assert_eq!(world.runnable(), [early]);
    }
}

#[test]
fn a_build_that_started_under_a_passing_limit_gets_its_whole_estimate() {
    let mut world = knowing_a_package_of_680m();
    world.set_offer("mem:128M", Some(seconds(2)));
    let (first, _second) = (world.nix("large-1", ""), world.nix("large-2", ""));
    assert_eq!(estimate_of(&world, first), 128);
    world.pass(seconds(3));
    assert_eq!((estimate_of(&world, first), world.runnable()), (680, vec![first]));
}

#[test]
fn a_passing_limit_does_not_cut_a_hint_down() {
    let mut world = World::new("cpu:4 mem:1 licence:4");
    world.set_offer("licence:1", Some(seconds(2)));
    let hinted = Request { hints: vec!["licence:9".into()], ..request("test", "") };
    let id = world.acquire(ROOT, hinted).unwrap();
    world.pass(seconds(3));
    assert_eq!(world.view(id).held.get("licence"), 4);
}

#[test]
fn a_reservation_is_claimed_and_renewed_though_the_pool_has_grown_into_it() {
    let mut world = World::new("cpu:4 mem:1");
    let tokens = [1, 2].map(|_| world.reserve("job", "mem:256M").unwrap());
    let undeclared = world.run("undeclared", "");
    world.grow(undeclared, 500 * MIB);
    world.pass(seconds(1));
    assert_eq!(world.governor.host_view().remaining.get(MEM), 0);
    for token in tokens {
        let renewal = Command::Renew(world.next_id(), token.clone(), seconds(9));
        assert!(world.command(ROOT, renewal).unwrap().is_some());
        let claim =
            Request { reservation: Some(token), must_not_wait: true, ..request("job", "mem:256M") };
        let id = world.acquire(ROOT, claim).unwrap();
        assert!(world.is_running(id));
    }
}

#[test]
fn an_interrupted_build_lowers_no_estimate() {
    let mut world = knowing_a_package_of_680m();
    for outcome in [Outcome::Ended, Outcome::Stopped, Outcome::Failed].repeat(4) {
        let id = world.nix("large-2", "");
        assert_eq!(estimate_of(&world, id), 680);
        world.grow(id, 300 * MIB);
        world.end(id, outcome);
    }
}

#[test]
fn many_ends_in_one_step_admit_only_those_that_are_left() {
    let mut world = World::new("licence:1");
    let ids = Vec::from_iter((0..200).map(|_| world.next_id()));
    let lease = |id: &Id| Command::Acquire(*id, request("lease", "licence:1"), None);
    world.step(ids.iter().map(|id| Input::Called(ROOT, Box::new(lease(id)))).collect());
    let closed = ids[..199].iter().map(|id| Input::Build(*id, News::LeaseClosed));
    let effects = world.governor.step(closed, world.now());
    assert_eq!(
        Vec::from_iter(effects.orders.targets.iter().map(|it| it.record.origin.id)),
        [ids[199]]
    );
}

#[test]
fn a_build_is_granted_only_once_it_is_confined() {
    let mut world = World::new("cpu:4");
    let process = Some(Default::default());
    let acquire = Command::Acquire(1, request("job", "cpu:1"), process);
    let effects = world.governor.step([Input::Called(ROOT, Box::new(acquire))], world.now());
    assert!(matches!(effects.orders.targets[0].goal, Goal::Run(_)) && effects.changes.is_empty());
    assert_eq!(world.view(1).state.name(), "waiting");
    world.governor.step([Input::Build(1, News::Started)], world.now());
    assert_eq!(world.view(1).state.name(), "granted");
}

#[test]
fn a_build_stays_frozen_while_any_cause_is_left() {
    let mut world = World::new("cpu:4 mem:1");
    let [leader, follower] = ["leader", "follower"].map(|name| world.nix(name, ""));
    world.grow(leader, 300 * MIB);
    world.grow(follower, 290 * MIB);
    world.pass(seconds(1));
    let pause = |paused| Command::Pause(follower, paused);
    for paused in [true, false] {
        assert_eq!(world.runnable(), [leader]);
        world.command(ROOT, pause(paused)).unwrap();
    }
    world.command(ROOT, pause(true)).unwrap();
    world.end(leader, Outcome::Succeeded);
    world.pass(seconds(1));
    assert_eq!(world.runnable(), []);
    world.command(ROOT, pause(false)).unwrap();
    assert_eq!(world.runnable(), [follower]);
}

#[test]
fn the_pool_gets_what_guarantees_leave_and_keeps_an_offer_that_has_shrunk() {
    let mut world = World::new("cpu:4 mem:4");
    world.run("declared", "mem:1");
    assert_eq!(world.host_target.pool, None);
    world.run("undeclared", "");
    world.set_offer("mem:2", None);
    assert_eq!(world.host_target.pool.unwrap().memory_bytes, Some(3 * GIB));
}

#[test]
fn what_root_has_done_to_a_build_is_not_for_its_owner_to_undo() {
    let mut world = World::new("cpu:4");
    let id = world.acquire(member(7), request("job", "cpu:1")).unwrap();
    let mut pause = |caller, paused| world.command(caller, Command::Pause(id, paused)).is_ok();
    assert!(!pause(member(8), true));
    assert!(pause(member(7), true) && pause(member(7), false));
    assert!(pause(ROOT, true) && !pause(member(7), false));
}

#[test]
fn a_sandbox_whose_parent_ends_as_it_joins_goes_back_into_the_line() {
    let mut world = World::new("mem:4");
    let parent = world.run("parent", "mem:4");
    let origin = Origin {
        id: 9,
        process: Some(Default::default()),
        source: crate::Source::Nix,
        ..Origin::default()
    };
    let needs = vec!["mem:2".to_owned()];
    let declaration = Declaration {
        source: origin.source,
        needs,
        parent: Some(parent),
        ..Declaration::default()
    };
    let inputs =
        [Input::Arrived(Box::new(origin)), Input::Build(9, News::Declared(declaration.into()))];
    let effects = world.governor.step(inputs, world.now());
    assert!(matches!(effects.orders.targets.last().unwrap().goal, Goal::Join { .. }));
    let inputs =
        [Input::Build(parent, News::Ended(None)), Input::Build(9, News::Failed(String::new()))];
    assert!(matches!(
        world.governor.step(inputs, world.now()).orders.targets[0].goal,
        Goal::Run(_)
    ));
}

#[test]
fn only_a_success_shows_that_a_sandbox_fits_in_the_grant_of_a_command_that_awaits_it() {
    for outcome in [Outcome::Succeeded, Outcome::Stopped] {
        let mut world = World::new("mem:8 licence:1");
        let earlier = world.nix("p", "");
        world.grow(earlier, 300 * MIB);
        world.end(earlier, outcome);
        let command = world.run("command", "mem:1 licence:1");
        let sandbox = world.nix("p", "licence:1");
        world.tell(sandbox, News::Awaited(vec![command]));
        let is_refused = world.said.values().flatten().any(|it| it.starts_with("can never finish"));
        assert_eq!(is_refused, outcome == Outcome::Stopped, "{:?}", world.said);
    }
}

#[test]
fn a_lease_is_granted_only_once_it_is_recorded() {
    let mut world = World::new("mem:1");
    let acquire = Command::Acquire(1, request("lease", "mem:768M"), None);
    let effects = world.governor.step([Input::Called(ROOT, Box::new(acquire))], world.now());
    assert!(effects.orders.targets[0].goal == Goal::Count && effects.changes.is_empty());
    assert_eq!(world.view(1).state.name(), "waiting");
}

#[test]
fn a_reservation_keeps_its_estimate_when_the_offer_changes() {
    let mut world = World::new("cpu:4 mem:8");
    world.learn("small", Sample { peak_bytes: 20 * MIB, ..Sample::default() });
    let wanted = Request { is_derivation: true, lifetime: seconds(60), ..request("small-1", "") };
    world.command(ROOT, Command::Reserve(1, wanted, "secret".into())).unwrap();
    world.set_offer("cpu:2", None);
    assert_eq!(estimate_of(&world, 1), 23);
}

#[test]
fn a_smaller_offer_takes_back_no_reservation() {
    let mut world = World::new("cpu:4");
    let [token, _] = ["command", "sandbox"].map(|name| world.reserve(name, "cpu:2").unwrap());
    world.set_offer("cpu:1", None);
    let claim = Request { reservation: Some(token), ..request("command", "cpu:2") };
    let claimants = [world.acquire(ROOT, claim).unwrap(), world.nix("sandbox", "cpu:2")];
    assert_eq!(world.runnable(), claimants);
}

#[test]
fn two_groups_that_do_not_fit_together_are_not_entered_on_an_estimate() {
    let mut world = World::new("cpu:4 mem:8");
    let id = world.nix("p", "bench.mem:3 test.mem:6");
    ["bench", "test"].into_iter().for_each(|it| world.tell(id, News::Entering(it.into(), 1)));
    assert_eq!(world.view(id).groups, ["bench"]);
}

#[test]
fn a_waiter_that_ended_while_the_agent_was_away_is_not_said_to_have_never_started() {
    let mut world = World::new("licence:1");
    let [_, ran_unseen, gives_up] = ["a", "b", "c"].map(|name| world.nix(name, "licence:1"));
    world.idle(seconds(60));
    world.restart();
    world.tell(ran_unseen, News::Ended(None));
    world.idle(seconds(60));
    world.tell(gives_up, News::Ended(None));
    assert_eq!(Vec::from_iter(world.finished.iter().map(|entry| &*entry.name)), ["c"]);
}
