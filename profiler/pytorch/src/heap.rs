//! Records the memory that torch takes and gives back, workspaces inside kernels included.

use std::sync::OnceLock;

use dltop_record::{Writer, thread_id};
use dltop_trace::{Alloc, Free, Heap, Timestamp};
use foldhash::HashMap;

use crate::callbacks::{self, guarded};
use crate::probe::{self, Host, Probe};
use crate::torch::Allocator;

static ALLOCATOR: OnceLock<&Allocator> = OnceLock::new();

/// Set to 0, it leaves torch's allocator alone.
const HOOK_VARIABLE: &str = "DLTOP_ALLOCATOR_HOOK";

struct Block {
    number: u64,
    bytes: u64,
    /// Whether it was taken in a window, and not between two.
    is_recorded: bool,
}

/// A block being taken or given back.
#[derive(Clone, Copy)]
pub struct Movement {
    is_taken: bool,
    heap: Heap,
    block: u64,
    bytes: u64,
}

impl Movement {
    pub fn write(self, writer: &mut Writer, time: Timestamp) {
        let (Self { heap, block, bytes, .. }, thread) = (self, thread_id());
        match self.is_taken {
            true => writer.emit(Alloc { thread, block, bytes, from: heap, time }),
            false => writer.emit(Free { thread, block, bytes, to: heap, time }),
        }
    }
}

/// The blocks that were taken while somebody watched.
#[derive(Default)]
pub struct Blocks {
    by_address: HashMap<usize, Block>,
    taken: u64,
    pub live_bytes: u64,
}

impl Blocks {
    pub fn has(&self, address: usize) -> bool {
        self.by_address.contains_key(&address)
    }

    /// Frees went unseen while nobody watched.
    pub fn forget_all(&mut self) {
        *self = Self { taken: self.taken, ..Self::default() };
    }
}

/// Whether allocations will be seen.
pub fn watch(host: &'static Host) -> bool {
    let is_wanted = std::env::var_os(HOOK_VARIABLE).is_none_or(|setting| setting != "0");
    let allocator = host.torch.functions.allocator.as_ref().filter(|_| is_wanted);
    allocator.is_some_and(|found| ALLOCATOR.get_or_init(|| found).redirect(allocate, free))
}

unsafe extern "C-unwind" fn allocate(bytes: usize) -> usize {
    // SAFETY: it passes torch's own call on. An exception unwinds through here with nothing to drop.
    let address = unsafe { (ALLOCATOR.wait().allocate)(bytes) };
    taken(address, bytes as u64, Heap::System);
    address
}

unsafe extern "C-unwind" fn free(address: usize) {
    given_back(address, Heap::System);
    // SAFETY: it passes torch's own call on.
    unsafe { (ALLOCATOR.wait().free)(address) }
}

/// Notes a block of any device: their addresses lie in one space.
#[inline]
pub fn taken(address: usize, bytes: u64, heap: Heap) {
    record(address, |probe| {
        let is_recorded = probe.is_capturing();
        if !is_recorded && probe.unrecorded.insert(address, bytes) {
            return None;
        }
        let mut blocks = probe::lock(&probe.blocks);
        blocks.taken += u64::from(is_recorded);
        blocks.live_bytes += bytes;
        let block = if is_recorded { blocks.taken } else { 0 };
        blocks.by_address.insert(address, Block { number: block, bytes, is_recorded });
        is_recorded.then_some(Movement { is_taken: true, heap, block, bytes })
    });
}

#[inline]
pub fn given_back(address: usize, heap: Heap) {
    record(address, |probe| {
        if let Some(bytes) = probe.unrecorded.remove(address) {
            return probe.is_capturing().then_some(Movement {
                is_taken: false,
                heap,
                block: 0,
                bytes,
            });
        }
        let mut blocks = probe::lock(&probe.blocks);
        let Block { number: block, bytes, is_recorded } = blocks.by_address.remove(&address)?;
        blocks.live_bytes -= bytes;
        // What a window has seen taken is seen given back, or it would look kept for ever.
        (is_recorded || probe.is_capturing()).then_some(Movement {
            is_taken: false,
            heap,
            block,
            bytes,
        })
    });
}

fn record(address: usize, event: impl FnOnce(&Probe) -> Option<Movement>) {
    if let Some(probe) =
        probe::started().filter(|probe| address != 0 && probe.recorder.is_recording())
    {
        guarded(probe, || event(probe).into_iter().for_each(|it| callbacks::emit(probe, it)));
    }
}
