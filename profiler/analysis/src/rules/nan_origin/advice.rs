//! Where a NaN began, in words.

use dltop_frameworks::ops;
use dltop_trace::Cause;

use super::{FlawedOp, NanOrigin, TensorStatistics};
use crate::finding::Details;
use crate::{Advice, Finding, text};

impl Details for NanOrigin {
    fn advice(&self, finding: &Finding) -> Advice {
        let op = &self.op;
        let root = self.chain.first();
        let (mut title, label) = headline(op);
        if let Some(step) = op.step {
            title += &format!(", in step {step}");
        }
        let (hint, suggestion) = help(self, finding);
        let mut advice = Advice::new(title, label).help(hint, suggestion);

        let other_line = |op: &FlawedOp| {
            op.place().filter(|place| !place.same_line(&finding.site().place)).cloned()
        };
        if let Some(root) = root {
            let label = format!("{} {}", called(root), begins_inf(root));
            advice = advice.mark(&other_line(root), &label);
        }
        if let Some(user) = &self.first_use {
            let label = format!("{} is the first to compute with it", called(user));
            advice = advice.mark(&other_line(user), &label);
        }

        let notes = &mut advice.notes;
        notes.extend(op.inputs.iter().map(|input| ("input", described(input))));
        notes.push(("result", described(&op.result)));
        if let Some(root) = root {
            notes.push(("chain", chain(self, finding)));
            if root.inf.is_computed() {
                let read = |input| format!("`{}` read {}", root.name, described(input));
                notes.extend(root.inputs.iter().map(|input| ("before", read(input))));
            }
        }
        notes.extend(op.scope.iter().map(|scope| ("module", scope.to_string())));
        advice
    }
}

fn described(tensor: &TensorStatistics) -> String {
    format!("{}: {}", tensor.tensor, text::statistics(&tensor.statistics))
}

fn called(op: &FlawedOp) -> String {
    match &op.forward_op {
        Some(forward) => format!("`{}` in the backward pass of `{forward}`", op.name),
        None if op.is_backward => format!("`{}` in the backward pass", op.name),
        None => format!("`{}`", op.name),
    }
}

fn headline(op: &FlawedOp) -> (String, &'static str) {
    const DATA: &str = "a NaN came in with the data";
    let has_input = op.inputs.iter().any(|input| input.statistics.nans > 0);
    let first_seen = if has_input { "its input has it already" } else { "it first shows here" };
    match op.nan {
        Cause::Data => (DATA.to_owned(), first_seen),
        Cause::Constant => (DATA.to_owned(), "the program gives it as a number here"),
        Cause::Earlier => (format!("{DATA}, or was there before watching began"), first_seen),
        Cause::Unseen => {
            (format!("a NaN reaches {} from code that cannot be seen", called(op)), first_seen)
        }
        Cause::Applied => (
            "a gradient that overflowed is written into the weights".to_owned(),
            "the gradient scaler did not skip this update",
        ),
        _ if op.is_backward => (format!("{} makes a NaN", called(op)), "its gradient becomes NaN"),
        _ => (format!("{} makes a NaN", called(op)), "none of its inputs has one"),
    }
}

/// What the first op of a chain does.
fn begins_inf(op: &FlawedOp) -> String {
    let inf = if op.result.statistics.positive_infs > 0 { "inf" } else { "-inf" };
    match op.inf {
        Cause::Computed | Cause::Scaled => {
            let (element_type, _shape) = op.result.tensor.split_once('[').unwrap_or_default();
            format!("overflows {element_type} to {inf}")
        }
        Cause::AtZero => format!("gives {inf} at zero"),
        Cause::Constant => format!("is given {inf}"),
        _ => format!("is the first seen with {inf}"),
    }
}

fn chain(origin: &NanOrigin, finding: &Finding) -> String {
    let at = |op: &FlawedOp| {
        let mut link = called(op);
        if let Some(place) = op.place() {
            link += &format!(" at {}", finding.near(place));
        }
        if let Some(step) = op.step
            && op.step != origin.op.step
        {
            link += &format!(" in step {step}");
        }
        link
    };
    let mut links: Vec<_> = origin.chain.iter().map(at).collect();
    links[0] += &format!(" {}", begins_inf(&origin.chain[0]));
    if let left_out @ 1.. = origin.chain_length - links.len() as u64 {
        links.insert(1, text::plural(left_out, "more op"));
    }
    format!("{} → {} gives NaN", links.join(" → "), at(&origin.op))
}

/// The hint and the suggestion.
fn help(origin: &NanOrigin, finding: &Finding) -> (&'static str, String) {
    let op = &origin.op;
    let (hint, suggestion) = match (op.nan, origin.chain.first()) {
        (Cause::Data | Cause::Constant, _) => (
            "clean the data",
            "drop or fill in such values where they are loaded; no op computed this one",
        ),
        (Cause::Earlier, _) => ("watch from the start", "run it from its start with `--watch nan`"),
        (Cause::Unseen, _) => (
            "look further back",
            "look at the other ranks, and at any compiled region, extension or complex tensor \
             before this",
        ),
        (Cause::Applied, _) => {
            ("step through the scaler", finding.framework().idioms().skip_overflowed_update)
        }
        (cause, Some(root)) if cause.is_computed() => return help_with_infinity(op, root, finding),
        (Cause::AtZero, _) => {
            ("avoid the zero", "keep the argument away from zero, by a small epsilon or a clamp")
        }
        _ if ops::needs_positive_input(&op.name)
            && op.inputs.first().is_some_and(|input| input.statistics.minimum < 0.0) =>
        {
            ("keep it positive", "its argument is negative: clamp it, or mend what makes it so")
        }
        _ => (
            "check its inputs",
            "keep its inputs where the op is defined; `--break nan` stops there and shows them",
        ),
    };
    (hint, suggestion.to_owned())
}

/// The same for a NaN that `op` has computed from an infinity, which began at `root`.
fn help_with_infinity(op: &FlawedOp, root: &FlawedOp, finding: &Finding) -> (&'static str, String) {
    let there = root.place().map(|place| finding.near(place)).unwrap_or_default();
    match root.inf {
        Cause::Computed => (
            "prevent the overflow",
            format!(
                "keep the result at {there} in range: scale it down, use a form that does not \
                 overflow, or compute it in a wider type"
            ),
        ),
        Cause::AtZero => (
            "avoid the zero",
            format!("keep the argument at {there} away from zero, by a small epsilon or a clamp"),
        ),
        _ if ops::takes_softmax(&op.name) => (
            "unmask one position",
            "a row that is -inf throughout has no softmax: leave each row one position, or mask \
             with a large finite number"
                .to_owned(),
        ),
        _ => (
            "mask with a finite number",
            format!(
                "inf - inf and 0 * inf are NaN: select with `{}`, or use a large finite number",
                finding.framework().idioms().select
            ),
        ),
    }
}
