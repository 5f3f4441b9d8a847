//! Checks by bytes what lineage claims, since Python can write to a tensor with no op to show it.
//!
//! Hashing costs about as much as a cheap op, so it is done only at stacks that have repeated, and
//! in only some of the steps. Which ones depends on counts alone.

use std::hash::Hasher;
use std::ops::Range;

use dltop_trace::StackId;
use foldhash::HashMap;
use twox_hash::XxHash3_64;

use crate::gpu::reads;
use crate::peek;
use crate::torch::{Extent, Tensor};

/// A stack is checked in this many steps after its first repeat, and then in every eighth.
const FIRST_STEPS: u64 = 4;
const INTERVAL: u64 = 8;
/// Calls with tensors this small are always checked.
const ALWAYS_BYTES: usize = 16 << 10;
/// After this much at one stack in one step, its other calls are not checked.
const STEP_BYTES: usize = 32 << 20;
/// A larger tensor is never hashed.
const MOST_BYTES: usize = 256 << 20;

/// A read from a GPU waits for it, and so counts as this much at least.
pub const DEVICE_READ_BYTES: usize = 1 << 20;

/// The hash of part of a storage.
#[derive(Clone, PartialEq)]
pub struct Digest {
    span: Range<usize>,
    is_on_host: bool,
    pub hash: u64,
}

impl Digest {
    /// `None` when the bytes cannot be read, or are too many.
    pub fn of(tensor: &Tensor<'_>, extent: &Extent) -> Option<Self> {
        Self::of_span(tensor, extent, extent.span())
    }

    /// Whether a tensor is small enough to have one.
    pub fn fits(extent: &Extent) -> bool {
        extent.span().len() <= MOST_BYTES
    }

    /// Whether the same part of the storage, which `tensor` shares, now holds something else.
    pub fn is_stale(&self, tensor: &Tensor<'_>, extent: &Extent) -> bool {
        Self::of_span(tensor, extent, self.span.clone()).is_some_and(|now| now != *self)
    }

    /// What it counts for in the budget.
    pub fn bytes(&self) -> usize {
        self.span.len().max(if self.is_on_host { 0 } else { DEVICE_READ_BYTES })
    }

    /// The same for a result. One on a GPU is copied again, by its first reader.
    pub fn result_bytes(&self) -> usize {
        self.bytes() * if self.is_on_host { 1 } else { 2 }
    }

    fn of_span(tensor: &Tensor<'_>, extent: &Extent, span: Range<usize>) -> Option<Self> {
        let storage = tensor.storage().filter(|_| span.len() <= MOST_BYTES)?;
        let hash = if extent.is_on_host() && storage.is_foreign() {
            hash_foreign(storage.start_of(&span)?, span.len())?
        } else {
            XxHash3_64::oneshot(&reads::bytes(storage, extent, span.clone()).ok()?)
        };
        Some(Self { span, is_on_host: extent.is_on_host(), hash })
    }
}

/// Hashes memory that may be unmapped, a piece at a time so that the copy stays in the cache.
fn hash_foreign(address: usize, length: usize) -> Option<u64> {
    const PIECE_BYTES: usize = 128 << 10;
    let (mut hasher, mut buffer) = (XxHash3_64::new(), vec![0; length.min(PIECE_BYTES)]);
    for start in (0..length).step_by(PIECE_BYTES) {
        let piece = &mut buffer[..PIECE_BYTES.min(length - start)];
        peek::copy(address + start, piece).then(|| hasher.write(piece))?;
    }
    Some(hasher.finish())
}

struct Suspect {
    since: u64,
    /// The step that `hashed_bytes` counts for.
    step: u64,
    hashed_bytes: usize,
    last_call_bytes: usize,
    refuted: bool,
}

#[derive(Default)]
pub struct Confirmer {
    suspects: HashMap<StackId, Suspect>,
    step: u64,
}

impl Confirmer {
    pub fn begin_step(&mut self) {
        self.step += 1;
    }

    pub fn suspect(&mut self, stack: StackId) {
        let (since, step) = (self.step, self.step);
        let new = Suspect { since, step, hashed_bytes: 0, last_call_bytes: 0, refuted: false };
        self.suspects.entry(stack).or_insert(new);
    }

    pub fn refute(&mut self, stack: StackId) {
        self.suspects.entry(stack).and_modify(|suspect| suspect.refuted = true);
    }

    /// Whether bytes have shown that lineage cannot be trusted at this stack.
    pub fn is_refuted(&self, stack: StackId) -> bool {
        self.suspects.get(&stack).is_some_and(|suspect| suspect.refuted)
    }

    /// Whether to check a call. One that reads data which others can write is checked in every step,
    /// unless it works on a device, which each check would have to wait for.
    pub fn wants(&self, stack: StackId, reads_shared_data: bool, is_on_device: bool) -> bool {
        self.suspects.get(&stack).is_some_and(|suspect| {
            let age = self.step - suspect.since;
            let is_due = age <= FIRST_STEPS || self.step.is_multiple_of(INTERVAL);
            let is_always_due = reads_shared_data || suspect.last_call_bytes <= ALWAYS_BYTES;
            (suspect.step != self.step || suspect.hashed_bytes < STEP_BYTES)
                && (is_due || is_always_due && !is_on_device)
        })
    }

    pub fn hashed(&mut self, stack: StackId, bytes: usize) {
        if let Some(suspect) = self.suspects.get_mut(&stack) {
            let earlier = if suspect.step == self.step { suspect.hashed_bytes } else { 0 };
            (suspect.step, suspect.hashed_bytes, suspect.last_call_bytes) =
                (self.step, earlier + bytes, bytes);
        }
    }
}
