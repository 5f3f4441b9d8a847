//! Finds in a store the ops at which a live run would have stopped.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use dltop_analysis::{SpanKind, StepTrace, TracedOp};
use dltop_trace::debug::{Breakpoint, BreakpointTracker, OpFacts};
use dltop_trace::{ActivityId, OpId, Phase, StreamId};

use super::{StoredInterval, TraceStore};

/// Short intervals are read together, up to about this many ops.
const BATCH_OPS: u64 = 1 << 15;

/// What to look for, and from where.
#[derive(Clone, Debug)]
pub struct Search {
    /// The process.
    pub stream: StreamId,
    /// The one activity whose steps count, if not all do.
    pub activity: Option<ActivityId>,
    /// Any of these.
    pub breakpoints: Vec<Breakpoint>,
    /// The number of the interval to start in.
    pub interval: usize,
    /// The op to go on from. With none, all of that interval is searched.
    pub op: Option<OpId>,
    /// Whether to go towards the start.
    pub is_backward: bool,
}

/// An op at which a breakpoint stops.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Hit {
    /// The number of its interval.
    pub interval: usize,
    /// The op.
    pub op: OpId,
    /// The breakpoint.
    pub breakpoint: Breakpoint,
}

impl TraceStore {
    /// The nearest hit. It gives up, with none, once `is_cancelled` is set.
    pub fn search(&self, search: &Search, is_cancelled: &AtomicBool) -> io::Result<Option<Hit>> {
        let track = self.track(search.stream, search.activity);
        let mut next = Some(search.interval);
        while let Some(from) = next
            && !is_cancelled.load(Relaxed)
        {
            let batch = self.batch(search, from);
            let Some((first, last)) = batch.first().zip(batch.last()) else { break };
            let trace = self.read_as_one(search.stream, first.number, last.number)?;
            let mut hits = hits(&trace, &batch, &search.breakpoints)
                .into_iter()
                .filter(|hit| track.holds(&batch[hit.interval - first.number]));
            let hit = match search.is_backward {
                true => hits.rfind(|hit| search.op.is_none_or(|op| hit.op < op)),
                false => hits.find(|hit| Some(hit.op) > search.op),
            };
            if hit.is_some() {
                return Ok(hit);
            }
            next = if search.is_backward {
                first.number.checked_sub(1)
            } else {
                Some(last.number + 1)
            };
        }
        Ok(None)
    }

    /// The next intervals in the direction of a search, in their own order.
    fn batch(&self, search: &Search, from: usize) -> Vec<StoredInterval> {
        let index = self.index();
        let Some(indexed) = index.streams.get(&search.stream) else { return Vec::new() };
        let stride = if search.is_backward { -1 } else { 1 };
        let numbers = std::iter::successors(Some(from), |number| number.checked_add_signed(stride));
        let mut ops = 0;
        let has_room = |interval: &&StoredInterval| {
            ops += interval.ops;
            ops - interval.ops < BATCH_OPS
        };
        let mut batch: Vec<_> = numbers
            .map_while(|number| indexed.interval(number))
            .take_while(has_room)
            .copied()
            .collect();
        batch.sort_by_key(|interval| interval.number);
        batch
    }
}

fn hits(trace: &StepTrace, batch: &[StoredInterval], breakpoints: &[Breakpoint]) -> Vec<Hit> {
    let intervals = batch.iter().flat_map(|each| std::iter::repeat_n(each, each.ops as usize));
    let mut stops = BreakpointTracker::new(breakpoints);
    let stop = |(op, interval): (&TracedOp, &StoredInterval)| {
        let spans = trace.spans[op.spans.clone()].iter();
        let inner = spans.filter(|span| matches!(span.kind, SpanKind::Inner(_)));
        let frames = op.frames.iter();
        let facts = OpFacts {
            name: &op.full_name,
            inner: &inner.map(|span| &*span.name).collect::<Vec<_>>(),
            frames: &frames.map(|at| (&*at.place.file, at.place.line)).collect::<Vec<_>>(),
            module: if op.phase == Phase::Backward { None } else { op.module.as_deref() },
            forward: op.forward,
            is_view: op.is_view(),
            step: interval.step,
            is_redundant: op.repeated_op().is_some(),
            allocated_bytes: op.memory.requested_bytes(),
            begins_nan: op.measured.as_ref().is_some_and(|measured| measured.begins_nan()),
            begins_inf: op.measured.as_ref().is_some_and(|measured| measured.begins_inf()),
        };
        let breakpoint = stops.next_op(&facts)?.clone();
        Some(Hit { interval: interval.number, op: op.id, breakpoint })
    };
    trace.ops[trace.first..].iter().zip(intervals).filter_map(stop).collect()
}
