//! Inverts a batch of covariance matrices.
//!
//! It does so one matrix at a time, and each inversion allocates a workspace and frees it. The
//! fixed version passes the whole batch, which allocates one. The pool reuses one instead.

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
    while progress.has_more_steps() {
        let factors = generator.uniform(&[BATCH, SIZE, 4], -1.0, 1.0)?;
        let covariances = (factors.matmul(&factors.transpose(1, 2)?) + &noise)?;
        let inverses =
            if options.fixed { covariances.inverse()? } else { invert_each(&covariances)? };
        progress.report(inverses.mean()?.item()?)?;
        end_step();
    }
    progress.finish()
}
