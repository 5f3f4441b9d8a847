//! The rule `stale-gradient`: a backward pass adds to a gradient that an update has applied, and
//! another update applies the sum.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use dltop_frameworks::ops;
use dltop_trace::{
    Capabilities, EscapeKind, GenerationalMap, MarkKind, NameId, OpFlags, OpId, Phase, StackId,
    TensorFlags,
};
use serde::Serialize;

use super::learning::{SAVING, has_onset, listed};
use super::tally::{self, Line};
use super::{Detector, FindingBuilder, Lifetime, Needs, Page, Rule, Spec};
use crate::finding::Details;
use crate::graph::SiteKey;
use crate::resolve::{Context, Event, Operand, ResolvedOp};
use crate::timeline::Part;
use crate::{Advice, Finding, Place, text};

const RULE: Rule = Rule(&Spec { needs: Needs::OPS, ..Spec::of_training(PAGE, "gradient") });

const PAGE: Page = Page {
    name: "stale-gradient",
    about: "An update applies gradients that an earlier one applied.",
    needs: "Three updates",
    fires: "After an update, a backward pass adds to a gradient that was not cleared, and another update \
            applies the sum. That must happen twice. An update by hand counts too.",
    quiet: "Accumulation over several passes before one update. Gradients that another model's pass \
            leaves behind, and that are cleared before their own.",
    saving: SAVING,
    before: "loss.backward()\noptimizer.step()",
    after: "optimizer.zero_grad()\nloss.backward()\noptimizer.step()",
};

const MIN_UPDATES: u64 = 2;
const MAX_TENSORS: usize = 1 << 16;
const MAX_SITES: usize = 256;

/// A tensor, by its producer and which of that op's results it is.
type Key = (OpId, u32);

#[derive(Clone, Copy)]
enum Mark {
    /// An update has read it.
    Applied,
    /// A backward pass has since added to it: its call, and the module.
    Stale { backward: Option<StackId>, scope: Option<NameId> },
    /// It was computed from this gradient, as a step by hand is.
    From(Key),
}

#[derive(Clone, Default)]
struct Cause {
    update: Option<StackId>,
    backward: Option<StackId>,
    first_step: Option<u64>,
    updates: u64,
    /// The number of the backward pass before the latest of those, and the gradients that it applied.
    last_pass: u64,
    gradients: BTreeSet<Key>,
    scopes: BTreeSet<NameId>,
    sites: BTreeSet<SiteKey>,
}

#[derive(Clone)]
pub(super) struct StaleGradients {
    marks: GenerationalMap<Key, Mark>,
    /// The ops of the latest backward pass, with their modules.
    pass: Vec<(OpId, Option<NameId>)>,
    passes: u64,
    /// The ops whose results were handed to code that may have cleared them.
    exported: GenerationalMap<OpId, ()>,
    causes: BTreeMap<Line, Cause>,
}

impl Default for StaleGradients {
    fn default() -> Self {
        let (marks, exported) =
            (GenerationalMap::new(MAX_TENSORS), GenerationalMap::new(MAX_TENSORS));
        Self { marks, pass: Vec::new(), passes: 0, exported, causes: BTreeMap::new() }
    }
}

impl Detector for StaleGradients {
    const RULES: &[Rule] = &[RULE];
    const LIFETIME: Lifetime = Lifetime::Process;
    type Shared = ();

    #[inline]
    fn event(&mut self, event: &Event, _: Part, context: &Context) {
        match event {
            Event::Op(op) if self.passes > 0 && !op.is_view() => self.op(op, context),
            Event::Mark(mark) if mark.kind == MarkKind::Backward => {
                self.passes += 1;
                self.pass.clear();
            }
            Event::Escape(escape) if escape.kind != EscapeKind::Read => {
                self.exported.insert(escape.producer, ());
            }
            _ => {}
        }
    }

    fn gap(&mut self) {
        self.marks.clear();
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        if builder.scale.capabilities.contains(Capabilities::IMPORTED) {
            return Vec::new();
        }
        let lasting = self.causes.values().filter(|cause| cause.updates >= MIN_UPDATES);
        lasting.filter_map(|cause| finding(cause, builder)).collect()
    }
}

impl StaleGradients {
    fn op(&mut self, op: &ResolvedOp, context: &Context) {
        if op.phase == Phase::Backward && self.pass.len() < MAX_TENSORS {
            self.pass.push((op.id, op.scope));
        }
        if op.phase != Phase::Optimizer && !op.writes() {
            return self.note_derived(op);
        }
        let name = context.definitions.op(op.name);
        // An unknown kernel may clear what it is given. In a backward pass it reduces that instead.
        let is_zeroing = ops::zeroes(name, &op.scalars)
            || op.flags.contains(OpFlags::OPAQUE) && op.phase != Phase::Backward;
        let writes_a_weight = op
            .inputs
            .iter()
            .any(|it| it.is_written() && it.flags.contains(TensorFlags::REQUIRES_GRAD));
        let is_update = !is_zeroing
            && (op.phase == Phase::Optimizer || op.phase == Phase::Forward && writes_a_weight);
        for (position, input) in op
            .inputs
            .iter()
            .enumerate()
            .filter(|(_, it)| !it.flags.contains(TensorFlags::REQUIRES_GRAD))
        {
            let mut key = (input.producer, input.output);
            if let Some(&mut Mark::From(source)) = self.marks.get(key).filter(|_| is_update) {
                key = source;
            }
            let mut mark = self.marks.get(key).copied();
            if is_update {
                if let Some(Mark::Stale { backward, scope }) = mark {
                    self.note_stale(op, key, backward, scope, context);
                }
                mark = Some(Mark::Applied);
                if !input.is_written() {
                    self.marks.insert(key, Mark::Applied);
                }
            }
            if input.is_written()
                && !is_zeroing
                && let Some(mark) = mark.and_then(|it| self.after_write(op, name, input, it))
            {
                self.marks
                    .insert((op.id, if op.outputs.is_empty() { position as u32 } else { 0 }), mark);
            }
        }
    }

