//! dltop's event model, value identity, trace format and control messages.

mod identity;
mod model;
mod recent;

pub use identity::{Identity, Recipe};
pub use model::*;
pub use recent::Recent;
