//! When each build will start and end. It is for people to read, and nothing is decided by it.
//!
//! A build's last duration says little on its own, since it depends on what runs beside it. So the
//! line is played forward: running builds share the cores, and each end lets in what then fits.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use super::allowances::fits_beside;
use super::pressure::CoreUse;
use super::{BACKFILL_DEPTH, Id, Scheduler, Ticket};
use crate::feature::{Amounts, CPU, MEM};

/// The loop waits while a timetable is made. So the end of a very long line is left without times.
const MOST_STEPS: usize = 200_000;

/// What a build has still to do.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    pub cpu_seconds: f64,
    /// The most that it can keep busy. It is above zero.
    pub cores: f64,
    /// False for a guess about a build that has no history.
    pub is_known: bool,
}

/// Its times are on the scheduler's clock. One that would rest mostly on guesses is left out.
#[derive(Debug, Default)]
pub struct Timetable {
    pub starts: BTreeMap<Id, Duration>,
    pub ends: BTreeMap<Id, Duration>,
    /// Absent too if some build cannot start.
    pub last_end: Option<Duration>,
}

struct Runner<'a> {
    id: Id,
    ticket: &'a Ticket,
    held: Amounts,
    work: Work,
    /// The cores that it has until the next end.
    share: f64,
    is_foreseen: bool,
}

struct Rehearsal<'a> {
    works: &'a BTreeMap<Id, Work>,
    /// With the room for jobs, which depends on who runs.
    free: Amounts,
    idle_cores: CoreUse,
    running: Vec<Runner<'a>>,
    line: VecDeque<(Id, &'a Ticket, Amounts)>,
    now: Duration,
    /// How many more known builds than unknown ones have ended.
    confidence: i64,
    /// How often a build has been looked at.
    steps: usize,
    table: Timetable,
}

impl Scheduler {
    /// A grant that has no work, such as a lease or a paused build, is taken to last for ever.
    pub(crate) fn timetable(&self, works: &BTreeMap<Id, Work>, now: Duration) -> Timetable {
        let (capacity, mut running) = (self.capacity(), Vec::<Runner<'_>>::new());
        let mut free = capacity.clone();
        for (id, grant) in self.grants() {
            let mut held = grant.held.clone();
            held.set(MEM, grant.charged(MEM));
            free.subtract(&held);
            running.extend(works.get(&id).map(|work| Runner::new(id, &grant.ticket, held, *work)));
        }
        let may_start = |(_, it): &(Id, &Ticket)| !self.offered.drained && !it.is_paused;
        let line = self.queue.in_order().filter(may_start).map(|(id, it)| (id, it, it.base()));
        let line: VecDeque<_> = line.filter(|(.., base)| base.fits_in(&capacity)).collect();
        let is_whole = line.len() == self.queue.len();
        let cores = self.offered_cpu().unwrap_or(self.offered.cores.len() as u64).max(1);
        let (idle_cores, table) = (self.ladder.core_use(cores), Timetable::default());
        let rehearsal = Rehearsal {
            works,
            free,
            idle_cores,
            running,
            line,
            now,
            confidence: 0,
            steps: 0,
            table,
        };
        let table = rehearsal.play(&capacity);
        Timetable { last_end: table.last_end.filter(|_| is_whole), ..table }
    }
}

impl<'a> Runner<'a> {
    fn new(id: Id, ticket: &'a Ticket, held: Amounts, work: Work) -> Self {
        Self { id, ticket, held, work, share: 0.0, is_foreseen: work.is_known }
    }

    fn count_in(&self, cores: &mut CoreUse) {
        let own = self.ticket.needs.base.amount(CPU).unwrap_or(1);
        cores.add(own as f64, self.work.cores, self.held.get(MEM));
    }

    /// As in `jobs::order`, a build with more to do gets more.
    fn weight(&self) -> f64 {
        self.work.cpu_seconds.max(1.0).sqrt()
    }

    fn seconds_left(&self) -> f64 {
        self.work.cpu_seconds / self.share
    }
}

impl Rehearsal<'_> {
    /// Those that wait do so for a reason, so nothing starts before the first end.
    fn play(mut self, capacity: &Amounts) -> Timetable {
        while self.steps < MOST_STEPS && self.end_next().is_some() {
            self.admit(capacity);
        }
        let is_foreseen = self.line.is_empty()
            && self.running.is_empty()
            && self.confidence >= 0
            && !self.table.ends.is_empty();
        Timetable { last_end: is_foreseen.then_some(self.now), ..self.table }
    }

