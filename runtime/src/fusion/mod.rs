//! Fusion: an elementwise op is not run when it is called, but when its result is read. A chain of
//! them then runs as one pass over memory, into one buffer.
//!
//! A chain is bounded in its ops, so that no stack overflows, and in the tensors that it reads, so
//! that it keeps few of them alive.

mod pass;
mod program;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use dltop_trace::debug::inspection::inspector;
use smallvec::SmallVec;

pub(crate) use program::{Formula, Input, Instruction, Program, Value};

use crate::call::KernelOutput;
use crate::device::{self, kernel};
use crate::error::OpError;
use crate::layout::Layout;
use crate::memory::{Buffer, Storage};
use crate::{DType, Device, Mechanism, Tensor, lock};

const MAX_CHAIN_OPS: usize = 256;
const MAX_CHAIN_INPUTS: usize = 6;

/// Below this many elements, running an op takes less time than deferring it.
const MIN_DEFERRED_ELEMENTS: usize = 1024;

/// What an elementwise op is given.
#[derive(Clone, Copy)]
pub(crate) enum Argument<T> {
    Tensor(T),
    Constant(f32),
}

/// Fills the places of arguments that a formula does not have.
pub(crate) const UNUSED: Argument<&Tensor> = Argument::Constant(0.0);

/// An op that has yet to run.
struct Expression {
    formula: Formula,
    arguments: [Argument<(Arc<Storage>, Arc<Layout>)>; 3],
}

/// The result of an elementwise op, computed or not.
pub(crate) struct Deferred {
    pub device: Device,
    pub layout: Arc<Layout>,
    /// A pass takes this, which frees whatever only the chain still held.
    expression: Mutex<Option<Expression>>,
    result: OnceLock<Result<Buffer, OpError>>,
    /// Whether its values are, or may be, wanted outside a later op's pass.
    kept: AtomicBool,
    chain: Chain,
}

/// An op is not deferred if that would keep alive an input over this many times its result's size.
const MAX_KEPT_PER_ELEMENT: usize = 8;

/// Upper bounds on the deferred work behind a result.
#[derive(Clone, Default)]
struct Chain {
    ops: usize,
    /// The addresses of the computed tensors that it reads.
    inputs: SmallVec<[usize; MAX_CHAIN_INPUTS]>,
}

/// The result of `formula`, with `layout`. It is computed now or deferred.
#[inline(always)]
pub(crate) fn elementwise(
    device: Device,
    formula: Formula,
    arguments: &[Argument<&Tensor>; 3],
    layout: Arc<Layout>,
) -> Result<KernelOutput, OpError> {
    // A deferred result keeps its inputs, and a slice keeps all of its tensor.
    let pins_large_storage =
        |tensor: &Tensor| tensor.storage.length() / MAX_KEPT_PER_ELEMENT > layout.elements();
    if layout.elements() >= MIN_DEFERRED_ELEMENTS
        && Mechanism::Fusion.is_on()
        // A debugger looks at each op's result, and the bits are the same.
        && inspector().is_none()
        && !arguments.iter().filter_map(Argument::tensor).any(pins_large_storage)
    {
        return defer(device, formula, arguments, layout);
    }
    KernelOutput::new(device, DType::F32, layout, |output, layout| {
        kernel!(device, elementwise::apply(formula, arguments, false, output, layout))
    })
}

fn defer(
    device: Device,
    formula: Formula,
    arguments: &[Argument<&Tensor>; 3],
    layout: Arc<Layout>,
) -> Result<KernelOutput, OpError> {
    let tensors = || arguments.iter().filter_map(Argument::tensor);
    for tensor in tensors() {
        if tensor.device() != device {
            return Err(device::mixed_devices_error());
        }
        if tensor.storage.pending().is_some_and(|inner| !inner.fits(&tensor.layout, &layout)) {
            tensor.storage.buffer()?;
        }
    }
    let mut chain = Chain::after(tensors());
    if chain.ops > MAX_CHAIN_OPS || chain.inputs.len() > MAX_CHAIN_INPUTS {
        tensors().try_for_each(|tensor| tensor.storage.buffer().map(drop))?;
        chain = Chain::after(tensors());
    }
    let arguments = arguments.map(|argument| match argument {
        Argument::Tensor(it) => Argument::Tensor((it.storage.clone(), it.layout.clone())),
        Argument::Constant(value) => Argument::Constant(value),
    });
    let expression = Mutex::new(Some(Expression { formula, arguments }));
    let (result, kept) = (OnceLock::new(), AtomicBool::new(false));
    Ok(KernelOutput::Deferred(Box::new(Deferred {
        device,
        layout,
        expression,
        result,
        kept,
        chain,
    })))
}

impl<'a> Argument<&'a Tensor> {
    /// Encodes it as one of a call's arguments: 0 for a tensor, and else the constant's bits plus
    /// 1.
    #[inline]
    pub fn as_number(&self) -> usize {
        match self {
            Self::Tensor(_) => 0,
            Self::Constant(value) => value.to_bits() as usize + 1,
        }
    }

    /// The inverse of [`Argument::as_number`], for a constant.
    pub fn constant_in(number: usize) -> Option<f32> {
        Some(f32::from_bits(number.checked_sub(1)? as u32))
    }

    #[inline]
    pub fn tensor(&self) -> Option<&'a Tensor> {
        match self {
            Self::Tensor(tensor) => Some(tensor),
            Self::Constant(_) => None,
        }
    }
}

impl Chain {
    /// The chain that ends in an op on `tensors`.
    fn after<'a>(tensors: impl Iterator<Item = &'a Tensor>) -> Self {
        let (mut chain, mut previous) = (Self { ops: 1, ..Self::default() }, 0);
        for tensor in tensors {
            let address = Arc::as_ptr(&tensor.storage).addr();
            let inputs = match tensor.storage.pending() {
                _ if address == previous => &[],
                Some(inner) => {
                    chain.ops += inner.chain.ops;
                    &inner.chain.inputs[..]
                }
                None => &[address],
            };
            for input in inputs {
                if !chain.inputs.contains(input) {
                    chain.inputs.push(*input);
                }
            }
            previous = address;
        }
        chain
    }
}

impl Deferred {
    /// Its elements. `serial` is that of its op.
    #[inline]
    pub fn force(&self, serial: u64) -> Result<&Buffer, OpError> {
        self.result.get_or_init(|| pass::run(self, serial)).as_ref().map_err(OpError::clone)
    }

    pub fn force_mut(&mut self, serial: u64) -> Result<&mut Buffer, OpError> {
        self.force(serial)?;
        let buffer = self.result.get_mut().and_then(|result| result.as_mut().ok());
        buffer.ok_or_else(|| "the result was not computed".into())
    }

    pub fn into_buffer(self) -> Option<Buffer> {
        self.result.into_inner()?.ok()
    }

    #[inline]
    pub fn is_pending(&self) -> bool {
        self.result.get().is_none()
    }

    pub fn keep(&self) {
        self.kept.store(true, Relaxed);
    }

    /// Whether, seen as `view`, it can be computed in a pass whose result has the layout `pass`.
    fn fits(&self, view: &Layout, pass: &Layout) -> bool {
        view.offset() == 0 && view.same_layout_as(&self.layout) && view.same_layout_as(pass)
    }

    fn take_expression(&self) -> Option<Expression> {
        lock(&self.expression).take()
    }
}
