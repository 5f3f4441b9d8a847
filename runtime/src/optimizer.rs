//! Optimisers.

use dltop_trace::Phase;
use foldhash::HashMap;

use crate::call::Call;
use crate::device::kernel;
use crate::training::Updating;
use crate::{Error, Gradients, Result, Tensor, context, on_device, step, trial};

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
pub struct Sgd {
    /// The size of a step.
    pub learning_rate: f32,
    /// The momentum factor. The default is 0.
    pub momentum: f32,
    velocities: HashMap<u64, Tensor>,
}

impl Sgd {
    /// Plain descent at `learning_rate`.
    pub fn new(learning_rate: f32) -> Self {
        Self { learning_rate, momentum: 0.0, velocities: HashMap::default() }
    }
}

impl Optimizer for Sgd {
    fn step<'a>(
        &mut self,
        parameters: impl IntoIterator<Item = &'a mut Tensor>,
        gradients: &Gradients,
    ) -> Result<()> {
        update_each(
            "sgd",
            self.learning_rate,
            parameters,
            gradients,
            |id, parameter, mut direction| {
                if self.momentum != 0.0 {
                    if let Some(velocity) = self.velocities.remove(&id) {
                        direction = velocity.mul(self.momentum)?.add(direction)?;
                    }
                    self.velocities.insert(id, direction.clone());
                }
                parameter.write(
                    &Call::new("sgd", &[&direction]),
                    |_| Ok(()),
                    |old, values, _| {
                        kernel!(
                            direction.device(),
                            update::descend(old, values, &direction, self.learning_rate)
                        )
                    },
                )
            },
        )
    }
}

/// Adam with decoupled weight decay.
#[derive(Clone, Debug)]
pub struct AdamW {
    /// The size of a step.
    pub learning_rate: f32,
    /// The decay rates of the running means of the gradient and of its square. The defaults are 0.9
    /// and 0.999.
    pub betas: (f32, f32),
    /// Added to the divisor to keep it from zero. The default is 1e-8.
    pub epsilon: f32,
    /// The decoupled weight decay. The default is 0.01.
    pub weight_decay: f32,
    /// For each parameter, its number of updates, and both means end to end.
    moments: HashMap<u64, (i32, Tensor)>,
}

/// The numbers of one update of [`AdamW`], with the means' bias corrected.
#[derive(Clone, Copy)]
pub(crate) struct AdamStep {
    pub betas: (f32, f32),
    pub epsilon: f32,
    pub rate: f32,
    pub deviation_scale: f32,
    /// What the decay leaves of a weight.
    pub kept: f32,
}

impl AdamW {
    /// The usual settings, at `learning_rate`.
    pub fn new(learning_rate: f32) -> Self {
        let moments = HashMap::default();
        Self { learning_rate, betas: (0.9, 0.999), epsilon: 1e-8, weight_decay: 0.01, moments }
    }

    fn numbers(&self, updates: i32) -> AdamStep {
        let bias = |beta: f32| 1.0 - f64::from(beta).powi(updates);
        AdamStep {
            betas: self.betas,
            epsilon: self.epsilon,
            rate: self.learning_rate / bias(self.betas.0) as f32,
            deviation_scale: bias(self.betas.1).sqrt().recip() as f32,
            kept: 1.0 - self.learning_rate * self.weight_decay,
        }
    }
}

impl Optimizer for AdamW {
    fn step<'a>(
        &mut self,
        parameters: impl IntoIterator<Item = &'a mut Tensor>,
        gradients: &Gradients,
    ) -> Result<()> {
        update_each(
            "adamw",
            self.learning_rate,
            parameters,
            gradients,
            |id, parameter, gradient| {
                let (updates, mut moments) = match self.moments.remove(&id) {
                    Some((updates, moments)) => (updates.saturating_add(1), moments),
                    None => (
                        1,
                        on_device(parameter.device(), || {
                            Tensor::zeros(&[2, parameter.elements()])
                        })?,
                    ),
                };
                let numbers = self.numbers(updates);
                let means = moments.own_buffer("adamw")?;
                parameter.write(
                    &Call::new("adamw", &[&gradient]),
                    |_| Ok(()),
                    |old, values, _| {
                        kernel!(
                            gradient.device(),
                            update::adam(old, values, &gradient, means, numbers)
                        )
                    },
                )?;
                self.moments.insert(id, (updates, moments));
                Ok(())
            },
        )
    }
}

#[track_caller]
fn update_each<'a>(
    name: &'static str,
    rate: f32,
    parameters: impl IntoIterator<Item = &'a mut Tensor>,
    gradients: &Gradients,
    mut update: impl FnMut(u64, &mut Tensor, Tensor) -> Result<()>,
) -> Result<()> {
    context::in_phase(Phase::Optimizer, context::site(), || {
        // Check them all first, so that a mistake leaves the model as it was.
        let identify = |parameter: &'a mut Tensor| match parameter.parameter_id() {
            Some(id) => Ok((id, parameter)),
            None => Err(Error::new(name, &[parameter.shape()], "it is not a trainable tensor")),
        };
        let mut parameters = parameters.into_iter().map(identify).collect::<Result<Vec<_>>>()?;
        // The handles of a tied weight are updated once, and then share their memory again.
        parameters.sort_by_key(|(id, _)| *id);
        for pair in parameters.windows(2).filter(|pair| pair[0].0 == pair[1].0) {
            let (first, second) = (&*pair[0].1, &*pair[1].1);
            if first.identity != second.identity
                && first.to_bytes(name)? != second.to_bytes(name)?
            {
                let problem = "clones of one parameter hold different values; `trainable()` makes a parameter of its own";
                return Err(Error::new(name, &[first.shape()], problem));
            }
        }
        let mut watched = Updating::begin(name, parameters.first().map_or(0, |(id, _)| *id));
        for (position, handles) in parameters.chunk_by_mut(|a, b| a.0 == b.0).enumerate() {
            let [(id, parameter), tied @ ..] = handles else { continue };
            trial::updating(position, parameter);
            let before = watched.as_ref().and_then(|it| it.before(parameter));
            let gradient = gradients.get(parameter).map(|it| it.contiguous()).transpose()?;
            let kept = gradient.clone().filter(|_| before.is_some());
            if let Some(gradient) = gradient {
                update(*id, parameter, gradient)?;
                tied.iter_mut().for_each(|(_, handle)| handle.clone_from(parameter));
            }
            if let Some((watched, before)) = watched.as_mut().zip(before) {
                watched.after(position, parameter, kept.as_ref(), &before);
            }
        }
        if let Some(watched) = watched {
            watched.end(rate);
        }
        Ok::<(), Error>(())
    })?;
    step::optimizer_stepped();
    Ok(())
}
