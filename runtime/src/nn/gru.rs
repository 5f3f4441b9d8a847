//! The gated recurrent unit.

use crate::call::composite;
use crate::error::{Result, require};
use crate::{Generator, Linear, Tensor, module};

/// A gated recurrent unit. Each map gives the reset gate, the update gate and the candidate, side
/// by side, as in PyTorch.
#[derive(Clone, Debug)]
pub struct Gru {
    /// From the input to `3 * width`.
    pub input: Linear,
    /// From the state to `3 * width`.
    pub state: Linear,
}

module!(Gru { input, state });

impl Gru {
    /// A unit whose state has `width` values.
    #[track_caller]
    pub fn new(inputs: usize, width: usize, generator: &mut Generator) -> Result<Self> {
        let gates = width.saturating_mul(3);
        Ok(Self {
            input: Linear::new(inputs, gates, generator)?,
            state: Linear::new(width, gates, generator)?,
        })
    }

    /// The state, `[batch, width]`, after one input of `[batch, inputs]`.
    #[track_caller]
    pub fn step(&self, input: &Tensor, state: &Tensor) -> Result<Tensor> {
        composite("gru", &[input, state], || Ok(self.advance(&self.input.forward(input)?, state)?))
    }

    /// The states, `[batch, length, width]`, after each of the inputs, `[batch, length, inputs]`.
    #[track_caller]
    pub fn forward(&self, inputs: &Tensor, first_state: &Tensor) -> Result<Tensor> {
        composite("gru", &[inputs, first_state], || {
            require!(inputs.rank() == 3, "the inputs need the shape [batch, length, inputs]");
            let (mapped, mut states) = (self.input.forward(inputs)?, Vec::new());
            for position in 0..inputs.shape()[1] {
                states.push(
                    self.advance(
                        &mapped.select(1, position)?,
                        states.last().unwrap_or(first_state),
                    )?,
                );
            }
            Ok(Tensor::stack(&states, 1)?)
        })
    }

    fn advance(&self, from_input: &Tensor, state: &Tensor) -> Result<Tensor> {
        let from_state = self.state.forward(state)?;
        let width = self.state.bias.elements() / 3;
        let part = |of: &Tensor, which: usize| of.narrow(-1, which * width, width);
        let gate = |which| (part(from_input, which)? + part(&from_state, which))?.sigmoid();
        let candidate = (gate(0)? * part(&from_state, 2) + part(from_input, 2)?)?.tanh()?;
        (state - &candidate) * gate(1)? + &candidate
    }
}
