//! The rule `prefix-recompute`: decoding that sends the whole prefix through a causal model again.

use std::collections::BTreeMap;

use dltop_frameworks::ops::{self, Mixer};
use dltop_trace::{Fact, Growth, Phase, StackId};
use serde::Serialize;

use super::sequences::{has_positions, saved_ns};
use super::tally::{self, Cause, Cost, fraction_of};
use super::{Detector, FindingBuilder, Page, Rule, Spec};
use crate::definitions::Definitions;
use crate::finding::Details;
use crate::graph::{Graph, Node};
use crate::nesting::Level;
use crate::{Advice, Finding, Remedy, text};

const RULE: Rule = Rule(&Spec::new(PAGE));

const PAGE: Page = Page {
    name: "prefix-recompute",
    about: "Decoding sends the whole prefix through a causal model again.",
    needs: "Five tokens, on PyTorch",
    fires: "A model with attention, a recurrent layer or a convolution gets a longer sequence on \
            each pass, and gives the same numbers as before at the old positions. The probe \
            compares the position that was last, in every product's result.",
    quiet: "Attention that looks both ways, so that old positions change. A window of fixed length, \
            and a buffer of fixed length that is filled. Decoding that has a cache.",
    saving: "The old positions' part of the ops' measured time, less what reading the weights and \
             making the calls would still cost. The saving grows with the length.",
    before: "for _ in range(n):\n    logits = model(tokens)\n    tokens = append(tokens, logits)",
    after: "for _ in range(n):\n    logits, cache = model(new_token, cache)\n    new_token = pick(logits)",
};

/// The passes whose old positions must have been the same.
const MIN_PASSES: u64 = 3;

#[derive(Clone, Default)]
struct State {
    /// The passes that kept their prefix, and those that did not. A new prompt does not.
    kept: u64,
    changed: u64,
    mixer: Option<Mixer>,
    max_length: u64,
    the_loop: Option<Level>,
}

/// The ops that one longer sequence goes through.
struct Pass {
    /// The stack of the first.
    entry: StackId,
    growth: Growth,
    nodes: Vec<usize>,
    mixer: Option<Mixer>,
    keeps_prefix: Option<bool>,
}

#[derive(Clone, Default)]
pub(super) struct PrefixRecomputes {
    /// By the stack at which the sequence enters the model.
    causes: BTreeMap<StackId, Cause<State>>,
}

impl Detector for PrefixRecomputes {
    const RULES: &[Rule] = &[RULE];
    type Shared = ();

    fn check(&mut self, graph: &Graph, definitions: &Definitions) {
        for pass in passes(graph, definitions).into_iter().filter(|pass| pass.mixer.is_some()) {
            let Some(cause) = tally::entry(&mut self.causes, pass.entry) else { continue };
            let Growth { old_length, length, .. } = pass.growth;
            let state = &mut cause.state;
            state.kept += u64::from(pass.keeps_prefix == Some(true));
            if pass.keeps_prefix == Some(false) {
                state.changed += 1;
                continue;
            }
            state.mixer = state.mixer.max(pass.mixer);
            state.max_length = state.max_length.max(length);
            state.the_loop = decoding_loop(graph, &pass, definitions);
            let old = old_length as f64 / length as f64;
            for node in pass.nodes.iter().map(|&position| &graph.nodes[position]) {
                let saved_ns = saved_ns(node, node.duration_ns, 1.0 - old, definitions);
                cause.charge(graph, node, Cost::paid(saved_ns, fraction_of(node.bytes(), old)));
            }
        }
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        if !builder.require_content(RULE) {
            return Vec::new();
        }
        let finding = |cause: &Cause<State>| {
            let State { kept, changed, mixer, max_length, the_loop } = cause.state;
            if kept < MIN_PASSES || changed * 4 > kept {
                return None;
            }
            let details = Recomputed { mixer: mixer?, max_length, compared_passes: kept };
            Some(Finding {
                remedy: Remedy::CachePrefix,
                the_loop: builder.loop_place(the_loop),
                ..builder.finding_at_calls(RULE, cause, details)?
            })
        };
        self.causes.values().filter_map(finding).collect()
    }
}

fn growth_of(node: &Node) -> Option<Growth> {
    node.facts().iter().find_map(|fact| if let Fact::Growth(it) = fact { Some(*it) } else { None })
}

