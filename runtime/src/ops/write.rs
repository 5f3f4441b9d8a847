//! Writes. Each takes `&mut`, and works in place only if the tensor has its memory to itself.

use std::sync::Arc;

use dltop_trace::OpFlags;

use super::Operand;
use crate::call::{Call, next_serial, unique};
use crate::context::{self, Context};
use crate::device::kernel;
use crate::error::{Error, OpError, Result, require};
use crate::fusion::{Argument, Formula, UNUSED};
use crate::layout::Layout;
use crate::memory::{Buffer, Contents, Origin, Storage};
use crate::{DType, Tensor, events};

/// Autograd does not follow these. A parameter stays the same parameter. A tensor that was computed
/// from one is refused as the target unless it is detached, and as the source unless it is detached
/// or the write is in [`no_grad`](crate::no_grad).
impl Tensor {
    /// Overwrites its elements with `values`, which are broadcast.
    #[track_caller]
    pub fn assign(&mut self, values: &Self) -> Result<()> {
        let inputs = [values];
        let call = Call::new("assign", &inputs);
        self.write(
            &call,
            |this| this.check_source(values, this.shape()),
            |_, output, layout| kernel!(values.device(), copy::copy_into(values, output, layout)),
        )
    }

    /// Overwrites as many positions of `axis`, from `start` on, as `values` has.
    #[track_caller]
    pub fn assign_at(&mut self, axis: isize, start: usize, values: &Self) -> Result<()> {
        let part = |whole: &Layout| -> Result<Layout, OpError> {
            require!(values.rank() == whole.shape().len(), "both need as many axes");
            let axis = whole.axis(axis)?;
            super::view::part(whole, axis, start, values.shape()[axis], 1)
        };
        let check = |this: &Self| this.check_source(values, part(&this.layout)?.shape());
        self.modify(&Call::new("assign_at", &[values]), check, |output, layout| {
            kernel!(values.device(), copy::copy_into(values, output, &part(layout)?))
        })
    }

    /// Adds `other` in place.
    #[track_caller]
    pub fn add_assign(&mut self, other: impl Operand) -> Result<()> {
        self.combine("add_assign", Formula::Add, other.as_operand().argument())
    }

    /// Subtracts `other` in place.
    #[track_caller]
    pub fn sub_assign(&mut self, other: impl Operand) -> Result<()> {
        self.combine("sub_assign", Formula::Sub, other.as_operand().argument())
    }

    /// Multiplies by `other` in place.
    #[track_caller]
    pub fn mul_assign(&mut self, other: impl Operand) -> Result<()> {
        self.combine("mul_assign", Formula::Mul, other.as_operand().argument())
    }

    /// Adds one more part of a gradient. The sum is never deferred, which would keep every part
    /// alive.
    pub(crate) fn accumulate(&mut self, part: Self) -> Result<()> {
        // Fused into the sum, a part that is also needed elsewhere would be computed twice.
        if Arc::strong_count(&part.storage) > 1 {
            part.storage.buffer().map_err(|cause| Error::new("add", &[part.shape()], cause))?;
        }
        let is_plain = |it: &Self| it.layout.is_dense() && it.storage.pending().is_none();
        if is_plain(self) && is_plain(&part) {
            return self.combine("add_assign", Formula::Add, Argument::Tensor(&part));
        }
        *self = self.add(&part)?;
        drop(part);
        self.storage.buffer().map(drop).map_err(|cause| Error::new("add", &[self.shape()], cause))
    }

    /// Runs `call`, which writes every element, once `check` has passed. The kernel is given the
    /// old values when its row-major memory is new, and finds them in that memory otherwise.
    pub(crate) fn write(
        &mut self,
        call: &Call<'_>,
        check: impl FnOnce(&Self) -> Result<(), OpError>,
        kernel: impl FnOnce(Option<&Self>, &mut Buffer, &Layout) -> Result<(), OpError>,
    ) -> Result<()> {
        let event = events::Write::start(self);
        let checked = check(self).and_then(|()| call.force_inputs());
        if let Err(cause) = checked.and_then(|()| context::at(call.site, || self.overwrite(kernel)))
        {
            let tensors = [&*self].into_iter().chain(call.inputs.iter().copied());
            let shapes: Vec<_> = tensors.map(Self::shape).collect();
            return Err(Error::at(call.site, call.name, &shapes, cause.into()));
        }
        if let Some(event) = event {
            event.finish(self, call);
        }
        Ok(())
    }

