//! Links each kernel to the op that launched it, and recognises the calls that synchronise.

use std::collections::VecDeque;

use dltop_frameworks::kernels;
use dltop_trace::{DeviceWait, GenerationalMap, Kernel, KernelKind, Launcher, OpId, Timestamp};
use foldhash::HashMap;

use super::out::RecordWriter;

/// How far a device's clock may be ahead of the host's, so that a kernel precedes its launch.
const MAX_CLOCK_SKEW_NS: u64 = 10_000_000;
const MAX_WAITING_KERNELS: usize = 1 << 16;

#[derive(Clone, Copy)]
pub(super) struct Launch {
    /// When its call returned.
    pub time: Timestamp,
    /// Whether the span around it has yet to end, and to prove an op or not.
    pub is_open: bool,
    pub op: Option<OpId>,
    /// What stands for the op, if there is none.
    pub launcher: Option<Launcher>,
}

#[derive(Clone, Copy, PartialEq)]
enum Synchronizes {
    Always,
    /// If it copies to or from memory that is not pinned.
    IfPageable,
    Never,
}

pub(super) struct Device {
    pub launches: GenerationalMap<u64, Launch>,
    /// Kernels that are held back, because a kernel is written after its op.
    waiting: VecDeque<(u64, Kernel)>,
    kinds: HashMap<u32, KernelKind>,
    calls: HashMap<u32, Synchronizes>,
    last_copy: Option<(u64, DeviceWait)>,
}

impl Default for Device {
    fn default() -> Self {
        Self {
            launches: GenerationalMap::new(1 << 17),
            waiting: VecDeque::new(),
            kinds: HashMap::default(),
            calls: HashMap::default(),
            last_copy: None,
        }
    }
}

impl Device {
    /// Handles a call to the GPU runtime. `wait` is written if the call synchronises.
    pub fn call(&mut self, correlation: u64, wait: DeviceWait, out: &mut RecordWriter<'_>) {
        let synchronizes =
            *self.calls.entry(wait.name.0).or_insert_with(|| match out.names.get(wait.name.0) {
                name if name.contains("Synchronize")
                    || ["cudaFree", "hipFree"].contains(&&**name) =>
                {
                    Synchronizes::Always
                }
                name if name.contains("Memcpy") && name.contains("Async") => {
                    Synchronizes::IfPageable
                }
                name if name.contains("Memcpy") => Synchronizes::Always,
                _ => Synchronizes::Never,
            });
        match synchronizes {
            Synchronizes::Always => write_wait(wait, out),
            Synchronizes::IfPageable => self.last_copy = Some((correlation, wait)),
            Synchronizes::Never => {}
        }
    }

    pub fn kernel(&mut self, correlation: u64, mut kernel: Kernel, out: &mut RecordWriter<'_>) {
        let name = out.names.get(kernel.name.0);
        if kernel.kind == KernelKind::Compute {
            kernel.kind = *self.kinds.entry(kernel.name.0).or_insert_with(|| kernels::kind(name));
        } else if name.contains("Pageable")
            && let Some((_, wait)) = self.last_copy.take_if(|(copy, _)| *copy == correlation)
        {
            write_wait(wait, out);
        }
        self.waiting.push_back((correlation, kernel));
    }

    /// Writes the kernels whose ops are known, or by `now` never will be.
    #[inline]
    pub fn release(&mut self, now: u64, out: &mut RecordWriter<'_>) {
        while let Some(&(correlation, kernel)) = self.waiting.front() {
            let must_flush = now == u64::MAX || self.waiting.len() > MAX_WAITING_KERNELS;
            let launch = match self.launches.get(correlation) {
                Some(&mut launch) if !launch.is_open => Some(launch),
                None if correlation == 0
                    || now.saturating_sub(kernel.start.0) > MAX_CLOCK_SKEW_NS =>
                {
                    None
                }
                _ if must_flush => None,
                _ => return,
            };
            let name = out.name(kernel.name.0);
            let op = launch.and_then(|it| it.op);
            let launcher = launch.and_then(|it| it.launcher).filter(|_| op.is_none());
            out.emit(Kernel { name, op, launcher, launched: launch.map(|it| it.time), ..kernel });
            self.waiting.pop_front();
        }
    }
}

fn write_wait(wait: DeviceWait, out: &mut RecordWriter<'_>) {
    let name = out.name(wait.name.0);
    out.emit(DeviceWait { name, ..wait });
}
