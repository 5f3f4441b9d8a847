//! Nests the ops and ranges of each thread, and writes each as it ends.

use std::cmp::Reverse;

use dltop_frameworks::kernels;
use dltop_trace::{
    InnerOp, Launcher, Mark, MarkKind, OuterOp, Phase, Range, RangeKind, StepCause, ThreadId,
};

use super::Replay;
use super::device::Launch;
use super::ops::MAX_ENCLOSING_RANGES;
use super::python::{Calls, Position};
use crate::event::{Event, Kind};
use crate::names::{self, Role};
use crate::texts::NONE;

#[derive(Default)]
pub(super) struct Thread {
    pub calls: Calls,
    /// The open ops, outermost first. Only the last can be one of the dispatcher's.
    pub outer: Vec<OpenSpan>,
    /// The ops inside that one.
    inner: Vec<Inner>,
    /// Annotations need not nest with ops, nor with each other. The first to end is last.
    pub ranges: Vec<OpenSpan>,
}

struct Inner {
    name: u32,
    start: u64,
    duration: u64,
    /// Its end, or its parent's if that is earlier.
    end: u64,
}

pub(super) struct OpenSpan {
    pub name: u32,
    pub role: Role,
    pub start: u64,
    pub duration: u64,
    end: u64,
    pub link: u64,
    pub shapes: u32,
    pub sequence: Option<u64>,
    pub position: Position,
    /// The time of the ops directly inside it, if there have been any.
    inner_ns: Option<u64>,
    launches: Vec<u64>,
    is_current_step: bool,
}

/// Whether a span that ends at `end` contains an event. Rounding lets an event stick out of its
/// parent, and neighbours overlap, so the event's midpoint decides.
fn contains(end: u64, start: u64, duration: u64) -> bool {
    start.saturating_add(duration / 2) <= end && (start < end || duration == 0)
}

