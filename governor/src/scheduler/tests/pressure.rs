//! Builds that grow, in a pool of 1 GiB with no swap, under whatever the plan says.

use super::*;
use crate::feature::{GIB, MIB};

struct Host {
    scheduler: Scheduler,
    now: Duration,
    running: BTreeMap<Id, Reading>,
    seen: Readings,
}

impl Host {
    fn new() -> Self {
        Self {
            scheduler: Scheduler::new(capacity("cpu:4 mem:1")),
            now: Duration::ZERO,
            running: BTreeMap::new(),
            seen: Readings { pool_bytes: GIB, ..Readings::default() },
        }
    }

    fn send(&mut self, event: Event) {
        for action in self.scheduler.handle(event, self.now) {
            let Action::Admit(id) = action else { panic!("unexpected {action:?}") };
            self.running
                .insert(id, Reading { cpu_demand: Some(Duration::ZERO), ..Reading::default() });
        }
    }

    fn submit(&mut self, id: Id, needs: &str) {
        self.send(Event::Submitted { id, ticket: ticket(&self.scheduler, needs) });
    }

    fn look(&mut self, mebibytes: &[(Id, u64)]) -> Plan {
        for (id, size) in mebibytes {
            self.running.get_mut(id).unwrap().resident = size * MIB;
        }
        self.send(Event::Observed(Readings { builds: self.running.clone(), ..self.seen.clone() }));
        self.scheduler.plan().clone()
    }

    fn obstacle(&self, id: Id) -> Obstacle {
        self.scheduler.wait_for_admission(id).unwrap().obstacle
    }
}

fn with_unknowns(count: Id) -> Host {
    let mut host = Host::new();
    (0..count).for_each(|id| host.submit(id, ""));
    host
}

#[test]
fn a_follower_is_frozen_while_the_leader_can_still_finish() {
    let mut host = with_unknowns(3);
    assert_eq!(host.look(&[(0, 200), (1, 190), (2, 5)]).frozen, [].into());
    assert_eq!(
        host.look(&[(0, 300), (1, 290), (2, 8)]).frozen,
        [(1, FreezeCause::Behind(0))].into()
    );
    host.submit(3, "");
    assert_eq!(host.obstacle(3), Obstacle::Restrained(Restraint::Unknowns));
}

#[test]
fn a_leader_that_has_stopped_growing_is_kept_no_room() {
    let mut host = with_unknowns(2);
    assert_eq!(host.look(&[(0, 300), (1, 290)]).frozen, [(1, FreezeCause::Behind(0))].into());
    host.now += Duration::from_secs(61);
    host.running.get_mut(&0).unwrap().cpu_demand = Some(host.now);
    assert_eq!(host.look(&[]).frozen, [].into());
}

#[test]
fn tokens_are_withheld_and_frozen_builds_swapped_out_as_the_pool_fills() {
    let mut host = with_unknowns(2);
    host.seen.has_swap = true;
    let roomy = host.look(&[(0, 300), (1, 290)]);
    assert_eq!((roomy.withheld, roomy.swap_out), (0.0, [].into()));
    let tight = host.look(&[(0, 606), (1, 290)]);
    assert_eq!((tight.withheld, tight.swap_out), (0.5, [1].into()));
}

#[test]
fn load_that_is_not_ours_keeps_builds_out_but_never_the_first() {
    let mut host = Host::new();
    (host.seen.host_room, host.seen.foreign_cores) = (Some(10 * MIB), 4.0);
    host.look(&[]);
    host.submit(0, "");
    host.submit(1, "");
    assert_eq!(host.obstacle(1), Obstacle::Restrained(Restraint::ForeignMemory(0)));
    host.seen.host_room = None;
    host.look(&[]);
    host.submit(2, "");
    assert_eq!(host.obstacle(2), Obstacle::Restrained(Restraint::Cores { foreign: 3 }));
}

#[test]
fn a_build_waits_for_an_idle_one_only_for_a_while() {
    let mut host = Host::new();
    host.seen.pool_bytes = 512 * MIB;
    host.submit(0, "mem:512M");
    host.submit(1, "");
    assert_eq!(host.look(&[(0, 400), (1, 500)]).frozen, [(1, FreezeCause::NoRoom)].into());
    host.now += Duration::from_secs(21);
    assert_eq!(host.look(&[]).frozen, [].into());
}

#[test]
fn only_a_build_that_thrashes_alone_in_a_full_pool_is_killed_by_us() {
    let mut host = with_unknowns(1);
    host.seen.stalled = 0.9;
    assert_eq!(host.look(&[(0, 900)]).kill, None);
    assert_eq!(host.look(&[(0, 1020)]).kill, Some(0));
    host.seen.has_swap = true;
    assert_eq!(host.look(&[]).kill, None);
}

#[test]
fn a_known_build_that_has_stopped_growing_at_the_limit_is_still_dealt_with() {
    let mut host = Host::new();
    let history = [sample(800, 1)];
    let ticket = host.scheduler.size(Needs::default(), Turn::default(), &history);
    host.send(Event::Submitted { id: 0, ticket });
    assert_eq!(host.look(&[(0, 800)]).kill, None);
    host.look(&[(0, 1020)]);
    host.seen.stalled = 0.9;
    let quiet = host.look(&[]);
    assert_eq!(quiet.kill, Some(0));
}

#[test]
fn a_full_pool_waits_for_a_lease_but_not_for_ever() {
    let mut host = Host::new();
    host.seen.pool_bytes = 512 * MIB;
    host.submit(0, "mem:512M");
    host.submit(1, "");
    host.running.remove(&0);
    assert_eq!(host.look(&[(1, 470)]).frozen, [].into());
    assert_eq!(host.look(&[(1, 500)]).frozen, [(1, FreezeCause::NoRoom)].into());
    for (hours, frozen) in [(0, 1), (1, 1), (1, 0)] {
        host.now += Duration::from_secs(hours * 3600);
        assert_eq!(host.look(&[]).frozen.len(), frozen);
    }
}

#[test]
fn files_left_in_the_pool_keep_a_declared_build_waiting_only_while_the_pool_is_in_use() {
    let mut host = with_unknowns(1);
    host.seen.left_behind = 400 * MIB;
    host.look(&[]);
    host.submit(1, "mem:768M");
    assert_eq!(host.scheduler.waiting(), 1);
    host.send(Event::Ended(0));
    assert_eq!(host.scheduler.waiting(), 0);
}

#[test]
fn small_builds_do_not_pass_one_that_other_programs_keep_out() {
    let mut host = with_unknowns(1);
    host.seen.host_room = Some(400 * MIB);
    host.look(&[]);
    for (id, mebibytes) in [(1, 500), (2, 10)] {
        let history = [sample(mebibytes, 1)];
        let ticket = host.scheduler.size(Needs::default(), Turn::default(), &history);
        host.send(Event::Submitted { id, ticket });
    }
    assert_eq!(host.obstacle(2), Obstacle::Behind(1));
}
