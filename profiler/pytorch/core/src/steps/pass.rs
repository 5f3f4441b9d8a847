//! Opens and closes a thread's passes.

use dltop_trace::{ActivityId, OpId, StepRevision, Timestamp};

use super::Finder;
use super::activity::{Activity, FirstCall, Role};
use super::evidence::Evidence;
use super::ledger::{Finished, Rank, Recorded};
use super::scope::Scope;
use super::walk::Walk;

/// What a thread is doing that may prove to be a step.
#[derive(Clone, Copy)]
pub(super) struct Pass {
    /// The position of the entry whose next pass, or whose end, ends it.
    pub entry: usize,
    pub activity: Option<ActivityId>,
    pub evidence: Evidence,
    pub first_call: Option<FirstCall>,
    pub start: Timestamp,
    /// The thread's overhead, and the last op, at its start.
    pub overhead_before: u64,
    pub op_before: OpId,
    /// Its ops so far, with those inside others.
    pub ops: u64,
    /// Its calls of outermost modules so far.
    pub calls: u64,
    /// The window, or the pause between two, in which it began.
    pub period: u64,
    /// Whether the recording began within it.
    pub is_partial: bool,
    /// Whether it has been joined from many or has compiled, so that its ends hardly count in its time.
    pub is_long: bool,
}

/// How a pass ends.
#[derive(Clone, Copy)]
pub(super) enum Ending {
    /// The next begins now. Between windows, this many may have gone by.
    Next(u64),
    /// Something else begins now.
    Interrupted,
    /// The thread has left it, at some time since it was last seen.
    Left,
}

/// When a step ended.
struct Timing {
    end: Timestamp,
    /// The probe's own time that came after that.
    late_ns: u64,
    is_timed: bool,
}

impl Timing {
    fn in_a_window(
        walk: &Walk,
        pass: &Pass,
        activity: &mut Activity,
        ending: Ending,
        now: Timestamp,
    ) -> Self {
        let (last_op, late_ns) = (walk.last_activity, walk.late_overhead_ns);
        let tail_ns = now.ns_since(last_op).saturating_sub(late_ns);
        match (activity.scope, ending) {
            (_, Ending::Interrupted) => Self { end: now, late_ns: 0, is_timed: true },
            // A request ends with its last op, and not when the next one comes.
            (Scope::Handler(..), _) => Self { end: last_op, late_ns, is_timed: true },
            (_, Ending::Next(_)) => {
                activity.tails_ns = [activity.tails_ns[1], tail_ns];
                Self { end: now, late_ns: 0, is_timed: true }
            }
            // Nothing shows where a loop's last pass ends. It gets no more than those before it took.
            (_, Ending::Left) => {
                let own_ns = activity.tails_ns.into_iter().fold(tail_ns, u64::min);
                let end = Timestamp(last_op.0 + own_ns);
                activity.ends_promptly = tail_ns - own_ns <= end.ns_since(pass.start) / 10;
                Self { end, late_ns, is_timed: true }
            }
        }
    }

    fn between_windows(activity: &Activity, ending: Ending, now: Timestamp) -> Self {
        let is_timed = match (activity.scope, ending) {
            (Scope::Handler(..), _) | (_, Ending::Interrupted) => false,
            (_, Ending::Next(_)) => true,
            (_, Ending::Left) => activity.ends_promptly,
        };
        Self { end: now, late_ns: 0, is_timed }
    }
}

