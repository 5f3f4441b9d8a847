//! Reverse-mode differentiation.

mod gradients;
mod sums;

use std::sync::Arc;

use dltop_trace::Phase;
use smallvec::SmallVec;

pub use gradients::Gradients;
use sums::PendingGrads;

use crate::call::next_serial;
use crate::context::{self, Context, Site};
use crate::error::{Error, Result};
use crate::{DType, Tensor};

/// The gradient of each of an op's inputs.
pub(crate) type InputGrads = SmallVec<[Tensor; 3]>;

type Inputs = SmallVec<[Option<Arc<Node>>; 2]>;

/// An op's backward function, which propagates its result's gradient to its inputs.
pub(crate) trait BackwardFn: Send + Sync + 'static {
    /// Adds to the pending gradient of each input that requires one.
    fn propagate<'a>(
        &self,
        gradient: &Tensor,
        inputs: &'a Inputs,
        sums: &mut PendingGrads<'a>,
    ) -> Result<()>;
}

/// A function from the result's gradient and an input's position to that input's gradient.
pub(crate) struct PerInput<F>(pub F);

/// A function from the result's gradient to those of all inputs.
pub(crate) struct AllInputs<F>(pub F);

/// A function that adds to an input's gradient so far, if there is one, and returns the sum. It
/// spares an op whose gradient is mostly zeros from writing them.
pub(crate) struct Accumulating<F>(pub F);

/// A parameter, which has no inputs to propagate to.
struct Leaf;

impl<F: Fn(&Tensor, usize) -> Result<Tensor> + Send + Sync + 'static> BackwardFn for PerInput<F> {
    fn propagate<'a>(
        &self,
        gradient: &Tensor,
        inputs: &'a Inputs,
        sums: &mut PendingGrads<'a>,
    ) -> Result<()> {
        for (position, input) in inputs.iter().enumerate() {
            if let Some(input) = input {
                sums.add(input, self.0(gradient, position)?)?;
            }
        }
        Ok(())
    }
}

impl<F: Fn(&Tensor) -> Result<InputGrads> + Send + Sync + 'static> BackwardFn for AllInputs<F> {
    fn propagate<'a>(
        &self,
        gradient: &Tensor,
        inputs: &'a Inputs,
        sums: &mut PendingGrads<'a>,
    ) -> Result<()> {
        let grads = inputs.iter().zip(self.0(gradient)?);
        grads
            .filter_map(|(input, grad)| Some((input.as_ref()?, grad)))
            .try_for_each(|(input, grad)| sums.add(input, grad))
    }
}

impl<F> BackwardFn for Accumulating<F>
where
    F: Fn(&Tensor, usize, Option<Tensor>) -> Result<Tensor> + Send + Sync + 'static,
{
    fn propagate<'a>(
        &self,
        gradient: &Tensor,
        inputs: &'a Inputs,
        sums: &mut PendingGrads<'a>,
    ) -> Result<()> {
        for (position, input) in inputs.iter().enumerate() {
            if let Some(input) = input {
                let earlier = sums.take(input);
                sums.add(input, self.0(gradient, position, earlier)?)?;
            }
        }
        Ok(())
    }
}

impl BackwardFn for Leaf {
    fn propagate<'a>(&self, _: &Tensor, _: &'a Inputs, _: &mut PendingGrads<'a>) -> Result<()> {
        Ok(())
    }
}

/// A node of the autograd graph: a parameter, or an op computed from one. It lives as long as a
/// tensor refers to it, directly or through other nodes.
pub(crate) struct Node<F: ?Sized = dyn BackwardFn> {
    /// Greater than that of every node that it was computed from.
    serial: u64,
    inputs: Inputs,
    /// Where its op was called. A parameter has none.
    site: Option<Site>,
    backward_fn: F,
}

impl Node {
    pub fn leaf() -> Arc<Self> {
        Arc::new(Node {
            serial: next_serial(),
            inputs: Inputs::new(),
            site: None,
            backward_fn: Leaf,
        })
    }

    /// `backward_fn` must hold its tensors without their graphs, or a long graph overflows the
    /// stack when it is dropped.
    #[inline]
    pub fn op(
        serial: u64,
        site: Site,
        inputs: &[&Tensor],
        backward_fn: impl BackwardFn,
    ) -> Arc<Self> {
        let inputs = match inputs {
            [left, right] => Inputs::from_buf([left.node.clone(), right.node.clone()]),
            _ => inputs.iter().map(|input| input.node.clone()).collect(),
        };
        Arc::new(Node { serial, inputs, site: Some(site), backward_fn })
    }
}

impl<F: ?Sized> Drop for Node<F> {
    /// Frees the graph in a loop, because recursion could overflow the stack.
    fn drop(&mut self) {
        // Unless a handle is its node's last, dropping it drops nothing else.
        let is_last = |input: &Arc<Node>| Arc::strong_count(input) == 1;
        let mut pending = Vec::new();
        pending.extend(self.inputs.iter_mut().filter_map(Option::take).filter(is_last));
        while let Some(mut input) = pending.pop() {
            if let Some(node) = Arc::get_mut(&mut input) {
                pending.extend(node.inputs.iter_mut().filter_map(Option::take).filter(is_last));
            }
        }
    }
}

impl Tensor {
    /// A parameter that starts with these values: a leaf that [`Tensor::backward`] finds the
    /// gradient of. It equals no other tensor, whatever it holds.
    #[track_caller]
    pub fn trainable(&self) -> Result<Self> {
        if let Err(cause) = self.dtype().expect(DType::F32) {
            return Err(Error::new("trainable", &[self.shape()], cause));
        }
        Ok(Self { node: Some(Node::leaf()), ..self.distinct_copy("trainable")? })
    }

    /// The gradients of this tensor, which must hold one number. The graph stays usable.
    #[track_caller]
    pub fn backward(&self) -> Result<Gradients> {
        let problem = match &self.node {
            Some(root) if self.elements() == 1 => {
                crate::training::backward_starting(self);
                let differentiate = || differentiate(&**root, self.full_like(1.0)?);
                return context::in_phase(Phase::Backward, context::site(), differentiate);
            }
            Some(_) => "it needs exactly one element",
            None => "it depends on no trainable tensor",
        };
        Err(Error::new("backward", &[self.shape()], problem))
    }

    /// An id that identifies this parameter across its updates.
    pub(crate) fn parameter_id(&self) -> Option<u64> {
        self.node.as_ref().filter(|node| node.site.is_none()).map(|node| node.serial)
    }
}

fn differentiate(root: &Node, seed: Tensor) -> Result<Gradients> {
    let backward = Context::current();
    let mut gradients = Gradients::default();
    let mut sums = PendingGrads::new(root, seed);
    // Newest first, so a node's gradient is complete when it is visited.
    while let Some((node, gradient)) = sums.take_newest() {
        let serial = node.serial;
        if node.site.is_none() {
            gradients.by_parameter.insert(serial, gradient);
            continue;
        }
        Context { site: node.site, forward: Some(serial), ..backward }
            .run(|| node.backward_fn.propagate(&gradient, &node.inputs, &mut sums))?;
    }
    Ok(gradients)
}
