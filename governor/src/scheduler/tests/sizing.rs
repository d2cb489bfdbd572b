//! Estimates, the order of the line, and backfill by duration.

use Action::Admit;
use proptest::prelude::*;

use super::*;
use crate::feature::{GIB, MIB};
use crate::history::{
    DEFAULT_ESTIMATE, SAMPLES_USED, add_sample, estimate_disk, estimate_memory, estimate_vms,
};

fn submit(
    scheduler: &mut Scheduler,
    id: Id,
    needs: &str,
    turn: Turn,
    history: &[Sample],
) -> Vec<Action> {
    let ticket = scheduler.size(Needs::of(needs), turn, history);
    scheduler.handle(Event::Submitted { id, ticket }, turn.arrived)
}

/// The order in which requests for the one licence are served, by user and priority.
fn order_of(tickets: &[(u32, i32)]) -> Vec<Id> {
    let mut scheduler = Scheduler::new(capacity("licence:1"));
    for (id, (user, priority)) in (0..).zip([&(9, 0)].into_iter().chain(tickets).copied()) {
        let turn = Turn { user, priority, arrived: Duration::from_secs(id), ..Turn::default() };
        submit(&mut scheduler, id, "licence:1", turn, &[]);
    }
    let next = |id: &Id| match scheduler.handle(Event::Ended(*id), Duration::ZERO)[..] {
        [Admit(next)] => Some(next),
        _ => None,
    };
    std::iter::successors(Some(0), next).skip(1).collect()
}

fn estimate(history: &[Sample]) -> u64 {
    estimate_memory(history, 4).unwrap() / MIB
}

fn killed(mebibytes: u64) -> Sample {
    Sample { outcome: Outcome::OutOfMemory, ..sample(mebibytes, 1) }
}

#[test]
fn the_margin_grows_after_a_kill() {
    assert_eq!(estimate(&[sample(800, 1)]), 900);
    assert_eq!(estimate(&[killed(800)]), 1600);
    assert_eq!(estimate(&[sample(800, 1), killed(700)]), 1100);
}

#[test]
fn one_huge_sample_has_a_bounded_effect() {
    assert_eq!(estimate(&[sample(80, 1), sample(100_000, 1), sample(80, 1)]), 360);
}

#[test]
fn failures_do_not_make_the_last_success_an_outlier() {
    let failed = |mebibytes| Sample { outcome: Outcome::Failed, ..sample(mebibytes, 1) };
    assert_eq!(estimate(&[sample(2400, 1), failed(295), failed(294)]), 2700);
    assert_eq!(estimate(&[sample(2400, 1), sample(295, 1), sample(294, 1)]), 2700);
}

#[test]
fn a_build_of_unknown_end_does_not_pass_for_a_small_one() {
    let interrupted = Sample { outcome: Outcome::Ended, ..sample(1, 1) };
    assert!(!interrupted.is_telling());
    let scheduler = Scheduler::new(capacity("mem:64"));
    let ticket = scheduler.size(Needs::default(), Turn::default(), &[killed(10)]);
    assert_eq!(ticket.estimate.get("mem"), DEFAULT_ESTIMATE);
}

#[test]
fn cores_are_lowered_only_where_memory_grows_with_them() {
    let scheduler = Scheduler::new(capacity("cpu:4 mem:4"));
    let size = |needs, large_processes, largest_process_bytes| {
        let history = [Sample { large_processes, largest_process_bytes, ..sample(4096, 1) }];
        scheduler.size(Needs::of(needs), Turn::default(), &history)
    };
    let compile = size("", 4, GIB);
    assert_eq!((compile.job_limit(), compile.estimate.get("mem")), (Some(2), 2304 * MIB));
    let link = size("", 1, 4 * GIB);
    assert_eq!((link.job_limit(), link.estimate.get("mem")), (None, 4 * GIB));
    assert_eq!(size("cpu:4", 4, GIB).job_limit(), None);
    let takes_turns = Sample {
        large_processes: 1,
        largest_process_bytes: GIB,
        took_turns: true,
        ..sample(1024, 1)
    };
    assert_eq!(estimate_memory(&[takes_turns], 2), Some(2304 * MIB));
}

#[test]
fn users_take_turns_and_a_priority_goes_first() {
    assert_eq!(order_of(&[(1, 0), (1, 0), (1, 0), (2, 0), (2, 0)]), [1, 4, 2, 5, 3]);
    assert_eq!(order_of(&[(1, -1), (1, 0), (1, 1)]), [3, 2, 1]);
}

#[test]
fn only_a_build_that_ends_in_time_takes_the_room_of_the_first_in_line() {
    let mut scheduler = Scheduler::new(capacity("mem:8"));
    let mut lasting = |id, needs, seconds| {
        let (history, arrived) = ([sample(1, seconds)], Duration::from_secs(100 * id));
        submit(&mut scheduler, id, needs, Turn { arrived, ..Turn::default() }, &history)
    };
    assert_eq!(lasting(0, "mem:4", 1000), [Admit(0)]);
    assert_eq!(lasting(1, "mem:8", 10), []);
    assert_eq!(lasting(2, "mem:1", 5000), []);
    assert_eq!(lasting(3, "mem:1", 60), [Admit(3)]);
}

