//! Random histories, checked against books that the test keeps for itself from the actions.

use std::collections::{BTreeSet, VecDeque};

use proptest::prelude::*;

use super::*;
use crate::feature::GIB;

const OFFER: &str = "cpu:4 mem:8 gpu:2 licence:3 kvm";

/// A build that enters and leaves each of its groups in turn, and then ends.
#[derive(Debug)]
struct Build {
    needs: Needs,
    admitted: bool,
    inside: BTreeSet<String>,
    at_the_door: bool,
    script: VecDeque<(bool, String)>,
    /// It cannot end while a child of its own is there.
    parent: Option<Id>,
}

struct World {
    scheduler: Scheduler,
    builds: BTreeMap<Id, Build>,
    next_id: Id,
    /// Which running builds may take a step; the oldest goes first.
    turns: VecDeque<Id>,
}

impl World {
    fn new() -> Self {
        Self {
            scheduler: Scheduler::new(capacity(OFFER)),
            builds: BTreeMap::new(),
            next_id: 0,
            turns: VecDeque::new(),
        }
    }

    fn now(&self) -> Duration {
        Duration::from_secs(10 * self.next_id)
    }

    fn submit(&mut self, list: &str, nested_groups: bool) -> Id {
        self.submit_from(None, list, nested_groups)
    }

    fn beget(&mut self, pick: usize, list: &str) {
        if let Some(&parent) = self.turns.get(pick % self.turns.len().max(1)) {
            self.submit_from(Some(parent), list, false);
        }
    }

    fn submit_from(&mut self, parent: Option<Id>, list: &str, nested_groups: bool) -> Id {
        self.next_id += 1;
        self.send(Event::TimePassed);
        let id = self.next_id;
        // Three users, two priorities, and a history for every other build.
        let history = [sample(id * 397 % 9000, id * 131 % 5000)];
        let applicant = Applicant {
            user: (id % 3) as u32,
            priority: i32::from(id % 7 == 0),
            arrived: self.now(),
            history: &history[..id as usize % 2],
        };
        let mut request = Request { parent, ..self.scheduler.size(Needs::of(list), applicant) };
        // Two in five come from a daemon that has limits of its own.
        if id % 5 < 2 {
            request.shared_limits.insert("daemon".into(), Offer::of("cpu:2 mem:3").counted());
        }
        let mut script: Vec<_> = request
            .needs
            .groups
            .keys()
            .flat_map(|group| [(true, group.clone()), (false, group.clone())])
            .collect();
        if nested_groups {
            script.sort_by_key(|(entering, _)| !entering);
        }
        let forecast = self.scheduler.forecast(request.clone());
        let build = Build {
            needs: request.needs.clone(),
            admitted: false,
            inside: BTreeSet::new(),
            at_the_door: false,
            script: script.into(),
            parent,
        };
        self.builds.insert(id, build);
        self.send(Event::Submitted { id, request });
        if parent.is_none() {
            let admitted = self.builds.get(&id).map(|build| build.admitted);
            assert_eq!(forecast.ok().map(|wait| wait.is_none()), admitted, "forecast");
        }
        id
    }

    fn end(&mut self, id: Id) {
        self.builds.remove(&id);
        self.turns.retain(|other| *other != id);
        self.send(Event::Ended(id));
    }

    /// Lets one running build take its next step. False if none can.
    fn step(&mut self, pick: usize) -> bool {
        let is_childless = |id: &Id| self.builds.values().all(|build| build.parent != Some(*id));
        // It may enter a group meanwhile, but stays inside.
        let is_free = |id: &Id| {
            is_childless(id) || self.builds[id].script.front().is_some_and(|(enters, _)| *enters)
        };
        let free = Vec::from_iter(self.turns.iter().copied().filter(is_free));
        let Some(&id) = free.get(pick % free.len().max(1)) else { return false };
        self.turns.retain(|other| *other != id);
        let build = self.builds.get_mut(&id).unwrap();
        match build.script.pop_front() {
            Some((true, group)) => {
                build.at_the_door = true;
                self.send(Event::Entering { id, group });
            }
            Some((false, group)) => {
                build.inside.remove(&group);
                self.turns.push_back(id);
                self.send(Event::Left { id, group });
            }
            None => self.end(id),
        }
        true
    }

    fn send(&mut self, event: Event) {
        for action in self.scheduler.handle(event, self.now()) {
            let id = match action {
                Action::Refuse { id, .. } => {
                    assert!(
                        Offer::of(OFFER).check(&self.builds.remove(&id).unwrap().needs).is_err()
                    );
                    continue;
                }
                Action::Strand(id) => {
                    assert!(self.builds.remove(&id).unwrap().parent.is_some());
                    continue;
                }
                Action::Admit(id) => {
                    assert!(!std::mem::replace(
                        &mut self.builds.get_mut(&id).unwrap().admitted,
                        true
                    ));
                    id
                }
                Action::Enter { id, group } => {
                    self.builds.get_mut(&id).unwrap().inside.insert(group);
                    id
                }
                Action::Bar { id, why: Barred::TooLarge, .. } => {
                    assert!(!self.builds[&id].inside.is_empty(), "one group alone always fits");
                    id
                }
                other => panic!("unexpected {other:?}"),
            };
            self.builds.get_mut(&id).unwrap().at_the_door = false;
            self.turns.push_back(id);
        }
        self.check();
    }

