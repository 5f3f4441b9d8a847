//! Turns the scores of many small requests into probabilities.
//!
//! Each call works out its result's layout, its loops and its share of threads, though all calls
//! have one signature. The fixed version makes one call for all requests. The plan cache keeps the
//! plan instead.

use dltop_runtime::{Generator, Result, Tensor, end_step};

use crate::progress::Progress;
use crate::{Failure, Options};

pub const FILE: &str = file!();

const REQUESTS: usize = 256;
const HEADS: usize = 2;
const CHOICES: usize = 16;

fn answer_each(scores: &Tensor) -> Result<Tensor> {
    let mut answers = Vec::new();
    for request in 0..REQUESTS {
        answers.push(scores.narrow(0, request, 1)?.softmax()?);
    }
    Tensor::concat(&answers, 0)
}

pub fn train(options: &Options) -> Result<(), Failure> {
    let mut generator = Generator::new(9);
    let mut progress = Progress::new("checksum", options);
    while progress.has_more_steps() {
        let scores = generator.uniform(&[REQUESTS, HEADS, CHOICES], -3.0, 3.0)?;
        let answers = if options.fixed { scores.softmax()? } else { answer_each(&scores)? };
        progress.report(answers.mul(&scores)?.mean()?.item()?)?;
        end_step();
    }
    progress.finish()
}
