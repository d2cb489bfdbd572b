//! Jobs that start, grow and end, and do as they are told.

use std::collections::BTreeMap;

use proptest::prelude::*;

use super::*;
use crate::history::{JobSample, Outcome, Shape};
use crate::scheduler::{Birth, JobGoal, JobReading, SOONEST_LOOK};
use crate::tool::Call;
use crate::{JobNews, ProcessIdentity, Readings};

const FLOOR: u64 = 4 * MIB;

struct Process {
    build: Id,
    /// It grows evenly, over this many samples.
    peak: u64,
    length: u64,
    progress: u64,
    cpu: u64,
    is_held: bool,
}

struct Play {
    world: World,
    processes: BTreeMap<u32, Process>,
    last_pid: u32,
    /// The samples of work that rewinds have thrown away.
    rewound: u64,
    has_swap: bool,
    refuses_rewinds: bool,
}

impl Process {
    fn bytes(&self) -> u64 {
        self.peak * self.progress / self.length
    }
}

impl Play {
    fn new(features: &str) -> Self {
        Self {
            world: World::new(features),
            processes: BTreeMap::new(),
            last_pid: 1000,
            rewound: 0,
            has_swap: false,
            refuses_rewinds: false,
        }
    }

    /// Its name is its size and length.
    fn call(mebibytes: u64, length: u64) -> Call {
        Call { program: "cc1".into(), output: format!("{mebibytes}-{length}.c") }
    }

    fn recall(&mut self, build: Id, jobs: &[(u64, u64)]) {
        let sample = |&(mebibytes, length): &(u64, u64)| {
            let (peak_bytes, cpu_ms) = (mebibytes * MIB, length * SOONEST_LOOK.as_millis() as u64);
            let shape = Shape { peak_bytes, half_way_bytes: peak_bytes / 2, cpu_ms };
            JobSample { call: Self::call(mebibytes, length), shape, is_complete: true }
        };
        self.world.tell(build, News::JobsRecalled(jobs.iter().map(sample).collect()));
    }

    fn start(&mut self, build: Id, jobs: &[(u64, u64)]) -> Vec<u32> {
        self.start_as(build, jobs, Birth { can_repeat: true, ..Birth::default() })
    }

    fn start_as(&mut self, build: Id, jobs: &[(u64, u64)], like: Birth) -> Vec<u32> {
        let mut births = Vec::new();
        for &(mebibytes, length) in jobs {
            self.last_pid += 1;
            let (pid, peak) = (self.last_pid, mebibytes * MIB);
            self.processes
                .insert(pid, Process { build, peak, length, progress: 0, cpu: 0, is_held: false });
            let (process, call) =
                (ProcessIdentity { pid, start_ticks: 0 }, Self::call(mebibytes, length));
            births.push(Input::Job(
                pid,
                JobNews::Born(build, Box::new(Birth { process, call, ..like.clone() })),
            ));
        }
        self.step(births);
        (self.last_pid + 1 - jobs.len() as u32..=self.last_pid).collect()
    }

    fn step(&mut self, mut inputs: Vec<Input>) {
        while !inputs.is_empty() {
            self.world.step(std::mem::take(&mut inputs));
            for (ProcessIdentity { pid, .. }, goal) in std::mem::take(&mut self.world.job_goals) {
                let Some(process) = self.processes.get_mut(&pid) else { continue };
                process.is_held = goal != JobGoal::Run;
                if goal == JobGoal::Rewind && self.refuses_rewinds {
                    inputs.push(Input::Job(pid, JobNews::Rewound(None)));
                } else if goal == JobGoal::Rewind {
                    self.rewound += std::mem::take(&mut process.progress);
                    inputs.push(Input::Job(
                        pid,
                        JobNews::Rewound(Some(SOONEST_LOOK * process.cpu as u32)),
                    ));
                }
            }
        }
    }

    fn running(&self) -> Vec<u32> {
        self.processes.iter().filter(|(_, it)| !it.is_held).map(|(pid, _)| *pid).collect()
    }

    fn bytes_of(&self, build: Id) -> u64 {
        FLOOR
            + self
                .processes
                .values()
                .filter(|it| it.build == build)
                .map(Process::bytes)
                .sum::<u64>()
    }

