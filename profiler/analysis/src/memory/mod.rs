//! The account of a process's memory: its tensors at the peak and in each step, and the whole process.

mod picture;

use std::collections::VecDeque;
use std::sync::Arc;

use dltop_trace::Resident;

pub use picture::{Holder, Kinds, LineHolding, MemoryKind, Picture, Provenance};

use crate::resolve::{Context, Event, Span};
use crate::timeline;

/// The steps' pictures have so many parts in all. Earlier ones keep only their totals.
const MAX_PARTS: usize = 1 << 17;
/// How many readings of resident memory are kept, evenly over the run.
const MAX_READINGS: usize = 256;

/// Where a process's memory is.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct MemoryAccount {
    /// Its tensors when they were largest.
    pub peak: Picture,
    /// The step of that moment, if it was in one that was captured.
    pub peak_step: Option<u64>,
    /// Its tensors as they were last seen.
    pub latest: Picture,
    /// The index of each of its latest captured steps, with the tensors at that step's own peak.
    pub steps: Vec<(u64, Picture)>,
    /// Its resident memory over the run, the latest reading last.
    pub resident: Vec<Resident>,
}

impl MemoryAccount {
    /// The tensors at one step's own peak.
    pub fn step(&self, index: u64) -> Option<&Picture> {
        self.steps.iter().rfind(|(step, _)| *step == index).map(|(_, picture)| picture)
    }
}

/// Keeps what the account needs of the past.
#[derive(Clone, Default)]
pub(crate) struct History {
    steps: VecDeque<(u64, Picture)>,
    /// How many of the first of those have lost their parts, and how many parts the others have.
    bare_steps: usize,
    parts: usize,
    /// A moment of the run's peak, and its step.
    peak_step: Option<(u64, u64)>,
    /// Whether the step under way has taken in earlier ones, whose peaks are not in its picture.
    is_joined: bool,
    readings: Thinned<Resident>,
}

impl History {
    #[inline]
    pub fn observe(&mut self, event: &Event, context: &Context) {
        match event {
            Event::StepEnded(step) if context.has_holdings() => self.end_step(step.index, context),
            Event::StepsWithdrawn => {
                *self = Self { readings: std::mem::take(&mut self.readings), ..Self::default() };
            }
            Event::StepsJoined(_) => self.is_joined = true,
            Event::Resident(resident) => self.readings.push(**resident),
            _ => {}
        }
    }

    pub fn account(&self, context: &Context) -> Option<Arc<MemoryAccount>> {
        let holdings = context.has_holdings().then_some(&context.holdings)?;
        let is_the_peak = |(moment, _): &(u64, u64)| *moment == holdings.moment_of_peak();
        let open_step = context.step.filter(|_| holdings.has_peaked_in_step());
        Some(Arc::new(MemoryAccount {
            peak: holdings.picture(Some(Span::Run)),
            peak_step: open_step.or(self.peak_step.filter(is_the_peak).map(|(_, step)| step)),
            latest: holdings.picture(None),
            steps: self.steps.iter().cloned().collect(),
            resident: self.readings.all(),
        }))
    }

    fn end_step(&mut self, index: u64, context: &Context) {
        let holdings = &context.holdings;
        if holdings.has_peaked_in_step() {
            self.peak_step = Some((holdings.moment_of_peak(), index));
        }
        if std::mem::take(&mut self.is_joined) {
            return;
        }
        let picture = holdings.last_step().clone();
        if self.steps.len() == timeline::KEPT {
            self.parts -= self.steps.pop_front().map_or(0, |(_, old)| old.parts.len());
            self.bare_steps = self.bare_steps.saturating_sub(1);
        }
        self.parts += picture.parts.len();
        self.steps.push_back((index, picture));
        while self.parts > MAX_PARTS && self.bare_steps + 1 < self.steps.len() {
            self.parts -= std::mem::take(&mut self.steps[self.bare_steps].1.parts).len();
            self.bare_steps += 1;
        }
    }
}

/// A series that drops every other entry as it fills, and always has its latest.
#[derive(Clone)]
pub(crate) struct Thinned<T> {
    kept: Vec<T>,
    latest: Option<T>,
    seen: u64,
    stride: u64,
}

impl<T> Default for Thinned<T> {
    fn default() -> Self {
        Self { kept: Vec::new(), latest: None, seen: 0, stride: 1 }
    }
}

impl<T: Copy> Thinned<T> {
    pub fn push(&mut self, entry: T) {
        if self.kept.len() == MAX_READINGS {
            self.kept = self.kept.iter().step_by(2).copied().collect();
            self.stride *= 2;
        }
        let is_kept = self.seen.is_multiple_of(self.stride);
        self.kept.extend(is_kept.then_some(entry));
        self.latest = (!is_kept).then_some(entry);
        self.seen += 1;
    }

    pub fn all(&self) -> Vec<T> {
        self.kept.iter().copied().chain(self.latest).collect()
    }
}