    fn check(&self) {
        let mut granted = Amounts::default();
        let mut units = BTreeSet::new();
        for (id, build) in &self.builds {
            if !build.admitted {
                assert!(
                    self.scheduler.wait_for_admission(*id).is_some(),
                    "{id} waits for no reason"
                );
                continue;
            }
            assert_eq!(
                self.scheduler.waits_for_groups(*id).count(),
                usize::from(build.at_the_door)
            );
            let mut held = build.needs.base.counted();
            build.inside.iter().for_each(|group| held.add(&build.needs.groups[group].counted()));
            if build.needs.base.amount("mem").is_none() {
                held.set("mem", self.scheduler.grant(*id).unwrap().held.get("mem"));
            }
            let holding = &self.scheduler.grant(*id).unwrap().holding;
            assert_eq!(holding.units.len() as u64, held.get("gpu"));
            assert!(
                holding.units.iter().all(|unit| units.insert(&unit.key)),
                "a unit is granted twice"
            );
            granted.add(&held);
        }
        assert!(granted.fits_in(&Offer::of(OFFER).counted()), "over capacity: {granted:?}");
    }
}

fn needs() -> impl Strategy<Value = String> {
    let prefix = prop_oneof![3 => Just(""), 2 => Just("test."), 1 => Just("bench.")];
    let word = (prefix, "cpu:[1-4]|mem:[1-9]|mem:[1-3]|gpu:[12]|gpu|licence:[1-3]|kvm:9")
        .prop_map(|(prefix, word)| format!("{prefix}{word}"));
    prop::collection::vec(word, 0..5).prop_map(|words| words.join(" "))
}

#[derive(Clone, Debug)]
enum Step {
    Submit(String, bool),
    Beget(usize, String),
    Advance(usize),
    Kill(usize),
    Grow(usize, u64),
    Shrink(usize, u64),
    Restart,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        6 => (needs(), any::<bool>()).prop_map(|(needs, nested)| Step::Submit(needs, nested)),
        2 => (any::<usize>(), needs()).prop_map(|(pick, needs)| Step::Beget(pick, needs)),
        8 => any::<usize>().prop_map(Step::Advance),
        1 => any::<usize>().prop_map(Step::Kill),
        1 => (any::<usize>(), 0..8 * GIB).prop_map(|(pick, bytes)| Step::Grow(pick, bytes)),
        1 => (0..3usize, 0..5u64).prop_map(|(units, cpu)| Step::Shrink(units, cpu)),
        1 => Just(Step::Restart),
    ];
    prop::collection::vec(step, 0..80)
}

fn play(steps: Vec<Step>) -> World {
    let mut world = World::new();
    for step in steps {
        let pick = |pick: usize| world.builds.keys().nth(pick % world.builds.len().max(1)).copied();
        match step {
            Step::Submit(needs, nested) => drop(world.submit(&needs, nested)),
            Step::Beget(index, needs) => world.beget(index, &needs),
            Step::Advance(index) => drop(world.step(index)),
            Step::Kill(index) => pick(index).into_iter().for_each(|id| world.end(id)),
            Step::Grow(index, bytes) => world.send(using(pick(index).map(|id| (id, bytes)))),
            Step::Shrink(count, cpu) => {
                let mut capacity = capacity(OFFER);
                capacity.units.get_mut("gpu").unwrap().truncate(count);
                capacity.ceilings.set("cpu", cpu);
                capacity.drained = cpu == 0;
                world.send(Event::Offered(capacity));
            }
            Step::Restart => {
                let mut fresh = Scheduler::new(world.scheduler.offered().clone());
                for (id, grant) in world.scheduler.grants() {
                    fresh.restore(id, grant.request.clone(), grant.holding.clone());
                }
                fresh.queue = std::mem::take(&mut world.scheduler.queue);
                fresh.entering = std::mem::take(&mut world.scheduler.entering);
                world.scheduler = fresh;
                world.send(Event::TimePassed);
            }
        }
    }
    world.send(Event::Offered(capacity(OFFER)));
    world
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn never_over_capacity_never_deadlocked_and_all_free_at_the_end(steps in steps()) {
        let mut world = play(steps);
        while world.step(0) {}
        prop_assert!(world.builds.is_empty(), "stuck: {:?}", world.builds);
        prop_assert_eq!(world.scheduler.remaining(), Offer::of(OFFER).counted());
    }

    /// The rivals never run out, so only the scheduler's fairness lets the build finish.
    #[test]
    fn nobody_starves(steps in steps(), victim in needs(), rivals in prop::collection::vec(needs(), 1..4)) {
        let mut world = play(steps);
        let victim = world.submit(&victim, false);
        for rival in rivals.iter().cycle().take(2000) {
            if !world.builds.contains_key(&victim) {
                return Ok(());
            }
            if world.builds.range(victim..).count() < 12 {
                world.submit(rival, false);
            }
            world.step(0);
        }
        prop_assert!(false, "starved: {:?}", world.builds[&victim]);
    }
}
