//! Shapes and strides.

use smallvec::{SmallVec, smallvec};

use crate::error::Refusal;

pub(crate) type Axes = SmallVec<[usize; 5]>;

/// Which elements of a block of memory a tensor is made of.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Layout {
    pub shape: Axes,
    pub strides: Axes,
    pub offset: usize,
}

impl Layout {
    /// Row-major, from the start of the memory.
    pub fn dense(shape: &[usize]) -> Self {
        let mut strides: Axes = smallvec![1; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(shape[axis]);
        }
        Self { shape: shape.into(), strides, offset: 0 }
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_dense(&self) -> bool {
        let mut expected = 1;
        self.shape.iter().zip(&self.strides).rev().all(|(&length, &stride)| {
            let fits = length == 1 || stride == expected;
            expected *= length;
            fits
        })
    }

    /// The axis that `axis` names, counting from the end when it is negative.
    pub fn axis(&self, axis: isize) -> Result<usize, Refusal> {
        let rank = self.shape.len();
        let found = if axis < 0 { rank.checked_add_signed(axis) } else { Some(axis as usize) };
        found.filter(|&found| found < rank).ok_or_else(|| format!("there is no axis {axis}"))
    }

    /// The same memory seen as `shape`, with a stride of zero on each stretched axis.
    pub fn broadcast(&self, shape: &[usize]) -> Result<Self, Refusal> {
        let refusal = || format!("{:?} cannot be stretched to {shape:?}", self.shape);
        let added = shape.len().checked_sub(self.shape.len()).ok_or_else(refusal)?;
        count(shape)?;
        let mut strides: Axes = smallvec![0; shape.len()];
        for (axis, &length) in self.shape.iter().enumerate() {
            if length == shape[added + axis] {
                strides[added + axis] = self.strides[axis];
            } else if length != 1 {
                return Err(refusal());
            }
        }
        Ok(Self { shape: shape.into(), strides, offset: self.offset })
    }

    /// The first `rank` axes alone.
    pub fn leading(&self, rank: usize) -> Self {
        let (shape, strides) = (self.shape[..rank].into(), self.strides[..rank].into());
        Self { shape, strides, offset: self.offset }
    }

    /// The part from `start` on of one axis. The caller has checked the bounds.
    pub fn narrow(&self, axis: usize, start: usize, length: usize) -> Self {
        let mut part = self.clone();
        part.shape[axis] = length;
        if part.elements() > 0 {
            part.offset += start * self.strides[axis];
        }
        part
    }
}

/// The number of elements in `shape`, unless it is past counting.
pub(crate) fn count(shape: &[usize]) -> Result<usize, Refusal> {
    let nonempty =
        shape.iter().try_fold(1_usize, |count, &length| count.checked_mul(length.max(1)));
    match nonempty {
        Some(count) if count <= isize::MAX as usize / 16 => Ok(shape.iter().product()),
        _ => Err(format!("{shape:?} has too many elements")),
    }
}

/// The shape that two shapes both stretch to.
pub(crate) fn broadcast_shapes(left: &[usize], right: &[usize]) -> Result<Axes, Refusal> {
    let (long, short) = if left.len() >= right.len() { (left, right) } else { (right, left) };
    let mut shape = Axes::from(long);
    for (joint, &length) in shape.iter_mut().rev().zip(short.iter().rev()) {
        if *joint == 1 {
            *joint = length;
        } else if length != 1 && length != *joint {
            return Err(format!("axes of length {joint} and {length} do not broadcast"));
        }
    }
    Ok(shape)
}

/// A run of elements that lies evenly spaced in each of `N` layouts.
#[derive(Clone, Copy)]
pub(crate) struct Run<const N: usize> {
    pub starts: [usize; N],
    pub strides: [usize; N],
    pub length: usize,
}

/// Walks layouts of one shape together, in row-major order and in runs as long as they allow.
pub(crate) fn for_each_run<const N: usize>(layouts: [&Layout; N], mut visit: impl FnMut(Run<N>)) {
    if layouts[0].elements() == 0 {
        return;
    }
    let mut axes: SmallVec<[(usize, [usize; N]); 5]> = SmallVec::new();
    for (axis, &length) in layouts[0].shape.iter().enumerate().filter(|(_, length)| **length > 1) {
        let strides = layouts.map(|layout| layout.strides[axis]);
        match axes.last_mut() {
            Some(outer) if outer.1 == strides.map(|stride| stride * length) => {
                *outer = (outer.0 * length, strides);
            }
            _ => axes.push((length, strides)),
        }
    }
    let (length, strides) = axes.pop().unwrap_or((1, [1; N]));
    let mut run = Run { starts: layouts.map(|layout| layout.offset), strides, length };
    let mut index: Axes = smallvec![0; axes.len()];
    'runs: loop {
        visit(run);
        for (position, &(length, strides)) in index.iter_mut().zip(&axes).rev() {
            *position += 1;
            if *position < length {
                (0..N).for_each(|each| run.starts[each] += strides[each]);
                continue 'runs;
            }
            *position = 0;
            (0..N).for_each(|each| run.starts[each] -= strides[each] * (length - 1));
        }
        return;
    }
}

/// Visits the place of each element in each of several layouts of one shape.
pub(crate) fn for_each_element<const N: usize>(
    layouts: [&Layout; N],
    mut visit: impl FnMut([usize; N]),
) {
    for_each_run(layouts, |run| {
        for step in 0..run.length {
            visit(std::array::from_fn(|each| run.starts[each] + step * run.strides[each]));
        }
    });
}
