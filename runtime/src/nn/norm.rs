//! The layers that normalise.

use crate::{Result, Tensor, module};

const EPSILON: f32 = 1e-5;

/// Normalises the last axis.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    /// Of shape `[width]`.
    pub weight: Tensor,
    /// Of shape `[width]`.
    pub bias: Tensor,
    /// Added to the variance. The default is 1e-5.
    pub epsilon: f32,
}

module!(LayerNorm { weight, bias });

impl LayerNorm {
    /// A layer initialised to neither scale nor shift.
    #[track_caller]
    pub fn new(width: usize) -> Result<Self> {
        let weight = Tensor::ones(&[width])?.trainable()?;
        let bias = Tensor::zeros(&[width])?.trainable()?;
        Ok(Self { weight, bias, epsilon: EPSILON })
    }

    /// Maps `[..., width]` to the same shape.
    #[track_caller]
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        input.layer_norm(&self.weight, &self.bias, self.epsilon)
    }
}

/// Normalises each channel of `[batch, channels, ...]`.
#[derive(Clone, Debug)]
pub struct BatchNorm {
    /// Of shape `[channels]`, as are the other three.
    pub weight: Tensor,
    /// Added last.
    pub bias: Tensor,
    /// The means seen in training.
    pub running_mean: Tensor,
    /// The variances seen in training.
    pub running_var: Tensor,
    /// The weight of each batch in the running mean and variance. The default is 0.1.
    pub momentum: f32,
    /// Added to the variance. The default is 1e-5.
    pub epsilon: f32,
}

module!(BatchNorm { weight, bias, running_mean, running_var });

impl BatchNorm {
    /// A layer initialised to neither scale nor shift.
    #[track_caller]
    pub fn new(channels: usize) -> Result<Self> {
        let running_mean = Tensor::zeros(&[channels])?;
        let running_var = Tensor::ones(&[channels])?;
        let weight = running_var.trainable()?;
        let bias = running_mean.trainable()?;
        Ok(Self { weight, bias, running_mean, running_var, momentum: 0.1, epsilon: EPSILON })
    }

    /// Normalises by this batch's own moments, and updates the running ones.
    #[track_caller]
    pub fn train(&mut self, input: &Tensor) -> Result<Tensor> {
        let (output, moments) = input.batch_norm(&self.weight, &self.bias, self.epsilon)?;
        let count = (input.elements() / self.weight.elements()) as f32;
        let updates =
            [(&mut self.running_mean, 1.0), (&mut self.running_var, count / (count - 1.0))];
        for (row, (running, correction)) in updates.into_iter().enumerate() {
            running.mul_assign(1.0 - self.momentum)?;
            running.add_assign(moments.select(0, row)?.mul(self.momentum * correction)?)?;
        }
        Ok(output)
    }

    /// Normalises by the running moments.
    #[track_caller]
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        input.batch_norm_by(
            &self.running_mean,
            &self.running_var,
            &self.weight,
            &self.bias,
            self.epsilon,
        )
    }
}
