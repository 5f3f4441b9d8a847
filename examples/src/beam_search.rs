//! A beam search over a recurrent language model.
//!
//! To extend a hypothesis, it runs the model over all of its tokens again, though it ran all but
//! the last a moment ago. The mended form carries each hypothesis's state along. The operation
//! cache finds the shared prefixes by itself, because equal tokens are equal tensors.

use dltop_runtime::{Embedding, Generator, Gru, Linear, Result, Tensor, end_step, no_grad};

use crate::progress::Progress;
use crate::{Failure, Options};

pub const FILE: &str = file!();

const TOKENS: usize = 200;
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
    fn advance(&self, state: &Tensor, token: i64) -> Result<Tensor> {
        self.cell.step(&self.tokens.forward(&Tensor::from_slice(&[token], &[1])?)?, state)
    }

    fn replay(&self, prompt: &Tensor, tokens: &[i64]) -> Result<Tensor> {
        let mut state = prompt.clone();
        for &token in tokens {
            state = self.advance(&state, token)?;
        }
        Ok(state)
    }

    /// The score of the best continuation of `prompt`.
    fn search(&self, prompt: &Tensor, mended: bool) -> Result<f32> {
        let mut beam = vec![Hypothesis { tokens: vec![0], score: 0.0, state: prompt.clone() }];
        for position in 0..LENGTH {
            let mut candidates = Vec::new();
            for Hypothesis { tokens, score, state } in &beam {
                let state = if mended {
                    self.advance(state, tokens[position])?
                } else {
                    self.replay(prompt, tokens)?
                };
                let (scores, next) = self.output.forward(&state)?.log_softmax()?.top_k(BEAM, -1)?;
                for (gain, token) in scores.to_vec::<f32>()?.into_iter().zip(next.to_vec()?) {
                    let tokens = [tokens, &[token][..]].concat();
                    candidates.push(Hypothesis {
                        tokens,
                        score: score + gain,
                        state: state.clone(),
                    });
                }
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
    while progress.goes_on() {
        let prompt = generator.normal(&[1, WIDTH], 1.0)?;
        progress.report(no_grad(|| model.search(&prompt, options.fixed))?)?;
        end_step();
    }
    progress.finish()
}
