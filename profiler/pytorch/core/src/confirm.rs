//! Decides which calls to check by their bytes, since Python can write to a tensor without an op.
//!
//! Hashing costs about as much as a cheap op, so it is done only at stacks that have repeated, and
//! in only some of the steps. Which ones depends on counts alone.

use std::ops::Range;

use foldhash::HashMap;

use crate::stack::Stack;

/// A stack is checked in this many steps after its first repeat, and then in every eighth.
const FIRST_STEPS: u64 = 4;
const INTERVAL: u64 = 8;
/// Calls with tensors this small are always checked.
const ALWAYS_CHECKED_BYTES: usize = 16 << 10;
/// After this much at one stack in one step, its other calls are not checked.
const MAX_STEP_BYTES: usize = 32 << 20;
/// A larger tensor is never hashed.
pub const MAX_HASHED_BYTES: usize = 256 << 20;
/// A read from a GPU waits for the device, and so counts as at least this much.
pub(crate) const DEVICE_READ_BYTES: usize = 1 << 20;

/// The hash of part of a storage.
#[derive(Clone, PartialEq)]
pub struct Digest {
    /// The part, in bytes.
    pub span: Range<usize>,
    /// Whether the storage is in main memory.
    pub is_on_host: bool,
    /// The hash.
    pub hash: u64,
}

impl Digest {
    /// What it counts for in a step's budget.
    fn cost_bytes(&self) -> usize {
        self.span.len().max(if self.is_on_host { 0 } else { DEVICE_READ_BYTES })
    }

    /// The same for a result. One on a GPU is copied a second time, by its first reader.
    pub(crate) fn result_cost_bytes(&self) -> usize {
        self.cost_bytes() * if self.is_on_host { 1 } else { 2 }
    }
}

/// The combined hash of those inputs of an op that code outside torch can write.
#[derive(Clone, Copy, Default)]
pub struct InputDigest {
    pub(crate) hash: u64,
    pub(crate) cost_bytes: usize,
}

impl InputDigest {
    /// Adds one more tensor.
    pub fn with(self, digest: &Digest) -> Self {
        let hash = self.hash.rotate_left(7) ^ digest.hash;
        Self { hash, cost_bytes: self.cost_bytes + digest.cost_bytes() }
    }
}

/// A stack at which lineage has found a repeat.
#[derive(Default)]
struct Suspect {
    first_step: u64,
    /// The step that `hashed_bytes` counts for.
    step: u64,
    hashed_bytes: usize,
    last_call_bytes: usize,
    is_refuted: bool,
}

#[derive(Default)]
pub(crate) struct Confirmer {
    suspects: HashMap<&'static Stack, Suspect>,
    step: u64,
}

impl Confirmer {
    pub fn begin_step(&mut self) {
        self.step += 1;
    }

    pub fn suspect(&mut self, stack: &'static Stack) {
        let new = Suspect { first_step: self.step, step: self.step, ..Suspect::default() };
        self.suspects.entry(stack).or_insert(new);
    }

    pub fn refute(&mut self, stack: &'static Stack) {
        self.suspects.entry(stack).and_modify(|suspect| suspect.is_refuted = true);
    }

    /// Whether bytes have shown that lineage cannot be trusted at this stack.
    pub fn is_refuted(&self, stack: &Stack) -> bool {
        self.suspects.get(stack).is_some_and(|suspect| suspect.is_refuted)
    }

    /// Whether to check a call. One that reads data which others can write is checked in every step,
    /// unless it runs on a device, which each check would have to wait for.
    pub fn wants(&self, stack: &Stack, reads_shared_data: bool, is_on_device: bool) -> bool {
        let Some(suspect) = self.suspects.get(stack) else { return false };
        let age = self.step - suspect.first_step;
        let is_due = age <= FIRST_STEPS || self.step.is_multiple_of(INTERVAL);
        let is_always_due = reads_shared_data || suspect.last_call_bytes <= ALWAYS_CHECKED_BYTES;
        let has_budget = suspect.step != self.step || suspect.hashed_bytes < MAX_STEP_BYTES;
        has_budget && (is_due || is_always_due && !is_on_device)
    }

    /// Charges a check to its stack's budget for this step.
    pub fn charge(&mut self, stack: &Stack, bytes: usize) {
        let Some(suspect) = self.suspects.get_mut(stack) else { return };
        if suspect.step != self.step {
            suspect.step = self.step;
            suspect.hashed_bytes = 0;
        }
        suspect.hashed_bytes += bytes;
        suspect.last_call_bytes = bytes;
    }
}
