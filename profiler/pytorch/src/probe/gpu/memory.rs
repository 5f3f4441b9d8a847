//! Checks what torch's caching allocator reports of the blocks that it hands out and takes back.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use dltop_pytorch_core::{Device, StorageInfo};
use dltop_trace::Heap;

use super::parts::MEMORY;
use crate::sys::torch::allocator::DeviceReport;

static HAS_REPORTED: AtomicBool = AtomicBool::new(false);
/// What the allocator has reserved of each device.
static RESERVED: [AtomicUsize; 256] = [const { AtomicUsize::new(0) }; 256];
/// The most that it has handed out of each, and the most that it has reserved.
static PEAKS: [[AtomicUsize; 2]; 256] = [const { [const { AtomicUsize::new(0) }; 2] }; 256];

/// Calls `hook` if GPU memory is to be counted. That returns whether the allocator is now watched.
pub fn watch(hook: impl FnOnce() -> bool) {
    if MEMORY.is_on() && !hook() {
        MEMORY.stand_down(&"its allocator is not watched");
    }
}

/// The most bytes that the allocator has handed out of a device, and the most that it has reserved.
pub fn peaks(device: u32) -> Option<(u64, u64)> {
    let [used, reserved] = PEAKS.get(device as usize)?.each_ref().map(|it| it.load(Relaxed) as u64);
    (reserved > 0 && MEMORY.is_on()).then_some((used, reserved))
}

/// Whether the frees of a device's blocks are seen.
pub fn is_counted(device: Device) -> bool {
    device.cuda_index().is_some() && MEMORY.is_on()
}

/// Stands down if the allocator has reported nothing by the time that an op has a new result.
pub fn check_result(device: Device, storage: StorageInfo) {
    if device.cuda_index().is_some() && storage.capacity > 0 && !HAS_REPORTED.load(Relaxed) {
        MEMORY.stand_down(&"the program does not use torch's own caching allocator");
    }
}

/// Where an allocation's memory came from, or `None` once this part has stood down. One device's
/// reports come in order.
pub fn check_report(report: &DeviceReport) -> Option<Heap> {
    let DeviceReport { change, used, reserved, device, .. } = *report;
    let before = RESERVED[usize::from(device.index as u8)].swap(reserved, Relaxed);
    HAS_REPORTED.store(true, Relaxed);
    for (peak, bytes) in PEAKS[usize::from(device.index as u8)].iter().zip([used, reserved]) {
        peak.fetch_max(bytes, Relaxed);
    }
    if device.kind != Device::CUDA
        || used > reserved
        || change.unsigned_abs() > reserved.max(before) as u64
    {
        MEMORY.stand_down(&"its allocator reports sizes that cannot be");
    }
    MEMORY.blind_spot().is_none().then_some(if reserved > before {
        Heap::System
    } else {
        Heap::Pool
    })
}
