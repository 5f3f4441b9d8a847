//! Follows one process's kernels, which are reported some time after their steps.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::mem;

use dltop_trace::{
    ActivityId, DeviceWait, KernelKind, MarkKind, NameId, OpFlags, Phase, RangeKind, SampleFlags,
    ThreadState,
};
use foldhash::HashMap;
use foldhash::fast::FixedState;

use super::charge::CriticalPath;
use super::path::{Key, Piece, PieceKind};
use super::queue::{Entry, What, Work};
use super::timeline::{Interval, Timeline};
use super::{DeviceSummary, Gpu, KernelTotal, WaitTotal, merge_kernels, merge_waits};
use crate::definitions::Definitions;
use crate::resolve::{Context, Event, FinishedStep, ResolvedKernel, ResolvedOp};
use crate::timeline::Part;

const MAX_DEVICES: usize = 64;

#[derive(Clone, Default)]
pub(crate) struct Tracker {
    kernels: HashMap<(NameId, KernelKind), KernelTotal>,
    waits: HashMap<NameId, WaitTotal>,
    gpus: BTreeMap<u32, Gpu>,
    timeline: Timeline,
    /// Whether the last event was a gap, which only the next explains.
    is_at_a_gap: bool,
    has_ended: bool,
}

impl Tracker {
    /// Takes in any event but an op. `part` is that of the latest activity.
    #[inline]
    pub fn observe(&mut self, event: &Event, part: Part, context: &Context) {
        if context.uses_device || matches!(event, Event::Kernel(_) | Event::DeviceWait(_)) {
            self.observe_on_device(event, part, &context.definitions);
        }
    }

    fn observe_on_device(&mut self, event: &Event, part: Part, definitions: &Definitions) {
        let is_planned = matches!(event, Event::Sampled(_) | Event::Ended(_));
        if mem::replace(&mut self.is_at_a_gap, matches!(event, Event::Gap)) && !is_planned {
            self.timeline.lose_kernels();
        }
        match *event {
            Event::Kernel(kernel) => self.add_kernel(kernel, definitions),
            Event::DeviceWait(wait) => {
                let new =
                    || WaitTotal { name: definitions.name(wait.name), ..WaitTotal::default() };
                let total = self.waits.entry(wait.name).or_insert_with(new);
                total.calls += 1;
                total.duration_ns = total.duration_ns.saturating_add(wait.duration_ns);
                self.add_wait(wait, What::Wait);
            }
            Event::RecorderWaited(wait) => self.add_wait(wait, What::RecorderWait),
            Event::QueueMark(mark) => {
                let (at, end) = (mark.launched.min(mark.reached).0, mark.reached.0);
                self.timeline.add_entry(Entry { at, start: end, end, what: What::Mark });
            }
            Event::GpuReading(reading) if (reading.device as usize) < MAX_DEVICES => {
                self.gpus.entry(reading.device).or_default().add(reading, part == Part::LaterSteps);
            }
            Event::Range(range) if range.kind == RangeKind::Input => {
                let (start, end) = (range.start.0, range.start.0.saturating_add(range.duration_ns));
                self.timeline.add_piece(Piece { start, end, kind: PieceKind::Input });
            }
            Event::Sample(sample)
                if sample.flags.contains(SampleFlags::CAPTURED)
                    && sample.state != ThreadState::WaitingForGpu =>
            {
                if let Some(kind) = sample.stack.map(PieceKind::Sample) {
                    self.timeline.add_sample(Piece {
                        start: sample.start.0,
                        end: sample.end().0,
                        kind,
                    });
                }
            }
            Event::Mark(mark) if mark.kind == MarkKind::KernelsLost => self.timeline.lose_kernels(),
            Event::Gap => self.timeline.gap(),
            Event::Ended(_) => self.has_ended = true,
            _ => {}
        }
    }

