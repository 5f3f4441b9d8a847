//! How a kernel finds an element in several layouts at once.

use smallvec::SmallVec;

use super::launch::{Argument, Arguments};
use crate::error::{OpError, require};
use crate::layout::{Axes, Layout};

/// As in `kernels/common.cuh`.
const MAX_AXES: usize = 8;

/// Layouts of one shape, with as few axes as they allow. Dense ones have one, and then a kernel
/// finds its elements without dividing.
pub(super) struct Walk<'a> {
    pub elements: usize,
    layouts: SmallVec<[&'a Layout; 8]>,
    /// Innermost first: a length, and the axis of the layouts that has its strides.
    axes: SmallVec<[(usize, usize); MAX_AXES]>,
}

impl<'a> Walk<'a> {
    /// In the memory order of the first layout.
    pub fn new(layouts: impl IntoIterator<Item = &'a Layout>) -> Result<Self, OpError> {
        let layouts: SmallVec<[_; 8]> = layouts.into_iter().collect();
        Self::ordered(layouts[0].memory_order(), layouts)
    }

    /// In row-major order.
    pub fn by_rows(layouts: impl IntoIterator<Item = &'a Layout>) -> Result<Self, OpError> {
        let layouts: SmallVec<[_; 8]> = layouts.into_iter().collect();
        Self::ordered((0..layouts[0].shape().len()).collect(), layouts)
    }

    fn ordered(order: Axes, layouts: SmallVec<[&'a Layout; 8]>) -> Result<Self, OpError> {
        let mut axes = SmallVec::<[(usize, usize); MAX_AXES]>::new();
        for axis in order.into_iter().rev() {
            let continues = |&(length, inner): &(usize, usize)| {
                layouts.iter().all(|it| it.strides()[axis] == it.strides()[inner] * length)
            };
            match (layouts[0].shape()[axis], axes.last_mut()) {
                (1, _) => {}
                (length, Some(last)) if continues(last) => last.0 *= length,
                (length, _) => axes.push((length, axis)),
            }
        }
        require!(axes.len() <= MAX_AXES, "a GPU walks up to {MAX_AXES} axes that do not merge");
        Ok(Self { elements: layouts[0].elements(), layouts, axes })
    }

    /// The distance between neighbours of the walk in the first layout, if there are any.
    pub fn first_step(&self) -> Option<usize> {
        self.axes.first().map(|&(_, axis)| self.layouts[0].strides()[axis])
    }

    /// The size of the argument for this many layouts.
    pub const fn bytes(layouts: usize) -> usize {
        (2 + MAX_AXES * (1 + layouts)) * size_of::<u64>()
    }
}

impl Argument for Walk<'_> {
    fn pack(&self, arguments: &mut Arguments) {
        arguments.words(&[self.elements, self.axes.len().max(1)]);
        let mut each_axis = |of: &dyn Fn(usize, usize) -> usize| {
            let number = |at| self.axes.get(at).map_or(0, |&(length, axis)| of(length, axis));
            arguments.words(&std::array::from_fn::<_, MAX_AXES, _>(number));
        };
        each_axis(&|length, _| length);
        self.layouts.iter().for_each(|layout| each_axis(&|_, axis| layout.strides()[axis]));
    }
}
