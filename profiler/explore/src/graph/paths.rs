//! The two paths to each op: through functions and loops, and through modules.

use dltop_analysis::{Place, StackFrame, StepTrace, TracedOp};
use dltop_trace::{Capabilities, Phase};
use foldhash::HashMap;

use super::Kind;
use crate::flame::phase_name;
use crate::key;

/// Deeper frames and modules are left out.
const MAX_DEPTH: usize = 96;

/// A phase, function, loop or module on the path to an op.
#[derive(Clone, Copy)]
pub(super) struct Segment<'a> {
    pub key: u64,
    pub kind: Kind,
    pub name: &'a str,
    pub place: Option<&'a Place>,
}

#[derive(Default)]
pub(super) struct Path<'a> {
    pub code: Vec<Segment<'a>>,
    pub modules: Vec<&'a str>,
}

/// The path of each op of a step. Ops at one stack in one module share theirs.
pub(super) struct Paths<'a> {
    distinct: Vec<Path<'a>>,
    of_op: Vec<usize>,
}

impl<'a> Paths<'a> {
    pub fn new(trace: &'a StepTrace, ops: &[usize]) -> Self {
        let mut paths = Self { distinct: Vec::new(), of_op: vec![0; trace.ops.len()] };
        let mut known = HashMap::default();
        let mut last_formula = None;
        for (at, op) in ops.iter().map(|&at| (at, &trace.ops[at])) {
            // Gradient accumulation would otherwise cut every module of the backward pass apart.
            if op.phase != Phase::Backward {
                last_formula = None;
            } else if op.forward_position.is_some() {
                last_formula = Some(op);
            }
            let op = last_formula.unwrap_or(op);
            let identity = (op.stack, op.scope, op.phase);
            paths.of_op[at] = *known.entry(identity).or_insert_with(|| {
                paths.distinct.push(path(op, trace));
                paths.distinct.len() - 1
            });
        }
        paths
    }

    pub fn of(&self, op: usize) -> &Path<'a> {
        &self.distinct[self.of_op[op]]
    }
}

fn path<'a>(op: &'a TracedOp, trace: &StepTrace) -> Path<'a> {
    let name = phase_name(op.phase);
    let mut code = vec![Segment { key: key(0, name), kind: Kind::Phase, name, place: None }];
    if op.phase != Phase::Optimizer {
        code.extend(segments(&op.frames, trace).take(MAX_DEPTH));
    }
    let modules = op.module.iter().flat_map(|scope| scope.split('.')).take(MAX_DEPTH).collect();
    Path { code, modules }
}

fn segments<'a>(frames: &'a [StackFrame], trace: &StepTrace) -> impl Iterator<Item = Segment<'a>> {
    // Where only some stacks are whole, callers would separate ops that belong together.
    let is_whole = trace.capabilities.contains(Capabilities::WHOLE_STACKS);
    let outermost = if is_whole { 0 } else { frames.len().saturating_sub(1) };
    frames[outermost..].iter().flat_map(move |frame| {
        let place = &frame.place;
        let caller = if is_whole { frame.caller } else { None };
        let name = place.function.as_deref().unwrap_or(place.file_name());
        let function = key(0, (caller, &place.file, name));
        let call = Segment { key: function, kind: Kind::Function, name, place: Some(place) };
        let loops = frame.loops.iter().filter(|(id, _)| !trace.step_loops.contains(id));
        let runs_the_steps = loops.clone().count() < frame.loops.len();
        let loops = loops.map(move |(id, place)| Segment {
            key: key(function, id),
            kind: Kind::Loop,
            name,
            place: Some(place),
        });
        (!runs_the_steps).then_some(call).into_iter().chain(loops)
    })
}
