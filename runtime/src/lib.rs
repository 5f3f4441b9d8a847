//! Tensors and autograd that report their waste and remove it.
//!
//! A [`Tensor`] is a value: cloning it is cheap, and nothing changes it behind your back. Write the
//! obvious code, and five [`Mechanism`]s remove its waste. Each op, cache hit and allocation is a
//! `tracing` event that names the calling line.
//!
//! ```
//! use dltop_runtime::{Optimizer, Sgd, Tensor};
//!
//! let x = Tensor::from_slice(&[1.0_f32, 2.0, 3.0], &[3, 1])?;
//! let y = (&x * 2.0)?;
//! let mut weight = Tensor::zeros(&[1, 1])?.trainable()?;
//! let mut optimizer = Sgd::new(0.1);
//! for _ in 0..50 {
//!     let loss = (x.matmul(&weight) - &y)?.square()?.mean()?;
//!     optimizer.step([&mut weight], &loss.backward()?)?;
//! }
//! assert!((weight.item()? - 2.0).abs() < 1e-3);
//! # Ok::<(), dltop_runtime::Error>(())
//! ```

mod autograd;
mod cache;
mod call;
mod context;
mod cpu;
mod cuda;
pub mod data;
mod device;
mod error;
mod events;
mod files;
mod fusion;
mod inspection;
mod layout;
mod memory;
mod nn;
mod ops;
mod optimizer;
mod plan;
mod random;
mod settings;
mod statistics;
mod step;
mod tensor;
mod training;
mod trial;
mod weights;

pub use autograd::Gradients;
pub use cache::set_cache_budget;
pub use context::no_grad;
pub use cpu::threads::{set_threads, threads};
pub use device::{Device, on_device, set_default_device};
pub use error::{Error, Result};
pub use files::read_file;
pub use memory::{DType, Element, set_pool_limit};
pub use nn::{
    BatchNorm, Conv2d, Embedding, Gru, LayerNorm, Linear, Module, SelfAttention, TransformerLayer,
    join_names,
};
pub use ops::{Operand, Window};
pub use optimizer::{AdamW, Optimizer, Sgd};
pub use plan::set_plan_capacity;
pub use random::Generator;
pub use settings::Mechanism;
pub use statistics::{Statistics, statistics};
pub use step::{end_step, metric};
pub use tensor::Tensor;
pub use weights::{load_tensors, save_tensors};

/// Locks a mutex, ignoring poisoning: no panic leaves any state here half-changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
