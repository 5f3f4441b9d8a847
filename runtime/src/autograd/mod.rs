//! Reverse-mode differentiation.

mod gradients;
mod sums;

use std::sync::Arc;

use dltop_trace::Phase;
use smallvec::SmallVec;

pub use gradients::Gradients;
use sums::Sums;

use crate::call::next_serial;
use crate::context::{self, Context, Site};
use crate::error::{Error, Result};
use crate::{DType, Tensor};

/// The gradient of each of an op's inputs.
pub(crate) type Slopes = SmallVec<[Tensor; 3]>;

type Inputs = SmallVec<[Option<Arc<Node>>; 2]>;

/// How an op passes the gradient of its result on.
pub(crate) trait Formula: Send + Sync + 'static {
    /// Adds to the sum of each of `inputs` that is there.
    fn pass_on<'a>(&self, gradient: &Tensor, inputs: &'a Inputs, sums: &mut Sums<'a>)
    -> Result<()>;
}

/// A function from the result's gradient and an input's position to that input's gradient.
pub(crate) struct Separately<F>(pub F);

/// A function from the result's gradient to those of all inputs.
pub(crate) struct Jointly<F>(pub F);

/// A function that adds to an input's gradient so far, if there is one, and gives the sum. It
/// spares an op whose gradient is mostly zeros from writing them.
pub(crate) struct Cumulatively<F>(pub F);

/// A parameter, which passes nothing on.
struct Leaf;

impl<F: Fn(&Tensor, usize) -> Result<Tensor> + Send + Sync + 'static> Formula for Separately<F> {
    fn pass_on<'a>(
        &self,
        gradient: &Tensor,
        inputs: &'a Inputs,
        sums: &mut Sums<'a>,
    ) -> Result<()> {
        for (position, input) in inputs.iter().enumerate() {
            if let Some(input) = input {
                sums.add(input, self.0(gradient, position)?)?;
            }
        }
        Ok(())
    }
}

impl<F: Fn(&Tensor) -> Result<Slopes> + Send + Sync + 'static> Formula for Jointly<F> {
    fn pass_on<'a>(
        &self,
        gradient: &Tensor,
        inputs: &'a Inputs,
        sums: &mut Sums<'a>,
    ) -> Result<()> {
        let slopes = inputs.iter().zip(self.0(gradient)?);
        slopes
            .filter_map(|(input, slope)| Some((input.as_ref()?, slope)))
            .try_for_each(|(input, slope)| sums.add(input, slope))
    }
}

impl<F> Formula for Cumulatively<F>
where
    F: Fn(&Tensor, usize, Option<Tensor>) -> Result<Tensor> + Send + Sync + 'static,
{
    fn pass_on<'a>(
        &self,
        gradient: &Tensor,
        inputs: &'a Inputs,
        sums: &mut Sums<'a>,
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

impl Formula for Leaf {
    fn pass_on<'a>(&self, _: &Tensor, _: &'a Inputs, _: &mut Sums<'a>) -> Result<()> {
        Ok(())
    }
}

/// A parameter, or an op on the way from one. It lives as long as a tensor leads to it.
pub(crate) struct Node<F: ?Sized = dyn Formula> {
    /// Greater than that of every node that it was computed from.
    serial: u64,
    inputs: Inputs,
    /// Where its op was called. A parameter has none.
    site: Option<Site>,
    formula: F,
}

impl Node {
    pub fn leaf() -> Arc<Self> {
        Arc::new(Node { serial: next_serial(), inputs: Inputs::new(), site: None, formula: Leaf })
    }

    /// `formula` must hold its tensors without their graphs, or a long one overflows the stack
    /// when it is dropped.
    #[inline]
    pub fn op(serial: u64, site: Site, inputs: &[&Tensor], formula: impl Formula) -> Arc<Self> {
        let inputs = match inputs {
            [left, right] => Inputs::from_buf([left.node.clone(), right.node.clone()]),
            _ => inputs.iter().map(|input| input.node.clone()).collect(),
        };
        Arc::new(Node { serial, inputs, site: Some(site), formula })
    }
}

impl<F: ?Sized> Drop for Node<F> {
    /// Takes the graph apart in a loop: it may be deeper than the stack.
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
        if let Err(refusal) = self.dtype().expect(DType::F32) {
            return Err(Error::new("trainable", &[self.shape()], refusal));
        }
        Ok(Self { node: Some(Node::leaf()), ..self.distinct_copy("trainable")? })
    }

    /// The gradients of this tensor, which must hold one number. The graph stays usable.
    #[track_caller]
    pub fn backward(&self) -> Result<Gradients> {
        let problem = match &self.node {
            Some(root) if self.elements() == 1 => {
                let differentiate = || differentiate(&**root, self.full_like(1.0)?);
                return context::in_phase(Phase::Backward, context::site(), differentiate);
            }
            Some(_) => "it needs exactly one element",
            None => "it depends on no trainable tensor",
        };
        Err(Error::new("backward", &[self.shape()], problem))
    }

    /// What tells this parameter from others, through all its updates.
    pub(crate) fn parameter_id(&self) -> Option<u64> {
        self.node.as_ref().filter(|node| node.site.is_none()).map(|node| node.serial)
    }
}

fn differentiate(root: &Node, seed: Tensor) -> Result<Gradients> {
    let backward = Context::current();
    let mut gradients = Gradients::default();
    let mut sums = Sums::new(root, seed);
    // Newest first, so a node's gradient is whole when its turn comes.
    while let Some((node, gradient)) = sums.take_newest() {
        let serial = node.serial;
        if node.site.is_none() {
            gradients.by_parameter.insert(serial, gradient);
            continue;
        }
        Context { site: node.site, forward: Some(serial), ..backward }
            .run(|| node.formula.pass_on(&gradient, &node.inputs, &mut sums))?;
    }
    Ok(gradients)
}
