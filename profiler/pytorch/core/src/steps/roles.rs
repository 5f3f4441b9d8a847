//! Decides, as a scope begins another pass, what its passes are.

use dltop_trace::ActivityId;

use super::Finder;
use super::activity::Role;
use super::evidence::Evidence;
use super::ledger::Finished;
use super::scope::Scope;
use super::walk::Change;

impl Finder<'_> {
    pub(super) fn role(&self, entry: usize) -> Role {
        self.shared.activities.role(self.walk.entries[entry].scope())
    }

    pub(super) fn set_role(&mut self, entry: usize, role: Role) {
        self.shared.activities.roles.insert(self.walk.entries[entry].scope(), role);
    }

    /// The innermost loop with steps among the first `depth` entries.
    pub(super) fn step_loop_around(&self, depth: usize) -> Option<(usize, ActivityId)> {
        (0..depth).rev().find_map(|at| match (self.role(at), &self.walk.entries[at]) {
            (Role::Steps(id), entry) if entry.is_loop() && !entry.is_enclosed => Some((at, id)),
            _ => None,
        })
    }

    /// Whether a loop around an entry has run a forward pass whose backward pass may yet come.
    pub(super) fn is_amid_a_step(&self, entry: usize) -> bool {
        let first = self.step_loop_around(entry).map_or(0, |(at, _)| at);
        let around = (first..entry).filter(|&at| self.role(at) != Role::Around);
        let around = around.map(|at| &self.walk.entries[at]).filter(|it| it.is_loop());
        around.fold(Evidence::empty(), |all, it| all | it.evidence).awaits_backward()
    }

    /// Takes the loops among the first `depth` entries for loops over epochs.
    pub(super) fn mark_as_around(&mut self, depth: usize) {
        for at in 0..depth {
            if self.walk.entries[at].is_loop() {
                self.set_role(at, Role::Around);
            }
        }
    }

    /// Gives a role to an entry that has ended a pass, and has no steps so far.
    pub(super) fn decide(&mut self, at: usize, change: Change) {
        let entry = &self.walk.entries[at];
        let (evidence, may_infer, is_loop) =
            (entry.evidence, entry.running.may_infer, entry.is_loop());
        let first = self.first_doubt_within(at);
        let holds_doubts = self.doubted(first).next().is_some();
        let learner = self.doubted(first).filter(|(_, it)| it.differentiates()).last();
        let learner = learner.map(|(doubt, it)| (doubt, it.trains, it.evidence));

        if evidence.differentiates() && (holds_doubts || !entry.holds_steps) {
            if self.may_train(at) {
                self.join_inputs(at);
                self.give_steps(at);
            }
        } else if let Some((doubt, trains, inner)) = learner
            && (trains || evidence.contains(Evidence::UPDATES))
        {
            // With gradient accumulation, the update or the fetch lies outside the loop over small
            // batches. It then belongs to the nearest of those steps.
            let completes_steps =
                (evidence - inner).intersects(Evidence::UPDATES | Evidence::FETCHES);
            let id = self.walk.doubts[doubt].activity.filter(|_| completes_steps && is_loop);
            self.set_role(at, id.map_or(Role::Around, Role::Steps));
        } else if entry.holds_steps {
            if entry.is_partial || !is_loop {
                return;
            }
            if !holds_doubts || !may_infer || change == Change::Function {
                return self.set_role(at, Role::Around);
            }
            self.walk.loop_of_last_call = self.doubted(first).last().map(|(_, it)| it.scope);
            self.join_steps(first, |_| Role::Part);
            self.give_steps(at);
        } else if may_infer && self.may_infer(at, change) {
            self.give_steps(at);
        }
    }

    /// Whether the passes of an entry, which have their own backward pass, are steps.
    fn may_train(&mut self, at: usize) -> bool {
        let entry = &self.walk.entries[at];
        let updates = entry.evidence.contains(Evidence::UPDATES);
        let may_accumulate = entry.running.may_infer && !self.is_amid_a_step(at);
        match self.step_loop_around(at) {
            None => updates || may_accumulate,
            Some((outer, _)) if self.walk.entries[outer].scope() == Scope::Unseen => {
                updates || may_accumulate
            }
            // That loop has yet to show that it goes round at all.
            Some((outer, id)) if self.shared.activities[id].differentiates() => {
                let is_new = self.shared.activities[id].entries == 1;
                is_new && self.walk.entries[outer].passes == 0 && (updates || may_accumulate)
            }
            // Training begins only now, as when a replay buffer has filled.
            Some(_) if updates => {
                self.mark_as_around(at);
                true
            }
            Some(_) => false,
        }
    }

    /// Whether the passes of an entry, which hold no steps and do not train, are steps.
    fn may_infer(&self, at: usize, change: Change) -> bool {
        let entries = &self.walk.entries;
        let around = self.step_loop_around(at).map(|(_, id)| &self.shared.activities[id]);
        // Evolution strategies step an optimiser with no backward pass.
        let searches = entries[at].evidence.contains(Evidence::COMPUTES | Evidence::UPDATES);
        if entries[at].evidence.contains(Evidence::RUNS_A_MODEL)
            || searches && !self.shared.has_backward
        {
            let is_free =
                around.is_none_or(|it| it.differentiates() && self.role(at) != Role::Part);
            let is_enclosed = around.is_some() || !entries[0].is_loop() && at > 0;
            return is_free && !self.is_amid_a_step(at) && !(is_enclosed && change != Change::None);
        }
        entries[at].evidence.contains(Evidence::COMPUTES)
            && (entries[at].is_loop() || self.shared.named.is_some())
            && around.is_none()
            && !self.shared.has_model
    }

    /// Makes an entry's passes the steps of a new activity. The open pass is the first.
    pub(super) fn give_steps(&mut self, at: usize) {
        let entry = &self.walk.entries[at];
        let (start, is_partial) = (entry.start, entry.is_partial);
        let is_first_pass = entry.passes == 0;
        let id = self.shared.activities.add(entry.scope(), entry.stack, entry.evidence);
        self.set_role(at, Role::Steps(id));
        self.settle_doubts(at);
        self.doubt(Some(id), at);
        if let Some(pass) = &mut self.walk.pass {
            if pass.entry < at {
                pass.is_partial = is_partial;
                pass.first_call = None;
                pass.evidence = self.walk.entries[at].evidence;
                // The ops before the loop stay in the step, as the trace has them. Their time does not.
                if is_first_pass && start.0 > pass.start {
                    (pass.start, pass.overhead_before) = start;
                }
            }
            pass.entry = at;
            pass.activity = Some(id);
        }
        self.note_inner_steps(at, id);
        self.claim();
        // The first time of a lone call went by as no step.
        let activity = &mut self.shared.activities[id];
        if self.shared.lone_calls.contains_key(&activity.scope) {
            activity.steps += 1;
            self.announce_doubts();
            let step = Finished::untimed(id, &self.shared.activities[id], 1, self.time);
            self.shared.ledger.count(self.walk.thread, &step);
        }
    }

    /// Tells the entries around one that it has the steps of `id`.
    pub(super) fn note_inner_steps(&mut self, at: usize, id: ActivityId) {
        let activity = &self.shared.activities[id];
        let (differentiates, is_bare) = (activity.differentiates(), activity.is_bare());
        for outer in 0..at {
            let is_another = self.role(outer) != Role::Steps(id);
            let entry = &mut self.walk.entries[outer];
            entry.holds_steps = true;
            entry.is_spent |= match entry.scope() {
                handler @ Scope::Handler(..) if !is_bare => {
                    self.shared.activities.holding_steps.insert(handler);
                    true
                }
                Scope::Handler(..) | Scope::Test => false,
                Scope::Loop(_) | Scope::Unseen => differentiates && is_another,
            };
        }
    }
}
