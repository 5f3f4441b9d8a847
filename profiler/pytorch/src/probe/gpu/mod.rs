//! What the probe does for tensors on an NVIDIA GPU: it times their ops, counts their memory, and
//! copies their bytes.
//!
//! Each of the three checks itself as it is first used. On any doubt it stands down for good and
//! names the blind spot, and launch times and lineage remain. `docs/gpu.md` has more.

pub mod memory;
mod parts;
pub mod reads;
pub mod timing;

pub use parts::{forget_the_parent, is_in_use, may_time, name_blind_spots, unhidden};
