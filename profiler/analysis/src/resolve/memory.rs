//! Counts live memory, and ties each block to the op that allocated it.

use std::collections::BTreeMap;
use std::mem;

use dltop_trace::{Alloc, Free, Gauges, Heap, OpId, ThreadId};
use foldhash::HashMap;
use smallvec::SmallVec;

use super::{Context, MemoryChange, MemoryEvent};
use crate::nesting::{MAX_THREADS, keep_threads};

/// Blocks past this many are tied to no op.
const MAX_BLOCKS: usize = 1 << 20;
/// A thread's unclaimed blocks are searched one by one up to this many.
const MAX_SEARCHED: usize = 64;
/// The sizes of workspace that are told apart within one op.
const MAX_SIZES: usize = 8;
/// A block this small holds a number that the program passed.
const NUMBER_BYTES: u64 = 8;

/// The memory that one op allocated.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct OpMemory {
    /// The blocks that came from the system.
    pub from_system: Allocated,
    /// The blocks that came from a pool.
    pub from_pool: Allocated,
    /// The size of its results' blocks, where their allocator is not watched.
    pub unwatched_bytes: u64,
    /// The size of the blocks that it had not freed when it ended.
    pub held_bytes: u64,
    /// What it has added to the process's live bytes. That includes borrowed memory which it was
    /// the first to read.
    pub live_bytes: u64,
    /// What it had added to them at the process's latest peak.
    pub bytes_at_peak: u64,
    /// The maximum of the process's live bytes just after one of its allocations.
    pub high_water_bytes: u64,
}

impl OpMemory {
    /// The size of all the blocks that it allocated.
    pub fn requested_bytes(&self) -> u64 {
        let watched = self.from_system.bytes.saturating_add(self.from_pool.bytes);
        watched.saturating_add(self.unwatched_bytes)
    }
}

/// Some blocks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Allocated {
    /// Their number.
    pub blocks: u64,
    /// Their size.
    pub bytes: u64,
}

impl Allocated {
    fn add(&mut self, blocks: u64, bytes: u64) {
        self.blocks += blocks;
        self.bytes = self.bytes.saturating_add(bytes);
    }
}

/// Blocks of one size that an op allocated and freed before it ended.
#[derive(Clone, Copy, Debug)]
pub struct Workspace {
    /// The size of each.
    pub bytes: u64,
    /// Their number.
    pub count: u64,
    /// How many of them a pool supplied.
    pub pooled: u64,
}

/// Who held a block that is freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockOwner {
    /// An op that has ended.
    Op(OpId),
    /// It was allocated in a part of the run that the trace lacks.
    BeforeTheTrace,
    /// The op under way, or one that is not known.
    Nobody,
}

/// Some of the live bytes, and what they were at the process's latest peak.
///
/// Copying every level at each new peak would be slow while memory climbs. A level instead saves
/// its value when that first changes after a peak. `peaks` is always `Context::peaks`.
#[derive(Clone, Copy, Default)]
pub(crate) struct PeakLevel {
    now: u64,
    saved: u64,
    saved_for_peak: u64,
}

impl PeakLevel {
    pub fn at_peak(&self, peaks: u64) -> u64 {
        if self.saved_for_peak == peaks { self.saved } else { self.now }
    }

    /// Adds `bytes` to the level, and `bytes_at_peak` to what it was at the peak.
    pub fn raise(&mut self, bytes: u64, bytes_at_peak: u64, peaks: u64) {
        let saved = self.at_peak(peaks).saturating_add(bytes_at_peak);
        *self = Self { now: self.now.saturating_add(bytes), saved, saved_for_peak: peaks };
    }

    pub fn lower(&mut self, bytes: u64, peaks: u64) {
        let saved = self.at_peak(peaks);
        *self = Self { now: self.now.saturating_sub(bytes), saved, saved_for_peak: peaks };
    }
}

/// What a thread has allocated since its last op.
#[derive(Default)]
struct Unclaimed {
    is_used: bool,
    /// The latest of the blocks that are not freed. Most ops never have more.
    blocks: Vec<Alloc>,
    /// The earlier ones, by their numbers.
    older: BTreeMap<u64, Alloc>,
    workspaces: SmallVec<[Workspace; 2]>,
    /// Only the counts of allocations and the high water mark are kept up to date.
    totals: OpMemory,
    live: PeakLevel,
}