    /// As [`Tensor::write`], for a kernel that changes only some elements. It always finds the old
    /// values in place.
    pub(super) fn modify(
        &mut self,
        call: &Call<'_>,
        check: impl FnOnce(&Self) -> Result<(), OpError>,
        kernel: impl FnOnce(&mut Buffer, &Layout) -> Result<(), OpError>,
    ) -> Result<()> {
        self.write(call, check, |old, output, layout| {
            if let Some(old) = old {
                kernel!(old.device(), copy::copy_into(old, output, layout))?;
            }
            kernel(output, layout)
        })
    }

    /// Its memory, for the private state of an optimiser, which no op reads.
    pub(crate) fn own_buffer(&mut self, op: &'static str) -> Result<&mut Buffer> {
        if Arc::get_mut(&mut self.storage).is_none() {
            *self = self.distinct_copy("copy")?;
        }
        let storage = Arc::get_mut(&mut self.storage).ok_or_else(|| "its state is shared".into());
        storage.and_then(Storage::buffer_mut).map_err(|cause| Error::new(op, &[], cause))
    }

    fn overwrite(
        &mut self,
        kernel: impl FnOnce(Option<&Self>, &mut Buffer, &Layout) -> Result<(), OpError>,
    ) -> Result<(), OpError> {
        let serial = next_serial();
        let origin = Origin { serial, output: 0, value: unique(serial) };
        let is_whole = self.layout.is_dense() && self.elements() == self.storage.length();
        if is_whole && let Some(storage) = Arc::get_mut(&mut self.storage) {
            kernel(None, storage.buffer_mut()?, &self.layout)?;
            storage.origin = origin;
        } else {
            let layout = Layout::dense(self.shape())?;
            let mut buffer = Buffer::uninit(self.device(), self.dtype(), self.elements())?;
            kernel(Some(self), &mut buffer, &layout)?;
            self.storage = Arc::new(Storage { contents: Contents::Ready(buffer), origin });
            self.layout = layout.into();
        }
        self.identity = origin.value;
        Ok(())
    }

    #[track_caller]
    fn combine(
        &mut self,
        name: &'static str,
        formula: Formula,
        other: Argument<&Self>,
    ) -> Result<()> {
        let (source, device) = (other.tensor(), self.device());
        let constants = [other.as_number()];
        let call =
            Call::new(name, source.as_slice()).arguments(&constants).flags(OpFlags::ELEMENTWISE);
        let check = |this: &Self| {
            this.dtype().expect(DType::F32)?;
            source.map_or_else(|| this.check_target(), |it| this.check_source(it, this.shape()))
        };
        self.write(&call, check, |old, output, layout| {
            let arguments = [old.map_or(UNUSED, Argument::Tensor), other, UNUSED];
            kernel!(device, elementwise::apply(formula, &arguments, old.is_none(), output, layout))
        })
    }

    fn check_target(&self) -> Result<(), OpError> {
        let is_free = !self.requires_grad() || self.parameter_id().is_some();
        require!(
            is_free,
            "it was computed from a parameter, and autograd does not follow writes: detach it first"
        );
        Ok(())
    }

    fn check_source(&self, values: &Self, shape: &[usize]) -> Result<(), OpError> {
        self.check_target()?;
        values.dtype().expect(self.dtype())?;
        let loses_gradient = values.requires_grad() && Context::current().records_gradients;
        require!(
            !loses_gradient,
            "the values need a gradient, and autograd does not follow writes: detach them first"
        );
        if !values.shape().iter().eq(shape) {
            values.layout.broadcast(shape)?;
        }
        Ok(())
    }
}
