//! Ranges: the optimiser's step, the wait for a batch, backward nodes, and what users name.

use dltop_pytorch_core::{CompilerEvent, Event, ForwardOp, Observation, Sink};
use dltop_trace::torch_ranges::TorchRange;
use dltop_trace::{Escape, EscapeKind, MarkKind, Phase, RangeKind, RegionCall, StackId, Timestamp};

use super::compiler::regions::{self, Region};
use super::context::Context;
use super::gpu::timing::mark_queue;
use super::process::Probe;
use crate::sys::torch::{Ending, Scope, Starting};

/// A range that ends on another thread is never seen to end here, so the oldest are dropped.
const MAX_OPEN: usize = 256;

/// How the names of the autograd engine's own ranges start.
pub const ENGINE: &[u8] = b"autograd::engine::";

const COMPILED: &str = "Regions compiled by torch.compile hide their ops: no waste inside \
                        them is found, and repeats outside them count only if their bytes agree.";

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Named,
    OptimizerStep,
    ZeroGrad,
    Input,
    Compiled,
    /// The forward pass of a `torch.autograd.Function`, which hides its gradients' graph.
    CustomFunction,
    /// With the op that made the node.
    BackwardNode(Option<ForwardOp>),
}

impl Role {
    /// `None` for a range that is not recorded.
    pub fn of(name: &[u8], scope: Scope) -> Option<Self> {
        // A node's own range, inside the engine's, says the same.
        if name.starts_with(ENGINE) || name.starts_with(b"TorchDynamo Cache Lookup") {
            return None;
        }
        Some(match (TorchRange::named(name), scope) {
            (Some(TorchRange::OptimizerStep), _) => Self::OptimizerStep,
            (Some(TorchRange::ZeroGrad), _) => Self::ZeroGrad,
            (Some(TorchRange::Fetch { .. }), _) => Self::Input,
            (Some(TorchRange::Compiled), _) => Self::Compiled,
            (None, Scope::Function) => Self::CustomFunction,
            (None, _) => Self::Named,
        })
    }
}

struct OpenRange {
    record: usize,
    role: Role,
    start: Timestamp,
    /// The thread's counters at its start.
    overhead_before: u64,
    ops_before: u64,
    in_regions_before: u64,
    /// The compiled region that it is the forward or the backward pass of.
    region: Option<Region>,
}

/// The ranges that a thread is in.
#[derive(Default)]
pub struct OpenRanges {
    open: Vec<OpenRange>,
    /// Counts the ranges that have begun.
    pub begun: u64,
    /// The backward pass that this thread was last seen in.
    last_backward: Option<i32>,
    /// The thread's time in compiled regions and compilations that have ended.
    in_regions_ns: u64,
}

impl OpenRanges {
    pub fn has(&self, role: Role) -> bool {
        self.open.iter().any(|range| range.role == role)
    }

    /// Notes time that is not the own time of the regions around it.
    pub fn leave_out_of_regions(&mut self, duration_ns: u64) {
        self.in_regions_ns += duration_ns;
    }

    /// The innermost compiled region.
    pub fn region(&self) -> Option<Region> {
        self.open.iter().rev().find_map(|range| range.region)
    }

    /// The op that made the innermost backward node.
    pub fn forward(&self) -> Option<ForwardOp> {
        self.open.iter().rev().find_map(|range| match range.role {
            Role::BackwardNode(forward) => Some(forward),
            _ => None,
        })?
    }

    /// The phase of an op that starts now.
    pub fn phase(&self, in_backward: bool, records_gradients: bool) -> Phase {
        if in_backward {
            Phase::Backward
        } else if self.has(Role::ZeroGrad) || self.has(Role::OptimizerStep) && !records_gradients {
            // With gradients on, it is the closure that the optimiser was given.
            Phase::Optimizer
        } else if self.has(Role::Input) {
            Phase::Input
        } else {
            Phase::Forward
        }
    }

    pub fn start(
        &mut self,
        probe: &Probe,
        context: &mut Context,
        call: &Starting<'_>,
        scope: Scope,
    ) {
        let Some(role) = Role::of(call.name(), scope) else { return };
        let mut region = None;
        match role {
            Role::OptimizerStep => {
                observe(probe, context, Observation::OptimizerStep, None);
                probe.census.set_updating(true);
            }
            Role::ZeroGrad => observe(probe, context, Observation::ZeroGrad, None),
            Role::Input => {
                let mark = match TorchRange::named(call.name()) {
                    Some(TorchRange::Fetch { from_workers: true }) => MarkKind::FetchFromWorkers,
                    _ => MarkKind::Fetch,
                };
                observe(probe, context, Observation::Fetch, Some(mark));
                mark_queue(probe);
            }
            Role::Compiled => {
                probe.write(|state, sink| {
                    state.lineage.has_unseen_writers = true;
                    sink.blind_spot(COMPILED);
                });
                if probe.host.torch.functions.backward_pass().is_none() {
                    observe(probe, context, Observation::CompiledCall, None);
                    region =
                        probe.compiler.regions.starting(probe, call.name(), &context.path.nodes);
                }
                if call.name() == regions::FORWARD_NODE
                    && let Some(around) = self.region()
                {
                    probe.compiler.regions.add_node(probe.host.torch.functions.next_node(), around);
                }
            }
            _ => {}
        }
        self.open(probe, context, call, role, region);
    }

