//! What happens as a thread enters a scope, goes round in it, works in it and leaves it.

use dltop_trace::ActivityId;

use super::Finder;
use super::activity::Role;
use super::evidence::{Evidence, Observation};
use super::pass::{Ending, Pass};
use super::scope::{Running, Scope};
use super::walk::{Change, Entry, Movement};
use crate::path::CallPath;
use crate::stack::FrameFlags;

impl Finder<'_> {
    /// Follows the thread to `path`. Returns whether its outermost scope has begun or gone round.
    #[inline]
    pub(super) fn follow(
        &mut self,
        scopes: &[Running],
        path: &CallPath,
        observation: Observation<'_>,
    ) -> bool {
        let Movement { mut kept, passes } = self.walk.movement(scopes, path, observation);
        if passes > 0 && (!self.shared.is_capturing || self.walk.period != self.shared.period) {
            kept = self.entry_that_repeats(kept - 1) + 1;
        } else if passes > 0 && self.walk.entries[kept - 1].passes == 0 {
            self.shared.activities.repeating.insert(self.walk.entries[kept - 1].scope());
        }
        let has_moved = passes > 0 || kept < self.walk.entries.len() || kept < scopes.len();
        if has_moved {
            // Where one loop is all that another does, its last pass lasts until it begins anew.
            let begins_anew = passes > 0
                && scopes.get(kept).is_some_and(|inner| {
                    self.walk.entries.get(kept).is_some_and(|it| it.scope() == inner.scope)
                        && inner.scope.fills(scopes[kept - 1].scope)
                });
            if begins_anew {
                self.leave_all_but(kept + 1);
                self.leave(kept, Ending::Next(1));
                self.walk.entries.pop();
            }
            self.leave_all_but(kept);
            if passes > 0 {
                self.go_round(kept - 1, passes, self.walk.entries[kept - 1].change(path));
            }
            // A handler is whole unless it is first seen inside its model.
            let is_late =
                self.shared.began_late && self.walk.is_new() && self.shared.ledger.finished == 0;
            let is_in_model = matches!(observation, Observation::Op(..)) && path.modules != 0;
            for &running in &scopes[kept..] {
                let is_partial = self.walk.is_resumed
                    || is_late && (is_in_model || !matches!(running.scope, Scope::Handler(..)));
                self.enter(running, path, is_partial);
            }
        }
        let is_whole = self.walk.pass.is_none_or(|it| self.shared.captures(&it) && !it.is_partial);
        self.walk.arrive(scopes, path, observation, is_whole);
        self.walk.last_seen = self.time;

        let mut evidence = observation.evidence(self.shared.is_capturing);
        if path.flags().contains(FrameFlags::STARTING_BACKWARD) {
            evidence |= Evidence::BACKWARD;
        }
        if evidence.contains(Evidence::RUNS_A_MODEL) {
            self.begin_to_run_a_model(path);
        }
        if self.walk.pass.is_none() {
            self.open_pass(evidence);
        }
        if let (Observation::ModuleCall { has_grad }, Some(pass)) =
            (observation, &mut self.walk.pass)
        {
            pass.first_call = pass.first_call.or(path.stack().map(|stack| (stack, has_grad)));
        }
        self.note(evidence);
        if !matches!(observation, Observation::Op(..) | Observation::Sample) {
            self.note_call(observation);
        }
        self.walk.period = self.shared.period;
        if has_moved && (!self.walk.doubts.is_empty() || self.shared.ledger.has_doubts()) {
            self.announce_doubts();
        }
        has_moved && kept <= usize::from(passes > 0)
    }

    /// Notes what the thread does where it was last seen.
    #[inline]
    pub(super) fn note(&mut self, evidence: Evidence) {
        if let Some(entry) = self.walk.entries.last_mut() {
            entry.evidence |= evidence;
        }
        let Some(pass) = &mut self.walk.pass else { return };
        let news = evidence - pass.evidence;
        pass.evidence |= evidence;
        if news.intersects(Evidence::MODEL) {
            if !self.shared.has_model {
                self.note_first_model();
            }
            self.claim();
        }
    }

    pub(super) fn leave_all_but(&mut self, kept: usize) {
        while self.walk.entries.len() > kept {
            self.leave(self.walk.entries.len() - 1, Ending::Left);
            self.walk.entries.pop();
            if let [test] = &mut self.walk.entries[..]
                && test.scope() == Scope::Test
            {
                test.is_spent = false;
            }
        }
    }

    pub(super) fn go_round(&mut self, at: usize, passes: u64, change: Change) {
        let is_undecided = matches!(self.role(at), Role::Undecided | Role::Part);
        // Of a partial pass, only the step loops within it say anything.
        let is_partial = self.walk.entries[at].is_partial;
        if is_undecided && (!is_partial || self.walk.entries[at].holds_steps) {
            self.decide(at, change);
        }
        match self.steps_of(at) {
            Some(id) => {
                self.end_step(at, id, Ending::Next(passes));
                self.settle_long_training(at, id);
            }
            None => self.end_without_a_step(at),
        }
        if is_partial && self.walk.pass.is_some_and(|pass| pass.is_partial) {
            self.abandon_pass();
        }
        // The steps within a partial pass wait for a whole one.
        let keeps_doubts = is_partial && self.role(at) == Role::Undecided;
        let entry = &mut self.walk.entries[at];
        let holds_steps = entry.holds_steps;
        entry.begin_next_pass();
        entry.holds_steps = keeps_doubts && holds_steps;
        if !keeps_doubts {
            self.settle_doubts(at);
        }
    }

    fn steps_of(&self, at: usize) -> Option<ActivityId> {
        match self.role(at) {
            Role::Steps(id) if !self.walk.entries[at].is_enclosed => Some(id),
            _ => None,
        }
    }

    fn enter(&mut self, running: Running, path: &CallPath, is_partial: bool) {
        let at = self.walk.entries.len();
        let start = (self.time, self.walk.overhead_ns);
        let entry = Entry::new(running, path, start, is_partial);
        let activities = &mut self.shared.activities;
        if !activities.roles.contains_key(&running.scope) {
            let role = match running.scope {
                Scope::Test => {
                    Role::Steps(activities.add(Scope::Test, entry.stack, Evidence::empty()))
                }
                _ => Role::Undecided,
            };
            activities.roles.insert(running.scope, role);
            self.shared.news.wants_window |= !self.shared.is_capturing && running.may_infer;
        }
        self.walk.entries.push(entry);

        let Role::Steps(id) = self.role(at) else { return };
        let activity = &mut self.shared.activities[id];
        activity.entries += u64::from(activity.scope == running.scope);
        let is_enclosed = !activity.differentiates() && self.is_amid_a_step(at);
        match &mut self.walk.pass {
            // The loop around one of small batches has begun this step.
            Some(pass)
                if pass.activity == Some(id) && !pass.evidence.contains(Evidence::BACKWARD) =>
            {
                pass.entry = at;
            }
            _ if is_enclosed => self.walk.entries[at].is_enclosed = true,
            _ => {
                self.interrupt();
                self.note_inner_steps(at, id);
            }
        }
    }

    /// Ends the open pass, as a step loop begins within it. Returns its activity if it was a step.
    fn interrupt(&mut self) -> Option<ActivityId> {
        let pass = self.walk.pass?;
        let is_test = self.walk.entries[pass.entry].scope() == Scope::Test;
        // Before its backward pass, a step begins anew after that loop.
        if !is_test && !pass.evidence.contains(Evidence::BACKWARD) {
            self.abandon_pass();
            return None;
        }
        let is_step = self.close_pass(Ending::Interrupted);
        let entry = &mut self.walk.entries[pass.entry];
        entry.is_spent = true;
        if is_test {
            entry.evidence = Evidence::empty();
        }
        pass.activity.filter(|_| is_step)
    }

    /// A loop that is new, and runs a model after a backward pass, may be a validation loop. Its
    /// first pass must not be part of the training step, so that step ends now.
    fn begin_to_run_a_model(&mut self, path: &CallPath) {
        let entries = &mut self.walk.entries;
        if entries.last().is_none_or(|entry| entry.evidence.contains(Evidence::RUNS_A_MODEL)) {
            return;
        }
        for entry in entries.iter_mut().filter(|it| matches!(it.scope(), Scope::Handler(..))) {
            entry.stack = path.nodes[entry.running.depth].stack;
        }
        let Some(pass) = self.walk.pass else { return };
        let done = Evidence::COMPUTES | Evidence::MODEL;
        let backward = entries.iter().rposition(|it| it.evidence.contains(Evidence::BACKWARD));
        let holder = match backward.filter(|_| pass.evidence.contains(Evidence::BACKWARD)) {
            Some(at) => at.max(pass.entry),
            None if pass.evidence.contains(Evidence::BACKWARD) => pass.entry,
            None if entries[pass.entry].scope() == Scope::Test
                && entries[0].evidence.intersects(done) =>
            {
                0
            }
            None => return,
        };
        let is_new = |at: usize| {
            let entry = &self.walk.entries[at];
            entry.running.may_infer
                && !entry.evidence.intersects(Evidence::MODEL)
                && self.role(at) == Role::Undecided
        };
        if !(holder + 1..self.walk.entries.len()).any(is_new) {
            return;
        }
        let trains = pass.activity.is_some_and(|id| self.shared.activities[id].differentiates());
        if !trains && (holder != pass.entry || pass.activity.is_none()) {
            if self.step_loop_around(holder + 1).is_some() || pass.is_partial {
                return;
            }
            self.decide(holder, Change::None);
        }
        let Some(pass) = self.walk.pass.filter(|it| it.activity.is_some()) else { return };
        if self.walk.entries[holder].evidence.contains(Evidence::BACKWARD) {
            self.join_inputs(pass.entry);
        }
        self.doubt(None, pass.entry + 1);
        if let Some(id) = self.interrupt() {
            self.note_early_end(id);
        }
    }

    fn leave(&mut self, at: usize, ending: Ending) {
        // A loop over a loader that has only one batch is a validation loop all the same.
        let Entry { evidence, passes, is_partial, .. } = self.walk.entries[at];
        if evidence.contains(Evidence::FETCHES | Evidence::RUNS_A_MODEL)
            && !evidence.contains(Evidence::BACKWARD)
            && passes == 0
            && !is_partial
            && self.role(at) == Role::Undecided
            && self.step_loop_around(at).is_some()
        {
            self.decide(at, Change::None);
        }
        let Some(pass) = self.walk.pass.filter(|pass| pass.entry == at) else {
            match self.steps_of(at) {
                Some(id) => self.end_step(at, id, ending),
                None => self.end_without_a_step(at),
            }
            return self.settle_doubts(at);
        };
        // A loop of one pass is no loop, unless nothing around it could have the steps.
        let entry = &self.walk.entries[at];
        let holds_training =
            self.doubted(self.first_doubt_within(at)).any(|(_, it)| it.differentiates());
        let is_own_work = entry.evidence.differentiates() && !holds_training
            || !entry.holds_steps && entry.evidence.intersects(Evidence::MODEL)
            || self.shared.named.is_some();
        // Another thread may have given the scope its steps since this pass began.
        if pass.activity.or(self.steps_of(at)).is_none()
            && is_own_work
            && !entry.is_partial
            && self.step_loop_around(at).is_none()
        {
            self.decide(at, Change::None);
        }
        match self.steps_of(at) {
            Some(_) if self.walk.entries[at].scope() == Scope::Unseen => self.abandon_pass(),
            Some(id) if self.goes_on_after(at, id) => {
                self.walk.pass = self.walk.pass.map(|pass| Pass { entry: at - 1, ..pass });
            }
            Some(id) => self.end_step(at, id, ending),
            None => self.end_without_a_step(at),
        }
        self.settle_doubts(at);
    }

    /// Whether the last step of a loop takes in what follows the loop: the update that it lacks.
    fn goes_on_after(&self, at: usize, id: ActivityId) -> bool {
        let (Some(pass), Some(outer)) = (self.walk.pass, at.checked_sub(1)) else { return false };
        let evidence = pass.evidence | self.shared.activities[id].evidence;
        let lacks_update =
            pass.evidence.contains(Evidence::BACKWARD) && !evidence.contains(Evidence::UPDATES);
        self.walk.entries[outer].is_loop()
            && match self.role(outer) {
                Role::Steps(outer) => outer == id,
                role => lacks_update && role != Role::Around,
            }
    }

    fn end_step(&mut self, at: usize, id: ActivityId, ending: Ending) {
        if self.walk.entries[at].evidence.contains(Evidence::BACKWARD) {
            self.join_inputs(at);
        }
        // Another thread has given the entry its steps since this pass began.
        if let Some(pass) = self.walk.pass.as_mut().filter(|pass| pass.activity.is_none()) {
            pass.entry = at;
            self.note_inner_steps(at, id);
        }
        if let Some(pass) = self.walk.pass.as_mut().filter(|pass| pass.entry >= at) {
            pass.entry = at;
            pass.activity = Some(id);
            self.close_pass(ending);
        }
    }

    /// Ends a pass of an entry that has no steps. What it did counts for the entry around it.
    fn end_without_a_step(&mut self, at: usize) {
        let entry = &self.walk.entries[at];
        let (evidence, is_partial) = (entry.evidence, entry.is_partial);
        if evidence.intersects(Evidence::MODEL | Evidence::CALLS_A_MODULE)
            && self.role(at) == Role::Undecided
            && !is_partial
            && !entry.holds_steps
        {
            self.set_role(at, Role::Part);
        }
        if let Some(outer) = at.checked_sub(1).filter(|_| !is_partial) {
            self.walk.entries[outer].evidence |= evidence;
        }
        match self.walk.pass.filter(|pass| pass.entry >= at) {
            Some(pass) if pass.activity.is_some() => _ = self.close_pass(Ending::Left),
            Some(_) if !self.undo_early_end() => self.abandon_pass(),
            _ => {}
        }
    }

    /// Where no loop can be seen, steps run from one optimiser's step to the next.
    pub(super) fn end_update(&mut self, path: &CallPath) {
        if self.walk.entries.is_empty() {
            self.walk.has_unseen_loop = true;
            self.enter(Running::UNSEEN, path, false);
        }
        if !matches!(&self.walk.entries[..], [only] if only.scope() == Scope::Unseen) {
            return;
        }
        if let Some(id) = self.steps_of(0) {
            self.end_step(0, id, Ending::Next(1));
        } else {
            // Nothing shows where the first step began.
            self.join_inputs(0);
            self.end_without_a_step(0);
            let evidence = Evidence::BACKWARD | Evidence::UPDATES;
            let id =
                self.shared.activities.add(Scope::Unseen, self.walk.entries[0].stack, evidence);
            self.set_role(0, Role::Steps(id));
        }
        self.settle_doubts(0);
        self.walk.entries[0].begin_next_pass();
        self.open_pass(Evidence::empty());
    }
}
