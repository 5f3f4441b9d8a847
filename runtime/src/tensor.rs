//! The tensor, and the ways in and out of one.

use std::fmt;
use std::sync::Arc;

use dltop_trace::{Identity, Recipe, TensorFlags};
use ndarray::{ArrayD, ArrayRef, Dimension};

use crate::autograd::Node;
use crate::call::next_serial;
use crate::context::{self, Context};
use crate::error::{Error, Refusal, Result};
use crate::events;
use crate::layout::{self, Layout};
use crate::memory::{Buffer, DType, Device, Element, Storage};

/// Data up to this size is identified by its bytes, so that equal constants share their results.
const CONSTANT_BYTES: usize = 64 << 10;

/// An array of numbers that remembers how it was computed.
///
/// Clones and views share memory. Only an optimiser writes, through `&mut`, and it copies first if
/// the memory is shared, so no other tensor ever changes.
#[derive(Clone)]
pub struct Tensor {
    storage: Arc<Storage>,
    layout: Layout,
    identity: Identity,
    node: Option<Arc<Node>>,
}

impl Tensor {
    /// A tensor that holds a copy of `elements`, in row-major order.
    #[track_caller]
    pub fn from_slice<T: Element>(elements: &[T], shape: &[usize]) -> Result<Self> {
        let bytes: &[u8] = bytemuck::cast_slice(elements);
        let identity = if bytes.len() <= CONSTANT_BYTES {
            let mut recipe = Recipe::new(T::DTYPE.name());
            recipe.text(bytes).view(0, shape.iter().map(|&length| (length as i64, 0))).finish()
        } else {
            Identity::fresh()
        };
        Self::from_outside("from_slice", shape, identity, |target| {
            if target.len() != elements.len() {
                return Err(format!("it needs {} elements, not {}", target.len(), elements.len()));
            }
            target.copy_from_slice(elements);
            Ok(())
        })
    }

    /// A tensor that holds a copy of `array`.
    #[track_caller]
    pub fn from_ndarray<T: Element, D: Dimension>(array: &ArrayRef<T, D>) -> Result<Self> {
        match array.as_slice() {
            Some(elements) => Self::from_slice(elements, array.shape()),
            None => Self::from_slice(&array.iter().copied().collect::<Vec<T>>(), array.shape()),
        }
    }

    /// A tensor in which every element is `value`.
    #[track_caller]
    pub fn full(shape: &[usize], value: f32) -> Result<Self> {
        let axes = shape.iter().map(|&length| (length as i64, 0));
        let identity = Recipe::new("full").float(value.into()).view(0, axes).finish();
        Self::from_outside("full", shape, identity, |target| {
            target.fill(value);
            Ok(())
        })
    }

    /// A tensor of zeros.
    #[track_caller]
    pub fn zeros(shape: &[usize]) -> Result<Self> {
        Self::full(shape, 0.0)
    }

    /// A parameter that starts with these values: a leaf that [`Tensor::backward`] finds the
    /// gradient of. It equals no other tensor, whatever it holds.
    #[track_caller]
    pub fn trainable(&self) -> Result<Self> {
        let copy = Self::from_outside("trainable", self.shape(), Identity::fresh(), |target| {
            self.copy_into::<f32>(target, &Layout::dense(self.shape()))
        })?;
        Ok(copy.with_node(Some(Node::leaf())))
    }

    /// The same values, through which no gradient flows.
    pub fn detach(&self) -> Self {
        if self.node.is_none() {
            return self.clone();
        }
        let identity = Recipe::new("detach").input(self.identity).finish();
        Self::assemble(self.storage.clone(), self.layout.clone(), identity)
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.storage.buffer.dtype()
    }

    /// Where it lives.
    pub fn device(&self) -> Device {
        self.storage.buffer.device()
    }

    /// Whether it is a parameter, or was computed from one while gradients were recorded.
    pub fn requires_grad(&self) -> bool {
        self.node.is_some()
    }

