//! Counts the memory that tensors borrow from NumPy, buffers and DLPack.
//!
//! No allocator of torch's sees it come or go. It counts from the first op that reads it, until its
//! storage is found dead. Several storages may borrow the same bytes, which count once.

use std::collections::BTreeMap;
use std::ops::Range;

use dltop_record::{Writer, thread_id};
use dltop_trace::{Alloc, Free, Heap, Timestamp};
use smallvec::SmallVec;

use crate::torch::{Storage, WeakStorage};

/// Blocks are numbered from here, apart from the allocator's.
const FIRST_NUMBER: u64 = 1 << 61;
/// Most die young, so before each op this many of the newest are looked at.
const NEWEST: usize = 8;
/// The others are looked at in turn: this many before each op, and this many after each step.
pub const PER_OP: usize = 2;
pub const PER_STEP: usize = 1024;

struct Block {
    storage: WeakStorage,
    /// Where each stretch starts that no earlier block covers.
    pieces: SmallVec<[usize; 1]>,
    counted_bytes: u64,
}

#[derive(Default)]
pub struct Borrowed {
    blocks: BTreeMap<u64, Block>,
    /// By its start, the end of each piece and the number of its block. They never overlap.
    pieces: BTreeMap<usize, (usize, u64)>,
    added: u64,
    /// The number at which the turn through the blocks goes on.
    turn: u64,
    /// These wait for the next sweep, whose caller can drop them.
    dead: Vec<WeakStorage>,
    pub live_bytes: u64,
}

impl Borrowed {
    /// Adds a storage whose memory is shared with code outside torch. If torch's allocator has
    /// counted that memory, it only keeps those who borrow it from being counted too.
    pub fn add(&mut self, writer: &mut Writer, storage: Storage<'_>, counts: bool, now: Timestamp) {
        let memory = storage.data()..storage.data() + storage.capacity();
        // A dead block's addresses may have been given out again.
        let others: Vec<_> = self.overlapping(&memory).map(|(_, number)| number).collect();
        others.into_iter().for_each(|number| self.free_if_dead(writer, number, now));

        let (mut gaps, mut end) = (SmallVec::<[Range<usize>; 1]>::new(), memory.end);
        for (piece, _) in self.overlapping(&memory) {
            gaps.push(piece.end..end);
            end = piece.start;
        }
        gaps.push(memory.start..end);
        gaps.retain(|gap| gap.start < gap.end);
        if gaps.is_empty() {
            return;
        }
        let block = FIRST_NUMBER + self.added;
        self.added += 1;
        self.pieces.extend(gaps.iter().map(|gap| (gap.start, (gap.end, block))));
        let bytes = if counts { gaps.iter().map(|gap| gap.len() as u64).sum() } else { 0 };
        let pieces = gaps.iter().map(|gap| gap.start).collect();
        self.blocks
            .insert(block, Block { storage: storage.downgrade(), pieces, counted_bytes: bytes });
        if bytes > 0 {
            self.live_bytes += bytes;
            writer.emit(Alloc {
                thread: thread_id(),
                block,
                bytes,
                from: Heap::Borrowed,
                time: now,
            });
        }
    }

    /// Frees those of the newest blocks, and of the next `in_turn`, whose storages have died.
    #[inline]
    pub fn sweep(
        &mut self,
        writer: &mut Writer,
        in_turn: usize,
        dead: &mut Vec<WeakStorage>,
        now: Timestamp,
    ) {
        if self.blocks.is_empty() {
            return;
        }
        let in_turn = self.blocks.range(self.turn..).take(in_turn);
        self.turn = in_turn.clone().last().map_or(0, |(number, _)| number + 1);
        let looked_at = self.blocks.iter().rev().take(NEWEST).chain(in_turn);
        let died: Vec<_> =
            looked_at.filter(|(_, block)| block.storage.is_dead()).map(|(&it, _)| it).collect();
        died.into_iter().for_each(|number| self.free_if_dead(writer, number, now));
        dead.append(&mut self.dead);
    }

    /// A new recording has seen none of these arrive.
    pub fn stop_counting(&mut self) {
        self.blocks.values_mut().for_each(|block| block.counted_bytes = 0);
        self.live_bytes = 0;
    }

    /// The pieces that share a byte with `memory`, the last first, each with its block's number.
    fn overlapping(&self, memory: &Range<usize>) -> impl Iterator<Item = (Range<usize>, u64)> {
        let before_its_end = self.pieces.range(..memory.end).rev();
        let pieces = before_its_end.map(|(&start, &(end, number))| (start..end, number));
        pieces.take_while(|(piece, _)| piece.end > memory.start)
    }

    fn free_if_dead(&mut self, writer: &mut Writer, block: u64, time: Timestamp) {
        let mut died = self.blocks.extract_if(block..=block, |_, it| it.storage.is_dead());
        let Some((_, Block { storage, pieces, counted_bytes: bytes })) = died.next() else {
            return;
        };
        pieces.iter().for_each(|start| _ = self.pieces.remove(start));
        self.dead.push(storage);
        if bytes > 0 {
            self.live_bytes -= bytes;
            writer.emit(Free { thread: thread_id(), block, bytes, to: Heap::Borrowed, time });
        }
    }
}
