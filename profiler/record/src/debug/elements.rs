//! Reads a tensor's elements from its bytes, whatever its type and its strides.

use dltop_trace::debug::Number;
use dltop_trace::debug::inspection::View;
use smallvec::SmallVec;

/// Elements that lie apart are gathered into blocks of about this size.
const GATHERED_BYTES: usize = 16 << 10;

/// A type of element that can be read. The integers have their size in bytes.
#[derive(Clone, Copy, PartialEq)]
#[allow(missing_docs, reason = "the names are those of the types")]
pub enum Type {
    F16,
    Bf16,
    F32,
    F64,
    Signed(usize),
    Unsigned(usize),
    Bool,
}

impl Type {
    /// The type of this name in traces: `f32`.
    pub fn named(dtype: &str) -> Option<Self> {
        Some(match dtype {
            "f32" => Self::F32,
            "f16" => Self::F16,
            "bf16" => Self::Bf16,
            "f64" => Self::F64,
            "i64" => Self::Signed(8),
            "i32" => Self::Signed(4),
            "i16" => Self::Signed(2),
            "i8" => Self::Signed(1),
            "u64" => Self::Unsigned(8),
            "u32" => Self::Unsigned(4),
            "u16" => Self::Unsigned(2),
            "u8" => Self::Unsigned(1),
            "bool" => Self::Bool,
            _ => return None,
        })
    }

    pub(super) fn size(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
            Self::Signed(size) | Self::Unsigned(size) => size,
            Self::Bool => 1,
        }
    }

    /// Whether it is a floating-point type.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }

    /// The element that `bytes` starts with.
    pub(super) fn number(self, bytes: &[u8]) -> Number {
        let mut word = [0; 8];
        word[..self.size()].copy_from_slice(&bytes[..self.size()]);
        let [a, b, c, d, ..] = word;
        match self {
            Self::F16 => Number::Float(from_f16([a, b]).into()),
            Self::Bf16 => Number::Float(from_bf16([a, b]).into()),
            Self::F32 => Number::Float(f32::from_le_bytes([a, b, c, d]).into()),
            Self::F64 => Number::Float(f64::from_le_bytes(word)),
            Self::Signed(size) => {
                let unused = 64 - 8 * size;
                Number::Int(i64::from_le_bytes(word) << unused >> unused)
            }
            Self::Unsigned(_) => {
                let number = u64::from_le_bytes(word);
                number.try_into().map_or(Number::Float(number as f64), Number::Int)
            }
            Self::Bool => Number::Bool(a != 0),
        }
    }

    /// Appends each element of `bytes` in single precision.
    pub fn extend(self, values: &mut Vec<f32>, bytes: &[u8]) {
        match self {
            Self::F32 => {
                values.extend(bytes.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it)));
            }
            Self::F16 => values.extend(bytes.as_chunks().0.iter().map(|&it| from_f16(it))),
            Self::Bf16 => values.extend(bytes.as_chunks().0.iter().map(|&it| from_bf16(it))),
            _ => values.extend(bytes.chunks_exact(self.size()).map(|it| self.real(it) as f32)),
        }
    }

    /// The element that `bytes` starts with, as a real number.
    pub fn real(self, bytes: &[u8]) -> f64 {
        match self.number(bytes) {
            Number::Float(number) => number,
            Number::Int(number) => number as f64,
            Number::Bool(flag) => flag.into(),
        }
    }
}

/// Written with no branch, so that a loop over it is vectorised, as one over `half`'s is not.
#[inline(always)]
pub(super) fn from_f16(bytes: [u8; 2]) -> f32 {
    let bits = u32::from(u16::from_le_bytes(bytes));
    let (sign, magnitude) = ((bits & 0x8000) << 16, bits & 0x7fff);
    let subnormal = (magnitude as i32 as f32 / 16_777_216.0).to_bits();
    let bias = if magnitude >= 0x7c00 { 0x7000_0000 } else { 0x3800_0000 };
    f32::from_bits(sign | if magnitude < 0x400 { subnormal } else { (magnitude << 13) + bias })
}

#[inline(always)]
pub(super) fn from_bf16(bytes: [u8; 2]) -> f32 {
    f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16)
}

/// A tensor whose every element lies within its bytes.
pub(super) struct Elements<'a> {
    pub kind: Type,
    /// The length of each axis, and its stride in bytes.
    axes: SmallVec<[(usize, usize); 5]>,
    bytes: &'a [u8],
}

impl<'a> Elements<'a> {
    pub fn new(view: &View<'_>, bytes: &'a [u8]) -> Result<Self, &'static str> {
        let kind = Type::named(view.dtype).ok_or("dltop does not read this type of element")?;
        let checked = || {
            let (mut axes, mut reach) = (SmallVec::new(), kind.size());
            for (&length, &stride) in view.shape.iter().zip(&view.strides) {
                let length = usize::try_from(length).ok()?;
                let stride = if length > 1 { usize::try_from(stride).ok()? } else { 0 };
                let stride = stride.checked_mul(kind.size())?;
                reach = reach.checked_add(length.saturating_sub(1).checked_mul(stride)?)?;
                axes.push((length, stride));
            }
            (reach <= bytes.len() || view.shape.contains(&0)).then_some(Self { kind, axes, bytes })
        };
        checked().ok_or("it reaches outside its memory")
    }

    pub fn count(&self) -> u64 {
        self.axes.iter().fold(1, |count, &(length, _)| count.saturating_mul(length as u64))
    }

    /// The bytes of an element, by its place in row-major order.
    pub fn at(&self, place: u64) -> &'a [u8] {
        &self.bytes[offset(&self.axes, place as usize)..][..self.kind.size()]
    }

    /// Visits the elements in blocks, in any order. An axis that only repeats them is skipped,
    /// so it returns how many times each counts.
    pub fn for_each_block(&self, mut visit: impl FnMut(&[u8])) -> u64 {
        if self.count() == 0 {
            return 1;
        }
        let mut axes = self.axes.clone();
        axes.retain(|(_, stride)| *stride > 0);
        let repeats = self.count() / axes.iter().map(|axis| axis.0 as u64).product::<u64>();
        axes.sort_unstable_by_key(|&(_, stride)| usize::MAX - stride);
        let mut run = self.kind.size();
        while let Some(&(length, _)) = axes.last().filter(|(_, stride)| *stride == run) {
            run *= length;
            axes.pop();
        }
        let mut gathered = Vec::new();
        for place in 0..axes.iter().map(|(length, _)| length).product() {
            let bytes = &self.bytes[offset(&axes, place)..][..run];
            if axes.is_empty() || run >= GATHERED_BYTES {
                visit(bytes);
                continue;
            }
            gathered.extend_from_slice(bytes);
            if gathered.len() >= GATHERED_BYTES {
                visit(&gathered);
                gathered.clear();
            }
        }
        if !gathered.is_empty() {
            visit(&gathered);
        }
        repeats
    }
}

/// The first element of a tensor, if it has one of a type that can be read.
pub fn first_element(view: &View<'_>, bytes: &[u8]) -> Option<Number> {
    let elements = Elements::new(view, bytes).ok().filter(|elements| elements.count() > 0)?;
    Some(elements.kind.number(elements.at(0)))
}

fn offset(axes: &[(usize, usize)], mut place: usize) -> usize {
    let along = |&(length, stride): &(usize, usize)| {
        let index = place % length;
        place /= length;
        index * stride
    };
    axes.iter().rev().map(along).sum()
}
