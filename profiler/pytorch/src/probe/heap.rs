//! Records the memory that torch allocates and frees, workspaces inside kernels included.

use dltop_pytorch_core::{Event, Now};
use dltop_trace::{Alloc, Free, Heap};

use super::blocks::Block;
use super::gpu::memory;
use super::process::{PROBE, Probe};
use super::thread;
use crate::sys::torch::allocator::{self, CpuObserver, DeviceObserver, DeviceReport};

/// Set to 0, it leaves torch's allocator alone.
const HOOK_VARIABLE: &str = "DLTOP_ALLOCATOR_HOOK";

/// Hooks torch's allocators. Returns whether allocations will be seen.
pub fn watch(libraries: &str) -> bool {
    let is_wanted = std::env::var_os(HOOK_VARIABLE).is_none_or(|setting| setting != "0");
    let is_watched = is_wanted && allocator::watch_cpu::<Observer>(libraries).is_some();
    memory::watch(|| is_watched && allocator::watch_cuda::<Observer>(libraries).is_some());
    is_watched
}

struct Observer;

impl CpuObserver for Observer {
    fn allocated(address: usize, bytes: usize) {
        allocated(address, bytes as u64, Heap::System);
    }

    fn freeing(address: usize) {
        freed(address, Heap::System);
    }
}

impl DeviceObserver for Observer {
    fn report(report: &DeviceReport) {
        let source = memory::check_report(report);
        if report.change < 0 {
            freed(report.address, Heap::Pool);
        } else if let Some(source) = source {
            allocated(report.address, report.change as u64, source);
        }
    }
}

#[inline]
fn allocated(address: usize, bytes: u64, from: Heap) {
    while_recording(address, |probe| {
        if let Some(Block { number: block, bytes }) =
            probe.blocks.allocate(address, bytes, probe.is_capturing())
        {
            let event =
                |Now { thread, time }| Event::Alloc(Alloc { thread, block, bytes, from, time });
            thread::emit(probe, event);
        }
    });
}

#[inline]
fn freed(address: usize, to: Heap) {
    while_recording(address, |probe| {
        if let Some(Block { number: block, bytes }) =
            probe.blocks.free(address, probe.is_capturing())
        {
            let event = |Now { thread, time }| Event::Free(Free { thread, block, bytes, to, time });
            thread::emit(probe, event);
        }
    });
}

fn while_recording(address: usize, body: impl FnOnce(&'static Probe)) {
    if let Some(probe) = PROBE.get()
        && address != 0
        && probe.recorder.is_recording()
    {
        probe.guarded(|| body(probe));
    }
}
