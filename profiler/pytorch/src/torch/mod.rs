//! All that the probe knows of torch's private ABI.
//!
//! [`calibrate`] finds each offset by looking for known values, through reads that cannot fault.
//! Only then does a [`Torch`] exist, and the rest of the probe sees torch through it alone.

mod allocator;
pub mod calibrate;
mod call;
mod callback;
mod callback_lock;
pub mod symbols;
mod tensor;

pub use allocator::Allocator;
pub use call::{Call, Scope, Value};
pub use callback::{Callback, Observer};
pub use callback_lock::{CallbackGuard, CallbackLock};
pub use symbols::Modes;
pub use tensor::{Extent, Storage, Tensor, WeakStorage};

// Numbers of `c10::DeviceType`.
pub const CPU: u8 = 0;
pub const CUDA: u8 = 1;
pub const META: u8 = 14;

/// A torch whose layout has been found and checked.
pub struct Torch {
    pub functions: symbols::Functions,
    calls: call::Layout,
    tensors: tensor::Layout,
}
