//! Says why an op's result is not finite.
//!
//! What an input holds is always read from its bytes. Only whether that has been accounted for is
//! remembered, so a write that no op shows cannot get an innocent op blamed.

use dltop_trace::debug::Number;
use dltop_trace::debug::inspection::Operands;
use dltop_trace::{
    Cause, GenerationalMap, Op, OpFlags, OpId, OpStatistics, Phase, Slot, Statistics, TensorFlags,
};

use super::readings::Readings;
use super::traits::{AtZero, OpTraits};

const MAX_REMEMBERED: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    Nan,
    Inf,
}

/// What a NaN and an infinity in some memory are to an op that reads it.
#[derive(Clone, Copy, PartialEq)]
struct Known {
    nan: Cause,
    inf: Cause,
}

impl Known {
    const NEITHER: Self = Self { nan: Cause::Absent, inf: Cause::Absent };

    fn of(&mut self, flaw: Flaw) -> &mut Cause {
        if flaw == Flaw::Nan { &mut self.nan } else { &mut self.inf }
    }
}

pub(super) struct Causes {
    /// By the op that made or wrote the memory.
    known: GenerationalMap<OpId, Known>,
    has_any: bool,
    /// Whether a gradient scaler has run an op, so that gradients are meant to overflow at times.
    is_scaled: bool,
    /// Whether tensors may still exist that were made before statistics were taken.
    pub has_joined_late: bool,
}

/// An op with a result that is not finite.
struct Case<'a> {
    op: &'a Op,
    traits: OpTraits,
    operands: &'a dyn Operands,
    /// The floating-point inputs that it read. An unreadable one has no statistics.
    inputs: Vec<(u32, Option<Statistics>)>,
    scalars: Vec<Number>,
}

impl Causes {
    pub fn new(has_joined_late: bool) -> Self {
        let known = GenerationalMap::new(MAX_REMEMBERED);
        Self { known, has_any: false, is_scaled: false, has_joined_late }
    }

    /// `None` for an op with no floating-point result.
    pub fn explain(
        &mut self,
        op: &Op,
        traits: OpTraits,
        operands: &dyn Operands,
        Readings { results, inputs, .. }: Readings,
    ) -> Option<OpStatistics> {
        self.is_scaled |= traits.is_scaler_call;
        if op.flags.contains(OpFlags::VIEW) {
            return None;
        }
        let mut measured =
            OpStatistics { op: op.id, nan: Cause::Absent, inf: Cause::Absent, tensors: results };
        let [has_nan, has_inf] = [Flaw::Nan, Flaw::Inf]
            .map(|flaw| measured.results().any(|result| flaw.count(result) > 0));
        if has_nan || has_inf {
            let case = Case { op, traits, operands, inputs, scalars: operands.scalars() };
            if has_inf {
                measured.inf = self.cause(&case, Flaw::Inf, &measured);
            }
            if has_nan {
                measured.nan = self.cause(&case, Flaw::Nan, &measured);
            }
            let inputs = case.inputs.iter().filter_map(|&(at, it)| Some((Slot::Input(at), it?)));
            measured.tensors.extend(inputs);
        }
        self.remember(op, &measured);
        (!measured.tensors.is_empty()).then_some(measured)
    }

    fn cause(&mut self, case: &Case<'_>, flaw: Flaw, measured: &OpStatistics) -> Cause {
        let cause = self.inherited(case, flaw).unwrap_or_else(|| self.own(case, flaw));
        let reaches_weights = measured.tensors.iter().any(|(slot, result)| {
            let flags = match *slot {
                Slot::Output(at) => case.op.outputs[at as usize].flags,
                Slot::Input(at) | Slot::Written(at) => case.op.inputs[at as usize].flags,
            };
            flaw.count(result) > 0
                && flags.contains(TensorFlags::WRITTEN | TensorFlags::REQUIRES_GRAD)
        });
        if cause == Cause::Scaled && reaches_weights { Cause::Applied } else { cause }
    }

