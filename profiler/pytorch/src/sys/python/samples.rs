//! The objects by which the hooks are found and checked.

use std::collections::HashMap;

use serde::Deserialize;

/// The addresses that `python/_dltop/methods.py` sends.
#[derive(Deserialize)]
pub struct Samples {
    /// By their names.
    pub(super) functions: HashMap<String, usize>,
    pub(super) file_class: usize,
    pub(super) tensor_class: usize,
    /// A tensor's object, and the `TensorImpl` that it holds.
    pub(super) tensor: usize,
    pub(super) tensor_impl: usize,
    /// A `FileIO`, and its descriptor.
    pub(super) file: usize,
    pub(super) descriptor: u32,
}
