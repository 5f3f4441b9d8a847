//! Reads how far a `for` loop has come.
//!
//! The iterator's place on the frame's stack is worked out from the source, which may not be the
//! code that runs. So every read here is a checked one, and anything unexpected gives no answer.

use std::ffi::CStr;

use super::layout::{self, Layout};
use crate::sys::library::Library;
use crate::sys::peek::{Checked, Memory};

/// How an iterator's class counts, with the offset of the field that does.
#[derive(Clone, Copy)]
enum Counter {
    Up(usize),
    Down(usize),
    /// By the first iterator in a tuple.
    Zipped(usize),
}

/// The address of each class of iterator that can be read.
pub struct Iterators(Vec<(usize, Counter)>);

impl Iterators {
    pub fn find(process: &Library, version: (u32, u32)) -> Self {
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
        let found = known.into_iter().filter_map(|(name, it)| Some((process.address(name)?, it)));
        Self(found.collect())
    }

    /// A number that rises with each item that `iterator` yields.
    pub fn progress(&self, memory: &Checked, layout: &Layout, mut iterator: usize) -> Option<i64> {
        for _ in 0..2 {
            let object: [u8; 40] = memory.bytes(iterator);
            let field =
                |at: usize| i64::from_ne_bytes(std::array::from_fn(|byte| object[at + byte]));
            let class = field(layout::OBJECT_TYPE) as usize;
            match self.0.iter().find(|(known, _)| *known == class)?.1 {
                Counter::Up(at) => return Some(field(at)),
                Counter::Down(at) => return Some(field(at).wrapping_neg()),
                Counter::Zipped(at) => {
                    iterator = memory.word((field(at) as usize).wrapping_add(layout.tuple_items));
                }
            }
        }
        None
    }
}
