//! Writes a top-level op, with its phase, its scope and its site.

use dltop_trace::{Location, Op, OpFlags, OpId, Owner, Phase, StackId, ThreadId, ValueId};

use super::Replay;
use super::spans::{OpenSpan, Thread};
use crate::names::Role;
use crate::texts::NONE;

/// Only this many of the innermost ranges are used to classify an op.
pub(super) const MAX_ENCLOSING_RANGES: usize = 32;
const MAX_FORWARD_OPS: usize = 1 << 18;
/// Stands for the file of an op that has no Python frames. Its line is the op's id in the trace.
const NO_FILE: &str = "<op>";

impl Replay<'_> {
    pub(super) fn end_op(&mut self, id: u32, open: &OpenSpan) -> OpId {
        let (phase, node, range) = self.surroundings(id, open);
        let scope = open.position.scope.or(range);
        let is_view = self.role(open.name).1;
        let mut op = Op {
            id: OpId::default(),
            name: self.out.name(open.name),
            thread: ThreadId(id),
            stack: open.position.stack,
            scope: scope.map(|scope| self.out.name(scope)),
            phase,
            flags: if is_view { OpFlags::VIEW } else { OpFlags::IMPURE },
            value: ValueId::default(),
            forward: None,
            inputs: Default::default(),
            outputs: Default::default(),
            start: self.out.time(open.start),
            duration_ns: self.out.duration(open.duration),
        };
        let arguments = self.tensors.describe(&mut op, open.link, open.shapes, &mut self.out);
        let evidence = self.dialect.evidence;
        if phase == Phase::Backward {
            // A composite op records several nodes, from its own sequence number on.
            let forward = node.and_then(|node| *self.forward.range(..=node).next_back()?.1);
            (op.forward, op.stack) = forward.map_or((None, None), |(op, stack)| (Some(op), stack));
        } else if self.tensors.have_identity() || evidence.host_memory || evidence.device_memory {
            op.stack = self.site(open, scope, arguments);
        }
        // Each thread has its own sequence numbers.
        if phase != Phase::Backward
            && let Some(sequence) = open.sequence
        {
            let is_only_thread = *self.forward_thread.get_or_insert(id) == id;
            if !is_only_thread || self.forward.len() > MAX_FORWARD_OPS {
                self.forward.clear();
            }
            self.forward_thread = Some(if is_only_thread { id } else { u32::MAX });
            if is_only_thread {
                self.forward.insert(sequence, Some((op.id, op.stack)));
            }
        }
        self.steps.note_work();
        let id = op.id;
        self.out.emit(op);
        id
    }

    /// An op's phase, the sequence number of the backward node around it, and the range that names
    /// it.
    fn surroundings(&self, thread: u32, op: &OpenSpan) -> (Phase, Option<u64>, Option<u32>) {
        let Thread { outer, ranges, .. } = &self.threads[thread as usize];
        let (mut phase, mut node, mut range) = (Phase::Forward, None, None);
        let around =
            [outer, ranges].into_iter().flat_map(|all| all.iter().rev().take(MAX_ENCLOSING_RANGES));
        for open in [op].into_iter().chain(around) {
            match open.role {
                Role::Backward => (phase, node) = (Phase::Backward, node.or(open.sequence)),
                _ if phase == Phase::Backward => {}
                Role::Fetch { .. } => phase = Phase::Input,
                // An optimiser turns gradients off. With them on, it is running the model's closure.
                Role::OptimizerStep | Role::ZeroGrad if op.sequence.is_none() => {
                    phase = Phase::Optimizer;
                }
                Role::Other | Role::Compiled if !std::ptr::eq(open, op) => {
                    range = range.or(Some(open.name));
                }
                _ => {}
            }
        }
        (phase, node, range)
    }

    /// The stack at which findings about an op are reported. A line here may be a whole function,
    /// or the whole program, so calls with different arguments count as different sites.
    pub(super) fn site(
        &mut self,
        open: &OpenSpan,
        scope: Option<u32>,
        arguments: u64,
    ) -> Option<StackId> {
        let variant = arguments
            ^ (u64::from(open.name) << 32 | u64::from(scope.unwrap_or(NONE)))
                .wrapping_mul(0x9e37_79b9_7f4a_7c15);
        if open.position.has_non_framework_frame
            && let Some(stack) = open.position.stack
        {
            return if self.tensors.have_identity() {
                self.out.variant(stack, variant)
            } else {
                Some(stack)
            };
        }
        *self.sites.entry(variant).or_insert_with(|| {
            let file = self.out.text(NO_FILE);
            let function = scope.map(|scope| self.out.name(scope));
            let line = open.link.min(u32::MAX.into()) as u32;
            let own =
                Location { file, function, line, column: 0, end_column: 0, owner: Owner::User };
            // The op's caller is unknown, so rules must allow that it was the framework.
            let caller = self.out.stack(None, own, variant)?;
            self.out.stack(Some(caller), Location { owner: Owner::Framework, ..own }, variant)
        })
    }
}
