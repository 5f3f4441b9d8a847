//! All that the probe knows of torch's private ABI.
//!
//! `calibrate` finds each offset by looking for known values, through reads that cannot fault.
//! Only then does a [`Torch`] exist, and the rest of the probe sees torch through it alone.

pub mod allocator;
mod backends;
mod boxing;
pub(super) mod calibrate;
mod call;
mod callback;
mod callback_lock;
mod hidden_result;
mod storage;
mod symbols;
mod tensor;

use std::sync::OnceLock;

pub use backends::{Backend, BackendCall, BackendObserver};
pub use boxing::Boxing;
pub use call::{Ending, OpenName, Operand, Scope, Starting, Value};
pub use callback::{Callback, Observer};
pub use callback_lock::{CallbackGuard, CallbackLock};
pub use storage::{Storage, WeakStorage};
pub use symbols::{CallbackHandle, Functions};
pub use tensor::Tensor;

static TORCH: OnceLock<Torch> = OnceLock::new();

/// A torch whose layout has been found and checked.
pub struct Torch {
    pub functions: Functions,
    calls: call::Layout,
    tensors: tensor::Layout,
    storages: storage::Layout,
    /// See [`boxing::find`].
    step_callbacks: Option<usize>,
}

impl Torch {
    /// The process's torch, once it is calibrated.
    pub fn get() -> Option<&'static Self> {
        TORCH.get()
    }
}
