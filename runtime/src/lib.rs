//! Tensors and autograd that report their waste and remove it.
//!
//! A [`Tensor`] is a value: cloning it is cheap, and nothing changes it behind your back. The
//! operation cache returns the earlier result when an op repeats, and the workspace pool reuses
//! memory. Each op, cache hit and allocation is a `tracing` event that names the calling line.
//!
//! ```
//! use dltop_runtime::{Optimizer, Sgd, Tensor};
//!
//! let x = Tensor::from_slice(&[1.0_f32, 2.0, 3.0], &[3, 1])?;
//! let y = x.scale(2.0)?;
//! let mut weight = Tensor::zeros(&[1, 1])?.trainable()?;
//! let mut optimizer = Sgd::new(0.1);
//! for _ in 0..50 {
//!     let error = x.matmul(&weight)?.sub(&y)?;
//!     let gradients = error.mul(&error)?.mean()?.backward()?;
//!     optimizer.step([&mut weight], &gradients)?;
//! }
//! assert!((weight.item()? - 2.0).abs() < 1e-3);
//! # Ok::<(), dltop_runtime::Error>(())
//! ```

mod autograd;
mod cache;
mod call;
mod context;
mod error;
mod events;
mod layout;
mod memory;
mod nn;
mod ops;
mod optimizer;
mod random;
mod settings;
mod step;
mod tensor;

pub use autograd::Gradients;
pub use context::no_grad;
pub use error::{Error, Result};
pub use memory::{DType, Device, Element};
pub use nn::{Embedding, Linear};
pub use optimizer::{AdamW, Optimizer, Sgd};
pub use random::Generator;
pub use settings::Mechanism;
pub use step::{end_step, metric};
pub use tensor::Tensor;
