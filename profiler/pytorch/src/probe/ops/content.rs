//! Gives the core the elements that it asks for. No lock may be held.

use std::borrow::Cow;
use std::ops::Range;

use dltop_pytorch_core::{Memory, Prefixes, TensorMeta, TopLevelOp};
use dltop_record::ElementType;

use super::arguments::Tensors;
use super::device::Devices;
use crate::probe::gpu::reads;
use crate::probe::process::Probe;
use crate::sys::{Storage, Tensor};

/// Up to this size, one copy from a GPU costs less than one for each sample.
const MAX_WHOLE_COPY_BYTES: usize = 4 << 20;

struct TensorMemory<'a> {
    storage: Storage<'a>,
    kind: ElementType,
    /// A copy of all the tensor, and where that starts in the storage.
    whole: Option<(usize, Cow<'a, [u8]>)>,
}

impl<'a> TensorMemory<'a> {
    fn open(
        probe: &Probe,
        tensor: Tensor<'a>,
        meta: &TensorMeta,
        waited_ns: &mut u64,
    ) -> Option<Self> {
        let (storage, kind) = (tensor.storage()?, ElementType::named(&meta.dtype.name)?);
        if !Devices::of([meta].into_iter()).wait(probe, waited_ns) {
            return None;
        }
        let span = meta.span();
        let whole = match meta.device.is_accelerator() && span.len() <= MAX_WHOLE_COPY_BYTES {
            true => Some((span.start, reads::bytes(storage, span).ok()?)),
            false => None,
        };
        Some(Self { storage, kind, whole })
    }
}

impl Memory for TensorMemory<'_> {
    fn bytes(&self, span: Range<usize>) -> Option<Cow<'_, [u8]>> {
        match &self.whole {
            Some((start, whole)) => {
                whole.get(span.start.checked_sub(*start)?..span.end - start).map(Cow::Borrowed)
            }
            None => reads::bytes(self.storage, span).ok(),
        }
    }

    fn real(&self, bytes: &[u8]) -> f64 {
        self.kind.real(bytes)
    }
}

/// Takes an op's looks at its arguments. Returns the time spent waiting for devices.
#[cold]
pub fn read_arguments(probe: &Probe, op: &mut TopLevelOp, tensors: &Tensors<'_>) -> u64 {
    let mut waited_ns = 0;
    for look in std::mem::take(&mut op.looks) {
        let meta = op.arguments[look.argument].tensor.meta.as_ref();
        let open = |meta| TensorMemory::open(probe, tensors[look.argument], meta, &mut waited_ns);
        if let Some(memory) = meta.and_then(open) {
            look.take(op, &memory);
        }
    }
    waited_ns
}

/// Compares a product's result with its last, if it has grown. Returns the same.
#[inline]
pub fn read_result(
    probe: &Probe,
    prefixes: &mut Prefixes,
    op: &mut TopLevelOp,
    tensors: &Tensors<'_>,
) -> u64 {
    let mut waited_ns = 0;
    prefixes.observe(op, |op| {
        TensorMemory::open(probe, tensors[0], op.results[0].tensor.meta.as_ref()?, &mut waited_ns)
    });
    waited_ns
}
