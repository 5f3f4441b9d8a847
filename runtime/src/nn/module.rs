//! What every layer and model has: named tensors.

use std::path::Path;

use crate::call::composite;
use crate::error::{Result, require};
use crate::{Device, Tensor, load_tensors, on_device, save_tensors};

/// A layer or a model. [`module!`](crate::module) implements it for a struct of others.
pub trait Module {
    /// Its parameters and its other state, with names such as `layers.0.weight`.
    fn tensors(&self) -> Vec<(String, &Tensor)>;

    /// As [`Module::tensors`], but mutable.
    fn tensors_mut(&mut self) -> Vec<(String, &mut Tensor)>;

    /// What an optimiser updates.
    fn parameters(&mut self) -> Vec<&mut Tensor> {
        let named = self.tensors_mut();
        crate::training::name_parameters(std::any::type_name::<Self>(), &named);
        let tensors = named.into_iter().map(|(_, tensor)| tensor);
        tensors.filter(|tensor| tensor.requires_grad()).collect()
    }

    /// Moves its tensors to `device`. Each parameter stays the same parameter, but an optimiser's
    /// state does not follow it.
    #[track_caller]
    fn move_to(&mut self, device: Device) -> Result<()> {
        for (_, tensor) in self.tensors_mut().into_iter().filter(|it| it.1.device() != device) {
            *tensor = match tensor.parameter_id() {
                Some(_) => {
                    let moved = tensor.detach().to_device(device)?.distinct_copy("move_to")?;
                    Tensor { node: tensor.node.clone(), ..moved }
                }
                None => tensor.to_device(device)?,
            };
        }
        Ok(())
    }

    /// Writes its tensors to a safetensors file.
    #[track_caller]
    fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        save_tensors(path, self.tensors())
    }

    /// Overwrites its tensors from a safetensors file, which must hold exactly those. If it does
    /// not, nothing changes.
    #[track_caller]
    fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        composite("load", &[], || {
            let mut stored = on_device(Device::Cpu, || load_tensors(&path))?;
            let file = path.as_ref().display();
            let mut pairs = Vec::new();
            for (name, own) in self.tensors_mut() {
                let values =
                    stored.remove(&name).ok_or_else(|| format!("{file} has no tensor {name:?}"))?;
                let fits = values.shape() == own.shape() && values.dtype() == own.dtype();
                require!(fits, "{name:?} is {values:?} in {file}, and {own:?} in the model");
                pairs.push((own, values));
            }
            require!(stored.is_empty(), "the model has no place for {:?} of {file}", stored.keys());
            Ok(pairs
                .into_iter()
                .try_for_each(|(own, values)| own.assign(&values.to_device(own.device())?))?)
        })
    }
}

/// Implements [`Module`] for a struct, from the fields that are tensors or modules.
///
/// ```
/// use dltop_runtime::{Generator, Linear, Module, module};
///
/// struct Perceptron {
///     layers: Vec<Linear>,
/// }
/// module!(Perceptron { layers });
///
/// let model = Perceptron { layers: vec![Linear::new(4, 2, &mut Generator::new(0))?] };
/// assert_eq!(model.tensors()[1].0, "layers.0.bias");
/// # Ok::<(), dltop_runtime::Error>(())
/// ```
#[macro_export]
macro_rules! module {
    ($type:ty { $($field:ident),* $(,)? }) => {
        impl $crate::Module for $type {
            fn tensors(&self) -> Vec<(String, &$crate::Tensor)> {
                $crate::join_names([$((stringify!($field), $crate::Module::tensors(&self.$field))),*])
            }

            fn tensors_mut(&mut self) -> Vec<(String, &mut $crate::Tensor)> {
                $crate::join_names([$(
                    (stringify!($field), $crate::Module::tensors_mut(&mut self.$field))
                ),*])
            }
        }
    };
}

/// Puts the name of each part before those of its tensors.
#[doc(hidden)]
pub fn join_names<T>(
    parts: impl IntoIterator<Item = (impl std::fmt::Display, Vec<(String, T)>)>,
) -> Vec<(String, T)> {
    let mut all = Vec::new();
    for (part, tensors) in parts {
        for (name, tensor) in tensors {
            all.push((
                if name.is_empty() { part.to_string() } else { format!("{part}.{name}") },
                tensor,
            ));
        }
    }
    all
}

impl Module for Tensor {
    fn tensors(&self) -> Vec<(String, &Tensor)> {
        vec![(String::new(), self)]
    }

    fn tensors_mut(&mut self) -> Vec<(String, &mut Tensor)> {
        vec![(String::new(), self)]
    }
}

impl<M: Module> Module for Vec<M> {
    fn tensors(&self) -> Vec<(String, &Tensor)> {
        join_names(self.iter().map(M::tensors).enumerate())
    }

    fn tensors_mut(&mut self) -> Vec<(String, &mut Tensor)> {
        join_names(self.iter_mut().map(M::tensors_mut).enumerate())
    }
}
