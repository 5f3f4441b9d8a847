//! A field relaxes towards a source: `a = a * b + c`, a hundred times.
//!
//! Each product and each sum is a new tensor, which is read once and dropped. The fixed version
//! writes in place. Fusion does better than either: it makes one pass for the whole loop.

use dltop_runtime::{Generator, Result, Tensor, end_step};

use crate::progress::Progress;
use crate::{Failure, Options};

pub const FILE: &str = file!();

const SHAPE: [usize; 3] = [48, 48, 48];
const ROUNDS: usize = 100;

fn relax(mut field: Tensor, decay: &Tensor, source: &Tensor) -> Result<Tensor> {
    for _ in 0..ROUNDS {
        field = (field * decay + source)?;
    }
    Ok(field)
}

fn relax_fixed(mut field: Tensor, decay: &Tensor, source: &Tensor) -> Result<Tensor> {
    for _ in 0..ROUNDS {
        field.mul_assign(decay)?;
        field.add_assign(source)?;
    }
    Ok(field)
}

pub fn train(options: &Options) -> Result<(), Failure> {
    let mut generator = Generator::new(5);
    let decay = generator.uniform(&SHAPE, 0.9, 0.99)?;
    let mut field = generator.uniform(&SHAPE, 0.0, 1.0)?;
    let mut progress = Progress::new("checksum", options);
    while progress.has_more_steps() {
        let source = generator.uniform(&SHAPE, 0.0, 0.1)?;
        field = if options.fixed {
            relax_fixed(field, &decay, &source)?
        } else {
            relax(field, &decay, &source)?
        };
        progress.report(field.mean()?.item()?)?;
        end_step();
    }
    progress.finish()
}