#[derive(Default)]
pub(super) struct Memory {
    /// For each thread that has run an op.
    by_thread: HashMap<ThreadId, Unclaimed>,
    /// For the threads that have run none: they work for another thread's op.
    of_helpers: Unclaimed,
    owners: HashMap<u64, OpId>,
    /// Blocks with lower numbers were allocated in a part of the run that the trace lacks.
    earliest: u64,
    /// The blocks that the collector is freeing.
    collected: SmallVec<[u64; 4]>,
}

impl Memory {
    pub fn start_late(&mut self) {
        self.earliest = u64::MAX;
    }

    pub fn note_collected(&mut self, block: u64) {
        self.collected.truncate(MAX_SEARCHED);
        self.collected.insert(0, block);
    }

    /// Whether a thread has run no op, and so works for another thread's.
    pub fn is_helper(&self, thread: ThreadId) -> bool {
        !self.by_thread.contains_key(&thread)
    }

    /// The other threads count again as having run no op.
    pub fn forget_threads_except(&mut self, active: &[ThreadId]) {
        if self.by_thread.len() > MAX_THREADS {
            keep_threads(&mut self.by_thread, |thread, _| active.contains(&thread));
        }
    }

    #[inline]
    pub fn allocate(&mut self, alloc: Alloc, context: &mut Context) -> MemoryEvent {
        if context.has_holdings() {
            context.holdings.allocate(&alloc, &context.definitions);
        }
        let change = MemoryChange::Alloc(alloc);
        if is_found(alloc.from) {
            let live_bytes = alloc.from.counts_as_live().then(|| {
                set_live_bytes(context.live_bytes.saturating_add(alloc.bytes), context);
                context.live_bytes
            });
            return MemoryEvent { time: alloc.time, live_bytes, change, is_collected: false };
        }
        // These are numbered apart.
        if !matches!(alloc.from, Heap::Borrowed | Heap::Pinned) {
            self.earliest = self.earliest.min(alloc.block);
        }
        let unclaimed = self.by_thread.get_mut(&alloc.thread).unwrap_or(&mut self.of_helpers);
        unclaimed.add(alloc);
        let mut live_bytes = None;
        if alloc.from.counts_as_live() {
            unclaimed.live.raise(alloc.bytes, 0, context.peaks);
            set_live_bytes(context.live_bytes.saturating_add(alloc.bytes), context);
            let high_water = &mut unclaimed.totals.high_water_bytes;
            *high_water = context.live_bytes.max(*high_water);
            live_bytes = Some(context.live_bytes);
        }
        MemoryEvent { time: alloc.time, live_bytes, change, is_collected: false }
    }

    #[inline]
    pub fn free(&mut self, free: Free, context: &mut Context) -> MemoryEvent {
        if context.has_holdings() {
            context.holdings.free(&free);
        }
        let collected = self.collected.iter().position(|&block| block == free.block);
        let is_collected = collected.map(|at| self.collected.remove(at)).is_some();
        let owner = match self.owners.remove(&free.block) {
            Some(op) => BlockOwner::Op(op),
            None if free.to == Heap::Earlier => BlockOwner::BeforeTheTrace,
            None if is_found(free.to) => BlockOwner::Nobody,
            None if free.block < self.earliest && free.to != Heap::Borrowed => {
                BlockOwner::BeforeTheTrace
            }
            None => {
                let mut all = self.by_thread.values_mut().chain([&mut self.of_helpers]);
                all.any(|unclaimed| unclaimed.remove(free.block, context.peaks));
                BlockOwner::Nobody
            }
        };
        let mut live_bytes = None;
        if free.to.counts_as_live() {
            context.live_bytes = context.live_bytes.saturating_sub(free.bytes);
            live_bytes = Some(context.live_bytes);
        }
        MemoryEvent {
            time: free.time,
            live_bytes,
            change: MemoryChange::Free(free, owner),
            is_collected,
        }
    }

