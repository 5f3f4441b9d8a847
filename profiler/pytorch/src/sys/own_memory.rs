//! Counts the probe's own heap, and asks `malloc` what it holds free. Neither is the program's growth.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::library::Library;

#[global_allocator]
static HEAP: Counting = Counting(AtomicUsize::new(0));

/// Glibc's `mallinfo2`, whose struct has ten words. It came with version 2.33.
type MallocInfo = unsafe extern "C" fn() -> MallocFigures;
#[repr(C)]
struct MallocFigures([usize; 10]);
/// The place of `fordblks` among them.
const FREE_BYTES: usize = 8;

static MALLOC_INFO: LazyLock<Option<MallocInfo>> =
    // SAFETY: the type is the function's in glibc's `malloc.h`.
    LazyLock::new(|| unsafe { Library::process().function(c"mallinfo2") }.ok());

struct Counting(AtomicUsize);

// SAFETY: each call goes on to the system's allocator as it came.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's contract.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        self.0.fetch_add(size.wrapping_sub(layout.size()), Relaxed);
        // SAFETY: the caller's contract.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's contract.
        unsafe { System.dealloc(block, layout) }
    }
}

/// Looks the function up. That takes the loader's lock, which an op must not wait for.
pub fn prepare() {
    LazyLock::force(&MALLOC_INFO);
}

pub fn probe_bytes() -> u64 {
    HEAP.0.load(Relaxed) as u64
}

/// What has been freed, and not given back to the kernel. It walks every free chunk.
pub fn idle_bytes() -> Option<u64> {
    // SAFETY: it takes no argument, and only reads, under each arena's lock in turn.
    MALLOC_INFO.map(|function| unsafe { function() }.0[FREE_BYTES] as u64)
}
