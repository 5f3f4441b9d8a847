//! Ways to read a process's memory.

use std::cell::RefCell;

/// It divides a page, so a block is readable whole or not at all.
const BLOCK: usize = 2048;

/// Reads small values.
pub trait Memory {
    /// The bytes at `address`.
    fn bytes<const N: usize>(&self, address: usize) -> [u8; N];

    /// The eight bytes there.
    fn word(&self, address: usize) -> usize {
        usize::from_ne_bytes(self.bytes(address))
    }

    /// The four bytes there.
    fn half_word(&self, address: usize) -> u32 {
        u32::from_ne_bytes(self.bytes(address))
    }

    /// The byte there.
    fn byte(&self, address: usize) -> u8 {
        self.bytes::<1>(address)[0]
    }

    /// The first word boundary within `limit` bytes of `start` that `fits`, as an offset.
    fn search(&self, start: usize, limit: usize, fits: impl Fn(usize) -> bool) -> Option<usize> {
        (0..limit).step_by(size_of::<usize>()).find(|offset| fits(start + offset))
    }
}

/// A process's memory, read in a way that cannot fault.
pub trait AddressSpace: Clone {
    /// Fills `buffer` from `address`, and returns whether all of it could be read.
    fn copy(&self, address: usize, buffer: &mut [u8]) -> bool;
}

/// Reads a block at a time, and keeps each block until [`Blocks::forget`]. A wrong address reads as zeros.
#[derive(Default)]
pub struct Blocks<A> {
    space: A,
    blocks: RefCell<Vec<(usize, [u8; BLOCK])>>,
}

impl<A: AddressSpace> Blocks<A> {
    /// It has read nothing yet.
    pub fn new(space: &A) -> Self {
        Self { space: space.clone(), blocks: RefCell::default() }
    }

    /// Makes it read everything anew.
    pub fn forget(&self) {
        self.blocks.borrow_mut().clear();
    }
}

impl<A: AddressSpace> Memory for Blocks<A> {
    /// `address` must be a multiple of `N`, or the result is zeros.
    fn bytes<const N: usize>(&self, address: usize) -> [u8; N] {
        let (start, mut blocks) = (address & !(BLOCK - 1), self.blocks.borrow_mut());
        let at = blocks.iter().rposition(|(each, _)| *each == start).unwrap_or_else(|| {
            let (_, block) = blocks.push_mut((start, [0; BLOCK]));
            self.space.copy(start, block);
            blocks.len() - 1
        });
        blocks[at].1[address - start..].first_chunk().copied().unwrap_or([0; N])
    }
}