impl Replay<'_> {
    pub(super) fn begin(&mut self, event: &Event, start: u64) {
        let &Event { thread: id, name, duration, kind, .. } = event;
        let (mut role, _) = self.role(name);
        let (link, shapes, sequence) = match kind {
            Kind::Operator { link, shapes, sequence } => (link, shapes, sequence),
            Kind::Annotation { link, sequence } => (link, NONE, sequence),
            Kind::Span { step: step @ Some(_), .. } => {
                role = Role::Step(step);
                (0, NONE, None)
            }
            _ => (0, NONE, None),
        };
        let is_range = matches!(kind, Kind::Annotation { .. });
        if is_range && role == Role::Backward {
            role = Role::of_range(self.out.names.get(name), sequence);
        } else if role == Role::Op && !is_range && self.step_spans.any_within(event) {
            role = Role::Other;
        }
        // An epoch's range begins within one of the profiler's steps, and does not end it.
        let may_outlast = is_range && !matches!(role, Role::Step(_));
        self.close_spans_and_ranges(
            id,
            start,
            duration,
            if may_outlast { duration.min(1) } else { duration },
        );
        let thread = &mut self.threads[id as usize];
        let parent_end =
            thread.inner.last().map(|it| it.end).or(thread.outer.last().map(|it| it.end));
        let max_end = if is_range { u64::MAX } else { parent_end.unwrap_or(u64::MAX) };
        let end = start.saturating_add(duration).min(max_end);
        if !is_range && thread.outer.last().is_some_and(|outer| outer.role == Role::Op) {
            thread.inner.push(Inner { name, start, duration, end });
        } else {
            let role = if is_range && role == Role::Op { Role::Other } else { role };
            let position = thread.calls.position(start, &mut self.callees, &mut self.out);
            let is_current_step =
                matches!(role, Role::Step(index) if self.steps.begin(index, start, &mut self.out));

            let open = OpenSpan {
                name,
                role,
                start,
                duration,
                end,
                link,
                shapes,
                sequence,
                position,
                inner_ns: None,
                launches: Vec::new(),
                is_current_step,
            };
            if let Role::Fetch { from_workers } = role {
                let kind = if from_workers { MarkKind::FetchFromWorkers } else { MarkKind::Fetch };
                let stack = self.site(&open, Some(name), 0);
                self.out.emit(Mark { thread: ThreadId(id), stack, kind });
            }
            // A custom function's node of the backward graph belongs to no op.
            if role == Role::Other
                && let Some(sequence) = sequence
            {
                self.forward.insert(sequence, None);
            }
            let thread = &mut self.threads[id as usize];
            if is_range {
                let ends_first = |it: &&OpenSpan| !contains(it.end, start, duration);
                let at =
                    thread.ranges.len() - thread.ranges.iter().rev().take_while(ends_first).count();
                thread.ranges.insert(at, open);
            } else {
                thread.outer.push(open);
            }
            self.ends.push(Reverse((end, id)));
        }
        if let Kind::Span { correlation: correlation @ 1.., .. } = kind {
            self.launch(event, start, correlation);
        }
    }

    pub(super) fn launch(&mut self, call: &Event, start: u64, correlation: u64) {
        self.close_spans(call.thread, start, 0);
        self.steps.note_work();
        // Zero means no correlation id, and would match every kernel that lacks one.
        if correlation == 0 {
            return;
        }
        let open = self.threads[call.thread as usize].outer.last_mut();
        let (is_open, is_in_op) =
            (open.is_some(), open.as_ref().is_some_and(|it| it.role == Role::Op));
        open.into_iter().for_each(|open| open.launches.push(correlation));
        let launcher = (!is_in_op).then(|| self.launcher(call, start));
        let time = self.out.time(start.saturating_add(call.duration));
        self.device.launches.insert(correlation, Launch { time, is_open, op: None, launcher });
    }

    /// Describes the code around a launch that no op of the dispatcher's makes.
    fn launcher(&mut self, call: &Event, start: u64) -> Launcher {
        let thread = &mut self.threads[call.thread as usize];
        let stack = thread.calls.position(start, &mut self.callees, &mut self.out).stack;
        let around = [&thread.outer, &thread.ranges]
            .map(|all| &all[all.len().saturating_sub(MAX_ENCLOSING_RANGES)..]);
        let is_in = |role| around.iter().copied().flatten().any(|open| open.role == role);
        let phase = if is_in(Role::Backward) {
            Phase::Backward
        } else if is_in(Role::OptimizerStep) {
            Phase::Optimizer
        } else {
            Phase::Forward
        };
        let name = match thread.outer.last() {
            _ if is_in(Role::Compiled) => self.out.text(kernels::REGION),
            _ if self.out.names.get(call.name).contains("GraphLaunch") => {
                self.out.text(kernels::REPLAY)
            }
            // A custom function, or a node of the backward graph.
            Some(open) if matches!(open.role, Role::Other | Role::Backward) => {
                self.out.name(open.name)
            }
            _ => self.out.text(kernels::OUTSIDE_OPS),
        };
        Launcher { name, stack, phase }
    }

    /// Ends every open span of a thread that does not contain the given event.
    pub(super) fn close_spans(&mut self, id: u32, start: u64, duration: u64) {
        self.close_spans_and_ranges(id, start, duration, duration);
    }

    /// As [`Self::close_spans`], but a range need only contain the event's first `range_duration`.
    fn close_spans_and_ranges(&mut self, id: u32, start: u64, duration: u64, range_duration: u64) {
        loop {
            let thread = &mut self.threads[id as usize];
            let [outer, range] =
                [(&thread.outer, duration), (&thread.ranges, range_duration)].map(|(all, held)| {
                    all.last().map(|it| it.end).filter(|&end| !contains(end, start, held))
                });
            let has_ended = |it: &mut Inner| outer.is_some() || !contains(it.end, start, duration);
            if let Some(Inner { name, start, duration, .. }) = thread.inner.pop_if(has_ended) {
                let depth = (thread.inner.len() + 1).min(u16::MAX.into()) as u16;
                let (name, start) = (self.out.name(name), self.out.time(start));
                let duration_ns = self.out.duration(duration);
                self.out.emit(InnerOp { name, thread: ThreadId(id), depth, start, duration_ns });
            } else if let Some(open) = thread
                .outer
                .pop_if(|_| outer.is_some() && range.is_none_or(|range| outer <= Some(range)))
            {
                self.end_outer(id, open);
            } else if let Some(open) = thread.ranges.pop_if(|_| range.is_some()) {
                self.end_range(id, &open, None);
            } else {
                return;
            }
        }
    }

    fn end_outer(&mut self, thread: u32, open: OpenSpan) {
        if let Some(parent) = self.threads[thread as usize].outer.last_mut() {
            parent.inner_ns = Some(parent.inner_ns.unwrap_or(0).saturating_add(open.duration));
        }
        let counts_as_op =
            matches!(open.role, Role::Op | Role::Other | Role::Backward | Role::Compiled);
        let op = match open.inner_ns {
            None if counts_as_op => Some(self.end_op(thread, &open)),
            inner_ns => {
                self.end_range(
                    thread,
                    &open,
                    Some(open.duration.saturating_sub(inner_ns.unwrap_or(0))),
                );
                None
            }
        };
        for &correlation in &open.launches {
            if let Some(launch) = self.device.launches.get(correlation) {
                (launch.is_open, launch.op) = (false, op);
            }
        }
    }

    /// Writes a range. With a `self_ns`, it is written as an [`OuterOp`] too.
    fn end_range(&mut self, thread: u32, open: &OpenSpan, self_ns: Option<u64>) {
        let kind = match open.role {
            Role::Backward => RangeKind::BackwardNode,
            Role::OptimizerStep => RangeKind::Optimizer,
            Role::Fetch { .. } => RangeKind::Input,
            Role::Compiled => RangeKind::Compiled,
            _ => RangeKind::Named,
        };
        let name = self.out.name(open.name);
        let start = self.out.time(open.start);
        let duration_ns = self.out.duration(open.duration);
        self.out.emit(Range { name, thread: ThreadId(thread), kind, start, duration_ns });
        if let Some(self_ns) = self_ns.map(|own| self.out.duration(own)) {
            self.out.emit(OuterOp { name, duration_ns, self_ns });
        }
        if open.is_current_step {
            self.steps.end(StepCause::Explicit, open.end, &mut self.out);
        } else if open.role == Role::OptimizerStep {
            self.steps.optimizer_stepped(open.name, open.end, &mut self.out);
        }
    }

    pub(super) fn role(&mut self, name: u32) -> (Role, bool) {
        if name as usize >= self.roles.len() {
            self.roles.resize(name as usize + 1, None);
        }
        *self.roles[name as usize].get_or_insert_with(|| match &**self.out.names.get(name) {
            name if self.dialect.is_pytorch() => (Role::of(name), names::is_view(name)),
            name => (Role::of_span(name), false),
        })
    }
}