    fn after_write(
        &mut self,
        op: &ResolvedOp,
        name: &str,
        input: &Operand,
        mark: Mark,
    ) -> Option<Mark> {
        match mark {
            _ if self.exported.get(input.producer).is_some() => None,
            Mark::Applied if op.is_formula() && op.forward.is_none() && name == ops::ACCUMULATE => {
                let source = op.inputs.get(1).and_then(|it| self.in_pass(it.producer));
                Some(Mark::Stale { backward: op.backward_call, scope: source.flatten() })
            }
            // `DistributedDataParallel` copies a gradient's mean back over it.
            Mark::Stale { .. } if op.phase == Phase::Backward => Some(mark),
            _ => (!input.is_replaced()).then_some(mark),
        }
    }

    fn note_derived(&mut self, op: &ResolvedOp) {
        if op.phase == Phase::Forward
            && !op.needs_gradient()
            && op.flags.contains(OpFlags::ELEMENTWISE)
            && let Some(input) = op.inputs.iter().find(|it| self.in_pass(it.producer).is_some())
        {
            self.marks.insert((op.id, 0), Mark::From((input.producer, input.output)));
        }
    }

    /// The module of an op, if it is one of the latest backward pass.
    fn in_pass(&self, op: OpId) -> Option<Option<NameId>> {
        self.pass.last().filter(|(last, _)| op <= *last)?;
        Some(self.pass[self.pass.binary_search_by_key(&op, |(id, _)| *id).ok()?].1)
    }

    fn note_stale(
        &mut self,
        op: &ResolvedOp,
        key: Key,
        backward: Option<StackId>,
        scope: Option<NameId>,
        context: &Context,
    ) {
        let line = Line::of(op.stack, &context.definitions);
        let Some(cause) = line.and_then(|line| tally::entry(&mut self.causes, line)) else {
            return;
        };
        if std::mem::replace(&mut cause.last_pass, self.passes) != self.passes {
            cause.updates += 1;
            cause.gradients.clear();
        }
        (cause.update, cause.backward) = (op.stack, backward);
        cause.first_step = cause.first_step.or(context.step);
        cause.gradients.insert(key);
        cause.scopes.extend(scope.filter(|_| cause.scopes.len() < MAX_SITES));
        cause.sites.extend(op.site().filter(|_| cause.sites.len() < MAX_SITES));
    }
}

fn finding(cause: &Cause, builder: &FindingBuilder<'_>) -> Option<Finding> {
    let (training, [update, backward]) =
        (builder.training, [cause.update, cause.backward].map(|it| builder.callers(it)));
    let is_its_line =
        |places: &[Place]| places.last().zip(update.last()).is_some_and(|(a, b)| a.same_line(b));
    let is_its_own = |&position: &usize| {
        let it = &training.parameters[position];
        it.latest.has_gradient
            && it.optimizer.is_some_and(|it| is_its_line(&training.optimizers[it].call.places))
    };
    let all: Vec<_> = (0..training.parameters.len()).filter(is_its_own).collect();
    // A model that never runs may be handed another's gradients, as in A3C.
    let has_run = all.iter().all(|&it| training.parameters[it].root.is_some());
    let modules = match all.len() == cause.gradients.len() && (has_run || cause.scopes.is_empty()) {
        true => training.paths_of(&all),
        false => cause.scopes.iter().map(|&scope| builder.definitions.name(scope)).collect(),
    };
    let details = Stale {
        modules,
        gradients: cause.gradients.len() as u64,
        first_step: cause.first_step,
        backward_site: backward.last().cloned(),
    };
    builder.fault(RULE, (cause.updates, details), &[&update], cause.sites.iter().copied())
}

#[derive(Debug, Serialize)]
struct Stale {
    modules: Vec<Arc<str>>,
    gradients: u64,
    first_step: Option<u64>,
    backward_site: Option<Place>,
}

has_onset!(Stale);

impl Details for Stale {
    fn advice(&self, finding: &Finding) -> Advice {
        let since =
            self.first_step.map(|step| format!(", from step {step} on")).unwrap_or_default();
        let [gradients, updates] =
            [(self.gradients, "gradient"), (finding.evidence.steps, "update")]
                .map(|(count, noun)| text::plural(count, noun));
        Advice::new(
            format!("the gradients of {} are not cleared between updates", listed(&self.modules)),
            "applies the earlier gradients again",
        )
        .mark(self.backward_site.as_ref(), "adds to gradients that were applied already")
        .help(
            "clear the gradients",
            "call `zero_grad()` on that model or its optimiser, after each update or before the next \
             one's first backward pass",
        )
        .note(
            "evidence",
            format!("{updates} applied {gradients} that still held an earlier update's{since}"),
        )
    }
}
