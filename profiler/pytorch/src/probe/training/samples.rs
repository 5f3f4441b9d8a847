//! Takes samples of tensors, and turns them into records once their values are there.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use dltop_pytorch_core::{Event, Stack, TrainingEvent};
use dltop_record::ElementType;
use dltop_trace::measure::{self, Runs};
use dltop_trace::{Activation, Batch, Loss, Measure, Parameter, Record, Update};

use crate::probe::gpu::staging::Staging;
use crate::sys::Tensor;

/// A batch with fewer numbers could equal another by chance, or be guessed from its checksum.
const MIN_BATCH_ELEMENTS: usize = 16;
/// A GPU that never catches up must not fill the memory.
const MAX_WAITING: usize = 1 << 16;

/// Some of a tensor's elements. Those from a GPU come later, and are none if the copy fails.
#[derive(Clone, Default)]
pub struct Sample(Arc<OnceLock<Vec<f32>>>);

impl Sample {
    pub fn of(values: Vec<f32>) -> Self {
        Self(Arc::new(values.into()))
    }

    fn values(&self) -> &[f32] {
        self.0.get().map_or(&[], Vec::as_slice)
    }
}

/// A record that lacks its figures.
pub enum Draft {
    Whole(Record),
    Loss {
        record: Loss,
        value: Sample,
        scale: Option<Sample>,
    },
    Activation(Activation, Sample),
    Parameter {
        record: Parameter,
        weight: Option<Sample>,
        gradient: Option<Sample>,
        before: Option<Sample>,
    },
    Update(Update, Vec<Sample>),
    Batch(Batch, Vec<Sample>),
}

struct Waiting {
    draft: Draft,
    names: [Option<Arc<str>>; 2],
    stack: Option<&'static Stack>,
    /// How many copies from a GPU had been started before it.
    copies: u64,
}

#[derive(Default)]
pub struct Samples {
    staging: Staging<(Sample, ElementType)>,
    copies_started: u64,
    copies_done: u64,
    waiting: VecDeque<Waiting>,
    /// Counts the elements that have been taken.
    pub elements: u64,
}

impl Samples {
    /// Up to `limit` elements of a tensor that has no gaps in its memory.
    pub fn take(&mut self, tensor: Tensor<'_>, limit: usize) -> Option<Sample> {
        let (meta, storage) = (tensor.meta()?, tensor.storage()?);
        let (kind, span) = (ElementType::named(&meta.dtype.name)?, meta.span());
        if span.is_empty() || span.len() as u64 != meta.bytes() {
            return None;
        }
        let runs = Runs::over(meta.elements() as usize, limit);
        let (count, runs) = (runs.count * runs.length, runs.of_size(meta.dtype.bytes.into()));
        self.elements += count as u64;
        if meta.device.is_accelerator() {
            let sample = Sample::default();
            let has_started = self.staging.start(storage, span, runs, (sample.clone(), kind));
            self.copies_started += u64::from(has_started);
            return has_started.then_some(sample);
        }
        let (mut values, mut copy) = (Vec::with_capacity(count), Vec::new());
        let own = storage.bytes(span.clone());
        for run in runs.ranges() {
            let bytes = own.map(|own| &own[run.clone()]).or_else(|| {
                copy.resize(run.len(), 0);
                storage.copy_to(span.start + run.start, &mut copy).then_some(&copy[..])
            });
            kind.extend(&mut values, bytes?);
        }
        Some(Sample::of(values))
    }

    pub fn push(
        &mut self,
        draft: Draft,
        names: [Option<Arc<str>>; 2],
        stack: Option<&'static Stack>,
    ) {
        if self.waiting.len() < MAX_WAITING {
            self.waiting.push_back(Waiting { draft, names, stack, copies: self.copies_started });
        }
    }

    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Removes the records whose values have come.
    pub fn finished(&mut self) -> Vec<Event<'static>> {
        if !self.staging.is_empty() {
            self.staging.collect(|(sample, kind), bytes| {
                let mut values = Vec::new();
                kind.extend(&mut values, &bytes);
                sample.0.get_or_init(|| values);
                self.copies_done += 1;
            });
        }
        let ready = self.waiting.iter().take_while(|it| it.copies <= self.copies_done).count();
        let event = |Waiting { draft, names, stack, .. }| {
            Some(Event::Training(Box::new(TrainingEvent {
                record: complete(draft)?,
                names,
                stack,
            })))
        };
        self.waiting.drain(..ready).filter_map(event).collect()
    }
}

fn complete(draft: Draft) -> Option<Record> {
    let first = |sample: &Sample| sample.values().first().copied();
    let measure = |sample: &Sample| Measure::of(sample.values());
    Some(match draft {
        Draft::Whole(record) => record,
        Draft::Loss { record, value, scale } => {
            Loss { value: first(&value)? / scale.as_ref().map_or(Some(1.0), first)?, ..record }
                .into()
        }
        Draft::Activation(record, sample) => {
            Activation { measure: measure(&sample)?, ..record }.into()
        }
        Draft::Parameter { record, weight, gradient, before } => {
            let change = before
                .zip(weight.as_ref())
                .and_then(|(old, new)| measure::change(old.values(), new.values()));
            let [weight, gradient] = [weight, gradient].map(|it| measure(&it?));
            Parameter { weight, gradient, change, ..record }.into()
        }
        Draft::Update(record, rates) => {
            Update { rates: rates.iter().filter_map(first).collect(), ..record }.into()
        }
        Draft::Batch(record, samples) => {
            let values: Vec<_> = samples.iter().flat_map(Sample::values).copied().collect();
            let whole = Measure::of(&values)
                .filter(|it| !it.is_constant && values.len() >= MIN_BATCH_ELEMENTS);
            Batch { checksum: whole?.checksum, ..record }.into()
        }
    })
}
