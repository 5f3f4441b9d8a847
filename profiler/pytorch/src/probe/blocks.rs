//! The blocks that torch's allocators have handed out while somebody watched.
//!
//! Blocks of every device are here, as their addresses lie in one space.

use std::sync::Mutex;

use foldhash::HashMap;

use super::lock::lock;
use super::unrecorded::Unrecorded;

#[derive(Clone, Copy)]
pub struct Block {
    /// It is 0 for a block that was allocated between windows.
    pub number: u64,
    pub bytes: u64,
}

#[derive(Default)]
pub struct Blocks {
    /// No other lock is taken while this is held.
    table: Mutex<Table>,
    unrecorded: Unrecorded,
}

#[derive(Default)]
struct Table {
    by_address: HashMap<usize, Block>,
    last_number: u64,
    live_bytes: u64,
}

impl Blocks {
    /// Notes an allocation. Returns the block if it is to be recorded.
    #[inline]
    pub fn allocate(&self, address: usize, bytes: u64, is_capturing: bool) -> Option<Block> {
        if !is_capturing && self.unrecorded.insert(address, bytes) {
            return None;
        }
        let mut table = lock(&self.table);
        table.last_number += u64::from(is_capturing);
        table.live_bytes += bytes;
        let block = Block { number: if is_capturing { table.last_number } else { 0 }, bytes };
        table.by_address.insert(address, block);
        is_capturing.then_some(block)
    }

    /// Notes a free. Returns the block if it is to be recorded.
    #[inline]
    pub fn free(&self, address: usize, is_capturing: bool) -> Option<Block> {
        if let Some(bytes) = self.unrecorded.remove(address) {
            return is_capturing.then_some(Block { number: 0, bytes });
        }
        let mut table = lock(&self.table);
        let block = table.by_address.remove(&address)?;
        table.live_bytes -= block.bytes;
        // A recorded allocation needs its free, or it would look like a leak.
        (block.number > 0 || is_capturing).then_some(block)
    }

    pub fn has(&self, address: usize) -> bool {
        self.unrecorded.has(address) || lock(&self.table).by_address.contains_key(&address)
    }

    pub fn live_bytes(&self) -> u64 {
        self.unrecorded.bytes() + lock(&self.table).live_bytes
    }

    /// Frees were not seen while nobody watched.
    pub fn forget_all(&self) {
        self.unrecorded.clear();
        let mut table = lock(&self.table);
        *table = Table { last_number: table.last_number, ..Table::default() };
    }
}
