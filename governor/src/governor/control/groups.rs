//! Builds entering and leaving their groups.

use crate::scheduler::{Barred, Event};
use crate::{Entrance, Governor, Id, Visit};

impl Governor {
    pub(crate) fn begin_visit(&mut self, id: Id, group: String, number: u64) {
        let visit = Visit { number, entrance: Some(Entrance::MustWait), is_over: false };
        self.change_run(id, |run| _ = run.visits.insert(group.clone(), visit));
        self.tell(Event::Entering { id, group: group.clone() });
        self.serve();
        if self.scheduler.waits_for_groups(id).any(|(waited_for, _)| waited_for == group) {
            self.explain_wait(id);
        }
    }

    pub(crate) fn let_in(&mut self, id: Id, group: &str) {
        self.answer_visit(id, group, Entrance::Inside);
        self.explain_end_of_wait(id, &format!("entered `{group}`"));
    }

    pub(crate) fn bar(&mut self, id: Id, group: &str, why: Barred) {
        self.answer_visit(id, group, Entrance::Barred);
        self.say(id, format!("cannot enter the group `{group}`: {why}"));
    }

    /// The build loses its access at once, and the group is returned when the enforcer finds it unused.
    pub(crate) fn end_visit(&mut self, id: Id, group: String) {
        if self.scheduler.grant(id).is_some_and(|grant| grant.holding.groups.contains(&group)) {
            return self.change_run(id, |run| run.visits.entry(group).or_default().is_over = true);
        }
        if self.scheduler.waits_for_groups(id).any(|(waited_for, _)| waited_for == group) {
            self.builds.entry(id).and_modify(|build| build.wait = None);
        }
        self.leave(id, group);
    }

    pub(crate) fn return_group(&mut self, id: Id, group: String, number: u64) {
        let visit = self.admitted(id).and_then(|it| it.run.visits.get(&group));
        if visit.is_some_and(|visit| visit.is_over && visit.number == number) {
            self.leave(id, group);
        }
    }

    /// The next gate numbers its visits anew. A group that was open stays held.
    pub(crate) fn forget_visits(&mut self) {
        for id in self.with_processes().map(|it| it.id).collect::<Vec<Id>>() {
            let wishes = self.scheduler.waits_for_groups(id).map(|(group, _)| group.to_owned());
            wishes.collect::<Vec<String>>().into_iter().for_each(|it| self.end_visit(id, it));
            self.change_run(id, |run| run.visits.values_mut().for_each(|it| it.entrance = None));
        }
    }

    fn answer_visit(&mut self, id: Id, group: &str, entrance: Entrance) {
        self.change_run(id, |run| {
            run.visits.entry(group.to_owned()).or_default().entrance = Some(entrance)
        });
    }

    fn leave(&mut self, id: Id, group: String) {
        self.change_run(id, |run| _ = run.visits.remove(&group));
        self.tell(Event::Left { id, group });
    }
}
