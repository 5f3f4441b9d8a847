//! Finds the steps of a program that marks none.
//!
//! A step is one pass of the step loop. In training, that is the innermost loop that holds both
//! the backward pass and the optimiser's step. Elsewhere it is the outermost loop.

use std::{mem, ptr};

use dltop_trace::{Owner, StepBegin, StepCause, StepEnd, ThreadId, Timestamp};

use crate::event::{Event, Now};
use crate::op::Name;
use crate::path::{CallPath, Level, levels, user_levels};
use crate::stack::{FrameFlags, Node, Stack};

/// What a thread is about to do.
#[derive(Clone, Copy, PartialEq)]
pub enum Observation<'a> {
    /// An op of the forward pass.
    Op(&'a Name),
    /// A call of a region of `torch.compile`.
    CompiledCall,
    /// A backward pass.
    Backward,
    /// An optimiser's step.
    OptimizerStep,
    /// Fetching a batch, or zeroing gradients.
    Other,
}

/// A step has begun or ended. The thread that has found this gathers what
/// [`State::mark_steps`](crate::State::mark_steps) needs, which is slow, and then calls that.
#[derive(Clone, Copy)]
pub struct StepBoundary {
    /// The loop of the step that begins.
    pub step_loop: Option<Level>,
}

/// How much a pass looks like a step.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum StepEvidence {
    /// It only made, copied or filled tensors.
    #[default]
    None,
    Computes,
    RunsAModel,
}

/// Tells the call of an op from the others in its pass.
#[derive(PartialEq)]
struct OpKey {
    stack: Option<&'static Stack>,
    modules: u64,
    name: Name,
}

impl OpKey {
    fn new(path: &CallPath, name: &Name) -> Self {
        Self { stack: path.stack(), modules: path.modules, name: name.clone() }
    }
}

/// One pass of a loop, which may prove to be a step.
struct Pass {
    thread: ThreadId,
    /// `None` where the optimiser steps in no loop that can be seen.
    level: Option<Level>,
    stack: Option<&'static Stack>,
    evidence: StepEvidence,
    /// When this op is called again, the loop has begun another pass.
    first_op: Option<OpKey>,
    ops: u64,
    /// Whether only a part of it was seen.
    is_partial: bool,
}

/// The step finder. All threads share it, and one at a time marks the steps.
#[derive(Default)]
pub struct Steps {
    /// A data loader's worker has no steps.
    pub(crate) is_enabled: bool,
    /// Whether the user has named the step loop, so that none is looked for.
    is_named: bool,
    open: Option<Pass>,
    finished: u64,
    /// The ends and beginnings that have been found, and are yet to be written.
    pub(crate) boundaries: Vec<Event<'static>>,
    /// The most that any step has had.
    evidence: StepEvidence,
    /// The thread of the last step.
    leader: Option<ThreadId>,
    /// Autograd's thread for a device, which the open pass waits for.
    autograd_thread: Option<ThreadId>,
    training_loops: Vec<Level>,
    /// The loops around those, such as the one over epochs.
    outer_loops: Vec<Level>,
    around_backward: Vec<Level>,
    /// The frames at the last observation.
    previous: Vec<&'static Node>,
    /// Whether the next pass follows a gap in the recording.
    follows_gap: bool,
    last_activity: Timestamp,
    overhead_ns: u64,
    /// The part of that which came after the last activity.
    late_overhead_ns: u64,
}

impl Steps {
    /// With `is_named`, only the loop that a [`SourceFile`](crate::SourceFile) names has steps.
    pub fn new(is_enabled: bool, is_named: bool) -> Self {
        Self { is_enabled, is_named, ..Self::default() }
    }

    /// How many steps have ended.
    pub fn finished(&self) -> u64 {
        self.finished
    }

    /// Notes that a thread worked until `now`, and that the probe then took `overhead_ns`.
    #[inline]
    pub fn active_until(&mut self, now: Now, overhead_ns: u64) {
        if self.waits_for(now.thread) {
            self.last_activity = now.time;
            self.late_overhead_ns = overhead_ns;
            self.overhead_ns += overhead_ns;
        }
    }

    /// Notes time that the probe took on `thread` before the program's work.
    #[inline]
    pub fn charge(&mut self, thread: ThreadId, overhead_ns: u64) {
        if self.waits_for(thread) {
            self.overhead_ns += overhead_ns;
        }
    }

