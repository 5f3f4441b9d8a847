//! The pages of the two rules, their evidence, and its wording.

use dltop_frameworks::EXECUTION_TRACE_ASSUMPTION;
use dltop_frameworks::layers::DerivedWeight;
use serde::Serialize;

use super::Repeat;
use crate::finding::Details;
use crate::rules::Page;
use crate::{Advice, Finding, Origin, Remedy, Site, text};

pub(super) const REPEATED_OP: Page = Page {
    name: "repeated-op",
    about: "One result is computed several times within a step.",
    needs: "One step",
    fires: "An op runs again on the same values with the same arguments: in a loop that changes \
            none of them, or from a second caller. Values are compared by lineage and, in PyTorch, \
            by bytes too.",
    quiet: "Views, single numbers and random ops. A result that is then written with changing \
            data, handed to NumPy or made a trainable leaf. A pass without gradients followed by \
            one with them. Activation checkpointing is marked deliberate, and counts against no \
            budget.",
    saving: "The measured time of the repeats and of their backward ops.",
    before: "for token in tokens:\n    keys = self.key(memory)\n    state = attend(keys, state)",
    after: "keys = self.key(memory)\nfor token in tokens:\n    state = attend(keys, state)",
};

pub(super) const STEP_INVARIANT: Page = Page {
    name: "step-invariant",
    about: "One result is computed anew in every step.",
    needs: "Three steps in a row",
    fires: "An op gives the same result in three steps in a row or more, as a mask, a table or a \
            function of frozen weights does. Also on frozen weights that autocast converts on \
            every call.",
    quiet: "All that repeated-op is quiet on. Zeros that are a starting state. A result that \
            needs a gradient, once a backward pass has run through it.",
    saving: "The measured time of the ops. The kept result goes stale if a shape, a device or a \
             weight changes that did not change in this run.",
    before: "def forward(self, x):\n    return attend(x, self.lower == 0)",
    after: "self.register_buffer(\"future\", lower == 0)\n\ndef forward(self, x):\n    return attend(x, self.future)",
};

/// What is known of some repeated work.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Repetition {
    /// Whether no write can go unseen, so that equal lineage proves equal values.
    pub lineage_is_proof: bool,
    /// Whether nine tenths of the step's ops repeat.
    pub is_whole_step: bool,
    /// Whether the call at the first site does other work too, which does not repeat.
    pub is_part_of_a_call: bool,
    /// How the framework derives a weight, if that is the work that repeats.
    pub derived_weight: Option<DerivedWeight>,
    /// Whether the work is the deep copy of a tensor.
    pub is_a_deep_copy: bool,
    /// Whether the call that it repeats is another line's, in the step before.
    pub follows_the_step_before: bool,
    /// Whether all that runs under the call in the loop's own function repeats.
    pub is_a_whole_call: bool,
    /// Whether it reads memory that code outside the framework can write.
    pub reads_shared_memory: bool,
}

impl Details for Repetition {
    fn advice(&self, finding: &Finding) -> Advice {
        let is_constant_batch = self.is_whole_step && is_across_steps(finding);
        let title = if is_constant_batch {
            "every step computes the same, from the same input".to_owned()
        } else if self.is_a_deep_copy {
            "`deepcopy` copies unchanged tensors again, and the copies are only read".to_owned()
        } else {
            title(finding)
        };
        let advice = marked(Advice::new(title, label(finding)), finding);
        if finding.is_deliberate() {
            let suggestion = "checkpointing trades this time for memory; checkpoint less if there is memory to spare";
            return advice.help("deliberate", suggestion);
        }
        let advice = if is_constant_batch {
            let suggestion = "if this is a benchmark, give it a new batch in each step: a constant \
                              one hides what else is invariant. If not, compute the step once";
            advice.help("one constant batch", suggestion)
        } else if self.is_a_deep_copy {
            let suggestion = "copy only the container, as `copy.copy` or `dict(...)` does, and \
                              share its tensors; `clone` any that a later change writes in place";
            advice.help("make a shallow copy", suggestion)
        } else if let Some(suggestion) = self.how_to_cache_the_weight(finding) {
            advice.help("compute the weights once", suggestion)
        } else {
            advice.help(hint(finding), self.suggestion(finding))
        };
        self.with_notes(advice, finding)
    }
}

