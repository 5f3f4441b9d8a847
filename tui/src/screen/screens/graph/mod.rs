//! The Graph screen: a step's dataflow, and beside or beneath it the selected box in full.

mod detail;
mod layout;
mod paint;
mod walk;

use std::collections::HashMap;

use dltop_analysis::Finding;
use dltop_explore::{Cut, Item, Kind, Mark, ROOT, StepView};
use dltop_trace::{Capabilities, OpId};
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;

use super::{Outcome, Screen, Target};
use crate::screen::canvas::Canvas;
use crate::screen::keys::Command;
use crate::screen::model::Model;
use crate::screen::theme;
use layout::Drawing;

/// From this width on, the selected box is described beside the graph.
const WIDE: u16 = 110;
const MAX_HISTORY: usize = 256;

#[derive(Default)]
pub struct Graph {
    location: Location,
    /// The navigation history, as in a browser.
    back_history: Vec<Location>,
    forward_history: Vec<Location>,
    /// The boxes that the user has folded or unfolded, by their keys.
    unfolded: HashMap<u64, bool>,
    /// The op or node to scroll to in the next frame.
    to_reveal: Option<RevealTarget>,
    scroll: (i32, i32),
    /// The boxes, their layout and the selected box, as they were last drawn.
    cut: Cut,
    drawing: Drawing,
    selected: usize,
}

/// A location in the graph. It names nodes by key, so it is valid in any step.
#[derive(Clone, Default)]
struct Location {
    /// The box that the user has entered.
    inside: Option<u64>,
    /// The finding whose ops alone are shown.
    finding: Option<Box<Finding>>,
    node: Option<u64>,
    /// The position of the selected box, if that box is not a node.
    position: Option<usize>,
    op: Option<OpId>,
}

#[derive(Clone, Copy)]
enum RevealTarget {
    Op(OpId),
    Node(u64),
}

impl Graph {
    pub fn show_finding(&mut self, finding: Box<Finding>) {
        self.remember();
        self.location = Location { finding: Some(finding), ..Location::default() };
    }

    pub fn show_op(&mut self, op: OpId) {
        self.to_reveal = Some(RevealTarget::Op(op));
    }

    pub fn show_node(&mut self, key: u64) {
        self.remember();
        self.to_reveal = Some(RevealTarget::Node(key));
    }

    /// Adds the current location to the history.
    pub fn remember(&mut self) {
        self.back_history.drain(..self.back_history.len().saturating_sub(MAX_HISTORY));
        self.back_history.push(self.location.clone());
        self.forward_history.clear();
    }

    fn inside(&self, step: &StepView) -> usize {
        let node = self.location.inside.and_then(|key| step.graph.find(key));
        // In another step, a function may be a single site, with nothing to go into.
        node.filter(|&node| !step.graph.nodes[node].children.is_empty()).unwrap_or(ROOT)
    }

    fn cut(&self, step: &StepView, model: &Model) -> Cut {
        let graph = &step.graph;
        if let Some(finding) = &self.location.finding {
            // A replay may stand at a step before that in which it was found.
            let so_far = model.process();
            let whole = so_far.and_then(|process| model.view.in_the_run(process.stream));
            let own = so_far.into_iter().chain(whole).flat_map(|process| &process.findings);
            let ops: std::collections::BTreeSet<_> =
                own.filter(|own| own.is_like(finding)).flat_map(|own| step.ops_of(own)).collect();
            return graph.cut_around(&step.trace, &Vec::from_iter(ops));
        }
        let unfolded_by_default = graph.worth_unfolding(self.inside(step));
        let is_unfolded = |node: usize| {
            self.unfolded
                .get(&graph.nodes[node].key)
                .copied()
                .unwrap_or(unfolded_by_default.contains(&node))
        };
        graph.cut(&step.trace, self.inside(step), is_unfolded)
    }

