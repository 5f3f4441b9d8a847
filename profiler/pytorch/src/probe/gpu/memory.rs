//! Checks what torch's caching allocator reports of the blocks that it hands out and takes back.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use dltop_pytorch_core::{Device, StorageInfo};
use dltop_trace::Heap;

use super::parts::MEMORY;
use crate::sys::torch::allocator::DeviceReport;

static HAS_REPORTED: AtomicBool = AtomicBool::new(false);
/// What the allocator has reserved of each device.
static RESERVED: [AtomicUsize; 256] = [const { AtomicUsize::new(0) }; 256];

/// Calls `hook` if GPU memory is to be counted. That returns whether the allocator is now watched.
pub fn watch(hook: impl FnOnce() -> bool) {
    if MEMORY.is_on() && !hook() {
        MEMORY.stand_down(&"its allocator is not watched");
    }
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
