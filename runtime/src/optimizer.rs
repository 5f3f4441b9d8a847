//! Optimisers.

use dltop_trace::Phase;
use foldhash::HashMap;

use crate::context::{self, Context};
use crate::{Error, Gradients, Result, Tensor, step};

/// A rule that moves parameters against their gradients.
pub trait Optimizer {
    /// Updates each parameter that has a gradient, and ends the step.
    #[track_caller]
    fn step<'a>(
        &mut self,
        parameters: impl IntoIterator<Item = &'a mut Tensor>,
        gradients: &Gradients,
    ) -> Result<()>;
}

/// Stochastic gradient descent.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sgd {
    /// The size of a step.
    pub learning_rate: f32,
}

impl Sgd {
    /// Plain descent at `learning_rate`.
    pub fn new(learning_rate: f32) -> Self {
        Self { learning_rate }
    }
}

impl Optimizer for Sgd {
    fn step<'a>(
        &mut self,
        parameters: impl IntoIterator<Item = &'a mut Tensor>,
        gradients: &Gradients,
    ) -> Result<()> {
        update_each("sgd", parameters, gradients, |_, values, gradient| {
            for (value, slope) in values.iter_mut().zip(gradient) {
                *value -= self.learning_rate * slope;
            }
        })
    }
}

/// Adam with decoupled weight decay.
#[derive(Clone, Debug)]
pub struct AdamW {
    /// The size of a step.
    pub learning_rate: f32,
    /// How slowly the mean of the gradient and of its square forget. 0.9 and 0.999 at first.
    pub betas: (f32, f32),
    /// Keeps the divisor from zero. 1e-8 at first.
    pub epsilon: f32,
    /// The pull towards zero. 0.01 at first.
    pub weight_decay: f32,
    moments: HashMap<u64, Moments>,
}

#[derive(Clone, Debug, Default)]
struct Moments {
    updates: i32,
    mean: Vec<f32>,
    square: Vec<f32>,
}

impl AdamW {
    /// The usual settings, at `learning_rate`.
    pub fn new(learning_rate: f32) -> Self {
        let moments = HashMap::default();
        Self { learning_rate, betas: (0.9, 0.999), epsilon: 1e-8, weight_decay: 0.01, moments }
    }
}

impl Optimizer for AdamW {
    fn step<'a>(
        &mut self,
        parameters: impl IntoIterator<Item = &'a mut Tensor>,
        gradients: &Gradients,
    ) -> Result<()> {
        let Self { learning_rate, betas: (beta1, beta2), epsilon, weight_decay, .. } = *self;
        update_each("adamw", parameters, gradients, |parameter, values, gradient| {
            let moments = self.moments.entry(parameter).or_default();
            moments.updates = moments.updates.saturating_add(1);
            moments.mean.resize(values.len(), 0.0);
            moments.square.resize(values.len(), 0.0);
            let rate = learning_rate / (1.0 - beta1.powi(moments.updates));
            let correction = (1.0 - beta2.powi(moments.updates)).sqrt().recip();
            let kept = 1.0 - learning_rate * weight_decay;
            let state = moments.mean.iter_mut().zip(&mut moments.square);
            for ((value, &slope), (mean, square)) in values.iter_mut().zip(gradient).zip(state) {
                *mean = beta1 * *mean + (1.0 - beta1) * slope;
                *square = beta2 * *square + (1.0 - beta2) * slope * slope;
                *value = *value * kept - rate * *mean / (square.sqrt() * correction + epsilon);
            }
        })
    }
}

#[track_caller]
fn update_each<'a>(
    name: &'static str,
    parameters: impl IntoIterator<Item = &'a mut Tensor>,
    gradients: &Gradients,
    mut rule: impl FnMut(u64, &mut [f32], &[f32]),
) -> Result<()> {
    let site = Some(context::site());
    Context { records_gradients: false, phase: Phase::Optimizer, site, forward: None }.run(
        || {
            // Check them all first, so that a mistake leaves the model as it was.
            let identify = |parameter: &'a mut Tensor| match parameter.parameter_id() {
                Some(id) => Ok((id, parameter)),
                None => Err(Error::new(name, &[parameter.shape()], "it is not a trainable tensor")),
            };
            for (id, parameter) in
                parameters.into_iter().map(identify).collect::<Result<Vec<_>>>()?
            {
                if let Some(gradient) = gradients.get(parameter) {
                    parameter
                        .update(name, gradient, |values, gradient| rule(id, values, gradient))?;
                }
            }
            Ok::<(), Error>(())
        },
    )?;
    step::optimizer_stepped();
    Ok(())
}
