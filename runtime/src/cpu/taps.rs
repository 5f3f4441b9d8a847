//! Which pixels a window reads at each of its positions.

use crate::error::OpError;
use crate::layout::Layout;
use crate::ops::WindowSpec;

/// Stands for a pixel of the padding. No slice reaches it.
const PADDING: usize = usize::MAX;

pub(super) struct Taps {
    /// The window's positions, down and across.
    pub size: [usize; 2],
    /// For each pixel of the window and then each position, the distance from a channel's start.
    offsets: Vec<usize>,
}

impl Taps {
    pub fn new(images: &Layout, spec: WindowSpec) -> Result<Self, OpError> {
        let size = spec.positions(images.shape())?;
        let along = |axis: usize, tap: usize, position: usize| {
            let padded = position * spec.stride[axis] + tap * spec.dilation[axis];
            let pixel = padded
                .checked_sub(spec.padding[axis])
                .filter(|&it| it < images.shape()[axis + 2])?;
            Some(pixel * images.strides()[axis + 2])
        };
        let taps = spec.size[0] * spec.size[1];
        let positions = size[0] * size[1];
        let mut offsets = Vec::new();
        offsets
            .try_reserve_exact(taps * positions)
            .map_err(|_| "the window takes too many positions")?;
        for tap in 0..taps {
            for down in 0..size[0] {
                let row = along(0, tap / spec.size[1], down);
                let pixels =
                    (0..size[1]).map(|across| Some(row? + along(1, tap % spec.size[1], across)?));
                offsets.extend(pixels.map(|pixel| pixel.unwrap_or(PADDING)));
            }
        }
        Ok(Self { size, offsets })
    }

    pub fn bytes(&self) -> usize {
        size_of_val(self.all())
    }

    pub fn positions(&self) -> usize {
        self.size[0] * self.size[1]
    }

    /// The offsets of each pixel of the window at each position.
    pub fn all(&self) -> &[usize] {
        &self.offsets
    }

    /// The offsets of the pixels that the window reads at one position.
    pub fn at(&self, position: usize) -> impl Iterator<Item = usize> {
        self.offsets[position..]
            .iter()
            .step_by(self.positions())
            .copied()
            .filter(|&it| it != PADDING)
    }
}

/// Where one channel of one image starts.
pub(super) fn channel_start(images: &Layout, image: usize, channel: usize) -> usize {
    images.offset() + image * images.strides()[0] + channel * images.strides()[1]
}
