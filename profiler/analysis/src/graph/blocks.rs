//! Ties each block of memory to the op that took it.

use std::collections::BTreeMap;

use dltop_trace::{Alloc, Heap, OpId, ThreadId};
use foldhash::HashMap;
use smallvec::SmallVec;

use crate::nesting::keep_threads;

/// Blocks past this many are tied to no op.
const MOST_BLOCKS: usize = 1 << 20;
/// A thread's unclaimed blocks are searched one by one up to this many.
const MAX_SEARCHED: usize = 64;
/// The sizes of workspace that are told apart within one op.
const MOST_SIZES: usize = 8;
/// A block this small holds a number that the program passed.
const NUMBER_BYTES: u64 = 8;

/// Blocks of one size that an op took and gave back before it ended.
#[derive(Clone, Copy)]
pub(crate) struct Workspace {
    pub bytes: u64,
    pub count: u64,
    /// How many of them a pool supplied.
    pub pooled: u64,
}

/// What a thread has taken since its last op.
#[derive(Default)]
struct Unclaimed {
    /// The latest of the blocks that are still in use. Most ops never have more.
    live: Vec<Alloc>,
    /// The earlier ones, by their numbers.
    older: BTreeMap<u64, Alloc>,
    workspaces: SmallVec<[Workspace; 2]>,
}

#[derive(Default)]
pub(super) struct Blocks {
    /// For each thread that has run an op.
    by_thread: HashMap<ThreadId, Unclaimed>,
    /// Of the threads that have run none: they work for a kernel.
    of_kernels: Unclaimed,
    owners: HashMap<u64, OpId>,
    /// Blocks with lower numbers were taken in a part of the run that the trace lacks.
    earliest: u64,
}

impl Blocks {
    pub fn start_late(&mut self) {
        self.earliest = u64::MAX;
    }

    pub fn precedes_the_trace(&self, block: u64) -> bool {
        block < self.earliest
    }

    /// How many threads have run an op.
    pub fn threads(&self) -> usize {
        self.by_thread.len()
    }

    /// Takes every thread but those that `stay` to have run no op.
    pub fn retain(&mut self, stays: impl Fn(ThreadId) -> bool) {
        keep_threads(&mut self.by_thread, |thread, _| stays(thread));
    }

    pub fn take(&mut self, alloc: Alloc) {
        self.earliest = self.earliest.min(alloc.block);
        let unclaimed = self.by_thread.get_mut(&alloc.thread).unwrap_or(&mut self.of_kernels);
        if unclaimed.live.len() == MAX_SEARCHED {
            unclaimed.older.extend(unclaimed.live.drain(..).map(|alloc| (alloc.block, alloc)));
        }
        if unclaimed.older.len() < MOST_BLOCKS {
            unclaimed.live.push(alloc);
        }
    }

    /// Gives the op that held the block, if one did.
    pub fn give_back(&mut self, block: u64) -> Option<OpId> {
        let owner = self.owners.remove(&block);
        if owner.is_none() {
            let mut all = self.by_thread.values_mut().chain([&mut self.of_kernels]);
            all.any(|unclaimed| unclaimed.give_back(block));
        }
        owner
    }

    /// Ties what is unclaimed to an op that has ended. Gives the bytes that it holds, and its
    /// workspaces.
    pub fn claim(&mut self, thread: ThreadId, op: OpId) -> (u64, Vec<Workspace>) {
        let (mut held_bytes, mut workspaces) = (0_u64, Vec::new());
        for unclaimed in [self.by_thread.entry(thread).or_default(), &mut self.of_kernels] {
            if !unclaimed.older.is_empty() {
                unclaimed.live.extend(std::mem::take(&mut unclaimed.older).into_values());
            }
            for alloc in unclaimed.live.drain(..) {
                held_bytes = held_bytes.saturating_add(alloc.bytes);
                if self.owners.len() < MOST_BLOCKS {
                    self.owners.insert(alloc.block, op);
                }
            }
            workspaces.extend(unclaimed.workspaces.drain(..));
        }
        (held_bytes, workspaces)
    }
}

impl Unclaimed {
    fn give_back(&mut self, block: u64) -> bool {
        let latest = self.live.iter().rposition(|each| each.block == block);
        let found = latest.map(|at| self.live.remove(at)).or_else(|| self.older.remove(&block));
        let Some(Alloc { bytes, from, .. }) = found else { return false };
        let (pooled, sizes) = (u64::from(from == Heap::Pool), self.workspaces.len());
        match self.workspaces.iter_mut().find(|each| each.bytes == bytes) {
            Some(known) => (known.count, known.pooled) = (known.count + 1, known.pooled + pooled),
            None if bytes > NUMBER_BYTES && sizes < MOST_SIZES => {
                self.workspaces.push(Workspace { bytes, count: 1, pooled });
            }
            None => {}
        }
        true
    }
}