/// Follows each sequence that has grown, from the first product that it meets.
fn passes(graph: &Graph, definitions: &Definitions) -> Vec<Pass> {
    let mut passes: Vec<Pass> = Vec::new();
    let Some(first) = graph.nodes.iter().position(|node| growth_of(node).is_some()) else {
        return passes;
    };
    let mut pass_of: Vec<Option<usize>> = vec![None; graph.nodes.len()];
    for (position, node) in graph.nodes.iter().enumerate().skip(first) {
        let (growth, name) = (growth_of(node), definitions.op(node.name));
        if node.phase != Phase::Forward || growth.is_none() && ops::applies_weights(name) {
            continue;
        }
        // A sequence that is fed back whole is longer by then, and so begins another pass.
        let followed = node.inputs.iter().filter_map(|edge| {
            let pass = pass_of[edge.from?]?;
            let length = passes[pass].growth.length;
            (has_positions(&edge.tensor, length)
                && growth.is_none_or(|own| own.length.is_multiple_of(length)))
            .then_some(pass)
        });
        let index = match (followed.min(), growth.zip(node.stack)) {
            (Some(index), _) => index,
            (None, Some((growth, entry))) => {
                passes.push(Pass { entry, growth, nodes: vec![], mixer: None, keeps_prefix: None });
                passes.len() - 1
            }
            (None, None) => continue,
        };
        pass_of[position] = Some(index);
        let pass = &mut passes[index];
        pass.nodes.push(position);
        let mixer = mixer(node, name, pass.growth.length);
        pass.mixer = pass.mixer.max(mixer);
        let mut keeps_prefix = growth.and_then(|it| it.keeps_prefix);
        // In half precision a small change looks like rounding.
        if ops::attends_to_all(name, node.inputs.len(), &node.scalars) {
            keeps_prefix = Some(false);
        }
        if pass.keeps_prefix != Some(false) && pass.mixer.is_some() {
            pass.keeps_prefix = keeps_prefix.or(pass.keeps_prefix);
        }
    }
    passes
}

/// How a node joins positions, if it does. A batch that grows has attention too, but along another axis.
fn mixer(node: &Node, name: &str, length: u64) -> Option<Mixer> {
    let shape = &node.outputs.first()?.0.shape;
    let from_the_end = |axis: usize| shape.iter().nth_back(axis) == Some(&length);
    match ops::mixer(name)? {
        Mixer::Attention if ops::is_attention_kernel(name) => from_the_end(1),
        Mixer::Attention if name.contains("softmax") => from_the_end(0) && from_the_end(1),
        Mixer::Convolution => from_the_end(0) || shape.len() > 3 && shape[2..].contains(&length),
        _ => true,
    }
    .then(|| ops::mixer(name))?
}

/// The innermost loop around all of a pass.
fn decoding_loop(graph: &Graph, pass: &Pass, definitions: &Definitions) -> Option<Level> {
    let entries = |position: &usize| &graph.nodes[*position].entries;
    let level = crate::nesting::innermost_shared(
        entries(pass.nodes.first()?),
        entries(pass.nodes.last()?),
    )?;
    let levels = definitions.levels(pass.entry);
    levels.get(..=level)?.iter().rfind(|it| it.owner != dltop_trace::Owner::Framework).copied()
}

#[derive(Clone, Debug, Serialize)]
struct Recomputed {
    mixer: Mixer,
    max_length: u64,
    compared_passes: u64,
}

impl Details for Recomputed {
    fn advice(&self, finding: &Finding) -> Advice {
        let the_loop = finding.loop_name();
        let in_transformers = finding.site().place.file.contains("/transformers/");
        let (hint, suggestion) = match self.mixer {
            Mixer::Attention if in_transformers => (
                "turn the cache on",
                "pass `use_cache=True` to `generate`; a model's config may have turned it off, as \
                 gradient checkpointing in training mode does"
                    .to_owned(),
            ),
            Mixer::Attention => (
                "cache keys and values",
                format!(
                    "keep each layer's keys and values across {the_loop}, and pass only the new \
                     tokens; with `transformers`, pass `past_key_values` back in"
                ),
            ),
            Mixer::Recurrence => (
                "carry the state",
                format!("keep the hidden state across {the_loop}, and pass only the new items"),
            ),
            Mixer::Convolution => (
                "keep each layer's latest inputs",
                format!(
                    "keep the inputs that each convolution can still reach across {the_loop}, and \
                     compute only the new position"
                ),
            ),
        };
        let evidence = format!(
            "in {}, every product gave the same numbers as before at the position that had been \
             last, within rounding",
            text::plural(self.compared_passes, "comparison"),
        );
        Advice::new(
            "each pass computes all the earlier positions again",
            format!("the sequence has grown to {} positions", self.max_length),
        )
        .help(hint, suggestion)
        .mark(finding.the_loop(), "each pass adds to the sequence")
        .note("evidence", evidence)
    }
}
