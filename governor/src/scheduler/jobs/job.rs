//! One job: what is known of it, and what is expected of it.

use std::time::Duration;

use crate::feature::{GIB, MIB};
use crate::history::{JobHistory, Shape, Usual};
use crate::tool::Call;
use crate::{Id, ProcessIdentity};

/// A job that has had less CPU time than this may yet turn out to be tiny.
const YOUTH: Duration = Duration::from_millis(100);
/// A job that is no larger or longer than this is probably a configure script's, and is not held.
const TINY: Shape = Shape { peak_bytes: 32 * MIB, half_way_bytes: 0, cpu_ms: 60 };
/// The most that one source file is expected to take. WebKitGTK's largest take 3 GiB.
const LARGEST_COMPILE: u64 = 3 * GIB;
/// What any job may grow by before it is read again.
const LEAST_STEP: u64 = 12 * MIB;
/// How long a job gets to page out, and how long one that could not be held is left alone.
const RESPITE: Duration = Duration::from_secs(1);

/// A job, as it is first seen.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Birth {
    pub process: ProcessIdentity,
    pub call: Call,
    /// The job that has started it, and waits for it.
    pub parent: Option<u32>,
    /// A test may be timing it.
    pub has_deadline: bool,
    pub can_repeat: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct JobReading {
    /// What its end would free.
    pub bytes: u64,
    pub cpu_time: Duration,
    pub is_asleep: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobGoal {
    Run,
    Hold,
    /// It is held, with its memory in swap.
    PageOut,
    /// It begins again, and is held there.
    Rewind,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum State {
    /// Nothing has been decided, so it runs.
    #[default]
    Newborn,
    Running,
    Held {
        since: Duration,
        /// When it was told to page out, and its size then.
        paging_out: Option<(Duration, u64)>,
    },
    Rewinding {
        since: Duration,
    },
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Job {
    pub build: Id,
    pub birth: Birth,
    pub state: State,
    /// It is left alone until then.
    pub can_be_held_from: Duration,
    /// It has been given its turn, and has not been rewound since.
    pub was_started: bool,
    /// When it first had its turn, and no room.
    pub passed_over: Option<Duration>,
    pub reading: JobReading,
    pub expected: Shape,
    /// Whether that comes from this very call, and is not a guess.
    pub is_known: bool,
    /// All that is known of it is how far it had come when it was rewound.
    is_cut_short: bool,
    /// It was rewound though no other job was in its way, so it must wait for this much room.
    pub least_room: u64,
    pub was_cornered: bool,
    /// The cores that it kept busy between the last two readings.
    pub cores: f64,
    growth: u64,
    read_at: Duration,
    peak_bytes: u64,
    /// The CPU time that rewinding has thrown away.
    lost: Duration,
    /// Its sizes, each after a quarter more CPU time than the last.
    curve: Vec<(Duration, u64)>,
}

impl Job {
    pub fn new(build: Id, birth: Birth, now: Duration) -> Self {
        Self { build, birth, cores: 1.0, read_at: now, ..Self::default() }
    }

    pub fn pid(&self) -> u32 {
        self.birth.process.pid
    }

    pub fn expect(&mut self, of_build: &JobHistory, on_host: &Usual) {
        let (call, known) = (&self.birth.call, of_build.known(&self.birth.call));
        self.expected = known.unwrap_or_else(|| of_build.guess(call, on_host));
        self.is_known = known.is_some();
    }

    pub fn read(&mut self, reading: JobReading, now: Duration) {
        let (before, then) = (std::mem::replace(&mut self.reading, reading), self.read_at);
        if self.runs() && now > then {
            self.cores =
                reading.cpu_time.saturating_sub(before.cpu_time).div_duration_f64(now - then);
            self.growth = reading.bytes.saturating_sub(before.bytes).max(self.growth / 2);
        }
        (self.read_at, self.peak_bytes) = (now, self.peak_bytes.max(reading.bytes));
        if self.curve.last().is_none_or(|(time, _)| self.progress() > *time + *time / 4) {
            self.curve.push((self.progress(), reading.bytes));
        }
    }

    /// Moves it to the state for `goal`. Returns whether the holder must be told.
    pub fn follow(&mut self, goal: JobGoal, is_cornered: bool, now: Duration) -> bool {
        let since = self.held_since().unwrap_or(now);
        let next = match (self.state, goal) {
            (State::Rewinding { .. }, _) | (State::Held { .. }, JobGoal::Hold) => return false,
            (_, JobGoal::Run) => State::Running,
            (_, JobGoal::Rewind) => State::Rewinding { since },
            (State::Held { paging_out: Some(_), .. }, _) => return false,
            (_, held) => {
                let paging_out = (held == JobGoal::PageOut).then_some((now, self.reading.bytes));
                State::Held { since, paging_out }
            }
        };
        if is_cornered && goal == JobGoal::Rewind {
            self.least_room = self.reading.bytes + self.reading.bytes / 8 + self.step();
        }
        self.was_cornered |= is_cornered && goal == JobGoal::Run;
        self.was_started |= next == State::Running;
        let before = std::mem::replace(&mut self.state, next);
        before != next && (before, next) != (State::Newborn, State::Running)
    }

    /// `cpu_time` is what it had had when it began again. Nothing means that it could not.
    pub fn end_rewind(&mut self, cpu_time: Option<Duration>) {
        let State::Rewinding { since } = self.state else { return };
        self.state = State::Held { since, paging_out: None };
        let Some(cpu_time) = cpu_time else {
            (self.birth.can_repeat, self.least_room) = (false, 0);
            return;
        };
        if self.has_begun() {
            self.is_cut_short = !self.is_foreseen();
            let cpu_ms = self.expected.cpu_ms.max(self.progress().as_millis() as u64);
            self.expected = Shape { peak_bytes: self.expected_peak(), cpu_ms, ..self.expected };
            self.is_known = true;
        }
        (self.lost, self.reading) = (cpu_time, JobReading { cpu_time, ..JobReading::default() });
        (self.was_started, self.passed_over, self.curve) = (false, None, Vec::new());
    }

    /// It has a child, a tracer or a signal, and so runs. That may pass.
    pub fn escape(&mut self, now: Duration) {
        (self.state, self.was_started, self.least_room) = (State::Running, true, 0);
        self.can_be_held_from = self.can_be_held_from.max(now + RESPITE);
    }

    pub fn can_be_held(&self, now: Duration) -> bool {
        now >= self.can_be_held_from
    }

    /// Whether it was told to page out, and has had the time to do so.
    pub fn has_paged_out(&self, now: Duration) -> bool {
        matches!(self.state, State::Held { paging_out: Some((at, _)), .. } if now >= at + RESPITE)
    }

    /// Swap may be full, or forbidden to its cgroup.
    pub fn has_failed_to_page_out(&self, now: Duration) -> bool {
        let State::Held { paging_out: Some((_, had)), .. } = self.state else { return false };
        self.has_paged_out(now) && self.reading.bytes + MIB > had
    }

    pub fn runs(&self) -> bool {
        matches!(self.state, State::Newborn | State::Running)
    }

    pub fn held_since(&self) -> Option<Duration> {
        match self.state {
            State::Held { since, .. } | State::Rewinding { since } => Some(since),
            _ => None,
        }
    }

    /// The CPU time that a rewind would throw away.
    pub fn progress(&self) -> Duration {
        self.reading.cpu_time.saturating_sub(self.lost)
    }

    pub fn has_begun(&self) -> bool {
        self.progress() >= YOUTH
    }

    pub fn is_overdue(&self, now: Duration) -> bool {
        self.passed_over.is_some_and(|since| now >= since + super::PATIENCE)
    }

    pub fn is_tiny(&self) -> bool {
        let is_small = self.expected_peak() <= TINY.peak_bytes;
        self.is_known && is_small && self.expected.cpu_ms <= TINY.cpu_ms && !self.has_begun()
    }

    /// One that has passed what was expected, or was only guessed at, is taken to go on growing.
    pub fn expected_peak(&self) -> u64 {
        let margin = self.expected.peak_bytes + self.expected.peak_bytes / 32;
        let is_unforeseen = !self.is_known || self.peak_bytes > margin;
        margin.max(self.peak_bytes + if is_unforeseen { self.peak_bytes / 4 } else { 0 })
    }

    /// The memory that it must be able to get, in a room of this size. An unknown job gets a margin
    /// even if it can be rewound, because one printed warning rules a rewind out.
    pub fn most_needed(&self, room: u64) -> u64 {
        let peak = self.expected_peak();
        match (self.is_foreseen(), self.birth.can_repeat) {
            (true, _) => peak,
            (false, true) => peak.max(LARGEST_COMPILE.min(room / 2)),
            (false, false) => (3 * peak).max(room / 2),
        }
    }

    fn is_foreseen(&self) -> bool {
        self.is_known && !self.is_cut_short && self.peak_bytes <= 2 * self.expected.peak_bytes
    }

    /// The CPU time that it is expected to need still.
    pub fn time_left(&self) -> Duration {
        Duration::from_millis(self.expected.cpu_ms).saturating_sub(self.progress())
    }

    /// Its expected size when it has had this much more CPU time.
    pub fn bytes_after(&self, time: Duration) -> u64 {
        if time >= self.time_left() {
            return self.expected_peak();
        }
        let curve = self.expected.bytes_after((self.progress() + time).as_millis() as u64);
        curve.max(self.reading.bytes)
    }

    /// What it could grow by before it can be stopped.
    pub fn step(&self) -> u64 {
        let left = self.expected_peak().saturating_sub(self.reading.bytes);
        LEAST_STEP.max(self.growth * 2).min(if self.is_known { left.max(MIB) } else { u64::MAX })
    }

    /// What it has used.
    pub fn shape(&self) -> Shape {
        let later = self.curve.iter().find(|(time, _)| *time >= self.progress() / 2);
        let half_way_bytes = later.map_or(self.peak_bytes, |(_, bytes)| *bytes);
        let cpu_ms = self.progress().as_millis() as u64;
        Shape { peak_bytes: self.peak_bytes, half_way_bytes, cpu_ms }
    }
}
