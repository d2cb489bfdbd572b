//! Random histories of builds, groups, children, steering, reservations and restarts.

use std::collections::{BTreeMap, VecDeque};

use proptest::prelude::*;

use super::*;
use crate::feature::Amounts;
use crate::history::{Outcome, Sample};
use crate::scheduler::{BUILDS_AT_ONCE, Ticket};
use crate::{DaemonLimits, Declaration, Entrance, Origin, Verdict};

const OFFERS: [&str; 2] = ["cpu:4 mem:8 gpu:2 licence:3 kvm", "cpu:64 mem:8 gpu:2 licence:3 kvm"];

/// Users 1 and 2 are in the group `team`. Root has no limit, since forecasts are held against its builds.
const ALLOWANCES: [&str; 3] = [
    "",
    "[users.'*']\nlimit = 'mem:4 gpu:1'\nmax_builds = 2\n[users.u1]\nweight = 3",
    "[unix_groups.team]\nlimit = 'cpu:3 mem:6 licence:2'\nweight = 2\n[users.u2]\nmax_builds = 1",
];
const RULE: &str = "[[rule]]\nname = 'p0'\npriority = 1";

/// A build that enters and leaves each of its groups in turn, and then ends.
#[derive(Debug)]
struct Script {
    /// True to enter.
    moves: VecDeque<(bool, String)>,
    /// The group that it has asked for last, and not yet left.
    visits: BTreeMap<String, u64>,
    /// It cannot end while a child of its own is there.
    parent: Option<Id>,
}

struct Play {
    world: World,
    offer: Offer,
    scripts: BTreeMap<Id, Script>,
    /// Each with its needs, and its end.
    tokens: Vec<(String, String, Duration)>,
    turn: usize,
}

#[derive(Clone, Debug)]
enum Step {
    Submit(String, bool),
    Beget(usize, String),
    Advance(usize),
    Kill(usize),
    Grow(usize, u64),
    Limit(u64, u64, Option<u64>),
    Drain(usize, bool),
    Pause(usize, bool),
    PauseAll(u32, bool),
    Resize(usize, u64, Option<u64>),
    Reserve(String),
    Claim(usize),
    Restart,
    Allow(usize),
}

impl Play {
    fn new(offer: &str, allowances: &str) -> Self {
        let mut world = World::configured(offer, &format!("{RULE}\n{allowances}"));
        [1, 2].into_iter().for_each(|uid| world.identify(uid, &["team"]));
        world.refuses_restarts = true;
        for package in (0..14).step_by(2) {
            let (peak_bytes, duration_ms) =
                (package * 797 % 9000 * MIB, package * 131_000 % 5_000_000);
            let sample =
                Sample { peak_bytes, duration_ms, cpu_ms: duration_ms, ..Sample::default() };
            world.learn(&format!("p{package}"), sample);
        }
        Self {
            world,
            offer: Offer::of(offer),
            scripts: BTreeMap::new(),
            tokens: Vec::new(),
            turn: 0,
        }
    }

    /// Three users, two priorities, a history for every other package, and a daemon with limits.
    fn submit(&mut self, parent: Option<Id>, needs: &str, nests_groups: bool) -> Id {
        self.world.pass(seconds(10));
        let number = self.world.next_id();
        let mut origin = Origin { name: format!("p{}", number % 14), ..Origin::default() };
        let is_limited = number % 5 < 2;
        if is_limited {
            let amounts = [("daemon".into(), Offer::of("cpu:2 mem:3").counted())].into();
            origin.daemon_limits =
                DaemonLimits { amounts, cgroups: vec!["/daemon".into()], ..Default::default() };
        }
        let is_plain = parent.is_none() && !is_limited && number % 3 == 0;
        let asked = Request { is_derivation: true, ..request(&origin.name, needs) };
        let forecast = self.world.governor.fits(&asked).unwrap();
        let user = Some((number % 3) as u32);
        // The others may be tried out of turn, which no forecast counts on.
        let restart_obstacle = is_plain.then(|| "it is a test".to_owned());
        let (needs, is_brief) = (vec![needs.into()], number % 4 == 1);
        let declaration =
            Declaration { needs, user, parent, is_brief, restart_obstacle, ..Default::default() };
        let id = self.world.sandbox(origin, declaration);
        if is_plain {
            assert_eq!(forecast == Verdict::Now, self.world.is_running(id), "{forecast:?}");
            assert_eq!(
                matches!(forecast, Verdict::Never(_)),
                !self.world.targets.contains_key(&id)
            );
        }
        self.script(id, parent, nests_groups);
        id
    }

