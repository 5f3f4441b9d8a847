//! Shapes and strides.

use smallvec::{SmallVec, smallvec};

use crate::error::{OpError, require};

pub(crate) type Axes = SmallVec<[usize; 5]>;

/// Which elements of a block of memory a tensor is made of.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Layout {
    shape: Axes,
    strides: Axes,
    offset: usize,
    elements: usize,
    dense: bool,
}

/// A compact layout seen from one axis: in memory, it is `[outer, length, inner]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Split {
    pub outer: usize,
    pub length: usize,
    pub inner: usize,
}

impl Layout {
    /// `shape` must have passed [`count`].
    fn new(shape: Axes, strides: Axes, offset: usize) -> Self {
        let (mut elements, mut dense) = (1, true);
        for (&length, &stride) in shape.iter().zip(&strides).rev() {
            dense &= length == 1 || stride == elements;
            elements *= length;
        }
        let offset = if elements == 0 { 0 } else { offset };
        Self { shape, strides, offset, elements, dense: dense || elements == 0 }
    }

    /// Row-major, from the start of the memory.
    pub fn dense(shape: &[usize]) -> Result<Self, OpError> {
        Self::ordered(shape, 0..shape.len())
    }

    /// Without gaps, and with the axes in memory in `order`, outermost first.
    pub fn ordered(
        shape: &[usize],
        order: impl DoubleEndedIterator<Item = usize>,
    ) -> Result<Self, OpError> {
        count(shape)?;
        let (mut strides, mut stride) = (Axes::from_slice(shape), 1);
        for axis in order.rev() {
            strides[axis] = stride;
            stride *= shape[axis].max(1);
        }
        Ok(Self::new(Axes::from_slice(shape), strides, 0))
    }

    /// The layout for a result of `shape`, of the same rank, whose axes have the same memory order
    /// as these.
    pub fn with_same_axis_order(&self, shape: &[usize]) -> Result<Self, OpError> {
        let is_broadcast = self.axes().any(|(length, stride)| length > 1 && stride == 0);
        if self.dense || is_broadcast {
            return Self::dense(shape);
        }
        Self::ordered(shape, self.memory_order().into_iter())
    }

    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    #[inline]
    pub fn strides(&self) -> &[usize] {
        &self.strides
    }

    #[inline]
    pub fn offset(&self) -> usize {
        self.offset
    }

    #[inline]
    pub fn elements(&self) -> usize {
        self.elements
    }

    /// Whether it is row-major and without gaps.
    #[inline]
    pub fn is_dense(&self) -> bool {
        self.dense
    }

    /// Whether both have the same shape and equivalent strides. Their offsets may differ.
    #[inline]
    pub fn same_layout_as(&self, other: &Self) -> bool {
        let agree = |((length, own), (_, other))| length == 1 || own == other;
        std::ptr::eq(self, other)
            || self.shape.iter().eq(other.shape())
                && (self.dense && other.dense || self.axes().zip(other.axes()).all(agree))
    }

    /// The axes, outermost in memory first.
    pub fn memory_order(&self) -> Axes {
        let mut order: Axes = (0..self.shape.len()).collect();
        order.sort_by_key(|&axis| std::cmp::Reverse(self.strides[axis]));
        order
    }

    /// Splits a layout without gaps around `axis`.
    pub fn split(&self, axis: usize) -> Split {
        let length = self.shape[axis];
        let inner = if length > 1 { self.strides[axis] } else { 1 };
        Split { outer: self.elements / (length * inner).max(1), length, inner }
    }

    /// The axis that `axis` names, counting from the end when it is negative.
    pub fn axis(&self, axis: isize) -> Result<usize, OpError> {
        resolve(axis, self.shape.len())
    }

    /// The same memory seen as `shape`, with a stride of zero on each stretched axis.
    pub fn broadcast(&self, shape: &[usize]) -> Result<Self, OpError> {
        let mismatch = || format!("{:?} cannot be stretched to {shape:?}", self.shape);
        let added = shape.len().checked_sub(self.shape.len()).ok_or_else(mismatch)?;
        count(shape)?;
        let mut strides: Axes = smallvec![0; shape.len()];
        for (axis, &length) in self.shape.iter().enumerate() {
            if length == shape[added + axis] {
                strides[added + axis] = self.strides[axis];
            } else if length != 1 {
                return Err(mismatch().into());
            }
        }
        Ok(Self::new(Axes::from_slice(shape), strides, self.offset))
    }

