//! The rule `redundant-collective`: gradients that are reduced again before anything has read them.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;

use dltop_trace::{
    ActivityId, CallId, Capabilities, Collective, GroupId, MarkKind, OpId, RangeKind, StackId,
    Timestamp,
};
use serde::Serialize;

use super::{
    Detector, EndedSteps, FindingBuilder, NO_COLLECTIVES, Needs, Page, ProcessView, Rule, Spec,
    Spent, tally,
};
use crate::finding::Details;
use crate::resolve::{Context, Event};
use crate::timeline::Part;
use crate::{Advice, Evidence, Finding, Site, text};

const RULE: Rule = Rule(&Spec {
    spent: Spent::OnRanks,
    needs: Needs::empty(),
    subject: "reduction",
    ..Spec::new(PAGE)
});

const PAGE: Page = Page {
    name: "redundant-collective",
    about: "Gradients are reduced again before any update has read them.",
    needs: "Four steps",
    fires: "`DistributedDataParallel` reduces a bucket of gradients in one backward pass and again \
            in a later one, and nothing reads a gradient in between. That is accumulation with no \
            `no_sync`, or with the forward pass outside it.",
    quiet: "Gradients that are clipped, logged or applied after each pass. A layer's own \
            collectives, a communication hook's, and a group of one rank. FSDP, where `no_sync` costs the memory of the \
            whole gradients.",
    saving: "The median time from the last reduction of such a pass until all have ended, in the rank \
             that waits least. With NCCL that is not seen, and only the bytes are given.",
    before: "for index, batch in enumerate(loader):\n    model(batch).backward()",
    after: "for index, batch in enumerate(loader):\n    with nullcontext() if index % 8 == 7 else model.no_sync():\n        model(batch).backward()",
};

const MIN_PASSES: u64 = 2;
/// Passes that nothing has read, and the reductions of one.
const MAX_PASSES: usize = 16;
const MAX_REDUCTIONS: usize = 4096;
const KEPT_WAITS: usize = 255;

/// One backward pass.
#[derive(Clone, Default)]
struct Pass {
    stack: Option<StackId>,
    ops: Option<RangeInclusive<OpId>>,
    reductions: Vec<(CallId, Bucket)>,
    last_call: Timestamp,
    last_end: Option<Timestamp>,
}

/// Its group, its number and its size.
type Bucket = (GroupId, u64, u64);

/// The passes of one call of `backward` that have reduced gradients.
#[derive(Clone, Default)]
struct Tally {
    passes: u64,
    /// Those whose reductions were read, and those whose reductions were made again.
    needed: u64,
    redundant: u64,
    calls: u64,
    bytes: u64,
    /// How long the latest redundant passes waited for their reductions.
    waits_ns: VecDeque<u64>,
    activity: Option<ActivityId>,
}

#[derive(Clone, Default)]
pub(super) struct RedundantCollectives {
    running: Option<Pass>,
    unread: Vec<Pass>,
    tallies: BTreeMap<StackId, Tally>,
    /// The call whose step has not ended yet.
    latest: Option<StackId>,
}

impl Detector for RedundantCollectives {
    const RULES: &[Rule] = &[RULE];
    type Shared = ();

    #[inline]
    fn event(&mut self, event: &Event, _: Part, context: &Context) {
        match event {
            Event::Mark(mark) if mark.kind == MarkKind::Backward && context.has_peers => {
                self.running.get_or_insert(Pass { stack: mark.stack, ..Pass::default() });
            }
            _ if self.running.is_none() && self.unread.is_empty() => {}
            Event::Op(op) => match &mut self.running {
                Some(pass) => {
                    pass.ops = Some(pass.ops.as_ref().map_or(op.id, |it| *it.start())..=op.id);
                }
                None => op.inputs.iter().for_each(|input| self.note_read(input.producer)),
            },
            Event::Escape(escape) if self.running.is_none() => self.note_read(escape.producer),
            Event::Range(range) if range.kind == RangeKind::Optimizer => self.read_all(),
            Event::Collective(collective) => self.add(collective),
            Event::CollectiveEnded(end) => {
                if let Some(pass) = &mut self.running
                    && pass.reductions.iter().any(|(call, _)| *call == end.call)
                {
                    let time = Timestamp(end.start.0.saturating_add(end.duration_ns));
                    pass.last_end = pass.last_end.max(Some(time));
                }
            }
            Event::BackwardEnded => self.end_pass(),
            _ => {}
        }
    }

    fn steps_ended(&mut self, steps: &EndedSteps) {
        if let Some(tally) = self.latest.take().and_then(|stack| self.tallies.get_mut(&stack)) {
            tally.activity = Some(steps.activity);
        }
    }

    fn gap(&mut self) {
        self.running = None;
        self.unread.clear();
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        if !builder.scale.capabilities.contains(Capabilities::COLLECTIVES) {
            builder.unchecked.push((RULE, NO_COLLECTIVES));
        }
        let wasteful = self.tallies.iter().filter(|(_, tally)| tally.redundant >= MIN_PASSES);
        wasteful.filter_map(|(&stack, tally)| finding(stack, tally, builder)).collect()
    }

