//! Follows a batch through a model that is not being trained.
//!
//! Once such a model's results have reached something that is, each batch is hashed sample by sample as
//! it enters, and its results are sketched as they leave. A program that only infers is never read.

use std::hash::{BuildHasher, Hasher};

use dltop_trace::Sketch;
use foldhash::HashMap;
use foldhash::quality::{FixedState, RandomState};

use super::elements::{Elements, Line, Memory};
use super::{Look, Purpose};
use crate::op::{Argument, TopLevelOp};
use crate::schema::{Arithmetic, Kind};
use crate::storages::Storages;
use crate::tensor::WeakHandle;

/// A larger batch is not followed.
const MAX_SAMPLES: u64 = 4096;
/// What is read of each sample, and of each sample's result.
const HASHED_ELEMENTS: u64 = 1024;
const SKETCHED_ELEMENTS: u64 = 64;
/// The looks in one step for one model.
const MAX_LOOKS: u8 = 16;
/// On a GPU each look waits, which the few frozen layers before an adapter are not worth.
const MIN_DEPTH_ON_A_DEVICE: u8 = 4;

/// Says of a value that it comes from a batch and from untrained weights alone.
#[derive(Clone, Copy)]
pub(crate) struct Frozen {
    /// The number of the stack at which the batch entered the model.
    entry: u32,
    samples: u16,
    /// The products on the way.
    depth: u8,
}

/// A stack at which batches enter a model whose results feed training.
#[derive(Default)]
struct Entry {
    /// The step in which a batch was last hashed, and the looks in it.
    step: u64,
    looks: u8,
}

#[derive(Default)]
pub(super) struct Entries {
    pub has_trained: bool,
    wanted: HashMap<u32, Entry>,
    /// Short samples could be guessed from a hash with no secret in it.
    secret: RandomState,
}

impl Entries {
    /// Sees an op that is a product, or reads what one has made.
    pub fn follow<W: WeakHandle>(
        &mut self,
        op: &mut TopLevelOp,
        storages: &mut Storages<W>,
        step: u64,
    ) {
        if matches!(op.kind, Kind::View | Kind::Wrap | Kind::Uninitialised) {
            return;
        }
        let learns = op.arguments.iter().any(|it| it.graph_place.is_some() || it.is_trained);
        if learns || op.hasher.is_none() {
            if learns || self.has_trained {
                self.leave(op, storages, step);
            }
            return;
        }
        let is_product = op.arithmetic == Some(Arithmetic::Product);
        let origins = || op.arguments.iter().map(|it| it.contents.origin);
        if !origins().any(|origin| origin.is_from_model) {
            return self.enter(op, step);
        }
        if origins().all(|origin| origin.frozen.is_some() || !origin.is_from_model) {
            // Of equals, the first argument's batch is followed: tokens come before their types.
            let frozen = origins().filter_map(|origin| origin.frozen).rev();
            let frozen = frozen.max_by_key(|it| (it.samples, it.depth));
            op.origin.frozen =
                frozen.map(|it| Frozen { depth: it.depth.saturating_add(is_product.into()), ..it });
        }
    }

    fn enter(&mut self, op: &mut TopLevelOp, step: u64) {
        let Some((argument, stack)) = op.argument_at(op.data_position).zip(op.stack) else {
            return;
        };
        let meta = op.arguments[argument].tensor.meta.as_ref();
        let samples = meta.filter(|it| it.shape.len() > 1).map_or(0, |it| it.shape[0]);
        if !(1..=MAX_SAMPLES).contains(&samples) {
            return;
        }
        op.origin.frozen = Some(Frozen { entry: stack.number, samples: samples as u16, depth: 1 });
        if let Some(entry) = self.wanted.get_mut(&stack.number) {
            let looks = if entry.step == step { entry.looks } else { 0 };
            if looks < MAX_LOOKS {
                *entry = Entry { step, looks: looks + 1 };
                op.looks.push(Look {
                    argument,
                    purpose: Purpose::Samples { key: self.secret.hash_one(0) },
                });
            }
        }
    }

