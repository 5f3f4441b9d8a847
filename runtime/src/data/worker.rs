//! Making one batch, here or on a thread of its own.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::{io, thread};

use dltop_trace::Phase;
use serde::{Deserialize, Serialize};

use super::{Dataset, catch_panic};
use crate::context::{self, Context, Site};
use crate::{Device, Generator, Tensor, on_device};

/// The tensors of a batch, or why there are none.
pub(super) type Outcome = Result<Vec<Tensor>, String>;

/// What one batch is made of: each sample's position, and the generator for its transforms.
#[derive(Serialize, Deserialize)]
pub(super) struct BatchRequest(pub Vec<(usize, Generator)>);

impl BatchRequest {
    pub fn fill(self, dataset: &impl Dataset<Item = Vec<Tensor>>, site: Site) -> Outcome {
        // The transforms' ops keep their own lines.
        let context =
            Context { records_gradients: false, phase: Phase::Input, site: None, forward: None };
        let mut samples = Vec::with_capacity(self.0.len());
        for (index, mut generator) in self.0 {
            // One copy of a whole batch is far quicker than one for each sample.
            let fetch = || on_device(Device::Cpu, || dataset.fetch(index, &mut generator));
            let sample = context.run(|| catch_panic(fetch));
            samples.push(sample.map_err(|problem| format!("sample {index}: {problem}"))?);
        }
        let width = samples.first().map_or(0, Vec::len);
        if samples.iter().any(|sample| sample.len() != width) {
            return Err("the samples of a batch have different numbers of tensors".to_owned());
        }
        context::in_phase(Phase::Input, site, || {
            let column = |at: usize| samples.iter().map(|sample| &sample[at]).collect::<Vec<_>>();
            (0..width)
                .map(|at| Tensor::stack(&column(at), 0).map_err(|error| error.to_string()))
                .collect()
        })
    }
}

/// A thread that makes the requested batches in order, until it is dropped.
pub(super) struct Worker {
    requests: Option<Sender<BatchRequest>>,
    outcomes: Receiver<Outcome>,
    thread: Option<thread::JoinHandle<()>>,
    /// The number of requests whose outcome has not been received.
    pub pending: usize,
}

impl Worker {
    pub fn spawn(
        mut fill: impl FnMut(BatchRequest) -> Outcome + Send + 'static,
    ) -> io::Result<Self> {
        let (requests, inbox) = mpsc::channel();
        let (outbox, outcomes) = mpsc::channel();
        let work = move || _ = inbox.into_iter().try_for_each(|request| outbox.send(fill(request)));
        let thread = thread::Builder::new().name("loader".to_owned()).spawn(work)?;
        Ok(Self { requests: Some(requests), outcomes, thread: Some(thread), pending: 0 })
    }

    pub fn on_thread(
        dataset: Arc<impl Dataset<Item = Vec<Tensor>>>,
        site: Site,
    ) -> io::Result<Self> {
        Self::spawn(move |request| request.fill(&*dataset, site))
    }

    /// If the thread is gone, [`Worker::receive`] says so.
    pub fn send(&mut self, request: BatchRequest) {
        self.pending += 1;
        let _ = self.requests.as_ref().map(|requests| requests.send(request));
    }

    pub fn receive(&mut self) -> Outcome {
        self.pending -= 1;
        self.outcomes.recv().unwrap_or_else(|_| Err("a worker has stopped".to_owned()))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // With both channels closed, the thread stops after its current batch.
        self.requests = None;
        self.outcomes = mpsc::channel().1;
        let _ = self.thread.take().map(thread::JoinHandle::join);
    }
}
