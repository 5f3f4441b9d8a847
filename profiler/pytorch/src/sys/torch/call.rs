//! Reads a `RecordFunction` and the `IValue`s in it.

use std::cell::Cell;
use std::ffi::CStr;
use std::slice;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use dltop_pytorch_core::{AutogradNode, Constant, Device, WeakHandle};
use dltop_trace::Scalar;

use super::{Storage, Tensor, Torch, WeakStorage};
use crate::sys::peek::{self, Direct, Memory};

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
pub struct Call<'a, const IS_ENDING: bool> {
    torch: &'static Torch,
    record: usize,
    memory: Direct<'a>,
}

/// Only this has the arguments: torch destroys its copies of them before the kernel runs.
pub type Starting<'a> = Call<'a, false>;
/// Only this has the results.
pub type Ending<'a> = Call<'a, true>;

/// An argument or a result.
pub enum Value<'a> {
    Tensor(Tensor<'a>),
    List(Values<'a>),
    Constant(Constant<'a>),
}

#[derive(Clone)]
pub struct Values<'a> {
    torch: &'static Torch,
    memory: Direct<'a>,
    addresses: std::ops::Range<usize>,
}

/// The storage of an op's tensor, which can be read again as that op ends, and at no other time.
pub struct Operand {
    storage: WeakStorage,
    device: Device,
    call: u64,
}

/// The name of the op that one thread is in, which any other may read.
#[derive(Default)]
pub struct OpenName(AtomicUsize);

impl OpenName {
    #[inline]
    pub fn set(&self, call: &Starting<'_>) {
        self.0.store(call.name().as_ptr().addr(), Relaxed);
    }

    #[inline]
    pub fn clear(&self) {
        self.0.store(0, Relaxed);
    }

    /// The op may end meanwhile, so the name is read through the kernel.
    pub fn get(&self) -> Option<String> {
        let (address, mut text) = (self.0.load(Relaxed), [0; 128]);
        (address != 0 && peek::copy(address, &mut text)).then_some(())?;
        Some(CStr::from_bytes_until_nul(&text).ok()?.to_str().ok()?.to_owned())
    }
}

/// Numbers the calls that have made operands, from 1. A record's address would not do: it is reused.
static CALLS_WITH_OPERANDS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// The record and the number of this thread's last such call, until it has ended.
    static WITH_OPERANDS: Cell<Option<(usize, u64)>> = const { Cell::new(None) };
}

impl<'a, const IS_ENDING: bool> Call<'a, IS_ENDING> {
    /// # Safety
    ///
    /// `record` must be a `RecordFunction` whose callbacks run on this thread for all of `'a`: those
    /// of its end if `IS_ENDING`, and otherwise those of its start.
    pub(super) unsafe fn new(torch: &'static Torch, record: usize) -> Self {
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
            string_parts(&self.memory, schema + string_size(old_strings), old_strings);
        // SAFETY: calibration read a known overload this way, and a schema outlives its calls.
        unsafe { slice::from_raw_parts(start as *const u8, length) }
    }

    /// For a backward node, what `Functions::next_node` returned just before the node was made.
    pub fn node(&self) -> AutogradNode {
        let Layout { inputs, outputs, .. } = self.torch.calls;
        let word = |offset| self.memory.word(self.record + offset) as u64;
        AutogradNode { sequence: word(inputs - 8), thread: word(outputs + 24) }
    }

    /// Remembers the storage of one of its tensors, without keeping the memory alive.
    pub fn operand(&self, storage: Storage<'a>) -> Operand {
        let call = self.number().unwrap_or_else(|| CALLS_WITH_OPERANDS.fetch_add(1, Relaxed) + 1);
        WITH_OPERANDS.set(Some((self.record, call)));
        Operand { storage: storage.downgrade(), device: storage.device, call }
    }

    fn number(&self) -> Option<u64> {
        WITH_OPERANDS.get().filter(|&(record, _)| record == self.record).map(|(_, number)| number)
    }

    fn values(&self, start: usize, end: usize) -> Values<'a> {
        Values { torch: self.torch, memory: self.memory, addresses: start..end }
    }
}

