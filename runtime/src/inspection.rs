//! Shows an op's tensors to a debugger, while one wants to see them. `docs/debugger.md` has more.

use std::borrow::Cow;

use dltop_trace::debug::Number;
use dltop_trace::debug::inspection::{Inspector, Operands, View};
use dltop_trace::{Slot, Statistics};

use crate::call::Call;
use crate::memory::with_stored;
use crate::{Device, Tensor, cuda};

/// The memory of a tensor from its first element on, in main memory. A debugger reads through here
/// alone, and has the recorder locked meanwhile, so nothing here may emit an event.
fn host_bytes(tensor: &Tensor) -> Result<Cow<'_, [u8]>, &'static str> {
    if tensor.storage.pending().is_some() {
        return Err("it has not been computed");
    }
    if tensor.device() == Device::Cuda {
        return cuda::copy::peek(tensor).map(Cow::Owned).map_err(|_| "its GPU cannot be read");
    }
    with_stored!(tensor.dtype(), T => {
        let elements = tensor.host::<T>().map_err(|_| "it is not in main memory")?;
        let from_first = elements.get(tensor.layout.offset()..).unwrap_or_default();
        Ok(Cow::Borrowed(bytemuck::cast_slice(from_first)))
    })
}

/// Runs whatever was deferred before the debugger came. A failure is left for the program's own
/// read to report.
fn compute(tensor: &Tensor) {
    let _ = tensor.storage.buffer();
}

/// What a tensor holds, before it is overwritten.
pub(crate) fn measure(inspector: &dyn Inspector, tensor: &Tensor) -> Option<Statistics> {
    compute(tensor);
    inspector.measure(&view(tensor), &host_bytes(tensor).ok()?)
}

/// An op that has ended.
pub(crate) struct InspectedOp<'a> {
    pub call: &'a Call<'a>,
    pub results: &'a [Tensor],
    /// For a write, whose result is also its first input: what that held before.
    pub written: Option<Option<Statistics>>,
}

impl InspectedOp<'_> {
    pub fn compute(&self) {
        self.call.inputs.iter().copied().chain(self.results).for_each(compute);
    }

    fn tensor(&self, slot: Slot) -> Option<&Tensor> {
        match slot {
            Slot::Input(at) => {
                let target = if self.written.is_some() { self.results.first() } else { None };
                target.into_iter().chain(self.call.inputs.iter().copied()).nth(at as usize)
            }
            Slot::Output(at) => self.results.get(at as usize),
            Slot::Written(_) => None,
        }
    }
}

impl Operands for InspectedOp<'_> {
    fn view(&self, slot: Slot) -> Option<View<'_>> {
        self.tensor(slot).map(view)
    }

    fn device(&self, slot: Slot) -> String {
        self.tensor(slot).map(|tensor| tensor.device().name().to_owned()).unwrap_or_default()
    }

    fn bytes(&self, slot: Slot) -> Result<Cow<'_, [u8]>, &'static str> {
        host_bytes(self.tensor(slot).ok_or("its op has no such tensor")?)
    }

    fn before(&self, input: u32) -> Option<Statistics> {
        if input == 0 { self.written.flatten() } else { None }
    }

    fn scalars(&self) -> Vec<Number> {
        self.call.constants().map(|value| Number::Float(value.into())).collect()
    }
}

fn view(tensor: &Tensor) -> View<'static> {
    View {
        dtype: tensor.dtype().name(),
        shape: tensor.shape().iter().map(|&length| length as u64).collect(),
        strides: tensor.strides().iter().map(|&stride| stride as i64).collect(),
    }
}
