//! Reads a few elements of chosen tensors, for what lineage cannot show: samples that come round
//! again, results that keep their prefix, and padding.
//!
//! [`Planner`] decides under the probe's lock what to read, by counts alone. The caller then has each
//! [`Look`] taken with the lock released.

mod elements;
mod frozen;
mod padding;
mod prefix;

use dltop_trace::{Fact, Phase};
use foldhash::HashMap;

pub use elements::Memory;
pub(crate) use frozen::Frozen;
pub(crate) use padding::PaddingSign;
pub use prefix::Prefixes;

use crate::op::TopLevelOp;
use crate::schema::Arithmetic;
use crate::storages::Storages;
use crate::tensor::WeakHandle;
use elements::Elements;

/// A read from a GPU waits for it. So padding is looked for there in a stack's first steps, and then seldom.
const FIRST_STEPS_ON_A_DEVICE: u64 = 4;
const INTERVAL_ON_A_DEVICE: u64 = 32;

/// Something to read in an argument, before its op runs.
#[derive(Clone, Copy)]
pub struct Look {
    /// The index of the argument.
    pub argument: usize,
    purpose: Purpose,
}

#[derive(Clone, Copy)]
enum Purpose {
    Samples { key: u64 },
    Results { samples: u32 },
    Padding(PaddingSign),
}

impl Look {
    /// Reads the argument's `memory`, and adds what that shows to the op's facts.
    pub fn take(self, op: &mut TopLevelOp, memory: &impl Memory) {
        let input = op.arguments[..self.argument].iter().filter(|it| it.tensor.meta.is_some());
        let input = input.count() as u32;
        let Some(meta) = &op.arguments[self.argument].tensor.meta else { return };
        let elements = Elements { meta, memory };
        let fact = match self.purpose {
            Purpose::Samples { key } => {
                frozen::hashes(&elements, key).map(|hashes| Fact::Samples { input, hashes })
            }
            Purpose::Results { samples } => frozen::sketches(&elements, samples.into())
                .map(|sketches| Fact::Results { input, sketches }),
            Purpose::Padding(sign) => sign.read(&elements, &op.scalars),
        };
        op.facts.extend(fact);
    }
}

/// The steps in which a stack has run.
#[derive(Default)]
struct Visits {
    count: u64,
    latest: u64,
}

#[derive(Default)]
pub(crate) struct Planner {
    step: u64,
    entries: frozen::Entries,
    /// By the number of the stack.
    padded: HashMap<u32, Visits>,
}

impl Planner {
    pub fn begin_step(&mut self) {
        self.step += 1;
    }

    /// Gives an op its looks, and notes in its origin what model its results come from.
    #[inline]
    pub fn plan<W: WeakHandle>(&mut self, op: &mut TopLevelOp, storages: &mut Storages<W>) {
        match op.context.phase {
            Phase::Forward | Phase::Input if !op.is_update => {}
            _ => return self.entries.has_trained = true,
        }
        op.origin.is_from_model = op.arithmetic == Some(Arithmetic::Product)
            || op.arguments.iter().any(|it| it.contents.origin.is_from_model);
        if op.origin.is_from_model {
            self.entries.follow(op, storages, self.step);
        }
        if op.padding.is_some() {
            self.plan_padding(op);
        }
    }

    /// Layers share a stack and a mask, so one look a step is enough.
    fn plan_padding(&mut self, op: &mut TopLevelOp) {
        let Some(((position, sign), stack)) = op.padding.zip(op.stack) else { return };
        let Some(argument) = op.argument_at(position) else { return };
        if !op.arguments[argument].tensor.meta.as_ref().is_some_and(|meta| sign.suits(meta)) {
            return;
        }
        let visits = self.padded.entry(stack.number).or_default();
        if visits.count > 0 && visits.latest == self.step {
            return;
        }
        *visits = Visits { count: visits.count + 1, latest: self.step };
        if op.device.is_none()
            || self.step.is_multiple_of(INTERVAL_ON_A_DEVICE)
            || visits.count <= FIRST_STEPS_ON_A_DEVICE
        {
            op.looks.push(Look { argument, purpose: Purpose::Padding(sign) });
        }
    }
}
