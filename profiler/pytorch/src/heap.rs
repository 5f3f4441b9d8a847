//! Records the CPU memory that torch takes and gives back, workspaces inside kernels included.

use std::sync::OnceLock;

use dltop_record::thread_id;
use dltop_trace::{Alloc, Free, Heap, Record};
use foldhash::HashMap;

use crate::callbacks::{self, guarded};
use crate::probe::{self, Host, Probe};
use crate::torch::redirect::Allocator;

static ALLOCATOR: OnceLock<&Allocator> = OnceLock::new();

/// The number and size of each block that was taken while somebody watched.
#[derive(Default)]
pub struct Blocks {
    by_address: HashMap<usize, (u64, u64)>,
    taken: u64,
}

/// Whether allocations will be seen.
pub fn watch(host: &'static Host) -> bool {
    let allocator = host.torch.functions.allocator.as_ref();
    allocator.is_some_and(|found| ALLOCATOR.get_or_init(|| found).redirect(allocate, free))
}

unsafe extern "C-unwind" fn allocate(bytes: usize) -> usize {
    // SAFETY: it passes torch's own call on. An exception unwinds through here with nothing to drop.
    let address = unsafe { (ALLOCATOR.wait().allocate)(bytes) };
    record(address, |probe| {
        let mut blocks = probe::lock(&probe.blocks);
        blocks.taken += 1;
        let (block, bytes) = (blocks.taken, bytes as u64);
        blocks.by_address.insert(address, (block, bytes));
        Some(
            Alloc {
                thread: thread_id(),
                block,
                bytes,
                from: Heap::System,
                time: probe.recorder.now(),
            }
            .into(),
        )
    });
    address
}

unsafe extern "C-unwind" fn free(address: usize) {
    record(address, |probe| {
        let (block, bytes) = probe::lock(&probe.blocks).by_address.remove(&address)?;
        Some(
            Free {
                thread: thread_id(),
                block,
                bytes,
                to: Heap::System,
                time: probe.recorder.now(),
            }
            .into(),
        )
    });
    // SAFETY: it passes torch's own call on.
    unsafe { (ALLOCATOR.wait().free)(address) }
}

fn record(address: usize, event: impl FnOnce(&Probe) -> Option<Record>) {
    if let Some(probe) =
        probe::started().filter(|probe| address != 0 && probe.recorder.is_recording())
    {
        guarded(probe, || event(probe).into_iter().for_each(|event| callbacks::emit(probe, event)));
    }
}
