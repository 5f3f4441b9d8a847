//! A transformer learns to predict the next byte of a text, and then writes some of its own.
//!
//! It works out the encoding of every token's position in every step, though that never changes.
//! The fixed version does so once. The operation cache keeps it from step to step.

use std::io::{self, Write};

use dltop_runtime::{
    AdamW, DType, Embedding, Generator, LayerNorm, Linear, Module, Optimizer, Result, Tensor,
    TransformerLayer, module, no_grad, read_file,
};

use crate::progress::Progress;
use crate::{Failure, Options};

pub const FILE: &str = file!();

const BATCH: usize = 16;
const LENGTH: usize = 32;
const WIDTH: usize = 64;

const TEXT: &str = "A loop is a promise to do the same thing again. Most of what it does is new \
    each time, and some of it is not. What is not new can be done once, above the loop, and kept. \
    A profiler says where the time went. A better one says which of it need not have been spent. ";

struct Model {
    tokens: Embedding,
    layers: Vec<TransformerLayer>,
    norm: LayerNorm,
    output: Linear,
}

module!(Model { tokens, layers, norm, output });

impl Model {
    fn new(tokens: usize, generator: &mut Generator) -> Result<Self> {
        let layers = (0..2).map(|_| TransformerLayer::new(WIDTH, 4, 4 * WIDTH, generator));
        Ok(Self {
            layers: layers.collect::<Result<_>>()?,
            tokens: Embedding::new(tokens, WIDTH, generator)?,
            norm: LayerNorm::new(WIDTH)?,
            output: Linear::new(WIDTH, tokens, generator)?,
        })
    }

    fn forward(&self, tokens: &Tensor, positions: &Tensor) -> Result<Tensor> {
        let mut states = (self.tokens.forward(tokens) + positions)?;
        for layer in &self.layers {
            states = layer.forward(&states, true)?;
        }
        self.output.forward(&self.norm.forward(&states)?)
    }

    /// Extends `tokens` by the likeliest ones.
    fn write(&self, mut tokens: Vec<i64>, positions: &Tensor) -> Result<Vec<i64>> {
        for start in 0..2 * LENGTH {
            let scores =
                self.forward(&Tensor::from_slice(&tokens[start..], &[1, LENGTH])?, positions)?;
            tokens.push(scores.select(1, LENGTH - 1)?.argmax()?.item_as()?);
        }
        Ok(tokens)
    }
}

fn encode_positions(rows: usize) -> Result<Tensor> {
    let rates =
        (Tensor::arange(WIDTH / 2)?.to_dtype(DType::F32)? * (-18.0 / WIDTH as f32))?.exp()?;
    let positions = Tensor::arange(LENGTH)?.broadcast_to(&[rows, LENGTH])?.to_dtype(DType::F32)?;
    let angles = (positions.unsqueeze(2) * rates)?;
    Tensor::concat(&[angles.sin()?, angles.cos()?], 2)
}

pub fn train(options: &Options) -> Result<(), Failure> {
    let text = match &options.text {
        Some(path) => read_file(path)?,
        None => TEXT.into(),
    };
    if text.len() <= LENGTH {
        return Err(
            format!("the text has {} bytes, and needs more than {LENGTH}", text.len()).into()
        );
    }
    let alphabet: Vec<u8> = (0..=u8::MAX).filter(|byte| text.contains(byte)).collect();
    let tokens = |bytes: &[u8]| -> Vec<i64> {
        bytes.iter().map(|byte| alphabet.partition_point(|other| other < byte) as i64).collect()
    };

    let mut generator = Generator::new(17);
    let mut model = Model::new(alphabet.len(), &mut generator)?;
    let mut optimizer = AdamW::new(2e-3);
    let mut progress = Progress::new("loss", options);
    let first_row = encode_positions(1)?;
    while progress.has_more_steps() {
        let starts = (0..BATCH).map(|_| generator.below(text.len() - LENGTH));
        let rows: Vec<_> = starts.flat_map(|start| tokens(&text[start..=start + LENGTH])).collect();
        let rows = Tensor::from_slice(&rows, &[BATCH, LENGTH + 1])?;
        let positions = if options.fixed { first_row.clone() } else { encode_positions(BATCH)? };
        let scores = model.forward(&rows.narrow(1, 0, LENGTH)?, &positions)?;
        let loss = scores.cross_entropy(&rows.narrow(1, 1, LENGTH)?)?;
        progress.report(loss.item()?)?;
        let mut gradients = loss.backward()?;
        gradients.clip_norm(1.0)?;
        optimizer.step(model.parameters(), &gradients)?;
    }

    let written = no_grad(|| model.write(tokens(&text[..LENGTH]), &first_row))?;
    let written: Vec<u8> = written.into_iter().map(|token| alphabet[token as usize]).collect();
    writeln!(io::stdout(), "{:?}", String::from_utf8_lossy(&written))?;
    progress.finish()
}
