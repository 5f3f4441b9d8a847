//! All that the probe knows of torch's private ABI.
//!
//! [`calibrate`] finds each offset by looking for known values, through reads that cannot fault.
//! Only then does a [`Torch`] exist, and the rest of the probe sees torch through it alone.

pub mod calibrate;
mod call;
pub mod redirect;
pub mod symbols;
mod tensor;

pub use call::{Call, Scope, Value};
pub use symbols::{Callback, Modes};
pub use tensor::{Extent, Storage, Tensor, WeakStorage};

/// A torch whose layout has been found and checked.
pub struct Torch {
    pub functions: symbols::Functions,
    calls: call::Layout,
    tensors: tensor::Layout,
}
