//! The workspace pool: freed blocks wait here for the next tensor of their size.

use std::mem;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;

use crate::error::Refusal;
use crate::{Mechanism, events};

const WORD: usize = size_of::<u64>();

/// The most that the pool holds idle, which bounds it in a program that marks no steps.
const IDLE_LIMIT: usize = 1 << 30;

#[derive(Default)]
struct Pool {
    shelves: HashMap<usize, Shelf>,
    idle_bytes: usize,
}

/// The idle blocks of one size.
#[derive(Default)]
struct Shelf {
    blocks: Vec<Vec<u64>>,
    /// The fewest blocks that it held since the last trim: that many were never needed.
    least: usize,
}

static POOL: LazyLock<Mutex<Pool>> = LazyLock::new(Mutex::default);
static LIVE_BYTES: AtomicU64 = AtomicU64::new(0);

fn pool() -> MutexGuard<'static, Pool> {
    POOL.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Memory for one tensor. Dropping it gives it back.
pub(crate) struct Block {
    words: Vec<u64>,
    number: u64,
}

impl Block {
    pub fn take(bytes: usize) -> Result<Self, Refusal> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let length = size_class(bytes.div_ceil(WORD));
        let pooled = Mechanism::Pool.is_on().then(|| pool().take(length)).flatten();
        let reused = pooled.is_some();
        let words = pooled.map_or_else(|| allocate(length), Ok)?;
        let block = Self { words, number: NEXT.fetch_add(1, Ordering::Relaxed) };
        LIVE_BYTES.fetch_add(block.bytes(), Ordering::Relaxed);
        events::memory_taken(block.number, block.bytes(), reused);
        Ok(block)
    }

    pub fn words(&self) -> &[u64] {
        &self.words
    }

    pub fn words_mut(&mut self) -> &mut [u64] {
        &mut self.words
    }

    fn bytes(&self) -> u64 {
        (self.words.len() * WORD) as u64
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let bytes = self.bytes();
        LIVE_BYTES.fetch_sub(bytes, Ordering::Relaxed);
        let pooled = Mechanism::Pool.is_on() && pool().keep(&mut self.words);
        events::memory_freed(self.number, bytes, pooled);
    }
}

impl Pool {
    fn take(&mut self, length: usize) -> Option<Vec<u64>> {
        let shelf = self.shelves.get_mut(&length)?;
        let words = shelf.blocks.pop()?;
        shelf.least = shelf.least.min(shelf.blocks.len());
        self.idle_bytes -= length * WORD;
        Some(words)
    }

    fn keep(&mut self, words: &mut Vec<u64>) -> bool {
        let fits = self.idle_bytes + words.len() * WORD <= IDLE_LIMIT;
        if fits {
            self.idle_bytes += words.len() * WORD;
            self.shelves.entry(words.len()).or_default().blocks.push(mem::take(words));
        }
        fits
    }

    fn trim(&mut self) {
        self.shelves.retain(|length, shelf| {
            self.idle_bytes -= shelf.blocks.drain(..shelf.least).count() * length * WORD;
            shelf.least = shelf.blocks.len();
            shelf.least > 0
        });
    }
}

/// Now and then, frees the blocks that no step has needed since the last time.
pub(crate) fn end_step(steps_done: u64) {
    if steps_done.is_multiple_of(16) {
        pool().trim();
    }
}

/// The bytes in live tensors, and those that the pool holds idle.
pub(crate) fn levels() -> (u64, u64) {
    (LIVE_BYTES.load(Ordering::Relaxed), pool().idle_bytes as u64)
}

fn allocate(length: usize) -> Result<Vec<u64>, Refusal> {
    bytemuck::allocation::try_zeroed_vec(length)
        .map_err(|()| format!("{} bytes of memory could not be had", length * WORD))
}

/// Rounds up by an eighth at most, so that tensors of nearly one size share their blocks.
fn size_class(words: usize) -> usize {
    words.max(1).next_multiple_of((words.next_power_of_two() / 16).max(8))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_that_no_step_needs_is_freed_at_the_second_trim() {
        let mut pool = Pool::default();
        assert!(pool.keep(&mut vec![0; 8]) && pool.keep(&mut vec![0; 8]));
        pool.trim();
        let mut needed = pool.take(8).unwrap();
        pool.keep(&mut needed);
        pool.trim();
        assert_eq!(pool.idle_bytes, 64);
    }

    #[test]
    fn a_size_class_wastes_an_eighth_at_most() {
        for words in 64..5000 {
            assert!((words..=words + words / 8).contains(&size_class(words)), "{words}");
        }
    }
}
