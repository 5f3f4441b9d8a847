//! Inverts a batch of covariance matrices.
//!
//! It does so one matrix at a time, and each inversion takes a workspace and gives it back. The
//! mended form passes the whole batch, which takes one. The pool hands the same one out again.

use dltop_runtime::{Generator, Result, Tensor, end_step};

use crate::progress::Progress;
use crate::{Failure, Options};

pub const FILE: &str = file!();

const BATCH: usize = 128;
const SIZE: usize = 24;

fn invert_each(matrices: &Tensor) -> Result<Tensor> {
    let mut inverses = Vec::new();
    for index in 0..BATCH {
        inverses.push(matrices.select(0, index)?.inverse()?);
    }
    Tensor::stack(&inverses, 0)
}

pub fn train(options: &Options) -> Result<(), Failure> {
    let mut generator = Generator::new(3);
    let noise = Tensor::eye(SIZE)?;
    let mut progress = Progress::new("checksum", options);
    while progress.goes_on() {
        let factors = generator.uniform(&[BATCH, SIZE, 4], -1.0, 1.0)?;
        let covariances = (factors.matmul(&factors.transpose(1, 2)?) + &noise)?;
        let inverses =
            if options.fixed { covariances.inverse()? } else { invert_each(&covariances)? };
        progress.report(inverses.mean()?.item()?)?;
        end_step();
    }
    progress.finish()
}
