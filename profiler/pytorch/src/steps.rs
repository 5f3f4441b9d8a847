//! Finds the steps of a program that marks none.
//!
//! A step is one pass of the step loop. In training, that is the innermost loop that holds both
//! the backward pass and the optimiser's step. Elsewhere it is the outermost loop.

use std::mem;
use std::sync::Arc;

use dltop_record::{Writer, thread_id};
use dltop_trace::{
    NameId, Owner, Record, StackId, StepBegin, StepCause, StepEnd, ThreadId, Timestamp,
};

use crate::gpu;
use crate::levels::{Level, levels, own_levels};
use crate::stacks::{Doing, Node, Path, named_step};

/// What a thread is about to do.
#[derive(Clone, Copy, PartialEq)]
pub enum Event {
    /// An op of the model, by its name.
    Op(NameId),
    CompiledCall,
    Backward,
    OptimizerStep,
    Other,
}

/// How much a pass looks like a step.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
enum Substance {
    /// It only made, copied or filled tensors.
    #[default]
    None,
    Computes,
    RunsAModel,
}

struct Pass {
    thread: ThreadId,
    /// `None` where the optimiser steps in no loop that can be seen.
    level: Option<Level>,
    stack: Option<StackId>,
    substance: Substance,
    /// Its first op, whose return means that the loop has gone round.
    first_op: Option<(Option<StackId>, u64, NameId)>,
    ops: u64,
    /// Whether the recording began in the middle of it.
    partial: bool,
}

#[derive(Default)]
pub struct Steps {
    enabled: bool,
    /// Whether the user has named the step loop, so that none is looked for.
    is_named: bool,
    open: Option<Pass>,
    finished: u64,
    /// The ends and beginnings that have been found, and are yet to be written.
    marks: Vec<Record>,
    /// The most that any step has had.
    substance: Substance,
    /// The thread of the last step.
    leader: Option<ThreadId>,
    /// Autograd's thread for a device, which the open pass waits for.
    deputy: Option<ThreadId>,
    training_loops: Vec<Level>,
    /// The loops around those, such as the one over epochs.
    outer_loops: Vec<Level>,
    around_backward: Vec<Level>,
    previous: Vec<Arc<Node>>,
    rejoined: bool,
    last_activity: Timestamp,
    overhead_ns: u64,
    /// The part of that which came after the last activity.
    late_overhead_ns: u64,
}

impl Steps {
    pub fn new(enabled: bool) -> Self {
        Self { enabled, is_named: named_step().is_some(), ..Self::default() }
    }

    /// A new recording has begun, in the middle of whatever the program is doing.
    pub fn rejoin(&mut self) {
        (self.open, self.rejoined) = (None, true);
    }

    pub fn are_marked(&self) -> bool {
        self.enabled
    }

    pub fn finished(&self) -> u64 {
        self.finished
    }

    /// The loop of the pass under way, where one can be seen.
    pub fn open_pass(&self) -> Option<Option<Level>> {
        self.open.as_ref().map(|pass| pass.level)
    }

    /// Whether the recording began in the middle of the pass under way.
    pub fn is_in_mid_step(&self) -> bool {
        self.open.as_ref().is_none_or(|pass| pass.partial)
    }

    pub fn take_marks(&mut self) -> Vec<Record> {
        mem::take(&mut self.marks)
    }

    /// Counts steps that went by uncaptured.
    pub fn skip(&mut self, steps: u64) {
        self.finished += steps;
    }

    /// Notes that this thread runs the open pass's backward ops on a device.
    pub fn deputise(&mut self) {
        self.deputy = Some(thread_id());
    }

    /// Notes that the program worked until `time`, and that the probe then took `overhead_ns`.
    pub fn active_until(&mut self, time: Timestamp, overhead_ns: u64) {
        if self.waits_for_this_thread() {
            let overhead_ns = gpu::unhidden(overhead_ns);
            (self.last_activity, self.late_overhead_ns) = (time, overhead_ns);
            self.overhead_ns += overhead_ns;
        }
    }

    /// Notes time that the probe took before an op.
    pub fn charge(&mut self, overhead_ns: u64) {
        if self.waits_for_this_thread() {
            self.overhead_ns += gpu::unhidden(overhead_ns);
        }
    }

    /// Notes that an op computed something new from tensors.
    pub fn computed(&mut self, doing: Doing) {
        if let Some(pass) = self.own_pass() {
            let in_model = doing.contains(Doing::CALLING_A_MODULE);
            pass.raise(if in_model { Substance::RunsAModel } else { Substance::Computes });
        }
    }

