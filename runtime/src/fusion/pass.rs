//! From a deferred result to the one pass that computes it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use dltop_trace::events::Share;
use smallvec::SmallVec;

use super::{Argument, Deferred, Expression, Input, Instruction, Program, Value};
use crate::device::kernel;
use crate::error::OpError;
use crate::events::{self, Timing};
use crate::layout::Layout;
use crate::memory::{Buffer, Storage};
use crate::statistics::COUNTERS;
use crate::{DType, lock};

/// Computes `result`, whose op has the number `serial`.
pub(super) fn run(result: &Deferred, serial: u64) -> Result<Buffer, OpError> {
    let timing = Timing::start();
    let expression = result.take_expression().ok_or("an earlier pass for this result panicked")?;
    let mut pass = Pass::new(&result.layout, result.chain.ops);
    pass.add(&expression, serial);
    // Whatever only the chain held is now held by the pass alone.
    drop(expression);
    pass.inputs.iter().flatten().try_for_each(|(storage, _)| storage.buffer().map(drop))?;

    let length = result.layout.elements();
    let own_input = pass.take_over_input();
    let fused = pass.instructions.len() - 1;
    let in_place = usize::from(own_input.is_some());
    let mut output = match own_input {
        Some(buffer) => buffer,
        None => Buffer::uninit_for_deferred(Some(serial), result.device, DType::F32, length)?,
    };
    let mut program = Program { inputs: SmallVec::new(), instructions: &pass.instructions };
    for input in &pass.inputs {
        program.inputs.push(match input {
            Some((storage, layout)) => Input::Buffer(storage.buffer()?, layout),
            None => Input::Output,
        });
    }
    kernel!(result.device, elementwise::run(&program, &mut output, &result.layout))?;

    COUNTERS.fused_ops.add(fused);
    COUNTERS.passes_in_place.add(in_place);
    COUNTERS.fusion_bytes_saved.add((fused + in_place) * length * DType::F32.bytes());
    if let Some(timing) = timing {
        let ops = pass.serials.iter().zip(&pass.instructions);
        events::pass(timing, ops.map(|(&serial, op)| Share { serial, cost: op.formula.cost() }));
    }
    Ok(output)
}

type Operand = (Arc<Storage>, Arc<Layout>);

struct Pass<'a> {
    layout: &'a Layout,
    /// An input whose memory the result takes over becomes `None`.
    inputs: SmallVec<[Option<Operand>; 8]>,
    instructions: Vec<Instruction>,
    /// The serial number of each instruction's op.
    serials: Vec<u64>,
}

impl<'a> Pass<'a> {
    fn new(layout: &'a Layout, ops: usize) -> Self {
        let instructions = Vec::with_capacity(ops);
        let serials = Vec::with_capacity(ops);
        Self { layout, inputs: SmallVec::new(), instructions, serials }
    }

    fn add(&mut self, expression: &Expression, serial: u64) -> Value {
        let mut arguments = [Value::Constant(0.0); 3];
        for (value, argument) in arguments.iter_mut().zip(&expression.arguments) {
            *value = match argument {
                Argument::Constant(constant) => Value::Constant(*constant),
                Argument::Tensor(operand) => {
                    self.inline(operand).unwrap_or_else(|| self.read(operand))
                }
            };
        }
        self.instructions.push(Instruction { formula: expression.formula, arguments });
        self.serials.push(serial);
        Value::Result(self.instructions.len() as u16 - 1)
    }

    /// Makes a deferred operand part of this pass, if it can be.
    ///
    /// Another reference to it does not prevent that, since Rust keeps a temporary to the end of
    /// its statement. It is marked as kept, so that a second pass which needs it allocates memory
    /// for it.
    fn inline(&mut self, (storage, view): &Operand) -> Option<Value> {
        let inner = storage.pending().filter(|inner| inner.fits(view, self.layout))?;
        let serial = storage.origin.serial;
        if inner.kept.swap(true, Relaxed) {
            let earlier = self.serials.iter().rposition(|&known| known == serial)?;
            return Some(Value::Result(earlier as u16));
        }
        // Locks are taken from results towards their inputs only, so they cannot deadlock.
        lock(&inner.expression).as_ref().map(|expression| self.add(expression, serial))
    }

    fn read(&mut self, operand: &Operand) -> Value {
        let is_same_operand = |input: &Option<Operand>| {
            input.as_ref().is_some_and(|(storage, layout)| {
                Arc::ptr_eq(storage, &operand.0) && *layout == operand.1
            })
        };
        let position = self.inputs.iter().position(is_same_operand).unwrap_or_else(|| {
            self.inputs.push(Some(operand.clone()));
            self.inputs.len() - 1
        });
        Value::Input(position as u16)
    }

    /// The memory of an input that nobody else holds and that has the result's layout.
    fn take_over_input(&mut self) -> Option<Buffer> {
        let is_free = |(storage, layout): &mut Operand| {
            Arc::strong_count(storage) == 1
                && storage.dtype() == DType::F32
                && storage.length() == self.layout.elements()
                && layout.same_layout_as(self.layout)
        };
        let (storage, _) = self.inputs.iter_mut().find_map(|input| input.take_if(is_free))?;
        Arc::into_inner(storage)?.into_buffer()
    }
}
