//! Finds the rank of a process whose environment has none, in its default process group.

use dltop_cpython::{AddressSpace, Blocks, Memory};
use memchr::memmem;

use crate::observer::Remote;
use crate::target::mappings;

/// That group's description, as a `std::string` holds it: its length, and then its few characters.
const DESCRIPTION: &[u8] = b"\x0a\0\0\0\0\0\0\0default_pg\0";
/// Where a `c10d::ProcessGroup` has that, its rank and its size.
const DESCRIPTION_AT: usize = 48;
const RANK_AT: usize = 24;
const SIZE_AT: usize = 28;
const CLASS: &[u8] = b"N4c10d12ProcessGroupE";

/// A program makes its group soon after importing torch, which takes about a fifth of this.
const MAX_SEARCHED_BYTES: usize = 1 << 30;
const WINDOW_BYTES: usize = 1 << 20;

/// The object is taken only if C++'s own description of its class has the right name.
pub(crate) fn rank(pid: u32) -> Option<u32> {
    let space = Remote::open(pid).ok()?;
    let heap = mappings(pid).ok()?.into_iter().filter(|mapping| mapping.path == "[heap]");
    let windows = heap.flat_map(|it| {
        let end = it.addresses.end as usize;
        let starts = (it.addresses.start as usize..end).step_by(WINDOW_BYTES);
        starts.map(move |start| start..end.min(start + WINDOW_BYTES + DESCRIPTION.len()))
    });
    let (memory, mut window) = (Blocks::new(&space), Vec::new());
    let rank_of = |object: usize| {
        let class = memory.word(memory.word(object).wrapping_sub(8));
        let mut name = [0; CLASS.len()];
        space.copy(memory.word(class.wrapping_add(8)), &mut name);
        let [rank, size] = [RANK_AT, SIZE_AT].map(|at| memory.half_word(object + at));
        (name == CLASS && rank < size).then_some(rank)
    };
    windows.take(MAX_SEARCHED_BYTES / WINDOW_BYTES).find_map(|range| {
        window.resize(range.len(), 0);
        space.copy(range.start, &mut window);
        memmem::find_iter(&window, DESCRIPTION)
            .find_map(|at| rank_of(range.start + at - DESCRIPTION_AT))
    })
}