    /// Follows a thread to `path`.
    pub fn observe(&mut self, path: &Path, event: Event, now: Timestamp) {
        if !self.enabled || path.nodes.is_empty() || !self.may_lead(path, event) {
            return;
        }
        if event == Event::Backward || path.doing().contains(Doing::STARTING_BACKWARD) {
            self.around_backward = own_levels(&path.nodes).collect();
        }
        if event == Event::OptimizerStep {
            self.learn_training_loop(path);
        }
        let level = self.step_loop(path);
        match &self.open {
            // The optimiser's step alone ends such a pass.
            Some(Pass { level: None, .. }) => {}
            Some(pass) if pass.level != level => self.finish(),
            Some(pass) if self.went_round(pass, path, event) => self.close(now),
            _ => {}
        }
        if self.open.is_none() && level.is_some() {
            self.begin(level, path, now);
        }
        if let Some(pass) = &mut self.open {
            match event {
                Event::Op(name) => {
                    pass.ops += 1;
                    // A recording may begin inside an op, whose inner ones never come again as they
                    // seemed to. So a partial pass picks a later one from time to time.
                    if pass.first_op.is_none() || pass.partial && pass.ops.is_power_of_two() {
                        pass.first_op = Some((path.stack(), path.modules, name));
                    }
                }
                Event::Other => {}
                _ => pass.raise(Substance::RunsAModel),
            }
        }
        let kept = self
            .previous
            .iter()
            .zip(&path.nodes)
            .take_while(|(old, new)| Arc::ptr_eq(old, new))
            .count();
        self.previous.truncate(kept);
        self.previous.extend_from_slice(&path.nodes[kept..]);
    }

    /// Where no loop can be seen, steps run from one optimiser's step to the next.
    pub fn optimizer_ended(&mut self, now: Timestamp) {
        if self.enabled
            && !self.is_named
            && self.open.as_ref().is_none_or(|pass| pass.level.is_none())
        {
            self.close(now);
            self.rejoined = false;
            self.begin(None, &Path::default(), now);
        }
    }

    /// The program is ending.
    pub fn end(&mut self, writer: &mut Writer) {
        self.finish();
        if let Some((file, line)) = named_step().filter(|_| self.enabled && self.finished == 0) {
            writer.blind_spot(&format!("No step was found: no op ran in a loop at {file}:{line}."));
        }
    }

    /// Ends the open pass where its work ended: the loop is over.
    pub fn finish(&mut self) {
        if let Some(pass) = self.open.as_mut().filter(|pass| pass.level.is_none()) {
            pass.partial = true;
        }
        self.overhead_ns = self.overhead_ns.saturating_sub(self.late_overhead_ns);
        self.close(self.last_activity);
    }

    fn waits_for_this_thread(&self) -> bool {
        let thread = thread_id();
        self.open.as_ref().is_some_and(|pass| pass.thread == thread || self.deputy == Some(thread))
    }

    fn own_pass(&mut self) -> Option<&mut Pass> {
        self.open.as_mut().filter(|pass| pass.thread == thread_id())
    }

    /// One thread marks steps. Another takes over only when it has the better claim.
    fn may_lead(&mut self, path: &Path, event: Event) -> bool {
        let Some(pass) = self.open.as_mut().filter(|pass| pass.thread != thread_id()) else {
            return true;
        };
        let runs_model = path.doing().contains(Doing::CALLING_A_MODULE);
        // A helper's loop may have opened the pass while the leader was between two loops.
        let has_model = pass.substance == Substance::RunsAModel
            || self.substance == Substance::RunsAModel && self.leader == Some(pass.thread);
        let takes_over = event == Event::OptimizerStep && self.training_loops.is_empty()
            || runs_model && !has_model;
        if takes_over {
            pass.partial = true;
            self.finish();
        }
        takes_over
    }