    /// What a rank waits beyond the least goes to a late rank, and would only move to the update.
    fn check_run(processes: &mut [ProcessView<'_, ()>]) {
        let all = processes.iter_mut().flat_map(|it| &mut it.summary.findings);
        let mut by_line = BTreeMap::<_, Vec<_>>::new();
        for finding in all.filter(|it| it.rule == RULE && it.paid_ns > 0.0) {
            let place = &finding.site().place;
            by_line.entry((place.file.clone(), place.line)).or_default().push(finding);
        }
        for findings in by_line.into_values() {
            let least_ns = findings.iter().map(|it| it.paid_ns).fold(f64::MAX, f64::min);
            for finding in findings {
                finding.share *= least_ns / finding.paid_ns;
                finding.paid_ns = least_ns;
            }
        }
    }
}

impl RedundantCollectives {
    fn add(&mut self, &Collective { call, bytes, bucket, time, .. }: &Collective) {
        if let Some((pass, bucket)) = self.running.as_mut().zip(bucket)
            && pass.reductions.len() < MAX_REDUCTIONS
        {
            pass.reductions.push((call, (call.group, bucket, bytes)));
            pass.last_call = time;
        }
    }

    fn end_pass(&mut self) {
        let Some(pass) = self.running.take().filter(|it| !it.reductions.is_empty()) else { return };
        let mut buckets = Vec::from_iter(pass.reductions.iter().map(|&(_, bucket)| bucket));
        buckets.sort_unstable();
        let is_repeated = |earlier: &mut Pass| {
            earlier.reductions.iter().all(|(_, bucket)| buckets.binary_search(bucket).is_ok())
        };
        for earlier in self.unread.extract_if(.., is_repeated) {
            let Some(tally) = earlier.stack.and_then(|it| self.tallies.get_mut(&it)) else {
                continue;
            };
            tally.redundant += 1;
            tally.calls += earlier.reductions.len() as u64;
            let sizes = earlier.reductions.iter().map(|&(_, (.., bytes))| bytes);
            tally.bytes = sizes.fold(tally.bytes, u64::saturating_add);
            let wait_ns = earlier.last_end.map_or(0, |end| end.ns_since(earlier.last_call));
            tally.waits_ns.truncate(KEPT_WAITS - 1);
            tally.waits_ns.push_front(wait_ns);
        }
        if let Some(tally) = pass.stack.and_then(|it| tally::entry(&mut self.tallies, it)) {
            tally.passes += 1;
        }
        self.latest = pass.stack;
        if self.unread.len() == MAX_PASSES {
            self.unread.remove(0);
        }
        self.unread.push(pass);
    }

    /// A later pass adds to an earlier one's gradients, so a read of any since counts for all.
    fn note_read(&mut self, producer: OpId) {
        let mut passes = self.unread.iter().flat_map(|pass| &pass.ops);
        if passes.any(|ops| ops.contains(&producer)) {
            self.read_all();
        }
    }

    fn read_all(&mut self) {
        for stack in self.unread.drain(..).filter_map(|pass| pass.stack) {
            self.tallies.entry(stack).and_modify(|tally| tally.needed += 1);
        }
    }
}

fn finding(stack: StackId, tally: &Tally, builder: &FindingBuilder<'_>) -> Option<Finding> {
    let (scale, place) = (builder.scale, builder.place(stack)?);
    let steps = scale.steps.get(&tally.activity).or(scale.steps.get(&None))?.steps.max(1);
    // The last pass of each window is never judged, and counts like the others.
    let judged = tally.needed + tally.redundant;
    let whole = |total: u64| total as f64 * tally.passes as f64 / judged as f64;
    let per_step = |total: u64| whole(total) / steps as f64;
    let details = Reductions {
        passes: judged,
        redundant_passes: tally.redundant,
        has_no_sync: place.source.as_ref().is_some_and(|source| source.contains("no_sync(")),
    };
    let calls = per_step(tally.calls);
    let mut waits_ns = Vec::from(tally.waits_ns.clone());
    waits_ns.sort_unstable();
    let wait_ns = waits_ns.get((waits_ns.len() - 1) / 2)?.saturating_mul(tally.redundant);
    let site = Site { calls, redundant: calls, ..Site::of_cause(place, "all_reduce") };
    let (evidence, frames) =
        (Evidence::new(tally.redundant, details), builder.definitions.own_places(stack));
    Some(Finding {
        activity: tally.activity,
        share: (whole(wait_ns) / scale.duration_ns.max(1) as f64).min(1.0),
        paid_ns: per_step(wait_ns),
        redundant_ops: calls,
        redundant_bytes: per_step(tally.bytes),
        has_unmeasured_cost: wait_ns == 0,
        ..Finding::new(RULE, evidence, vec![site], frames, scale.pid, scale.capabilities)
    })
}

#[derive(Debug, Serialize)]
struct Reductions {
    /// The backward passes that reduced gradients, and those of them that need not have.
    passes: u64,
    redundant_passes: u64,
    /// Whether the file calls `no_sync` somewhere.
    #[serde(skip)]
    has_no_sync: bool,
}

impl Details for Reductions {
    fn advice(&self, finding: &Finding) -> Advice {
        let suggestion = match self.has_no_sync {
            true => {
                "`no_sync()` does not cover these passes: it must hold the forward pass, which \
                 decides whether gradients are reduced, in every small batch but the one before an update"
            }
            false => {
                "run both the forward and the backward pass under `model.no_sync()`, in every \
                      small batch but the one before an update"
            }
        };
        let (redundant, passes) = (self.redundant_passes, self.passes);
        let bytes = text::bytes(finding.redundant_bytes);
        Advice::new(
            "gradients are reduced across ranks in every small batch",
            "reduces them, and no update follows",
        )
        .help("accumulate under `no_sync()`", suggestion)
        .note(
            "evidence",
            format!("{redundant} of {passes} passes were reduced again unread: {bytes} a step"),
        )
        .note("assumes", "the sums are then taken in another order, so the last bits may differ")
    }
}
