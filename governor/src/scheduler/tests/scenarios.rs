use Action::Admit;

use super::*;
use crate::feature::{GIB, MIB};

struct Host(Scheduler);

impl Host {
    fn new(offer: &str) -> Self {
        Self(Scheduler::new(capacity(offer)))
    }

    fn send(&mut self, event: Event) -> Vec<Action> {
        self.0.handle(event, Duration::ZERO)
    }

    fn submit(&mut self, id: Id, needs: &str) -> Vec<Action> {
        self.send(Event::Submitted { id, ticket: ticket(&self.0, needs) })
    }

    fn beget(&mut self, parent: Id, id: Id, needs: &str) -> Vec<Action> {
        let ticket = Ticket { parent: Some(parent), ..ticket(&self.0, needs) };
        self.send(Event::Submitted { id, ticket })
    }

    fn enter(&mut self, id: Id, group: &str) -> Vec<Action> {
        self.send(Event::Entering { id, group: group.into() })
    }

    fn obstacle(&self, id: Id) -> Obstacle {
        self.0.wait_for_admission(id).unwrap().obstacle
    }
}

fn entered(id: Id) -> Action {
    Action::Enter { id, group: "test".into() }
}

#[test]
fn a_waiter_holds_nothing() {
    let mut host = Host::new("mem:4 cpu:4");
    assert_eq!(host.submit(1, "mem:3"), [Admit(1)]);
    assert_eq!(host.submit(2, "mem:2 cpu:4"), []);
    assert_eq!(host.0.remaining().get("cpu"), 4);
    assert_eq!(host.send(Event::Ended(1)), [Admit(2)]);
}

#[test]
fn small_builds_pass_a_large_one_only_while_they_leave_it_room() {
    let mut host = Host::new("mem:8");
    host.submit(1, "mem:4");
    assert_eq!(host.submit(2, "mem:6"), []);
    assert_eq!(host.submit(3, "mem:2"), [Admit(3)]);
    assert_eq!(host.submit(4, "mem:1"), []);
    assert_eq!(host.obstacle(4), Obstacle::Behind(2));
    assert_eq!(host.send(Event::Ended(1)), [Admit(2)]);
}

#[test]
fn a_long_line_for_one_device_hides_nobody() {
    let mut host = Host::new("mem:8 gpu:1");
    (1..500).for_each(|id| drop(host.submit(id, "gpu:1 mem:1")));
    assert_eq!(host.submit(500, "mem:1"), [Admit(500)]);
}

#[test]
fn shrinking_refuses_waiters_that_no_longer_fit_and_takes_nothing_back() {
    let mut host = Host::new("mem:8");
    host.submit(1, "mem:8");
    host.submit(2, "mem:8");
    host.submit(3, "mem:1");
    assert!(matches!(
        host.send(Event::Offered(capacity("mem:4")))[..],
        [Action::Refuse { id: 2, .. }]
    ));
    assert_eq!(host.0.grant(1).unwrap().cap("mem"), Some(8 * GIB));
    assert_eq!(host.send(Event::Ended(1)), [Admit(3)]);
}

#[test]
fn a_declared_build_waits_for_memory_that_an_undeclared_one_really_uses() {
    let mut host = Host::new("mem:4");
    host.submit(1, "");
    assert_eq!(host.0.remaining().get("mem"), 4 * GIB - 256 * MIB);
    assert_eq!(host.0.grant(1).unwrap().cap("mem"), None);
    host.send(using([(1, 3 * GIB)]));
    assert_eq!(host.submit(2, "mem:2"), []);
    assert_eq!(host.send(using([(1, GIB)])), [Admit(2)]);
}

#[test]
fn cores_are_shared_only_when_the_offer_exceeds_them() {
    let mut host = Host::new("cpu:16");
    for (id, needs, cores) in [
        (1, "cpu:1", &[0][..]),
        (2, "cpu:2", &[1, 2]),
        (3, "cpu:2", &[3, 0]),
        (4, "cpu:6", &[1, 2, 3, 0]),
    ] {
        host.submit(id, needs);
        assert_eq!(host.0.grant(id).unwrap().holding.cores, cores);
    }
}

#[test]
fn builds_overlap_outside_a_group_and_take_turns_inside() {
    let mut host = Host::new("gpu:1");
    assert_eq!(host.submit(1, "test.gpu:1"), [Admit(1)]);
    assert_eq!(host.submit(2, "test.gpu:1"), [Admit(2)]);
    assert_eq!(host.enter(2, "test"), [entered(2)]);
    assert_eq!(host.enter(1, "test"), []);
    assert_eq!(host.send(Event::Left { id: 2, group: "test".into() }), [entered(1)]);
    assert!(matches!(host.enter(1, "bench")[..], [Action::Bar { why: Barred::Undeclared, .. }]));
}

