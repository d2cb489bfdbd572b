//! One builder as a dispatcher knows it, and what follows from that. No I/O.

use anyhow::{Result, ensure};
use governor::config::{Config, MAX_SPEED};
use governor::feature::{CPU, MAX_WORDS, is_valid_name};
use governor::health::describe_stopped;
use governor::text::label;
use governor::{HostView, Verdict};

use super::address::Address;
use super::menu::Totals;
use super::{Machine, Menu};
use crate::daemon::{Daemon, NIX};

/// Nix and Guix open a lock file for each job slot.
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

    /// A view with impossible values is refused, and changes nothing. With no `of_nix`, the features
    /// that its daemon had stay.
    pub fn update(&mut self, mut view: HostView, of_nix: Option<Vec<String>>) -> Result<()> {
        check_view(&view)?;
        let of_nix =
            of_nix.or_else(|| Some(self.totals.as_ref()?.of_nix.clone())).unwrap_or_default();
        self.learn_totals(Totals {
            offer: view.offer.clone(),
            groups: view.groups.clone(),
            of_nix,
        })?;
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

    /// What its agent last said, if it can take work for this daemon at all.
    pub fn view_for(&self, daemon: &Daemon) -> Result<&HostView, String> {
        let view = self.view.as_ref().map_err(String::clone)?;
        let is_stopped = view.stopped_daemons.iter().any(|name| name == daemon.name);
        if is_stopped { Err(describe_stopped(daemon.name)) } else { Ok(view) }
    }

    pub fn state(&self) -> String {
        match &self.view {
            Err(problem) => problem.clone(),
            Ok(view) if !view.accepting => view.reason.clone(),
            Ok(view) => match view.stopped_daemons.first() {
                Some(daemon) => format!("accepting, but {}", describe_stopped(daemon)),
                None => "accepting".to_owned(),
            },
        }
    }

    /// For a dispatcher that only counts: the jobs that run, and those that there is room for.
    /// It is 0 when there is no room, since the dispatcher may not know of those that run.
    pub fn jobs(&self) -> u32 {
        let Some(view) = self.view.as_ref().ok().filter(|view| view.accepting) else { return 0 };
        let most = self.most_jobs();
        match (f64::from(most) * view.share_left()).ceil() as u32 {
            0 => 0,
            room => view.running.saturating_add(room).min(most),
        }
    }

    pub fn score(&self) -> f64 {
        self.view.as_ref().map_or(0.0, |view| view.score(self.speed(), self.most_jobs()))
    }

    pub fn rate(&self) -> f64 {
        self.view.as_ref().map_or(1.0, |view| view.rate(self.speed()))
    }

    /// For a Nix derivation. `sent` counts our own jobs there.
    pub fn fit(&self, features: &[String], sent: u32) -> Verdict {
        let needs = self.menu.needs_of(features);
        let view = match (self.view_for(&NIX), &needs) {
            (_, None) if self.totals.is_some() => return Verdict::Never(String::new()),
            _ if self.most_jobs() == 0 => return Verdict::Later("its max jobs is 0".to_owned()),
            (Err(problem), _) => return Verdict::Later(problem),
            (Ok(view), _) => view,
        };
        let wanted = needs.unwrap_or_default().base.counted();
        view.lack_of_room(&wanted, self.most_jobs(), sent).map_or(Verdict::Now, Verdict::Later)
    }

    /// Load is ignored, or a host that others keep busy would never serve the build.
    pub fn may_queue(&self, features: &[String]) -> bool {
        let (Ok(view), Some(needs)) = (self.view_for(&NIX), self.menu.needs_of(features)) else {
            return false;
        };
        !(view.drained || view.paused)
            && self.most_jobs() > 0
            && view.free_disk >= view.minimum_free_disk
            && needs.peak().fits_in(&view.capacity)
    }
}

fn check_view(view: &HostView) -> Result<()> {
    let is_share = |number: &f64| (0.0..=1.0).contains(number);
    let mut shares = view.pressure.values().chain(&view.overload_threshold).chain([&view.load]);
    let counted = view.capacity.iter().chain(view.remaining.iter()).map(|(name, _)| name);
    let others =
        view.pressure.keys().chain(&view.features).chain(&view.stopped_daemons).map(String::as_str);
    let names: Vec<&str> = counted.chain(others).collect();
    let is_possible = shares.all(is_share) && view.speed > 0.0 && view.speed <= MAX_SPEED;
    ensure!(is_possible, "its agent reports an impossible load, pressure or speed");
    let are_valid = names.len() <= 4 * MAX_WORDS && names.into_iter().all(is_valid_name);
    ensure!(are_valid, "its agent reports features that cannot be read");
    Ok(())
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
        builder.update(view, None).unwrap();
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
            assert!(builder.update(good.clone().with(change).view.unwrap(), None).is_err());
            assert_eq!(builder, good);
        }
    }

    #[test]
    fn only_an_overdue_build_joins_a_line_and_never_a_drained_hosts() {
        let full = Builder::of("a", "cpu:4 mem:8", "mem:8").with(|view| view.waiting = 1);
        let wish = ["mem:8".to_owned()];
        assert!(full.may_queue(&wish));
        assert!(!full.with(|view| view.drained = true).may_queue(&wish));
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
