//! Gives each kernel the op that launched it, and each op the waits for a device within it.

use std::collections::VecDeque;
use std::ops::Deref;

use dltop_trace::{
    Capabilities, DeviceWait, Kernel, KernelTiming, NameId, Op, OpId, Phase, StackId, Timestamp,
};

use super::ResolvedOp;

/// Far more ops than a device is ever behind by, with those whose kernels wait in a buffer.
const MAX_OPS: usize = 1 << 17;
const MAX_WAITS: usize = 64;

/// A kernel, with what is known of its launch.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ResolvedKernel {
    /// Its record.
    pub record: Kernel,
    /// How its times were taken.
    pub timing: KernelTiming,
    /// When the host gave it to the device. It is never after its start.
    pub launched: Timestamp,
    /// The op or other code that launched it.
    pub origin: Option<KernelOrigin>,
}

/// What has launched a kernel.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct KernelOrigin {
    /// The op, or what stands for one: `(compiled region)`.
    pub name: NameId,
    /// Where it was called.
    pub stack: Option<StackId>,
    /// The module or span around it.
    pub scope: Option<NameId>,
    /// The part of a step that it belongs to.
    pub phase: Phase,
}

impl Deref for ResolvedKernel {
    type Target = Kernel;

    fn deref(&self) -> &Kernel {
        &self.record
    }
}

impl ResolvedKernel {
    /// How long it ran, unless it was too short to time.
    pub fn timed_ns(&self) -> Option<u64> {
        (self.timing != KernelTiming::TooShort).then_some(self.duration_ns)
    }
}

#[derive(Default)]
pub(super) struct Kernels {
    /// In the order of their ids, each with its start.
    ops: VecDeque<(OpId, Timestamp, KernelOrigin)>,
    /// The latest waits, which may belong to ops that have not ended.
    waits: Vec<DeviceWait>,
}

impl Kernels {
    pub fn note_op(&mut self, op: &ResolvedOp) {
        if self.ops.len() == MAX_OPS {
            self.ops.pop_front();
        }
        let &ResolvedOp { name, stack, scope, phase, .. } = op;
        self.ops.push_back((op.id, op.start, KernelOrigin { name, stack, scope, phase }));
    }

    pub fn note_wait(&mut self, wait: DeviceWait) {
        let is_full = self.waits.len() == MAX_WAITS;
        let own = self.waits.iter_mut().rfind(|it| is_full && it.thread == wait.thread);
        match own {
            // One op may wait thousands of times.
            Some(last) => {
                last.duration_ns = last.duration_ns.saturating_add(wait.duration_ns);
                last.start = wait.start;
            }
            None => {
                self.waits.drain(..usize::from(is_full));
                self.waits.push(wait);
            }
        }
    }

    /// How long an op that has just ended waited, if it did.
    #[inline]
    pub fn take_waits(&mut self, op: &Op) -> Option<u64> {
        if self.waits.is_empty() {
            return None;
        }
        let own = self.waits.extract_if(.., |wait| wait.thread == op.thread);
        let within = own.filter(|wait| wait.start >= op.start).map(|wait| wait.duration_ns);
        within.reduce(u64::saturating_add).map(|total_ns| total_ns.min(op.duration_ns))
    }

    pub fn resolve(&self, kernel: &Kernel, capabilities: Capabilities) -> ResolvedKernel {
        let position = kernel.op.and_then(|op| self.ops.binary_search_by_key(&op, |it| it.0).ok());
        let op = position.map(|at| self.ops[at]);
        let outside_ops = kernel.launcher.map(|it| KernelOrigin {
            name: it.name,
            stack: it.stack,
            scope: None,
            phase: it.phase,
        });
        let usual = if capabilities.contains(Capabilities::IMPORTED) {
            KernelTiming::Traced
        } else {
            KernelTiming::Events
        };
        let launched = kernel.launched.or(op.map(|(_, start, _)| start));
        ResolvedKernel {
            record: *kernel,
            timing: kernel.timing.unwrap_or(usual),
            launched: launched.map_or(kernel.start, |launched| launched.min(kernel.start)),
            origin: op.map(|(.., origin)| origin).or(outside_ops),
        }
    }
}
