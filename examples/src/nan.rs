//! Learns to tell which of some patterns a noisy sample is, while its temperature falls.
//!
//! The softmax is written by hand. As the scores grow, `exp` overflows, and inf / inf is NaN. The
//! fixed version uses `log_softmax`, which subtracts the largest score first.

use dltop_runtime::{AdamW, Generator, Linear, Optimizer, Result, Tensor};

use crate::progress::Progress;
use crate::{Failure, Options};

pub const FILE: &str = file!();

const BATCH: usize = 256;
const WIDTH: usize = 128;
const CLASSES: usize = 32;
const COOLING: f32 = 0.5;
const MIN_TEMPERATURE: f32 = 0.01;

fn loss_by_hand(scores: &Tensor, labels: &Tensor) -> Result<Tensor> {
    let weights = scores.exp()?;
    let totals = weights.sum_to(&[BATCH, 1])?;
    let probabilities = weights.div(&totals)?;
    (probabilities.gather(1, labels)? + 1e-9)?.log()?.mean()?.neg()
}

fn stable_loss(scores: &Tensor, labels: &Tensor) -> Result<Tensor> {
    scores.log_softmax()?.gather(1, labels)?.mean()?.neg()
}

pub fn train(options: &Options) -> Result<(), Failure> {
    let mut generator = Generator::new(5);
    let patterns = generator.normal(&[CLASSES, WIDTH], 0.3)?;
    let mut model = Linear::new(WIDTH, CLASSES, &mut generator)?;
    let mut optimizer = AdamW::new(1e-3);
    let mut progress = Progress::new("loss", options);
    let mut temperature = 1.0_f32;
    let loss_of = if options.fixed { stable_loss } else { loss_by_hand };
    while progress.has_more_steps() {
        let labels = generator.indices(&[BATCH], CLASSES)?;
        let samples = (patterns.embedding(&labels)? + generator.normal(&[BATCH, WIDTH], 1.0)?)?;
        let scores = (model.forward(&samples)? / temperature)?;
        let loss = loss_of(&scores, &labels.unsqueeze(1)?)?;
        progress.report(loss.item()?)?;
        optimizer.step(model.parameters(), &loss.backward()?)?;
        temperature = (temperature * COOLING).max(MIN_TEMPERATURE);
    }
    progress.finish()
}
