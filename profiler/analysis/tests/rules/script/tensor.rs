//! Tensors, and the ops that most cases need. [`op`] makes any other.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;

use dltop_trace::{Alloc, Escape, EscapeKind, Free, Heap, OpFlags, OpId, Statistics, ValueId};

use super::op::op;
use super::recorder::{THREAD, with};

/// A block of memory, which is freed as it is dropped.
pub(super) struct Block {
    number: u64,
    bytes: u64,
}

impl Block {
    pub fn allocate(bytes: u64) -> Self {
        with(|recorder| {
            let block = recorder.next_id().0;
            let time = recorder.now();
            recorder.push(Alloc { thread: THREAD, block, bytes, from: Heap::System, time });
            Self { number: block, bytes }
        })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let Self { number: block, bytes } = *self;
        with(|it| it.push(Free { thread: THREAD, block, bytes, to: Heap::System, time: it.now() }));
    }
}

/// What a tensor and its views have in common.
#[derive(Default)]
pub(super) struct Storage {
    pub producer: Cell<OpId>,
    pub value: Cell<ValueId>,
    pub statistics: Statistics,
    pub needs_gradient: bool,
    pub _block: Option<Block>,
    /// The inputs that autograd has saved, and so keeps alive.
    pub _saved: Vec<Tensor>,
}

#[derive(Clone)]
pub struct Tensor {
    pub(super) storage: Rc<Storage>,
    pub(super) shape: Vec<u64>,
    pub(super) offset: u64,
}

/// A tensor from before the recording, which never changes unless an op writes it.
pub fn weight(shape: &[u64]) -> Tensor {
    let id = with(|recorder| recorder.next_id());
    let storage =
        Storage { producer: id.into(), value: id.as_value().into(), ..Storage::default() };
    Tensor { storage: storage.into(), shape: shape.to_vec(), offset: 0 }
}

/// New data.
#[track_caller]
pub fn random(shape: &[u64]) -> Tensor {
    op("randn", []).flags(OpFlags::IMPURE).shape(shape).run()
}

#[track_caller]
pub fn zeros(shape: &[u64]) -> Tensor {
    op("zeros", []).flags(OpFlags::BLANK).shape(shape).run()
}

#[track_caller]
pub fn empty(shape: &[u64]) -> Tensor {
    op("empty", []).flags(OpFlags::BLANK | OpFlags::IMPURE).shape(shape).run()
}

/// Joins two matrices along their first axis.
#[track_caller]
pub fn concat(first: &Tensor, second: &Tensor) -> Tensor {
    let shape = [first.shape[0] + second.shape[0], first.shape[1]];
    op("cat", [first, second]).flags(OpFlags::CONCAT).shape(&shape).run()
}

impl Tensor {
    /// The number and the size of its block.
    pub(super) fn block(&self) -> (u64, u64) {
        self.storage._block.as_ref().map(|block| (block.number, block.bytes)).unwrap()
    }

    /// Makes a new [`weight`] need a gradient.
    pub fn trainable(mut self) -> Self {
        Rc::get_mut(&mut self.storage).unwrap().needs_gradient = true;
        self
    }

    /// A view of a matrix's rows.
    pub fn rows(&self, rows: Range<u64>) -> Self {
        let width = self.shape[1];
        let offset = self.offset + rows.start * width;
        Self { storage: self.storage.clone(), shape: vec![rows.end - rows.start, width], offset }
    }

    /// An elementwise op on one tensor.
    #[track_caller]
    pub fn map(&self, name: &str) -> Self {
        op(name, [self]).flags(OpFlags::ELEMENTWISE).run()
    }

    /// An elementwise op on two.
    #[track_caller]
    pub fn zip(&self, name: &str, other: &Self) -> Self {
        op(name, [self, other]).flags(OpFlags::ELEMENTWISE).run()
    }

    #[track_caller]
    pub fn scale(&self, factor: f64) -> Self {
        op("mul", [self]).flags(OpFlags::ELEMENTWISE).scalar(factor).run()
    }

    /// Multiplies a matrix by a weight of the shape `[outputs, inputs]`.
    #[track_caller]
    pub fn linear(&self, weight: &Self) -> Self {
        op("linear", [self, weight]).shape(&[self.shape[0], weight.shape[0]]).run()
    }

    #[track_caller]
    pub fn sum(&self) -> Self {
        op("sum", [self]).shape(&[]).run()
    }

    /// Adds to it in place.
    #[track_caller]
    pub fn add_(&self, other: &Self) {
        op("add_", [self, other]).flags(OpFlags::ELEMENTWISE).run_in_place();
    }

    /// Overwrites it.
    #[track_caller]
    pub fn copy_(&self, other: &Self) {
        op("copy_", [self, other]).flags(OpFlags::ELEMENTWISE).run_overwriting();
    }

    /// Reads its single number, with an op.
    #[track_caller]
    pub fn item(&self) {
        op("item", [self]).flags(OpFlags::HOST_READ).run_for_effect();
    }

    /// Reads all its memory outside the framework, so that it is no dead result.
    pub fn print(&self) {
        let producer = self.storage.producer.get();
        with(|recorder| recorder.push(Escape { producer, kind: EscapeKind::Read }));
    }

    /// Hands it to code that may write it, such as NumPy.
    pub fn export(&self) {
        let producer = self.storage.producer.get();
        with(|recorder| recorder.push(Escape { producer, kind: EscapeKind::Exported }));
    }
}
