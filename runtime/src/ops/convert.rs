//! Conversions to and from tensors, and between element types.

use dltop_trace::{IdentityHasher, OpFlags};
use ndarray::{ArrayD, ArrayRef, Dimension};

use crate::call::{Call, KernelOutput, next_serial};
use crate::device::kernel;
use crate::error::{Error, OpError, Result, require};
use crate::events::{self, Timing};
use crate::layout::Layout;
use crate::{DType, Device, Element, Tensor, context, on_device, trial};

/// Data up to this size is identified by its bytes, so that equal constants share their results.
const CONSTANT_BYTES: usize = 64 << 10;

impl Tensor {
    /// A tensor that holds a copy of `elements`, in row-major order.
    #[track_caller]
    pub fn from_slice<T: Element>(elements: &[T], shape: &[usize]) -> Result<Self> {
        Self::from_bytes("from_slice", T::DTYPE, bytemuck::cast_slice(elements), shape)
    }

    /// A tensor without axes.
    #[track_caller]
    pub fn scalar<T: Element>(value: T) -> Result<Self> {
        Self::from_slice(&[value], &[])
    }

    /// A tensor that holds a copy of `array`.
    #[track_caller]
    pub fn from_ndarray<T: Element, D: Dimension>(array: &ArrayRef<T, D>) -> Result<Self> {
        match array.as_slice() {
            Some(elements) => Self::from_slice(elements, array.shape()),
            None => Self::from_slice(&array.iter().copied().collect::<Vec<T>>(), array.shape()),
        }
    }

    /// Its elements, in row-major order.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.download("to_vec")
    }

    /// A copy as an `ndarray` array.
    #[track_caller]
    pub fn to_ndarray<T: Element>(&self) -> Result<ArrayD<T>> {
        match ArrayD::from_shape_vec(self.shape(), self.download("to_ndarray")?) {
            Ok(array) => Ok(array),
            Err(error) => Err(Error::new("to_ndarray", &[self.shape()], error.to_string())),
        }
    }

    /// Its only element, which is a value.
    #[track_caller]
    pub fn item(&self) -> Result<f32> {
        self.item_as()
    }

    /// Its only element, of any type.
    #[track_caller]
    pub fn item_as<T: Element>(&self) -> Result<T> {
        let (inputs, timing) = ([self], Timing::start());
        let call = Call::new("item", &inputs).flags(OpFlags::HOST_READ | OpFlags::IMPURE);
        let read = || -> Result<_, OpError> {
            require!(self.elements() == 1, "it needs exactly one element");
            let elements: Vec<T> = kernel!(self.device(), copy::download(self))?;
            Ok(elements[0])
        };
        let item = read().map_err(|cause| call.error(cause))?;
        if let Some(timing) = timing {
            let numbers = (next_serial(), dltop_trace::Identity::fresh());
            events::op(&call, call.flags, timing, numbers, &[]);
        }
        trial::read(self);
        Ok(item)
    }

    /// The same numbers as another type. Values round towards zero to become indices, and whatever
    /// is not zero becomes `true`.
    #[track_caller]
    pub fn to_dtype(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype() {
            return Ok(self.unchanged());
        }
        Call::new("to_dtype", &[self])
            .arguments(&[dtype as usize])
            .run_constant(|| kernel!(self.device(), general::convert(self, dtype)))
    }

    /// The same values on `device`: itself, if it is there. Gradients flow back.
    #[track_caller]
    pub fn to_device(&self, device: Device) -> Result<Self> {
        if device == self.device() {
            return Ok(self.unchanged());
        }
        let copy = || {
            KernelOutput::new(device, self.dtype(), Layout::dense(self.shape())?, |output, _| {
                kernel!(device, copy::upload(&self.host_bytes()?, output))
            })
        };
        Call::new("to_device", &[self]).arguments(&[device as usize]).run(copy, |_| {
            let source = self.device();
            move |gradient: &Self, _| gradient.to_device(source)
        })
    }

    /// A tensor without axes, on this one's device.
    #[track_caller]
    pub(super) fn number<T: Element>(&self, value: T) -> Result<Self> {
        let site = context::site();
        on_device(self.device(), || context::at(site, || Self::scalar(value)))
    }

    /// From elements as they lie in memory, with any alignment.
    #[track_caller]
    pub(crate) fn from_bytes(
        name: &'static str,
        dtype: DType,
        bytes: &[u8],
        shape: &[usize],
    ) -> Result<Self> {
        let device = Device::current();
        let identity = (bytes.len() <= CONSTANT_BYTES).then(|| {
            let mut recipe = IdentityHasher::new(dtype.name());
            recipe.text(&[device as u8]).text(bytemuck::cast_slice(shape)).text(bytes).finish()
        });
        let upload = || {
            let layout = Layout::dense(shape)?;
            let given = bytes.len() / dtype.bytes();
            require!(
                layout.elements() == given,
                "it needs {} elements, not {given}",
                layout.elements()
            );
            KernelOutput::new(device, dtype, layout, |output, _| {
                kernel!(device, copy::upload(bytes, output))
            })
        };
        match Call::new(name, &[]).content(identity.as_ref()).run_constant(upload) {
            Ok(tensor) => Ok(tensor),
            Err(error) => Err(Error::new(name, &[shape], error.problem())),
        }
    }

    /// Its elements as bytes, in row-major order.
    #[track_caller]
    pub(crate) fn to_bytes(&self, name: &'static str) -> Result<Vec<u8>> {
        self.after_read(name, self.host_bytes())
    }

    /// As [`Tensor::to_bytes`], without the event that says that the program has read them.
    pub(crate) fn host_bytes(&self) -> Result<Vec<u8>, OpError> {
        fn bytes<T: Element>(tensor: &Tensor) -> Result<Vec<u8>, OpError> {
            let elements: Vec<T> = kernel!(tensor.device(), copy::download(tensor))?;
            Ok(bytemuck::cast_slice(&elements).to_vec())
        }
        match self.dtype() {
            DType::F32 => bytes::<f32>(self),
            DType::I64 => bytes::<i64>(self),
            DType::Bool => bytes::<bool>(self),
        }
    }

    /// A row-major copy that equals no other tensor.
    #[track_caller]
    pub(crate) fn distinct_copy(&self, name: &'static str) -> Result<Self> {
        Call::new(name, &[self]).flags(OpFlags::IMPURE).run_constant(|| self.dense_copy())
    }

    pub(super) fn dense_copy(&self) -> Result<KernelOutput, OpError> {
        KernelOutput::dense(self, self.shape(), |output, layout| {
            kernel!(self.device(), copy::copy_into(self, output, layout))
        })
    }

    #[track_caller]
    fn download<T: Element>(&self, name: &'static str) -> Result<Vec<T>> {
        self.after_read(name, kernel!(self.device(), copy::download(self)))
    }

    #[track_caller]
    fn after_read<T>(&self, name: &'static str, elements: Result<T, OpError>) -> Result<T> {
        events::read(self);
        trial::read(self);
        match elements {
            Ok(elements) => Ok(elements),
            Err(cause) => Err(Error::new(name, &[self.shape()], cause)),
        }
    }
}
