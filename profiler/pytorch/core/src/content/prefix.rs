//! Finds the products whose results grow from call to call, and whether their old part stays the same.

use dltop_trace::{Fact, GenerationalMap, Growth, Phase, ValueId};
use smallvec::SmallVec;

use super::elements::{Elements, Memory};
use crate::op::TopLevelOp;
use crate::schema::Arithmetic;

/// The products of one pass that are remembered.
const MAX_PRODUCTS: usize = 1 << 12;
/// How many numbers of a position are compared.
const COMPARED: u64 = 64;
/// On a GPU each read waits, so a product is read only so often.
const MAX_READS_ON_A_DEVICE: u8 = 4;
/// By how much of their norm two results may differ by rounding: with four bytes or more, and with fewer.
const TOLERANCE: f64 = 5e-5;
const HALF_TOLERANCE: f64 = 2e-2;

/// A product's last call.
struct Last {
    shape: SmallVec<[u64; 5]>,
    /// Numbers from its last position, if it had grown.
    newest: Option<Vec<f64>>,
    reads: u8,
}

/// One thread's products, each by its stack and the weights that it or the product before it applies.
pub struct Prefixes {
    products: GenerationalMap<(u32, ValueId), Last>,
    weights: ValueId,
}

impl Default for Prefixes {
    fn default() -> Self {
        Self { products: GenerationalMap::new(MAX_PRODUCTS), weights: ValueId::default() }
    }
}

impl Prefixes {
    /// Sees an op that has its results. `open` gives the memory of the first, once that is ready.
    #[inline]
    pub fn observe<M: Memory>(
        &mut self,
        op: &mut TopLevelOp,
        open: impl FnOnce(&TopLevelOp) -> Option<M>,
    ) {
        if op.arithmetic == Some(Arithmetic::Product) && op.context.phase == Phase::Forward {
            let growth = self.compare(op, open);
            op.facts.extend(growth.map(Fact::Growth));
        }
    }

    fn compare<M: Memory>(
        &mut self,
        op: &TopLevelOp,
        open: impl FnOnce(&TopLevelOp) -> Option<M>,
    ) -> Option<Growth> {
        self.weights = weights_of(op).unwrap_or(self.weights);
        let meta = op.results.first()?.tensor.meta.as_ref()?;
        let key = (op.stack?.number, self.weights);
        let Some(last) = self.products.get(key) else {
            self.products.insert(key, Last { shape: meta.shape.clone(), newest: None, reads: 0 });
            return None;
        };
        if last.shape == meta.shape {
            return None;
        }
        let old_shape = std::mem::replace(&mut last.shape, meta.shape.clone());
        let before = last.newest.take();
        let mut changed =
            (0..meta.shape.len()).filter(|&at| old_shape.get(at) != meta.shape.get(at));
        let axis = changed.next().filter(|_| old_shape.len() == meta.shape.len())?;
        let (old_length, length) = (old_shape[axis], meta.shape[axis]);
        if old_length == 0 || length < old_length || meta.elements() == 0 {
            return None;
        }
        let mut growth = Growth { old_length, length, keeps_prefix: None };
        // Attention's scores grow along two axes, and have no position to compare.
        if let Some(second) = changed.next() {
            return (meta.shape[second] == length && changed.next().is_none()).then_some(growth);
        }
        if op.device.is_some() && last.reads >= MAX_READS_ON_A_DEVICE {
            return Some(growth);
        }
        last.reads = last.reads.saturating_add(1);
        let Some(memory) = open(op) else { return Some(growth) };
        let result = Elements { meta, memory: &memory };
        last.newest = numbers_at(&result, axis, length - 1);
        if let Some(before) = before {
            let tolerance = if meta.dtype.bytes < 4 { HALF_TOLERANCE } else { TOLERANCE };
            let is_at = |index| {
                numbers_at(&result, axis, index).is_some_and(|now| agree(&before, &now, tolerance))
            };
            // If the sequences lie end to end on one axis, the last has grown by only its share.
            let is_flattened = axis == 0 && meta.shape.len() == 2;
            growth.keeps_prefix = Some(is_at(old_length - 1) || is_flattened && is_at(length - 2));
        }
        Some(growth)
    }
}

/// The oldest matrix among the arguments that no product has made, and that is no mask.
fn weights_of(op: &TopLevelOp) -> Option<ValueId> {
    let mask = op.padding.filter(|(_, sign)| sign.is_a_mask()).map(|(position, _)| position);
    let fixed = op.inputs().filter(|(argument, meta)| {
        meta.shape.len() > 1
            && !argument.contents.origin.is_from_model
            && Some(argument.position) != mask
    });
    fixed.map(|(argument, _)| argument.contents.value).min()
}

/// Numbers from all along the features of the last sequence, at `index` on the axis that grows.
fn numbers_at(result: &Elements<'_, impl Memory>, axis: usize, index: u64) -> Option<Vec<f64>> {
    let shape = &result.meta.shape;
    let features = (0..shape.len()).rfind(|&at| at != axis && shape[at] > 1);
    let others = (0..shape.len()).filter(|&at| at != axis && Some(at) != features);
    let start: u64 = others.map(|at| (shape[at] - 1) * result.stride(at)).sum();
    let (length, stride) = features.map_or((1, 1), |at| (shape[at], result.stride(at)));
    let apart = length.div_ceil(COMPARED);
    let line = result.line(start + index * result.stride(axis), stride * apart, length / apart)?;
    Some(line.values().collect())
}

fn agree(before: &[f64], now: &[f64], tolerance: f64) -> bool {
    let difference: f64 = before.iter().zip(now).map(|(a, b)| (a - b).powi(2)).sum();
    difference.sqrt() <= tolerance * before.iter().map(|it| it * it).sum::<f64>().sqrt()
}
