//! Navigation from a box of a graph to related boxes.

use std::collections::HashSet;

use dltop_explore::{Cut, Kind, StepView, compare};

use super::detail;
use crate::screen::keys::Command;
use crate::screen::model::Model;
use crate::screen::screens::{Outcome, Target};

const MAX_MATCHES: usize = 500;

/// Navigates from one call.
pub fn from_call(command: Command, step: &StepView, op: usize) -> Outcome {
    let call = &step.trace.ops[op];
    let target = |op: usize| Target::Op(step.trace.ops[op].id);
    let among = |title, ops: Vec<usize>, otherwise| {
        let mut seen = HashSet::new();
        let ops = ops.into_iter().filter(|&op| seen.insert(op));
        Outcome::among(
            title,
            ops.map(|op| (detail::name(step, op), Some(target(op)))).collect(),
            otherwise,
        )
    };
    match command {
        Command::Producer => {
            let producers = call.inputs.iter().filter_map(|input| input.from).collect();
            among("Producers", producers, "no op of this step or the last made its inputs")
        }
        Command::Consumer => {
            among("Consumers", step.readers(op).into(), "no op of this step reads it")
        }
        Command::Counterpart => among(
            "Its backward ops",
            step.counterparts(op).into(),
            "it has no forward or backward op in this step",
        ),
        Command::Original => {
            let otherwise = if call.repeats() {
                "it was first computed over a step ago"
            } else {
                "it is no repeat; w says why"
            };
            Outcome::go(step.original(op).map(target), otherwise)
        }
        Command::Why => {
            let reasons = compare::why_not_a_repeat(&step.trace, op).into_iter();
            let title = format!("Is this {} a repeat, or why not?", call.short_name());
            Outcome::Choose(
                title,
                reasons.map(|reason| (reason.text, reason.op.map(target))).collect(),
            )
        }
        _ => Outcome::Ignored,
    }
}

/// Navigates from the box at position `at` of `cut`, which holds several call sites.
pub fn from_group(command: Command, step: &StepView, cut: &Cut, at: usize) -> Outcome {
    let among = |title, others: Vec<usize>| {
        let nodes = others.into_iter().filter_map(|other| cut.items[other].node());
        let choice = |node: usize| {
            let node = &step.graph.nodes[node];
            (node.title.clone(), Some(Target::Node(node.key)))
        };
        Outcome::among(title, nodes.map(choice).collect(), "no wire leads there from this box")
    };
    let edges = cut.edges.iter();
    match command {
        Command::Producer => {
            among("Producers", edges.filter(|edge| edge.1 == at).map(|edge| edge.0).collect())
        }
        Command::Consumer => {
            among("Consumers", edges.filter(|edge| edge.0 == at).map(|edge| edge.1).collect())
        }
        Command::Counterpart | Command::Original | Command::Why => {
            Outcome::Say("that is for one op: go into this box first".to_owned())
        }
        _ => Outcome::Ignored,
    }
}

/// Finds the boxes whose names match the filter, and the call sites whose modules or shapes do.
pub fn search(step: &StepView, model: &Model) -> Outcome {
    let normalise = |text: &str| text.replace(' ', "").to_lowercase();
    let wanted = normalise(&model.filter);
    let choice = |node: &dltop_explore::Node| {
        let mut calls = node.calls.iter().map(|&op| (op, &step.trace.ops[op]));
        let Some((op, call)) = calls.find(|(_, call)| {
            let tensors = call
                .inputs
                .iter()
                .map(|input| &input.tensor)
                .chain(call.outputs.iter().map(|(tensor, _)| tensor));
            let mut texts =
                tensors.map(|tensor| &tensor.text).chain([&call.full_name]).chain(&call.module);
            texts.any(|text| normalise(text).contains(&wanted))
        }) else {
            let is_match = node.kind != Kind::Site && normalise(&node.title).contains(&wanted);
            return is_match.then(|| (format!("▸ {}", node.title), Some(Target::Node(node.key))));
        };
        let result = call.outputs.first().map_or("", |(tensor, _)| &tensor.text);
        let label = format!(
            "{} ×{}  {result}  {}",
            detail::name(step, op),
            node.times,
            call.module.as_deref().unwrap_or_default()
        );
        Some((label, Some(Target::Op(call.id))))
    };
    let choices = step.graph.nodes.iter().skip(1).filter_map(choice).take(MAX_MATCHES).collect();
    Outcome::among("Matches", choices, "no op, module or shape matches")
}
