//! The layers that are one table of weights.

use crate::{Generator, Module, Result, Tensor, module, training};

/// An affine map of the last axis.
#[derive(Clone, Debug)]
pub struct Linear {
    /// Of shape `[inputs, outputs]`.
    pub weight: Tensor,
    /// Of shape `[outputs]`.
    pub bias: Tensor,
}

module!(Linear { weight, bias });

impl Linear {
    /// A layer initialised to preserve the variance of its input.
    #[track_caller]
    pub fn new(inputs: usize, outputs: usize, generator: &mut Generator) -> Result<Self> {
        let weight = generator.normal(&[inputs, outputs], (inputs as f32).sqrt().recip())?;
        Ok(Self { weight: weight.trainable()?, bias: Tensor::zeros(&[outputs])?.trainable()? })
    }

    /// Maps `[..., inputs]` to `[..., outputs]`.
    #[track_caller]
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        input.linear(&self.weight, &self.bias)
    }

    /// What an optimiser updates.
    pub fn parameters(&mut self) -> [&mut Tensor; 2] {
        training::name_parameters("Linear", &self.tensors_mut());
        [&mut self.weight, &mut self.bias]
    }
}

/// A learnt vector for each token.
#[derive(Clone, Debug)]
pub struct Embedding {
    /// Of shape `[tokens, width]`.
    pub table: Tensor,
}

module!(Embedding { table });

impl Embedding {
    /// A table drawn from the standard normal distribution.
    #[track_caller]
    pub fn new(tokens: usize, width: usize, generator: &mut Generator) -> Result<Self> {
        Ok(Self { table: generator.normal(&[tokens, width], 1.0)?.trainable()? })
    }

    /// Maps indices of any shape to `[..., width]`.
    #[track_caller]
    pub fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        self.table.embedding(tokens)
    }

    /// What an optimiser updates.
    pub fn parameters(&mut self) -> [&mut Tensor; 1] {
        training::name_parameters("Embedding", &self.tensors_mut());
        [&mut self.table]
    }
}
