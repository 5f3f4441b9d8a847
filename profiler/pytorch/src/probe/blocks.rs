//! The blocks that torch's allocators have handed out while somebody watched, and earlier ones that
//! have been found since.
//!
//! Blocks of every device are here, as their addresses lie in one space.

use std::sync::Mutex;

use dltop_pytorch_core::Counted;
use dltop_trace::Heap;
use foldhash::HashMap;

use super::lock::lock;
use super::unrecorded::Unrecorded;

#[derive(Clone, Copy)]
pub struct Block {
    /// It is 0 for a block that was allocated between windows.
    pub number: u64,
    pub bytes: u64,
    /// The heap of a block whose allocation was not seen.
    pub found_in: Option<Heap>,
    is_on_device: bool,
}

#[derive(Default)]
pub struct Blocks {
    /// No other lock is taken while this is held.
    table: Mutex<Table>,
    /// Those in main memory, and those on a GPU.
    unrecorded: [Unrecorded; 2],
}

#[derive(Default)]
struct Table {
    by_address: HashMap<usize, Block>,
    last_number: u64,
    live_bytes: u64,
    host_bytes: u64,
}

impl Table {
    #[inline]
    fn insert(&mut self, address: usize, mut block: Block, is_numbered: bool) -> Block {
        if is_numbered {
            self.last_number += 1;
            block.number = self.last_number;
        }
        self.live_bytes += block.live_bytes();
        self.host_bytes += block.host_bytes();
        // Only a block that was allocated as the last recording ended can still be here.
        if let Some(stale) = self.by_address.insert(address, block) {
            self.subtract(stale);
        }
        block
    }

    #[inline]
    fn remove(&mut self, address: usize) -> Option<Block> {
        self.by_address.remove(&address).inspect(|&block| self.subtract(block))
    }

    #[inline]
    fn subtract(&mut self, block: Block) {
        self.live_bytes -= block.live_bytes();
        self.host_bytes -= block.host_bytes();
    }
}

impl Block {
    fn new(bytes: u64, is_on_device: bool) -> Self {
        Self { number: 0, bytes, found_in: None, is_on_device }
    }

    fn live_bytes(self) -> u64 {
        if self.found_in.is_none_or(Heap::counts_as_live) { self.bytes } else { 0 }
    }

    fn host_bytes(self) -> u64 {
        if self.is_on_device { 0 } else { self.bytes }
    }
}

impl Blocks {
    /// Notes an allocation between windows, if there is room for it.
    #[inline]
    pub fn add_unrecorded(&self, address: usize, bytes: u64, is_on_device: bool) -> bool {
        self.unrecorded[usize::from(is_on_device)].insert(address, bytes)
    }

    /// Notes the free of such a block, if this is one.
    #[inline]
    pub fn remove_unrecorded(&self, address: usize, is_on_device: bool) -> bool {
        self.unrecorded[usize::from(is_on_device)].remove(address).is_some()
    }

    /// Notes an allocation. Returns the block if it is to be recorded.
    #[inline]
    pub fn allocate(
        &self,
        address: usize,
        bytes: u64,
        is_on_device: bool,
        is_capturing: bool,
    ) -> Option<Block> {
        let block =
            lock(&self.table).insert(address, Block::new(bytes, is_on_device), is_capturing);
        is_capturing.then_some(block)
    }

    /// Notes a free. Returns the block if it is to be recorded.
    #[inline]
    pub fn free(&self, address: usize, is_on_device: bool, is_capturing: bool) -> Option<Block> {
        let in_table = || lock(&self.table).remove(address);
        if is_capturing {
            // A block is nearly always freed in the mode that it was allocated in.
            let unrecorded = || self.unrecorded[usize::from(is_on_device)].remove(address);
            return in_table().or_else(|| Some(Block::new(unrecorded()?, is_on_device)));
        }
        if self.remove_unrecorded(address, is_on_device) {
            return None;
        }
        // A recorded allocation needs its free, or it would look like a leak.
        in_table().filter(|block| block.number > 0)
    }

    /// Gives a live block a number if it has none, and says whether the block was unknown. If so it
    /// is of the heap `earlier`.
    pub fn number(
        &self,
        address: usize,
        bytes: u64,
        earlier: Heap,
        is_on_device: bool,
    ) -> (Counted, bool) {
        let mut table = lock(&self.table);
        let unrecorded = self.unrecorded[usize::from(is_on_device)].remove(address);
        let known =
            unrecorded.map(|it| Block::new(it, is_on_device)).or_else(|| table.remove(address));
        let block =
            known.unwrap_or(Block { found_in: Some(earlier), ..Block::new(bytes, is_on_device) });
        let Block { number, bytes, found_in, .. } = table.insert(address, block, block.number == 0);
        (Counted { block: number, bytes, from: found_in.unwrap_or(Heap::System) }, known.is_none())
    }

    pub fn has(&self, address: usize) -> bool {
        self.unrecorded.iter().any(|blocks| blocks.has(address))
            || lock(&self.table).by_address.contains_key(&address)
    }

    pub fn live_bytes(&self) -> u64 {
        self.unrecorded.iter().map(Unrecorded::bytes).sum::<u64>() + lock(&self.table).live_bytes
    }

    /// The size of all the blocks in main memory.
    pub fn host_bytes(&self) -> u64 {
        self.unrecorded[0].bytes() + lock(&self.table).host_bytes
    }

    /// Frees are not seen while nobody watches.
    pub fn forget_all(&self) {
        self.unrecorded.iter().for_each(Unrecorded::clear);
        let mut table = lock(&self.table);
        *table = Table { last_number: table.last_number, ..Table::default() };
    }
}
