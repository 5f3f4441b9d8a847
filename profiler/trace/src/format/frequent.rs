//! Encodes the kinds of record that come with every op, with their deltas, for `serde` to read.
//!
//! This runs between the watched program's ops, where `serde`'s own encoder costs too much.

use super::codec::Batch;
use crate::model::Kind;
use crate::{Alloc, Free, Heap, InnerOp, Op, Range, Scalar, Scalars, ThreadId, Timestamp};

impl Batch {
    /// Appends an [`Op`].
    pub fn push_op(&mut self, op: &Op) {
        let (fields_at, id) = (self.begin(Op::CODE), op.id.0);
        let delta = zigzag(&mut self.cursor.op, id);
        self.varint(delta).varint(op.name.0).varint(op.thread.0);
        self.optional(op.stack.map(|it| it.0)).optional(op.scope.map(|it| it.0));
        self.byte(op.phase).varint(op.flags.bits()).varint(id.wrapping_sub(op.value.0));
        self.optional(op.forward.map(|it| id.wrapping_sub(it.0)));
        self.varint(op.inputs.len() as u64);
        for input in &op.inputs {
            let producer = input.producer.0;
            self.varint(id.wrapping_sub(producer)).varint(input.output);
            self.varint(producer.wrapping_sub(input.value.0)).varint(input.layout.0);
            self.varint(input.offset).byte(input.flags.bits());
        }
        self.varint(op.outputs.len() as u64);
        for output in &op.outputs {
            self.varint(output.layout.0).byte(output.flags.bits());
        }
        self.time(op.start).varint(op.duration_ns).end(fields_at);
    }

    /// Appends an [`InnerOp`].
    pub fn push_inner_op(&mut self, op: &InnerOp) {
        let fields_at = self.begin(InnerOp::CODE);
        self.varint(op.name.0).varint(op.thread.0).varint(op.depth);
        self.time(op.start).varint(op.duration_ns).end(fields_at);
    }

    /// Appends a [`Range`].
    pub fn push_range(&mut self, range: &Range) {
        let fields_at = self.begin(Range::CODE);
        self.varint(range.name.0).varint(range.thread.0).byte(range.kind);
        self.time(range.start).varint(range.duration_ns).end(fields_at);
    }

    /// Appends an [`Alloc`].
    pub fn push_alloc(&mut self, &Alloc { thread, block, bytes, from, time }: &Alloc) {
        self.push_block(Alloc::CODE, thread, (block, bytes, from), time);
    }

    /// Appends a [`Free`].
    pub fn push_free(&mut self, &Free { thread, block, bytes, to, time }: &Free) {
        self.push_block(Free::CODE, thread, (block, bytes, to), time);
    }

    /// Appends [`Scalars`].
    pub fn push_scalars(&mut self, thread: ThreadId, values: &[(u8, Scalar)]) {
        let fields_at = self.begin(Scalars::CODE);
        self.varint(thread.0).varint(values.len() as u64);
        for &(position, value) in values {
            self.byte(position);
            match value {
                Scalar::Bool(flag) => _ = self.byte(0).byte(flag),
                Scalar::Int(number) => _ = self.byte(1).varint(zigzag(&mut 0, number as u64)),
                Scalar::Float(number) => self.byte(2).bytes.extend(number.to_le_bytes()),
            }
        }
        self.end(fields_at);
    }

    fn push_block(&mut self, code: u8, thread: ThreadId, block: (u64, u64, Heap), time: Timestamp) {
        let (fields_at, (number, bytes, heap)) = (self.begin(code), block);
        let delta = zigzag(&mut self.cursor.block, number);
        self.varint(thread.0).varint(delta).varint(bytes).byte(heap).time(time).end(fields_at);
    }

    #[inline(always)]
    fn time(&mut self, time: Timestamp) -> &mut Self {
        let delta = zigzag(&mut self.cursor.time, time.0);
        self.varint(delta)
    }

    #[inline(always)]
    fn optional(&mut self, number: Option<impl Into<u64>>) -> &mut Self {
        match number {
            Some(number) => self.byte(1).varint(number),
            None => self.byte(0),
        }
    }

    #[inline(always)]
    fn varint(&mut self, number: impl Into<u64>) -> &mut Self {
        let mut rest = number.into();
        while rest >= 0x80 {
            self.bytes.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        self.byte(rest as u8)
    }

    #[inline(always)]
    fn byte(&mut self, byte: impl Into<u8>) -> &mut Self {
        self.bytes.push(byte.into());
        self
    }
}

/// The zigzag-coded delta of `number` from `last`, which it replaces.
#[inline(always)]
fn zigzag(last: &mut u64, number: u64) -> u64 {
    let difference = number.wrapping_sub(std::mem::replace(last, number)) as i64;
    ((difference << 1) ^ (difference >> 63)) as u64
}