    pub fn start_node(&mut self, probe: &Probe, context: &mut Context, call: &Starting<'_>) {
        let pass = probe.host.torch.functions.backward_pass();
        if self.last_backward != pass {
            self.last_backward = pass;
            let entered = probe.recorder.now();
            let (thread, stack) = (context.path.thread, context.look_aside(probe).stack());
            context.write_aside(probe, entered, |state, sink| {
                let stack = stack.or(state.backward_call);
                sink.push(Event::Mark { thread, stack, kind: MarkKind::Backward });
            });
        }
        let forward = probe.write(|state, _| state.lineage.run_node(call.node(), pass));
        let is_compiled = call.name() == regions::BACKWARD_NODE;
        let region = is_compiled.then(|| probe.compiler.regions.of_node(call.node())).flatten();
        self.open(probe, context, call, Role::BackwardNode(forward.flatten()), region);
    }

    pub fn end(&mut self, probe: &Probe, context: &mut Context, call: &Ending<'_>) {
        let Some(at) = self.open.iter().rposition(|range| range.record == call.address()) else {
            return;
        };
        let OpenRange {
            role, start, overhead_before, ops_before, in_regions_before, region, ..
        } = self.open.remove(at);
        if region.is_some() {
            mark_queue(probe);
        }
        let now = context.at(probe.recorder.now());
        let duration_ns =
            now.time.ns_since(start).saturating_sub(context.overhead_ns - overhead_before);
        let kind = match role {
            Role::OptimizerStep | Role::ZeroGrad => RangeKind::Optimizer,
            // A loader that draws on another waits only once.
            Role::Input if !self.has(Role::Input) => RangeKind::Input,
            Role::Compiled => RangeKind::Compiled,
            Role::BackwardNode(_) => RangeKind::BackwardNode,
            _ => RangeKind::Named,
        };
        let region_call = region.map(|Region { stack, flags }| {
            let self_ns = duration_ns.saturating_sub(self.in_regions_ns - in_regions_before);
            self.leave_out_of_regions(self_ns);
            CompilerEvent::Call(stack, RegionCall { stack: StackId::default(), flags, self_ns })
        });
        let name = String::from_utf8_lossy(call.name());
        let ends_update = role == Role::OptimizerStep && !self.has(Role::OptimizerStep);
        if ends_update {
            probe.census.set_updating(false);
        }
        let ran_no_op = context.ops_started == ops_before;
        let boundary = context.write(probe, |state, sink, path| {
            if let Some(event) = region_call {
                sink.push(Event::Compiler(event));
            }
            sink.push(Event::Range { name, thread: now.thread, kind, start, duration_ns });
            state.steps.active_until(now, 0);
            // This node ran no op that would show that its forward op was needed.
            if let Role::BackwardNode(Some(forward)) = role
                && ran_no_op
            {
                sink.push(Event::Escape(Escape { producer: forward.id, kind: EscapeKind::Read }));
            }
            if ends_update { state.steps.optimizer_ended(path, now.time) } else { None }
        });
        if let Some(boundary) = boundary.flatten() {
            context.mark_steps(probe, boundary, now.time);
        }
    }

    fn open(
        &mut self,
        probe: &Probe,
        context: &Context,
        call: &Starting<'_>,
        role: Role,
        region: Option<Region>,
    ) {
        self.open.retain(|range| range.record != call.address());
        if self.open.len() == MAX_OPEN {
            self.open.remove(0);
        }
        self.begun += 1;
        self.open.push(OpenRange {
            record: call.address(),
            role,
            start: probe.recorder.now(),
            overhead_before: context.overhead_ns,
            ops_before: context.ops_started,
            in_regions_before: self.in_regions_ns,
            region,
        });
    }
}

/// Tells the step finder where this thread is, and the trace too if there is a `mark`.
fn observe(
    probe: &Probe,
    context: &mut Context,
    observation: Observation<'_>,
    mark: Option<MarkKind>,
) {
    let Some(time) = context.observe(probe, observation) else { return };
    let now = context.at(time);
    context.write(probe, |state, sink, path| {
        if let Some(kind) = mark {
            sink.push(Event::Mark { thread: now.thread, stack: path.stack(), kind });
        }
        state.steps.active_until(now, 0);
    });
}
