//! What each op does to its arguments, as `python/_dltop/schemas.py` describes it.

use dltop_trace::{OpFlags, TensorFlags};
use serde::Deserialize;

use crate::content::PaddingSign;

/// How an op's results relate to its inputs.
#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// It computes them.
    #[default]
    Ordinary,
    /// Its result is whatever was in the memory.
    Uninitialised,
    /// Its result has its one input's values, if it has that input's type and shape.
    Copy,
    /// It hands its input to code outside torch.
    Export,
    /// Its result is always a view of its first argument.
    View,
    /// Its result is a new tensor on a storage that is none of its arguments'.
    #[serde(skip)]
    Wrap,
    /// Its input has been filled with the program's own data.
    Import,
    /// Not built in: it may write any argument, and read anything.
    Unknown,
}

/// What an op does with numbers, where that shows what a program is doing.
#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Arithmetic {
    /// It is how a layer applies its weights: a matrix product, a convolution, a lookup.
    Product,
    /// It is how a gradient is applied: it adds one tensor to another.
    Sum,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Category {
    Blank,
    Concat,
    Elementwise,
    HostRead,
    Informative,
}

/// Arguments that are written unless one of some others is zero or false.
#[derive(Deserialize)]
struct Updates {
    arguments: Vec<usize>,
    unless: Vec<usize>,
}

/// One overload of one op. In its methods, `is_zero` says whether the argument at a position is zero
/// or false in the call at hand.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Schema {
    /// The op: `aten::add`.
    pub name: String,
    /// The overload: `Tensor`.
    pub overload: String,
    /// How its results relate to its inputs.
    pub kind: Kind,
    pub(crate) arithmetic: Option<Arithmetic>,
    /// For a product, the position of the argument that holds the batch.
    pub(crate) data_position: u8,
    /// The position of an argument that can show padding.
    pub(crate) padding: Option<(u8, PaddingSign)>,
    category: Option<Category>,
    writes: Vec<usize>,
    /// The written arguments that it does not read.
    replaces: Vec<usize>,
    updates: Option<Updates>,
    /// It is random, unless one of these arguments is zero or false.
    random_unless: Option<Vec<usize>>,
}

impl Schema {
    /// The schema that assumes the worst, for an op that is not built in.
    pub fn unknown() -> Self {
        Self { kind: Kind::Unknown, ..Self::default() }
    }

    /// The flags that every call has.
    #[inline]
    pub fn flags(&self) -> OpFlags {
        match self.category {
            _ if self.kind == Kind::Unknown => OpFlags::OPAQUE,
            Some(Category::Blank) => OpFlags::BLANK,
            Some(Category::Concat) => OpFlags::CONCAT,
            Some(Category::Elementwise) => OpFlags::ELEMENTWISE,
            Some(Category::HostRead) => OpFlags::HOST_READ,
            Some(Category::Informative) => OpFlags::INFORMATIVE,
            None => OpFlags::empty(),
        }
    }

    /// Whether a call draws random numbers.
    #[inline]
    pub fn is_random(&self, is_zero: impl Fn(&usize) -> bool) -> bool {
        self.kind == Kind::Unknown
            || self.random_unless.as_ref().is_some_and(|switches| !switches.iter().any(is_zero))
    }

    /// Whether any call writes an argument.
    #[inline]
    pub fn may_write(&self) -> bool {
        self.kind == Kind::Unknown || !self.writes.is_empty() || self.updates.is_some()
    }

    /// Whether a call writes the argument at `position`, and whether it does so without reading it.
    #[inline]
    pub fn access(&self, position: usize, is_zero: impl Fn(&usize) -> bool) -> TensorFlags {
        let is_updated = |updates: &Updates| {
            updates.arguments.contains(&position) && !updates.unless.iter().any(&is_zero)
        };
        let is_written = self.kind == Kind::Unknown
            || self.writes.contains(&position)
            || self.updates.as_ref().is_some_and(is_updated);
        match is_written {
            true if self.replaces.contains(&position) => {
                TensorFlags::WRITTEN | TensorFlags::REPLACED
            }
            true => TensorFlags::WRITTEN,
            false => TensorFlags::empty(),
        }
    }
}