impl Repetition {
    /// The framework's own way to keep a weight that it derives on each call.
    fn how_to_cache_the_weight(&self, finding: &Finding) -> Option<String> {
        let weight = self.derived_weight?;
        if is_across_steps(finding) {
            Some(format!("the weights do not change, so {}", weight.once_per_run()))
        } else {
            weight.once_per_step().map(str::to_owned)
        }
    }

    fn suggestion(&self, finding: &Finding) -> String {
        let mut suggestion = String::new();
        if self.is_part_of_a_call {
            let op = finding.op();
            suggestion =
                format!("only the `{op}` inside this call repeats, so split that off and ");
        }
        suggestion += &how_to_keep_it(finding);
        if self.follows_the_step_before && matches!(finding.remedy, Remedy::Share { .. }) {
            suggestion += " in the next step";
        }
        if finding.kept_bytes >= 1.0 {
            suggestion += &format!("; that keeps {} alive", text::bytes(finding.kept_bytes));
        }
        suggestion
    }

    fn with_notes(&self, advice: Advice, finding: &Finding) -> Advice {
        let reads = finding.reads.iter().map(|read| match &read.origin {
            Origin::Line(place) => format!("{} from {place}", read.tensor),
            Origin::Optimizer => format!("{} written by the optimiser", read.tensor),
            Origin::Earlier => format!("{} not computed in this step", read.tensor),
        });
        let reads = reads.collect::<Vec<_>>().join("; ");
        let steps = finding.periods_seen();
        let source = if finding.is_imported() { "an execution trace's tensor ids: " } else { "" };
        let evidence = match finding.evidence.confirmed_steps {
            _ if self.lineage_is_proof => format!("lineage, which no write can escape, in {steps}"),
            0 => format!("lineage alone, in {steps}; bytes were not compared"),
            confirmed => format!("lineage in {steps}, confirmed by bytes in {confirmed} of them"),
        };
        let stays = "its inputs, shapes and settings stay as they were in this run";
        let unconfirmed =
            format!("{EXECUTION_TRACE_ASSUMPTION}; `dltop report -- CMD` checks by bytes");
        let shares_a_graph =
            matches!(finding.remedy, Remedy::Share { .. }) && finding.includes_backward;
        advice
            .note_if(!reads.is_empty(), "reads", &reads)
            .note("evidence", format!("{source}{evidence}"))
            .note_if(is_across_steps(finding), "assumes", stays)
            .note_if(shares_a_graph, "assumes", "neither result has a gradient hook")
            .note_if(finding.is_imported(), "assumes", &unconfirmed)
    }
}

fn is_across_steps(finding: &Finding) -> bool {
    finding.rule == Repeat::AcrossSteps.rule()
}

/// Whether the first site gives one result in a step, however often it runs.
fn has_one_result(finding: &Finding) -> bool {
    finding.site().calls - finding.site().redundant < 1.5
}

/// Whether the line is a library's and the loop the user's, so that the line cannot be moved.
fn is_in_other_code_than_its_loop(finding: &Finding) -> bool {
    finding.the_loop().is_some_and(|the_loop| the_loop.owner != finding.site().place.owner)
}

fn loop_line(finding: &Finding) -> String {
    finding.the_loop().map(|the_loop| finding.near(the_loop)).unwrap_or_default()
}

