use proptest::prelude::*;

use super::*;
use crate::feature::{GIB, Offer};
use crate::history::{Entry, Outcome};

fn builder(offer: &str, speed: f64, change: impl FnOnce(&mut HostView)) -> Candidate {
    let capacity = Offer::of(offer).counted();
    let mut view =
        HostView { remaining: capacity.clone(), capacity, accepting: true, ..HostView::default() };
    change(&mut view);
    Candidate::new(&view, speed, 4, Backlog::default())
}

fn idle(offer: &str) -> Candidate {
    builder(offer, 1.0, |_| {})
}

fn size_after(peak_bytes: u64, cpu_seconds: u64, outcome: Outcome) -> Size {
    let sample = Sample { peak_bytes, cpu_ms: cpu_seconds * 1000, outcome, ..Sample::default() };
    let mut history = Recent::default();
    history.add(&Entry { package: "it".into(), source: "nix".into(), sample, ..Entry::default() });
    Size::of("it-2.0", &history)
}

fn suited(builders: &[Candidate], size: Size) -> Vec<usize> {
    shortlist(builders, size, 0, Duration::ZERO).suited
}

#[test]
fn with_no_history_speed_and_load_decide_and_then_the_closer_fit() {
    let builders = [
        builder("cpu:4 mem:4", 1.0, |view| view.load = 0.7),
        idle("cpu:4 mem:4 gpu:1"),
        idle("cpu:4 mem:64"),
        builder("cpu:4 mem:4", 1.0, |view| view.load = 0.04),
        builder("cpu:4 mem:4", 3.0, |view| view.remaining.set(MEM, 2 * GIB)),
    ];
    assert_eq!(suited(&builders, Size::default()), [4, 3, 2, 1, 0]);
}

#[test]
fn a_build_goes_only_where_its_history_fits_or_else_to_the_largest() {
    let builders = ["cpu:4 mem:2", "cpu:4 mem:8", "cpu:4 mem:32"].map(idle);
    assert_eq!(suited(&builders, size_after(GIB, 1, Outcome::Succeeded)), [0, 1, 2]);
    assert_eq!(suited(&builders, size_after(3 * GIB, 1, Outcome::Succeeded)), [1, 2]);
    assert_eq!(suited(&builders, size_after(2 * GIB, 1, Outcome::OutOfMemory)), [1, 2]);
    assert_eq!(suited(&builders, size_after(32 * GIB, 1, Outcome::OutOfMemory)), [2]);
}

#[test]
fn a_long_build_waits_for_a_wide_builder_unless_that_has_too_much_to_do() {
    let (mut builders, long) =
        (["cpu:2 mem:8", "cpu:32 mem:8"].map(idle), size_after(GIB, 3200, Outcome::Succeeded));
    assert_eq!(suited(&builders, long), [1]);
    (0..20).for_each(|_| builders[1].backlog.add(long, 32.0, Duration::ZERO));
    assert_eq!(suited(&builders, long), [0, 1]);
    (0..20).for_each(|_| builders[1].backlog.remove(long, 32.0, Duration::ZERO));
    assert_eq!(suited(&builders, long), [1]);
    builders[1] = builder("cpu:32 mem:8", 1.0, |view| view.accepting = false);
    assert!(suited(&builders, long).contains(&0));
}

#[test]
fn a_short_build_leaves_a_long_one_its_cores_only_while_it_uses_them() {
    let [long, short] = [3200, 8].map(|seconds| size_after(GIB, seconds, Outcome::Succeeded));
    for (is_overloaded, expected) in [(true, vec![1]), (false, vec![1, 0])] {
        let mut builders = [
            builder("cpu:4 mem:8", 1.0, |view| view.overloaded = is_overloaded),
            idle("cpu:4 mem:8"),
        ];
        builders[0].backlog.add(long, 4.0, Duration::ZERO);
        assert_eq!(suited(&builders, short), expected);
    }
}

#[test]
fn a_drained_builder_is_waited_for_only_so_long() {
    let builders =
        [idle("cpu:4 mem:2"), builder("cpu:4 mem:8", 1.0, |view| view.accepting = false)];
    let size = size_after(3 * GIB, 1, Outcome::Succeeded);
    let after = |tolerance| shortlist(&builders, size, tolerance, Duration::ZERO).suited;
    assert_eq!([after(4), after(5)], [vec![1], vec![0, 1]]);
}

#[test]
fn a_build_that_any_slot_will_do_for_is_the_last_to_join_a_line() {
    let full = [builder("cpu:4 mem:8", 1.0, |view| (view.running, view.waiting) = (4, 1))];
    let least_tolerance =
        |size| (0..).find(|it| shortlist(&full, size, *it, Duration::ZERO).lines == [0]);
    assert_eq!(least_tolerance(Size { declares_amounts: true, ..Size::default() }), Some(2));
    assert_eq!(least_tolerance(Size::default()), Some(9));
}

#[test]
fn a_load_rules_a_builder_out_only_if_it_cannot_be_ours() {
    let view = HostView { overloaded: true, reason: "overloaded".into(), ..HostView::default() };
    let lack = |sent| view.lack_of_room(&Amounts::default(), 4, sent);
    assert_eq!([lack(0), lack(1)], [Some("overloaded".into()), None]);
}

proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn no_history_rules_out_every_builder(offers in prop::collection::vec((1..200u64, 1..999u64, 0.0..1000.0), 1..9), bytes: u64, cpu_ms: u64, is_kill: bool) {
        let builders = offers.iter().map(|(cores, memory, speed)| builder(&format!("cpu:{cores} mem:{memory}"), *speed, |_| {}));
        let outcome = if is_kill { Outcome::OutOfMemory } else { Outcome::Succeeded };
        let sample = Sample { peak_bytes: bytes, job_bytes: bytes / 3, floor_bytes: bytes, cpu_ms, outcome, ..Sample::default() };
        let (entry, mut history) = (Entry { name: "it".into(), package: "it".into(), source: "nix".into(), sample, ..Entry::default() }, Recent::default());
        history.add(&entry.made_safe(0).unwrap());
        prop_assert!(!suited(&Vec::from_iter(builders), Size::of("it", &history)).is_empty());
    }
}