    /// The most serious cause among the inputs that have the flaw, if any has.
    fn inherited(&mut self, case: &Case<'_>, flaw: Flaw) -> Option<Cause> {
        let flawed = case.inputs.iter().filter(|(_, it)| it.is_some_and(|it| flaw.count(&it) > 0));
        let causes = flawed.map(|&(at, _)| {
            let producer = case.op.inputs[at as usize].producer;
            let known = self.known.get(producer).map(|known| *known.of(flaw));
            let cause = known.filter(|cause| *cause != Cause::Absent);
            (cause.unwrap_or_else(|| case.operands.provenance(at)), producer)
        });
        let (cause, producer) = causes.min_by_key(|(cause, _)| match cause {
            // A mask's infinities say nothing of those beside them.
            Cause::Scaled if flaw == Flaw::Inf => 0,
            Cause::Passed => 1,
            Cause::Scaled => 3,
            Cause::Uninitialised => 4,
            _ => 2,
        })?;
        // Other ranks and compiled code hand over scaled gradients too.
        let is_gradient = case.op.phase == Phase::Backward || case.traits.reads_gradients;
        if cause == Cause::Unseen && self.is_scaled && is_gradient {
            return Some(Cause::Scaled);
        }
        if cause.is_arrival() {
            let mut known = self.known.get(producer).map_or(Known::NEITHER, |known| *known);
            *known.of(flaw) = Cause::Passed;
            self.known.insert(producer, known);
        }
        Some(if cause == Cause::Data && self.has_joined_late { Cause::Earlier } else { cause })
    }

    /// Why an op has the flaw, when none of its inputs is seen to.
    fn own(&mut self, case: &Case<'_>, flaw: Flaw) -> Cause {
        let Case { op, .. } = case;
        let is_given = case.scalars.iter().any(|scalar| match *scalar {
            Number::Float(number) if flaw == Flaw::Nan => number.is_nan(),
            Number::Float(number) => number.is_infinite(),
            _ => false,
        });
        if is_given || op.flags.contains(OpFlags::BLANK) {
            return Cause::Constant;
        }
        if op.flags.contains(OpFlags::OPAQUE) || case.inputs.iter().any(|(_, it)| it.is_none()) {
            let is_expected = self.is_scaled && op.phase == Phase::Backward;
            return if is_expected { Cause::Scaled } else { Cause::Unseen };
        }
        if op.inputs.is_empty() && case.scalars.is_empty() {
            return Cause::Data;
        }
        let infinity = if flaw == Flaw::Nan { self.inherited(case, Flaw::Inf) } else { None };
        match infinity {
            Some(excuse @ (Cause::Scaled | Cause::Uninitialised)) => excuse,
            _ if case.fails_at_zero(flaw) => Cause::AtZero,
            None if case.traits.is_scaler_call || self.is_scaled && op.phase == Phase::Backward => {
                Cause::Scaled
            }
            _ => Cause::Computed,
        }
    }

    fn remember(&mut self, op: &Op, measured: &OpStatistics) {
        let for_readers = |cause| match cause {
            Cause::Absent | Cause::Scaled | Cause::Uninitialised => cause,
            _ => Cause::Passed,
        };
        let mut known = Known { nan: for_readers(measured.nan), inf: for_readers(measured.inf) };
        // A write to a part of some memory leaves the rest as it was.
        for input in op.inputs.iter().filter(|input| input.flags.contains(TensorFlags::WRITTEN)) {
            if self.has_any
                && let Some(before) = self.known.get(input.producer)
            {
                for flaw in [Flaw::Nan, Flaw::Inf] {
                    if *known.of(flaw) == Cause::Absent {
                        *known.of(flaw) = *before.of(flaw);
                    }
                }
            }
        }
        if known != Known::NEITHER {
            self.has_any = true;
            self.known.insert(op.id, known);
        }
    }
}

impl Case<'_> {
    fn fails_at_zero(&self, flaw: Flaw) -> bool {
        let has_zeros = |(_, it): &(u32, Option<Statistics>)| it.is_some_and(|it| it.zeros > 0);
        let is_zero = |number: &Number| matches!(number, Number::Int(0) | Number::Float(0.0));
        match self.traits.at_zero {
            AtZero::Finite => false,
            AtZero::Divides if self.scalars.is_empty() || self.inputs.len() > 1 => {
                self.inputs.last().is_some_and(has_zeros)
            }
            AtZero::Divides => self.scalars.iter().any(is_zero),
            AtZero::HasPole => flaw == Flaw::Inf && self.inputs.first().is_some_and(has_zeros),
        }
    }
}

impl Flaw {
    fn count(self, statistics: &Statistics) -> u64 {
        if self == Self::Nan { statistics.nans } else { statistics.infs() }
    }
}
