//! How much memory tensors hold, as a process's records tell it.

use dltop_trace::{Alloc, Free, Heap, Record};

/// The bytes in live tensors. Blocks of an allocator that is not watched are left out, since their
/// frees come late.
#[derive(Clone, Copy, Debug, Default)]
pub struct LiveBytes(pub u64);

impl LiveBytes {
    /// Takes in any record.
    #[inline]
    pub fn follow(&mut self, record: &Record) {
        match record {
            Record::Alloc(alloc) => _ = self.take(alloc),
            Record::Free(free) => _ = self.give_back(free),
            Record::Gauges(gauges) => self.0 = gauges.live_bytes,
            _ => {}
        }
    }

    /// Says whether the block counts.
    #[inline]
    pub(crate) fn take(&mut self, alloc: &Alloc) -> bool {
        let counts = alloc.from != Heap::Unwatched;
        self.0 = self.0.saturating_add(if counts { alloc.bytes } else { 0 });
        counts
    }

    /// Says whether the block counted.
    #[inline]
    pub(crate) fn give_back(&mut self, free: &Free) -> bool {
        let counted = free.to != Heap::Unwatched;
        self.0 = self.0.saturating_sub(if counted { free.bytes } else { 0 });
        counted
    }
}
