//! A beam search over a recurrent language model.
//!
//! To extend a hypothesis, it runs the model over all of its tokens again, though it ran all but
//! the last a moment ago. The fixed version carries the states along, as one batch. The operation
//! cache finds the shared prefixes by itself, because equal tokens are equal tensors.

use dltop_runtime::{Embedding, Generator, Gru, Linear, Result, Tensor, end_step, no_grad};

use crate::progress::Progress;
use crate::{Failure, Options};

pub const FILE: &str = file!();

const TOKENS: usize = 1000;
const WIDTH: usize = 128;
const BEAM: usize = 4;
const LENGTH: usize = 12;

struct Model {
    tokens: Embedding,
    cell: Gru,
    output: Linear,
}

struct Hypothesis {
    tokens: Vec<i64>,
    score: f32,
    /// The state before its last token.
    state: Tensor,
}

impl Model {
    fn advance(&self, states: &Tensor, tokens: &[i64]) -> Result<Tensor> {
        self.cell.step(&self.tokens.forward(&Tensor::from_slice(tokens, &[tokens.len()])?)?, states)
    }

    fn replay(&self, prompt: &Tensor, beam: &[Hypothesis]) -> Result<Tensor> {
        let mut states = Vec::new();
        for hypothesis in beam {
            let mut state = prompt.clone();
            for &token in &hypothesis.tokens {
                state = self.advance(&state, &[token])?;
            }
            states.push(state);
        }
        Tensor::concat(&states, 0)
    }

    fn extend(&self, beam: &[Hypothesis]) -> Result<Tensor> {
        let states: Vec<_> = beam.iter().map(|hypothesis| &hypothesis.state).collect();
        let tokens: Vec<_> = beam.iter().flat_map(|it| it.tokens.last().copied()).collect();
        self.advance(&Tensor::concat(&states, 0)?, &tokens)
    }

    /// The score of the best continuation of `prompt`.
    fn search(&self, prompt: &Tensor, fixed: bool) -> Result<f32> {
        let tokens = prompt.argmax()?.to_vec()?;
        let mut beam = vec![Hypothesis { tokens, score: 0.0, state: prompt.clone() }];
        for _ in 0..LENGTH {
            let states = if fixed { self.extend(&beam)? } else { self.replay(prompt, &beam)? };
            let (gains, next) = self.output.forward(&states)?.log_softmax()?.top_k(BEAM, -1)?;
            let mut candidates = Vec::new();
            for (at, (gain, token)) in
                gains.to_vec::<f32>()?.into_iter().zip(next.to_vec()?).enumerate()
            {
                let (parent, state) = (&beam[at / BEAM], states.narrow(0, at / BEAM, 1)?);
                let tokens = [&parent.tokens[..], &[token]].concat();
                candidates.push(Hypothesis { tokens, score: parent.score + gain, state });
            }
            candidates.sort_by(|a, b| b.score.total_cmp(&a.score));
            candidates.truncate(BEAM);
            beam = candidates;
        }
        Ok(beam[0].score)
    }
}

pub fn train(options: &Options) -> Result<(), Failure> {
    let mut generator = Generator::new(11);
    let model = Model {
        tokens: Embedding::new(TOKENS, WIDTH, &mut generator)?,
        cell: Gru::new(WIDTH, WIDTH, &mut generator)?,
        output: Linear::new(WIDTH, TOKENS, &mut generator)?,
    };
    let mut progress = Progress::new("checksum", options);
    while progress.has_more_steps() {
        let prompt = generator.normal(&[1, WIDTH], 1.0)?;
        progress.report(no_grad(|| model.search(&prompt, options.fixed))?)?;
        end_step();
    }
    progress.finish()
}
