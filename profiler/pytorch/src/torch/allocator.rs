//! Sends libc10's own calls of its CPU allocator through the probe.
//!
//! Torch's own hook for this has one place, which the user's `torch.profiler` needs.

use std::ffi::CStr;

use crate::library::{Library, Slot, slots};

/// `c10::alloc_cpu`, which throws when memory runs out.
pub type Allocate = unsafe extern "C-unwind" fn(usize) -> usize;
/// `c10::free_cpu`.
pub type Free = unsafe extern "C-unwind" fn(usize);

const SYMBOLS: [&CStr; 2] = [c"_ZN3c109alloc_cpuEm", c"_ZN3c108free_cpuEPv"];

/// The allocator's two functions, and the slots that lead to them.
pub struct Allocator {
    pub allocate: Allocate,
    pub free: Free,
    slots: [Slot; 2],
}

impl Allocator {
    pub(super) fn find(c10: &Library) -> Option<Self> {
        // SAFETY: the mangled names spell these signatures out.
        let (allocate, free): (Allocate, Free) =
            unsafe { (c10.function(SYMBOLS[0]).ok()?, c10.function(SYMBOLS[1]).ok()?) };
        Some(Self { allocate, free, slots: slots(c10, SYMBOLS[0], SYMBOLS)? })
    }

    /// Whether both calls now go to the replacements, which must pass them on.
    pub fn redirect(&self, allocate: Allocate, free: Free) -> bool {
        // SAFETY: each has the type of the function that its slot held.
        unsafe { self.slots[1].set(free as usize) && self.slots[0].set(allocate as usize) }
    }
}
