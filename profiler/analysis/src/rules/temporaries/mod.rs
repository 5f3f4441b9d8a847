//! The rule `temporaries`: elementwise chains whose large intermediates are read once.

mod forms;

use std::collections::{BTreeMap, BTreeSet};

use dltop_trace::{Location, NameId, OpFlags, Phase};
use foldhash::HashSet;

use super::judge::Judge;
use super::tally::{self, Cause, Cost, Line, part_of};
use super::{Detector, Page};
use crate::definitions::Definitions;
use crate::graph::{Edge, Fate, Graph, Node, SiteKey};
use crate::{Advice, Finding, Rule, text};
use forms::{LERP, fused_form, named_function, works_in_place};

pub(super) const PAGE: Page = Page {
    name: "temporaries",
    about: "A chain of elementwise ops makes large results that are read once.",
    fires: "An elementwise op's result, of 32 KiB or more, is read by one other elementwise op and \
            then dropped, and a chain has 256 KiB of such results. An in-place or a fused form \
            would do without them.",
    quiet: "Values that autograd saved or that checkpointing recomputes. Small tensors. Results \
            that are read twice or kept. An op that could not work in place in every call. The \
            framework's own code, such as its optimisers.",
    saving: "An estimate: three quarters of the measured time of an op that a fused form takes in, \
             and a quarter of that of an op which can work in place.",
    before: "mean.copy_(0.9 * mean + 0.1 * weight)",
    after: "mean.lerp_(weight, 0.1)",
};

const LEAST_BYTES: u64 = 32 << 10;
const LEAST_CHAIN_BYTES: u64 = 256 << 10;
/// The part of an op's time that is saved by fusing it, and by doing it in place.
const FUSING_SAVES: f64 = 0.75;
const IN_PLACE_SAVES: f64 = 0.25;
const MAX_SITES: usize = 1 << 17;
/// About how fast a result is written out and read back, which fusion has spared.
const BYTES_PER_NS: u64 = 8;

/// How to do without a temporary.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Form {
    /// One op does the work of the temporary's and its reader's.
    Fused(&'static str),
    /// Its reader, which has this name, can write into it.
    InPlace(String),
}

struct Temporary {
    position: usize,
    reader: usize,
}

/// An op as it stands in the source. Advice changes it for all its callers.
type Expression = (Location, NameId);

#[derive(Default)]
struct Detail {
    forms: BTreeSet<Form>,
    largest_bytes: u64,
    /// The ops that are to work in place.
    in_place: HashSet<Expression>,
}

#[derive(Default)]
pub(super) struct Temporaries {
    causes: BTreeMap<Line, Cause<Detail>>,
    /// Checkpointing runs these without gradients first, which hides what autograd saves.
    recomputed: HashSet<Line>,
    /// The elementwise ops that have had a call with no input to spare for their result.
    needs_new_memory: HashSet<Expression>,
    /// The sites of those calls, which need no second look.
    unfit_sites: HashSet<SiteKey>,
}

impl Detector for Temporaries {
    /// Only the next step shows which results are state that it reads.
    fn can_judge(&self, graph: &Graph) -> bool {
        graph.precedes_a_step || !graph.stretch.is_step()
    }

    fn note_callers(&mut self, graph: &Graph, definitions: &Definitions) {
        let ran_backward = graph.nodes.iter().any(|node| node.fate.contains(Fate::DIFFERENTIATED));
        for node in graph.nodes.iter().filter(|node| node.phase != Phase::Backward) {
            if let Some(site) = node.site().filter(|_| node.flags.contains(OpFlags::ELEMENTWISE))
                && self.unfit_sites.len() < MAX_SITES
                && !self.unfit_sites.contains(&site)
                && !can_work_in_place(graph, node, ran_backward, definitions)
            {
                self.unfit_sites.insert(site);
                self.needs_new_memory.extend(expression(node, definitions));
            }
        }
    }

