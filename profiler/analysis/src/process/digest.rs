//! Sums a process up, at any moment of its run.

use std::sync::Arc;

use dltop_trace::Capabilities;

use super::ProcessAnalysis;
use crate::profile::{by_op, spans};
use crate::resolve::Context;
use crate::rules::Shared;
use crate::timeline::Part;
use crate::{OpTotal, ProcessSummary, SpanTotal, StepFigures, Totals, device, text};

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
        let capabilities = process.capabilities;
        let outside_tests = self.outside_tests.as_deref().unwrap_or(&self.judged);
        let beside_steps = Arc::new(self.threads.beside_steps(definitions));
        let mut outcome = outside_tests.outcome(&beside_steps, context);
        let shared = outside_tests.detectors.share(outcome.part, definitions);
        outcome.add((*self.tests).clone());
        if self.outside_tests.is_some() {
            outcome.add(self.judged.outcome(&beside_steps, context));
        }
        let part = outcome.part;
        let mut whole = outcome.whole;
        whole.add(&self.current.figures);
        let ops = self.profiler.ops(&outcome.redundant_ops, definitions);
        let redundant_ops = outcome.redundant_ops.values().sum();
        let spans = self.profiler.spans(context);
        let waste_at = |site| outcome.wasteful_sites.get(&site).copied();
        let mut profile = self.profiler.profile(part, waste_at, context);
        if self.starts_late {
            profile.first_step_ns = None;
        }
        let is_all_warm_up = part == Part::WarmUp && outcome.captured_steps < outcome.steps;
        let run_ns = self.last_seen.ns_since(self.first_seen.unwrap_or(self.last_seen));
        let in_steps = outcome.activities.iter().map(|activity| activity.total_ns);
        let spots = self.blind_spots(is_all_warm_up, !spans.is_empty());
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
            blind_spots: spots.chain(outcome.blind_spots).collect(),
            spans,
            shared,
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
                steps: outcome.steps,
                captured_steps: outcome.captured_steps,
                set_up_ns: in_steps.chain([outcome.overhead_ns]).fold(run_ns, u64::saturating_sub),
                is_sampled: self.is_sampled,
                watches_nan: self.watches_nan,
                measured_steps: outcome.measured.steps.max(1),
                measured: outcome.measured.figures,
                time_without_steps: (outcome.steps == 0 && !process.role.is_worker())
                    .then(|| self.threads.as_one_step(definitions).map(Arc::new))
                    .flatten(),
                beside_steps,
                activities: outcome.activities,
                whole: StepFigures { redundant_ops, ..whole },
                peak_bytes: capabilities
                    .contains(Capabilities::ALLOCATIONS)
                    .then_some(context.peak_bytes),
                memory: self.memory.account(context),
                measured_peak_bytes: outcome.measured_peak_bytes,
                compiled: self.compiled.summary(definitions).into(),
                training: self.judged.training.training.clone(),
                communication: self.ranks.summary(context).into(),
                findings: outcome.findings,
                unchecked: outcome.unchecked,
                device: capabilities
                    .contains(Capabilities::KERNELS)
                    .then(|| self.device.summary(part, definitions)),
                uses_device: context.uses_device,
                timeline: self.timeline.iter().copied().collect(),
                metrics: self.reported.metrics(),
                switches: self.reported.switches.clone(),
            },
        }
    }

    fn blind_spots(
        &self,
        is_all_warm_up: bool,
        has_spans: bool,
    ) -> impl Iterator<Item = &'static str> + use<> {
        let steps = "Some steps have too many ops to be compared whole: repeats that lie far \
                     apart were missed.";
        let warm_up = "Every step that sampling captured is one of the warm-up, so the figures and \
                       findings are the warm-up's.";
        let spots = [
            (is_all_warm_up && self.is_sampled, warm_up),
            (self.splits > 0, steps),
            (has_spans, spans::BLIND_SPOT),
        ];
        spots.into_iter().filter_map(|(holds, sentence)| holds.then_some(sentence))
    }
}
