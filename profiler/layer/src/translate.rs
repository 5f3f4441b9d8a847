//! From the runtime's events to trace records.

use std::mem;
use std::sync::Arc;

use dltop_record::{Writer, thread_id};
use dltop_trace::events::{self as target, Operand};
use dltop_trace::{
    Alloc, Free, Gauges, Heap, Input, LayoutId, Metric, Op, OpFlags, OpId, Output, Recent, StackId,
    StepBegin, StepCause, StepEnd, TensorType, Timestamp, ValueId,
};

use crate::fields::Fields;
use crate::stacks::Stacks;

/// The calls and values that one generation remembers.
const REMEMBERED: usize = 1 << 18;

pub(crate) struct Translator {
    epoch: u64,
    stacks: Stacks,
    /// The record for each of the runtime's serial numbers.
    calls: Recent<u64, (OpId, Option<StackId>)>,
    values: Recent<u128, ValueId>,
    in_step: bool,
    overhead_ns: u64,
}

impl Translator {
    pub fn new(sources: Vec<(String, Arc<str>)>) -> Self {
        Self {
            epoch: 0,
            stacks: Stacks::new(sources),
            calls: Recent::new(REMEMBERED),
            values: Recent::new(REMEMBERED),
            in_step: false,
            overhead_ns: 0,
        }
    }

    /// Starts afresh if a new recording has begun.
    pub fn follow_epoch(&mut self, epoch: u64) {
        if mem::replace(&mut self.epoch, epoch) != epoch {
            self.calls.clear();
            self.values.clear();
            self.in_step = false;
        }
    }

    /// Counts time as the recorder's own.
    pub fn charge(&mut self, duration_ns: u64) {
        self.overhead_ns += duration_ns;
    }

    pub fn op(
        &mut self,
        writer: &mut Writer,
        fields: &Fields,
        scope: Option<&str>,
        end: Timestamp,
    ) {
        let inputs =
            Operand::decode(&fields.inputs).map(|each| self.input(writer, &each)).collect();
        let outputs = Operand::decode(&fields.outputs)
            .map(|each| Output { layout: layout(writer, &each), flags: each.flags })
            .collect();
        let id = writer.next_op();
        let value = self.value(fields.identity, id);
        let flags = OpFlags::from_bits_retain(fields.flags);
        let forward = fields.forward.and_then(|serial| self.calls.get(serial).copied());
        let stack = forward.and_then(|(_, stack)| stack).unwrap_or_else(|| {
            let repeats = value != id.as_value() && !flags.contains(OpFlags::VIEW);
            self.stacks.of(writer, fields, repeats)
        });
        self.calls.insert(fields.serial, (id, Some(stack)));
        let op = Op {
            id,
            name: writer.name(&fields.name),
            thread: thread_id(),
            stack: Some(stack),
            scope: scope.map(|scope| writer.name(scope)),
            phase: fields.phase.into(),
            flags,
            value,
            forward: forward.map(|(op, _)| op),
            inputs,
            outputs,
            start: Timestamp(end.0.saturating_sub(fields.duration_ns)),
            duration_ns: fields.duration_ns,
        };
        writer.emit(op);
    }

    pub fn step(&mut self, writer: &mut Writer, fields: &Fields, time: Timestamp) {
        let &Fields { live_bytes, pool_bytes, cache_bytes, .. } = fields;
        writer.emit(Gauges { live_bytes, pool_bytes, cache_bytes, time });
        if self.in_step {
            let cause = if fields.explicit { StepCause::Explicit } else { StepCause::Optimizer };
            let stack = Some(self.stacks.of(writer, fields, true));
            let overhead_ns = self.overhead_ns;
            writer.emit(StepEnd { cause, stack, loop_line: None, overhead_ns, time });
        }
        self.calls.age();
        self.values.age();
        self.begin_step(writer, StepBegin { index: fields.index + 1, time });
    }

    pub fn begin_step(&mut self, writer: &mut Writer, begin: StepBegin) {
        (self.in_step, self.overhead_ns) = (true, 0);
        writer.emit(begin);
    }

    /// Translates an event about memory, or a metric.
    pub fn other(&mut self, writer: &mut Writer, target: &str, fields: &Fields, time: Timestamp) {
        let (&Fields { block, bytes, value, .. }, thread) = (fields, thread_id());
        let heap = if target == target::REUSE || fields.pooled { Heap::Pool } else { Heap::System };
        match target {
            target::ALLOC | target::REUSE => {
                writer.emit(Alloc { thread, block, bytes, from: heap, time });
            }
            target::FREE => writer.emit(Free { thread, block, bytes, to: heap, time }),
            target::METRIC => {
                let name = writer.name(&fields.name);
                writer.emit(Metric { name, value, time });
            }
            _ => {}
        }
    }

    fn input(&mut self, writer: &mut Writer, operand: &Operand<'_>) -> Input {
        let producer = self.calls.get(operand.origin).map(|(op, _)| *op).unwrap_or_else(|| {
            let arrival = writer.next_op();
            self.calls.insert(operand.origin, (arrival, None));
            arrival
        });
        Input {
            producer,
            output: 0,
            value: self.value(operand.value, producer),
            layout: layout(writer, operand),
            offset: operand.offset,
            flags: operand.flags,
        }
    }

    /// The number of a value, which is `first`'s own if it is new.
    fn value(&mut self, identity: u128, first: OpId) -> ValueId {
        self.values.get(identity).copied().unwrap_or_else(|| {
            self.values.insert(identity, first.as_value());
            first.as_value()
        })
    }
}

fn layout(writer: &mut Writer, operand: &Operand<'_>) -> LayoutId {
    let tensor = TensorType {
        dtype: writer.name(operand.dtype),
        element_bytes: operand.element_bytes,
        device: writer.name(operand.device),
        shape: operand.shape.clone(),
        strides: operand.strides.clone(),
    };
    writer.layout(&tensor)
}
