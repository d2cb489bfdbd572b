//! One builder as a dispatcher knows it, and what follows from that. No I/O.

use std::cmp::Reverse;

use anyhow::{Result, ensure};
use governor::config::{Config, MAX_SPEED};
use governor::feature::{CPU, MAX_WORDS, MEM, is_valid_name, spell_rounded};
use governor::text::label;
use governor::{HostView, Verdict};

use super::address::Address;
use super::menu::Totals;
use super::{Machine, Menu};

/// Nix and Guix open a lock file for each.
const MAX_JOBS: u32 = 1024;

#[derive(Clone, Debug, PartialEq)]
pub struct Builder {
    pub machine: Machine,
    /// Absent for a store that is not reached by ssh, and so not followed.
    pub address: Option<Address>,
    /// It stays as it was while the agent is silent.
    pub menu: Menu,
    pub(super) totals: Option<Totals>,
    /// What its agent last said, or why that is not known.
    pub view: Result<HostView, String>,
}

impl Builder {
    pub fn new(machine: Machine) -> Result<Self> {
        let address = Address::of(&machine)?;
        let state =
            if address.is_some() { "connecting" } else { "not followed: it is no ssh store" };
        Ok(Self {
            menu: Menu::written(&machine.supported, &Config::default().groups)?,
            machine,
            address,
            totals: None,
            view: Err(state.to_owned()),
        })
    }

    pub(super) fn learn_totals(&mut self, totals: Totals) -> Result<()> {
        if self.totals.as_ref() != Some(&totals) {
            self.menu = Menu::agreed(&self.machine.supported, &totals)?;
            self.totals = Some(totals);
        }
        Ok(())
    }

    /// A view with impossible values is refused, and changes nothing.
    pub fn update(&mut self, mut view: HostView) -> Result<()> {
        check_view(&view)?;
        self.learn_totals(Totals { offer: view.offer.clone(), groups: view.groups.clone() })?;
        view.remaining.clamp_to(&view.capacity);
        view.reason = label(&view.reason);
        self.view = Ok(view);
        Ok(())
    }

    pub fn speed(&self) -> f64 {
        self.machine.speed.or(self.view.as_ref().ok().map(|view| view.speed)).unwrap_or(1.0)
    }

    /// The line's max jobs, or else one for each core.
    pub fn most_jobs(&self) -> u32 {
        let cores = self.menu.offer.amount(CPU).map(|cores| cores.clamp(1, MAX_JOBS.into()) as u32);
        self.machine.max_jobs.or(cores).unwrap_or(1).min(MAX_JOBS)
    }

    /// For a dispatcher that only counts: the jobs that run, and those that there is room for.
    /// It is 0 when there is no room, since the dispatcher may not know of those that run.
    pub fn jobs(&self) -> u32 {
        let Some(view) = self.view.as_ref().ok().filter(|view| view.accepting) else { return 0 };
        let most = self.most_jobs();
        match (f64::from(most) * share_left(view)).ceil() as u32 {
            0 => 0,
            room => view.running.saturating_add(room).min(most),
        }
    }

    /// Its speed, halved when it is wholly busy. Tenths keep noise in the load from deciding.
    pub fn score(&self) -> f64 {
        let Ok(view) = &self.view else { return 0.0 };
        let jobs = f64::from(view.running) / f64::from(self.most_jobs().max(1));
        let busy = view.load.max(jobs).max(1.0 - share_left(view)).min(1.0);
        self.speed() / (1.0 + (busy * 10.0).floor() / 10.0)
    }

    /// `sent` counts our own jobs there, of which the agent may not have told us yet.
    pub fn fit(&self, features: &[String], sent: u32) -> Verdict {
        let needs = self.menu.needs_of(features);
        let view = match (&self.view, &needs) {
            (_, None) if self.totals.is_some() => return Verdict::Never(String::new()),
            _ if self.most_jobs() == 0 => return Verdict::Later("its max jobs is 0".to_owned()),
            (Err(problem), _) => return Verdict::Later(problem.clone()),
            (Ok(view), _) => view,
        };
        let wanted = needs.unwrap_or_default().base.counted();
        let jobs = view.running.max(sent);
        let left = |name: &str| spell_rounded(name, view.remaining.get(name));
        match wanted.exceeding(&view.remaining).next() {
            _ if !view.accepting => Verdict::Later(view.reason.clone()),
            Some(name) => Verdict::Later(format!("only {name}:{} is free", left(name))),
            None if jobs >= self.most_jobs() => Verdict::Later(format!("it has its {jobs} jobs")),
            None => Verdict::Now,
        }
    }

    /// Whether a build may join its line, of which `tolerance` is the longest that will do. Load
    /// is ignored, or a host that others keep busy would never serve it.
    pub fn may_queue(&self, features: &[String], tolerance: u32) -> bool {
        let (Ok(view), Some(needs)) = (&self.view, self.menu.needs_of(features)) else {
            return false;
        };
        !view.drained
            && self.most_jobs() > 0
            && view.free_disk >= view.minimum_free_disk
            && view.waiting < tolerance
            && needs.peak().fits_in(&view.capacity)
    }

    /// The better first. Of two equals the plainer and smaller wins, which keeps the other free
    /// for what only it can build.
    pub fn rank(&self) -> impl Ord + use<> {
        let left = self.view.as_ref().ok().map(|view| &view.remaining);
        let size = left.map(|left| (left.iter().count(), left.get(MEM), left.get(CPU)));
        // A score is never negative, so its bits are in its own order.
        (Reverse(self.score().to_bits()), size)
    }
}

