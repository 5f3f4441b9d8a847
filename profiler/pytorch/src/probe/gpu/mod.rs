//! What the probe does for an NVIDIA GPU: it times ops or traces kernels, sees waits, counts memory,
//! copies tensors' bytes, and reads the device's own figures.
//!
//! Each part checks itself as it is used. On any doubt it stands down for good and names the blind
//! spot, and launch times and lineage remain. `docs/gpu.md` has more.

pub mod kernels;
pub mod memory;
pub mod monitor;
mod parts;
pub mod reads;
pub mod staging;
pub mod timing;
pub mod waits;

pub use parts::{forget_the_parent, is_in_use, may_time, name_blind_spots, unhidden};

/// What one process keeps of its GPUs. A forked child starts afresh.
#[derive(Default)]
pub struct Gpus {
    pub tracer: kernels::Tracer,
    pub monitor: monitor::Monitor,
    pub waiting: waits::Waiting,
}