    /// Follows a thread to `path`.
    pub fn observe(
        &mut self,
        path: &CallPath,
        observation: Observation<'_>,
        time: Timestamp,
    ) -> Option<StepBoundary> {
        let boundaries_before = self.boundaries.len();
        if !self.is_enabled || path.nodes.is_empty() || !self.may_lead(path, observation) {
            return None;
        }
        if observation == Observation::Backward
            || path.flags().contains(FrameFlags::STARTING_BACKWARD)
        {
            self.around_backward = user_levels(&path.nodes).collect();
        }
        if observation == Observation::OptimizerStep {
            self.learn_training_loop(path);
        }
        let level = self.step_loop(path);
        match &self.open {
            // Only the optimiser's step ends such a pass.
            Some(Pass { level: None, .. }) => {}
            Some(pass) if pass.level != level => self.finish_loop(),
            Some(pass) if self.is_next_pass(pass, path, observation) => self.close(time),
            _ => {}
        }
        if self.open.is_none()
            && let Some(level) = level
        {
            let now = Now { thread: path.thread, time };
            self.begin(Some(level), Some(path.nodes[level.depth].stack), now);
        }
        if let Some(pass) = &mut self.open {
            match observation {
                Observation::Op(name) => {
                    pass.ops += 1;
                    // A recording may begin inside an op, whose inner ops then look like top-level
                    // ones and never recur. So a partial pass picks a later op from time to time.
                    if pass.first_op.is_none() || pass.is_partial && pass.ops.is_power_of_two() {
                        pass.first_op = Some(OpKey::new(path, name));
                    }
                }
                Observation::Other => {}
                _ => pass.evidence = StepEvidence::RunsAModel,
            }
        }
        let pairs = self.previous.iter().zip(&path.nodes);
        let kept = pairs.take_while(|(old, new)| ptr::eq(**old, **new)).count();
        self.previous.truncate(kept);
        self.previous.extend_from_slice(&path.nodes[kept..]);
        (self.boundaries.len() > boundaries_before)
            .then(|| StepBoundary { step_loop: self.step_level() })
    }

    /// Where no loop can be seen, steps run from one optimiser's step to the next.
    pub fn optimizer_ended(&mut self, now: Now) -> Option<StepBoundary> {
        if !self.is_enabled || self.is_named || self.step_level().is_some() {
            return None;
        }
        self.close(now.time);
        self.follows_gap = false;
        self.begin(None, None, now);
        Some(StepBoundary { step_loop: None })
    }

    /// Ends the open pass where its work ended, as its loop is over.
    pub fn finish_loop(&mut self) {
        if let Some(pass) = &mut self.open {
            pass.is_partial |= pass.level.is_none();
        }
        self.overhead_ns = self.overhead_ns.saturating_sub(self.late_overhead_ns);
        self.close(self.last_activity);
    }

    /// Whether the user has named a step loop in which no step was found.
    pub fn missed_named_loop(&self) -> bool {
        self.is_named && self.is_enabled && self.finished == 0
    }

    /// The next observation follows a gap, in the middle of whatever the program is doing.
    pub(crate) fn begin_gap(&mut self) {
        self.open = None;
        self.boundaries.clear();
        self.follows_gap = true;
    }

    pub(crate) fn has_open_pass(&self) -> bool {
        self.open.is_some()
    }

    /// The loop of the open pass, where one can be seen.
    fn step_level(&self) -> Option<Level> {
        self.open.as_ref()?.level
    }

    /// Whether the recording began in the middle of the open pass.
    pub(crate) fn is_in_mid_step(&self) -> bool {
        self.open.as_ref().is_none_or(|pass| pass.is_partial)
    }

    /// Counts steps that were not captured.
    pub(crate) fn skip(&mut self, steps: u64) {
        self.finished += steps;
    }

    /// Notes that `thread` runs the open pass's backward ops on a device.
    pub(crate) fn note_autograd_thread(&mut self, thread: ThreadId) {
        self.autograd_thread = Some(thread);
    }

    /// Notes that an op computed something new from tensors.
    pub(crate) fn note_computation(&mut self, thread: ThreadId, flags: FrameFlags) {
        if let Some(pass) = self.open.as_mut().filter(|pass| pass.thread == thread) {
            let in_model = flags.contains(FrameFlags::CALLING_A_MODULE);
            let evidence = if in_model { StepEvidence::RunsAModel } else { StepEvidence::Computes };
            pass.evidence = pass.evidence.max(evidence);
        }
    }

    /// Notes that weights are updated here, by an optimiser or by hand.
    pub(crate) fn learn_training_loop(&mut self, path: &CallPath) {
        if self.is_named {
            return;
        }
        let around: Vec<Level> = user_levels(&path.nodes).collect();
        let with_backward = around.iter().rposition(|level| self.around_backward.contains(level));
        let Some(index) = with_backward.filter(|&at| !self.training_loops.contains(&around[at]))
        else {
            return;
        };
        // The passes so far were those of a loop inside this one, such as a GAN's for its critic.
        if self.outer_loops.contains(&around[index]) {
            self.finished = 0;
            if let Some(Pass { level: Some(level), .. }) = &mut self.open {
                *level = around[index];
            }
        }
        self.training_loops.push(around[index]);
        self.outer_loops.extend(&around[..index]);
        // The open pass was taken for one of an outer loop. It is this loop's first.
        let level = self.step_loop(path);
        if let Some(pass) = &mut self.open
            && pass.level.is_some_and(|own| around.contains(&own))
        {
            pass.level = level;
            pass.stack = level.map(|level| path.nodes[level.depth].stack);
            pass.first_op = None;
        }
    }

