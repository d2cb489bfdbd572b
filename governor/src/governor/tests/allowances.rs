//! Users' limits and weights.

use super::*;
use crate::history::{Outcome, Sample};
use crate::{Declaration, Origin};

/// Users 7 and 8 are in the group `team`, and 9 is not.
fn world(features: &str, tables: &str) -> World {
    let mut world = World::configured(features, tables);
    [7, 8].into_iter().for_each(|uid| world.identify(uid, &["team"]));
    world.identify(9, &[]);
    world
}

fn quota(world: &World, id: Id) -> Option<u64> {
    world.confinement(id).unwrap().limits.cpu_quota
}

#[test]
fn a_build_that_waits_for_its_users_limit_says_so_and_keeps_nobody_else_waiting() {
    let mut world = world("cpu:8 mem:8", "[users.u7]\nlimit = 'mem:6'");
    let (first, second) = (world.nix_of(7, "a", "mem:4"), world.nix_of(7, "b", "mem:6"));
    let line = "waiting for its user's limit (memory: user u7 holds 4G of 6G)";
    assert!(world.last_said(second).starts_with(line));
    let small = world.nix_of(7, "c", "mem:1");
    assert!(world.last_said(small).contains("an earlier build is next"));
    let other = world.nix_of(9, "d", "mem:4");
    assert_eq!(world.runnable(), [first, other]);
    [other, first].into_iter().for_each(|id| world.end(id, Outcome::Succeeded));
    assert_eq!(world.runnable(), [second]);
}

#[test]
fn a_long_line_under_one_limit_hides_nobody() {
    let mut world = world("cpu:8 mem:8", "[users.u7]\nmax_builds = 1");
    let own = Vec::from_iter((1..200).map(|size| world.nix_of(7, "a", &format!("mem:{size}M"))));
    let others = [1, 2, 3].map(|_| world.nix_of(9, "a", "mem:2M"));
    assert_eq!(world.runnable(), [&own[..1], &others].concat());
}

#[test]
fn a_groups_limit_is_for_its_members_together_and_each_users_spares_root() {
    let tables = "[unix_groups.team]\nmax_builds = 3\n[users.'*']\nmax_builds = 2";
    let mut world = world("cpu:64 mem:64", tables);
    let users = [7, 7, 7, 8, 8, 9, 9, 9, 0, 0, 0];
    let builds = users.map(|user| world.nix_of(user, "p", "mem:1"));
    let running = builds.map(|id| u8::from(world.is_running(id)));
    assert_eq!(running, [1, 1, 0, 1, 0, 1, 1, 0, 1, 1, 1]);
    assert!(world.last_said(builds[4]).contains("builds at once: group team holds 3 of 3"));
}

#[test]
fn a_declared_need_above_the_limit_is_refused_and_a_hint_is_cut_down() {
    let mut world = world("cpu:8 mem:8 gpu:2", "[users.u7]\nlimit = 'mem:2 gpu:1'");
    for needs in ["mem:3", "mem:2 test.mem:1"] {
        let id = world.nix_of(7, "large", needs);
        let refusal = "it needs mem:3, and the limit of user u7 is mem:2";
        assert!(world.last_said(id).contains(refusal) && world.targets.is_empty());
        let denial = world.acquire(member(7), request("large", needs)).unwrap_err();
        assert!(matches!(denial, Denial::Never(why) if why.contains(refusal)));
    }
    let hinted = Request { hints: vec!["gpu:2".into(), "mem:4".into()], ..request("p", "mem:1") };
    let id = world.acquire(member(7), hinted).unwrap();
    assert_eq!(world.view(id).needs, ["gpu:1", "mem:2"]);
}

#[test]
fn an_estimate_counts_and_one_above_the_limit_runs_alone_with_no_cap() {
    let mut world = world("cpu:8 mem:64", "[users.u7]\nlimit = 'mem:2'");
    world.learn("large", Sample { peak_bytes: 5 * GIB, ..Sample::default() });
    let [before, large, after] = ["a", "large", "b"].map(|name| {
        world.idle(seconds(100));
        world.nix_of(7, name, "")
    });
    assert_eq!(world.runnable(), [before]);
    world.end(before, Outcome::Succeeded);
    assert_eq!(world.runnable(), [large]);
    assert_eq!(world.confinement(large).unwrap().limits.memory_bytes, None);
    world.end(large, Outcome::Succeeded);
    assert_eq!(world.runnable(), [after]);
}

#[test]
fn growth_past_an_estimate_counts() {
    let mut world = world("cpu:8 mem:64", "[users.u7]\nlimit = 'mem:4'");
    let grower = world.nix_of(7, "grower", "");
    world.grow(grower, 5 * GIB);
    world.pass(seconds(1));
    let next = world.nix_of(7, "next", "mem:1");
    assert!(world.last_said(next).contains("its user's limit"));
    assert_eq!(world.runnable(), [grower]);
}

#[test]
fn builds_that_declare_no_cores_divide_what_the_limit_leaves() {
    let mut world = world("cpu:16 mem:64", "[users.u7]\nlimit = 'cpu:5'");
    let (first, other) = (world.nix_of(7, "a", ""), world.nix_of(9, "b", ""));
    assert_eq!((quota(&world, first), quota(&world, other)), (Some(5), None));
    let (declared, second) = (world.nix_of(7, "c", "cpu:2"), world.nix_of(7, "d", ""));
    assert_eq!([first, declared, second].map(|id| quota(&world, id)), [2, 2, 1].map(Some));
    let wanted = world.confinement(second).unwrap();
    assert_eq!((wanted.job_slots, wanted.build_cores), (1, Some(5)));
    let last = world.nix_of(7, "e", "cpu:2");
    assert!(world.last_said(last).contains("cores: user u7 holds 4 of 5"));
}