fn title(finding: &Finding) -> String {
    let Site { calls, redundant, .. } = finding.site();
    let times = format!("{} times per {}", text::count(*calls), finding.period);
    let what = match finding.remedy {
        Remedy::Deliberate => "is recomputed for the backward pass",
        Remedy::KeepUntilChanged if is_across_steps(finding) => {
            "gives the same result in most steps"
        }
        _ if is_across_steps(finding) => "gives the same result in every step",
        Remedy::Share { .. } => "computes what another call has computed",
        _ if has_one_result(finding) => &format!("gives the same result {times}"),
        _ => &format!("runs {times} for {} results", text::count(calls - redundant)),
    };
    format!("`{}` {what}", finding.op())
}

fn label(finding: &Finding) -> String {
    let site = finding.site();
    let calls = format!("{} of {} calls", text::count(site.redundant), text::count(site.calls));
    let label = match finding.remedy {
        Remedy::Deliberate => return "runs again in the backward pass".to_owned(),
        Remedy::Share { .. } => "repeats the other call".to_owned(),
        _ if is_across_steps(finding) && site.calls < 1.5 => "repeats the step before".to_owned(),
        _ if is_across_steps(finding) => format!("{calls} repeat the step before"),
        _ if has_one_result(finding) => format!("{calls} repeat the first"),
        _ => format!("{calls} repeat an earlier one"),
    };
    if finding.includes_backward { label + ", forward and backward" } else { label }
}

/// Labels the loop, or the two callers.
fn marked(advice: Advice, finding: &Finding) -> Advice {
    let the_loop = finding.the_loop();
    match &finding.remedy {
        Remedy::Hoist { distinct_results: 2.., .. } => {
            advice.mark(the_loop, "every pass of this loop computes the same results again")
        }
        Remedy::Hoist { .. } => advice.mark(the_loop, "nothing that it reads changes in this loop"),
        Remedy::KeepUntilChanged => {
            advice.mark(the_loop, "what it reads seldom changes in this loop")
        }
        Remedy::Share { first, second } => {
            let second = Some(second).filter(|it| !it.same_line(&finding.site().place));
            advice.mark(first, "first computed here").mark(second, "computed again here")
        }
        _ => advice,
    }
}

fn hint(finding: &Finding) -> String {
    let at = loop_line(finding);
    match &finding.remedy {
        Remedy::Hoist { .. } if is_in_other_code_than_its_loop(finding) => {
            format!("cache it; loop at {at}")
        }
        Remedy::Hoist { distinct_results: 2.., .. } => format!("precompute above {at}"),
        Remedy::Hoist { .. } => format!("hoist above {at}"),
        Remedy::Share { first, .. } => format!("reuse the result of {}", finding.near(first)),
        _ => "keep it until it changes".to_owned(),
    }
}

fn how_to_keep_it(finding: &Finding) -> String {
    let at = loop_line(finding);
    match &finding.remedy {
        Remedy::Hoist { .. } if is_in_other_code_than_its_loop(finding) => {
            format!("keep its results across the passes of the loop at {at}")
        }
        Remedy::Hoist { distinct_results: results @ 2.., .. } => {
            format!("compute its {results} distinct results once, above {at}, and look them up")
        }
        Remedy::Hoist { needs_new_name, .. } => {
            let is_once_a_step = !is_across_steps(finding) && has_one_result(finding);
            let per = if is_once_a_step { &format!(" per {}", finding.period) } else { "" };
            let name = if *needs_new_name { ", under a name of its own" } else { "" };
            format!("compute it once{per}, above {at}{name}")
        }
        Remedy::KeepUntilChanged => {
            format!(
                "keep its result in the loop at {at}, and recompute it when what it reads changes"
            )
        }
        Remedy::Share { first, second } if first.same_line(second) => {
            format!("compute it once on {}, and use that result twice", finding.near(first))
        }
        Remedy::Share { first, second } => {
            let [first, second] = [first, second].map(|place| finding.near(place));
            format!("keep the result from {first}, and use it on {second}")
        }
        _ if is_across_steps(finding) => "compute it once, and keep it".to_owned(),
        _ => "keep its result, and recompute it only when what it reads changes".to_owned(),
    }
}
