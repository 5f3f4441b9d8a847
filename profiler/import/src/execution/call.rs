//! The arguments and results of one node.

use dltop_trace::{Identity, IdentityHasher};

use super::schema::{bit, split_list};
use crate::json::token::{items, unsigned};
use crate::texts::LocalInterner;

/// Lists of lists of tensors are the deepest that ops take.
const MAX_LIST_DEPTH: usize = 3;

/// Values, shapes, types and strides: a list each, with an item for each argument.
pub(super) type Lists<'a> = [&'a [u8]; 4];
/// A tensor's shape, type, strides and device.
pub(super) type RawLayout<'a> = [&'a [u8]; 4];

#[derive(Clone, Copy)]
pub(super) struct Tensor {
    /// Both ids stand for addresses, and so are reused.
    pub id: u64,
    pub storage: u64,
    pub offset: u64,
    pub layout: u32,
    /// The position of the argument that is, or contains, this tensor.
    pub position: u8,
    pub is_float: bool,
    /// It may be a Python number that torch has wrapped, whose value the trace leaves out.
    pub may_be_wrapped_number: bool,
    pub is_written: bool,
}

pub(super) struct Call {
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
    /// A hash of all the arguments that are not tensors.
    pub constants: Identity,
    /// Bit masks of the arguments that are zero or false, and of those that the file has rounded.
    pub zeros: u64,
    pub rounded: u64,
    /// Whether its result may differ from that of a call that looks the same.
    pub varies: bool,
}

impl Call {
    pub fn read<'a>(
        inputs: Lists<'a>,
        outputs: Lists<'a>,
        layouts: &mut LocalInterner<RawLayout<'a>>,
    ) -> Self {
        let inputs = Reader::read(inputs, layouts);
        let outputs = Reader::read(outputs, layouts);
        Self {
            constants: inputs.constants.finish(),
            varies: inputs.is_unclear || outputs.is_unclear,
            zeros: inputs.zeros,
            rounded: inputs.rounded,
            inputs: inputs.tensors,
            outputs: outputs.tensors,
        }
    }
}

struct Reader {
    tensors: Vec<Tensor>,
    constants: IdentityHasher,
    zeros: u64,
    rounded: u64,
    is_unclear: bool,
}

impl Reader {
    fn read<'a>(lists: Lists<'a>, layouts: &mut LocalInterner<RawLayout<'a>>) -> Self {
        let mut reader = Self {
            tensors: Vec::new(),
            constants: IdentityHasher::new(""),
            zeros: 0,
            rounded: 0,
            is_unclear: false,
        };
        let lists = lists.map(items);
        reader.is_unclear = lists[0].len() != lists[2].len();
        for position in 0..lists[0].len() {
            reader.argument(nth(&lists, position), position, 0, layouts);
        }
        reader.tensors.shrink_to_fit();
        reader
    }

    fn argument<'a>(
        &mut self,
        [value, shape, kind, strides]: Lists<'a>,
        position: usize,
        depth: usize,
        layouts: &mut LocalInterner<RawLayout<'a>>,
    ) {
        if let Some(dtype) = kind.strip_prefix(b"Tensor(").and_then(|rest| rest.strip_suffix(b")"))
        {
            let parts = items(value);
            let [id, storage, offset, elements, size] =
                [0, 1, 2, 3, 4].map(|at| parts.get(at).copied().and_then(unsigned).unwrap_or(0));
            let device = parts.get(5).copied().unwrap_or_default();
            // An undefined or empty tensor is a constant. One with no storage cannot be followed.
            self.constants.text(if storage == 0 { shape } else { b"tensor" });
            // A sparse one is written with no elements, whatever its shape.
            let is_constant = dtype.starts_with(b"nullptr") || items(shape).contains(&&b"0"[..]);
            self.is_unclear |= storage == 0 && (elements > 0 || parts.len() < 6 || !is_constant);
            let is_integer = [&b"int"[..], b"long", b"short", b"char", b"bool"]
                .iter()
                .any(|word| dtype.windows(word.len()).any(|part| part == *word));
            if storage == 0 {
                return;
            }
            self.tensors.push(Tensor {
                id,
                storage,
                offset,
                layout: layouts.number([shape, dtype, strides, device]),
                position: position.min(63) as u8,
                is_float: !is_integer,
                may_be_wrapped_number: device == b"cpu"
                    && (size >= 8 || dtype == b"bool")
                    && !shape.iter().any(u8::is_ascii_digit),
                is_written: false,
            });
        } else if memchr::memmem::find(kind, b"Tensor(").is_some() {
            let inner = str::from_utf8(kind).ok().and_then(|kind| kind.split_once('['));
            let kinds = split_list(inner.unwrap_or_default().1).into_iter().map(str::as_bytes);
            let lists = [items(value), items(shape), kinds.collect(), items(strides)];
            self.is_unclear |= lists[0].len() != lists[2].len() || depth == MAX_LIST_DEPTH;
            self.constants.list(lists[0].len());
            if depth >= MAX_LIST_DEPTH {
                return;
            }
            for index in 0..lists[0].len() {
                self.argument(nth(&lists, index), position, depth + 1, layouts);
            }
        } else {
            self.constants.text(kind).text(value);
            let is_zero = value == b"false"
                || !value.is_empty() && value.iter().all(|byte| b"-0.".contains(byte));
            self.zeros |= if is_zero { bit(position) } else { 0 };
            self.rounded |= if may_be_rounded(kind, value) { bit(position) } else { 0 };
            // Of a generator, a storage or an object, only the type is written.
            self.is_unclear |= value.starts_with(b"<") && value != b"<None>";
        }
    }
}

/// Floats are written with six decimals. Only from 16 up does that tell one `f32` from the next.
fn may_be_rounded(kind: &[u8], value: &[u8]) -> bool {
    let is_imprecise = |number: &[u8]| {
        let number = str::from_utf8(number).ok().and_then(|text| text.parse::<f64>().ok());
        number.is_some_and(|number| number.abs() < 16.0)
    };
    memchr::memmem::find(kind, b"Double").is_some()
        && (kind.starts_with(b"Complex")
            || is_imprecise(value)
            || items(value).into_iter().any(is_imprecise))
}

fn nth<'a>(lists: &[Vec<&'a [u8]>; 4], index: usize) -> Lists<'a> {
    lists.each_ref().map(|list| list.get(index).copied().unwrap_or_default())
}
