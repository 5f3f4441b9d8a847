//! Walks over strided memory.

use smallvec::{SmallVec, smallvec};

use crate::layout::{Axes, Layout};

/// A run of elements that lies evenly spaced in each of `N` layouts.
#[derive(Clone, Copy)]
pub(crate) struct Run<const N: usize> {
    pub starts: [usize; N],
    pub strides: [usize; N],
    pub length: usize,
}

/// Layouts of one shape, with as few axes as they allow, to be walked together.
#[derive(Clone)]
pub(crate) struct Walk<const N: usize> {
    outer: SmallVec<[(usize, [usize; N]); 4]>,
    first: Run<N>,
    elements: usize,
}

impl<const N: usize> Walk<N> {
    /// In the memory order of the first layout.
    pub fn new(layouts: [&Layout; N]) -> Self {
        Self::in_order(layouts, &layouts[0].memory_order())
    }

    /// With the axes in `order`, outermost first.
    pub fn in_order(layouts: [&Layout; N], order: &[usize]) -> Self {
        let mut outer: SmallVec<[(usize, [usize; N]); 4]> = SmallVec::new();
        for &axis in order {
            let length = layouts[0].shape()[axis];
            let strides = layouts.map(|layout| layout.strides()[axis]);
            match outer.last_mut() {
                _ if length == 1 => {}
                Some(last) if last.1 == strides.map(|stride| stride * length) => {
                    *last = (last.0 * length, strides);
                }
                _ => outer.push((length, strides)),
            }
        }
        let (length, strides) = outer.pop().unwrap_or((1, [1; N]));
        let first = Run { starts: layouts.map(Layout::offset), strides, length };
        Self { outer, first, elements: layouts[0].elements() }
    }

    /// Visits every element, in runs.
    #[inline(always)]
    pub fn runs(&self, visit: impl FnMut(Run<N>)) {
        self.part(0, self.elements, visit);
    }

    /// Visits `count` elements from the `start`th on, in runs.
    #[inline(always)]
    pub fn part(&self, start: usize, mut count: usize, mut visit: impl FnMut(Run<N>)) {
        if count == 0 {
            return;
        }
        let Run { mut starts, strides, length } = self.first;
        let (mut before, mut skipped) = (start / length, start % length);
        let mut index: Axes = smallvec![0; self.outer.len()];
        let (index, outer) = (&mut index[..], &self.outer[..]);
        for (position, (length, strides)) in index.iter_mut().zip(outer).rev() {
            *position = before % length;
            before /= length;
            (0..N).for_each(|each| starts[each] += *position * strides[each]);
        }
        loop {
            let mut run = Run { starts, strides, length: count.min(length - skipped) };
            (0..N).for_each(|each| run.starts[each] += skipped * strides[each]);
            visit(run);
            count -= run.length;
            skipped = 0;
            if count == 0 {
                return;
            }
            for (position, (length, strides)) in index.iter_mut().zip(outer).rev() {
                *position += 1;
                if *position < *length {
                    (0..N).for_each(|each| starts[each] += strides[each]);
                    break;
                }
                *position = 0;
                (0..N).for_each(|each| starts[each] -= strides[each] * (length - 1));
            }
        }
    }

    /// Visits the place of every element in each layout.
    pub fn places(&self, mut visit: impl FnMut([usize; N])) {
        self.runs(|run| {
            for step in 0..run.length {
                visit(std::array::from_fn(|each| run.starts[each] + step * run.strides[each]));
            }
        });
    }
}

impl Walk<1> {
    /// Fills `target` with the elements of `source` from the `start`th on.
    #[inline(always)]
    pub fn read<T: Copy, U: Copy>(
        &self,
        source: &[T],
        start: usize,
        target: &mut [U],
        convert: impl Fn(T) -> U,
    ) {
        let mut done = 0;
        self.part(
            start,
            target.len(),
            #[inline(always)]
            |Run { starts: [first], strides: [stride], length }| {
                let target = &mut target[done..][..length];
                done += length;
                match stride {
                    0 => target.fill(convert(source[first])),
                    1 => {
                        for (place, &value) in target.iter_mut().zip(&source[first..][..length]) {
                            *place = convert(value);
                        }
                    }
                    _ => {
                        for (step, place) in target.iter_mut().enumerate() {
                            *place = convert(source[first + step * stride]);
                        }
                    }
                }
            },
        );
    }
}