    fn pass(&mut self) {
        self.world.time += SOONEST_LOOK;
        let (mut inputs, runnable) = (Vec::new(), self.world.runnable());
        let parents: Vec<u32> =
            self.world.governor.jobs.all.values().filter_map(|it| it.birth.parent).collect();
        self.processes.retain(|pid, process| {
            let step = u64::from(
                !process.is_held && runnable.contains(&process.build) && !parents.contains(pid),
            );
            (process.progress, process.cpu) = (process.progress + step, process.cpu + step);
            inputs.extend(
                (process.progress > process.length).then_some(Input::Job(*pid, JobNews::Ended)),
            );
            process.progress <= process.length
        });
        for id in Vec::from_iter(self.world.readings.keys().copied()) {
            let bytes = self.bytes_of(id);
            self.world.grow(id, bytes);
            self.world.readings.get_mut(&id).unwrap().in_jobs = bytes - FLOOR;
        }
        let jobs = self.processes.iter().map(|(pid, it)| {
            (
                *pid,
                JobReading {
                    bytes: it.bytes(),
                    cpu_time: SOONEST_LOOK * it.cpu as u32,
                    is_asleep: false,
                },
            )
        });
        let readings = Readings {
            builds: self.world.readings.clone(),
            jobs: jobs.collect(),
            has_swap: self.has_swap,
            ..Readings::default()
        };
        inputs.extend([Input::Sampled(readings), Input::Tick]);
        self.step(inputs);
    }

    /// For the only build. Its jobs die first, as when its client goes. Returns what is stored of them.
    fn interrupt(&mut self, build: Id) -> Vec<JobSample> {
        let dead = std::mem::take(&mut self.processes).into_keys();
        self.step(dead.map(|pid| Input::Job(pid, JobNews::Ended)).collect());
        self.world.tell(build, News::Ended(Some(Box::default())));
        self.world.finished.pop().unwrap().jobs
    }

    /// Returns the most memory that the builds had together.
    fn finish(&mut self) -> u64 {
        let mut most = 0;
        for _ in 0..100_000 {
            if self.processes.is_empty() {
                return most;
            }
            self.pass();
            most = most.max(self.world.readings.values().map(|reading| reading.resident).sum());
        }
        panic!("the jobs have stopped ending: {:#?}", self.world.governor.jobs);
    }
}

/// In MiB and samples. None grows by more than 10 MiB between two samples.
fn jobs(most: u64) -> impl Strategy<Value = Vec<(u64, u64)>> {
    let job = (prop_oneof![3 => 1..most / 8, 1 => 1..most], 1..40u64);
    prop::collection::vec(job.prop_map(|(size, length)| (size, length + size / 10)), 1..8)
}

proptest! {
    #![proptest_config(crate::seeded(40))]

    #[test]
    fn jobs_that_each_fit_all_finish_and_known_ones_lose_no_work(cores in 1..9u64, builds in prop::collection::vec(jobs(900), 1..3), are_known: bool) {
        let mut play = Play::new(&format!("cpu:{cores} mem:1"));
        for (index, jobs) in builds.iter().enumerate() {
            let id = play.world.nix(&format!("p{index}"), "");
            play.recall(id, if are_known { jobs } else { &[] });
            play.start(id, jobs);
        }
        prop_assert!(play.finish() <= GIB);
        prop_assert!(!are_known || play.rewound == 0);
    }

    #[test]
    fn a_declaration_is_fitted_into(jobs in jobs(220)) {
        let mut play = Play::new("cpu:64 mem:64");
        let id = play.world.nix("declared", "mem:256M cpu:3");
        play.start(id, &jobs);
        prop_assert_eq!(play.running().len().min(3), play.running().len());
        prop_assert!(play.finish() <= 256 * MIB);
    }
}

#[test]
fn there_is_a_job_for_each_core_and_users_take_turns() {
    let mut play = Play::new("cpu:4 mem:64");
    let builds =
        [7, 7, 7, 8].map(|user| play.world.acquire(member(user), request("p", "")).unwrap());
    builds.iter().for_each(|id| _ = play.start(*id, &[(10, 20); 16]));
    (0..30).for_each(|_| play.pass());
    let of_last = play.running().into_iter().filter(|pid| play.processes[pid].build == builds[3]);
    assert_eq!((play.running().len(), of_last.count()), (4, 2));
    let usage = play.world.view(builds[3]).usage.unwrap();
    assert_eq!((usage.running_jobs, usage.held_jobs), (2, 14));
}

#[test]
fn a_users_weight_and_limit_decide_their_part_of_the_jobs() {
    for (table, own) in [("weight = 3", 6), ("limit = 'cpu:3'", 3)] {
        let mut play = Play::new("cpu:8 mem:64");
        play.world.reconfigure(&format!("[users.u7]\n{table}"));
        play.world.identify(7, &[]);
        let builds =
            [7, 7, 8].map(|user| play.world.acquire(member(user), request("p", "")).unwrap());
        builds.iter().for_each(|id| _ = play.start(*id, &[(10, 20); 32]));
        (0..30).for_each(|_| play.pass());
        let of_other =
            play.running().into_iter().filter(|it| play.processes[it].build == builds[2]);
        assert_eq!((play.running().len(), of_other.count()), (8, 8 - own), "{table}");
    }
}

