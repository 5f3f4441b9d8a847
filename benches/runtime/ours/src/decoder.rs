//! The decoder with additive attention, in training and in a beam search.

use dltop_runtime::{Module, Optimizer, Result, Sgd, Tensor, module};

use crate::{Pass, indices, inference, values, weight};

const STEPS: usize = 20;
const HIDDEN: usize = 256;
const BEAM: usize = 5;

struct Decoder {
    keys: Tensor,
    query: Tensor,
    score: Tensor,
    table: Tensor,
    cell: Tensor,
    output: Tensor,
}

module!(Decoder { keys, query, score, table, cell, output });

impl Decoder {
    fn new() -> Result<Self> {
        Ok(Self {
            keys: weight(1, [512, HIDDEN])?,
            query: weight(2, [HIDDEN, HIDDEN])?,
            score: weight(3, [HIDDEN, 1])?,
            table: values(4, &[1000, HIDDEN], 1.0)?.trainable()?,
            cell: weight(5, [2 * HIDDEN + 512, HIDDEN])?,
            output: weight(6, [HIDDEN, 1000])?,
        })
    }

    fn advance(
        &self,
        memory: &Tensor,
        keys: &Tensor,
        state: &Tensor,
        tokens: &Tensor,
    ) -> Result<Tensor> {
        let energies = (keys + state.matmul(&self.query)?.unsqueeze(1))?.tanh()?;
        let weights = energies.matmul(&self.score)?.transpose(1, 2)?.softmax()?;
        let context = weights.matmul(memory)?.squeeze(1)?;
        Tensor::concat(&[&self.table.embedding(tokens)?, &context, state], 1)?
            .matmul(&self.cell)?
            .tanh()
    }
}

/// The encoder's states for each pass. No two are the same tensor, or hold the same values.
fn memories(batch: usize) -> Result<impl FnMut() -> Result<Tensor>> {
    let (base, mut pass) = (values(7, &[batch, 50, 512], 1.0)?, 0.0);
    Ok(move || {
        pass += 1.0;
        &base * (1.0 + pass / 4096.0)
    })
}

pub fn train(batch: usize, hoisted: bool) -> Result<Pass> {
    let (mut model, mut memories, mut optimizer) =
        (Decoder::new()?, memories(batch)?, Sgd::new(0.01));
    let tokens = indices(8, &[STEPS + 1, batch], 1000)?;
    Ok(Box::new(move || {
        let memory = memories()?;
        let (mut state, mut loss) = (Tensor::zeros(&[batch, HIDDEN])?, Tensor::zeros(&[])?);
        let outside = hoisted.then(|| memory.matmul(&model.keys)).transpose()?;
        for position in 0..STEPS {
            let keys = outside.clone().map_or_else(|| memory.matmul(&model.keys), Ok)?;
            state = model.advance(&memory, &keys, &state, &tokens.select(0, position)?)?;
            loss = (loss
                + state.matmul(&model.output)?.cross_entropy(&tokens.select(0, position + 1)?))?;
        }
        optimizer.step(model.parameters(), &loss.backward()?)?;
        Ok(loss.detach())
    }))
}

pub fn search() -> Result<Pass> {
    let (model, mut memories) = (Decoder::new()?, memories(1)?);
    inference(move || {
        let memory = memories()?;
        let keys = memory.matmul(&model.keys)?;
        let mut beam = vec![(0.0, vec![0_i64])];
        for _ in 0..STEPS {
            let mut candidates = Vec::new();
            for (score, prefix) in &beam {
                let mut state = Tensor::zeros(&[1, HIDDEN])?;
                for &token in prefix {
                    state = model.advance(
                        &memory,
                        &keys,
                        &state,
                        &Tensor::from_slice(&[token], &[1])?,
                    )?;
                }
                let (gains, next) = state.matmul(&model.output)?.log_softmax()?.top_k(BEAM, -1)?;
                for (gain, token) in gains.to_vec::<f32>()?.into_iter().zip(next.to_vec()?) {
                    candidates.push((score + gain, [prefix, &[token][..]].concat()));
                }
            }
            candidates.sort_by(|a, b| b.0.total_cmp(&a.0));
            candidates.truncate(BEAM);
            beam = candidates;
        }
        Tensor::from_slice(&beam.iter().map(|(score, _)| *score).collect::<Vec<f32>>(), &[BEAM])
    })
}