    fn script(&mut self, id: Id, parent: Option<Id>, nests_groups: bool) {
        let ticket = self.world.targets.get(&id).and_then(|it| it.record.ticket.as_ref());
        let groups = ticket.into_iter().flat_map(|ticket| ticket.needs.groups.keys());
        let mut moves =
            Vec::from_iter(groups.flat_map(|it| [(true, it.clone()), (false, it.clone())]));
        moves.sort_by_key(|(enters, _)| nests_groups && !enters);
        self.scripts.insert(id, Script { moves: moves.into(), visits: BTreeMap::new(), parent });
    }

    /// Lets one running build take its next step. False if none can.
    fn advance(&mut self, pick: usize) -> bool {
        self.scripts.retain(|id, _| self.world.targets.contains_key(id));
        let is_free = |id: &Id| {
            let mut answers = self.world.confinement(*id).unwrap().entrances.values();
            let is_childless = self.scripts.values().all(|script| script.parent != Some(*id));
            // A parent may enter a group meanwhile, but stays inside.
            let enters = self.scripts[id].moves.front().is_some_and(|(enters, _)| *enters);
            answers.all(|(_, it)| *it != Entrance::MustWait) && (is_childless || enters)
        };
        let free = Vec::from_iter(self.world.runnable().into_iter().filter(is_free));
        let Some(&id) = free.get(pick % free.len().max(1)) else { return false };
        let script = self.scripts.get_mut(&id).unwrap();
        match script.moves.pop_front() {
            Some((true, group)) => {
                script.visits.insert(group.clone(), 1);
                self.world.tell(id, News::Entering(group, 1));
            }
            Some((false, group)) => {
                script.visits.remove(&group);
                self.world.tell(id, News::Left(group));
            }
            None => self.world.end(id, Outcome::Succeeded),
        }
        true
    }

    /// Only an operator, a new limit or a child takes a user past a limit. No other admission does.
    fn check_allowances(&self, earlier: &[Id]) {
        let granted = || {
            let records = self.world.targets.values().map(|target| &target.record);
            let granted = records.filter(|record| record.holding.is_some());
            granted.filter_map(|record| Some((record.origin.id, record.ticket.as_ref()?)))
        };
        let declared = |ticket: &Ticket| {
            let mut sum = ticket.needs.base.counted();
            ticket.needs.groups.values().for_each(|demand| sum.add(&demand.counted()));
            sum.clamp_to(&self.offer.counted());
            sum.raise_to(&[(BUILDS_AT_ONCE, 1), ("cpu", 1)].into_iter().collect());
            sum
        };
        let is_counted = |(id, it): &(Id, &Ticket)| earlier.contains(id) || it.parent.is_none();
        for (_, new) in granted().filter(is_counted).filter(|(id, _)| !earlier.contains(id)) {
            for (whose, most) in &new.allowances {
                let mut held = Amounts::default();
                let under = granted().filter(is_counted).map(|(_, ticket)| ticket);
                under
                    .filter(|it| it.allowances.contains_key(whose))
                    .for_each(|it| held.add(&declared(it)));
                let held = held.only(|name| declared(new).get(name) > 0);
                assert!(held.fits_in(most), "{whose} holds {held:?}");
            }
        }
    }

