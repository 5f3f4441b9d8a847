//! Tensor statistics, which are recorded only while watching for NaNs.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::OpId;

/// The statistics of an op's floating-point tensors. Written just before that op.
///
/// Results are always measured. Inputs are measured too when a result is not finite.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OpStatistics {
    /// The op.
    pub op: OpId,
    /// Why its results hold a NaN.
    pub nan: Cause,
    /// Why they hold an infinity.
    pub inf: Cause,
    /// The statistics of each tensor that was measured.
    pub tensors: SmallVec<[(Slot, Statistics); 1]>,
}

impl OpStatistics {
    /// The statistics of one tensor.
    pub fn of(&self, slot: Slot) -> Option<&Statistics> {
        self.tensors.iter().find(|(each, _)| *each == slot).map(|(_, statistics)| statistics)
    }

    /// The statistics of the tensors that the op made or wrote.
    pub fn results(&self) -> impl Iterator<Item = &Statistics> {
        let results = self.tensors.iter().filter(|(slot, _)| !matches!(slot, Slot::Input(_)));
        results.map(|(_, statistics)| statistics)
    }

    /// Whether a NaN first appears at this op, other than in uninitialised memory or a scaled
    /// gradient.
    pub fn begins_nan(&self) -> bool {
        let is_written = matches!(self.nan, Cause::Constant | Cause::Applied);
        self.nan.is_computed() || self.nan.is_arrival() || is_written
    }

    /// Whether an infinity first appears at this op. A constant is intentional, and a `-inf` from
    /// outside is a mask, so neither counts.
    pub fn begins_inf(&self) -> bool {
        self.inf.is_computed()
            || self.inf == Cause::Applied
            || self.inf.is_arrival() && self.results().any(|result| result.positive_infs > 0)
    }
}

/// One of an op's tensors, by its place in [`Op::inputs`](super::Op::inputs) or
/// [`Op::outputs`](super::Op::outputs).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Slot {
    /// An input, as it was before the op.
    Input(u32),
    /// An output.
    Output(u32),
    /// An input that the op wrote and did not return, as it was afterwards.
    Written(u32),
}

/// A summary of a tensor. The minimum, maximum, mean and deviation cover its finite elements, and
/// are 0 if it has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Statistics {
    /// How many elements are finite.
    pub finite: u64,
    /// How many of those are zero.
    pub zeros: u64,
    /// How many are NaN.
    pub nans: u64,
    /// How many are `inf`.
    pub positive_infs: u64,
    /// How many are `-inf`.
    pub negative_infs: u64,
    /// The minimum.
    pub minimum: f64,
    /// The maximum.
    pub maximum: f64,
    /// The mean.
    pub mean: f64,
    /// The standard deviation, with the count as the divisor.
    pub deviation: f64,
}

impl Statistics {
    /// How many elements are infinite.
    pub fn infs(&self) -> u64 {
        self.positive_infs.saturating_add(self.negative_infs)
    }

    /// The total number of elements.
    pub fn elements(&self) -> u64 {
        self.finite.saturating_add(self.nans).saturating_add(self.infs())
    }
}

open_enum! {
    /// Why an op's results hold a NaN, or an infinity.
    Cause {
        /// They hold none.
        Absent = 0,
        /// An input had one, which an earlier op has accounted for.
        Passed = 1,
        /// No input had one. For an infinity, this is an overflow.
        Computed = 2,
        /// No input had one, and the op met a zero that it has no finite result for.
        AtZero = 3,
        /// The program passed it as a constant.
        Constant = 4,
        /// It came from outside any op.
        Data = 5,
        /// It came from outside, or from before watching began.
        Earlier = 6,
        /// It came from code or a tensor that cannot be inspected.
        Unseen = 7,
        /// It was left over in memory that nothing had written yet.
        Uninitialised = 8,
        /// A scaled gradient overflowed, which the gradient scaler expects.
        Scaled = 9,
        /// An overflowed gradient was not skipped, and this op has written it into the weights.
        Applied = 10,
    }
}

impl Cause {
    /// Whether the op's own arithmetic made it.
    pub fn is_computed(self) -> bool {
        matches!(self, Self::Computed | Self::AtZero)
    }

    /// Whether it was in an input, and no op is known to have put it there.
    pub fn is_arrival(self) -> bool {
        matches!(self, Self::Data | Self::Earlier | Self::Unseen)
    }
}
