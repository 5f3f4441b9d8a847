//! The tensor.

use std::fmt;
use std::sync::Arc;

use dltop_trace::{Identity, IdentityHasher};

use crate::autograd::Node;
use crate::error::OpError;
use crate::layout::Layout;
use crate::memory::{Storage, Stored};
use crate::{DType, Device};

/// An array of numbers that remembers how it was computed.
///
/// Clones and views share memory. A write takes `&mut`, and copies first if the memory is shared,
/// so no other tensor ever changes.
#[derive(Clone)]
pub struct Tensor {
    pub(crate) storage: Arc<Storage>,
    /// Shared, so that a tensor is cheap to move and an elementwise result needs no new one.
    pub(crate) layout: Arc<Layout>,
    pub(crate) identity: Identity,
    pub(crate) node: Option<Arc<Node>>,
}

impl Tensor {
    /// The length of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// How far apart in memory, in elements, neighbours along each axis lie.
    pub fn strides(&self) -> &[usize] {
        self.layout.strides()
    }

    /// The number of its axes.
    pub fn rank(&self) -> usize {
        self.shape().len()
    }

    /// The number of its elements.
    #[inline]
    pub fn elements(&self) -> usize {
        self.layout.elements()
    }

    /// The type of its elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.storage.dtype()
    }

    /// Where it lives.
    #[inline]
    pub fn device(&self) -> Device {
        self.storage.device()
    }

    /// Whether it is a parameter, or was computed from one while gradients were recorded.
    #[inline]
    pub fn requires_grad(&self) -> bool {
        self.node.is_some()
    }

    /// The same values, through which no gradient flows.
    pub fn detach(&self) -> Self {
        if self.node.is_none() {
            return self.clone();
        }
        Self {
            identity: IdentityHasher::new("detach").input(self.identity).finish(),
            ..self.without_graph()
        }
    }

    /// The result of an op that has nothing to do. Like any other, it has no graph under `no_grad`.
    #[inline]
    pub(crate) fn unchanged(&self) -> Self {
        match self.requires_grad() && !crate::context::Context::current().records_gradients {
            true => self.detach(),
            false => self.clone(),
        }
    }

    /// The copy that a backward function saves. Fusion will not optimise its memory away.
    #[inline]
    pub(crate) fn saved(&self) -> Self {
        self.keep();
        self.without_graph()
    }

    /// Tells fusion that the values will be read again.
    #[inline]
    pub(crate) fn keep(&self) {
        if let Some(deferred) = self.storage.pending() {
            deferred.keep();
        }
    }

    /// A handle without the graph, for use where identities do not count.
    #[inline]
    pub(crate) fn without_graph(&self) -> Self {
        let (storage, layout) = (self.storage.clone(), self.layout.clone());
        Self { storage, layout, identity: self.identity, node: None }
    }

    /// All of its memory, to be indexed through its layout by a kernel of the CPU.
    #[inline]
    pub(crate) fn host<T: Stored>(&self) -> Result<&[T], OpError> {
        self.storage.buffer()?.host()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Tensor({}{:?})", self.dtype().name(), self.shape())
    }
}

/// Shows the values, as `ndarray` does.
impl fmt::Display for Tensor {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = match self.dtype() {
            DType::F32 => self.to_ndarray::<f32>().map(|array| fmt::Display::fmt(&array, out)),
            DType::I64 => self.to_ndarray::<i64>().map(|array| fmt::Display::fmt(&array, out)),
            DType::Bool => self.to_ndarray::<bool>().map(|array| fmt::Display::fmt(&array, out)),
        };
        shown.unwrap_or_else(|error| write!(out, "{self:?}: {}", error.problem()))
    }
}