#[test]
fn an_estimate_that_has_grown_does_not_forfeit_a_reservation() {
    let mut scheduler = Scheduler::new(capacity("gpu:1 mem:8"));
    let reservation = Ticket { expires: Some(Duration::MAX), ..ticket(&scheduler, "gpu:1") };
    scheduler.handle(Event::Submitted { id: 1, ticket: reservation }, Duration::ZERO);
    submit(&mut scheduler, 2, "mem:7", Turn::default(), &[]);
    assert_eq!(submit(&mut scheduler, 3, "gpu:1", Turn::default(), &[]), []);
    let history = [sample(2000, 1)];
    let ticket = scheduler.size(Needs::of("gpu:1"), Turn::default(), &history);
    assert_eq!(
        scheduler.handle(Event::Claimed { id: 4, ticket, reservation: 1 }, Duration::ZERO),
        [Admit(4)]
    );
    assert_eq!(scheduler.remaining().get("mem"), 0);
}

#[test]
fn disk_is_admitted_against_free_space() {
    let mut scheduler = Scheduler::new(capacity("disk:100"));
    let free = |gibibytes| Event::Disks {
        free: [("disk", gibibytes * GIB)].into_iter().collect(),
        leaving: Default::default(),
    };
    scheduler.handle(free(10), Duration::ZERO);
    assert_eq!(submit(&mut scheduler, 1, "disk:6", Turn::default(), &[]), [Admit(1)]);
    assert_eq!(submit(&mut scheduler, 2, "disk:6", Turn::default(), &[]), []);
    assert_eq!(scheduler.handle(free(12), Duration::ZERO), [Admit(2)]);
}

fn samples() -> impl Strategy<Value = Sample> {
    let one = (0..1u64 << 62, 0..1u64 << 40, 0..1u64 << 40, 0..100u64, 1..70u64, any::<bool>());
    one.prop_map(
        |(peak, tmpfs_bytes, largest_process_bytes, large_processes, cores, took_turns)| Sample {
            peak_bytes: peak >> (peak % 40),
            tmpfs_bytes,
            largest_process_bytes,
            large_processes,
            cores,
            took_turns,
            ..Sample::default()
        },
    )
}

proptest! {
    #![proptest_config(crate::seeded(512))]

    #[test]
    fn an_estimate_covers_the_last_build_and_rises_with_the_jobs(sample in samples(), jobs in 1..70u64) {
        prop_assert!(estimate_memory(&[sample], sample.cores) >= Some(sample.peak_bytes));
        prop_assert!(estimate_memory(&[sample], jobs + 1) >= estimate_memory(&[sample], jobs));
    }

    #[test]
    fn only_a_success_lowers_an_estimate_and_never_under_its_peak(builds in prop::collection::vec((1..4000u64, 0..5usize), 1..30)) {
        use Outcome::*;
        let (mut history, mut last_success) = (Vec::new(), 0);
        for (mebibytes, kind) in builds {
            let outcome = [Succeeded, Failed, OutOfMemory, Stopped, Ended][kind];
            let before = estimate_memory(&history, 4);
            add_sample(&mut history, Sample { outcome, ..sample(mebibytes, 1) });
            if outcome == Succeeded {
                last_success = mebibytes;
            } else {
                prop_assert!(estimate_memory(&history, 4) >= before, "{history:?}");
            }
            prop_assert!(estimate(&history) >= last_success);
            prop_assert!(history.len() <= 3 * SAMPLES_USED);
        }
    }

    #[test]
    fn no_estimate_is_under_what_the_successes_alone_give(builds in prop::collection::vec((any::<bool>(), prop::array::uniform4(0..12u32)), 1..30)) {
        let estimates = |history: &[Sample]| {
            let [build_directory, outputs] = estimate_disk(history).unwrap_or_default();
            [estimate_memory(history, 4).unwrap_or(0), build_directory, outputs, estimate_vms(history, false)]
        };
        let (mut history, mut successes) = (Vec::new(), Vec::new());
        for (succeeds, powers) in builds {
            let [mebibytes, build_directory_bytes, output_bytes, vms] = powers.map(|power| 1 << power);
            let outcome = if succeeds { Outcome::Succeeded } else { Outcome::Ended };
            let built = Sample { build_directory_bytes, output_bytes, vms, outcome, ..sample(mebibytes, 1) };
            add_sample(&mut history, built);
            if succeeds {
                add_sample(&mut successes, built);
            }
            let (least, all) = (estimates(&successes), estimates(&history));
            prop_assert!((0..4).all(|it| all[it] >= least[it]), "{least:?} became {all:?}");
        }
    }

    #[test]
    fn no_history_keeps_a_build_off_an_empty_host(history in prop::collection::vec(samples(), 0..=SAMPLES_USED)) {
        let mut scheduler = Scheduler::new(capacity("cpu:4 mem:4"));
        prop_assert_eq!(submit(&mut scheduler, 1, "", Turn::default(), &history), [Admit(1)]);
    }
}
