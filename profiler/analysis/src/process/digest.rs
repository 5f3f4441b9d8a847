//! Sums a process up, at any moment of its run.

use std::sync::Arc;

use dltop_trace::Capabilities;

use super::ProcessAnalysis;
use super::intervals::Steps;
use crate::profile::{by_op, spans};
use crate::resolve::Context;
use crate::rules::{FindingBuilder, Longest, Scale, Shared};
use crate::timeline::Part;
use crate::{
    Needs, OpTotal, Period, ProcessSummary, Rule, SpanTotal, StepFigures, Totals, device, text,
};

/// All that is known of a process.
#[derive(Clone)]
pub(crate) struct Digest {
    pub process: ProcessSummary,
    pub totals: Totals,
    pub ops: Vec<OpTotal>,
    pub spans: Vec<SpanTotal>,
    pub sources: Vec<(Arc<str>, Arc<str>)>,
    pub blind_spots: Vec<&'static str>,
    /// What the rules that compare processes keep of it.
    pub shared: Shared,
    /// When its recording began and ended, in nanoseconds since 1970.
    pub began_unix_ns: u64,
    pub ended_unix_ns: u64,
}

impl Digest {
    pub fn has_findings_of(&self, other: &Self) -> bool {
        let has = |finding| self.process.findings.iter().any(|own| own.is_like(finding));
        other.process.findings.iter().all(has)
    }

    /// Adds the counts of a process that is dropped from the list.
    pub fn add_counts(&mut self, other: &Self) {
        self.totals.add(other.totals);
        self.ops = by_op::merge(self.ops.iter().chain(&other.ops));
        self.process.is_sampled |= other.process.is_sampled;
        if let Some((own, more)) = self.process.device.as_mut().zip(other.process.device.as_ref()) {
            own.kernels = device::merge_kernels(own.kernels.iter().chain(&more.kernels));
            own.waits = device::merge_waits(own.waits.iter().chain(&more.waits));
        }
        for sentence in &other.blind_spots {
            if !self.blind_spots.contains(sentence) {
                self.blind_spots.push(sentence);
            }
        }
    }
}

