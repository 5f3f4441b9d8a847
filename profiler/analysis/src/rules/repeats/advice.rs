//! A repeat in words.

use dltop_trace::StackId;

use crate::definitions::Definitions;
use crate::rules::Page;
use crate::{Advice, Evidence, Finding, Origin, Place, Remedy, Rule, Site, text};

pub(in crate::rules) const REPEATED_OP: Page = Page {
    name: "repeated-op",
    about: "One result is computed several times within a step.",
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

pub(in crate::rules) const STEP_INVARIANT: Page = Page {
    name: "step-invariant",
    about: "One result is computed anew in every step.",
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

/// What to say of a repeat whose first site is at `stack`.
pub(super) fn on(
    finding: &Finding,
    stack: StackId,
    is_whole_step: bool,
    definitions: &Definitions,
) -> Advice {
    let mut advice = Advice {
        title: finding.what_repeats(),
        label: finding.what_the_site_repeats(),
        suggestion: finding.how_to_keep_it(),
        hint: finding.where_to_keep_it(),
        marks: finding.loop_or_callers(),
        notes: finding.grounds(),
        absorber: "the operation cache",
    };
    if is_whole_step && finding.rule == Rule::StepInvariant {
        advice.title = "every step computes the same, from the same input".to_owned();
        advice.hint = "one constant batch".to_owned();
        advice.suggestion = "if this is a benchmark, give it a new batch in each step: a constant \
                             one hides what else is invariant. If not, compute the step once"
            .to_owned();
    } else if let Some(ready) = ready_remedy(finding, stack, definitions) {
        advice.hint = "compute the weights once".to_owned();
        advice.suggestion = ready.to_owned();
    }
    advice
}

/// The framework's own way to keep a weight that it derives on each call.
fn ready_remedy(
    finding: &Finding,
    stack: StackId,
    definitions: &Definitions,
) -> Option<&'static str> {
    let through = |file| definitions.passes_through(stack, file);
    match finding.rule {
        _ if finding.is_deliberate() => None,
        Rule::StepInvariant if through("/nn/utils/parametrize.py") => Some(
            "the weights do not change, so run the loop inside `with parametrize.cached():`, or \
             call `parametrize.remove_parametrizations` on each module once it is loaded",
        ),
        _ if through("/nn/utils/parametrize.py") => {
            Some("run each forward pass inside `with torch.nn.utils.parametrize.cached():`")
        }
        Rule::StepInvariant if through("/nn/utils/weight_norm.py") => Some(
            "the weights do not change, so call `torch.nn.utils.remove_weight_norm` on each module \
             once it is loaded",
        ),
        _ => None,
    }
}

impl Finding {
    fn what_repeats(&self) -> String {
        let Site { op, calls, redundant, .. } = self.site();
        let (distinct, calls) = (calls - redundant, text::count(*calls));
        let period = self.period;
        match (&self.remedy, self.rule) {
            (Remedy::Deliberate, _) => format!("`{op}` is recomputed for the backward pass"),
            (Remedy::KeepUntilChanged(_), Rule::StepInvariant) => {
                format!("`{op}` gives the same result in most steps")
            }
            (_, Rule::StepInvariant) => format!("`{op}` gives the same result in every step"),
            (Remedy::Share { .. }, _) => format!("`{op}` computes what another call has computed"),
            _ if distinct < 1.5 => {
                format!("`{op}` gives the same result {calls} times per {period}")
            }
            _ => {
                format!(
                    "`{op}` runs {calls} times per {period} for {} results",
                    text::count(distinct)
                )
            }
        }
    }

    fn how_to_keep_it(&self) -> String {
        let advice = match (&self.remedy, self.rule) {
            (Remedy::Deliberate, _) => {
                return "checkpointing trades this time for memory; checkpoint less if there is \
                        memory to spare"
                    .to_owned();
            }
            // The user cannot move a library's line into their own loop.
            (Remedy::Hoist(above), _) if self.site().place.owner != above.owner => {
                let above = self.near(above);
                format!("keep its results across the passes of the loop at {above}")
            }
            (Remedy::Hoist(above), _) if self.has_several_results() => {
                let (results, above) = (self.results.round(), self.near(above));
                format!(
                    "compute its {results} distinct results once, above {above}, and look them up"
                )
            }
            (Remedy::Hoist(above), rule) => {
                let once_a_step =
                    rule == Rule::RepeatedOp && self.site().calls - self.site().redundant < 1.5;
                let period =
                    if once_a_step { format!(" per {}", self.period) } else { String::new() };
                let name = if self.is_rebound_in(above) { ", under a name of its own" } else { "" };
                format!("compute it once{period}, above {}{name}", self.near(above))
            }
            (Remedy::KeepUntilChanged(within), _) => format!(
                "keep its result in the loop at {}, and recompute it when what it reads changes",
                self.near(within)
            ),
            (Remedy::Share { first, second }, _) if first.same_line(second) => {
                format!("compute it once on {}, and use that result twice", self.near(first))
            }
            (Remedy::Share { first, second }, _) => {
                format!(
                    "keep the result from {}, and use it on {}",
                    self.near(first),
                    self.near(second)
                )
            }
            (_, Rule::StepInvariant) => "compute it once, and keep it".to_owned(),
            _ => "keep its result, and recompute it only when what it reads changes".to_owned(),
        };
        let mut suggestion = String::new();
        if self.is_part_of_a_call {
            suggestion = format!(
                "only the `{}` inside this call repeats, so split that off and ",
                self.site().op
            );
        }
        suggestion += &advice;
        if self.kept_bytes >= 1.0 {
            suggestion += &format!("; that keeps {} alive", text::bytes(self.kept_bytes));
        }
        suggestion
    }

    fn where_to_keep_it(&self) -> String {
        match &self.remedy {
            Remedy::Hoist(above) if self.site().place.owner != above.owner => {
                format!("cache it; loop at {}", self.near(above))
            }
            Remedy::Hoist(above) if self.has_several_results() => {
                format!("precompute above {}", self.near(above))
            }
            Remedy::Hoist(above) => format!("hoist above {}", self.near(above)),
            Remedy::Share { first, .. } => format!("reuse the result of {}", self.near(first)),
            Remedy::Deliberate => "deliberate".to_owned(),
            _ => "keep it until it changes".to_owned(),
        }
    }

    /// Whether an inner loop gives the first site several results, each of which repeats.
    pub fn has_several_results(&self) -> bool {
        self.results >= 1.5
    }

    /// Whether one of its lines sets a variable that the loop sets elsewhere too, so that moving
    /// the line as it stands would change the program.
    fn is_rebound_in(&self, the_loop: &Place) -> bool {
        let Some((source, header)) = the_loop.source.as_deref().zip(the_loop.text()) else {
            return false;
        };
        let indent = |line: &str| line.len() - line.trim_start().len();
        let after = source.lines().zip(1..).skip(the_loop.line as usize);
        let body =
            after.take_while(|(line, _)| line.trim().is_empty() || indent(line) > indent(header));
        let own =
            || self.sites.iter().map(|site| &site.place).filter(|at| at.file == the_loop.file);
        let names: Vec<_> = own().filter_map(Place::text).flat_map(assigned_names).collect();
        let mut others = body.filter(|(_, number)| own().all(|place| place.line != *number));
        others.any(|(line, _)| assigned_names(line).any(|name| names.contains(&name)))
    }

    fn what_the_site_repeats(&self) -> String {
        let site = self.site();
        let (redundant, calls) = (text::count(site.redundant), text::count(site.calls));
        let label = match (&self.remedy, self.rule) {
            (Remedy::Deliberate, _) => return "runs again in the backward pass".to_owned(),
            (Remedy::Share { .. }, _) => "repeats the other call".to_owned(),
            (_, Rule::StepInvariant) if site.calls < 1.5 => "repeats the step before".to_owned(),
            (_, Rule::StepInvariant) => {
                format!("{redundant} of {calls} calls repeat the step before")
            }
            _ if site.calls - site.redundant < 1.5 => {
                format!("{redundant} of {calls} calls repeat the first")
            }
            _ => format!("{redundant} of {calls} calls repeat an earlier one"),
        };
        if self.includes_backward { label + ", forward and backward" } else { label }
    }

    fn loop_or_callers(&self) -> Vec<(Place, String)> {
        let marks = match &self.remedy {
            Remedy::Hoist(the_loop) if self.has_several_results() => {
                vec![(the_loop, "every pass of this loop computes the same results again")]
            }
            Remedy::Hoist(the_loop) => {
                vec![(the_loop, "nothing that it reads changes in this loop")]
            }
            Remedy::KeepUntilChanged(the_loop) => {
                vec![(the_loop, "what it reads seldom changes in this loop")]
            }
            Remedy::Share { first, second } if second.same_line(&self.site().place) => {
                vec![(first, "first computed here")]
            }
            Remedy::Share { first, second } => {
                vec![(first, "first computed here"), (second, "computed again here")]
            }
            _ => Vec::new(),
        };
        marks.into_iter().map(|(place, label)| (place.clone(), label.to_owned())).collect()
    }

    fn grounds(&self) -> Vec<(&'static str, String)> {
        if self.is_deliberate() {
            return Vec::new();
        }
        let reads = self.reads.iter().map(|read| match &read.origin {
            Origin::Line(place) => format!("{} from {place}", read.tensor),
            Origin::Optimizer => format!("{} written by the optimiser", read.tensor),
            Origin::Earlier => format!("{} not computed in this step", read.tensor),
        });
        let reads = reads.collect::<Vec<_>>().join("; ");
        let mut notes = Vec::from_iter((!reads.is_empty()).then_some(("reads", reads)));
        notes.push(("evidence", evidence(self.evidence, self.period)));
        if self.rule == Rule::StepInvariant {
            let assumes = "its inputs, shapes and settings stay as they were in this run";
            notes.push(("assumes", assumes.to_owned()));
        }
        if matches!(self.remedy, Remedy::Share { .. }) && self.includes_backward {
            notes.push(("assumes", "neither result has a gradient hook".to_owned()));
        }
        notes
    }
}

fn evidence(evidence: Evidence, period: &str) -> String {
    let steps = text::plural(evidence.steps, period);
    match evidence.confirmed_steps {
        _ if evidence.lineage_is_proof => format!("lineage, which no write can escape, in {steps}"),
        0 => format!("lineage alone, in {steps}; bytes were not compared"),
        confirmed => format!("lineage in {steps}, confirmed by bytes in {confirmed} of them"),
    }
}

/// The plain names before the `=` of an assignment.
fn assigned_names(line: &str) -> impl Iterator<Item = &str> {
    let targets = line.split_once('=').filter(|(_, value)| !value.starts_with('='));
    let targets = targets.map_or("", |(targets, _)| targets).trim_end_matches(['+', '-', '*', '/']);
    let is_name =
        |word: &&str| !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || c == '_');
    targets.split(',').map(|target| target.trim().trim_start_matches("let mut ")).filter(is_name)
}