#[test]
fn two_builds_that_would_deadlock_do_not_start_together() {
    let mut host = Host::new("mem:8");
    host.submit(1, "mem:4 test.mem:2");
    assert_eq!(host.submit(2, "mem:4 test.mem:2"), []);
    assert_eq!(host.obstacle(2), Obstacle::Unsafe);
}

#[test]
fn two_groups_that_do_not_fit_together_are_an_error_not_a_wait() {
    let mut host = Host::new("gpu:1");
    host.submit(1, "test.gpu:1 bench.gpu:1");
    host.enter(1, "test");
    assert!(matches!(host.enter(1, "bench")[..], [Action::Bar { why: Barred::TooLarge, .. }]));
}

#[test]
fn a_unit_out_of_service_is_waited_for_without_idling_the_host() {
    let mut host = Host::new("gpu:1 mem:4");
    let mut drained = capacity("gpu:1 mem:4");
    drained.units.insert("gpu".into(), vec![]);
    host.send(Event::Offered(drained));
    assert_eq!(host.submit(1, "gpu:1 mem:4"), []);
    assert_eq!(host.submit(2, "mem:1"), [Admit(2)]);
    host.send(Event::Ended(2));
    assert_eq!(host.send(Event::Offered(capacity("gpu:1 mem:4"))), [Admit(1)]);
}

#[test]
fn a_reservation_is_claimed_ahead_of_the_line_or_expires() {
    let reserved = || {
        let mut host = Host::new("gpu:1");
        let ticket = Ticket { expires: Some(Duration::from_secs(5)), ..ticket(&host.0, "gpu:1") };
        host.send(Event::Submitted { id: 1, ticket });
        assert_eq!(host.submit(2, "gpu:1"), []);
        host
    };
    let mut host = reserved();
    assert_eq!(
        host.send(Event::Claimed { id: 3, ticket: ticket(&host.0, "gpu:1"), reservation: 1 }),
        [Admit(3)]
    );
    assert_eq!(host.0.next_expiry(), None);
    assert_eq!(
        reserved().0.handle(Event::TimePassed, Duration::from_secs(5)),
        [Action::Expire(1), Admit(2)]
    );
}

#[test]
fn a_ceiling_makes_larger_builds_wait_and_takes_back_no_group() {
    let mut host = Host::new("cpu:4");
    host.submit(1, "cpu:1 test.cpu:3");
    host.send(Event::Offered(Capacity {
        ceilings: Amounts::from_iter([("cpu", 1)]),
        ..capacity("cpu:4")
    }));
    assert_eq!(host.submit(2, "cpu:2"), []);
    assert_eq!(host.enter(1, "test"), [entered(1)]);
    assert_eq!(host.send(Event::Ended(1)), []);
    assert_eq!(host.send(Event::Offered(capacity("cpu:4"))), [Admit(2)]);
}

#[test]
fn a_running_build_grows_only_into_what_is_free() {
    let mut host = Host::new("cpu:4");
    host.submit(1, "cpu:1");
    host.submit(2, "cpu:1");
    assert_eq!(
        host.0.resize(1, ticket(&host.0, "cpu:4")).unwrap_err().to_string(),
        "only cpu:2 is free"
    );
    assert_eq!(host.0.resize(1, ticket(&host.0, "cpu:3")), Ok(()));
    assert_eq!(host.0.grant(1).unwrap().holding.cores, [0, 2, 3]);
    assert_eq!(host.0.remaining().get("cpu"), 0);
}

#[test]
fn groups_are_no_way_round_a_ceiling() {
    let mut host = Host::new("cpu:4 mem:4");
    let ceilings = Amounts::from_iter([("cpu", 1), ("mem", 64 * MIB)]);
    host.send(Event::Offered(Capacity { ceilings, ..capacity("cpu:4 mem:4") }));
    assert_eq!(host.submit(1, "test.cpu:3"), []);
    assert_eq!(
        [host.submit(2, "mem:1M test.cpu:1"), host.submit(3, "mem:1M test.cpu:1")],
        [[Admit(2)], [Admit(3)]]
    );
    assert_eq!([host.enter(2, "test"), host.enter(3, "test")], [vec![entered(2)], vec![]]);
}

#[test]
fn a_child_passes_only_waiters_that_wait_for_its_parent() {
    let mut host = Host::new("mem:32");
    host.submit(1, "mem:2");
    assert_eq!(host.beget(1, 2, "mem:16"), [Admit(2)]);
    assert_eq!(host.submit(3, "mem:24"), []);
    assert_eq!(host.beget(1, 4, "mem:12"), []);
    assert_eq!(host.obstacle(4), Obstacle::Behind(3));
    assert_eq!(host.send(Event::Ended(2)), [Admit(3)]);

    assert_eq!(host.send(Event::Ended(3)), [Admit(4)]);
    assert_eq!(host.submit(5, "mem:32"), []);
    assert_eq!(host.beget(1, 6, "mem:12"), [Admit(6)]);
}

