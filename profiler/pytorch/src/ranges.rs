//! Ranges: the optimiser's step, the wait for a batch, backward nodes, and what users name.

use dltop_record::thread_id;
use dltop_trace::torch_ranges::TorchRange;
use dltop_trace::{Escape, EscapeKind, Mark, MarkKind, OpId, Range, RangeKind, StackId, Timestamp};

use crate::callbacks::Thread;
use crate::probe::Probe;
use crate::stacks::Path;
use crate::steps::Event;
use crate::torch::{Call, Scope};

/// A range that ends on another thread is never seen to end here, so the oldest are let go.
const MOST_OPEN: usize = 256;

const COMPILED: &str = "Regions compiled by torch.compile hide their kernels: no waste inside \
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
    /// With the forward op that made the node.
    BackwardNode(Option<(OpId, Option<StackId>)>),
}

struct Open {
    record: usize,
    role: Role,
    start: Timestamp,
    overhead_before: u64,
    ops_before: u64,
}

#[derive(Default)]
pub struct OpenRanges {
    open: Vec<Open>,
    /// The backward pass that this thread was last seen in.
    last_backward: Option<i32>,
}

impl OpenRanges {
    pub fn any(&self, roles: &[Role]) -> bool {
        self.open.iter().any(|range| roles.contains(&range.role))
    }

    /// The forward op of the innermost backward node.
    pub fn forward(&self) -> Option<(OpId, Option<StackId>)> {
        self.open.iter().rev().find_map(|range| match range.role {
            Role::BackwardNode(forward) => Some(forward),
            _ => None,
        })?
    }
}

impl Role {
    /// `None` for a range that is not recorded.
    pub fn of(name: &[u8], scope: Scope) -> Option<Self> {
        // A node's own range, inside the engine's, says the same.
        if name.starts_with(b"autograd::engine::") || name.starts_with(b"TorchDynamo Cache Lookup")
        {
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

impl Thread {
    pub fn start_range(&mut self, probe: &Probe, call: &Call<'_>, scope: Scope) {
        let Some(role) = Role::of(call.name(), scope) else { return };
        match role {
            Role::OptimizerStep => self.observe(probe, Event::OptimizerStep, role, None),
            Role::ZeroGrad => self.observe(probe, Event::Other, role, None),
            Role::Input => {
                let has_workers = TorchRange::named(call.name())
                    == Some(TorchRange::Fetch { from_workers: true });
                let kind = if has_workers { MarkKind::FetchFromWorkers } else { MarkKind::Fetch };
                self.observe(probe, Event::Other, role, Some(kind));
            }
            Role::Compiled => {
                probe.write(|state, writer| {
                    state.lineage.doubts_everything = true;
                    writer.blind_spot(COMPILED);
                });
                if probe.host.torch.functions.backward_pass().is_none() {
                    self.observe(probe, Event::CompiledCall, role, None);
                }
            }
            _ => {}
        }
        self.open(probe, call, role);
    }

    pub fn start_node(&mut self, probe: &Probe, call: &Call<'_>) {
        let pass = probe.host.torch.functions.backward_pass();
        if std::mem::replace(&mut self.ranges.last_backward, pass) != pass {
            self.observe(
                probe,
                Event::Backward,
                Role::BackwardNode(None),
                Some(MarkKind::Backward),
            );
        }
        let forward = probe.write(|state, _| state.lineage.run_node(call.node(), pass));
        self.open(probe, call, Role::BackwardNode(forward.flatten()));
    }

    pub fn end_range(&mut self, probe: &Probe, call: &Call<'_>) {
        let open = &mut self.ranges.open;
        let Some(at) = open.iter().rposition(|range| range.record == call.address()) else {
            return;
        };
        let Open { role, start, overhead_before, ops_before, .. } = open.remove(at);
        let now = probe.recorder.now();
        let duration_ns = now.ns_since(start).saturating_sub(self.overhead_ns - overhead_before);
        let kind = match role {
            Role::OptimizerStep | Role::ZeroGrad => RangeKind::Optimizer,
            // A loader that draws on another waits only once.
            Role::Input if !self.ranges.any(&[Role::Input]) => RangeKind::Input,
            Role::Compiled => RangeKind::Compiled,
            Role::BackwardNode(_) => RangeKind::BackwardNode,
            _ => RangeKind::Named,
        };
        let ends_update = role == Role::OptimizerStep && !self.ranges.any(&[Role::OptimizerStep]);
        probe.write(|state, writer| {
            let name = writer.name(&String::from_utf8_lossy(call.name()));
            writer.emit(Range { name, thread: thread_id(), kind, start, duration_ns });
            state.steps.active_until(now, 0);
            // No op of this node will show that its forward op was needed.
            if let (Role::BackwardNode(Some((producer, _))), true) =
                (role, self.ops.started == ops_before)
            {
                writer.emit(Escape { producer, kind: EscapeKind::Read });
            }
            if ends_update {
                state.steps.optimizer_ended(now);
                state.mark_steps(probe, writer, &Path::default(), &mut self.dead, now);
            }
        });
    }

    fn open(&mut self, probe: &Probe, call: &Call<'_>, role: Role) {
        let open = &mut self.ranges.open;
        open.retain(|range| range.record != call.address());
        if open.len() == MOST_OPEN {
            open.remove(0);
        }
        let (start, overhead_before) = (probe.recorder.now(), self.overhead_ns);
        open.push(Open {
            record: call.address(),
            role,
            start,
            overhead_before,
            ops_before: self.ops.started,
        });
    }

    /// Tells the step finder where this thread stands, and the trace too if there is a `mark`.
    fn observe(&mut self, probe: &Probe, event: Event, role: Role, mark: Option<MarkKind>) {
        let now = probe.recorder.now();
        probe.write(|state, writer| {
            state.stacks.locate(writer, &mut self.path);
            state.steps.observe(&self.path, event, now);
            state.mark_steps(probe, writer, &self.path, &mut self.dead, now);
            state.beat(writer, role, now);
            state.sampler.beats_in_backward |= matches!(role, Role::OptimizerStep | Role::Input)
                && probe.host.torch.functions.backward_pass().is_some();
            if let Some(kind) = mark {
                let stack = self.path.stack().or(state.backward_call);
                writer.emit(Mark { thread: thread_id(), stack, kind });
            }
            let spent = probe.recorder.now().ns_since(now);
            state.steps.active_until(now, spent);
            self.overhead_ns += spent;
        });
    }
}
