//! The part of the rule `memory-growth` that finds growth which is no tensor's.
//!
//! Resident memory alone proves nothing: it rises as `malloc` fragments, as files are paged in, and
//! as a buffer that was allocated whole is filled. So what the program has allocated must rise too.

use std::collections::BTreeMap;

use dltop_trace::{ActivityId, Heap, Resident, Role, StackId};
use serde::Serialize;

use super::memory_growth::{MIN_RISES, RULE};
use super::{Detector, FindingBuilder, Lifetime, ProcessView, Rule, Scale, tally};
use crate::finding::Details;
use crate::memory::Thinned;
use crate::nesting::Level;
use crate::resolve::{Context, Event, MemoryChange, StepSource};
use crate::timeline::Part;
use crate::{Advice, Evidence, Finding, Period, Site, text};

const MIN_BYTES: i64 = 64 << 20;
/// The first steps of a loop, and this share of its readings, fill caches and pools.
const WARM_UP_STEPS: u64 = 2;
const WARM_UP_SHARE: usize = 8;
/// The readings are cut into so many parts, of which each must lie well above the one before.
const PARTS: usize = 4;
/// A loader's worker has no steps, and must be seen for this long.
const MIN_WORKER_NS: u64 = 1_000_000_000;

#[derive(Clone, Copy)]
struct Reading {
    /// The steps of its loop so far, or in a worker the time.
    position: u64,
    /// What the program has allocated besides tensors, and what is resident besides those.
    allocated: i64,
    resident: i64,
    whole: u64,
}

#[derive(Clone, Default)]
struct Series {
    steps: u64,
    readings: Thinned<Reading>,
    /// How much was allocated within this loop, and not between two of its runs.
    own_rise: i64,
    stack: Option<StackId>,
    level: Option<Level>,
}

#[derive(Clone, Default)]
pub(super) struct ResidentGrowth {
    /// A worker's is under `None`.
    by_loop: BTreeMap<Option<ActivityId>, Series>,
    activity: Option<ActivityId>,
    last: Option<(Option<ActivityId>, Reading)>,
    /// Pinned tensors come from an allocator of their own, but are not outside torch.
    pinned_bytes: u64,
}

impl Detector for ResidentGrowth {
    const RULES: &[Rule] = &[];
    /// Its readings come between steps and between windows too.
    const LIFETIME: Lifetime = Lifetime::Process;
    type Shared = ();

    #[inline]
    fn event(&mut self, event: &Event, _: Part, context: &Context) {
        match event {
            Event::Op(op) if context.process.role == Role::Worker => {
                let series = self.by_loop.entry(None).or_default();
                // Collating runs no line of the dataset's.
                if series.stack.is_none()
                    || context.definitions.own_location(series.stack).is_none()
                {
                    series.stack = op.stack.or(series.stack);
                }
            }
            Event::StepEnded(step) => self.count(1, &step.source),
            Event::StepsCounted(counted) => self.count(counted.steps, &counted.source),
            Event::StepsWithdrawn => {
                *self = Self { pinned_bytes: self.pinned_bytes, ..Self::default() }
            }
            Event::Memory(memory) => match memory.change {
                MemoryChange::Alloc(it) if it.from == Heap::Pinned => {
                    self.pinned_bytes = self.pinned_bytes.saturating_add(it.bytes);
                }
                MemoryChange::Free(it, _) if it.to == Heap::Pinned => {
                    self.pinned_bytes = self.pinned_bytes.saturating_sub(it.bytes);
                }
                _ => {}
            },
            Event::Resident(resident) => self.read(resident, context),
            _ => {}
        }
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        Vec::from_iter(self.finding(builder))
    }

    /// Tensors that pile up take some memory outside too, for their objects and their graphs.
    fn check_run(processes: &mut [ProcessView<'_, ()>]) {
        let is_outside = |finding: &Finding| finding.evidence.details::<Growth>().is_some();
        for ProcessView { summary, .. } in processes {
            let tensors = summary.findings.iter().filter(|it| it.rule == RULE && !is_outside(it));
            let rate: f64 = tensors.map(|finding| finding.redundant_bytes).sum();
            summary.findings.retain(|it| !is_outside(it) || it.redundant_bytes > rate);
        }
    }
}

impl ResidentGrowth {
    fn count(&mut self, steps: u64, source: &StepSource) {
        self.activity = Some(source.activity);
        if let Some(series) = tally::entry(&mut self.by_loop, self.activity) {
            series.steps = series.steps.saturating_add(steps);
            (series.stack, series.level) = (source.stack, source.loops.last().copied());
        }
    }

    fn read(&mut self, resident: &Resident, context: &Context) {
        let (Some(idle), Some(series)) =
            (resident.idle_bytes, self.by_loop.get_mut(&self.activity))
        else {
            return;
        };
        let signed = |bytes: u64| bytes.min(1 << 60) as i64;
        let known = signed(resident.tensor_bytes)
            + signed(resident.recorder_bytes)
            + signed(self.pinned_bytes);
        let is_worker = context.process.role == Role::Worker;
        let reading = Reading {
            position: if is_worker { resident.time.0 } else { series.steps },
            allocated: signed(resident.data_bytes) - signed(idle) - known,
            resident: signed(resident.anonymous_bytes) - known,
            whole: resident.bytes,
        };
        let last = self.last.replace((self.activity, reading)).filter(|it| it.0 == self.activity);
        if let Some((_, last)) = last {
            series.own_rise = series.own_rise.saturating_add(reading.allocated - last.allocated);
        }
        if reading.position >= WARM_UP_STEPS
            && last.is_none_or(|it| it.1.position < reading.position)
        {
            series.readings.push(reading);
        }
    }