    /// The axes that `axes` lists, in that order. The others stay at their first position.
    pub fn select(&self, axes: impl IntoIterator<Item = usize>) -> Self {
        let (shape, strides) =
            axes.into_iter().map(|axis| (self.shape[axis], self.strides[axis])).unzip();
        Self::new(shape, strides, self.offset)
    }

    /// This layout with an offset of zero.
    pub fn rebased(self) -> Self {
        Self { offset: 0, ..self }
    }

    /// This layout with another offset.
    pub fn starting_at(self, offset: usize) -> Self {
        Self { offset, ..self }
    }

    /// Every `step`th position of one axis, from `start` on. The caller has checked the bounds.
    pub fn slice(&self, axis: usize, start: usize, length: usize, step: usize) -> Self {
        let mut shape = self.shape.clone();
        let mut strides = self.strides.clone();
        shape[axis] = length;
        strides[axis] *= if length > 1 { step } else { 1 };
        Self::new(shape, strides, self.offset + start * self.strides[axis])
    }

    /// The same elements as `shape`, if strides can express that. `shape` has as many.
    pub fn reshape(&self, shape: &[usize]) -> Option<Self> {
        let mut strides: Axes = smallvec![1; shape.len()];
        let mut own = self.axes().rev().filter(|&(length, _)| length != 1);
        // The evenly spaced run of elements that the next axes are cut from.
        let (mut left, mut stride) = (1, 1);
        for (axis, &length) in shape.iter().enumerate().rev() {
            if self.elements == 0 {
                break;
            }
            while left % length != 0 {
                let (next_length, next_stride) = own.next()?;
                if left == 1 {
                    stride = next_stride;
                } else if next_stride != left * stride {
                    return None;
                }
                left *= next_length;
            }
            strides[axis] = stride;
            left /= length;
            stride *= length;
        }
        Some(Self::new(Axes::from_slice(shape), strides, self.offset))
    }

    /// A batch of left factors as one tall matrix, if they share `right` and their strides allow.
    pub fn as_one_left_factor(&self, right: &Self) -> Option<Self> {
        if right.shape.len() != 2 {
            return None;
        }
        let (&depth, rows) = self.shape.split_last()?;
        self.reshape(&[rows.iter().product(), depth])
    }

    fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }
}

/// Which of `rank` axes `axis` names, counting from the end when it is negative.
pub(crate) fn resolve(axis: isize, rank: usize) -> Result<usize, OpError> {
    let found = if axis < 0 { rank.checked_add_signed(axis) } else { Some(axis as usize) };
    found.filter(|&found| found < rank).ok_or_else(|| format!("there is no axis {axis}").into())
}

/// `shape` with another length for one axis.
pub(crate) fn with_length(shape: &[usize], axis: usize, length: usize) -> Axes {
    let mut shape = Axes::from_slice(shape);
    shape[axis] = length;
    shape
}

/// The number of elements in `shape`, or an error if that is too large.
pub(crate) fn count(shape: &[usize]) -> Result<usize, OpError> {
    let nonempty =
        shape.iter().try_fold(1_usize, |count, &length| count.checked_mul(length.max(1)));
    match nonempty {
        Some(count) if count <= isize::MAX as usize / 16 => Ok(shape.iter().product()),
        _ => Err(format!("{shape:?} has too many elements").into()),
    }
}

/// The shape that two shapes both broadcast to.
pub(crate) fn broadcast_shapes(left: &[usize], right: &[usize]) -> Result<Axes, OpError> {
    let (long, short) = if left.len() >= right.len() { (left, right) } else { (right, left) };
    let mut shape = Axes::from_slice(long);
    for (joint, &length) in shape.iter_mut().rev().zip(short.iter().rev()) {
        if *joint == 1 {
            *joint = length;
        }
        require!(length == 1 || length == *joint, "lengths {joint} and {length} do not broadcast");
    }
    Ok(shape)
}
