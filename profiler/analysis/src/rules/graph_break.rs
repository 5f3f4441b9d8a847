//! The rule `graph-break`: a line that `torch.compile` cannot put in a graph.

use std::collections::{BTreeMap, BTreeSet};

use dltop_frameworks::dynamo::Obstacle;
use dltop_trace::{Capabilities, GraphBreak, RangeKind, StackId};
use serde::Serialize;

use super::tally::{self, Line};
use super::{Detector, FindingBuilder, Lifetime, Needs, Page, Rule, Spec, Spent};
use crate::finding::Details;
use crate::resolve::{Context, Event};
use crate::timeline::Part;
use crate::{Advice, Definitions, Evidence, Finding, Site, text};

const RULE: Rule = Rule(&Spec {
    spent: Spent::InStalls,
    needs: Needs::empty(),
    subject: "graph break",
    counts_calls: false,
    ..Spec::new(PAGE)
});

const PAGE: Page = Page {
    name: "graph-break",
    about: "`torch.compile` cannot trace a line, and splits its graph there.",
    needs: "One compilation",
    fires: "Dynamo ends a graph at a line outside torch, or gives up a whole function because it \
            cannot go on after that line, as in a loop. One line is one finding, however many \
            layers run it.",
    quiet: "Breaks that the program asks for, by `torch.compiler.disable` or \
            `torch._dynamo.graph_break`. Breaks in torch's own code that no compiled line of \
            yours leads to.",
    saving: "None is claimed: only compiling the mended code can show what one graph would gain. \
             The finding is shown all the same, after those that have a cost.",
    before: "peak = x.abs().max()\nif peak > 1:\n    x = x / peak",
    after: "x = x / x.abs().max().clamp(min=1)",
};

/// The maximum of the stacks, and of the functions, that are kept for one line.
const MAX_KEPT: usize = 16;

#[derive(Clone, Default)]
struct AtLine {
    stacks: Vec<StackId>,
    reason: String,
    skipped: BTreeSet<String>,
}

#[derive(Clone, Default)]
pub(super) struct GraphBreaks {
    by_line: BTreeMap<Line, AtLine>,
    uses_the_compiler: bool,
}

impl Detector for GraphBreaks {
    const RULES: &[Rule] = &[RULE];
    const LIFETIME: Lifetime = Lifetime::Process;
    type Shared = ();

    #[inline]
    fn event(&mut self, event: &Event, _: Part, context: &Context) {
        match event {
            Event::GraphBreak(found) => self.add(found, &context.definitions),
            Event::Range(range) => self.uses_the_compiler |= range.kind == RangeKind::Compiled,
            _ => {}
        }
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        if self.uses_the_compiler
            && !builder.scale.capabilities.contains(Capabilities::COMPILATIONS)
        {
            builder.unchecked.push((RULE, super::NO_COMPILATIONS));
        }
        self.by_line.values().filter_map(|line| finding(line, builder)).collect()
    }
}

impl GraphBreaks {
    fn add(&mut self, found: &GraphBreak, definitions: &Definitions) {
        let obstacle = Obstacle::of(&found.reason);
        let line = Line::of(Some(found.stack), definitions);
        let line = line.filter(|_| obstacle != Obstacle::Deliberate);
        let Some(at) = line.and_then(|line| tally::entry(&mut self.by_line, line)) else { return };
        // A break is met from the outermost function first, which is when torch says most about it.
        if at.stacks.is_empty() {
            at.reason = text::harmless(&found.reason);
        }
        if at.stacks.len() < MAX_KEPT && !at.stacks.contains(&found.stack) {
            at.stacks.push(found.stack);
        }
        if at.skipped.len() < MAX_KEPT {
            at.skipped.extend(found.skipped.as_deref().map(text::harmless));
        }
    }
}

fn finding(line: &AtLine, builder: &FindingBuilder<'_>) -> Option<Finding> {
    let (definitions, scale, &stack) = (builder.definitions, builder.scale, line.stacks.first()?);
    let site = Site { op: None, ..Site::of_cause(builder.place(stack)?, RULE.subject()) };
    let details = Break {
        kind: Obstacle::of(&line.reason),
        reason: line.reason.clone(),
        uncompiled: line.skipped.iter().cloned().collect(),
    };
    let (evidence, stack) = (Evidence::new(0, details), definitions.own_places(stack));
    Some(Finding {
        user_sites: definitions.user_places(line.stacks.iter().copied()),
        has_unmeasured_cost: true,
        ..Finding::new(RULE, evidence, vec![site], stack, scale.pid, scale.capabilities)
    })
}

#[derive(Debug, Serialize)]
struct Break {
    kind: Obstacle,
    reason: String,
    /// The functions that Dynamo gave up because of it.
    uncompiled: Vec<String>,
}

impl Details for Break {
    fn advice(&self, _: &Finding) -> Advice {
        let (what, hint, suggestion) = match self.kind {
            Obstacle::Branch => (
                "a branch on a tensor's value",
                "compute without a branch",
                "choose with `torch.where` or `torch.cond`, or decide outside the compiled function",
            ),
            Obstacle::HostRead => (
                "reading a tensor's value into Python",
                "keep it a tensor",
                "compute with the tensor itself, with `torch.where` for a branch, and read it \
                 outside the compiled function",
            ),
            Obstacle::DynamicShape => (
                "a result whose shape depends on the data",
                "keep the shape fixed",
                "mask with `torch.where` in place of selecting, or set \
                 `torch._dynamo.config.capture_dynamic_output_shape_ops = True`",
            ),
            Obstacle::Output => (
                "printing or logging",
                "print outside",
                "return what is to be shown, and print it outside the compiled function",
            ),
            Obstacle::Backward => (
                "a call of `backward`",
                "call backward outside",
                "compile the model and the loss, and call `backward` outside: their backward \
                 graph is compiled all the same",
            ),
            Obstacle::Deliberate | Obstacle::Other => (
                "code that Dynamo cannot trace",
                "move it out",
                "move it out of the compiled function, or if it must stay, into a function under \
                 `@torch.compiler.disable`",
            ),
        };
        let mut advice =
            Advice::new(format!("{what} breaks the compiled graph"), "the graph ends here")
                .note("reason", &self.reason);
        if !self.uncompiled.is_empty() {
            let names: Vec<_> = self.uncompiled.iter().map(|name| format!("`{name}`")).collect();
            let sentence = format!(
                "torch cannot go on after the break in {}, as inside a loop or a `try`, and runs \
                 that code uncompiled; the functions that it calls are compiled one by one",
                names.join(" or ")
            );
            advice = advice.note("eager", sentence);
        }
        advice
            .note("cost", "not measured: nothing is fused across the break")
            .help(hint, suggestion)
    }
}
