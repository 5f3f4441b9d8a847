//! An encoder-decoder with attention learns to sort.
//!
//! The decoder projects the encoder's states to keys for every token that it puts out, though
//! those states do not change while it decodes. The fixed version projects them once.

use dltop_runtime::{
    AdamW, Embedding, Generator, Linear, Module, Optimizer, Result, Tensor, module,
};

use crate::progress::Progress;
use crate::{Failure, Options};

pub const FILE: &str = file!();

const BATCH: usize = 32;
const LENGTH: usize = 12;
const WIDTH: usize = 128;
/// The numbers to sort are below this. It is itself the token that starts the output.
const NUMBERS: usize = 48;

struct Sorter {
    tokens: Embedding,
    encoder: Linear,
    key: Linear,
    cell: Linear,
    output: Linear,
}

module!(Sorter { tokens, encoder, key, cell, output });

impl Sorter {
    fn new(generator: &mut Generator) -> Result<Self> {
        Ok(Self {
            tokens: Embedding::new(NUMBERS + 1, WIDTH, generator)?,
            encoder: Linear::new(WIDTH, WIDTH, generator)?,
            key: Linear::new(WIDTH, WIDTH, generator)?,
            cell: Linear::new(2 * WIDTH, WIDTH, generator)?,
            output: Linear::new(WIDTH, NUMBERS, generator)?,
        })
    }

    fn encode(&self, numbers: &Tensor) -> Result<Tensor> {
        self.encoder.forward(&self.tokens.forward(numbers)?)?.tanh()
    }

    fn decode(&self, memory: &Tensor, previous: &Tensor) -> Result<Vec<Tensor>> {
        let mut state = Tensor::zeros(&[BATCH, 1, WIDTH])?;
        let mut contexts = Vec::new();
        for position in 0..LENGTH {
            let keys = self.key.forward(memory)?;
            state = self.advance(&state, &previous.narrow(1, position, 1)?)?;
            contexts.push(attend(&state, &keys, memory)?);
        }
        Ok(contexts)
    }

    fn decode_fixed(&self, memory: &Tensor, previous: &Tensor) -> Result<Vec<Tensor>> {
        let mut state = Tensor::zeros(&[BATCH, 1, WIDTH])?;
        let mut contexts = Vec::new();
        let keys = self.key.forward(memory)?;
        for position in 0..LENGTH {
            state = self.advance(&state, &previous.narrow(1, position, 1)?)?;
            contexts.push(attend(&state, &keys, memory)?);
        }
        Ok(contexts)
    }

    fn advance(&self, state: &Tensor, token: &Tensor) -> Result<Tensor> {
        let joined = Tensor::concat(&[state, &self.tokens.forward(token)?], -1)?;
        self.cell.forward(&joined)?.tanh()
    }

    fn loss(&self, batch: &Batch, fixed: bool) -> Result<Tensor> {
        let memory = self.encode(&batch.numbers)?;
        let contexts = if fixed {
            self.decode_fixed(&memory, &batch.previous)?
        } else {
            self.decode(&memory, &batch.previous)?
        };
        let contexts = Tensor::concat(&contexts, 1)?;
        self.output.forward(&contexts)?.cross_entropy(&batch.sorted)
    }
}

fn attend(query: &Tensor, keys: &Tensor, values: &Tensor) -> Result<Tensor> {
    let scores = query.matmul(&keys.transpose(1, 2)?)?.scale((WIDTH as f32).sqrt().recip())?;
    scores.softmax()?.matmul(values)
}

/// Rows of distinct numbers, the same rows sorted, and for each sorted number the one before it.
struct Batch {
    numbers: Tensor,
    sorted: Tensor,
    previous: Tensor,
}

impl Batch {
    fn draw(generator: &mut Generator) -> Result<Self> {
        let (mut numbers, mut sorted, mut previous) = (Vec::new(), Vec::new(), Vec::new());
        let mut deck: Vec<i64> = (0..NUMBERS as i64).collect();
        for _ in 0..BATCH {
            generator.shuffle(&mut deck);
            let row = &mut deck[..LENGTH];
            numbers.extend_from_slice(row);
            row.sort_unstable();
            sorted.extend_from_slice(row);
            previous.push(NUMBERS as i64);
            previous.extend_from_slice(&row[..LENGTH - 1]);
        }
        Ok(Self {
            numbers: Tensor::from_slice(&numbers, &[BATCH, LENGTH])?,
            sorted: Tensor::from_slice(&sorted, &[BATCH, LENGTH])?,
            previous: Tensor::from_slice(&previous, &[BATCH, LENGTH])?,
        })
    }
}

pub fn train(options: &Options) -> Result<(), Failure> {
    let mut generator = Generator::new(7);
    let mut model = Sorter::new(&mut generator)?;
    let mut optimizer = AdamW::new(5e-4);
    let mut progress = Progress::new("loss", options);
    while progress.has_more_steps() {
        let loss = model.loss(&Batch::draw(&mut generator)?, options.fixed)?;
        progress.report(loss.item()?)?;
        optimizer.step(model.parameters(), &loss.backward()?)?;
    }
    progress.finish()
}
