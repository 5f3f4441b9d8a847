//! Keeps a sample of the last result that each module has computed in a pass.

use dltop_pytorch_core::{Name, Stack, TopLevelOp};
use dltop_trace::{Activation, Measure, NameId, OpId};
use foldhash::HashMap;

use super::models::Layer;
use super::samples::{Draft, Sample, Samples};
use crate::sys::Tensor;

const MAX_ELEMENTS: usize = 1024;
/// A module's later ops in a pass are not sampled, nor are any once the pass has had so many.
const MAX_OPS_OF_A_LAYER: u32 = 48;
const MAX_OPS: u32 = 2048;

#[derive(Clone)]
struct Output {
    op: OpId,
    stack: Option<&'static Stack>,
    sample: Sample,
}

#[derive(Default)]
struct Seen {
    output: Option<Output>,
    ops: u32,
    /// The name of its own ops, while they all have one.
    only_op: Option<Name>,
}

#[derive(Default)]
pub struct Pass {
    pub step: u64,
    /// By the module's address.
    layers: HashMap<usize, Seen>,
    ops: u32,
}

impl Pass {
    pub fn new(step: u64) -> Self {
        Self { step, ..Self::default() }
    }

    /// Takes an op of the module at `address`. Returns whether more ops are wanted.
    pub fn add(
        &mut self,
        layers: &HashMap<usize, Layer>,
        samples: &mut Samples,
        address: usize,
        op: &TopLevelOp,
        result: Tensor<'_>,
    ) -> bool {
        let Some(layer) = layers.get(&address) else { return true };
        let own = self.layers.entry(address).or_default();
        own.ops += 1;
        self.ops += 1;
        own.only_op =
            (own.ops == 1 || own.only_op.as_ref() == Some(&op.name)).then(|| op.name.clone());
        let is_wanted = own.ops <= MAX_OPS_OF_A_LAYER && self.ops < MAX_OPS;
        // A module of one op keeps an earlier call's result. Any other would keep a part of its work.
        let keeps_its_own = !is_wanted && layer.is_leaf && own.only_op.is_some();
        let sample = is_wanted.then(|| samples.take(result, MAX_ELEMENTS)).flatten();
        let output = sample.map(|sample| Output { op: op.id, stack: op.stack, sample });
        let outwards = std::iter::successors(Some(address), |it| Some(layers.get(it)?.parent));
        for module in outwards.skip(keeps_its_own.into()).take_while(|&it| it != 0) {
            self.layers.entry(module).or_default().output.clone_from(&output);
        }
        self.ops < MAX_OPS
    }

    /// Writes the results, in the order of their ops and each module after those in it.
    pub fn finish(self, layers: &HashMap<usize, Layer>, samples: &mut Samples) {
        let named = |(address, seen): (usize, Seen)| {
            Some((layers.get(&address)?.name.clone(), seen.output?))
        };
        let mut outputs: Vec<_> = self.layers.into_iter().filter_map(named).collect();
        outputs.sort_by(|(a, first), (b, second)| first.op.cmp(&second.op).then(b.cmp(a)));
        outputs.dedup_by(|(a, _), (b, _)| a == b);
        for (name, Output { op, stack, sample }) in outputs {
            let (layer, measure) = (NameId::default(), Measure::default());
            let record = Activation { step: self.step, layer, op, stack: None, measure };
            samples.push(Draft::Activation(record, sample), [Some(name), None], stack);
        }
    }
}
