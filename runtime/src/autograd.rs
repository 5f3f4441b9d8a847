//! Reverse-mode differentiation.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use dltop_trace::Phase;
use foldhash::HashMap;
use smallvec::SmallVec;

use crate::Tensor;
use crate::call::next_serial;
use crate::context::{self, Context, Site};
use crate::error::{Error, Result};

/// From a result's gradient and an input's position to that input's gradient.
type Formula = Box<dyn Fn(&Tensor, usize) -> Result<Tensor> + Send + Sync>;

/// A parameter, or an op on the way from one. It lives as long as a tensor leads to it.
pub(crate) struct Node {
    /// Greater than that of every node that it was computed from.
    serial: u64,
    inputs: SmallVec<[Option<Arc<Node>>; 3]>,
    op: Option<(Site, Formula)>,
}

impl Node {
    pub fn leaf() -> Arc<Self> {
        Arc::new(Self { serial: next_serial(), inputs: SmallVec::new(), op: None })
    }

    /// `formula` must hold its tensors detached, or dropping a long graph overflows the stack.
    pub fn op(serial: u64, site: Site, inputs: &[&Tensor], formula: Formula) -> Arc<Self> {
        let inputs = inputs.iter().map(|input| input.node().cloned()).collect();
        Arc::new(Self { serial, inputs, op: Some((site, formula)) })
    }
}

impl Drop for Node {
    /// Takes the graph apart in a loop: it may be deeper than the stack.
    fn drop(&mut self) {
        let mut pending = mem::take(&mut self.inputs);
        while let Some(input) = pending.pop() {
            if let Some(mut node) = input.and_then(Arc::into_inner) {
                pending.append(&mut node.inputs);
            }
        }
    }
}

/// The gradient of a loss with respect to each parameter that it depends on.
#[derive(Debug, Default)]
pub struct Gradients {
    by_parameter: HashMap<u64, Tensor>,
}

impl Gradients {
    /// The gradient for `parameter`, if the loss depends on it.
    pub fn get(&self, parameter: &Tensor) -> Option<&Tensor> {
        self.by_parameter.get(&parameter.parameter_id()?)
    }
}

impl Tensor {
    /// The gradients of this tensor, which must hold one number. The graph stays usable.
    #[track_caller]
    pub fn backward(&self) -> Result<Gradients> {
        let problem = match self.node() {
            Some(root) if self.layout().elements() == 1 => {
                return differentiate(root, Self::full(self.shape(), 1.0)?, context::site());
            }
            Some(_) => "it needs exactly one element",
            None => "it depends on no trainable tensor",
        };
        Err(Error::new("backward", &[self.shape()], problem))
    }

    /// What tells this parameter from others, through all its updates.
    pub(crate) fn parameter_id(&self) -> Option<u64> {
        self.node().filter(|node| node.op.is_none()).map(|node| node.serial)
    }
}

fn differentiate(root: &Node, seed: Tensor, caller: Site) -> Result<Gradients> {
    let backward = Context {
        records_gradients: false,
        phase: Phase::Backward,
        site: Some(caller),
        forward: None,
    };
    let mut gradients = Gradients::default();
    // Newest first, so a node's gradient is whole when its turn comes.
    let mut pending = BTreeMap::from([(root.serial, (root, seed))]);
    while let Some((serial, (node, gradient))) = pending.pop_last() {
        let Some((site, formula)) = &node.op else {
            gradients.by_parameter.insert(serial, gradient);
            continue;
        };
        Context { site: Some(site), forward: Some(serial), ..backward }.run(|| {
            for (position, input) in node.inputs.iter().enumerate() {
                let Some(input) = input else { continue };
                let mut sum = formula(&gradient, position)?;
                if let Some((_, earlier)) = pending.remove(&input.serial) {
                    sum = earlier.add(&sum)?;
                }
                pending.insert(input.serial, (input, sum));
            }
            Ok::<(), Error>(())
        })?;
    }
    Ok(gradients)
}