impl Finder<'_> {
    /// Opens a pass for whichever entry is likeliest to have steps.
    pub(super) fn open_pass(&mut self, evidence: Evidence) {
        let Some((entry, activity)) = self.likeliest_entry(evidence) else { return };
        self.announce_doubts();
        self.walk.pass = Some(Pass {
            entry,
            activity,
            evidence: Evidence::empty(),
            first_call: None,
            start: self.time,
            overhead_before: self.walk.overhead_ns,
            op_before: self.shared.last_op,
            ops: 0,
            calls: 0,
            // A loop's pass may have begun before the window did.
            period: if self.walk.entries[entry].is_loop() {
                self.walk.period
            } else {
                self.shared.period
            },
            is_partial: self.walk.entries[entry].is_partial,
            is_long: false,
        });
        self.walk.last_activity = self.time;
        self.walk.late_overhead_ns = 0;
        self.claim();
        if let Some(id) = activity {
            self.shared.ask_for_window(id);
        }
    }

    /// The innermost entry that is known to have steps, or else the outermost that may.
    fn likeliest_entry(&self, evidence: Evidence) -> Option<(usize, Option<ActivityId>)> {
        let is_in_a_step_loop = self.step_loop_around(self.walk.entries.len()).is_some();
        let mut outermost = None;
        for (at, entry) in self.walk.entries.iter().enumerate().rev() {
            let role = self.role(at);
            if entry.is_spent || role == Role::Around {
                break;
            }
            match role {
                Role::Steps(id) if !entry.is_enclosed => return Some((at, Some(id))),
                Role::Part if is_in_a_step_loop => {}
                _ if entry.scope() == Scope::Unseen || entry.is_enclosed => {}
                _ if entry.running.may_infer || evidence.contains(Evidence::BACKWARD) => {
                    outermost = Some((at, None));
                }
                _ => {}
            }
        }
        outermost
    }

    /// A window has begun for what the thread has just begun, so that pass is captured after all.
    pub(super) fn capture_new_pass(&mut self) {
        let Some(pass) = self.walk.pass.as_mut().filter(|pass| pass.start == self.time) else {
            return;
        };
        pass.period = self.shared.period;
        pass.evidence -= Evidence::PRESUMED;
        self.walk.period = self.shared.period;
        self.claim();
    }

    /// Offers the open pass to the trace, if all its ops are captured.
    pub(super) fn claim(&mut self) {
        let Some(pass) = self.walk.pass.filter(|pass| self.shared.captures(pass)) else { return };
        let activity = pass.activity.map(|id| &self.shared.activities[id]);
        let evidence = pass.evidence | activity.map(|it| it.evidence).unwrap_or_default();
        let rank = if evidence.contains(Evidence::BACKWARD) {
            Rank::Training
        } else if evidence.intersects(Evidence::MODEL) {
            Rank::Model
        } else if activity.is_some() {
            Rank::Bare
        } else {
            Rank::Unknown
        };
        self.shared.ledger.claim(self.walk.thread, rank, self.time);
    }

    pub(super) fn abandon_pass(&mut self) {
        if self.walk.pass.take().is_some() {
            self.announce_doubts();
            self.shared.ledger.abandon(self.walk.thread, self.time);
        }
    }

    /// Ends the open pass as a step of its activity, if it did enough for that. Returns whether it did.
    pub(super) fn close_pass(&mut self, ending: Ending) -> bool {
        let Some(pass) = self.walk.pass else { return false };
        if let Some(id) = self.estimated_activity() {
            let activity = &mut self.shared.activities[id];
            activity.estimate += activity.steps_with(pass.ops, activity.captured_ops);
            self.abandon_pass();
            return false;
        }
        let Some(id) = pass.activity.filter(|&id| self.is_a_step(&pass, id)) else {
            self.abandon_pass();
            return false;
        };
        self.announce_doubts();
        self.walk.pass = None;
        let shared = &mut *self.shared;
        let id = shared.activities.for_pass(id, pass.first_call, pass.evidence);
        let activity = &mut shared.activities[id];
        let entry = &self.walk.entries[pass.entry];
        let own = if entry.scope() == activity.scope { entry.evidence } else { Evidence::empty() };
        activity.evidence |= own | (pass.evidence - Evidence::UPDATES - Evidence::FETCHES);
        activity.trains |= pass.evidence.contains(Evidence::UPDATES);

        let Timing { end, late_ns, is_timed } = match shared.is_capturing {
            true => Timing::in_a_window(self.walk, &pass, activity, ending, self.time),
            false => Timing::between_windows(activity, ending, self.time),
        };
        // Between windows a pass is first seen some way in, so one across a window's edge has a wrong time.
        let is_timed = is_timed && (pass.period == shared.period || pass.is_long);
        let steps = match ending {
            Ending::Next(passes) if !shared.is_capturing && !activity.is_marked() => passes,
            _ => 1,
        };
        let overhead_ns = (self.walk.overhead_ns - pass.overhead_before).saturating_sub(late_ns);
        let step = Finished { id, activity, steps, start: pass.start, end, overhead_ns, is_timed };
        match shared.ledger.finish(self.walk.thread, &step, self.time) {
            Recorded::Dropped => return false,
            Recorded::Counted => {}
            Recorded::Captured => {
                activity.captured_steps += 1;
                let step_ns = end.ns_since(pass.start).saturating_sub(overhead_ns);
                activity.shortest_ns = activity.shortest_ns.min(step_ns);
                // The first may have been joined from others, or hold what came before its loop.
                if activity.steps > 0 {
                    activity.captured_ops += pass.ops;
                    activity.captured_calls += pass.calls;
                }
                shared.news.captured = Some(id);
            }
        }
        shared.stepping_activities += usize::from(activity.steps == 0);
        activity.steps += steps;
        shared.ask_for_window(id);
        true
    }

    fn is_a_step(&self, pass: &Pass, id: ActivityId) -> bool {
        let activity = &self.shared.activities[id];
        let may_be_bare = activity.scope == Scope::Test || !self.shared.has_model;
        let is_unseen_call =
            pass.evidence.contains(Evidence::CALLS_A_MODULE) && !self.shared.captures(pass);
        let is_presumed =
            (is_unseen_call || pass.evidence.contains(Evidence::PRESUMED)) && !activity.is_bare();
        !pass.is_partial
            && (pass.evidence.intersects(Evidence::MODEL)
                || is_presumed
                || may_be_bare && pass.evidence.intersects(Evidence::COMPUTES | Evidence::PRESUMED))
    }

    /// The first pass that runs a model shows that all steps so far only prepared for it.
    pub(super) fn note_first_model(&mut self) {
        if !self.walk.doubts.is_empty() {
            self.join_steps(0, |_| Role::Undecided);
        }
        self.shared.withdraw_bare_steps();
        for entry in &mut self.walk.entries {
            entry.holds_steps = false;
        }
        if let Some(pass) = &mut self.walk.pass {
            pass.activity.take_if(|id| self.shared.activities[*id].is_bare());
        }
    }
}

impl super::Shared {
    /// Whether every op of a pass has been captured so far.
    pub(super) fn captures(&self, pass: &Pass) -> bool {
        self.is_capturing && pass.period == self.period
    }

    pub(super) fn withdraw_bare_steps(&mut self) {
        if std::mem::replace(&mut self.has_model, true) || self.ledger.finished == 0 {
            return;
        }
        self.ledger.revise(StepRevision { from: 0, joins: false });
        self.activities.roles.values_mut().for_each(|role| *role = Role::Undecided);
    }
}
