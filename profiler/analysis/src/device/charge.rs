//! Turns what findings cost on the host into what they add to a step on a GPU.
//!
//! The rules charge the host's time, as a step's kernels may be known only long after it. Each
//! finding is then scaled by what its ops or lines have been measured to add to the critical path.

use std::collections::BTreeMap;
use std::sync::Arc;

use dltop_trace::ActivityId;
use foldhash::{HashMap, HashSet};

use super::path::{Gain, Gains, Key};
use super::{DeviceSummary, DeviceTime};
use crate::timeline::Part;
use crate::{Definitions, Finding, Place, ProcessSummary, StepFigures};

/// Where the time of a rule's findings is spent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Spent {
    /// In its ops, with their kernels.
    InOps,
    /// In the host's part of its ops.
    InCalls,
    /// At its lines, in most steps.
    AtLines,
    /// At its lines, now and then. A stall that no window has caught is taken to hold the device up.
    InStalls,
    /// In waiting for batches.
    OnInput,
    /// In waiting for other ranks, which no work of the device's hides.
    OnRanks,
}

type Line = (Arc<str>, u32);

/// What each part of a process's work adds to its steps.
#[derive(Debug, Default)]
pub(super) struct CriticalPath {
    gains: Gains,
    /// The samples at each line, and whether they are of the measured steps.
    lines: HashMap<Line, (Gain, bool)>,
    /// The time of the kernels that each line launches.
    pub kernels: BTreeMap<(Option<ActivityId>, Line), (Place, u64)>,
}

impl CriticalPath {
    /// What the `measured` part of the run lacks is taken from the others.
    pub fn of(mut parts: [Gains; 3], measured: Part, definitions: &Definitions) -> Self {
        let mut path = Self::default();
        let others = [Part::OutsideSteps, Part::WarmUp].into_iter().filter(|&it| it != measured);
        for part in [measured].into_iter().chain(others) {
            let mut lines = HashMap::<_, Gain>::default();
            for (key, gain) in std::mem::take(&mut parts[part as usize]) {
                match key {
                    Key::Samples(stack) if part == measured || part == Part::OutsideSteps => {
                        if let Some(place) = definitions.sampled_stack(Some(stack)).line() {
                            lines.entry(line(place)).or_default().add(gain);
                        }
                    }
                    Key::Kernels(activity, stack) if part == measured => {
                        if let Some(at) = definitions.own_location(Some(stack)) {
                            let place = definitions.place(&at);
                            let (_, total_ns) =
                                path.kernels.entry((activity, line(&place))).or_insert((place, 0));
                            *total_ns = total_ns.saturating_add(gain.device_ns);
                        }
                    }
                    Key::Op(..) | Key::Input(_) => _ = path.gains.entry(key).or_insert(gain),
                    _ => {}
                }
            }
            for (line, gain) in lines {
                path.lines.entry(line).or_insert((gain, part == measured));
            }
        }
        path
    }

    /// The share of the host's time at a line that holds the device up, if that was seen.
    pub fn exposure_at(&self, place: &Place) -> Option<f64> {
        self.lines.get(&line(place)).and_then(|(gain, _)| ratio(gain.exposed_ns, gain))
    }

    /// The same of the waits for batches.
    pub fn exposure_of_input(&self, activity: Option<ActivityId>) -> Option<f64> {
        self.gains.get(&Key::Input(activity)).and_then(|gain| ratio(gain.exposed_ns, gain))
    }

    fn of_ops(&self, finding: &Finding) -> Gain {
        let forward = finding.keys.iter().map(|site| Key::Op(site.stack, Some(site.op)));
        let mut keys: HashSet<_> = forward.collect();
        // A backward op that is itself the waste has no key with its name.
        let with_backward = finding.keys.iter().filter(|site| {
            finding.includes_backward
                || !self.gains.contains_key(&Key::Op(site.stack, Some(site.op)))
        });
        keys.extend(with_backward.map(|site| Key::Op(site.stack, None)));
        let mut sum = Gain::default();
        keys.iter().filter_map(|key| self.gains.get(key)).for_each(|gain| sum.add(*gain));
        sum
    }

    /// By what factor a finding's times change.
    fn factor(&self, finding: &Finding, time: &DeviceTime) -> f64 {
        let host_ns = finding.paid_ns.max(1.0);
        let [starved, lead] = [time.starved_ns, time.lead_ns].map(|it| time.per_step(it) / host_ns);
        let spent = if finding.is_in_input { Spent::OnInput } else { finding.rule.spent() };
        match spent {
            Spent::InOps => {
                let gain = self.of_ops(finding);
                let device = ratio(gain.device_ns, &gain).unwrap_or(0.0);
                ratio(gain.critical_ns, &gain).unwrap_or(1.0).min(starved + device).min(lead + 1.0)
            }
            Spent::InCalls => {
                let gain = self.of_ops(finding);
                ratio(gain.exposed_ns, &gain).unwrap_or(1.0).min(starved)
            }
            Spent::AtLines | Spent::InStalls => {
                let (mut gain, mut is_in_steps) = (Gain::default(), true);
                for (more, is_measured) in
                    finding.sites.iter().filter_map(|it| self.lines.get(&line(&it.place)))
                {
                    gain.add(*more);
                    is_in_steps &= is_measured;
                }
                let most = match spent {
                    _ if !is_in_steps => None,
                    Spent::AtLines => Some(starved),
                    // Windows may have caught more or fewer stalls than a mean step has.
                    _ => ratio(time.starved_ns, &gain),
                };
                ratio(gain.exposed_ns, &gain).unwrap_or(1.0).min(most.unwrap_or(1.0))
            }
            Spent::OnInput => self.exposure_of_input(finding.activity).unwrap_or(starved.min(1.0)),
            Spent::OnRanks => 1.0,
        }
    }
}