#[test]
fn a_large_link_is_not_starved_by_a_stream_of_small_jobs() {
    let mut play = Play::new("cpu:8 mem:1");
    let [wide, linking] = ["wide", "linking"].map(|name| play.world.nix(name, ""));
    play.recall(wide, &[(100, 97), (100, 61)]);
    play.recall(linking, &[(900, 100)]);
    play.start(wide, &[(100, 97), (100, 61)].repeat(4));
    (0..50).for_each(|_| play.pass());
    let link = play.start(linking, &[(900, 100)])[0];
    for round in 0..3000 {
        if play.processes.len() < 12 {
            play.start(wide, &[(100, if round % 2 == 0 { 97 } else { 61 })]);
        }
        play.pass();
    }
    assert!(!play.processes.contains_key(&link));
    assert_eq!(play.rewound, 0);
}

#[test]
fn a_test_a_tiny_job_and_a_child_do_not_wait_for_a_core() {
    let mut play = Play::new("cpu:1 mem:64");
    play.pass();
    let [busy, other] = ["busy", "other"].map(|name| play.world.nix(name, ""));
    let first = play.start(busy, &[(50, 900); 3])[0];
    play.recall(other, &[(5, 2)]);
    let timed =
        play.start_as(other, &[(50, 9)], Birth { has_deadline: true, ..Birth::default() })[0];
    let tiny = play.start(other, &[(5, 2)])[0];
    assert_eq!(play.running(), [first, timed, tiny]);
    (0..20).for_each(|_| play.pass());
    let child =
        play.start_as(busy, &[(50, 90)], Birth { parent: Some(first), ..Birth::default() })[0];
    assert_eq!(play.running(), [first, child]);
}

#[test]
fn jobs_that_never_wait_leave_others_their_share() {
    let mut play = Play::new("cpu:4 mem:64");
    let [timed, other] = ["timed", "other"].map(|name| play.world.nix(name, ""));
    play.start_as(timed, &[(50, 900); 8], Birth { has_deadline: true, ..Birth::default() });
    play.start(other, &[(50, 900); 8]);
    assert_eq!(play.running().len(), 10);
}

#[test]
fn others_give_way_to_a_job_that_cannot_be_held() {
    let mut play = Play::new("cpu:4 mem:1");
    let id = play.world.nix("p", "");
    let traced = play.start(id, &[(900, 100), (500, 400)])[0];
    while play.processes.contains_key(&traced) {
        play.step(vec![Input::Job(traced, JobNews::CannotBeHeld)]);
        play.pass();
        assert!(play.bytes_of(id) <= GIB);
    }
    assert!(play.rewound > 0);
}

/// The play's jobs keep their memory when they are paged out.
#[test]
fn swap_that_takes_nothing_does_not_stand_in_for_a_rewind() {
    let mut play = Play { has_swap: true, ..Play::new("cpu:4 mem:1") };
    let id = play.world.nix("p", "");
    play.start(id, &[(900, 100); 2]);
    assert!(play.finish() <= GIB && play.rewound > 0);
}

#[test]
fn work_that_was_rewound_is_not_learnt() {
    let mut play = Play::new("cpu:4 mem:1");
    let id = play.world.nix("p", "");
    play.start(id, &[(900, 100); 2]);
    play.finish();
    let used = crate::history::Sample { cpu_ms: 60_000, duration_ms: 60_000, ..Default::default() };
    play.world.tell(id, News::Ended(Some(Box::new((used, Vec::new())))));
    let learnt = play.world.finished[0].sample;
    assert!(play.rewound > 0 && learnt.cpu_ms < 60_000 && learnt.alone_ms < 60_000, "{learnt:?}");
}

#[test]
fn unknown_jobs_that_cannot_be_rewound_fit_into_a_declaration() {
    let mut play = Play::new("cpu:64 mem:64");
    let id = play.world.nix("p", "mem:4");
    play.start_as(id, &[(1500, 150); 64], Birth::default());
    assert!(play.finish() <= 4 * GIB && play.rewound == 0);
}

#[test]
fn jobs_still_fit_after_a_build_that_was_interrupted() {
    let jobs = Vec::from_iter((150..214).map(|length| (1500, length)));
    for samples in [1, 5, 20, 60, 140] {
        let mut play = Play::new("cpu:64 mem:64");
        let first = play.world.nix("p", "mem:4");
        play.start_as(first, &jobs, Birth::default());
        (0..samples).for_each(|_| play.pass());
        let stored = play.interrupt(first);
        let second = play.world.nix("p", "mem:4");
        play.world.tell(second, News::JobsRecalled(stored));
        play.start_as(second, &jobs, Birth::default());
        let most = play.finish();
        assert!(most <= 4 * GIB, "{} MiB, if interrupted after {samples} samples", most / MIB);
    }
}

