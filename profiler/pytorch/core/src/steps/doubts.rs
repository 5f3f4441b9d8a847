//! Steps that may yet prove to be parts of a larger one.
//!
//! The first passes of an inner loop come before the loop around it has shown what it is. They are
//! written as steps, so that a rollout is counted as it happens. If the outer loop then proves to
//! have the steps, as one over prompts does, a revision joins them into its first.

use dltop_trace::{ActivityId, StepDoubts, StepRevision};

use super::Finder;
use super::activity::{Activity, Role};
use super::evidence::Evidence;
use super::pass::Pass;
use super::scope::Scope;

/// A reader follows the run once more for each index that is in doubt.
const MAX_ANNOUNCED: usize = 4;
/// A loop that trains, or has gradients off, for more steps than this is no part of a training step,
/// as a GAN's loop for its critic or a teacher's is.
pub(super) const MAX_INNER_STEPS: u64 = 128;

#[derive(Clone, Copy)]
pub(super) struct Doubt {
    /// The activity whose steps these are. `None` where a step has been ended early, for a loop
    /// that runs a model and has yet to show that it has steps.
    pub activity: Option<ActivityId>,
    /// The index of the first step.
    from: u64,
    /// How many entries have been running since then.
    pub depth: usize,
    /// The pass that was open then.
    pass: Pass,
    /// The activity that got a step by the early end.
    ended_early: Option<ActivityId>,
    is_announced: bool,
    is_likely: bool,
}