    /// Selects an op or a node, first moving to a view in which it is visible.
    fn reveal(&mut self, target: RevealTarget, step: &StepView, model: &Model) -> Option<()> {
        let (graph, trace) = (&step.graph, &step.trace);
        let node = match target {
            RevealTarget::Node(key) => graph.find(key)?,
            // A view has no box, so the op that follows it stands in.
            RevealTarget::Op(op) => {
                let at = trace.position(op)?;
                (at..trace.ops.len()).chain((0..at).rev()).find_map(|op| graph.site_of(op))?
            }
        };
        if !self.cut(step, model).items.contains(&Item::Node(node)) {
            let parent = graph.nodes[node].parent;
            self.location =
                Location { inside: Some(graph.nodes[parent].key), ..Location::default() };
            self.unfolded.insert(graph.nodes[node].key, false);
        }
        self.location.node = Some(graph.nodes[node].key);
        self.location.op = if let RevealTarget::Op(op) = target { Some(op) } else { None };
        Some(())
    }

    /// The selected node, and if that is a site, its selected call.
    fn selection(&self, step: &StepView) -> (Option<usize>, Option<usize>) {
        let node = self.cut.items.get(self.selected).and_then(|item| item.node());
        let Some(calls) = node.and_then(|node| step.graph.nodes.get(node)).map(|node| &node.calls)
        else {
            return (None, None);
        };
        let is_here = |op: &usize| calls.contains(op) || step.trace.ops[*op].is_view();
        let chosen = self.location.op.and_then(|op| step.trace.position(op)).filter(is_here);
        let marked =
            calls.iter().find(|&&op| step.marks[op].is_some_and(|mark| mark != Mark::Fused));
        if calls.is_empty() {
            return (node, None);
        }
        (node, chosen.or(marked.or(calls.first()).copied()))
    }

    fn select(&mut self, position: usize, step: &StepView) {
        let node = self.cut.items.get(position).and_then(|item| item.node());
        self.location.node = node.map(|node| step.graph.nodes[node].key);
        self.location.position = Some(position);
        self.location.op = None;
    }

    fn title(&self, step: &StepView, interval: String) -> String {
        if let Some(finding) = &self.location.finding {
            return format!(
                "{interval} › {} at {}, and what bounds it",
                finding.rule.name(),
                finding.site().place
            );
        }
        let around = step.graph.ancestry(self.inside(step)).filter(|&node| node != ROOT);
        let mut names: Vec<_> = around.map(|node| &*step.graph.nodes[node].title).collect();
        if names.len() > 3 {
            names.splice(2..names.len() - 1, ["…"]);
        }
        names.into_iter().rev().fold(interval, |title, name| title + " › " + name)
    }
}

impl Screen for Graph {
    fn draw(&mut self, canvas: &mut Canvas<'_>, area: Rect, model: &mut Model) {
        let (interval, step) = match model.step() {
            Ok(step) => step,
            Err(why) => {
                let inner = canvas.panel(theme::panel("Graph"), area);
                return canvas.message(&why, inner);
            }
        };
        if let Some(target) = self.to_reveal.take() {
            self.reveal(target, step, model);
        }
        self.cut = self.cut(step, model);
        let [graph_area, detail] = match area.width {
            _ if self.cut.items.is_empty() => [area, Rect::default()],
            WIDE.. => Layout::horizontal([Fill(1), Length((area.width / 3).min(64))]).areas(area),
            _ => Layout::vertical([Fill(1), Length(area.height * 3 / 10)]).areas(area),
        };
        let key = |(mark, _): (Mark, _)| {
            [
                format!(" {}", theme::mark(mark).0).fg(theme::mark(mark).1),
                format!(" {} ", mark.name()).into(),
            ]
        };
        let legend = match step.trace.capabilities.contains(Capabilities::IDENTITY) {
            true => step.graph.nodes[ROOT].marks().flat_map(key).collect(),
            false => Line::from(
                " this trace does not say which op made a tensor, so there are no edges ",
            ),
        };
        let panel =
            theme::panel(self.title(step, model.name_of(&interval))).title_bottom(legend.not_dim());
        let inner = canvas.panel(panel, graph_area);
        if self.cut.items.is_empty() {
            let why = if self.location.finding.is_some() {
                "This finding has no op in this step. Esc shows the whole."
            } else {
                "Only views ran here."
            };
            return canvas.message(why, inner);
        }

        // If the selected node has no box here, select a box inside it or the box around it.
        let (items, graph) = (&self.cut.items, &step.graph);
        let position = |node| items.iter().position(|item| item.node() == Some(node));
        let within = |node| {
            items.iter().position(|item| {
                item.node().is_some_and(|it| graph.ancestry(it).any(|it| it == node))
            })
        };
        let first = items.iter().position(|item| matches!(item, Item::Node(_))).unwrap_or(0);
        self.selected = match self.location.node.map(|key| graph.find(key)) {
            Some(node) => node
                .and_then(|node| within(node).or_else(|| graph.ancestry(node).find_map(position)))
                .unwrap_or(first),
            None => self.location.position.filter(|&at| at < items.len()).unwrap_or(first),
        };
        self.drawing = paint::draw(canvas, inner, step, &self.cut, self.selected, &mut self.scroll);
        if self.scroll.1 + i32::from(inner.height) < self.drawing.height {
            let corner = Rect::new(graph_area.right() - 9, graph_area.bottom() - 1, 8, 1);
            canvas.line(" ↓ more ".not_dim(), corner);
        }
        let place = self.selection(step).0.and_then(|node| step.graph.nodes[node].place.clone());
        if let Some(place) = &place {
            model.listings.of(place);
        }
        if let Ok((_, step)) = model.step() {
            detail::draw(canvas, detail, step, self.selection(step), model);
        }
    }

