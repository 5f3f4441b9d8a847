//! Finds the rank of a process whose environment has none, in its process groups.

use dltop_cpython::{AddressSpace, Blocks, Memory};
use memchr::memmem;

use crate::observer::Remote;
use crate::target::{mappings, symbols};

/// An object of the class `c10d::ProcessGroup` begins with the address of this table's methods.
const VIRTUAL_TABLE: &str = "_ZTVN4c10d12ProcessGroupE";
const METHODS_AT: u64 = 16;
const RANK_AT: usize = 24;
const SIZE_AT: usize = 28;
/// The default group's description, as a `std::string` holds it from torch 2.7 on.
const DEFAULT: &[u8] = b"\x0a\0\0\0\0\0\0\0default_pg\0";
const DESCRIPTION_AT: usize = 48;

/// A program makes its group soon after importing torch, which takes about a third of this.
const MAX_SEARCHED_BYTES: usize = 1 << 29;
const WINDOW_BYTES: usize = 1 << 20;

/// Its rank in the default group. Where that has no description, it is the largest.
pub(crate) fn rank(pid: u32) -> Option<u32> {
    let (space, mappings) = (Remote::open(pid).ok()?, mappings(pid).ok()?);
    let library = mappings.iter().filter(|it| it.path.ends_with("/libtorch_cpu.so"));
    let [table] = symbols(pid, library, [VIRTUAL_TABLE]);
    let first_word = (table? + METHODS_AT).to_ne_bytes();
    let windows = mappings.iter().filter(|it| it.path == "[heap]").flat_map(|it| {
        let end = it.addresses.end as usize;
        let starts = (it.addresses.start as usize..end).step_by(WINDOW_BYTES);
        starts.map(move |start| start..end.min(start + WINDOW_BYTES))
    });
    let (memory, mut window) = (Blocks::new(&space), Vec::new());
    let (mut found, mut largest) = (None, 0);
    for range in windows.take(MAX_SEARCHED_BYTES / WINDOW_BYTES) {
        window.resize(range.len(), 0);
        space.copy(range.start, &mut window);
        for object in memmem::find_iter(&window, &first_word).map(|at| range.start + at) {
            let [rank, size] = [RANK_AT, SIZE_AT].map(|at| memory.half_word(object + at));
            let mut description = [0; DEFAULT.len()];
            space.copy(object + DESCRIPTION_AT, &mut description);
            if description == DEFAULT {
                return Some(rank);
            }
            if rank < size && size > largest {
                (found, largest) = (Some(rank), size);
            }
        }
    }
    found
}
