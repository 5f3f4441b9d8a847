//! A bag-of-words classifier, fed by workers that look words up in a large vocabulary.
//!
//! It builds its pipeline anew for each epoch, vocabulary included. The fix is to build it once.
//! Warm-up loads an equal vocabulary only once in a process, and only where words are looked up:
//! with `--processes`, never in the parent.

use std::collections::HashMap;

use dltop_runtime::data::{self, Dataset, Loader, Mapped, Recipe, Resource, Transform};
use dltop_runtime::{AdamW, Embedding, Generator, Optimizer, Result, Tensor};
use serde::{Deserialize, Serialize};

use crate::progress::Progress;
use crate::{Failure, Options};

pub const FILE: &str = file!();

const WORDS: usize = 50_000;
const BATCH: usize = 32;
const WORKERS: usize = 2;

#[derive(Serialize, Deserialize)]
struct Vocabulary {
    words: usize,
}

impl Recipe for Vocabulary {
    type Loaded = HashMap<String, i64>;

    fn name(&self) -> String {
        "vocabulary".to_owned()
    }

    fn load(&self) -> Result<Self::Loaded, Failure> {
        Ok((0..self.words).map(|number| (format!("w{number}"), number as i64)).collect())
    }
}

/// A text and its class.
type Review = (String, i64);

#[derive(Serialize, Deserialize)]
struct Numericalize(Resource<Vocabulary>);

impl Transform<Review> for Numericalize {
    type Output = Vec<Tensor>;

    fn apply(&self, (text, class): Review, _: &mut Generator) -> Result<Vec<Tensor>, Failure> {
        let vocabulary = self.0.get()?;
        let numbers: Option<Vec<i64>> =
            text.split(' ').map(|word| vocabulary.get(word).copied()).collect();
        let numbers = numbers.ok_or("a word is not in the vocabulary")?;
        Ok(vec![Tensor::from_slice(&numbers, &[numbers.len()])?, Tensor::scalar(class)?])
    }
}

type Pipeline = Mapped<Vec<Review>, Numericalize>;

fn pipeline(reviews: &[Review], options: &Options) -> Result<Loader<Pipeline>> {
    let vocabulary = Resource::new(Vocabulary { words: WORDS });
    let loader = Loader::new(reviews.to_vec().map(Numericalize(vocabulary)), BATCH)?;
    if options.processes { loader.processes(WORKERS) } else { loader.threads(WORKERS) }
}

/// A review's class is the half of the vocabulary that its words come from.
fn review(generator: &mut Generator) -> Review {
    let class = generator.below(2);
    let words = (0..16).map(|_| format!("w{}", class * WORDS / 2 + generator.below(WORDS / 2)));
    (words.collect::<Vec<_>>().join(" "), class as i64)
}

pub fn train(options: &Options) -> Result<(), Failure> {
    data::serve::<Pipeline>();
    let mut generator = Generator::new(13);
    let reviews: Vec<_> = (0..3 * BATCH).map(|_| review(&mut generator)).collect();
    let mut model = Embedding::new(WORDS, 2, &mut generator)?;
    let mut optimizer = AdamW::new(0.02);
    let mut progress = Progress::new("loss", options);
    let mut kept = None;
    while progress.has_more_steps() {
        let mut loader = match kept.take() {
            Some(loader) => loader,
            None => pipeline(&reviews, options)?,
        };
        for batch in loader.epoch() {
            let batch = batch?;
            let loss = model.forward(&batch[0])?.mean_along(1)?.cross_entropy(&batch[1])?;
            progress.report(loss.item()?)?;
            optimizer.step(model.parameters(), &loss.backward()?)?;
            if !progress.has_more_steps() {
                break;
            }
        }
        kept = options.fixed.then_some(loader);
    }
    progress.finish()
}
