//! Reads how far a `for` loop has come.
//!
//! The iterator's place on the frame's stack is worked out from the source, which may not be the
//! code that runs. So every read here is a checked one, and anything unexpected gives no answer.

use std::ffi::CStr;

use dltop_loops::Held;

use super::layout::{self, Stack};
use super::{Frame, Python};
use crate::library::Library;
use crate::peek::{Checked, Memory};

/// How an iterator's class counts, with the offset of the field that does.
#[derive(Clone, Copy)]
pub enum Counter {
    Up(usize),
    Down(usize),
    /// By the first iterator in a tuple.
    Zipped(usize),
}

/// The address of each class of iterator that can be read.
pub fn classes(process: &Library, version: (u32, u32)) -> Vec<(usize, Counter)> {
    let range = if version >= (3, 12) { Counter::Down(32) } else { Counter::Up(16) };
    let known: [(&CStr, Counter); 8] = [
        (c"PyRangeIter_Type", range),
        (c"PyListIter_Type", Counter::Up(16)),
        (c"PyTupleIter_Type", Counter::Up(16)),
        (c"PyEnum_Type", Counter::Up(16)),
        (c"PyDictIterKey_Type", Counter::Up(32)),
        (c"PyDictIterValue_Type", Counter::Up(32)),
        (c"PyDictIterItem_Type", Counter::Up(32)),
        (c"PyZip_Type", Counter::Zipped(24)),
    ];
    known
        .into_iter()
        .filter_map(|(name, counter)| Some((process.address(name)?, counter)))
        .collect()
}

impl Python {
    /// A number that rises with each pass of a loop, given what its frame held when it began.
    pub fn progress(&self, memory: &Checked, frame: &Frame, beneath: Held) -> Option<i64> {
        let base = match self.layout.stack {
            Stack::Pointer(at) => memory.word(frame.address + at),
            Stack::AfterLocals(count) => {
                let locals = memory.half_word(frame.position.code + count) as usize;
                frame.address + self.layout.locals + 8 * locals
            }
        };
        let slot = beneath.iterators + beneath.contexts * self.layout.context_slots;
        let mut iterator = layout::untag(memory.word(base.wrapping_add(8 * slot)));
        for _ in 0..2 {
            let object: [u8; 40] = memory.bytes(iterator);
            let field =
                |at: usize| i64::from_ne_bytes(std::array::from_fn(|byte| object[at + byte]));
            let class = field(layout::OBJECT_TYPE) as usize;
            match self.iterators.iter().find(|(known, _)| *known == class)?.1 {
                Counter::Up(at) => return Some(field(at)),
                Counter::Down(at) => return Some(field(at).wrapping_neg()),
                Counter::Zipped(at) => {
                    iterator =
                        memory.word((field(at) as usize).wrapping_add(self.layout.tuple_items));
                }
            }
        }
        None
    }
}
