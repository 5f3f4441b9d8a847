//! The runtime's ops, with their operands numbered, and its passes.

use dltop_record::{AtZero, Writer};
use dltop_trace::events::{Operand, Share};
use dltop_trace::{GenerationalMap, Input, Op, OpFlags, OpId, Output, Phase, Timestamp, ValueId};

use super::{Recorded, Translator};
use crate::bare_op::bare_op;

const NO_LINE_TABLES: &str = "The program has no line tables, so a loop in a caller cannot be found. \
                              Put `debug = \"line-tables-only\"` in its Cargo profile.";

impl Translator {
    /// The op of the current event. With `wants_callers`, it has its whole stack even if its line has
    /// never repeated.
    #[inline(always)]
    pub(super) fn op(
        &mut self,
        writer: &mut Writer,
        scope: Option<&str>,
        start: Timestamp,
        wants_callers: bool,
    ) -> Op {
        let Self { fields, backlog, calls, values, .. } = self;
        let input = |operand: Operand<&[u8]>| {
            let producer = calls.get(operand.origin).map(|call| call.id).unwrap_or_else(|| {
                let id = writer.next_op();
                calls.insert(operand.origin, Recorded { id, place: None });
                id
            });
            let Operand { output, offset, flags, .. } = operand;
            let (value, layout) = (
                value_number(values, operand.value, producer),
                backlog.layout(writer, operand.kind)?,
            );
            Some(Input { producer, output: output.into(), value, layout, offset, flags })
        };
        let inputs = Operand::decode(&fields.inputs).filter_map(input).collect();
        let outputs = Operand::decode(&fields.outputs)
            .filter_map(|each| {
                Some(Output { layout: backlog.layout(writer, each.kind)?, flags: each.flags })
            })
            .collect();
        let id = writer.next_op();
        let value = value_number(values, fields.identity, id);
        let (flags, phase) = (OpFlags::from_bits_retain(fields.flags), fields.phase.into());
        let forward = fields.forward.and_then(|serial| calls.get(serial).copied());
        let stack = forward.and_then(|call| Some(call.place?.0)).unwrap_or_else(|| {
            let repeats = value != id.as_value() && !flags.contains(OpFlags::VIEW);
            if wants_callers {
                return self.stacks.whole(writer, fields);
            }
            let stack = self.stacks.of(writer, fields, repeats);
            if repeats && self.stacks.lacks_line_tables() {
                writer.blind_spot(NO_LINE_TABLES);
            }
            stack
        });
        calls.insert(fields.serial, Recorded { id, place: Some((stack, phase)) });
        Op {
            id,
            name: writer.name(&fields.name),
            thread: fields.thread,
            stack: Some(stack),
            scope: scope.map(|scope| writer.name(scope)),
            phase,
            flags,
            value,
            forward: forward.map(|call| call.id),
            inputs,
            outputs,
            start,
            duration_ns: fields.duration_ns,
        }
    }

    /// Writes the op of the current event.
    #[inline(always)]
    pub(super) fn push_op(&mut self, writer: &mut Writer, op: Op) {
        let id = op.id;
        self.backlog.push(writer, op.into(), self.fields.deferred.then_some(self.fields.serial));
        self.claim_launches(writer, Some(id));
    }

    /// Assigns to `op` what this thread has launched on a GPU since the last one.
    #[inline]
    pub(super) fn claim_launches(&mut self, writer: &mut Writer, op: Option<OpId>) {
        if self.launches.has_unclaimed() {
            for kernel in self.launches.claim(self.fields.thread, op) {
                self.emit(writer, kernel);
            }
        }
    }

    /// What a pass did for ops that are written already becomes an op of its own, at their line.
    pub(super) fn pass(&mut self, writer: &mut Writer, start: Timestamp) {
        let duration_ns =
            self.backlog.finish_pass(writer, &self.fields.ops, start, self.fields.duration_ns);
        let last = Share::decode(&self.fields.ops).last();
        let last = last.and_then(|share| self.calls.get(share.serial).copied());
        self.claim_launches(writer, last.map(|call| call.id));
        if duration_ns == 0 {
            return;
        }
        let place = last.and_then(|call| call.place);
        let name = writer.name("deferred_pass");
        let op = Op {
            stack: place.map(|(stack, _)| stack),
            phase: place.map_or(Phase::Forward, |(_, phase)| phase),
            ..bare_op(writer, name, self.fields.thread, (start, duration_ns))
        };
        self.emit(writer, op);
    }
}

/// The number of a value, which is `first`'s own if it is new.
fn value_number(
    values: &mut GenerationalMap<u128, ValueId>,
    identity: u128,
    first: OpId,
) -> ValueId {
    values.get(identity).copied().unwrap_or_else(|| {
        values.insert(identity, first.as_value());
        first.as_value()
    })
}

/// What the runtime's op of this name makes of a zero.
pub(super) fn at_zero(name: &str) -> AtZero {
    match name.trim_end_matches('_') {
        "div" => AtZero::Divides,
        "recip" | "log" => AtZero::HasPole,
        _ => AtZero::Finite,
    }
}