impl Finder<'_> {
    /// Notes that the steps from the open pass on may be joined by one of the first `depth` entries.
    pub(super) fn doubt(&mut self, activity: Option<ActivityId>, depth: usize) {
        let Some(pass) = self.walk.pass else { return };
        if activity.is_some() && !self.may_join(depth) {
            return self.walk.doubts.retain(|doubt| doubt.activity.is_some());
        }
        let from = self.shared.ledger.next_index();
        let inside = self.step_loop_around(depth).map_or(0, |(at, _)| at + 1);
        let is_undecided = |at: usize| {
            matches!(self.walk.entries[at].scope(), Scope::Loop(_)) && self.role(at) != Role::Around
        };
        let is_likely = activity.is_none()
            || pass.evidence.awaits_backward()
            || (inside..depth).next_back().is_some_and(is_undecided);
        let announced = self.announced_doubts().from;
        let is_announced = announced.len() < MAX_ANNOUNCED || announced.contains(&from);
        let ended_early = None;
        let doubt = Doubt { activity, from, depth, pass, ended_early, is_announced, is_likely };
        self.walk.doubts.push(doubt);
    }

    /// Whether one of the first `depth` entries may yet take the steps within it for parts of its own.
    fn may_join(&self, depth: usize) -> bool {
        let mut open = (0..depth).rev().take_while(|&at| self.role(at) != Role::Around);
        open.any(|at| self.walk.entries[at].is_loop())
    }

    /// Notes that the open pass, which the last doubt is about, has been ended as a step of `id`.
    pub(super) fn note_early_end(&mut self, id: ActivityId) {
        if let Some(doubt) = self.walk.doubts.last_mut() {
            doubt.ended_early = Some(id);
        }
    }

    /// The position of the first doubt that arose within the current pass of an entry.
    pub(super) fn first_doubt_within(&self, entry: usize) -> usize {
        self.walk.doubts.partition_point(|doubt| doubt.depth <= entry)
    }

    /// The activities of the doubts from a position on, each with its own position.
    pub(super) fn doubted(&self, first: usize) -> impl Iterator<Item = (usize, &Activity)> {
        let doubts = self.walk.doubts.iter().enumerate().skip(first);
        doubts.filter_map(|(at, doubt)| Some((at, &self.shared.activities[doubt.activity?])))
    }

    /// Leaves what arose within an entry to those around it, as its pass has ended.
    pub(super) fn settle_doubts(&mut self, entry: usize) {
        let first = self.first_doubt_within(entry);
        if self.may_join(entry) {
            self.walk.doubts[first..].iter_mut().for_each(|doubt| doubt.depth = entry);
        } else {
            self.walk.doubts.truncate(first);
        }
    }

    /// Takes the loops around a long training loop for epochs.
    pub(super) fn settle_long_training(&mut self, entry: usize, id: ActivityId) {
        let activity = &self.shared.activities[id];
        let is_long = activity.trains && activity.steps > MAX_INNER_STEPS;
        if is_long && self.walk.doubts.iter().any(|doubt| doubt.activity == Some(id)) {
            self.walk.doubts.clear();
            // The loop around one of small batches may have its steps too.
            let own = (0..entry).find(|&at| self.role(at) == Role::Steps(id));
            self.mark_as_around(own.unwrap_or(entry));
        }
    }

    /// Joins the steps that a backward pass of an entry has read, or that ran one themselves.
    pub(super) fn join_inputs(&mut self, entry: usize) {
        let first_within = self.first_doubt_within(entry);
        // No op shows what has read a result from before a gap. With gradients on, and before any
        // backward pass, it is most likely that one.
        let is_unseen =
            self.walk.doubts.get(first_within).is_some_and(|doubt| {
                doubt.activity.is_some() && !self.shared.captures(&doubt.pass)
            });
        let is_input = |it: &Activity| match it.evidence.contains(Evidence::RECORDS_GRADIENTS) {
            _ if it.differentiates() => true,
            true => it.is_read || is_unseen,
            false => it.is_read && it.steps <= MAX_INNER_STEPS,
        };
        let Some((mut first, _)) = self.doubted(first_within).find(|(_, it)| is_input(it)) else {
            return;
        };
        // A step that was ended early goes on too.
        let doubts = &self.walk.doubts[first_within..first];
        if let Some(early) = doubts.iter().position(|doubt| doubt.activity.is_none()) {
            first = first_within + early;
        }
        self.join_steps(first, |it| if is_input(it) { Role::Part } else { Role::Undecided });
    }

    /// Takes back an early end, if no step has followed it. Returns whether there was one.
    pub(super) fn undo_early_end(&mut self) -> bool {
        let is_last = |doubt: &Doubt| self.shared.ledger.finished <= doubt.from + 1;
        let is_early_end =
            self.walk.doubts.last().is_some_and(|it| it.activity.is_none() && is_last(it));
        if is_early_end {
            self.join_steps(self.walk.doubts.len() - 1, |_| Role::Part);
        }
        is_early_end
    }

    /// Makes one open pass of the steps of the doubts from a position on, and gives their loops new
    /// roles. If another thread's steps lie among them, they stay as they are.
    pub(super) fn join_steps(&mut self, first: usize, role: impl Fn(&Activity) -> Role) {
        let doubts = self.walk.doubts.split_off(first);
        let Some(&Doubt { from, mut pass, depth, is_announced, .. }) = doubts.first() else {
            return;
        };
        let activities = &mut self.shared.activities;
        let dissolved = || doubts.iter().filter_map(|doubt| doubt.activity);
        let ended_early = || {
            let all = doubts.iter().filter_map(|doubt| doubt.ended_early);
            all.filter(|id| !dissolved().any(|other| other == *id))
        };
        let mut steps = ended_early().count() as u64;
        let mut evidence = Evidence::empty();
        for id in dissolved() {
            steps += activities[id].steps;
            evidence |= activities[id].evidence;
            let (scope, role) = (activities[id].scope, role(&activities[id]));
            activities.roles.retain(|_, known| *known != Role::Steps(id));
            activities.roles.insert(scope, role);
        }
        if let Some(around) = self.walk.entries.iter_mut().take(depth).next_back() {
            around.evidence |= evidence;
        }
        pass.evidence |= evidence | self.walk.pass.map(|open| open.evidence).unwrap_or_default();
        pass.entry = pass.entry.min(self.walk.entries.len().saturating_sub(1));
        for (at, entry) in self.walk.entries.iter_mut().enumerate().skip(pass.entry) {
            entry.is_spent = false;
            entry.holds_steps =
                self.walk.doubts.iter().any(|it| it.depth > at && it.activity.is_some());
        }
        let is_revised = is_announced && self.shared.ledger.finished == from + steps;
        if is_revised {
            dissolved().for_each(|id| activities[id].steps = 0);
            ended_early().for_each(|id| activities[id].steps -= 1);
        }
        // Otherwise what is left of the pass would be a step with few of its ops.
        pass.is_partial |= !is_revised;
        pass.is_long = true;
        // The steps join the interval under way, so that must be a step by then.
        self.walk.pass = Some(pass);
        self.claim();
        if is_revised {
            self.shared.ledger.revise(StepRevision { from, joins: true });
        }
        if !self.shared.captures(&pass) {
            self.shared.ledger.abandon(self.walk.thread, self.time);
        }
    }

    /// Tells the trace which steps are in doubt. It must know before the first of them ends.
    pub(super) fn announce_doubts(&mut self) {
        let doubts = self.announced_doubts();
        self.shared.ledger.announce(doubts);
    }

    fn announced_doubts(&self) -> StepDoubts {
        let all = self.others.iter().flat_map(|walks| walks.iter()).chain([&*self.walk]);
        let announced = all.flat_map(|walk| &walk.doubts).filter(|doubt| doubt.is_announced);
        let mut from: Vec<_> = announced.map(|doubt| doubt.from).collect();
        from.sort_unstable();
        from.dedup();
        let holds_training = self.doubted(0).any(|(_, activity)| activity.differentiates());
        let last = self.walk.doubts.len().saturating_sub(1);
        let is_likely = |&(at, doubt): &(usize, &Doubt)| match doubt.activity {
            Some(_) => doubt.is_likely && !holds_training,
            None => at == last,
        };
        let likely = self.walk.doubts.iter().enumerate().find(is_likely);
        StepDoubts { from, likely: likely.map(|(_, doubt)| doubt.from) }
    }
}
