//! What history and the totals are told of each way to end.

use super::*;
use crate::history::{Outcome, Sample};
use crate::{KillCause, MemoryKill, Source};

#[test]
fn builds_that_leave_the_line_are_recorded_and_size_nothing() {
    let mut world = World::new("cpu:4 mem:8");
    world.learn("known", Sample { peak_bytes: GIB, duration_ms: 9000, ..Sample::default() });
    let alone = world.nix("known-0", "");
    let estimate = world.view(alone).held.get(MEM);
    world.end(alone, Outcome::Failed);
    let holder = world.run("holder", "mem:8");
    let waiters = [1, 2, 3, 4, 5, 6].map(|version| world.nix(&format!("known-{version}"), ""));
    let command = world.run("command", "mem:1");
    world.idle(seconds(40));
    world.command(ROOT, Command::Cancel(waiters[0])).unwrap();
    waiters[1..].iter().for_each(|id| world.tell(*id, News::Ended(None)));
    world.tell(command, News::LeaseClosed);

    let left = Vec::from_iter(world.finished[1..].iter().map(|it| (it.sample.outcome, it.wait_ms)));
    assert_eq!(left, [(Outcome::NeverStarted, 40_000); 7]);
    world.end(holder, Outcome::Succeeded);
    let next = world.nix("known-7", "");
    assert_eq!(world.view(next).held.get(MEM), estimate);
}

#[test]
fn each_end_kill_and_wait_is_counted_once() {
    let mut world = World::new("cpu:4 mem:8");
    world.reserve("no build", "mem:1").unwrap();
    let [large, second, cancelled] = ["a", "b", "c"].map(|name| world.nix(name, "mem:6"));
    world.nix("vast", "mem:9");
    world.idle(seconds(20));
    world.command(ROOT, Command::Cancel(cancelled)).unwrap();
    world.idle(seconds(700));
    let kill = || Input::Build(large, News::OutOfMemory(MemoryKill::default()));
    world.step(vec![kill(), kill()]);
    world.end(second, Outcome::Succeeded);

    let totals = world.governor.totals();
    assert_eq!(KillCause::ALL.map(|cause| totals.kills(cause)), [1, 0, 1, 0, 1]);
    assert_eq!(Outcome::ALL.map(|it| totals.ended(Source::Nix, it)), [1, 0, 1, 0, 0, 2, 0]);
    assert_eq!((totals.waits.count, totals.waits.sum), (4, seconds(740)));
    assert_eq!(totals.waits.within, [2, 2, 3, 3, 3, 4, 4, 4, 4]);
}
