//! Takes the statistics of an op's tensors. This is slow, and needs no lock.

use dltop_trace::debug::inspection::Operands;
use dltop_trace::{OpFlags, Slot, Statistics, TensorFlags};
use smallvec::SmallVec;

use super::elements::{Elements, Type};
use super::statistics::statistics;

/// The statistics of an op's floating-point tensors, from [`Recorder::read_results`].
///
/// [`Recorder::read_results`]: crate::Recorder::read_results
#[derive(Default)]
pub struct Readings {
    pub(super) results: SmallVec<[(Slot, Statistics); 1]>,
    /// The inputs that the op read, if a result is not finite. An unreadable one has no statistics.
    pub(super) inputs: Vec<(u32, Option<Statistics>)>,
    /// Whether a result that may hold a NaN could not be read.
    pub(super) has_unread_result: bool,
}

impl Readings {
    pub(super) fn take(
        flags: OpFlags,
        inputs: &[TensorFlags],
        outputs: usize,
        operands: &dyn Operands,
    ) -> Self {
        let mut readings = Self::default();
        if flags.contains(OpFlags::VIEW) {
            return readings;
        }
        for slot in result_slots(inputs.iter().copied(), outputs) {
            let is_scratch = matches!(slot, Slot::Output(at) if operands.is_scratch(at));
            if !is_scratch && may_hold_nan(operands, slot) {
                match read(operands, slot) {
                    Some(statistics) => readings.results.push((slot, statistics)),
                    None => readings.has_unread_result = true,
                }
            }
        }
        if readings.results.iter().all(|(_, it)| it.nans == 0 && it.infs() == 0) {
            return readings;
        }
        for (flags, at) in inputs.iter().zip(0..) {
            if !flags.contains(TensorFlags::REPLACED) && may_hold_nan(operands, Slot::Input(at)) {
                let is_written = flags.contains(TensorFlags::WRITTEN);
                let before =
                    if is_written { operands.before(at) } else { read(operands, Slot::Input(at)) };
                readings.inputs.push((at, before));
            }
        }
        readings
    }
}

/// The slots of what an op made or wrote.
pub(super) fn result_slots(
    inputs: impl Iterator<Item = TensorFlags>,
    outputs: usize,
) -> impl Iterator<Item = Slot> {
    let written = inputs.zip(0..).filter(|(flags, _)| flags.contains(TensorFlags::WRITTEN));
    (0..outputs as u32).map(Slot::Output).chain(written.map(|(_, at)| Slot::Written(at)))
}

/// A type that is not known here, such as a complex one, may.
fn may_hold_nan(operands: &dyn Operands, slot: Slot) -> bool {
    operands.view(slot).is_some_and(|view| Type::named(view.dtype).is_none_or(Type::is_float))
}

fn read(operands: &dyn Operands, slot: Slot) -> Option<Statistics> {
    let view = operands.view(slot).filter(|view| Type::named(view.dtype).is_some())?;
    Some(statistics(&Elements::new(&view, &operands.bytes(slot).ok()?).ok()?))
}
