//! The workspace pool: freed blocks wait here for the next tensor of their size.

use std::mem;
use std::sync::Mutex;

use super::region::{LINE, Region};
use crate::error::OpError;
use crate::{Device, Mechanism, events, lock};

/// Blocks that stay unused for this many steps are freed to the system.
const STEPS_PER_TRIM: u32 = 16;

/// For a program that marks no steps, the pool is trimmed after this many allocation requests.
const REQUESTS_PER_TRIM: u32 = 1 << 22;

static POOL: Mutex<Pool> = Mutex::new(Pool::new());

struct Pool {
    /// By size class and device.
    free_lists: Vec<FreeList>,
    limit: usize,
    steps_since_trim: u32,
    requests_since_trim: u32,
    totals: Totals,
}

#[derive(Clone, Copy)]
pub(crate) struct Totals {
    pub live_bytes: usize,
    pub idle_bytes: usize,
    pub allocations: u64,
    pub reuses: u64,
    pub reused_bytes: u64,
}

/// The idle blocks of one size.
#[derive(Default)]
struct FreeList {
    blocks: Vec<Region>,
    /// The fewest blocks that it held since the last trim: that many were never needed.
    min_length: usize,
}

/// Memory for one buffer. Dropping it returns it to the pool, or frees it.
pub(super) struct Block {
    memory: Region,
    number: u64,
}

impl Block {
    pub fn allocate(device: Device, bytes: usize, owner: Option<u64>) -> Result<Self, OpError> {
        let out_of_memory = || format!("cannot allocate {bytes} bytes of memory");
        let (class, size) = size_class(bytes).ok_or_else(out_of_memory)?;
        let mut pool = lock(&POOL);
        let idle = pool.take(free_list_index(device, class), size);
        let reused = idle.is_some();
        let memory = match idle {
            Some(memory) => memory,
            None => {
                drop(pool);
                let memory = allocate(device, size)?.ok_or_else(out_of_memory)?;
                pool = lock(&POOL);
                pool.totals.allocations += 1;
                memory
            }
        };
        pool.totals.live_bytes += size;
        let number = pool.totals.allocations + pool.totals.reuses;
        drop(pool);
        events::memory_allocated(number, size as u64, reused, owner);
        Ok(Self { memory, number })
    }

    #[inline]
    pub fn region(&self) -> &Region {
        &self.memory
    }

    #[inline]
    pub fn region_mut(&mut self) -> &mut Region {
        &mut self.memory
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let size = self.memory.size();
        let mut pool = lock(&POOL);
        pool.totals.live_bytes -= size;
        let pooled = Mechanism::Pool.is_on() && pool.keep(&mut self.memory);
        drop(pool);
        events::memory_freed(self.number, size as u64, pooled);
    }
}

impl Pool {
    const fn new() -> Self {
        let totals =
            Totals { live_bytes: 0, idle_bytes: 0, allocations: 0, reuses: 0, reused_bytes: 0 };
        Self {
            free_lists: Vec::new(),
            limit: 1 << 30,
            steps_since_trim: 0,
            requests_since_trim: 0,
            totals,
        }
    }

    #[inline]
    fn take(&mut self, free_list: usize, size: usize) -> Option<Region> {
        self.requests_since_trim += 1;
        if self.requests_since_trim == REQUESTS_PER_TRIM {
            self.trim();
        }
        let free_list = self.free_lists.get_mut(free_list)?;
        let memory = free_list.blocks.pop()?;
        free_list.min_length = free_list.min_length.min(free_list.blocks.len());
        self.totals.idle_bytes -= size;
        self.totals.reuses += 1;
        self.totals.reused_bytes += size as u64;
        Some(memory)
    }

    /// Takes `memory`, unless that would exceed the limit.
    #[inline]
    fn keep(&mut self, memory: &mut Region) -> bool {
        let Some((class, size)) = size_class(memory.size()) else { return false };
        if self.totals.idle_bytes + size > self.limit {
            return false;
        }
        let free_list = free_list_index(memory.device(), class);
        if free_list >= self.free_lists.len() {
            self.free_lists.resize_with(free_list + 1, FreeList::default);
        }
        self.totals.idle_bytes += size;
        self.free_lists[free_list].blocks.push(mem::take(memory));
        true
    }

    /// Frees the blocks that nothing has needed since the last trim.
    #[cold]
    fn trim(&mut self) {
        self.steps_since_trim = 0;
        self.requests_since_trim = 0;
        for free_list in &mut self.free_lists {
            let unused = free_list.blocks.drain(..free_list.min_length);
            self.totals.idle_bytes -= unused.map(|memory| memory.size()).sum::<usize>();
            free_list.min_length = free_list.blocks.len();
        }
    }

    fn clear(&mut self) {
        self.free_lists.clear();
        self.totals.idle_bytes = 0;
    }
}

/// Sets the maximum bytes that the workspace pool holds idle. The default is 1 GiB.
///
/// Past the limit a freed block goes back to the system. The limit never makes an op fail.
pub fn set_pool_limit(bytes: usize) {
    let mut pool = lock(&POOL);
    pool.limit = bytes;
    if pool.totals.idle_bytes > bytes {
        pool.clear();
    }
}

pub(crate) fn end_step() {
    let mut pool = lock(&POOL);
    pool.requests_since_trim = 0;
    pool.steps_since_trim += 1;
    if pool.steps_since_trim == STEPS_PER_TRIM {
        pool.trim();
    }
}

pub(crate) fn release_idle() {
    lock(&POOL).clear();
}

pub(crate) fn totals() -> Totals {
    lock(&POOL).totals
}

#[cold]
fn allocate(device: Device, size: usize) -> Result<Option<Region>, OpError> {
    if let Some(memory) = Region::allocate(device, size)? {
        return Ok(Some(memory));
    }
    release_idle();
    Region::allocate(device, size)
}

#[inline]
fn free_list_index(device: Device, class: usize) -> usize {
    class * Device::ALL.len() + device as usize
}

/// The class that holds `bytes`, and its size. It is larger by an eighth or a line at most, so
/// that tensors of nearly one size share their blocks.
#[inline]
fn size_class(bytes: usize) -> Option<(usize, usize)> {
    let last_line = bytes.saturating_sub(1) / LINE;
    let shift = (last_line | 8).ilog2() as usize - 3;
    let size = (((last_line >> shift) + 1) << shift).checked_mul(LINE)?;
    (size < isize::MAX as usize).then_some((shift * 8 + (last_line >> shift), size))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_that_no_step_needs_is_freed_at_the_second_trim() {
        let mut pool = Pool::new();
        let block = || allocate(Device::Cpu, 64).unwrap().unwrap();
        assert!(pool.keep(&mut block()) && pool.keep(&mut block()));
        pool.trim();
        let mut needed = pool.take(0, 64).unwrap();
        pool.keep(&mut needed);
        pool.trim();
        assert_eq!(pool.totals.idle_bytes, 64);
    }

    #[test]
    fn a_size_class_wastes_an_eighth_at_most_and_has_one_size() {
        for bytes in 0..100_000 {
            let (class, size) = size_class(bytes).unwrap();
            assert!((bytes..=bytes + LINE.max(bytes / 8)).contains(&size), "{bytes}");
            assert_eq!(size_class(size), Some((class, size)));
            assert_eq!(size_class(size + 1).unwrap().0, class + 1);
        }
        assert_eq!(size_class(usize::MAX), None);
    }
}
