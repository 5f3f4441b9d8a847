//! Samples, and transforms of them.

use serde::{Deserialize, Serialize};

use super::Failure;
use crate::Generator;

/// Items that can be fetched by position. A `Vec` is one.
pub trait Dataset: Send + Sync + 'static {
    /// A [`Loader`](super::Loader) needs this to be a `Vec` of tensors.
    type Item;

    /// How many items it has.
    fn count(&self) -> usize;

    /// One item. `generator` depends only on the loader's seed, the epoch and `index`, so random
    /// transforms give the same items with any workers.
    fn fetch(&self, index: usize, generator: &mut Generator) -> Result<Self::Item, Failure>;

    /// The same items, each passed through `transform` when it is fetched.
    fn map<T: Transform<Self::Item>>(self, transform: T) -> Mapped<Self, T>
    where
        Self: Sized,
    {
        Mapped { source: self, transform }
    }
}

/// A step from one form of an item to the next. A closure is one; for worker processes it has to
/// be a type that can be serialised.
pub trait Transform<Item>: Send + Sync + 'static {
    /// The next form.
    type Output;

    /// Transforms one item.
    fn apply(&self, item: Item, generator: &mut Generator) -> Result<Self::Output, Failure>;
}

/// The dataset that [`Dataset::map`] returns.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mapped<D, T> {
    source: D,
    transform: T,
}

impl<D: Dataset, T: Transform<D::Item>> Dataset for Mapped<D, T> {
    type Item = T::Output;

    fn count(&self) -> usize {
        self.source.count()
    }

    fn fetch(&self, index: usize, generator: &mut Generator) -> Result<T::Output, Failure> {
        self.transform.apply(self.source.fetch(index, generator)?, generator)
    }
}

impl<T: Clone + Send + Sync + 'static> Dataset for Vec<T> {
    type Item = T;

    fn count(&self) -> usize {
        self.len()
    }

    fn fetch(&self, index: usize, _: &mut Generator) -> Result<T, Failure> {
        Ok(self.get(index).ok_or_else(|| format!("there is no item {index}"))?.clone())
    }
}

impl<Item, Output, F> Transform<Item> for F
where
    F: Fn(Item, &mut Generator) -> Result<Output, Failure> + Send + Sync + 'static,
{
    type Output = Output;

    fn apply(&self, item: Item, generator: &mut Generator) -> Result<Output, Failure> {
        self(item, generator)
    }
}
