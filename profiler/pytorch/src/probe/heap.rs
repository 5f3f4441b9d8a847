//! Records the memory that torch allocates and frees, workspaces inside kernels included, and the
//! requests that it refuses.

use std::cell::Cell;

use dltop_pytorch_core::{Event, Now, Sink};
use dltop_trace::{Alloc, Collected, DevicePool, Exit, ExitCause, FailedAlloc, Free, Heap};

use super::blocks::Block;
use super::gpu::memory;
use super::process::{PROBE, Probe};
use super::switchboard;
use super::thread::{self, Thread};
use crate::sys::own_memory;
use crate::sys::torch::allocator::{self, CpuObserver, DeviceObserver, DeviceReport};

/// Set to 0, it leaves torch's allocator alone.
const HOOK_VARIABLE: &str = "DLTOP_ALLOCATOR_HOOK";

thread_local! {
    static IS_COLLECTING: Cell<bool> = const { Cell::new(false) };
}

/// Python's collector starts or stops on this thread.
pub fn set_collecting(is_collecting: bool) {
    IS_COLLECTING.set(is_collecting);
}

/// Hooks torch's allocators. Returns whether allocations will be seen.
pub fn watch(libraries: &str) -> bool {
    let is_wanted = std::env::var_os(HOOK_VARIABLE).is_none_or(|setting| setting != "0");
    let is_watched = is_wanted && allocator::watch_cpu::<Observer>(libraries).is_some();
    memory::watch(|| is_watched && allocator::watch_cuda::<Observer>(libraries).is_some());
    if is_watched {
        allocator::watch_cpu_failures::<Observer>(libraries);
        allocator::watch_cuda_failures::<Observer>(libraries);
    }
    own_memory::prepare();
    is_watched
}

struct Observer;

impl CpuObserver for Observer {
    fn allocated(address: usize, bytes: usize) {
        allocated(address, bytes as u64, Heap::System, false);
    }

    fn freeing(address: usize) {
        freed(address, Heap::System);
    }

    fn refused(bytes: usize) {
        refused(bytes as u64, None);
    }
}

impl DeviceObserver for Observer {
    fn report(report: &DeviceReport) {
        let source = memory::check_report(report);
        if report.change < 0 {
            freed(report.address, Heap::Pool);
        } else if let Some(source) = source {
            allocated(report.address, report.change as u64, source, true);
        }
    }

    fn refused(report: &DeviceReport) {
        let pool = DevicePool {
            index: report.device.index as u8,
            used_bytes: report.used as u64,
            reserved_bytes: report.reserved as u64,
        };
        refused(report.change.unsigned_abs(), Some(pool));
    }
}

#[inline(always)]
fn allocated(address: usize, bytes: u64, from: Heap, is_on_device: bool) {
    // Between windows this is all that runs for most blocks, so it reads as few cache lines as it can.
    if let Some(probe) = PROBE.get()
        && address != 0
        && !(switchboard::is_paused() && probe.blocks.add_unrecorded(address, bytes, is_on_device))
    {
        note_allocation(probe, address, bytes, from, is_on_device);
    }
}

#[inline(always)]
fn freed(address: usize, to: Heap) {
    if let Some(probe) = PROBE.get()
        && address != 0
        && !(switchboard::is_paused() && probe.blocks.remove_unrecorded(address, to == Heap::Pool))
    {
        note_free(probe, address, to);
    }
}

#[inline(never)]
fn note_allocation(
    probe: &'static Probe,
    address: usize,
    bytes: u64,
    from: Heap,
    is_on_device: bool,
) {
    while_recording(probe, || {
        if let Some(Block { number: block, bytes, .. }) =
            probe.blocks.allocate(address, bytes, is_on_device, probe.is_capturing())
        {
            let event =
                |Now { thread, time }| Event::Alloc(Alloc { thread, block, bytes, from, time });
            thread::emit(probe, event);
        }
    });
}

#[inline(never)]
fn note_free(probe: &'static Probe, address: usize, to: Heap) {
    while_recording(probe, || {
        if let Some(Block { number: block, bytes, found_in, .. }) =
            probe.blocks.free(address, to == Heap::Pool, probe.is_capturing())
        {
            if block > 0 && IS_COLLECTING.get() {
                thread::emit(probe, |_| Event::Collected(Collected { block }));
            }
            let to = found_in.unwrap_or(to);
            let event = |Now { thread, time }| Event::Free(Free { thread, block, bytes, to, time });
            thread::emit(probe, event);
        }
    });
}

#[cold]
fn refused(bytes: u64, device: Option<DevicePool>) {
    let Some(probe) = PROBE.get().filter(|probe| probe.recorder.is_recording()) else { return };
    thread::on_thread(probe, |Thread { context, ops, .. }| {
        probe.meter.now(probe);
        let own = context.look_aside(probe).stack();
        let Now { thread, time } = probe.now();
        let is_in_op = ops.is_captured() && probe.is_capturing();
        let failed = FailedAlloc { thread, stack: None, bytes, device, is_in_op, time };
        // It leaves dead handles alone: a GPU's allocator is locked, and they can take the GIL.
        probe.write_between_windows(|state, sink| {
            ops.write_deferred(sink);
            state.measure_memory(sink, probe, time);
            sink.push(Event::FailedAlloc(own.or(state.backward_call), failed));
        });
    });
}

/// The process is about to exit.
pub fn note_exit(cause: ExitCause) {
    if let Some(probe) = PROBE.get() {
        probe.write_between_windows(|_, sink| sink.push(Event::Exit(Exit { cause })));
    }
}

fn while_recording(probe: &Probe, body: impl FnOnce()) {
    if probe.recorder.is_recording() {
        probe.guarded(body);
    }
}