    fn end_next(&mut self) -> Option<()> {
        self.share_cores();
        self.steps += self.running.len();
        let times = self.running.iter().map(Runner::seconds_left).enumerate();
        let (first, seconds) = times.min_by(|one, other| one.1.total_cmp(&other.1))?;
        self.now = self.now.checked_add(Duration::try_from_secs_f64(seconds).ok()?)?;
        for Runner { work, share, .. } in &mut self.running {
            work.cpu_seconds = (work.cpu_seconds - *share * seconds).max(0.0);
        }
        let ended = self.running.swap_remove(first);
        self.free.add(&ended.held.only(|name| self.free.stated(name).is_some()));
        self.confidence += if ended.work.is_known { 1 } else { -1 };
        self.table.ends.extend(ended.is_foreseen.then_some((ended.id, self.now)));
        Some(())
    }

    /// What a narrow build cannot use goes to the wider ones.
    fn share_cores(&mut self) {
        let appetite = |it: &Runner<'_>| it.work.cores / it.weight();
        self.running.sort_by(|one, other| appetite(one).total_cmp(&appetite(other)));
        let mut cores = self.idle_cores.cores_for_builds();
        let mut weights: f64 = self.running.iter().map(Runner::weight).sum();
        let mut sharers: BTreeMap<&String, f64> = BTreeMap::new();
        for whose in self.running.iter().flat_map(|it| it.ticket.allowances.keys()) {
            *sharers.entry(whose).or_default() += 1.0;
        }
        for runner in &mut self.running {
            let limits = runner.ticket.allowances.iter();
            let limits = limits.filter(|_| runner.ticket.needs.base.amount(CPU).is_none());
            let parts = limits
                .filter_map(|(whose, most)| Some(most.stated(CPU)? as f64 / sharers.get(whose)?));
            let most = parts.fold(runner.work.cores, f64::min);
            runner.share = most.min(cores * runner.weight() / weights);
            (cores, weights) = (cores - runner.share, weights - runner.weight());
        }
    }

    /// A build passes a waiter only if it takes nothing that the waiter lacks.
    fn admit(&mut self, capacity: &Amounts) {
        let mut cores = self.idle_cores;
        self.running.iter().for_each(|runner| runner.count_in(&mut cores));
        let (mut lacking, mut place) = (BTreeSet::<String>::new(), 0);
        while let Some((id, ticket, base)) =
            self.line.get(place).filter(|_| place < BACKFILL_DEPTH && self.steps < MOST_STEPS)
        {
            let wants_core = ticket.is_pooled() && ticket.needs.base.amount(CPU).is_none();
            lacking.extend((wants_core && cores.is_full()).then(|| MEM.to_owned()));
            let is_passable = lacking.iter().all(|name| base.stated(name).is_none());
            self.steps += if is_passable { self.running.len().max(1) } else { 1 };
            if !is_passable || !fits_beside(ticket, self.running.iter().map(|it| it.ticket)) {
                place += 1;
                continue;
            }
            let short = self.shortages(ticket, base, capacity);
            if !short.is_empty() {
                lacking.extend(short);
                place += 1;
                continue;
            }
            self.free.subtract(base);
            let is_foreseen = self.confidence >= 0;
            self.table.starts.extend(is_foreseen.then_some((*id, self.now)));
            if let Some(work) = self.works.get(id) {
                let mut runner = Runner::new(*id, ticket, base.clone(), *work);
                runner.is_foreseen &= is_foreseen;
                runner.count_in(&mut cores);
                self.running.push(runner);
            }
            self.line.remove(place);
        }
    }

    /// Jobs take turns, so the pool needs room for only the largest.
    fn shortages(&self, ticket: &Ticket, base: &Amounts, capacity: &Amounts) -> Vec<String> {
        let largest_jobs = self.running.iter().map(|it| it.ticket.largest_job());
        let largest_job = largest_jobs.fold(ticket.largest_job(), u64::max);
        let mut wanted = base.clone();
        if base.stated(MEM).is_some() {
            wanted.set(MEM, base.get(MEM) + largest_job);
        }
        wanted.clamp_to(capacity);
        wanted.exceeding(&self.free).map(str::to_owned).collect()
    }
}
