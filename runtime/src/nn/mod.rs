//! Layers: parameters with the ops that use them.

mod convolution;
mod gru;
mod linear;
mod module;
mod norm;
mod transformer;

pub use convolution::Conv2d;
pub use gru::Gru;
pub use linear::{Embedding, Linear};
pub use module::{Module, join_names};
pub use norm::{BatchNorm, LayerNorm};
pub use transformer::{SelfAttention, TransformerLayer};