fn line(place: &Place) -> Line {
    (place.file.clone(), place.line)
}

fn ratio(time_ns: u64, gain: &Gain) -> Option<f64> {
    (gain.host_ns > 0).then(|| time_ns as f64 / gain.host_ns as f64)
}

/// Puts the findings and the steps of the processes that use a GPU in the device's time.
pub(crate) fn charge(processes: &mut [ProcessSummary]) {
    let mains = processes.iter().filter(|it| !it.role.is_worker() && it.measured.input_ns > 0);
    let exposure = |main: &ProcessSummary| {
        let path = &main.device.as_ref()?.path;
        path.exposure_of_input(main.main_activity().map(|activity| activity.id))
    };
    let of_workers = mains.map(|main| exposure(main).unwrap_or(1.0)).reduce(f64::max);
    for process in processes {
        match process.device.take() {
            Some(device) if device.time(None).is_some() => {
                charge_process(process, &device);
                process.device = Some(device);
            }
            device => {
                process.device = device;
                let in_worker = process.findings.iter_mut().filter(|_| process.role.is_worker());
                in_worker.for_each(|finding| finding.share *= of_workers.unwrap_or(1.0));
            }
        }
    }
}

fn charge_process(process: &mut ProcessSummary, device: &DeviceSummary) {
    // What repeats cost in each activity on the host and on the critical path, and what the cache absorbs.
    let mut repeats = BTreeMap::<_, [[f64; 2]; 2]>::new();
    let host_step_ns = |activity| {
        let steps = process.measured_of(activity);
        steps.per_step(steps.figures.duration_ns)
    };
    let host_steps: Vec<_> = process.findings.iter().map(|it| host_step_ns(it.activity)).collect();
    for (finding, host_step_ns) in process.findings.iter_mut().zip(host_steps) {
        let Some(time) = device.time(finding.activity).filter(|_| !finding.rule.is_fault()) else {
            continue;
        };
        let factor = device.path.factor(finding, &time);
        let absorbed_factor = match finding.rule.spent() {
            Spent::InOps => {
                let gain = device.path.of_ops(finding);
                ratio(gain.critical_ns, &gain).unwrap_or(1.0)
            }
            _ => factor,
        };
        let before = [finding.paid_ns, finding.absorbed_ns];
        let after = [before[0] * factor, before[1] * absorbed_factor];
        if finding.rule.finds_repeats() && !finding.is_deliberate() {
            for key in HashSet::from_iter([None, finding.activity]) {
                for (sums, at) in repeats.entry(key).or_default().iter_mut().zip(0..) {
                    *sums = [sums[0] + before[at], sums[1] + after[at]];
                }
            }
        }
        let of_step = |[paid_ns, absorbed_ns]: [f64; 2], step_ns: f64| {
            (paid_ns + absorbed_ns) / (step_ns + absorbed_ns).max(1.0)
        };
        let on_host = of_step(before, host_step_ns);
        let change = if on_host > 0.0 {
            of_step(after, time.per_step(time.duration_ns)) / on_host
        } else {
            factor
        };
        finding.share = (finding.share * change).min(1.0);
        finding.activity_share = (finding.activity_share * change).min(1.0);
        finding.host_ns = Some(before[0]);
        [finding.paid_ns, finding.absorbed_ns] = after;
    }

    let convert = |figures: &mut StepFigures, activity: Option<ActivityId>, duration_ns: f64| {
        let [paid, absorbed] = repeats.get(&activity).copied().unwrap_or_default();
        for (time_ns, [before, after]) in
            [(&mut figures.avoidable_ns, paid), (&mut figures.absorbed_ns, absorbed)]
        {
            *time_ns = (*time_ns as f64 * after / before.max(1.0)) as u64;
        }
        figures.duration_ns = duration_ns as u64;
    };
    let step_ns = |activity| device.time(activity).map(|time| time.per_step(time.duration_ns));
    if let Some(step_ns) = step_ns(None) {
        convert(&mut process.measured, None, step_ns * process.measured_steps as f64);
    }
    for activity in &mut process.activities {
        let Some(step_ns) = step_ns(Some(activity.id)) else { continue };
        convert(
            &mut activity.measured.figures,
            Some(activity.id),
            step_ns * activity.measured.steps as f64,
        );
        // The host runs ahead between windows and waits as one begins, so its mean can be too low. It
        // can be higher too, by stalls that no window has caught.
        let on_host_ns = activity.step_ns.unwrap_or(0.0);
        let is_sampled = activity.captured_steps < activity.steps;
        let step_ns = if is_sampled { step_ns.max(on_host_ns) } else { step_ns };
        let later_steps = activity.steps - activity.captured_steps + activity.measured.steps;
        let added_ns = ((step_ns - on_host_ns).max(0.0) * later_steps as f64) as u64;
        activity.step_ns = Some(step_ns);
        activity.total_ns = activity.total_ns.saturating_add(added_ns);
        process.set_up_ns = process.set_up_ns.saturating_sub(added_ns);
    }
    let timelines = process.activities.iter_mut().flat_map(|activity| &mut activity.timeline);
    let timelines = timelines.chain(&mut process.timeline);
    for step in timelines.filter(|step| step_ns(step.activity).is_some()) {
        // Of a step between windows only the time of its launches is known.
        if step.is_skipped {
            step.is_timed = false;
        } else {
            let own = device.steps.binary_search_by_key(&step.index, |(index, _)| *index);
            let duration_ns =
                own.map_or(step.figures.duration_ns, |at| device.steps[at].1.duration_ns);
            convert(&mut step.figures, step.activity, duration_ns as f64);
        }
    }
}
