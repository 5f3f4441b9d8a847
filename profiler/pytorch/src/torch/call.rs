//! Reads a `RecordFunction` and the `IValue`s in it.

use std::ffi::CStr;
use std::slice;

use super::{Tensor, Torch};
use crate::peek::{Direct, Memory};

/// The size of an `IValue`: a payload, then a tag.
pub(super) const VALUE: usize = 16;
pub(super) const TAG: usize = 8;
/// Where a list's vector and a string's `std::string` start, after the reference counts.
pub(super) const CONTENTS: usize = 16;

/// `at::RecordScope`.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// Ops, and some of torch's own ranges.
    Function = 0,
    BackwardNode = 1,
    User = 7,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Layout {
    /// Of a pointer to the schema, which starts with two strings: the name and the overload.
    pub schema: usize,
    /// Of an `ArrayRef`. The node's sequence number is the word before it.
    pub inputs: usize,
    /// Of a `std::vector`. The forward thread's number is the word after it.
    pub outputs: usize,
    pub tags: Tags,
    pub old_strings: bool,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Tags {
    pub none: u32,
    pub tensor: u32,
    pub float: u32,
    pub int: u32,
    pub bool: u32,
    pub text: u32,
    pub list: u32,
    pub device: u32,
}

/// An op or a range, during one of its callbacks.
pub struct Call<'a> {
    torch: &'a Torch,
    record: usize,
    memory: Direct,
}

/// An argument or a result.
pub enum Value<'a> {
    None,
    Tensor(Tensor<'a>),
    Float(f64),
    Int(i64),
    Bool(bool),
    Text(&'a [u8]),
    List(Values<'a>),
    Device(u16),
    /// A generator, a stream, an object: something whose equality cannot be told.
    Other,
}

#[derive(Clone)]
pub struct Values<'a> {
    torch: &'a Torch,
    memory: Direct,
    addresses: std::ops::Range<usize>,
}

impl<'a> Call<'a> {
    /// # Safety
    ///
    /// `record` must be a `RecordFunction` whose callbacks run on this thread for all of `'a`.
    /// [`Call::inputs`] may be used only as it starts, and [`Call::outputs`] only as it ends.
    pub unsafe fn new(torch: &'a Torch, record: usize) -> Self {
        // SAFETY: only calibrated offsets are read, from the record and from what it keeps alive.
        Self { torch, record, memory: unsafe { Direct::new() } }
    }

    /// Tells it from the others that are open.
    pub fn address(&self) -> usize {
        self.record
    }

    pub fn name(&self) -> &'a [u8] {
        // SAFETY: the record is alive, and its name is a C string that lives as long.
        unsafe { CStr::from_ptr((self.torch.functions.name)(self.record)) }.to_bytes()
    }

    /// The address of its schema, if it [has one](Call::has_schema).
    pub fn schema(&self) -> usize {
        self.memory.word(self.record + self.torch.calls.schema)
    }

    /// A record with no schema holds its name in that place.
    pub fn has_schema(&self) -> bool {
        // SAFETY: the record is alive.
        self.schema() != unsafe { (self.torch.functions.name)(self.record) }.addr()
    }

    /// Older versions export no getter for this, so it is read from the op's schema.
    pub fn overload(&self) -> &'a [u8] {
        if !self.has_schema() {
            return b"";
        }
        let (schema, old_strings) = (self.schema(), self.torch.calls.old_strings);
        let (start, length) =
            text_extent(&self.memory, schema + string_size(old_strings), old_strings);
        // SAFETY: calibration read a known overload this way, and a schema outlives its calls.
        unsafe { slice::from_raw_parts(start as *const u8, length) }
    }

    pub fn inputs(&self) -> Values<'a> {
        let array = self.record + self.torch.calls.inputs;
        let start = self.memory.word(array);
        self.values(start, start + self.memory.word(array + 8) * VALUE)
    }

    /// There are none if the op raised an error.
    pub fn outputs(&self) -> Values<'a> {
        let vector = self.record + self.torch.calls.outputs;
        self.values(self.memory.word(vector), self.memory.word(vector + 8))
    }

    /// For a backward node, what [`Functions::next_node`] gave just before it was made.
    ///
    /// [`Functions::next_node`]: super::symbols::Functions::next_node
    pub fn node(&self) -> (u64, u64) {
        let Layout { inputs, outputs, .. } = self.torch.calls;
        let word = |offset| self.memory.word(self.record + offset) as u64;
        (word(inputs - 8), word(outputs + 24))
    }

    fn values(&self, start: usize, end: usize) -> Values<'a> {
        Values { torch: self.torch, memory: self.memory, addresses: start..end }
    }
}

impl<'a> Iterator for Values<'a> {
    type Item = Value<'a>;

    fn next(&mut self) -> Option<Value<'a>> {
        let address = Some(self.addresses.start).filter(|_| !self.addresses.is_empty())?;
        self.addresses.start += VALUE;
        let (memory, tags) = (self.memory, &self.torch.calls.tags);
        let payload = memory.word(address);
        Some(match memory.half_word(address + TAG) {
            tag if tag == tags.tensor => {
                Tensor::new(self.torch, memory, payload).map_or(Value::None, Value::Tensor)
            }
            tag if tag == tags.int => Value::Int(payload as i64),
            tag if tag == tags.none => Value::None,
            tag if tag == tags.bool => Value::Bool(payload as u8 != 0),
            tag if tag == tags.float => Value::Float(f64::from_bits(payload as u64)),
            tag if tag == tags.device => Value::Device(payload as u16),
            tag if tag == tags.list => {
                let addresses =
                    memory.word(payload + CONTENTS)..memory.word(payload + CONTENTS + 8);
                Value::List(Self { addresses, ..*self })
            }
            tag if tag == tags.text => {
                let (start, length) =
                    text_extent(&memory, payload + CONTENTS, self.torch.calls.old_strings);
                // SAFETY: calibration read a known string this way, and the value keeps it alive.
                Value::Text(unsafe { slice::from_raw_parts(start as *const u8, length) })
            }
            _ => Value::Other,
        })
    }

    fn nth(&mut self, skipped: usize) -> Option<Value<'a>> {
        self.addresses.start += skipped * VALUE;
        self.next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.addresses.len() / VALUE, Some(self.addresses.len() / VALUE))
    }
}

impl ExactSizeIterator for Values<'_> {}

impl<'a> Value<'a> {
    /// Visits it if it is a tensor, or the tensors in it if it is a list.
    pub fn for_each_tensor(self, visit: &mut impl FnMut(Tensor<'a>)) {
        match self {
            Self::Tensor(tensor) => visit(tensor),
            Self::List(values) => values.for_each(|value| value.for_each_tensor(visit)),
            _ => {}
        }
    }

    pub fn is_zero(&self) -> bool {
        matches!(self, Self::Bool(false) | Self::Int(0) | Self::Float(0.0))
    }
}

/// The start and length of a `std::string`. Wheels before 2.7 use the old one, which is a pointer
/// alone and keeps its length ahead of its characters.
pub(super) fn text_extent(memory: &impl Memory, string: usize, old: bool) -> (usize, usize) {
    let start = memory.word(string);
    (start, memory.word(if old { start.wrapping_sub(24) } else { string.wrapping_add(8) }))
}

pub(super) fn string_size(old: bool) -> usize {
    if old { 8 } else { 32 }
}