#[test]
fn unknown_jobs_that_have_all_printed_a_warning_fit_into_a_declaration() {
    let mut play = Play { refuses_rewinds: true, ..Play::new("cpu:64 mem:64") };
    let id = play.world.nix("p", "mem:4");
    play.start(id, &[(1500, 150); 64]);
    assert!(play.finish() <= 4 * GIB);
}

#[test]
fn jobs_that_were_rewound_and_then_print_a_warning_fit_into_a_declaration() {
    let mut play = Play::new("cpu:64 mem:64");
    let id = play.world.nix("p", "mem:4");
    let largest = play.start(id, &[(3900, 400)])[0];
    play.start(id, &Vec::from_iter((400..432).map(|length| (1500, length))));
    while play.processes.contains_key(&largest) {
        play.pass();
    }
    assert!(play.rewound > 0);
    play.refuses_rewinds = true;
    let most = play.finish();
    assert!(most <= 4 * GIB, "{} MiB", most / MIB);
}

#[test]
fn no_job_starts_beside_one_that_needs_the_last_of_the_pool() {
    let mut play = Play::new("cpu:2 mem:256M");
    let (large, other) = (play.world.nix("large", ""), play.world.nix("other", ""));
    let link = play.start_as(large, &[(246, 200)], Birth::default());
    (0..150).for_each(|_| play.pass());
    play.start(other, &[(100, 20); 2]);
    while play.processes.contains_key(&link[0]) {
        assert_eq!((play.running(), play.world.runnable().len()), (link.clone(), 2));
        play.pass();
    }
    play.finish();
}

#[test]
fn late_news_that_a_job_has_escaped_does_not_leave_it_held() {
    let mut play = Play::new("cpu:1 mem:64");
    let id = play.world.nix("p", "");
    let pids = play.start(id, &[(50, 900); 2]);
    assert_eq!(play.running(), [pids[0]]);
    play.step(vec![Input::Job(pids[1], JobNews::CannotBeHeld)]);
    assert_eq!(play.running(), pids);
}

#[test]
fn tiny_jobs_are_expected_after_many_while_there_is_room() {
    let mut play = Play::new("cpu:2 mem:64");
    let id = play.world.nix("p", "");
    assert!(!play.world.governor.expects_tiny_jobs());
    play.start(id, &[(5, 2); 16]);
    play.finish();
    assert!(play.world.governor.expects_tiny_jobs());
    let small = play.world.nix("small", "mem:256M");
    assert!(!play.world.governor.expects_tiny_jobs());
    play.world.tell(small, News::Ended(None));
    assert!(play.world.governor.expects_tiny_jobs());
    play.start(id, &[(50, 20)]);
    play.finish();
    assert!(!play.world.governor.expects_tiny_jobs());
}

#[test]
fn a_long_hold_is_explained_again_and_again() {
    let mut play = Play::new("cpu:1 mem:64");
    play.pass();
    let [busy, other] = ["busy", "other"].map(|name| play.world.nix(name, ""));
    play.start(busy, &[(50, 9000); 2]);
    play.start(other, &[(50, 9); 2]);
    (0..1300).for_each(|_| play.pass());
    assert_eq!(play.world.lines[&other], ["waiting for cores (2 jobs held)"; 2]);
}

#[test]
fn a_known_build_is_admitted_by_its_floor_and_leaves_room_for_one_job() {
    let mut play = Play::new("cpu:64 mem:1");
    let first = play.world.nix("p-1", "");
    play.start(first, &[(800, 100)]);
    play.finish();
    let used = crate::history::Sample {
        peak_bytes: 850 * MIB,
        floor_bytes: 64 * MIB,
        outcome: Outcome::Succeeded,
        ..Default::default()
    };
    play.world.tell(first, News::Ended(Some(Box::new((used, Vec::new())))));
    assert_eq!(play.world.finished[0].jobs[0].shape.peak_bytes, 800 * MIB);
    (0..5).for_each(|_| _ = play.world.nix("p-2", ""));
    assert_eq!(play.world.runnable().len(), 3);
}

#[test]
fn the_pool_shrinks_for_a_declared_build_only_as_its_jobs_give_way() {
    let mut play = Play::new("cpu:4 mem:2");
    let id = play.world.nix("wide", "");
    play.recall(id, &[(450, 100)]);
    play.start(id, &[(450, 100); 4]);
    (0..80).for_each(|_| play.pass());
    let declared = play.world.run("declared", "mem:1");
    assert!(play.world.is_running(declared) && play.bytes_of(id) > GIB);
    while !play.processes.is_empty() {
        assert!(play.world.host_target.pool.unwrap().memory_bytes > Some(play.bytes_of(id)));
        play.pass();
    }
    assert_eq!(play.world.host_target.pool.unwrap().memory_bytes, Some(GIB));
}