    fn leave<W: WeakHandle>(&mut self, op: &mut TopLevelOp, storages: &mut Storages<W>, step: u64) {
        let min_depth = if op.device.is_some() { MIN_DEPTH_ON_A_DEVICE } else { 0 };
        for (argument, Argument { contents, tensor, .. }) in op.arguments.iter().enumerate() {
            let Some(frozen) = contents.origin.frozen.filter(|it| it.depth >= min_depth) else {
                continue;
            };
            let entry = self.wanted.entry(frozen.entry).or_default();
            let Some(tracked) = storages.get(tensor.storage.address) else { continue };
            if entry.step == step
                && (1..MAX_LOOKS).contains(&entry.looks)
                && !std::mem::replace(&mut tracked.contents.origin.is_sketched, true)
            {
                entry.looks += 1;
                let purpose = Purpose::Results { samples: frozen.samples.into() };
                op.looks.push(Look { argument, purpose });
            }
        }
    }
}

/// A hash of each sample of a batch. Tokens are hashed without the padding at their end, whose length
/// depends on the batch. Of anything else the middle is, as the edge of a picture is often blank.
pub(super) fn hashes(batch: &Elements<'_, impl Memory>, key: u64) -> Option<Vec<u64>> {
    let are_tokens = batch.meta.shape.len() == 2 && batch.meta.dtype.name.starts_with('i');
    let (stride, length) = innermost_run(batch, 0);
    let read = length.min(HASHED_ELEMENTS);
    let skipped = if are_tokens { 0 } else { (length - read) / 2 };
    let state = FixedState::with_seed(key);
    let hash = |sample| {
        let line = batch.line(sample * batch.stride(0) + skipped * stride, stride, read)?;
        let kept = if are_tokens { without_padding(&line) } else { read };
        let mut hasher = state.build_hasher();
        match stride {
            1 => hasher.write(&line.span()[..kept as usize * usize::from(batch.meta.dtype.bytes)]),
            _ => (0..kept).for_each(|index| hasher.write(line.bytes_at(index))),
        }
        Some(hasher.finish())
    };
    (0..batch.meta.shape[0]).map(hash).collect()
}

/// The longest sample of a batch has no padding, and ends in a run of one. So a run of one is kept,
/// unless it is a zero, the usual padding.
fn without_padding(tokens: &Line<'_, impl Memory>) -> u64 {
    match tokens.final_run() {
        1 if tokens.at(tokens.length - 1) != 0.0 => tokens.length,
        run if run == tokens.length => 1,
        run => tokens.length - run,
    }
}

/// A sketch of each sample's result. It is taken at the start, which padding leaves alone.
pub(super) fn sketches(results: &Elements<'_, impl Memory>, samples: u64) -> Option<Vec<Sketch>> {
    let shape = &results.meta.shape;
    let axis = shape.iter().position(|&length| length == samples);
    // Or else the samples' axis has been merged with the next.
    let axis = axis.or_else(|| shape.first()?.is_multiple_of(samples).then_some(0))?;
    let distance = shape[axis] / samples * results.stride(axis);
    let (stride, length) = innermost_run(results, axis);
    let sketch = |sample| {
        let line = results.line(sample * distance, stride, length.min(SKETCHED_ELEMENTS))?;
        let (mut projection, mut squares) = (0.0, 0.0);
        for (value, index) in line.values().zip(1_u32..) {
            let weight = f64::from(index.wrapping_mul(0x9e37_79b9) as i32) / f64::from(i32::MAX);
            projection += value * weight;
            squares += value * value;
        }
        Some(Sketch { projection: projection as f32, norm: squares.sqrt() as f32 })
    };
    (0..samples).map(sketch).collect()
}

/// The stride and the length of the longest even run of elements within one sample.
fn innermost_run(tensor: &Elements<'_, impl Memory>, samples_axis: usize) -> (u64, u64) {
    let axes = (0..tensor.meta.shape.len()).filter(|&axis| axis != samples_axis);
    let mut axes: Vec<_> = axes.map(|at| (tensor.stride(at), tensor.meta.shape[at])).collect();
    axes.retain(|&(stride, length)| stride > 0 && length != 1);
    axes.sort_unstable();
    let Some((&(stride, mut length), rest)) = axes.split_first() else { return (1, 1) };
    for &(outer_stride, outer_length) in rest {
        if outer_stride == stride * length {
            length *= outer_length;
        }
    }
    (stride, length)
}
