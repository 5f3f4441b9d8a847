//! Records the blocks that torch's caching allocator hands out and takes back.
//!
//! It tells `c10::reportMemoryUsageToProfiler` of each. The probe takes that call on its way, so the
//! user's own `torch.profiler` still gets it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use dltop_trace::Heap;

use super::MEMORY;
use crate::heap;
use crate::library::{Library, slots};
use crate::probe::{self, Probe};
use crate::torch::{CUDA, Storage};

const REPORT: &std::ffi::CStr = c"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE";

/// `c10::Device`: a type and an index.
#[derive(Clone, Copy)]
#[repr(C)]
struct Device(u8, u8);

/// Takes a block's address, its size or the negative of that, and the bytes in use and reserved.
type Report = unsafe extern "C-unwind" fn(usize, i64, usize, usize, Device);

static ORIGINAL: OnceLock<Report> = OnceLock::new();
static HAS_REPORTED: AtomicBool = AtomicBool::new(false);
/// What the allocator holds of each device.
static RESERVED: [AtomicUsize; 256] = [const { AtomicUsize::new(0) }; 256];

pub(super) fn watch(folder: &str, counts_memory: bool) {
    let redirect = || {
        let [c10, cuda] =
            ["libc10.so", "libc10_cuda.so"].map(|name| Library::loaded(folder, name).ok());
        // SAFETY: the mangled name spells the signature out.
        let original = unsafe { c10?.function(REPORT) }.ok()?;
        let [slot] = slots(&cuda?, c"_ZN3c104cuda12device_countEv", [REPORT])?;
        ORIGINAL.get_or_init(|| original);
        // SAFETY: it has the type of the function that the slot held.
        unsafe { slot.set(report as Report as usize) }.then_some(())
    };
    if MEMORY.is_on() && !(counts_memory && redirect().is_some()) {
        MEMORY.stand_down(&"its allocator is not watched");
    }
}

/// Whether a new result's memory has been seen taken. If none has been by the first, this part
/// stands down.
pub fn check_is_seen(probe: &Probe, device: super::Device, storage: Storage<'_>) -> bool {
    if device.cuda_index().is_some() && storage.capacity() > 0 && !HAS_REPORTED.load(Relaxed) {
        MEMORY.stand_down(&"the program does not use torch's own caching allocator");
    }
    probe::lock(&probe.blocks).has(storage.data())
}

/// The allocator calls this with its device's lock held, so one device's calls come in order.
unsafe extern "C-unwind" fn report(
    address: usize,
    change: i64,
    used: usize,
    reserved: usize,
    device: Device,
) {
    let before = RESERVED[usize::from(device.1)].swap(reserved, Relaxed);
    HAS_REPORTED.store(true, Relaxed);
    if device.0 != CUDA || used > reserved || change.unsigned_abs() > reserved.max(before) as u64 {
        MEMORY.stand_down(&"its allocator reports sizes that cannot be");
    }
    if change < 0 {
        heap::given_back(address, Heap::Pool);
    } else if MEMORY.blind_spot.get().is_none() {
        heap::taken(
            address,
            change as u64,
            if reserved > before { Heap::System } else { Heap::Pool },
        );
    }
    // SAFETY: it passes torch's own call on. An exception unwinds through here with nothing to drop.
    unsafe { ORIGINAL.wait()(address, change, used, reserved, device) }
}