#[test]
fn a_child_is_stranded_by_a_build_that_comes_to_wait_for_its_parent() {
    let mut host = Host::new("mem:8 gpu:1");
    host.submit(1, "mem:1 gpu:1");
    host.submit(2, "mem:6 test.gpu:1");
    assert_eq!(host.beget(1, 3, "mem:4"), []);
    assert_eq!(host.enter(2, "test"), [Action::Strand(3)]);
    assert_eq!(host.beget(1, 4, "gpu:1"), [Action::Strand(4)]);
    assert!(matches!(host.beget(1, 5, "mem:9")[..], [Action::Refuse { id: 5, .. }]));
}

#[test]
fn a_parent_waits_for_a_group_whose_units_its_child_may_need() {
    let mut host = Host::new("gpu:1");
    host.submit(1, "test.gpu:1");
    assert_eq!(host.beget(1, 2, "test.gpu:1"), [Admit(2)]);
    assert_eq!(host.enter(1, "test"), []);
    assert_eq!(host.enter(2, "test"), [entered(2)]);
    assert_eq!(host.send(Event::Ended(2)), [entered(1)]);
}

#[test]
fn a_drained_host_lets_a_running_build_have_its_child() {
    let mut host = Host::new("mem:8");
    host.submit(1, "mem:1");
    host.send(Event::Offered(Capacity { drained: true, ..capacity("mem:8") }));
    assert_eq!(host.submit(2, "mem:7"), []);
    assert_eq!(host.beget(1, 3, "mem:4"), [Admit(3)]);
}

#[test]
fn a_large_guess_does_not_strand_a_child_in_a_small_parent() {
    let mut host = Host::new("mem:8");
    host.submit(1, "mem:1");
    let estimate = Amounts::from_iter([("mem", 8 * GIB)]);
    let ticket = Ticket { estimate, parent: Some(1), ..Ticket::default() };
    assert_eq!(host.send(Event::Submitted { id: 2, ticket }), [Admit(2)]);
}

#[test]
fn room_is_held_for_a_child_beside_its_parent() {
    let mut host = Host::new("mem:8");
    host.submit(1, "mem:3");
    host.submit(2, "mem:3");
    assert_eq!(host.beget(1, 3, "mem:5"), []);
    assert_eq!(host.submit(4, "mem:2"), []);
    assert_eq!(host.send(Event::Ended(2)), [Admit(3)]);
}

#[test]
fn a_daemons_builds_share_its_limit_and_hold_up_no_others() {
    let mut host = Host::new("mem:8");
    let mut submit_limited = |id, needs| {
        let mut ticket = ticket(&host.0, needs);
        ticket.shared_limits.insert("daemon".into(), Offer::of("mem:3").counted());
        host.send(Event::Submitted { id, ticket })
    };
    assert_eq!(submit_limited(1, "mem:2"), [Admit(1)]);
    assert_eq!(submit_limited(2, "mem:4"), []);
    assert_eq!(submit_limited(3, "mem:1"), [], "it fits, but could starve the larger one");
    assert_eq!(host.obstacle(2), Obstacle::SharedLimit("daemon".into()));
    assert_eq!(host.submit(4, "mem:1"), [Admit(4)]);
    assert_eq!(host.send(Event::Ended(1)), [Admit(2)], "alone, it may ask for more than the limit");
}

#[test]
fn a_request_that_several_builds_await_does_not_wait_for_any_of_them() {
    let mut host = Host::new("mem:6");
    (1..=3).for_each(|id| drop(host.submit(id, "mem:2")));
    let mut submit_awaited = |awaited_by: &[Id]| {
        let ticket = Ticket { awaited_by: awaited_by.to_vec(), ..ticket(&host.0, "mem:2") };
        host.send(Event::Submitted { id: 4, ticket })
    };
    assert_eq!(submit_awaited(&[]), []);
    assert_eq!(submit_awaited(&[1, 2]), [], "the third can still end");
    assert_eq!(submit_awaited(&[1, 2, 3]), [Action::Strand(4)]);
    assert_eq!(host.0.waiting(), 0);
}

#[test]
fn builds_of_a_pinned_daemon_get_different_cores_of_its_set() {
    let mut host = Host::new("cpu:4");
    for (id, core) in [(1, 2), (2, 3)] {
        let ticket = Ticket { cores: vec![2, 3], ..ticket(&host.0, "cpu:1") };
        host.send(Event::Submitted { id, ticket });
        assert_eq!(host.0.grant(id).unwrap().holding.cores, [core]);
    }
}