#[test]
fn a_busy_build_gets_the_cores_that_its_users_downloads_leave() {
    let mut world = world("cpu:16 mem:64", "[users.u7]\nlimit = 'cpu:8'");
    let builds = [(); 4].map(|()| world.nix_of(7, "p", ""));
    for (busy, quotas) in
        [([2.0, 0.0, 0.1, 1.0], [7, 2, 2, 2]), ([7.0, 0.0, 2.0, 0.0], [4, 2, 4, 2])]
    {
        builds.iter().zip(busy).for_each(|(id, it)| world.readings.get_mut(id).unwrap().cores = it);
        world.pass(seconds(1));
        assert_eq!(builds.map(|id| quota(&world, id)), quotas.map(Some));
    }
}

#[test]
fn an_outage_of_the_user_database_loses_no_build() {
    let mut world =
        world("cpu:8 mem:8", "[users.'*']\nlimit = 'mem:1'\n[users.u7]\nlimit = 'mem:8'");
    let [first, second] = [(); 2].map(|()| world.nix_of(7, "p", "mem:8"));
    world.step(vec![Input::Identified(7, Default::default())]);
    world.end(first, Outcome::Succeeded);
    assert_eq!(world.runnable(), [second]);
}

#[test]
fn another_try_asks_for_no_more_than_the_limit() {
    let mut world = world("cpu:8 mem:64", "[users.u7]\nlimit = 'mem:16'");
    for (had, next) in [(10, Some(Some(16 * GIB))), (16, None)] {
        let id = world.acquire(member(7), request("p", &format!("mem:{had}"))).unwrap();
        let kill = crate::MemoryKill {
            peak_bytes: had * GIB,
            was_at_own_limit: true,
            ..Default::default()
        };
        world.tell(id, News::OutOfMemory(kill));
        assert_eq!(world.governor.next_try(id).ok(), next);
    }
}

#[test]
fn a_child_does_not_wait_for_its_own_parents_place() {
    let mut world = world("cpu:8 mem:8", "[users.u7]\nmax_builds = 1");
    let parent = world.acquire(member(7), request("parent", "mem:1")).unwrap();
    world.nix_of(7, "unrelated", "mem:1");
    let declaration = Declaration { user: Some(7), parent: Some(parent), ..Default::default() };
    let [first, second] = [1, 2].map(|_| world.sandbox(Origin::default(), declaration.clone()));
    assert_eq!(world.runnable(), [parent, first]);
    world.end(first, Outcome::Succeeded);
    assert_eq!(world.runnable(), [parent, second]);
}

#[test]
fn only_root_enlarges_a_build_past_the_limit() {
    let mut world = world("cpu:8 mem:8", "[users.u7]\nlimit = 'mem:2'");
    let id = world.acquire(member(7), request("p", "mem:1")).unwrap();
    for (caller, size, works) in [(member(7), 2, true), (member(7), 3, false), (ROOT, 3, true)] {
        let resize = Command::Resize(id, vec![format!("mem:{size}")], None);
        assert_eq!(world.command(caller, resize).is_ok(), works);
    }
}

#[test]
fn a_limit_binds_the_builds_that_are_there_and_outlives_the_agent() {
    let mut world = World::new("cpu:8 mem:8 licence:1");
    let running = world.nix_of(7, "a", "licence:1");
    let [waiting, large] = ["licence:1", "licence:1 mem:4"].map(|it| world.nix_of(7, "b", it));
    world.reconfigure("[users.u7]\nlimit = 'cpu:1 mem:2'");
    world.identify(7, &[]);
    assert!(world.last_said(large).contains("the limit of user u7 is mem:2"));
    world.restart();
    assert_eq!(quota(&world, running), Some(1));
    assert!(world.view(waiting).reason.contains("its user's limit"));
    world.reconfigure("");
    assert_eq!(quota(&world, running), None);
    assert!(world.view(waiting).reason.contains("licence"));
}

#[test]
fn users_take_turns_in_line_by_their_weights() {
    let tables = "[users.u7]\nweight = 6\n[unix_groups.team]\nweight = 2";
    for (users, expected) in [
        ([7, 9], "777777977777797777"),
        ([8, 7], "877787778777877787"),
        ([7, 8], "777877787778777877"),
        ([9, 0], "909090909090909090"),
    ] {
        let mut world = world("cpu:8 mem:8 licence:1", tables);
        let mut holder = world.run("holder", "licence:1");
        for user in users.into_iter().flat_map(|user| [user; 20]) {
            world.idle(seconds(1));
            world.nix_of(user, "p", "licence:1");
        }
        let order = expected.chars().map(|_| {
            world.end(holder, Outcome::Succeeded);
            holder = world.runnable()[0];
            world.view(holder).user.to_string()
        });
        assert_eq!(String::from_iter(order), expected);
    }
}

#[test]
fn weights_divide_job_slots_and_cpu_time_and_stay_below_a_declared_core() {
    let mut world = world("cpu:8 mem:64", "[users.u7]\nweight = 3");
    let builds = [7, 9].map(|user| world.nix_of(user, "p", ""));
    builds
        .iter()
        .for_each(|id| world.tell(*id, News::Appetite(crate::scheduler::Appetite::Hungry)));
    let wanted = builds.map(|id| world.confinement(id).unwrap());
    assert_eq!(wanted.map(|it| (it.job_slots, it.limits.cpu_weight)), [(6, 9), (2, 3)]);
}
