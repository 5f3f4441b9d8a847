//! The back end for main memory. Its kernels take inputs of any layout.

pub(crate) mod attention;
pub(crate) mod batch_norm;
mod blocks;
pub(crate) mod convolution;
pub(crate) mod copy;
pub(crate) mod elementwise;
mod formulas;
pub(crate) mod general;
pub(crate) mod index;
pub(crate) mod layer_norm;
pub(crate) mod linalg;
mod math;
pub(crate) mod matmul;
mod matrix;
#[cfg(target_arch = "x86_64")]
mod packed;
pub(crate) mod pooling;
pub(crate) mod ranking;
pub(crate) mod reduce;
mod rows;
mod simd;
pub(crate) mod softmax;
mod stages;
mod taps;
pub(crate) mod threads;
pub(crate) mod update;
mod walk;

use crate::error::OpError;
use crate::memory::Buffer;
use crate::{DType, Device};

/// A kernel's workspace, from the pool.
fn scratch(values: usize) -> Result<Buffer, OpError> {
    Buffer::uninit(Device::Cpu, DType::F32, values)
}
