//! Reads what modules, optimisers and loaders know of training. It runs none of the program's code.

use super::frames::Frames;
use super::objects::{Gil, Object};
use crate::sys::Tensor;

/// How deep in lists and dicts a batch's tensors are looked for.
const BATCH_DEPTH: usize = 3;
/// The attributes in which layers keep the share of elements that they drop.
const DROP_RATES: [&std::ffi::CStr; 4] =
    [c"dropout", c"dropout_p", c"attention_dropout", c"drop_prob"];

/// A parameter.
#[derive(Clone, Copy)]
pub struct Weight<'a> {
    pub tensor: Tensor<'a>,
    /// This rank's part, if it is distributed.
    pub shard: Option<Tensor<'a>>,
}

pub enum Rate<'a> {
    Number(f64),
    Tensor(Tensor<'a>),
}

/// One of torch's own ranges, which is about to end.
pub enum Ending<'a> {
    Update { optimizer: Object<'a> },
    Fetch { workers: u64, index: u64, tensors: Vec<Tensor<'a>> },
}

impl<'a> Object<'a> {
    pub fn is_training(self, gil: Gil<'a>) -> bool {
        self.field(gil, c"training").and_then(|it| it.whole_number(gil)) != Some(0)
    }

    pub fn drops_elements(self, gil: Gil<'a>) -> bool {
        let own = self.class_name().contains("Dropout").then_some(c"p");
        let mut rates = own.into_iter().chain(DROP_RATES);
        rates.any(|name| self.field(gil, name).and_then(|it| it.real_number(gil)) > Some(0.0))
    }

    pub fn has_running_statistics(self, gil: Gil<'a>) -> bool {
        let is_on = self.field(gil, c"track_running_stats").and_then(|it| it.whole_number(gil));
        is_on == Some(1)
            && self.field(gil, c"momentum").and_then(|it| it.real_number(gil)) != Some(0.0)
    }

    /// A module's own parameters.
    pub fn named_weights(self, gil: Gil<'a>) -> Vec<(String, Weight<'a>)> {
        let pairs = self.field(gil, c"_parameters").into_iter().flat_map(|table| table.pairs(gil));
        pairs
            .filter_map(|(name, it)| Some((name.characters(gil)?.collect(), it.weight(gil)?)))
            .collect()
    }

    /// An optimiser's parameters.
    pub fn optimized_weights(self, gil: Gil<'a>) -> Vec<Weight<'a>> {
        let lists = self.groups(gil).into_iter().filter_map(|group| group.entry(gil, c"params"));
        lists.flat_map(|list| list.items(gil)).filter_map(|it| it.weight(gil)).collect()
    }

    /// The learning rate of each of an optimiser's groups.
    pub fn rates(self, gil: Gil<'a>) -> impl Iterator<Item = Rate<'a>> {
        let rates = self.groups(gil).into_iter().filter_map(move |group| group.entry(gil, c"lr"));
        rates.filter_map(move |it| {
            it.real_number(gil).map(Rate::Number).or_else(|| it.tensor(gil).map(Rate::Tensor))
        })
    }

    /// A gradient scaler's factor.
    pub fn scale(self, gil: Gil<'a>) -> Option<Tensor<'a>> {
        self.field(gil, c"_scale")?.tensor(gil)
    }

    fn groups(self, gil: Gil<'a>) -> Vec<Self> {
        self.field(gil, c"param_groups").map(|it| it.items(gil)).unwrap_or_default()
    }

    fn weight(self, gil: Gil<'a>) -> Option<Weight<'a>> {
        let tensor = self.tensor(gil)?;
        let shard = tensor.meta().is_none().then(|| self.local_tensor(gil)?.tensor(gil)).flatten();
        Some(Weight { tensor, shard })
    }

    fn batch(self, gil: Gil<'a>) -> Vec<Tensor<'a>> {
        let mut found = Vec::new();
        // A tokenizer's batch keeps its tensors in a dict of its own.
        let inner =
            (self.class_name() == "BatchEncoding").then(|| self.field(gil, c"data")).flatten();
        inner.unwrap_or(self).find_tensors(gil, BATCH_DEPTH, &mut found);
        found
    }
}

impl<'a> Frames<'a> {
    /// The range whose `__exit__` is the innermost frame. An update within another's is part of that.
    pub fn ending(self, gil: Gil<'a>) -> Option<Ending<'a>> {
        let depth = self.positions().len().checked_sub(2)?;
        if self.is_updating(depth) {
            let optimizer = self.local(gil, depth, "self")?;
            return (!(0..depth).any(|outer| self.is_updating(outer)))
                .then_some(Ending::Update { optimizer });
        }
        if !self.runs(depth, "__next__", "/data/dataloader.py") {
            return None;
        }
        let iterator = self.local(gil, depth, "self")?;
        let [workers, yielded] = [c"_num_workers", c"_num_yielded"]
            .map(|name| iterator.field(gil, name)?.whole_number(gil));
        let workers = workers.filter(|&workers| workers > 1)?;
        Some(Ending::Fetch {
            workers,
            index: yielded?.checked_sub(1)?,
            tensors: self.local(gil, depth, "data")?.batch(gil),
        })
    }

    /// The gradient scaler that has called the optimiser's step.
    pub fn scaler(self, gil: Gil<'a>) -> Option<Object<'a>> {
        let depth =
            (0..self.positions().len()).find(|&it| self.runs(it, "step", "grad_scaler.py"))?;
        self.local(gil, depth, "self")
    }

    /// The tensors that the module which is being called was given.
    pub fn module_inputs(self, gil: Gil<'a>) -> Vec<Tensor<'a>> {
        let depth = self.positions().len().saturating_sub(2);
        let arguments =
            ["args", "kwargs"].into_iter().filter_map(|name| self.local(gil, depth, name));
        arguments.flat_map(|it| it.batch(gil)).collect()
    }

    /// Whether the backward pass that is starting stores its gradients, as `autograd.grad` does not.
    pub fn is_accumulating(self) -> bool {
        let mut depths = (0..self.positions().len()).rev().take(2);
        depths.any(|depth| self.runs(depth, "backward", "/autograd/__init__.py"))
    }
}
