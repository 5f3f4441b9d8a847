//! The `tracing` events through which a runtime talks to dltop's layer.
//!
//! `docs/runtime-events.md` lists the fields of each.

use crate::{Record, TensorFlags};

/// The target of the event for an op that ended.
pub const OP: &str = "dltop::op";
/// The target of the event for a result that the operation cache returned.
pub const HIT: &str = "dltop::hit";
/// The target of the event for a result that the operation cache did not have.
pub const MISS: &str = "dltop::miss";
/// The target of the event for an op that an earlier one had computed, cached or not.
pub const REDUNDANT: &str = "dltop::redundant";
/// The target of the event for memory allocated from the system.
pub const ALLOC: &str = "dltop::alloc";
/// The target of the event for memory reused from the pool.
pub const REUSE: &str = "dltop::reuse";
/// The target of the event for memory that was freed.
pub const FREE: &str = "dltop::free";
/// The target of the event for a step that ended.
pub const STEP: &str = "dltop::step";
/// The target of the event for a number that the program reports.
pub const METRIC: &str = "dltop::metric";
/// The target of the event for a pass that computed deferred ops.
pub const PASS: &str = "dltop::pass";
/// The target of the event for a plan that an op needed.
pub const PLAN: &str = "dltop::plan";
/// The target of the event for a file or a resource that was loaded, or shared instead.
pub const LOAD: &str = "dltop::load";
/// The target of the event for the first use of a resource that was preloaded.
pub const FIRST_USE: &str = "dltop::first_use";
/// The target of the event for the wait for a batch.
pub const WAIT: &str = "dltop::wait";
/// The target of the event for values that were read from a tensor outside any op.
pub const READ: &str = "dltop::read";
/// The target of the event for an optimisation that was switched.
pub const SWITCH: &str = "dltop::switch";
/// The target of the event for work that was submitted to a GPU.
pub const LAUNCH: &str = "dltop::launch";
/// The target of the event for work that a GPU has run.
pub const KERNEL: &str = "dltop::kernel";
/// The target of the event for a wait for a GPU.
pub const SYNC: &str = "dltop::sync";
/// The target of the event for a loss, an update, or the statistics of a layer.
pub const TRAINING: &str = "dltop::training";

/// This environment variable is set in a worker process of a data loader.
pub const WORKER_VARIABLE: &str = "DLTOP_WORKER";

/// A record as the `record` field carries it. The layer fills in its names, its stack and its op.
pub fn pack(record: &Record) -> Vec<u8> {
    let mut bytes = vec![record.code()];
    record.write_fields(&mut bytes);
    bytes
}

/// The reverse of [`pack`].
pub fn unpack(bytes: &[u8]) -> Option<Record> {
    let (mut found, (&code, fields)) = (None, bytes.split_first()?);
    Record::read_fields(code, fields, |record| found = Some(record.clone())).ok()?;
    found
}

/// An op's part in a pass, as the `ops` field carries it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    /// The op's serial number.
    pub serial: u64,
    /// Its estimated cost, by which the pass's time is divided.
    pub cost: u8,
}

impl Share {
    /// Appends this share to a field's bytes.
    pub fn encode(&self, field: &mut Vec<u8>) {
        field.extend(self.serial.to_le_bytes());
        field.push(self.cost);
    }

    /// The shares in a field's bytes.
    pub fn decode(field: &[u8]) -> impl Iterator<Item = Self> + Clone {
        let entries = field.as_chunks::<9>().0.iter();
        entries.map(|&[serial @ .., cost]| Self { serial: u64::from_le_bytes(serial), cost })
    }
}

/// A tensor that an op read or made, as the `inputs` and `outputs` fields carry it.
///
/// Its bytes never leave the process, so they are laid out to be written and read quickly.
#[derive(Clone, Debug, PartialEq)]
pub struct Operand<K> {
    /// The serial number of the call that made or last wrote its memory.
    pub origin: u64,
    /// Which of that call's results it is.
    pub output: u8,
    /// The [`Identity`](crate::Identity) of the value in that memory.
    pub value: u128,
    /// The offset of its first element in its memory.
    pub offset: u64,
    /// How the op uses it.
    pub flags: TensorFlags,
    /// A [`Kind`] when encoding. After decoding, the kind's raw bytes, which serve as a key.
    pub kind: K,
}

/// A tensor's element type, device and layout.
#[derive(Clone, Debug, PartialEq)]
pub struct Kind<'a, Axes> {
    /// The element type: `f32`.
    pub dtype: &'a str,
    /// The size of one element.
    pub element_bytes: u8,
    /// The device: `cpu`.
    pub device: &'a str,
    /// The length of each axis.
    pub shape: Axes,
    /// The stride of each axis, in elements.
    pub strides: Axes,
}

const WORD: usize = size_of::<usize>();

impl Operand<Kind<'_, &[usize]>> {
    /// Appends this operand to a field's bytes.
    #[inline]
    pub fn encode(&self, field: &mut Vec<u8>) {
        let Kind { dtype, element_bytes, device, shape, strides } = self.kind;
        let kind_bytes = 3 + dtype.len() + device.len() + 2 * WORD * shape.len();
        field.extend_from_slice(&self.origin.to_ne_bytes());
        field.extend_from_slice(&self.offset.to_ne_bytes());
        field.extend_from_slice(&self.value.to_ne_bytes());
        field.extend_from_slice(&(kind_bytes as u32).to_ne_bytes());
        let names = [dtype.len() as u8, device.len() as u8];
        field.extend([self.output, self.flags.bits(), element_bytes, names[0], names[1]]);
        dtype.bytes().chain(device.bytes()).for_each(|byte| field.push(byte));
        for (length, stride) in shape.iter().zip(strides) {
            field.extend_from_slice(&length.to_ne_bytes());
            field.extend_from_slice(&stride.to_ne_bytes());
        }
    }
}

impl<'a> Operand<&'a [u8]> {
    /// The operands in a field's bytes, up to the first that is malformed.
    pub fn decode(mut field: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let (origin, offset) = (take(&mut field)?, take(&mut field)?);
            let (value, kind_bytes) = (take(&mut field)?, take(&mut field)?);
            let [output, flags] = take(&mut field)?;
            Some(Self {
                origin: u64::from_ne_bytes(origin),
                output,
                value: u128::from_ne_bytes(value),
                offset: u64::from_ne_bytes(offset),
                flags: TensorFlags::from_bits_retain(flags),
                kind: field.split_off(..u32::from_ne_bytes(kind_bytes) as usize)?,
            })
        })
    }
}

impl<'a> Kind<'a, Vec<usize>> {
    /// Decodes the `kind` bytes of a decoded [`Operand`].
    pub fn decode(mut bytes: &'a [u8]) -> Option<Self> {
        let [element_bytes, dtype, device] = take(&mut bytes)?;
        let mut text = |length: u8| str::from_utf8(bytes.split_off(..length.into())?).ok();
        let (dtype, device) = (text(dtype)?, text(device)?);
        let axes = bytes.as_chunks::<WORD>().0.as_chunks::<2>().0.iter();
        let (shape, strides) = axes.map(|axis| axis.map(usize::from_ne_bytes).into()).unzip();
        Some(Self { dtype, element_bytes, device, shape, strides })
    }
}

#[inline]
fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (first, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*first)
}
