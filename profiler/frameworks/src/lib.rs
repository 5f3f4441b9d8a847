//! What dltop knows of PyTorch and of its own runtime, so that no rule has to know either.
//!
//! [`ops`] says what an op does, and [`layers`] recognises the framework's own modules. A
//! [`Framework`] says how it spells a remedy.
//!
//! ```
//! use dltop_frameworks::{Framework, ops};
//!
//! assert!(ops::is_matrix_product(ops::short_name("aten::linear")));
//! assert_eq!(Framework::PyTorch.idioms().no_grad, "torch.no_grad()");
//! ```

pub mod dynamo;
mod fused;
mod idioms;
pub mod kernels;
pub mod layers;
pub mod losses;
pub mod ops;
mod optimization;

pub use fused::FusedOp;
pub use idioms::{EXECUTION_TRACE_ASSUMPTION, Framework, Idioms};
pub use optimization::Optimization;