    fn review(&mut self, graph: &Graph, definitions: &Definitions) {
        self.note_callers(graph, definitions);
        let recomputed = graph.nodes.iter().filter(|node| node.flags.contains(OpFlags::DELIBERATE));
        self.recomputed.extend(recomputed.filter_map(|node| Line::of(node.stack, definitions)));

        let ran_backward = graph.nodes.iter().any(|node| node.fate.contains(Fate::DIFFERENTIATED));
        // Each chain goes by its last op.
        let (mut ends, mut chains) = (BTreeMap::new(), BTreeMap::<usize, Vec<Temporary>>::new());
        for position in (0..graph.nodes.len()).rev() {
            let Some(reader) = sole_reader(graph, position, ran_backward, definitions) else {
                continue;
            };
            let end = ends.get(&reader).copied().unwrap_or(reader);
            ends.insert(position, end);
            chains.entry(end).or_default().push(Temporary { position, reader });
        }
        for (end, chain) in chains {
            let bytes = chain
                .iter()
                .fold(0, |sum, each| graph.nodes[each.position].bytes().saturating_add(sum));
            let line = Line::of(graph.nodes[end].stack, definitions)
                .filter(|_| bytes >= LEAST_CHAIN_BYTES);
            if let Some(cause) = line.and_then(|line| tally::entry(&mut self.causes, line)) {
                count(cause, graph, &chain, &self.needs_new_memory, definitions);
            }
        }
    }

    fn findings(&self, judge: &mut Judge<'_>) -> Vec<Finding> {
        judge.require_steps(Rule::Temporaries, 1);
        // A call that cannot work in place may have come after the others were counted.
        let causes = self.causes.iter().filter(|(line, cause)| {
            !self.recomputed.contains(line)
                && cause.detail.in_place.is_disjoint(&self.needs_new_memory)
        });
        causes.filter_map(|(_, cause)| finding(cause, judge)).collect()
    }
}

fn expression(node: &Node, definitions: &Definitions) -> Option<Expression> {
    Some((definitions.own_location(node.stack)?, node.name))
}

/// Whether this call of an op could write its result into an input that nothing else reads.
fn can_work_in_place(
    graph: &Graph,
    node: &Node,
    ran_backward: bool,
    definitions: &Definitions,
) -> bool {
    let is_spare = |edge: &Edge| {
        let Some(from) = edge.from else { return false };
        let maker = &graph.nodes[from];
        graph.readers(from).len() == 1
            && !maker.fate.intersects(Fate::USED_ELSEWHERE)
            && (edge.tensor.elements, edge.tensor.bytes) == (node.elements(), node.bytes())
            && works_in_place(node, definitions.op(node.name), from)
    };
    (ran_backward || !node.needs_gradient() || !graph.precedes_a_step)
        && node.inputs.iter().any(is_spare)
}

/// The elementwise op that alone reads the whole of a large elementwise result.
fn sole_reader(
    graph: &Graph,
    position: usize,
    ran_backward: bool,
    definitions: &Definitions,
) -> Option<usize> {
    let is_link = |node: &Node| {
        node.flags.contains(OpFlags::ELEMENTWISE)
            && !node.flags.intersects(OpFlags::CACHE_HIT | OpFlags::OPAQUE)
            && node.phase != Phase::Backward
            && !definitions.is_inside_framework(node.stack)
    };
    let node = &graph.nodes[position];
    let mut readers = graph.readers(position);
    if node.bytes() < LEAST_BYTES || readers.len() != 1 || node.writes() || node.outlives() {
        return None;
    }
    let (position, edge) = readers.next()?;
    let reader = &graph.nodes[position];
    // Only a backward pass that ran shows that autograd saved nothing of it.
    let may_be_saved = reader.needs_gradient() && !ran_backward;
    let is_whole = edge.tensor.elements == node.elements()
        && (reader.elements(), reader.bytes()) == (node.elements(), node.bytes());
    (is_whole && !edge.is_written() && is_link(node) && is_link(reader) && !may_be_saved)
        .then_some(position)
}