    fn act(&mut self, command: Command, model: &mut Model) -> Outcome {
        let Ok((_, step)) = model.step() else { return Outcome::Ignored };
        // The step can change without a redraw, as it does while the terminal is too small.
        if self.cut.items.iter().any(|item| item.node() >= Some(step.graph.nodes.len())) {
            return Outcome::Done;
        }
        let (nodes, (node, op)) = (&step.graph.nodes, self.selection(step));
        let command = if command == Command::Row(self.selected) { Command::Open } else { command };
        match (command, node.map(|node| &nodes[node]), op) {
            (Command::Filtered, ..) => {
                let outcome = walk::search(step, model);
                model.filter.clear();
                return outcome;
            }
            (Command::HistoryBack | Command::HistoryForward, ..) => {
                let (from, to) = match command {
                    Command::HistoryBack => (&mut self.back_history, &mut self.forward_history),
                    _ => (&mut self.forward_history, &mut self.back_history),
                };
                let Some(location) = from.pop() else {
                    return Outcome::Say("there is nowhere to go".to_owned());
                };
                to.push(std::mem::replace(&mut self.location, location));
            }
            (Command::Back, ..) if self.location.finding.is_some() => {
                self.remember();
                self.location.finding = None;
            }
            (Command::Back, ..) if self.inside(step) != ROOT => {
                let left = &nodes[self.inside(step)];
                self.remember();
                self.location = Location {
                    inside: Some(nodes[left.parent].key),
                    node: Some(left.key),
                    ..Location::default()
                };
            }
            (Command::Open, Some(node), _) if node.kind == Kind::Site => {
                return Outcome::go(node.place.clone().map(Target::Line), "this op has no line");
            }
            (Command::Open, Some(node), _) => {
                self.remember();
                self.location = Location { inside: Some(node.key), ..Location::default() };
            }
            (Command::More, Some(node), None) => {
                self.unfolded.insert(node.key, true);
                self.location.node = Some(node.key);
            }
            (Command::Less, Some(node), _) if node.parent != self.inside(step) => {
                self.unfolded.insert(nodes[node.parent].key, false);
                self.location.node = Some(nodes[node.parent].key);
            }
            (Command::Previous | Command::Next, Some(node), Some(op)) => {
                let at = match command {
                    Command::Next => node.calls.partition_point(|&call| call <= op),
                    _ => node.calls.partition_point(|&call| call < op) + node.calls.len() - 1,
                };
                self.location.op = Some(step.trace.ops[node.calls[at % node.calls.len()]].id);
            }
            _ => match (self.drawing.neighbour(self.selected, command), op) {
                (Some(position), _) => self.select(position, step),
                (None, Some(op)) => return walk::from_call(command, step, op),
                (None, None) => return walk::from_group(command, step, &self.cut, self.selected),
            },
        }
        Outcome::Done
    }
}
