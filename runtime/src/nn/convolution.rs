//! The convolutional layer.

use crate::{Generator, Result, Tensor, Window, module};

/// A two-dimensional convolution with square filters.
#[derive(Clone, Debug)]
pub struct Conv2d {
    /// Of shape `[outputs, inputs, size, size]`.
    pub weight: Tensor,
    /// Of shape `[outputs]`.
    pub bias: Tensor,
    /// How the filters move.
    pub window: Window,
}

module!(Conv2d { weight, bias });

impl Conv2d {
    /// A layer initialised to preserve the variance of its input.
    #[track_caller]
    pub fn new(
        inputs: usize,
        outputs: usize,
        size: usize,
        window: Window,
        generator: &mut Generator,
    ) -> Result<Self> {
        let deviation = ((inputs as f32).sqrt() * size as f32).recip();
        let weight = generator.normal(&[outputs, inputs, size, size], deviation)?.trainable()?;
        Ok(Self { weight, bias: Tensor::zeros(&[outputs])?.trainable()?, window })
    }

    /// Maps `[batch, inputs, height, width]` to `[batch, outputs, ..]`.
    #[track_caller]
    pub fn forward(&self, images: &Tensor) -> Result<Tensor> {
        images.conv2d(&self.weight, Some(&self.bias), self.window)
    }
}
