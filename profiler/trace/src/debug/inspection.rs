//! How a runtime gives the debugger access to an op's tensors, which events never carry.

use std::borrow::Cow;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use smallvec::SmallVec;

use super::Number;
use crate::{Cause, Slot, Statistics};

/// A tensor's type.
#[derive(Clone, Debug)]
pub struct View<'a> {
    /// The element type: `f32`.
    pub dtype: &'a str,
    /// The length of each axis.
    pub shape: SmallVec<[u64; 5]>,
    /// The stride of each axis, in elements.
    pub strides: SmallVec<[i64; 5]>,
}

/// The tensors of an op that has just run, in the order of its record.
pub trait Operands {
    /// A tensor's type. `None` for a slot that the op does not have, which includes a
    /// [`Slot::Written`] that is also an output.
    fn view(&self, slot: Slot) -> Option<View<'_>>;

    /// Its device: `cpu`.
    fn device(&self, slot: Slot) -> String;

    /// Its memory as it is now, from its first element to its last, in main memory. The error says
    /// why it cannot be read.
    fn bytes(&self, slot: Slot) -> Result<Cow<'_, [u8]>, &'static str>;

    /// The statistics of an input from before the op overwrote it, if they were measured.
    fn before(&self, input: u32) -> Option<Statistics>;

    /// The numbers among the op's arguments.
    fn scalars(&self) -> Vec<Number>;

    /// Where a NaN in an input came from, if no op made it.
    fn provenance(&self, _input: u32) -> Cause {
        Cause::Data
    }

    /// Whether an output's contents are arbitrary, as a workspace's are.
    fn is_scratch(&self, _output: u32) -> bool {
        false
    }
}

/// The debugger, as a runtime sees it.
pub trait Inspector: Sync {
    /// The statistics of a tensor that is about to be overwritten, if they are wanted.
    fn measure(&self, view: &View<'_>, bytes: &[u8]) -> Option<Statistics>;

    /// Called on an op's thread after an event with `inspected` set. Blocks while the op is paused.
    fn op_ended(&self, operands: &dyn Operands);
}

static INSPECTOR: OnceLock<&'static dyn Inspector> = OnceLock::new();
static IS_WANTED: AtomicBool = AtomicBool::new(false);

/// A process has one inspector: the first that is installed.
pub fn install(inspector: &'static dyn Inspector) {
    INSPECTOR.get_or_init(|| inspector);
}

/// Sets whether ops are passed to the inspector.
pub fn want(is_wanted: bool) {
    IS_WANTED.store(is_wanted, Ordering::Relaxed);
}

/// The inspector, while it wants to see ops. Otherwise this costs one load.
#[inline]
pub fn inspector() -> Option<&'static dyn Inspector> {
    if IS_WANTED.load(Ordering::Relaxed) { INSPECTOR.get().copied() } else { None }
}