    #[inline]
    fn waits_for(&self, thread: ThreadId) -> bool {
        let is_autograd = self.autograd_thread == Some(thread);
        self.open.as_ref().is_some_and(|pass| pass.thread == thread || is_autograd)
    }

    /// One thread marks steps. Another takes over only when it has better evidence.
    fn may_lead(&mut self, path: &CallPath, observation: Observation<'_>) -> bool {
        let Some(pass) = self.open.as_mut().filter(|pass| pass.thread != path.thread) else {
            return true;
        };
        let runs_model = path.flags().contains(FrameFlags::CALLING_A_MODULE);
        // A background thread's loop may have opened the pass while the leader was between two loops.
        let has_model = pass.evidence == StepEvidence::RunsAModel
            || self.evidence == StepEvidence::RunsAModel && self.leader == Some(pass.thread);
        let takes_over = observation == Observation::OptimizerStep
            && self.training_loops.is_empty()
            || runs_model && !has_model;
        if takes_over {
            pass.is_partial = true;
            self.finish_loop();
        }
        takes_over
    }

    fn step_loop(&self, path: &CallPath) -> Option<Level> {
        let node = |level: &Level| path.nodes[level.depth];
        if self.is_named {
            let is_named = |it: &Level| node(it).stack.file.named_loop == Some(it.source_loop);
            return levels(&path.nodes).find(is_named);
        }
        let is_candidate = |level: &Level| {
            !self.outer_loops.contains(level)
                && !node(level)
                    .flags
                    .intersects(FrameFlags::SETTING_UP | FrameFlags::CALLING_A_MODULE)
        };
        let training = user_levels(&path.nodes).find(|level| self.training_loops.contains(level));
        training.or_else(|| user_levels(&path.nodes).find(is_candidate))
    }

    /// Whether the step loop, and no loop inside it, has begun another pass since the last observation.
    fn is_next_pass(&self, pass: &Pass, path: &CallPath, observation: Observation<'_>) -> bool {
        let nesting = |level: Level| (level.depth, level.source_loop.number);
        if path.advanced.zip(pass.level).is_some_and(|(it, own)| nesting(it) <= nesting(own)) {
            return true;
        }
        let mut pairs = self.previous.iter().zip(&path.nodes);
        if let Some(depth) = pairs.position(|(old, new)| old.stack != new.stack) {
            let (old, new) = (self.previous[depth], path.nodes[depth]);
            if old.position.code == new.position.code && new.position.offset < old.position.offset {
                let holds_both =
                    |it: &Level| it.depth < depth || old.loops.contains(&it.source_loop);
                let innermost = levels(&path.nodes[..=depth]).filter(holds_both).last();
                // Code outside Python, such as autograd's engine, also calls a function again.
                let is_jump = new.owner != Owner::Framework
                    && !new.flags.contains(FrameFlags::STARTING_BACKWARD);
                if innermost == pass.level && is_jump {
                    return true;
                }
            }
        }
        // A loop around a single call need not move at all in any frame of the user's.
        let Observation::Op(name) = observation else { return false };
        pass.first_op == Some(OpKey::new(path, name))
            && pass.evidence > StepEvidence::None
            && user_levels(&path.nodes).last() == pass.level
            && (path.modules != 0 || levels(&path.nodes).last() == pass.level)
    }

    fn begin(&mut self, level: Option<Level>, stack: Option<&'static Stack>, now: Now) {
        let Now { thread, time } = now;
        let (evidence, is_partial) = (StepEvidence::None, mem::take(&mut self.follows_gap));
        self.open =
            Some(Pass { thread, level, stack, evidence, first_op: None, ops: 0, is_partial });
        self.last_activity = time;
        self.overhead_ns = 0;
        self.late_overhead_ns = 0;
        self.autograd_thread = None;
        self.boundaries.push(Event::StepBegin(StepBegin { index: self.finished, time }));
    }

    fn close(&mut self, time: Timestamp) {
        let Some(pass) = self.open.take() else { return };
        let cause = match (pass.evidence, pass.level) {
            (evidence, _) if pass.is_partial || evidence < self.evidence => StepCause::Abandoned,
            (StepEvidence::None, _) => StepCause::Abandoned,
            (StepEvidence::Computes, _) => StepCause::BareLoop,
            (_, Some(level)) if !self.training_loops.contains(&level) => StepCause::Loop,
            _ => StepCause::Optimizer,
        };
        if cause != StepCause::Abandoned {
            // The loops before the model's only prepared for it.
            self.finished = if pass.evidence > self.evidence { 1 } else { self.finished + 1 };
            self.evidence = pass.evidence;
            self.leader = Some(pass.thread);
        }
        let loop_line = pass.level.map(|level| level.source_loop.line);
        let end = StepEnd { cause, stack: None, loop_line, overhead_ns: self.overhead_ns, time };
        self.boundaries.push(Event::StepEnd(pass.stack, end));
    }
}
