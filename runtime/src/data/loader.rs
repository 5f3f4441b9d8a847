//! Batches of samples, made ahead of their use.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use dltop_trace::Phase;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::worker::{BatchRequest, Worker};
use super::{Dataset, process};
use crate::context::{self, Site};
use crate::{Device, Error, Generator, Result, Tensor, events};

/// The batches that each worker makes ahead.
const PREFETCH_BATCHES: usize = 2;

/// Stacks the samples of a dataset into batches. Its workers last from epoch to epoch, and do not
/// change the batches or their order. Samples are made on the CPU, and each batch is then moved to
/// [`Device::current`].
pub struct Loader<D> {
    dataset: Arc<D>,
    batch_size: usize,
    shuffles: bool,
    generator: Generator,
    workers: Vec<Worker>,
}

impl<D: Dataset<Item = Vec<Tensor>>> Loader<D> {
    /// A loader that works on the calling thread, in order. An epoch's last batch may be smaller.
    #[track_caller]
    pub fn new(dataset: D, batch_size: usize) -> Result<Self> {
        if batch_size == 0 {
            return Err(Error::new("loader", &[], "the batch size is 0"));
        }
        let (dataset, generator) = (Arc::new(dataset), Generator::new(0));
        Ok(Self { dataset, batch_size, shuffles: false, generator, workers: Vec::new() })
    }

    /// Takes the samples in a new random order in each epoch.
    pub fn shuffled(self) -> Self {
        Self { shuffles: true, ..self }
    }

    /// Seeds that order, and the generators that transforms are given.
    pub fn seed(self, seed: u64) -> Self {
        Self { generator: Generator::new(seed), ..self }
    }

    /// Makes the batches on `count` threads, which share the dataset and its resources.
    #[track_caller]
    pub fn threads(self, count: usize) -> Result<Self> {
        let (dataset, site) = (self.dataset.clone(), context::site());
        self.with_workers(count, || Worker::on_thread(dataset.clone(), site))
    }

    /// Makes the batches in `count` processes. Each is sent the serialised dataset, and so the
    /// recipes of its resources. The program must call [`serve`](super::serve) as it starts.
    #[track_caller]
    pub fn processes(self, count: usize) -> Result<Self>
    where
        D: Serialize + DeserializeOwned,
    {
        process::exit_if_worker();
        let recipe = postcard::to_stdvec(&*self.dataset);
        let site = context::site();
        self.with_workers(count, || {
            process::spawn::<D>(recipe.clone().map_err(io::Error::other)?, site)
        })
    }

    /// One pass over the dataset. A batch has one tensor for each that a sample has.
    #[track_caller]
    pub fn epoch(&mut self) -> Epoch<'_, D> {
        let mut positions: Vec<_> = (0..self.dataset.count()).collect();
        if self.shuffles {
            self.generator.shuffle(&mut positions);
        }
        // An epoch that was left early has batches that nobody wants.
        for worker in &mut self.workers {
            for _ in 0..worker.pending {
                drop(worker.receive());
            }
        }
        let generator = self.generator.fork();
        Epoch {
            loader: self,
            positions,
            generator,
            requested: 0,
            received: 0,
            site: context::site(),
        }
    }

    #[track_caller]
    fn with_workers(self, count: usize, spawn: impl FnMut() -> io::Result<Worker>) -> Result<Self> {
        match std::iter::repeat_with(spawn).take(count).collect() {
            Ok(workers) => Ok(Self { workers, ..self }),
            Err(error) => Err(Error::new("loader", &[], format!("cannot start a worker: {error}"))),
        }
    }
}

/// The batches of one pass over a dataset.
pub struct Epoch<'a, D> {
    loader: &'a mut Loader<D>,
    positions: Vec<usize>,
    generator: Generator,
    /// How many batches have been requested, and how many received.
    requested: usize,
    received: usize,
    site: Site,
}

impl<D> Epoch<'_, D> {
    fn next_request(&mut self) -> Option<BatchRequest> {
        let positions = self.positions.chunks(self.loader.batch_size).nth(self.requested)?;
        self.requested += 1;
        Some(BatchRequest(
            positions.iter().map(|&position| (position, self.generator.fork())).collect(),
        ))
    }
}

impl<D: Dataset<Item = Vec<Tensor>>> Iterator for Epoch<'_, D> {
    type Item = Result<Vec<Tensor>>;

    fn next(&mut self) -> Option<Self::Item> {
        let (started, workers) = (Instant::now(), self.loader.workers.len());
        let outcome = if workers == 0 {
            self.next_request()?.fill(&*self.loader.dataset, self.site)
        } else {
            while self.requested <= self.received + PREFETCH_BATCHES * workers
                && let Some(request) = self.next_request()
            {
                self.loader.workers[(self.requested - 1) % workers].send(request);
            }
            (self.received < self.requested)
                .then(|| self.loader.workers[self.received % workers].receive())?
        };
        self.received += 1;
        events::waited_for_batch(self.site, workers, started.elapsed());
        let batch = outcome.map_err(|problem| Error::at(self.site, "loader", &[], problem));
        let moved = |tensor: Tensor| match Device::current() {
            device if device == tensor.device() => Ok(tensor),
            device => context::in_phase(Phase::Input, self.site, || tensor.to_device(device)),
        };
        Some(batch.and_then(|batch| batch.into_iter().map(moved).collect()))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let left = self.positions.len().div_ceil(self.loader.batch_size) - self.received;
        (left, Some(left))
    }
}

impl<D: Dataset<Item = Vec<Tensor>>> ExactSizeIterator for Epoch<'_, D> {}
