//! Ops that create tensors.

use dltop_trace::OpFlags;

use crate::call::{Call, KernelOutput, composite};
use crate::device::kernel;
use crate::error::{OpError, Result};
use crate::layout::{self, Layout};
use crate::memory::{Stored, zeroed};
use crate::{DType, Device, Tensor};

impl Tensor {
    /// A tensor in which every element is `value`.
    #[track_caller]
    pub fn full(shape: &[usize], value: f32) -> Result<Self> {
        filled("full", &[], Device::current(), shape, value)
    }

    /// A tensor of zeros.
    #[track_caller]
    pub fn zeros(shape: &[usize]) -> Result<Self> {
        filled("zeros", &[], Device::current(), shape, 0.0)
    }

    /// A tensor of ones.
    #[track_caller]
    pub fn ones(shape: &[usize]) -> Result<Self> {
        filled("ones", &[], Device::current(), shape, 1.0)
    }

    /// A tensor of this shape, on this device, in which every element is `value`.
    #[track_caller]
    pub fn full_like(&self, value: f32) -> Result<Self> {
        filled("full_like", &[self], self.device(), self.shape(), value)
    }

    /// The indices from 0 up to, but not including, `length`.
    #[track_caller]
    pub fn arange(length: usize) -> Result<Self> {
        let (device, mut positions) = (Device::current(), 0_i64..);
        Call::new("arange", &[]).arguments(&[length, device as usize]).run_constant(|| {
            KernelOutput::listed(device, &[length], || positions.next().unwrap_or(0))
        })
    }

    /// The identity matrix.
    #[track_caller]
    pub fn eye(size: usize) -> Result<Self> {
        composite("eye", &[], || {
            layout::count(&[size, size])?;
            let positions = Self::arange(size)?;
            Ok(positions.unsqueeze(1)?.equal(&positions)?.to_dtype(DType::F32)?)
        })
    }

    /// The gradient so far of an input of `shape`, which starts as zeros.
    pub(super) fn grad_or_zeros(&self, earlier: Option<Self>, shape: &[usize]) -> Result<Self> {
        earlier.map_or_else(|| filled("zeros", &[], self.device(), shape, 0.0), Ok)
    }
}

impl KernelOutput {
    /// A row-major result whose elements the host gives one by one.
    pub(crate) fn listed<T: Stored>(
        device: Device,
        shape: &[usize],
        next: impl FnMut() -> T,
    ) -> Result<Self, OpError> {
        Self::new(device, T::DTYPE, Layout::dense(shape)?, |output, _| {
            if device == Device::Cpu {
                return output.host_mut().map(|values| values.fill_with(next));
            }
            let mut values = zeroed(output.length())?;
            values.fill_with(next);
            kernel!(device, copy::upload(bytemuck::cast_slice(&values), output))
        })
    }
}

#[track_caller]
fn filled(
    name: &'static str,
    inputs: &[&Tensor],
    device: Device,
    shape: &[usize],
    value: f32,
) -> Result<Tensor> {
    let mut arguments = layout::Axes::from_slice(shape);
    arguments.push((device as usize) << 32 | value.to_bits() as usize);
    let fill = || -> Result<_, OpError> {
        KernelOutput::new(device, DType::F32, Layout::dense(shape)?, |output, _| {
            kernel!(device, copy::fill(output, value))
        })
    };
    Call::new(name, inputs).arguments(&arguments).flags(OpFlags::BLANK).run_constant(fill)
}
