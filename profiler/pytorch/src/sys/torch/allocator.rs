//! Shows the probe what torch's allocators do, by redirecting calls between torch's libraries.
//!
//! Torch's own hook for this has room for one user, and the program's `torch.profiler` needs that.
//! Each call is passed on, so the profiler still gets it.

use std::ffi::CStr;
use std::sync::OnceLock;

use dltop_pytorch_core::Device;

use crate::sys::library::{Library, slots};

const ALLOCATE: &CStr = c"_ZN3c109alloc_cpuEm";
const FREE: &CStr = c"_ZN3c108free_cpuEPv";
const REPORT: &CStr = c"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE";
const CPU_FAILURE: &CStr = c"_ZN3c1025ProfiledCPUMemoryReporter11OutOfMemoryEm";
const DEVICE_FAILURE: &CStr = c"_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE";
pub const OF_CUDA: &CStr = c"_ZN3c104cuda12device_countEv";

/// `c10::alloc_cpu`, which throws when memory runs out.
type Allocate = unsafe extern "C-unwind" fn(usize) -> usize;
/// `c10::free_cpu`.
type Free = unsafe extern "C-unwind" fn(usize);
/// `c10::reportMemoryUsageToProfiler`, with the fields of a [`DeviceReport`].
type Report = unsafe extern "C-unwind" fn(usize, i64, usize, usize, Device);
/// `c10::ProfiledCPUMemoryReporter::OutOfMemory`, with its object and the size of the request.
type CpuFailure = unsafe extern "C-unwind" fn(usize, usize);
/// `c10::reportOutOfMemoryToProfiler`, with the fields of a [`DeviceReport`] but its address.
type DeviceFailure = unsafe extern "C-unwind" fn(i64, usize, usize, Device);

static CPU_FAILURE_FUNCTION: OnceLock<CpuFailure> = OnceLock::new();
static DEVICE_FAILURE_FUNCTION: OnceLock<DeviceFailure> = OnceLock::new();
static CPU_FUNCTIONS: OnceLock<(Allocate, Free)> = OnceLock::new();
static REPORT_FUNCTION: OnceLock<Report> = OnceLock::new();

/// Sees main memory being allocated and freed. It must not panic.
pub trait CpuObserver {
    fn allocated(address: usize, bytes: usize);
    fn freeing(address: usize);
    /// The allocator is about to throw.
    fn refused(bytes: usize);
}

/// What the caching allocator says of a block that it hands out or takes back.
pub struct DeviceReport {
    pub address: usize,
    /// The block's size, which is negative for a free.
    pub change: i64,
    pub used: usize,
    pub reserved: usize,
    pub device: Device,
}

/// Sees each [`DeviceReport`], with the allocator's lock for that device held. It must not panic.
pub trait DeviceObserver {
    fn report(report: &DeviceReport);
    /// The allocator is about to throw. The report's `change` is the size of the request.
    fn refused(report: &DeviceReport);
}

/// `None` if the allocator cannot be watched. `folder` holds torch's libraries.
pub fn watch_cpu<O: CpuObserver>(folder: &str) -> Option<()> {
    unsafe extern "C-unwind" fn allocate<O: CpuObserver>(bytes: usize) -> usize {
        // SAFETY: it passes torch's own call on. An exception unwinds through here with nothing to drop.
        let address = unsafe { CPU_FUNCTIONS.wait().0(bytes) };
        O::allocated(address, bytes);
        address
    }
    unsafe extern "C-unwind" fn free<O: CpuObserver>(address: usize) {
        O::freeing(address);
        // SAFETY: it passes torch's own call on.
        unsafe { CPU_FUNCTIONS.wait().1(address) }
    }
    let c10 = Library::loaded(folder, "libc10.so").ok()?;
    // SAFETY: the mangled names spell these signatures out.
    let originals = unsafe { (c10.function(ALLOCATE).ok()?, c10.function(FREE).ok()?) };
    let [allocate_slot, free_slot] = slots(&c10, ALLOCATE, [ALLOCATE, FREE])?;
    CPU_FUNCTIONS.get_or_init(|| originals);
    // SAFETY: each has the type of the function that its slot held.
    let is_watched = unsafe {
        free_slot.set(free::<O> as Free as usize)
            && allocate_slot.set(allocate::<O> as Allocate as usize)
    };
    is_watched.then_some(())
}

/// The same for the caching allocator of NVIDIA GPUs.
pub fn watch_cuda<O: DeviceObserver>(folder: &str) -> Option<()> {
    unsafe extern "C-unwind" fn report<O: DeviceObserver>(
        address: usize,
        change: i64,
        used: usize,
        reserved: usize,
        device: Device,
    ) {
        O::report(&DeviceReport { address, change, used, reserved, device });
        // SAFETY: it passes torch's own call on. An exception unwinds through here with nothing to drop.
        unsafe { REPORT_FUNCTION.wait()(address, change, used, reserved, device) }
    }
    let c10 = Library::loaded(folder, "libc10.so").ok()?;
    let cuda = Library::loaded(folder, "libc10_cuda.so").ok()?;
    // SAFETY: the mangled name spells the signature out.
    let original = unsafe { c10.function(REPORT) }.ok()?;
    let [slot] = slots(&cuda, OF_CUDA, [REPORT])?;
    REPORT_FUNCTION.get_or_init(|| original);
    // SAFETY: it has the type of the function that the slot held.
    unsafe { slot.set(report::<O> as Report as usize) }.then_some(())
}

/// `None` if the failures of the allocator of main memory cannot be seen.
pub fn watch_cpu_failures<O: CpuObserver>(folder: &str) -> Option<()> {
    unsafe extern "C-unwind" fn report<O: CpuObserver>(reporter: usize, bytes: usize) {
        O::refused(bytes);
        // SAFETY: it passes torch's own call on. An exception unwinds through here with nothing to drop.
        unsafe { CPU_FAILURE_FUNCTION.wait()(reporter, bytes) }
    }
    let c10 = Library::loaded(folder, "libc10.so").ok()?;
    // SAFETY: the mangled name spells the signature out.
    let original = unsafe { c10.function(CPU_FAILURE) }.ok()?;
    let [slot] = slots(&c10, ALLOCATE, [CPU_FAILURE])?;
    CPU_FAILURE_FUNCTION.get_or_init(|| original);
    // SAFETY: it has the type of the function that the slot held.
    unsafe { slot.set(report::<O> as CpuFailure as usize) }.then_some(())
}

/// The same for the caching allocator of NVIDIA GPUs.
pub fn watch_cuda_failures<O: DeviceObserver>(folder: &str) -> Option<()> {
    unsafe extern "C-unwind" fn report<O: DeviceObserver>(
        change: i64,
        used: usize,
        reserved: usize,
        device: Device,
    ) {
        O::refused(&DeviceReport { address: 0, change, used, reserved, device });
        // SAFETY: it passes torch's own call on. An exception unwinds through here with nothing to drop.
        unsafe { DEVICE_FAILURE_FUNCTION.wait()(change, used, reserved, device) }
    }
    let c10 = Library::loaded(folder, "libc10.so").ok()?;
    let cuda = Library::loaded(folder, "libc10_cuda.so").ok()?;
    // SAFETY: the mangled name spells the signature out.
    let original = unsafe { c10.function(DEVICE_FAILURE) }.ok()?;
    let [slot] = slots(&cuda, OF_CUDA, [DEVICE_FAILURE])?;
    DEVICE_FAILURE_FUNCTION.get_or_init(|| original);
    // SAFETY: it has the type of the function that the slot held.
    unsafe { slot.set(report::<O> as DeviceFailure as usize) }.then_some(())
}