impl ProcessAnalysis {
    pub fn digest(&self, context: &Context) -> Digest {
        let Context { process, definitions, .. } = context;
        let (part, measured_steps) = Part::measured(self.steps.captured, self.steps.warming_up);
        let capabilities = process.capabilities;
        let repeats = self.detectors.repeats();
        let waste = repeats.waste(part);
        let measured = StepFigures {
            redundant_ops: waste.ops,
            avoidable_ns: waste.paid_ns,
            absorbed_ns: waste.absorbed_ns,
            ..self.parts[part as usize].figures
        };
        let duration_ns = measured.duration_ns.saturating_add(waste.absorbed_ns);
        let step_loops = self.steps.loops.list(part);
        let is_a_worker_without_steps = process.role.is_worker() && part == Part::OutsideSteps;
        let scale = Scale {
            pid: process.pid,
            capabilities,
            part,
            period: if is_a_worker_without_steps { Period::Worker } else { Period::Step },
            step_loops: step_loops.clone(),
            duration_ns,
            peak_bytes: context.peak_bytes,
        };
        let mut builder = FindingBuilder::new(definitions, &scale);
        let mut findings = self.detectors.findings(&mut builder);
        let dilution = self.dilution(measured_steps, duration_ns);
        let result_bytes = measured.per(measured_steps).result_bytes.max(1);
        for finding in &mut findings {
            finding.dilution = dilution;
            // A trace with no times can only rank findings by their bytes.
            if capabilities.contains(Capabilities::IMPORTED | Capabilities::UNTIMED) {
                finding.memory_share = (finding.redundant_bytes / result_bytes as f64).min(1.0);
            }
        }
        let unchecked = self.unchecked(part).chain(builder.unchecked).collect();
        let device = capabilities
            .contains(Capabilities::KERNELS)
            .then(|| self.device.summary(part, definitions));
        let mut whole = self.current.figures;
        self.parts.iter().for_each(|part| whole.add(&part.figures));
        let ops = self.profiler.ops(&waste.ops_by_name, definitions);
        let redundant_ops = waste.ops_by_name.values().sum();
        let spans = self.profiler.spans(context);
        let mut profile = self.profiler.profile(part, |site| repeats.waste_at(site, part), context);
        if self.starts_late {
            profile.first_step_ns = None;
        }
        Digest {
            totals: Totals {
                ops: ops.iter().map(|op| op.calls).sum::<u64>() + self.profiler.namesakes(),
                redundant_ops: capabilities
                    .contains(Capabilities::IDENTITY)
                    .then_some(redundant_ops),
                cache_hits: capabilities.contains(Capabilities::CACHE).then_some(whole.cache_hits),
                allocations: capabilities
                    .contains(Capabilities::ALLOCATIONS)
                    .then_some(whole.allocations),
            },
            ops,
            sources: definitions.user_sources(),
            blind_spots: self.blind_spots(!spans.is_empty()).chain(builder.blind_spots).collect(),
            spans,
            shared: self.detectors.share(part, definitions),
            began_unix_ns: process.started_unix_ns,
            ended_unix_ns: process.started_unix_ns.saturating_add(self.last_seen.0),
            process: ProcessSummary {
                stream: self.stream,
                profile: profile.into(),
                pid: process.pid,
                rank: process.rank,
                role: process.role,
                framework: text::harmless(&process.framework).into(),
                capabilities,
                steps: self.steps.captured + self.steps.skipped.steps,
                skipped: self.steps.skipped,
                is_sampled: self.is_sampled,
                watches_nan: self.watches_nan,
                measured_steps,
                measured,
                step_loops,
                whole: StepFigures { redundant_ops, ..whole },
                peak_bytes: capabilities
                    .contains(Capabilities::ALLOCATIONS)
                    .then_some(context.peak_bytes),
                measured_peak_bytes: self.parts[part as usize].peak_bytes,
                findings,
                unchecked,
                device,
                timeline: self.steps.timeline.iter().copied().collect(),
                metrics: self.reported.metrics(),
                switches: self.reported.switches.clone(),
            },
        }
    }

    /// By what factor one stalled step has shrunk every share of the steps' `duration_ns`.
    fn dilution(&self, measured_steps: u64, duration_ns: u64) -> f64 {
        let captured = self.steps.timeline.iter().rev().filter(|step| !step.is_skipped);
        let mut longest = Longest::default();
        captured.take(measured_steps as usize).for_each(|it| longest.add(it.figures.duration_ns));
        duration_ns as f64 / duration_ns.saturating_sub(longest.stall_ns()).max(1) as f64
    }

    /// The rules that read the model's ops, if those could not all be compared.
    fn unchecked(&self, part: Part) -> impl Iterator<Item = (Rule, &'static str)> {
        let overflowed = self.detectors.repeats().overflowed;
        let overflow = overflowed.then_some("the program has too many call stacks");
        let gap = self.parts[part as usize].coverage.gap().or(overflow);
        Rule::all().filter(|rule| rule.needs(Needs::OPS)).filter_map(move |rule| Some((rule, gap?)))
    }

    fn blind_spots(&self, has_spans: bool) -> impl Iterator<Item = &'static str> {
        let sites = "The program has too many call stacks: the later ones were not looked at.";
        let steps = "Some steps have too many ops to be compared whole: repeats that lie far \
                     apart were missed.";
        let warm_up = "Every step that sampling captured is one of the warm-up, so the figures and \
                       findings are the warm-up's.";
        let Steps { captured, warming_up, skipped, .. } = self.steps;
        let spots = [
            (skipped.steps > 0 && (1..=warming_up).contains(&captured), warm_up),
            (self.detectors.repeats().overflowed, sites),
            (self.has_long_steps, steps),
            (has_spans, spans::BLIND_SPOT),
        ];
        spots.into_iter().filter_map(|(holds, sentence)| holds.then_some(sentence))
    }
}