    /// `charged_ns` is what the rules take for the op's time.
    pub fn add_op(&mut self, op: &ResolvedOp, charged_ns: Option<u64>, definitions: &Definitions) {
        // What the cache saves is the cost of the calls that miss it.
        let charged = op.stack.zip(charged_ns).filter(|_| !op.flags.contains(OpFlags::CACHE_HIT));
        let name = (!op.is_formula()).then_some(op.name);
        let function = || {
            let frame = definitions.own_frames(op.stack).next();
            FixedState::default().hash_one(frame.map(|it| (it.caller, it.location.function)))
        };
        let kind = PieceKind::Op {
            id: op.id,
            // Another tool may give an op no tensors.
            is_on_host: op.is_on_host() && !(op.inputs.is_empty() && op.outputs.is_empty()),
            charged: charged.map(|(stack, time_ns)| (Key::Op(stack, name), time_ns)),
            wait: op.wait_ns.map(|wait_ns| (wait_ns, function())),
        };
        let end = op.start.0.saturating_add(op.duration_ns);
        self.timeline.add_piece(Piece { start: op.start.0, end, kind });
    }

    pub fn end_step(&mut self, step: &FinishedStep, activity: ActivityId, part: Part) {
        self.timeline.end_step(Interval {
            start: step.end.0.saturating_sub(step.wall_ns),
            end: step.end.0,
            step: Some((step.index, activity)),
            part,
            overhead_ns: step.wall_ns - step.duration_ns,
        });
    }

    pub fn withdraw_steps(&mut self) {
        self.timeline.withdraw_steps();
    }

    pub fn summary(&self, part: Part, definitions: &Definitions) -> DeviceSummary {
        let mut summary = DeviceSummary {
            kernels: merge_kernels(self.kernels.values()),
            waits: merge_waits(self.waits.values()),
            gpus: self.gpus.values().copied().collect(),
            ..DeviceSummary::default()
        };
        if !self.kernels.is_empty() {
            let sums = self.timeline.sums(self.has_ended);
            summary.measured = sums.times.get(&(part, None)).copied().unwrap_or_default();
            if part == Part::OutsideSteps {
                summary.measured.steps = summary.measured.steps.min(1);
            }
            // An activity's later steps replace its warm-up.
            let of_activities = sums.times.iter().filter_map(|(key, time)| Some((key.1?, *time)));
            of_activities.for_each(|(id, time)| _ = summary.by_activity.insert(id, time));
            summary.steps = sums.steps.into();
            summary.path = CriticalPath::of(sums.gains, part, definitions).into();
        }
        summary
    }

    fn add_kernel(&mut self, kernel: &ResolvedKernel, definitions: &Definitions) {
        let &ResolvedKernel { timing, launched, origin, record, .. } = kernel;
        let new = || KernelTotal::new(definitions.name(record.name), record.kind);
        let total = self.kernels.entry((record.name, record.kind)).or_insert_with(new);
        total.calls += 1;
        total.duration_ns = total.duration_ns.saturating_add(kernel.timed_ns().unwrap_or(0));
        total.too_short += u64::from(kernel.timed_ns().is_none());
        total.unplaced +=
            u64::from(record.op.is_none() && origin.is_none_or(|it| it.stack.is_none()));
        // Profilers put a kernel whose times they have lost at zero, with no length.
        if (record.start.0, record.duration_ns) != (0, 0) {
            let work = Work {
                timing,
                kind: record.kind,
                device: record.device,
                stream: record.stream,
                op: record.op,
                stack: origin.and_then(|it| it.stack),
                phase: origin.map_or(Phase::Forward, |it| it.phase),
            };
            let (start, end) = (record.start.0, record.start.0.saturating_add(record.duration_ns));
            self.timeline.add_entry(Entry { at: launched.0, start, end, what: What::Kernel(work) });
        }
    }

    fn add_wait(&mut self, wait: &DeviceWait, what: What) {
        let (at, end) = (wait.start.0, wait.start.0.saturating_add(wait.duration_ns));
        self.timeline.add_entry(Entry { at, start: end, end, what });
    }
}
