//! How a window moves over an image.

use crate::error::{OpError, require};
use crate::layout::{self, Layout};

/// How the window of a convolution or a pooling moves. Each pair is for height and width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// The distance between its positions. With none, that is 1 for a convolution and the window's
    /// size for a pooling.
    pub stride: Option<[usize; 2]>,
    /// How far it reaches past each edge.
    pub padding: [usize; 2],
    /// The distance between the pixels that it reads.
    pub dilation: [usize; 2],
}

impl Default for Window {
    fn default() -> Self {
        Self { stride: None, padding: [0; 2], dilation: [1; 2] }
    }
}

impl Window {
    /// With this stride along both axes.
    pub fn stride(self, stride: usize) -> Self {
        Self { stride: Some([stride; 2]), ..self }
    }

    /// With this padding along both axes.
    pub fn padding(self, padding: usize) -> Self {
        Self { padding: [padding; 2], ..self }
    }

    /// With this dilation along both axes.
    pub fn dilation(self, dilation: usize) -> Self {
        Self { dilation: [dilation; 2], ..self }
    }

    pub(super) fn spec(self, size: [usize; 2], usual_stride: [usize; 2]) -> WindowSpec {
        let Self { stride, padding, dilation } = self;
        WindowSpec { size, stride: stride.unwrap_or(usual_stride), padding, dilation }
    }
}

/// A window with its size.
#[derive(Clone, Copy)]
pub(crate) struct WindowSpec {
    pub size: [usize; 2],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
}

impl WindowSpec {
    /// Its numbers, for an identity or a signature.
    pub fn arguments(&self) -> [usize; 8] {
        bytemuck::cast([self.size, self.stride, self.padding, self.dilation])
    }

    /// How many positions it takes down and across images of shape `[batch, channels, height, width]`.
    pub fn positions(&self, images: &[usize]) -> Result<[usize; 2], OpError> {
        require!(images.len() == 4, "the images need the shape [batch, channels, height, width]");
        let positive =
            [self.size, self.stride, self.dilation].as_flattened().iter().all(|&it| it > 0);
        require!(positive, "the window's size, stride and dilation must be at least 1");
        let along = |axis: usize| {
            let reach = (self.size[axis] - 1).checked_mul(self.dilation[axis])?.checked_add(1)?;
            let room = self.padding[axis].checked_mul(2)?.checked_add(images[axis + 2])?;
            Some(room.checked_sub(reach)? / self.stride[axis] + 1)
        };
        let (down, across) =
            along(0).zip(along(1)).ok_or("the window is larger than the padded image")?;
        layout::count(&[down, across, self.size[0], self.size[1]])?;
        Ok([down, across])
    }

    /// The layout of a result with `channels`. It is channels-last if the images are.
    pub fn result_layout(&self, images: &Layout, channels: usize) -> Result<Layout, OpError> {
        let [down, across] = self.positions(images.shape())?;
        let channels_last = images.strides()[1] == 1 && !images.is_dense();
        let order = if channels_last { [0, 2, 3, 1] } else { [0, 1, 2, 3] };
        Layout::ordered(&[images.shape()[0], channels, down, across], order.into_iter())
    }
}
