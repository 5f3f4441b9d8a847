//! Records the compilations of `torch.compile`. While a thread compiles, the probe ignores its ops.

mod history;
mod messages;
pub mod regions;

use dltop_pytorch_core::{CompilerEvent, Event, Node, Observation, Sink, Stack, compiler};
use dltop_trace::{
    Compilation, CompileOutcome, CompiledLines, GraphBreak, Owner, RangeKind, RegionFlags, StackId,
    Timestamp,
};

use history::History;
pub use messages::Message;
use messages::{Break, CompileId, Forward};
use regions::{Region, Regions};

use super::context::Context;
use super::lifecycle;
use super::process::{PROBE, Probe};
use super::thread::{Thread, even_while_compiling};

const UNREADABLE: &str = "This version of torch.compile cannot be read: some recompilations and \
                          graph breaks are not found.";

#[derive(Default)]
pub struct Compiler {
    pub regions: Regions,
    pub history: History,
}

/// The compilation that a thread is in.
pub struct Compiling {
    start: Timestamp,
    /// The frames that have called what is compiled.
    callers: Vec<&'static Node>,
    /// Of its range.
    name: String,
}

impl Message {
    pub fn handle(self) {
        // A program may compile before its first op.
        let Some(probe) = PROBE.get().or_else(lifecycle::start) else { return };
        even_while_compiling(probe, |thread| match self {
            Self::Entered => enter(probe, thread),
            Self::Forward(forward) => end_forward(probe, thread, forward),
            Self::Backward { id, outcome } => end_backward(probe, thread, id, outcome.into()),
            Self::Unreadable => probe.recorder.blind_spot(UNREADABLE),
            Self::Left => leave(probe, thread),
            Self::Earlier(forward) => {
                let (context, time) = (&thread.context, (Timestamp(0), forward.duration_ns));
                record_forward(probe, context, forward, &[], time, RegionFlags::EARLIER);
            }
            Self::EarlierBreaks(breaks) => {
                let events = breaks.into_iter().filter_map(|each| graph_break(probe, each, &[]));
                probe.compiler.history.add(probe, events.collect());
            }
        });
    }
}

fn enter(probe: &Probe, thread: &mut Thread) {
    let Thread { context, ops, .. } = thread;
    // The call may be the first thing in its step, which must then begin before the compilation.
    if probe.recorder.is_recording()
        && ops.last_time().is_none()
        && probe.host.torch.functions.backward_pass().is_none()
    {
        context.observe(probe, Observation::CompiledCall);
    }
    let entered = probe.recorder.now();
    let callers = compiler::callers(&context.look_aside(probe).nodes).to_vec();
    context.write_aside(probe, entered, |_, _| ());
    let (start, name) = (probe.recorder.now(), "compiling".to_owned());
    thread.compiling = Some(Compiling { start, callers, name });
}

fn leave(probe: &Probe, thread: &mut Thread) {
    let Some(Compiling { start, name, .. }) = thread.compiling.take() else { return };
    let now = thread.context.at(probe.recorder.now());
    let duration_ns = now.time.ns_since(start);
    thread.ranges.leave_out_of_regions(duration_ns);
    probe.sampler.note_compiled(now.time);
    thread.context.write_between_windows(probe, |state, sink, _| {
        let (name, kind) = (name.into(), RangeKind::Compiling);
        sink.push(Event::Range { name, thread: now.thread, kind, start, duration_ns });
        state.steps.compiled_until(now);
        // The compiler looks at the values of some tensors.
        if probe.is_capturing() {
            state.mark_unseen_reads(sink, now.thread);
        }
    });
}

fn end_forward(probe: &Probe, thread: &mut Thread, forward: Forward) {
    let Some(Compiling { start, callers, name }) = &mut thread.compiling else { return };
    let time = (*start, probe.recorder.now().ns_since(*start));
    let region =
        record_forward(probe, &thread.context, forward, callers, time, RegionFlags::empty());
    *name = format!("compiling {}", region.stack.place.function);
}

fn record_forward(
    probe: &Probe,
    context: &Context,
    forward: Forward,
    callers: &[&'static Node],
    (start, duration_ns): (Timestamp, u64),
    more_flags: RegionFlags,
) -> Region {
    let Forward { id, function, guards, breaks, lines, .. } = forward;
    let outcome = CompileOutcome::from(forward.outcome);
    let call = innermost(compiler::entering(callers));
    let stack = probe.stacks.invent(call, function.into());
    let mut flags = RegionFlags::empty();
    flags.set(RegionFlags::RESUMED, forward.is_resumed);
    let region = Region { stack, flags };
    let runs_at = innermost(callers).filter(|_| outcome == CompileOutcome::Compiled);
    probe.compiler.regions.add(id, region, runs_at);

    let lines = lines.into_iter().map(|lines| {
        let record = CompiledLines { stack: StackId::default(), last_line: lines.last_line, flags };
        CompilerEvent::Lines(probe.stacks.invent(Some(stack), lines.first.into()), record)
    });
    let mut events: Vec<_> = lines.collect();
    events.extend(breaks.into_iter().filter_map(|each| graph_break(probe, each, callers)));
    flags.set(RegionFlags::STATIC_SHAPES, forward.is_static);
    let compilation = Compilation {
        number: 0,
        thread: context.path.thread,
        stack: StackId::default(),
        flags: flags | more_flags,
        version: id.1,
        outcome,
        guards: guards.iter().map(|guard| compiler::guard_text(guard)).collect(),
        start,
        duration_ns,
    };
    events.push(CompilerEvent::Compilation(stack, compilation));
    probe.compiler.history.add(probe, events);
    region
}

fn end_backward(probe: &Probe, thread: &mut Thread, id: CompileId, outcome: CompileOutcome) {
    let Some(Compiling { start, callers, name }) = &mut thread.compiling else { return };
    let Some(mut region) = probe.compiler.regions.numbered(id) else { return };
    // On a GPU, the backward pass has a thread of its own, with none of the program's frames.
    if let call @ Some(_) = innermost(compiler::entering(callers)) {
        region = region.called_by(probe, call);
    }
    *name = format!("compiling the backward of {}", region.stack.place.function);
    let compilation = Compilation {
        number: 0,
        thread: thread.context.path.thread,
        stack: StackId::default(),
        flags: region.flags | RegionFlags::BACKWARD,
        version: id.1,
        outcome,
        guards: Vec::new(),
        start: *start,
        duration_ns: probe.recorder.now().ns_since(*start),
    };
    probe.compiler.history.add(probe, vec![CompilerEvent::Compilation(region.stack, compilation)]);
}

/// `None` if all the compiled code on the way there is torch's own, which no user can change.
fn graph_break(probe: &Probe, found: Break, callers: &[&'static Node]) -> Option<CompilerEvent> {
    let inside = &callers[compiler::entering(callers).len()..];
    let mut has_own_line = inside.iter().any(|node| node.owner != Owner::Framework);
    let mut stack = innermost(callers);
    for frame in found.frames {
        let traced = probe.stacks.invent(stack, frame.into());
        stack = Some(traced);
        has_own_line |= traced.file.owner != Owner::Framework;
    }
    let reason = compiler::reason_text(&found.reason);
    let record = GraphBreak { stack: StackId::default(), reason, skipped: found.skipped };
    Some(CompilerEvent::GraphBreak(stack.filter(|_| has_own_line)?, record))
}

fn innermost(nodes: &[&'static Node]) -> Option<&'static Stack> {
    nodes.last().map(|node| node.stack)
}
