//! Follows one process's kernels, which are reported some time after their steps.

use std::collections::{BTreeMap, VecDeque};

use dltop_trace::{Kernel, KernelKind, NameId, OpId, Timestamp};
use foldhash::HashMap;

use super::cover::Cover;
use super::{DeviceSummary, DeviceTime, KernelTotal, WaitTotal, merge_kernels, merge_waits};
use crate::definitions::Definitions;
use crate::resolve::Event;
use crate::timeline::{self, Part};

/// The steps that stay open to late kernels: the host gets this far ahead only if steps are tiny.
const OPEN_STEPS: usize = 256;
const MAX_DEVICES: usize = 64;

#[derive(Clone, Default)]
struct Device {
    busy: Cover,
    communicating: Cover,
    working: Cover,
}

/// A step, as the device saw it.
#[derive(Clone, Copy, Default)]
struct Window {
    index: u64,
    part: Part,
    start: u64,
    end: u64,
    /// Its ops are those after `previous_op`, up to `last_op`.
    previous_op: OpId,
    last_op: OpId,
    /// Only the waits are filled in.
    waited: DeviceTime,
}

#[derive(Clone, Default)]
pub(crate) struct Tracker {
    kernels: HashMap<(NameId, KernelKind), (u64, u64)>,
    waits: HashMap<NameId, (u64, u64)>,
    devices: BTreeMap<u32, Device>,
    current: Window,
    open: VecDeque<Window>,
    closed_until: u64,
    closed: VecDeque<(u64, DeviceTime)>,
    parts: [DeviceTime; 3],
    /// From the start of the first op or kernel to the end of the last.
    extent: Option<(u64, u64)>,
}

impl Tracker {
    #[inline]
    pub fn observe(&mut self, event: &Event) {
        match event {
            Event::Op(op) => {
                self.current.last_op = op.id;
                self.extend(op.start, op.duration_ns);
            }
            Event::Kernel(kernel) => self.kernel(kernel),
            Event::DeviceWait(wait) => {
                count(self.waits.entry(wait.name).or_default(), wait.duration_ns);
                let one = DeviceTime { waits: 1, wait_ns: wait.duration_ns, ..Default::default() };
                self.current.waited.add(&one);
            }
            &Event::StepBegan(Timestamp(start)) => {
                let last_op = self.current.last_op;
                self.current = Window {
                    start,
                    end: start,
                    previous_op: last_op,
                    last_op,
                    ..Window::default()
                };
            }
            _ => {}
        }
    }

    /// Notes that the step under way has ended, and counts.
    pub fn step(&mut self, index: u64, part: Part, end: Timestamp) {
        self.open.push_back(Window {
            index,
            part,
            end: self.current.end.max(end.0),
            ..self.current
        });
        if self.open.len() > OPEN_STEPS
            && let Some(window) = self.open.pop_front()
        {
            let time = self.measure(&window, self.closed_until);
            self.closed_until = self.closed_until.max(window.end);
            self.parts[window.part as usize].add(&time);
            timeline::append(&mut self.closed, (window.index, time));
            for Device { busy, communicating, working } in self.devices.values_mut() {
                [busy, communicating, working]
                    .into_iter()
                    .for_each(|cover| cover.forget_until(window.end));
            }
        }
    }

    pub fn withdraw_steps(&mut self) {
        self.open.clear();
        self.closed.clear();
        self.parts = Default::default();
    }

    pub fn summary(&self, part: Part, definitions: &Definitions) -> DeviceSummary {
        let kernel = |(&(name, kind), &(calls, duration_ns)): (&(NameId, KernelKind), _)| {
            KernelTotal { name: definitions.name(name), kind, calls, duration_ns }
        };
        let wait = |(&name, &(calls, duration_ns)): (&NameId, _)| WaitTotal {
            name: definitions.name(name),
            calls,
            duration_ns,
        };
        let (mut steps, mut measured) = (self.closed.clone(), self.parts[part as usize]);
        let mut from = self.closed_until;
        for window in &self.open {
            let time = self.measure(window, from);
            from = from.max(window.end);
            timeline::append(&mut steps, (window.index, time));
            if window.part == part {
                measured.add(&time);
            }
        }
        DeviceSummary {
            kernels: merge_kernels(self.kernels.iter().map(kernel).collect::<Vec<_>>().iter()),
            waits: merge_waits(self.waits.iter().map(wait).collect::<Vec<_>>().iter()),
            measured: if part == Part::OutsideSteps { self.whole() } else { measured },
            steps: steps.into(),
        }
    }

    fn kernel(&mut self, kernel: &Kernel) {
        count(self.kernels.entry((kernel.name, kernel.kind)).or_default(), kernel.duration_ns);
        let end = self.extend(kernel.start, kernel.duration_ns);
        if let Some(op) = kernel.op {
            let later = self.open.partition_point(|window| window.last_op < op);
            let window = self.open.get_mut(later).unwrap_or(&mut self.current);
            if op > window.previous_op {
                window.end = window.end.max(end);
            }
        }
        if self.devices.len() < MAX_DEVICES || self.devices.contains_key(&kernel.device) {
            let device = self.devices.entry(kernel.device).or_default();
            let communicates = kernel.kind == KernelKind::Communication;
            let of_kind =
                if communicates { &mut device.communicating } else { &mut device.working };
            of_kind.add(kernel.start.0, end);
            device.busy.add(kernel.start.0, end);
        }
    }

    fn extend(&mut self, Timestamp(start): Timestamp, duration_ns: u64) -> u64 {
        let end = start.saturating_add(duration_ns);
        // Profilers put a kernel whose times they have lost at zero, with no length.
        if duration_ns > 0 {
            let (first, last) = self.extent.unwrap_or((start, end));
            self.extent = Some((first.min(start), last.max(end)));
        }
        end
    }

    fn measure(&self, window: &Window, earliest_start: u64) -> DeviceTime {
        let from = window.start.max(earliest_start);
        let time = DeviceTime { duration_ns: window.end.saturating_sub(from), ..window.waited };
        self.busiest(time, |cover| cover.within(from, window.end))
    }

    fn whole(&self) -> DeviceTime {
        let mut time = DeviceTime::default();
        for &(waits, wait_ns) in self.waits.values() {
            time.add(&DeviceTime { waits, wait_ns, ..DeviceTime::default() });
        }
        time.duration_ns = self.extent.map_or(0, |(start, end)| end - start);
        self.busiest(time, Cover::total)
    }

    fn busiest(&self, time: DeviceTime, covered: impl Fn(&Cover) -> u64) -> DeviceTime {
        let of_device = |device: &Device| {
            let (busy_ns, communication_ns) =
                (covered(&device.busy), covered(&device.communicating));
            let exposed_communication_ns =
                busy_ns.saturating_sub(covered(&device.working)).min(communication_ns);
            DeviceTime { busy_ns, communication_ns, exposed_communication_ns, ..time }
        };
        self.devices.values().map(of_device).max_by_key(|time| time.busy_ns).unwrap_or(time)
    }
}

fn count((calls, total_ns): &mut (u64, u64), duration_ns: u64) {
    *calls += 1;
    *total_ns = total_ns.saturating_add(duration_ns);
}
