//! The result of a backward pass.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use dltop_trace::Phase;

use crate::{Error, Result, Tensor, context, on_device};

/// The gradient of a loss with respect to each parameter that it depends on.
#[derive(Clone, Debug, Default)]
pub struct Gradients {
    /// Ordered, so that a sum over all of them has the same bits in every run.
    pub(super) by_parameter: BTreeMap<u64, Tensor>,
}

impl Gradients {
    /// The gradient for `parameter`, if the loss depends on it.
    pub fn get(&self, parameter: &Tensor) -> Option<&Tensor> {
        self.by_parameter.get(&parameter.parameter_id()?)
    }

    /// Adds the gradients of another loss, as when a batch is processed in parts.
    #[track_caller]
    pub fn accumulate(&mut self, more: Self) -> Result<()> {
        context::in_phase(Phase::Backward, context::site(), || {
            for (parameter, gradient) in more.by_parameter {
                match self.by_parameter.entry(parameter) {
                    Entry::Vacant(entry) => _ = entry.insert(gradient),
                    Entry::Occupied(entry) => entry.into_mut().accumulate(gradient)?,
                }
            }
            Ok(())
        })
    }

    /// Scales all gradients so that their joint Euclidean norm is at most `limit`. Returns their
    /// norm before scaling.
    #[track_caller]
    pub fn clip_norm(&mut self, limit: f32) -> Result<f32> {
        if limit.is_nan() || limit < 0.0 {
            return Err(Error::new(
                "clip_norm",
                &[],
                format!("the limit {limit} is not 0 or more"),
            ));
        }
        context::in_phase(Phase::Optimizer, context::site(), || {
            let Some(first) = self.by_parameter.values().next() else { return Ok(0.0) };
            let mut total = on_device(first.device(), || Tensor::zeros(&[]))?;
            for gradient in self.by_parameter.values() {
                total = total.add(&gradient.square()?.sum()?)?;
            }
            let norm = total.item()?.sqrt();
            let factor = limit / (norm + 1e-6);
            if factor < 1.0 {
                self.by_parameter.values_mut().try_for_each(|grad| grad.mul_assign(factor))?;
            }
            Ok(norm)
        })
    }
}