fn count(
    cause: &mut Cause<Detail>,
    graph: &Graph,
    chain: &[Temporary],
    needs_new_memory: &HashSet<Expression>,
    definitions: &Definitions,
) {
    let whole = named_function(graph, chain, definitions);
    // A reader can be fused with one of its inputs, and can write into one.
    let (mut fused, mut in_place) = (HashSet::default(), HashSet::default());
    for &Temporary { position, reader: at } in chain {
        let (node, reader) = (&graph.nodes[position], &graph.nodes[at]);
        let name = definitions.op(reader.name);
        let is_fit =
            || expression(reader, definitions).is_none_or(|it| !needs_new_memory.contains(&it));
        let is_bound_by_arithmetic = ["tanh", "sigmoid", "exp", "log", "sin", "cos", "erf"]
            .contains(&definitions.op(node.name));
        let (form, cost) = match whole.or_else(|| fused_form(graph, node, reader, definitions)) {
            _ if node.flags.contains(OpFlags::FUSED) => {
                (None, Cost::absorbed(node.bytes() / BYTES_PER_NS, node.bytes()))
            }
            Some(form)
                if whole.is_some()
                    || form == LERP
                    || !fused.contains(&position) && fused.insert(at) =>
            {
                (
                    Some(Form::Fused(form)),
                    Cost::paid(
                        part_of(
                            node.duration_ns,
                            if is_bound_by_arithmetic { IN_PLACE_SAVES } else { FUSING_SAVES },
                        ),
                        node.bytes(),
                    ),
                )
            }
            _ if works_in_place(reader, name, position) && is_fit() && in_place.insert(at) => (
                Some(Form::InPlace(name.to_owned())),
                Cost::paid(part_of(reader.duration_ns, IN_PLACE_SAVES), node.bytes()),
            ),
            _ => continue,
        };
        cause.charge(graph, node, cost);
        if matches!(form, Some(Form::InPlace(_))) {
            cause.detail.in_place.extend(expression(reader, definitions));
        }
        cause.detail.forms.extend(form);
        cause.detail.largest_bytes = cause.detail.largest_bytes.max(node.bytes());
    }
}

fn finding(cause: &Cause<Detail>, judge: &mut Judge<'_>) -> Option<Finding> {
    let finding = judge.finding(Rule::Temporaries, cause)?;
    let Detail { forms, largest_bytes, .. } = &cause.detail;
    let (mut fused, mut in_place) = (Vec::new(), Vec::new());
    for form in forms {
        match form {
            Form::Fused(form) => fused.push((*form).to_owned()),
            Form::InPlace(op) => in_place.push(format!("`{op}_`")),
        }
    }
    let in_place =
        (!in_place.is_empty()).then(|| format!("{} on each new result", in_place.join(", ")));
    let names: Vec<_> = fused.into_iter().chain(in_place).collect();
    let suggestion = match judge.is_runtime() {
        true if finding.is_absorbed() => "nothing, while fusion is on: it runs the chain as one pass".to_owned(),
        true => "turn fusion on (`fusion` in DLTOP_OPTIMIZE), which runs the chain as one pass, or work in place".to_owned(),
        false => format!("use {}", names.join("; and ")),
    };
    let (count, size) = (finding.redundant_ops.ceil(), text::bytes(*largest_bytes as f64));
    let advice = Advice {
        title: format!(
            "elementwise ops make {} per {} that {} read once",
            text::counted(count, "large result"),
            finding.period,
            if count == 1.0 { "is" } else { "are" }
        ),
        label: format!("makes up to {size} for the next op alone"),
        suggestion,
        hint: match names.first().filter(|_| !judge.is_runtime()) {
            Some(first) => format!("use {}", first.split('`').nth(1).unwrap_or_default()),
            None => "fuse the chain".to_owned(),
        },
        notes: vec![
            (
                "evidence",
                format!(
                    "each had one reader and was then freed, in {}; the time is an estimate",
                    text::plural(cause.steps.count, finding.period)
                ),
            ),
            (
                "assumes",
                "these ops will not need gradients that they did not need in this run".to_owned(),
            ),
        ],
        absorber: "fusion",
        ..Advice::default()
    };
    Some(Finding { advice, ..finding })
}