    fn take(&mut self, step: Step) {
        let earlier = Vec::from_iter(self.world.readings.keys().copied());
        let among = |ids: Vec<Id>, pick: usize| ids.get(pick % ids.len().max(1)).copied();
        let running = |pick| among(self.world.readings.keys().copied().collect(), pick);
        let any = |pick| among(self.world.targets.keys().copied().collect(), pick);
        match step {
            Step::Submit(needs, nests) => drop(self.submit(None, &needs, nests)),
            Step::Beget(pick, needs) => {
                _ = running(pick).map(|it| self.submit(Some(it), &needs, false));
            }
            Step::Advance(pick) => drop(self.advance(pick)),
            Step::Kill(pick) => {
                let with_processes =
                    any(pick).filter(|id| self.world.targets[id].goal != Goal::Count);
                with_processes.map(|id| self.world.command(ROOT, Command::Cancel(id)).unwrap());
            }
            Step::Grow(pick, bytes) => {
                if let Some(id) = running(pick) {
                    let cap = self.world.confinement(id).unwrap().limits.memory_bytes;
                    self.world.grow(id, cap.map_or(bytes, |cap| cap.min(bytes) / 2));
                    self.world.pass(seconds(1));
                }
            }
            Step::Limit(cpu, mem, lifetime) => {
                self.world.set_offer(&format!("cpu:{cpu} mem:{mem}M"), lifetime.map(seconds))
            }
            Step::Drain(which, drained) => {
                let unit = Command::Drain(Some(format!("gpu/{which}")), drained);
                self.world
                    .command(ROOT, if which < 2 { unit } else { Command::Drain(None, drained) })
                    .unwrap();
            }
            Step::Pause(pick, paused) => {
                running(pick)
                    .map(|id| self.world.command(ROOT, Command::Pause(id, paused)).unwrap());
            }
            Step::PauseAll(uid, paused) => {
                let caller = if uid == 0 { ROOT } else { stranger(uid) };
                self.world.command(caller, Command::PauseAll(paused)).unwrap();
            }
            Step::Resize(pick, size, lifetime) => {
                let (amounts, lifetime) =
                    (vec![format!("cpu:{size} mem:{size}")], lifetime.map(seconds));
                running(pick)
                    .map(|id| self.world.command(ROOT, Command::Resize(id, amounts, lifetime)));
            }
            Step::Reserve(needs) => {
                let end = self.world.time + seconds(600);
                self.tokens
                    .extend(self.world.reserve("reserved", &needs).map(|it| (it, needs, end)));
            }
            Step::Claim(pick) => self.claim(pick),
            Step::Restart => self.restart(),
            Step::Allow(which) => self.world.reconfigure(&format!("{RULE}\n{}", ALLOWANCES[which])),
        }
        self.check_allowances(&earlier);
        let guaranteed = self.world.guaranteed();
        assert!(guaranteed.fits_in(&self.offer.counted()), "over capacity: {guaranteed:?}");
    }

    fn claim(&mut self, pick: usize) {
        self.tokens.retain(|(.., end)| *end > self.world.time);
        let Some(index) = pick.checked_rem(self.tokens.len()) else { return };
        if self.world.host_target.steering.paused {
            return;
        }
        let (token, needs, _) = self.tokens.remove(index);
        let claim =
            Request { reservation: Some(token), must_not_wait: true, ..request("job", &needs) };
        let id = self.world.acquire(ROOT, claim).unwrap();
        assert!(self.world.is_running(id), "a reservation was not kept: {:?}", self.world.view(id));
        self.script(id, None, false);
    }

    /// The gate tells the next agent of each visit that is under way.
    fn restart(&mut self) {
        let before = self.world.targets.clone();
        self.world.restart();
        [1, 2].into_iter().for_each(|uid| self.world.identify(uid, &["team"]));
        for (id, target) in before.iter().filter(|(_, it)| it.record.holding.is_some()) {
            let after = &self.world.targets[id].record;
            assert_eq!(
                (&after.holding, after.terms.paused_by),
                (&target.record.holding, target.record.terms.paused_by)
            );
        }
        for (id, script) in &self.scripts {
            for (group, visit) in script.visits.clone() {
                self.world.tell(*id, News::Entering(group, visit));
            }
        }
    }

    /// Undoes all that an operator has done.
    fn restore_host(&mut self) {
        (0..3).for_each(|which| self.take(Step::Drain(which, false)));
        self.world.set_offer("", None);
        self.take(Step::PauseAll(0, false));
        self.world.pass(seconds(600));
    }

    /// Builds that are frozen for want of memory go on in time.
    fn advance_in_turn(&mut self) -> bool {
        self.turn += 1;
        (0..3).any(|_| {
            self.advance(self.turn) || {
                self.world.idle(seconds(3600));
                false
            }
        })
    }
}