    /// Its elements, in row-major order.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let mut elements = vec![T::default(); self.layout.elements()];
        match self.copy_into(&mut elements, &Layout::dense(self.shape())) {
            Ok(()) => Ok(elements),
            Err(refusal) => Err(Error::new("to_vec", &[self.shape()], refusal)),
        }
    }

    /// A copy as an `ndarray` array.
    #[track_caller]
    pub fn to_ndarray<T: Element>(&self) -> Result<ArrayD<T>> {
        match ArrayD::from_shape_vec(self.shape(), self.to_vec()?) {
            Ok(array) => Ok(array),
            Err(error) => Err(Error::new("to_ndarray", &[self.shape()], error.to_string())),
        }
    }

    /// Its only element.
    #[track_caller]
    pub fn item(&self) -> Result<f32> {
        match self.elements::<f32>() {
            Ok(elements) if self.layout.elements() == 1 => Ok(elements[self.layout.offset]),
            Ok(_) => Err(Error::new("item", &[self.shape()], "it needs exactly one element")),
            Err(refusal) => Err(Error::new("item", &[self.shape()], refusal)),
        }
    }

    pub(crate) fn assemble(storage: Arc<Storage>, layout: Layout, identity: Identity) -> Self {
        Self { storage, layout, identity, node: None }
    }

    pub(crate) fn with_node(self, node: Option<Arc<Node>>) -> Self {
        Self { node, ..self }
    }

    pub(crate) fn node(&self) -> Option<&Arc<Node>> {
        self.node.as_ref()
    }

    pub(crate) fn storage(&self) -> &Arc<Storage> {
        &self.storage
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.layout
    }

    pub(crate) fn identity(&self) -> Identity {
        self.identity
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        self.storage.buffer.bytes()
    }

    /// All of its memory, to be indexed through its layout.
    pub(crate) fn elements<T: Element>(&self) -> Result<&[T], Refusal> {
        self.storage.buffer.elements()
    }

    /// Its own elements as one slice. It must be dense.
    pub(crate) fn dense_elements<T: Element>(&self) -> Result<&[T], Refusal> {
        debug_assert!(self.layout.is_dense());
        Ok(&self.elements()?[self.layout.offset..][..self.layout.elements()])
    }

    /// Copies its elements to the places in `target` that `layout`, of the same shape, names.
    pub(crate) fn copy_into<T: Element>(
        &self,
        target: &mut [T],
        layout: &Layout,
    ) -> Result<(), Refusal> {
        let source = self.elements::<T>()?;
        layout::for_each_run([layout, &self.layout], |run| {
            let (target, source) = (&mut target[run.starts[0]..], &source[run.starts[1]..]);
            match run.strides {
                [1, 1] => target[..run.length].copy_from_slice(&source[..run.length]),
                [to, from] => (0..run.length).for_each(|at| target[at * to] = source[at * from]),
            }
        });
        Ok(())
    }

    /// Changes a parameter in place, as the op `name` that also reads `gradient`.
    pub(crate) fn update(
        &mut self,
        name: &'static str,
        gradient: &Self,
        write: impl FnOnce(&mut [f32], &[f32]),
    ) -> Result<()> {
        let gradient = gradient.contiguous()?;
        let fail = |refusal| Error::new(name, &[gradient.shape()], refusal);
        let timing = events::start_timing().map(|started| {
            let inputs = [(&*self, TensorFlags::WRITTEN), (&gradient, TensorFlags::empty())];
            (started, events::encode(inputs))
        });
        if Arc::get_mut(&mut self.storage).is_none() {
            self.storage = self.trainable()?.storage;
        }
        let storage = Arc::get_mut(&mut self.storage).expect("the memory was just unshared");
        let values = storage.buffer.elements_mut().map_err(fail)?;
        write(values, gradient.dense_elements().map_err(fail)?);
        self.identity = Identity::fresh();
        (storage.origin, storage.value) = (next_serial(), self.identity);

        if let Some((started, inputs)) = timing {
            events::op(&events::Finished {
                name,
                site: context::site(),
                serial: self.storage.origin,
                identity: self.identity,
                flags: Default::default(),
                inputs,
                output: self,
                output_flags: TensorFlags::WRITTEN,
                duration_ns: started.elapsed().as_nanos() as u64,
            });
        }
        Ok(())
    }

    #[track_caller]
    fn from_outside<T: Element>(
        name: &'static str,
        shape: &[usize],
        identity: Identity,
        fill: impl FnOnce(&mut [T]) -> Result<(), Refusal>,
    ) -> Result<Self> {
        Context { site: Some(context::site()), ..Context::current() }.run(|| {
            let fail = |refusal| Error::new(name, &[shape], refusal);
            let mut buffer = Buffer::dirty(T::DTYPE, shape).map_err(fail)?;
            buffer.elements_mut().and_then(fill).map_err(fail)?;
            let storage = Storage { buffer, origin: next_serial(), value: identity };
            Ok(Self::assemble(Arc::new(storage), Layout::dense(shape), identity))
        })
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Tensor({}{:?})", self.dtype().name(), self.shape())
    }
}
