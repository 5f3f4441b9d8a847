//! Counts the memory that tensors borrow from NumPy, buffers, DLPack and mapped files, and pinned
//! memory.
//!
//! No allocator that is watched hands it out. It counts from when it is first seen, until its
//! storage is found dead. Several storages may borrow the same bytes, which count once.

use std::collections::BTreeMap;
use std::ops::Range;

use dltop_trace::{Alloc, Free, Heap};
use smallvec::SmallVec;

use crate::event::{Event, Now, Sink};
use crate::tensor::{StorageInfo, WeakHandle};

/// Blocks are numbered from here, apart from the allocator's.
const FIRST_NUMBER: u64 = 1 << 61;
/// Most blocks are freed soon, so each sweep checks this many of the newest.
const NEWEST: usize = 8;
/// The others are checked in turn: this many before each op, and this many after each step.
pub(crate) const PER_OP: usize = 2;
pub(crate) const PER_STEP: usize = 1024;

/// A block as the trace knows it.
#[derive(Clone, Copy)]
pub struct Counted {
    /// Its number.
    pub block: u64,
    /// Its size.
    pub bytes: u64,
    /// Where it came from.
    pub from: Heap,
}

struct Block<W> {
    storage: W,
    /// The start of each range of its memory that no earlier block covers.
    pieces: SmallVec<[usize; 1]>,
    counted_bytes: u64,
    from: Heap,
}

pub(crate) struct Borrowed<W> {
    blocks: BTreeMap<u64, Block<W>>,
    /// By its start, the end of each piece and the number of its block. They never overlap.
    pieces: BTreeMap<usize, (usize, u64)>,
    added: u64,
    /// The number of the block whose turn it is to be checked.
    turn: u64,
    pub live_bytes: u64,
}

impl<W: WeakHandle> Borrowed<W> {
    pub fn new() -> Self {
        Self { blocks: BTreeMap::new(), pieces: BTreeMap::new(), added: 0, turn: 0, live_bytes: 0 }
    }

    /// Adds a storage whose memory is shared with code outside torch. With no heap, torch's allocator
    /// has counted that memory, and it only keeps later borrowers from being counted too.
    pub fn add(
        &mut self,
        sink: &mut impl Sink,
        dead: &mut Vec<W>,
        (storage, handle): (StorageInfo, W),
        heap: Option<Heap>,
        now: Now,
    ) {
        let memory = storage.data..storage.data + storage.capacity;
        // A dead block's addresses may have been allocated again.
        for (_, number) in self.overlapping(&memory).collect::<Vec<_>>() {
            self.free_if_dead(sink, dead, number, now);
        }

        let mut gaps = SmallVec::<[Range<usize>; 1]>::new();
        let mut end = memory.end;
        for (piece, _) in self.overlapping(&memory) {
            gaps.push(piece.end..end);
            end = piece.start;
        }
        gaps.push(memory.start..end);
        gaps.retain(|gap| gap.start < gap.end);
        if gaps.is_empty() {
            return dead.push(handle);
        }
        let block = FIRST_NUMBER + self.added;
        self.added += 1;
        self.pieces.extend(gaps.iter().map(|gap| (gap.start, (gap.end, block))));
        let bytes = if heap.is_none() { 0 } else { gaps.iter().map(|it| it.len() as u64).sum() };
        let pieces = gaps.iter().map(|gap| gap.start).collect();
        let from = heap.unwrap_or(Heap::Borrowed);
        self.blocks.insert(block, Block { storage: handle, pieces, counted_bytes: bytes, from });
        if bytes > 0 {
            self.live_bytes += if from.counts_as_live() { bytes } else { 0 };
            let Now { thread, time } = now;
            sink.push(Event::Alloc(Alloc { thread, block, bytes, from, time }));
        }
    }

    /// Frees those of the newest blocks, and of the next `in_turn`, whose storages are dead.
    #[inline]
    pub fn sweep(&mut self, sink: &mut impl Sink, dead: &mut Vec<W>, in_turn: usize, now: Now) {
        if self.blocks.is_empty() {
            return;
        }
        let in_turn = self.blocks.range(self.turn..).take(in_turn);
        self.turn = in_turn.clone().last().map_or(0, |(number, _)| number + 1);
        let checked = self.blocks.iter().rev().take(NEWEST).chain(in_turn);
        let freed = checked.filter(|(_, block)| block.storage.is_dead()).map(|(&number, _)| number);
        for number in freed.collect::<Vec<_>>() {
            self.free_if_dead(sink, dead, number, now);
        }
    }

    /// The block that counts a storage, if one piece of a live block covers it.
    pub fn block_of(&self, storage: StorageInfo) -> Option<Counted> {
        let memory = storage.data..storage.data + storage.capacity;
        let (piece, block) = self.overlapping(&memory).next()?;
        let Block { storage, counted_bytes: bytes, from, .. } = self.blocks.get(&block)?;
        let covers = piece.start <= memory.start && memory.end <= piece.end;
        (covers && *bytes > 0 && !storage.is_dead()).then_some(Counted {
            block,
            bytes: *bytes,
            from: *from,
        })
    }

    /// A new recording has no allocation for any of these, so it counts them anew.
    pub fn forget_all(&mut self, dead: &mut Vec<W>) {
        dead.extend(std::mem::take(&mut self.blocks).into_values().map(|block| block.storage));
        self.pieces.clear();
        self.live_bytes = 0;
    }

    /// The pieces that share a byte with `memory`, the last first, each with its block's number.
    fn overlapping(&self, memory: &Range<usize>) -> impl Iterator<Item = (Range<usize>, u64)> {
        let before_its_end = self.pieces.range(..memory.end).rev();
        let pieces = before_its_end.map(|(&start, &(end, number))| (start..end, number));
        pieces.take_while(|(piece, _)| piece.end > memory.start)
    }

    fn free_if_dead(&mut self, sink: &mut impl Sink, dead: &mut Vec<W>, block: u64, now: Now) {
        let freed = self.blocks.extract_if(block..=block, |_, it| it.storage.is_dead()).next();
        let Some((_, Block { storage, pieces, counted_bytes: bytes, from })) = freed else {
            return;
        };
        for start in &pieces {
            self.pieces.remove(start);
        }
        dead.push(storage);
        if bytes > 0 {
            self.live_bytes -= if from.counts_as_live() { bytes } else { 0 };
            let Now { thread, time } = now;
            sink.push(Event::Free(Free { thread, block, bytes, to: from, time }));
        }
    }
}