    /// One finding at most, as all loops see the same memory.
    fn finding(&self, builder: &FindingBuilder<'_>) -> Option<Finding> {
        let rising = self.by_loop.iter().filter_map(|(&activity, series)| {
            Some((activity, series, Rise::of(&series.readings.all(), activity.is_none())?))
        });
        let (activity, series, rise) = rising.max_by_key(|(_, series, _)| series.own_rise)?;
        let definitions = builder.definitions;
        let stack = definitions.own_places(series.stack?);
        let innermost =
            || definitions.frames(series.stack).next().map(|it| definitions.place(&it.location));
        let place =
            builder.loop_place(series.level).or(stack.last().cloned()).or_else(innermost)?;
        let site = Site { op: None, redundant: 0.0, ..Site::of_cause(place, "") };
        let details = Growth {
            held_by: "outside-torch",
            grown_bytes: rise.bytes,
            resident_bytes: rise.whole,
            duration_ns: activity.is_none().then_some(rise.length),
        };
        let (period, steps) = activity.map_or((Period::Worker, 1), |_| (Period::Step, rise.length));
        let Scale { pid, capabilities, .. } = *builder.scale;
        // The frames within the loop are those of its last op, which need have no part in this.
        let is_around = |at: &crate::Place| {
            (&at.file, &at.function) != (&site.place.file, &site.place.function)
        };
        let stack = stack.into_iter().take_while(is_around).chain([site.place.clone()]).collect();
        Some(Finding {
            activity,
            activities: Vec::from_iter(activity),
            period,
            redundant_bytes: rise.bytes as f64 / steps as f64,
            memory_share: rise.bytes as f64 / rise.whole.max(rise.bytes) as f64,
            ..Finding::new(
                RULE,
                Evidence::new(steps, details),
                vec![site],
                stack,
                pid,
                capabilities,
            )
        })
    }
}

struct Rise {
    bytes: u64,
    /// The steps or the time that it took.
    length: u64,
    /// The process's resident memory at its end.
    whole: u64,
}

impl Rise {
    /// A steady rise that has not stopped. Medians pass over what is allocated only for a while.
    fn of(readings: &[Reading], is_by_time: bool) -> Option<Self> {
        let end = readings.last()?.position;
        let start = readings.first()?.position;
        let start = start + end.checked_sub(start)? / WARM_UP_SHARE as u64;
        let length = end - start;
        if length < if is_by_time { MIN_WORKER_NS } else { MIN_RISES } {
            return None;
        }
        let mut parts = [const { Vec::new() }; PARTS];
        for reading in readings.iter().filter(|it| (start..=end).contains(&it.position)) {
            let part =
                u128::from(reading.position - start) * PARTS as u128 / (u128::from(length) + 1);
            parts[part as usize].push(*reading);
        }
        let medians = parts.iter_mut().map(|part| {
            part.sort_by_key(|reading| (reading.allocated, reading.position));
            part.get(part.len() / 2).copied()
        });
        let medians: Vec<_> = medians.collect::<Option<_>>()?;
        let (first, last) = (medians[0], medians[PARTS - 1]);
        let bytes = (last.allocated - first.allocated).min(last.resident - first.resident);
        let is_steady = |level: fn(&Reading) -> i64| {
            let least = (level(&last) - level(&first)) / (2 * PARTS as i64);
            medians.windows(2).all(|pair| level(&pair[1]) - level(&pair[0]) >= least)
        };
        let latest = readings.last()?;
        let is_still_there = latest.allocated >= medians[PARTS - 2].allocated;
        (bytes >= MIN_BYTES && is_steady(|it| it.allocated) && is_still_there).then(|| Self {
            bytes: bytes as u64,
            length: last.position - first.position,
            whole: latest.whole,
        })
    }
}

#[derive(Debug, Serialize)]
struct Growth {
    held_by: &'static str,
    grown_bytes: u64,
    resident_bytes: u64,
    /// How long a loader's worker took to grow by that much.
    duration_ns: Option<u64>,
}

impl Details for Growth {
    fn advice(&self, finding: &Finding) -> Advice {
        let [each, grown, whole] =
            [finding.redundant_bytes, self.grown_bytes as f64, self.resident_bytes as f64]
                .map(text::bytes);
        let (advice, within, place) = match self.duration_ns {
            Some(duration_ns) => (
                Advice::new(
                    "a loader's worker keeps growing outside torch",
                    "runs in that worker; which line keeps the memory is not known",
                ),
                text::duration(duration_ns as f64),
                "the dataset or the collate function",
            ),
            None => (
                Advice::new(
                    format!("each step leaves {each} more in use outside torch"),
                    "something in its steps keeps memory that is no tensor's",
                ),
                text::plural(finding.evidence.steps, "step"),
                "a step",
            ),
        };
        advice
            .help(
                "keep less outside torch",
                format!(
                    "look for what {place} adds to a list or a cache: NumPy arrays, images, Python \
                     objects, or an autograd graph; torch and other libraries also cache a kernel \
                     for each new shape"
                ),
            )
            .note(
                "evidence",
                format!(
                    "apart from tensors, the process grew steadily by {grown} in {within}; {whole} \
                     is resident"
                ),
            )
            .note("assumes", "it would not have levelled off later than this run shows")
    }
}
