//! Looks at an op that is about to be written: explains any NaN in it, and decides whether to stop at it.

use dltop_trace::debug::inspection::{Operands, View};
use dltop_trace::debug::{OpFacts, Paused, Reason, StackFrame, Until};
use dltop_trace::{Location, NameId, Op, OpFlags, OpStatistics, StackId, Statistics, TensorFlags};
use smallvec::SmallVec;

use super::causes::Causes;
use super::elements::{Elements, Type};
use super::readings::Readings;
use super::traits::OpTraits;
use super::{STATISTICS, STEPPING, State, statistics};
use crate::{Recorder, Writer, lock};

const UNREAD: &str = "Some results could not be read, as they are complex or 8-bit floats, take \
                      over 256 MiB of a GPU, or are on a device that was busy or cannot be read. \
                      A NaN is traced back only as far as those.";

/// An op that is about to be written, with what its source of events knows of it.
pub struct Examination<'a> {
    /// Its record.
    pub op: &'a Op,
    /// The names of the ops that ran inside it.
    pub inner: &'a [NameId],
    /// What its framework says of it.
    pub traits: OpTraits,
    /// Its tensors.
    pub operands: &'a dyn Operands,
    /// What [`Recorder::read_results`] returned for it.
    pub readings: Option<Readings>,
}

/// A period in which statistics are wanted without a gap.
pub(super) struct Watch {
    causes: Causes,
    /// The recording that it is in, and how many gaps came before it.
    epoch: u64,
    statistics_gaps: u64,
    steps_marked_before: u64,
}

/// The decision to pause at an op, which [`Recorder::pause_at`] carries out.
pub struct Stop {
    pub(super) op: Op,
    pub(super) paused: Box<Paused>,
}

impl Stop {
    /// Shows another stack than the op's, for a source of events that records only part of most.
    pub fn set_stack(&mut self, writer: &Writer, stack: Option<StackId>) {
        let frame = |Location { file, line, function, owner, .. }| StackFrame {
            file: writer.text(file).to_owned(),
            line,
            function: function.map(|name| writer.text(name).to_owned()),
            owner,
        };
        self.paused.stack = writer.frames(stack).map(frame).collect();
    }
}

impl Recorder {
    /// The statistics of a tensor that an op is about to overwrite, if they will be of use.
    pub fn measure(&self, view: &View<'_>, bytes: &[u8]) -> Option<Statistics> {
        let uses =
            if Type::named(view.dtype)?.is_float() { STATISTICS | STEPPING } else { STEPPING };
        let elements = self.debugger().wants(uses).then(|| Elements::new(view, bytes).ok())??;
        Some(statistics::statistics(&elements))
    }

    /// Takes the statistics of an op that has just run, if they are wanted. It reads every element, so
    /// call it before taking the writer. `inputs` and `outputs` are as in the op's record.
    pub fn read_results(
        &self,
        flags: OpFlags,
        inputs: &[TensorFlags],
        outputs: usize,
        operands: &dyn Operands,
    ) -> Option<Readings> {
        self.debugger().wants(STATISTICS).then(|| Readings::take(flags, inputs, outputs, operands))
    }

    /// Writes an op's statistics, and decides whether to pause at it. It must be the next op written.
    pub fn examine(&self, writer: &mut Writer, examination: Examination<'_>) -> Option<Stop> {
        let Examination { op, inner, traits, operands, readings } = examination;
        let measured = readings.and_then(|it| self.explain(writer, op, traits, operands, it));
        let mut state = self.debugger().state();
        state.is_distributed |= traits.is_collective;
        let reason = state.reason_to_stop(writer, op, inner, measured.as_ref());
        drop(state);
        let stop = reason.map(|reason| {
            let paused = Paused {
                number: 0,
                reason,
                warning: None,
                stream: writer.stream().id,
                step: writer.progress.step(),
                op: op.id,
                name: writer.text(op.name).to_owned(),
                phase: op.phase,
                module: op.scope.map(|scope| writer.text(scope).to_owned()),
                stack: Vec::new(),
                scalars: operands.scalars(),
                inputs: Vec::new(),
                outputs: Vec::new(),
                nan: measured.as_ref().map(|measured| measured.nan),
                inf: measured.as_ref().map(|measured| measured.inf),
            };
            let mut stop = Stop { op: op.clone(), paused: Box::new(paused) };
            stop.set_stack(writer, op.stack);
            stop
        });
        if let Some(measured) = measured {
            writer.emit(measured);
        }
        stop
    }

    fn explain(
        &self,
        writer: &mut Writer,
        op: &Op,
        traits: OpTraits,
        operands: &dyn Operands,
        readings: Readings,
    ) -> Option<OpStatistics> {
        let State { statistics_gaps, has_seen_all, .. } = *self.debugger().state();
        let (epoch, steps_marked) = (writer.epoch(), writer.progress.steps_marked);
        let mut watch = lock(&self.debugger().watch);
        watch.take_if(|watch| (watch.epoch, watch.statistics_gaps) != (epoch, statistics_gaps));
        let Watch { causes, steps_marked_before, .. } = watch.get_or_insert_with(|| Watch {
            causes: Causes::new(!has_seen_all),
            epoch,
            statistics_gaps,
            steps_marked_before: steps_marked,
        });
        // By the end of a whole step, every tensor that the program keeps has been read.
        causes.has_joined_late &= steps_marked < *steps_marked_before + 2;
        if readings.has_unread_result {
            writer.blind_spot(UNREAD);
        }
        causes.explain(op, traits, operands, readings)
    }
}

impl State {
    fn reason_to_stop(
        &mut self,
        writer: &Writer,
        op: &Op,
        inner: &[NameId],
        measured: Option<&OpStatistics>,
    ) -> Option<Reason> {
        let (name, progress) = (writer.text(op.name), writer.progress);
        let marked_before = self.steps_marked.replace(progress.steps_marked);
        let asked = match self.until {
            Until::Breakpoint => None,
            Until::NextOp => Some(Reason::NextOp),
            Until::NextStep => marked_before
                .filter(|before| *before != progress.steps_marked)
                .map(|_| Reason::NextStep),
        };
        if self.hits.breakpoints().next().is_none() {
            return asked;
        }
        let frames = writer.frames(op.stack).map(|at| (writer.text(at.file), at.line));
        let facts = OpFacts {
            name,
            inner: &inner.iter().map(|&name| writer.text(name)).collect::<SmallVec<[_; 16]>>(),
            frames: &frames.collect::<SmallVec<[_; 32]>>(),
            module: op.scope.map(|scope| writer.text(scope)),
            step: progress.step(),
            allocated_bytes: progress.allocated_bytes,
            ..OpFacts::of(op, measured)
        };
        self.hits.next_op(&facts).cloned().map(Reason::Breakpoint).or(asked)
    }
}