impl<'a> Starting<'a> {
    pub fn inputs(&self) -> Values<'a> {
        let array = self.record + self.torch.calls.inputs;
        let start = self.memory.word(array);
        self.values(start, start + self.memory.word(array + 8) * VALUE)
    }

    /// Whether the argument at `position` is zero or false.
    pub fn is_zero(&self, position: usize) -> bool {
        use Scalar::{Bool, Float, Int};
        let value = self.inputs().nth(position);
        matches!(value, Some(Value::Constant(Constant::Scalar(Bool(false) | Int(0) | Float(0.0)))))
    }
}

impl<'a> Ending<'a> {
    /// There are none if the op raised an error.
    pub fn outputs(&self) -> Values<'a> {
        let vector = self.record + self.torch.calls.outputs;
        self.values(self.memory.word(vector), self.memory.word(vector + 8))
    }

    /// An operand of this call, unless the op has freed it. The op's caller holds one that is left.
    pub fn storage<'b>(&'b self, operand: &'b Operand) -> Option<Storage<'b>> {
        let Operand { storage, device, call } = operand;
        let (layout, address) = (&self.torch.storages, storage.address());
        (self.number() == Some(*call) && !storage.is_dead()).then_some(Storage {
            layout,
            memory: self.memory,
            address,
            device: *device,
        })
    }

    pub(super) fn forget_operands(&self) {
        if CALLS_WITH_OPERANDS.load(Relaxed) > 0 && self.number().is_some() {
            WITH_OPERANDS.set(None);
        }
    }
}

impl Operand {
    pub fn storage_address(&self) -> usize {
        self.storage.address()
    }

    pub fn into_weak(self) -> WeakStorage {
        self.storage
    }
}

impl<'a> Iterator for Values<'a> {
    type Item = Value<'a>;

    #[inline]
    fn next(&mut self) -> Option<Value<'a>> {
        if self.addresses.is_empty() {
            return None;
        }
        let address = self.addresses.start;
        self.addresses.start += VALUE;
        let (memory, tags) = (self.memory, &self.torch.calls.tags);
        let payload = memory.word(address);
        Some(Value::Constant(match memory.half_word(address + TAG) {
            // SAFETY: the value keeps its tensor alive.
            tag if tag == tags.tensor => match unsafe { Tensor::new(self.torch, payload) } {
                Some(tensor) => return Some(Value::Tensor(tensor)),
                None => Constant::None,
            },
            tag if tag == tags.int => Constant::Scalar(Scalar::Int(payload as i64)),
            tag if tag == tags.none => Constant::None,
            tag if tag == tags.bool => Constant::Scalar(Scalar::Bool(payload as u8 != 0)),
            tag if tag == tags.float => {
                Constant::Scalar(Scalar::Float(f64::from_bits(payload as u64)))
            }
            tag if tag == tags.device => {
                Constant::Device(Device { kind: payload as u8, index: (payload >> 8) as i8 })
            }
            tag if tag == tags.list => {
                let addresses =
                    memory.word(payload + CONTENTS)..memory.word(payload + CONTENTS + 8);
                return Some(Value::List(Self { addresses, ..*self }));
            }
            tag if tag == tags.text => {
                let (start, length) =
                    string_parts(&memory, payload + CONTENTS, self.torch.calls.old_strings);
                // SAFETY: calibration read a known string this way, and the value keeps it alive.
                Constant::Text(unsafe { slice::from_raw_parts(start as *const u8, length) })
            }
            _ => Constant::Other,
        }))
    }

    fn nth(&mut self, skipped: usize) -> Option<Value<'a>> {
        self.addresses.start += skipped.min(self.len()) * VALUE;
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
            Self::Constant(_) => {}
        }
    }
}

/// The start and length of a `std::string`. Wheels before 2.7 use the old one, which is a pointer
/// alone and keeps its length ahead of its characters.
pub(super) fn string_parts(memory: &impl Memory, string: usize, old: bool) -> (usize, usize) {
    let start = memory.word(string);
    (start, memory.word(if old { start.wrapping_sub(24) } else { string.wrapping_add(8) }))
}

pub(super) fn string_size(old: bool) -> usize {
    if old { 8 } else { 32 }
}