fn check_view(view: &HostView) -> Result<()> {
    let is_share = |number: &f64| (0.0..=1.0).contains(number);
    let mut shares = view.pressure.values().chain(&view.overload_threshold).chain([&view.load]);
    let counted = view.capacity.iter().chain(view.remaining.iter()).map(|(name, _)| name);
    let others = view.pressure.keys().chain(&view.features).map(String::as_str);
    let names: Vec<&str> = counted.chain(others).collect();
    let is_possible = shares.all(is_share) && view.speed > 0.0 && view.speed <= MAX_SPEED;
    ensure!(is_possible, "its agent reports an impossible load, pressure or speed");
    let are_valid = names.len() <= 4 * MAX_WORDS && names.into_iter().all(is_valid_name);
    ensure!(are_valid, "its agent reports features that cannot be read");
    Ok(())
}

/// Of `cpu` and `mem`, whichever has less left.
fn share_left(view: &HostView) -> f64 {
    let share = |name: &str| {
        let capacity = view.capacity.stated(name)?;
        Some(view.remaining.get(name) as f64 / capacity.max(1) as f64)
    };
    [CPU, MEM].into_iter().filter_map(share).fold(1.0, f64::min)
}

#[cfg(test)]
impl Builder {
    /// With one job, if anything is held.
    pub(super) fn of(entry: &str, offer: &str, held: &str) -> Self {
        use governor::feature::{Needs, Offer};
        let capacity = Offer::of(offer).counted();
        let mut remaining = capacity.clone();
        remaining.subtract(&Needs::of(held).base.counted());
        let mut builder = Self::new(Machine::parse(entry).unwrap()).unwrap();
        let view = HostView {
            capacity,
            remaining,
            offer: Needs::of(offer).words(),
            groups: vec!["test".to_owned()],
            running: (!held.is_empty()).into(),
            speed: 1.0,
            accepting: true,
            ..HostView::default()
        };
        builder.update(view).unwrap();
        builder
    }

    pub(super) fn with(mut self, change: impl FnOnce(&mut HostView)) -> Self {
        change(self.view.as_mut().unwrap());
        self
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn fit(builder: &Builder, features: &str) -> Verdict {
        builder.fit(&[features.to_owned()], 0)
    }

    #[test]
    fn a_group_must_be_offered_but_need_not_be_free() {
        let builder = Builder::of("a", "cpu:4 mem:8 gpu:1", "mem:6 gpu:1");
        assert_eq!(fit(&builder, "mem:2 test.gpu:1 big-parallel"), Verdict::Now);
        assert_eq!(fit(&builder, "mem:3"), Verdict::Later("only mem:2 is free".to_owned()));
        assert_eq!(fit(&builder, "mem:9"), Verdict::Never(String::new()));
        assert_eq!(fit(&builder, "test.gpu:2"), Verdict::Never(String::new()));
        assert_eq!(builder.fit(&[], 4), Verdict::Later("it has its 4 jobs".to_owned()));
    }

    #[test]
    fn speed_and_load_decide_and_then_the_closer_fit() {
        let mut builders = [
            Builder::of("busy", "cpu:4 mem:4", "").with(|view| view.load = 0.7),
            Builder::of("gpu", "cpu:4 mem:4 gpu:1", ""),
            Builder::of("large", "cpu:4 mem:64", ""),
            Builder::of("small", "cpu:4 mem:4", "").with(|view| view.load = 0.04),
            Builder::of("fast - - - 3", "cpu:4 mem:4", "mem:2"),
        ];
        builders.sort_by_key(Builder::rank);
        assert_eq!(builders.map(|it| it.machine.uri), ["fast", "small", "large", "gpu", "busy"]);
    }

    #[test]
    fn nonsense_is_not_believed() {
        let good = Builder::of("a", "cpu:4", "");
        let changes: [fn(&mut HostView); 4] = [
            |view| view.load = f64::NAN,
            |view| view.speed = f64::INFINITY,
            |view| view.capacity.set("a\x1b[2J", 1),
            |view| view.groups.push("a b".to_owned()),
        ];
        for change in changes {
            let mut builder = good.clone();
            assert!(builder.update(good.clone().with(change).view.unwrap()).is_err());
            assert_eq!(builder, good);
        }
    }

    #[test]
    fn only_an_overdue_build_joins_a_line_and_never_a_drained_hosts() {
        let full = Builder::of("a", "cpu:4 mem:8", "mem:8").with(|view| view.waiting = 1);
        let wish = ["mem:8".to_owned()];
        assert_eq!(
            [0, 1, 2].map(|tolerance| full.may_queue(&wish, tolerance)),
            [false, false, true]
        );
        assert!(!full.with(|view| view.drained = true).may_queue(&wish, 9));
    }

    proptest! {
        #![proptest_config(governor::seeded(256))]

        #[test]
        fn jobs_fall_as_memory_is_taken_and_reach_zero_with_it(cores in 1..200u32, memory in 2..64u32, held in 1..64u32) {
            let jobs = |held: u32| Builder::of("a", &format!("cpu:{cores} mem:{memory}"), &format!("mem:{held}")).jobs();
            prop_assert!(jobs(held + 1) <= jobs(held) && jobs(held) <= cores);
            prop_assert_eq!(jobs(held) == 0, held >= memory);
        }
    }
}
