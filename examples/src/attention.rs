//! An attention encoder-decoder.

use crate::{Failure, Options};

pub const FILE: &str = file!();

pub fn train(_: &Options) -> Result<(), Failure> {
    Err("the runtime has no tensors to train with".into())
}
