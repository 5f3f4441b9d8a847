//! Lays a step out in time: a lane for each thread and each stream of a device.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use dltop_analysis::{Span, SpanKind, StepTrace, TracedOp, text};
use dltop_trace::{Capabilities, KernelKind, KernelTiming, Phase, RangeKind, ThreadId};

use crate::flame::phase_name;
use crate::{Bar, Flame, Mark, Row, Tint, sampled};

const MAX_DEPTH: usize = 64;

enum Event<'a> {
    Range(&'a Span),
    Op(usize, &'a TracedOp),
    Inside(&'a Span),
}

pub(crate) fn flame(trace: &StepTrace, marks: &[Option<Mark>]) -> Flame {
    let mut threads = BTreeMap::<ThreadId, Vec<_>>::new();
    for (at, op) in trace.own().zip(&trace.ops[trace.first..]) {
        let order = (op.start.0, 1, Reverse(op.duration_ns));
        threads.entry(op.thread).or_default().push((order, Event::Op(at, op)));
    }
    for span in &trace.spans {
        let (rank, event) = match span.kind {
            // Modules say more of the backward pass than its nodes do.
            SpanKind::Range(RangeKind::BackwardNode) => continue,
            SpanKind::Range(_) => (0, Event::Range(span)),
            SpanKind::Inner(depth) => (1 + u32::from(depth), Event::Inside(span)),
            _ => (u32::MAX, Event::Inside(span)),
        };
        let order = (span.start.0, rank, Reverse(span.duration_ns));
        threads.entry(span.thread).or_default().push((order, event));
    }
    let mut lanes = Vec::new();
    for (thread, mut events) in threads {
        events.sort_by_key(|(order, _)| *order);
        let starts = events.iter().filter(|(_, event)| matches!(event, Event::Op(..)));
        let starts: Vec<_> = starts.map(|((start, ..), _)| *start).collect();
        let holds_an_op = |span: &Span| {
            let next = starts.get(starts.partition_point(|&start| start < span.start.0));
            next.is_some_and(|start| start - span.start.0 < span.duration_ns)
        };
        let mut lane = Lane::default();
        for (_, event) in events {
            match event {
                // It must not cut the bars of the modules around it in two.
                Event::Range(span)
                    if span.kind == SpanKind::Range(RangeKind::Named) && !holds_an_op(span) =>
                {
                    lane.inside(span);
                }
                Event::Range(span) => lane.range(span),
                Event::Op(at, op) if trace.capabilities.contains(Capabilities::SPANS) => {
                    lane.span(at, op);
                }
                Event::Op(at, op) => lane.op(at, op, marks[at]),
                Event::Inside(span) => lane.inside(span),
            }
        }
        lanes.push((format!("thread {}", thread.0), lane.rows));
    }
    lanes.extend(sampled::lanes(&trace.samples));
    lanes.extend(streams(trace, marks));

    let bars = || lanes.iter().flat_map(|(_, rows)| rows).flatten();
    let origin = bars().map(|bar| bar.start_ns).min().unwrap_or(0);
    let length_ns = bars().map(|bar| bar.end_ns() - origin).max().unwrap_or(0);
    let mut flame = Flame { rows: Vec::new(), length_ns };
    for (name, rows) in lanes {
        let mut heading = Some(name);
        for mut bars in rows.into_iter().filter(|bars| !bars.is_empty()) {
            bars.iter_mut().for_each(|bar| bar.start_ns -= origin);
            flame.rows.push(Row { heading: heading.take(), bars });
        }
    }
    flame
}

fn streams(trace: &StepTrace, marks: &[Option<Mark>]) -> Vec<(String, Vec<Vec<Bar>>)> {
    let mut streams = BTreeMap::<_, Vec<Bar>>::new();
    for (name, kernel) in &trace.kernels {
        let item = kernel.op.and_then(|op| trace.position(op));
        let tint = match (kernel.kind, item) {
            (KernelKind::Communication | KernelKind::Copy, _) => Tint::Waiting,
            (_, Some(op)) => tint(&trace.ops[op], marks[op]),
            (_, None) => Tint::Work(Phase::Forward),
        };
        let (start_ns, length_ns) = (kernel.start.0, kernel.duration_ns);
        let label = match kernel.timing {
            Some(KernelTiming::TooShort) => {
                format!("{} (too short to time)", text::kernel(name)).into()
            }
            _ => text::kernel(name).into(),
        };
        let bar = Bar { start_ns, length_ns, label, tint, item };
        streams.entry((kernel.device, kernel.stream)).or_default().push(bar);
    }
    let lane = |((device, stream), mut bars): ((u32, u32), Vec<Bar>)| {
        bars.sort_by_key(|bar| bar.start_ns);
        (format!("GPU {device}, stream {stream}"), vec![bars])
    };
    streams.into_iter().map(lane).collect()
}

/// The parts of a module's path. A number stays with the name before it: `layers.3`.
fn modules(path: &str) -> impl Iterator<Item = &str> {
    let is_number = |rest: &str| rest.starts_with(|first: char| first.is_ascii_digit());
    let dots =
        path.match_indices('.').map(|(at, _)| at).filter(move |at| !is_number(&path[at + 1..]));
    let mut start = 0;
    dots.chain([path.len()]).map(move |end| &path[std::mem::replace(&mut start, end + 1)..end])
}

fn tint(op: &TracedOp, mark: Option<Mark>) -> Tint {
    mark.filter(|&mark| mark != Mark::Fused).map_or(Tint::Work(op.phase), Tint::Marked)
}

/// The rows of one thread. From the top: ranges, then a phase and modules, then an op and those
/// inside it. No event says when a module starts, so its bar spans a run of its ops.
#[derive(Default)]
struct Lane<'a> {
    rows: Vec<Vec<Bar>>,
    /// When each open range ends.
    ranges: Vec<u64>,
    /// The phase and the modules of the last op, if no range has begun or ended since.
    path: Vec<&'a str>,
    /// The rows of that op and of the latest op at each depth inside it.
    nested: Vec<usize>,
}

impl<'a> Lane<'a> {
    fn range(&mut self, span: &Span) {
        self.leave_ranges(span.start.0);
        self.path.clear();
        self.nested.clear();
        let tint = match span.kind {
            SpanKind::Range(RangeKind::Input | RangeKind::Compiling) => Tint::Waiting,
            _ => Tint::Group,
        };
        if self.push(self.ranges.len(), bar(span, tint, None)) {
            self.ranges.push(span.start.0.saturating_add(span.duration_ns));
        }
    }

    fn op(&mut self, at: usize, op: &'a TracedOp, mark: Option<Mark>) {
        self.leave_ranges(op.start.0);
        let (start_ns, length_ns, item) = (op.start.0, op.duration_ns, Some(at));
        let own =
            Bar { start_ns, length_ns, label: op.full_name.clone(), tint: tint(op, mark), item };
        let modules = op.module.iter().flat_map(|scope| modules(scope));
        let room = MAX_DEPTH.saturating_sub(self.ranges.len()) / 2;
        let mut depth = 0;
        for name in [phase_name(op.phase)].into_iter().chain(modules).take(room) {
            let row = self.ranges.len() + depth;
            if self.path.get(depth) == Some(&name) {
                let open = self.rows[row].last_mut();
                open.into_iter().for_each(|open| open.length_ns = own.end_ns() - open.start_ns);
            } else {
                self.path.truncate(depth);
                self.path.push(name);
                let tint = if depth == 0 { Tint::Work(op.phase) } else { Tint::Group };
                self.push(row, Bar { label: name.into(), tint, ..own });
            }
            depth += 1;
        }
        self.path.truncate(depth);
        let row = self.ranges.len() + depth;
        self.nested.clear();
        if self.push(row, own) {
            self.nested.push(row);
        }
    }

    /// An op that is a program's span, and holds the ops that start before it ends.
    fn span(&mut self, at: usize, op: &TracedOp) {
        self.leave_ranges(op.start.0);
        let (start_ns, length_ns, label) = (op.start.0, op.duration_ns, op.full_name.clone());
        let bar = Bar { start_ns, length_ns, label, tint: Tint::Work(op.phase), item: Some(at) };
        let end_ns = bar.end_ns();
        if self.push(self.ranges.len(), bar) {
            self.ranges.push(end_ns);
        }
    }

    fn inside(&mut self, span: &Span) {
        let last = |row: usize| self.rows[row].last();
        let kept = match span.kind {
            SpanKind::Inner(depth) => depth.into(),
            _ => {
                let holds = |&row: &usize| last(row).is_some_and(|bar| bar.end_ns() > span.start.0);
                self.nested.iter().rposition(holds).map_or(0, |at| at + 1)
            }
        };
        self.nested.truncate(kept);
        let parent = self.nested.last().and_then(|&row| Some((row, last(row)?)));
        let (row, tint, item) = match parent {
            Some((row, parent)) => (row + 1, parent.tint, parent.item),
            None => (self.ranges.len() + self.path.len(), Tint::Group, None),
        };
        let tint = match (span.kind, tint) {
            (SpanKind::Wait, _) => Tint::Waiting,
            (_, Tint::Marked(mark)) => Tint::Within(mark),
            _ => tint,
        };
        if self.push(row, bar(span, tint, item)) {
            self.nested.push(row);
        }
    }

    fn leave_ranges(&mut self, now: u64) {
        while self.ranges.pop_if(|end| *end <= now).is_some() {
            self.path.clear();
        }
    }

    fn push(&mut self, row: usize, bar: Bar) -> bool {
        if row < MAX_DEPTH {
            self.rows.resize_with(self.rows.len().max(row + 1), Vec::new);
            self.rows[row].push(bar);
        }
        row < MAX_DEPTH
    }
}

fn bar(span: &Span, tint: Tint, item: Option<usize>) -> Bar {
    let label = span.name.clone();
    Bar { start_ns: span.start.0, length_ns: span.duration_ns, label, tint, item }
}