    /// Notes that weights are updated here, by an optimiser or by hand.
    pub fn learn_training_loop(&mut self, path: &Path) {
        if self.is_named {
            return;
        }
        let around: Vec<Level> = own_levels(&path.nodes).collect();
        let with_backward = around.iter().rposition(|level| self.around_backward.contains(level));
        let Some(position) = with_backward.filter(|&at| !self.training_loops.contains(&around[at]))
        else {
            return;
        };
        // The passes so far were those of a loop inside this one, such as a GAN's for its critic.
        if self.outer_loops.contains(&around[position]) {
            self.finished = 0;
            self.open
                .iter_mut()
                .for_each(|pass| pass.level = pass.level.and(Some(around[position])));
        }
        self.training_loops.push(around[position]);
        self.outer_loops.extend(&around[..position]);
        // The pass under way was taken for one of an outer loop. It is this loop's first.
        let level = self.step_loop(path);
        if let Some(pass) =
            self.open.as_mut().filter(|pass| pass.level.is_some_and(|own| around.contains(&own)))
        {
            (pass.level, pass.stack) = (level, level.map(|level| path.nodes[level.depth].stack));
            pass.first_op = None;
        }
    }

    fn step_loop(&self, path: &Path) -> Option<Level> {
        if self.is_named {
            return levels(&path.nodes)
                .find(|level| path.nodes[level.depth].named_loop == Some(level.found));
        }
        let is_candidate = |level: &Level| {
            !self.outer_loops.contains(level)
                && !path.nodes[level.depth]
                    .doing
                    .intersects(Doing::SETTING_UP | Doing::CALLING_A_MODULE)
        };
        let training = own_levels(&path.nodes).find(|level| self.training_loops.contains(level));
        training.or_else(|| own_levels(&path.nodes).find(is_candidate))
    }

    /// Whether the step loop, and no loop inside it, has started another pass since the last event.
    fn went_round(&self, pass: &Pass, path: &Path, event: Event) -> bool {
        let is_at_or_around = |Level { depth, found, .. }| {
            pass.level
                .is_some_and(|level| (depth, found.number) <= (level.depth, level.found.number))
        };
        if path.passes.advanced.is_some_and(is_at_or_around) {
            return true;
        }
        let parting =
            self.previous.iter().zip(&path.nodes).position(|(old, new)| old.stack != new.stack);
        if let Some(depth) = parting {
            let (old, new) = (&self.previous[depth], &path.nodes[depth]);
            if old.position.code == new.position.code && new.position.offset < old.position.offset {
                let holds_both =
                    |level: &Level| level.depth < depth || old.loops.contains(&level.found);
                let innermost = levels(&path.nodes[..=depth]).filter(holds_both).last();
                // Code outside Python, such as autograd's engine, also calls a function again.
                let is_plain = new.location.owner != Owner::Framework
                    && !new.doing.contains(Doing::STARTING_BACKWARD);
                if innermost == pass.level && is_plain {
                    return true;
                }
            }
        }
        // A loop around a single call need not move at all in any frame of the user's.
        let Event::Op(name) = event else { return false };
        pass.first_op == Some((path.stack(), path.modules, name))
            && pass.substance > Substance::None
            && own_levels(&path.nodes).last() == pass.level
            && (path.modules != 0 || levels(&path.nodes).last() == pass.level)
    }

    fn begin(&mut self, level: Option<Level>, path: &Path, time: Timestamp) {
        self.open = Some(Pass {
            thread: thread_id(),
            level,
            stack: level.map(|level| path.nodes[level.depth].stack),
            substance: Substance::None,
            first_op: None,
            ops: 0,
            partial: mem::take(&mut self.rejoined),
        });
        (self.last_activity, self.overhead_ns, self.late_overhead_ns) = (time, 0, 0);
        self.deputy = None;
        self.marks.push(StepBegin { index: self.finished, time }.into());
    }

    fn close(&mut self, time: Timestamp) {
        let Some(pass) = self.open.take() else { return };
        let cause = match (pass.substance, pass.level) {
            (substance, _) if pass.partial || substance < self.substance => StepCause::Abandoned,
            (Substance::None, _) => StepCause::Abandoned,
            (Substance::Computes, _) => StepCause::BareLoop,
            (_, Some(level)) if !self.training_loops.contains(&level) => StepCause::Loop,
            _ => StepCause::Optimizer,
        };
        if cause != StepCause::Abandoned {
            // The loops before the model's only prepared for it.
            self.finished = if pass.substance > self.substance { 1 } else { self.finished + 1 };
            (self.substance, self.leader) = (pass.substance, Some(pass.thread));
        }
        let (loop_line, overhead_ns) = (pass.level.map(|level| level.found.line), self.overhead_ns);
        self.marks.push(StepEnd { cause, stack: pass.stack, loop_line, overhead_ns, time }.into());
    }
}

impl Pass {
    fn raise(&mut self, substance: Substance) {
        if substance > self.substance {
            self.substance = substance;
        }
    }
}