    /// Ties what is unclaimed to an op that has ended.
    #[inline]
    pub fn claim(
        &mut self,
        thread: ThreadId,
        op: OpId,
        context: &Context,
    ) -> (OpMemory, Vec<Workspace>) {
        let mut memory = OpMemory::default();
        let mut workspaces = Vec::new();
        for unclaimed in [self.by_thread.entry(thread).or_default(), &mut self.of_helpers] {
            if !mem::take(&mut unclaimed.is_used) {
                continue;
            }
            let totals = mem::take(&mut unclaimed.totals);
            memory.from_system.add(totals.from_system.blocks, totals.from_system.bytes);
            memory.from_pool.add(totals.from_pool.blocks, totals.from_pool.bytes);
            memory.unwatched_bytes = memory.unwatched_bytes.saturating_add(totals.unwatched_bytes);
            memory.high_water_bytes = memory.high_water_bytes.max(totals.high_water_bytes);
            let live = mem::take(&mut unclaimed.live);
            memory.live_bytes = memory.live_bytes.saturating_add(live.now);
            memory.bytes_at_peak = memory.bytes_at_peak.saturating_add(live.at_peak(context.peaks));

            if !unclaimed.older.is_empty() {
                unclaimed.blocks.extend(mem::take(&mut unclaimed.older).into_values());
            }
            for alloc in unclaimed.blocks.drain(..) {
                if alloc.from != Heap::Borrowed {
                    memory.held_bytes = memory.held_bytes.saturating_add(alloc.bytes);
                }
                if self.owners.len() < MAX_BLOCKS {
                    self.owners.insert(alloc.block, op);
                }
            }
            workspaces.extend(unclaimed.workspaces.drain(..));
        }
        (memory, workspaces)
    }
}

impl Unclaimed {
    #[inline]
    fn add(&mut self, alloc: Alloc) {
        self.is_used = true;
        let totals = &mut self.totals;
        match alloc.from {
            Heap::System => totals.from_system.add(1, alloc.bytes),
            Heap::Pool => totals.from_pool.add(1, alloc.bytes),
            Heap::Unwatched | Heap::Pinned => {
                totals.unwatched_bytes = totals.unwatched_bytes.saturating_add(alloc.bytes);
            }
            _ => {}
        }
        if self.blocks.len() == MAX_SEARCHED {
            self.older.extend(self.blocks.drain(..).map(|alloc| (alloc.block, alloc)));
        }
        if self.older.len() < MAX_BLOCKS {
            self.blocks.push(alloc);
        }
    }

    /// Returns whether the block was one of these.
    fn remove(&mut self, block: u64, peaks: u64) -> bool {
        let latest = self.blocks.iter().rposition(|each| each.block == block);
        let found = latest.map(|at| self.blocks.remove(at)).or_else(|| self.older.remove(&block));
        let Some(Alloc { bytes, from, .. }) = found else { return false };
        if from.counts_as_live() {
            self.live.lower(bytes, peaks);
        }
        if from != Heap::Borrowed && bytes > NUMBER_BYTES {
            let pooled = u64::from(from == Heap::Pool);
            if let Some(known) = self.workspaces.iter_mut().find(|each| each.bytes == bytes) {
                known.count += 1;
                known.pooled += pooled;
            } else if self.workspaces.len() < MAX_SIZES {
                self.workspaces.push(Workspace { bytes, count: 1, pooled });
            }
        }
        true
    }
}

/// Gauges are absolute, so they correct the count after a gap or a late start.
pub(super) fn measure(gauges: Gauges, context: &mut Context) -> MemoryEvent {
    set_live_bytes(gauges.live_bytes, context);
    if context.has_holdings() {
        context.holdings.measure(gauges.live_bytes);
    }
    let live_bytes = Some(gauges.live_bytes);
    MemoryEvent {
        time: gauges.time,
        live_bytes,
        change: MemoryChange::Gauges(gauges),
        is_collected: false,
    }
}

fn set_live_bytes(bytes: u64, context: &mut Context) {
    context.live_bytes = bytes;
    if bytes > context.peak_bytes {
        context.peak_bytes = bytes;
        context.peaks += 1;
    }
}

/// Whether a heap's blocks are found where they are, and belong to no op.
fn is_found(heap: Heap) -> bool {
    matches!(heap, Heap::Mapped | Heap::Earlier | Heap::Inherited)
}