fn needs() -> impl Strategy<Value = String> {
    let prefix = prop_oneof![3 => Just(""), 2 => Just("test."), 1 => Just("bench.")];
    let word = (prefix, "cpu:[1-4]|mem:[1-9]|mem:[1-3]|gpu:[12]|gpu|licence:[1-3]|kvm:9")
        .prop_map(|(prefix, word)| format!("{prefix}{word}"));
    prop::collection::vec(word, 0..5).prop_map(|words| words.join(" "))
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let (pick, lifetime) = (any::<usize>, || prop::option::of(1..100u64));
    let step = prop_oneof![
        8 => (needs(), any::<bool>()).prop_map(|(needs, nests)| Step::Submit(needs, nests)),
        2 => (pick(), needs()).prop_map(|(pick, needs)| Step::Beget(pick, needs)),
        8 => pick().prop_map(Step::Advance),
        1 => pick().prop_map(Step::Kill),
        3 => (pick(), 0..6 * GIB).prop_map(|(pick, bytes)| Step::Grow(pick, bytes)),
        1 => (1..5u64, 64..8192u64, lifetime()).prop_map(|(cpu, mem, time)| Step::Limit(cpu, mem, time)),
        1 => (0..3usize, any::<bool>()).prop_map(|(which, drained)| Step::Drain(which, drained)),
        1 => (pick(), any::<bool>()).prop_map(|(pick, paused)| Step::Pause(pick, paused)),
        1 => (0..3u32, any::<bool>()).prop_map(|(uid, paused)| Step::PauseAll(uid, paused)),
        1 => (pick(), 1..5u64, lifetime()).prop_map(|(pick, size, time)| Step::Resize(pick, size, time)),
        2 => "(mem:[1-3] )?(cpu:[12] )?(licence:1)?".prop_map(Step::Reserve),
        2 => pick().prop_map(Step::Claim),
        1 => Just(Step::Restart),
        1 => (0..ALLOWANCES.len()).prop_map(Step::Allow),
    ];
    prop::collection::vec(step, 0..60)
}

fn play(host: usize, steps: Vec<Step>) -> Play {
    let mut play = Play::new(OFFERS[host % 2], ALLOWANCES[host / 2]);
    steps.into_iter().for_each(|step| play.take(step));
    play.restore_host();
    play
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn never_over_capacity_never_deadlocked_and_all_free_at_the_end(host in 0..6usize, steps in steps()) {
        let mut play = play(host, steps);
        while play.advance_in_turn() {}
        prop_assert!(play.world.targets.is_empty(), "stuck: {:?}", play.world.governor.status(play.world.now()).grants);
        prop_assert_eq!(play.world.governor.host_view().remaining, play.offer.counted());
    }

    /// The rivals never run out, so only the governor's fairness lets the build finish.
    #[test]
    fn nobody_starves(host in 0..6usize, steps in steps(), victim in needs(), rivals in prop::collection::vec(needs(), 1..4)) {
        let mut play = play(host, steps);
        let victim = play.submit(None, &victim, false);
        for rival in rivals.iter().cycle().take(2000) {
            if !play.world.targets.contains_key(&victim) {
                return Ok(());
            }
            if play.world.targets.range(victim..).count() < 12 {
                play.submit(None, rival, false);
            }
            play.advance_in_turn();
        }
        prop_assert!(false, "starved: {:?}", play.world.view(victim));
    }
}

proptest! {
    #![proptest_config(crate::seeded(12))]

    /// The first builds fill the cores and the memory that matters, and each is replaced as it ends.
    #[test]
    fn what_waits_for_a_core_is_not_passed_by_a_stream_of_declared_builds(cores in 20..=64u64, shapes in 1..100u64, others in 0..70u64) {
        let mut world = World::new(&format!("cpu:{cores} mem:8 licence:1"));
        world.run("undeclared", "");
        world.run("large", "mem:3 licence:1");
        let stream = |number: u64| format!("cpu:1 mem:{}M", 1 + number % shapes);
        let mut line = VecDeque::from_iter((0..cores).map(|number| world.run("small", &stream(number))));
        world.pass(seconds(1));
        // These stand before it, each with a shape of its own, and wait for something else.
        (1..=others.min(60)).for_each(|size| _ = world.run("licensed", &format!("licence:1 mem:{size}M")));
        world.pass(seconds(100));
        let waiter = world.run("waiter", "");
        prop_assert!(world.last_said(waiter).starts_with("waiting for cores"), "{}", world.last_said(waiter));
        for number in 0..cores {
            world.pass(seconds(10));
            let later = world.run("small", &stream(number));
            world.end(line.pop_front().unwrap(), Outcome::Succeeded);
            if world.is_running(waiter) {
                return Ok(());
            }
            prop_assert!(!world.is_running(later));
        }
        prop_assert!(false, "starved");
    }
}
