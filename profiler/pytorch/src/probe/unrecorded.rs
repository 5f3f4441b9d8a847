//! The sizes of blocks that were allocated between windows, where only their sum matters.
//!
//! A model of small ops allocates thousands in a step, and a lock and a map for each would cost it
//! more than sampling may.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const SLOT_BITS: u32 = 14;
/// Torch aligns to 64 bytes and an address has 48 bits, which leaves this many of a word for a size.
const SIZE_BITS: u32 = 22;
const SIZE: u64 = (1 << SIZE_BITS) - 1;

/// Each slot is zero, or a block's address and size.
pub struct Unrecorded(Box<[AtomicU64]>);

impl Default for Unrecorded {
    fn default() -> Self {
        Self((0..1 << SLOT_BITS).map(|_| AtomicU64::new(0)).collect())
    }
}

impl Unrecorded {
    /// Whether there was room for it.
    #[inline]
    pub fn insert(&self, address: usize, bytes: u64) -> bool {
        let (Some((slot, key)), ..=SIZE) = (self.slot(address), bytes) else { return false };
        // A locked instruction would be most of the cost. Two threads that meet here only leave one
        // block out of the sum.
        let is_free = slot.load(Relaxed) == 0;
        if is_free {
            slot.store(key | bytes, Relaxed);
        }
        is_free
    }

    /// The size of a block that was here, which is now removed.
    #[inline]
    pub fn remove(&self, address: usize) -> Option<u64> {
        let (slot, key) = self.slot(address)?;
        let entry = slot.load(Relaxed);
        if entry & !SIZE != key {
            return None;
        }
        slot.store(0, Relaxed);
        Some(entry & SIZE)
    }

    pub fn has(&self, address: usize) -> bool {
        self.slot(address).is_some_and(|(slot, key)| slot.load(Relaxed) & !SIZE == key)
    }

    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|slot| slot.load(Relaxed) & SIZE).sum()
    }

    pub fn clear(&self) {
        self.0.iter().for_each(|slot| slot.store(0, Relaxed));
    }

    #[inline]
    fn slot(&self, address: usize) -> Option<(&AtomicU64, u64)> {
        let line = address as u64 / 64;
        let fits = address.is_multiple_of(64) && line >> (64 - SIZE_BITS) == 0;
        // Neighbours in memory are neighbours here, which keeps the slots in use in the cache.
        let slot = (line ^ line >> SLOT_BITS) as usize % (1 << SLOT_BITS);
        fits.then(|| (&self.0[slot], line << SIZE_BITS))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_that_does_not_fit_is_refused_and_disturbs_no_other() {
        let (blocks, address) = (Unrecorded::default(), 0x7f12_3456_7800);
        let rival = address ^ 1 << 40;
        assert!(blocks.insert(address, 100) && blocks.insert(address + 128, SIZE));
        assert!(!blocks.insert(rival, 1) && !blocks.insert(address + 16, 1));
        assert!(!blocks.insert(address + 256, SIZE + 1) && !blocks.insert(1 << 48, 1));
        assert_eq!((blocks.bytes(), blocks.remove(rival)), (100 + SIZE, None));
        assert_eq!((blocks.remove(address), blocks.remove(address)), (Some(100), None));
    }
}
