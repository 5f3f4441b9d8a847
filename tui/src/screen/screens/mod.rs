//! The screens. Each keeps its own selection, draws the model, and handles commands.

mod findings;
mod graph;
mod inspector;
mod layers;
mod memory;
mod ops;
mod overview;
mod processes;
mod source;
mod timeline;

use dltop_analysis::{Finding, Place};
use dltop_trace::{OpId, StreamId};
use ratatui::layout::Rect;

use super::canvas::Canvas;
use super::keys::{Command, Focus};
use super::model::Model;

pub trait Screen {
    fn draw(&mut self, canvas: &mut Canvas<'_>, area: Rect, model: &mut Model);

    /// A frame is drawn between any two commands, so a command refers to the last frame.
    fn act(&mut self, command: Command, model: &mut Model) -> Outcome;
}

pub enum Outcome {
    Ignored,
    Done,
    Say(String),
    Go(Target),
    /// The title of a list to pick from, and its rows.
    Choose(String, Vec<(String, Option<Target>)>),
}

#[derive(Clone)]
pub enum Target {
    Finding(Box<Finding>),
    Line(Place),
    /// In the graph: the ops of a finding, one op, or the box with a key.
    OpsOf(Box<Finding>),
    Op(OpId),
    OpOfAnyStep(OpId),
    Step(u64),
    Node(u64),
    Process(Option<StreamId>),
}

impl Outcome {
    pub fn go(target: Option<Target>, otherwise: &str) -> Self {
        target.map_or_else(|| Self::Say(otherwise.to_owned()), Self::Go)
    }

    /// Goes to the only choice, or lets the user pick among several.
    fn among(title: &str, mut choices: Vec<(String, Option<Target>)>, otherwise: &str) -> Self {
        match &choices[..] {
            [] => Self::Say(otherwise.to_owned()),
            [(_, Some(_))] => Self::go(choices.remove(0).1, otherwise),
            _ => Self::Choose(title.to_owned(), choices),
        }
    }

    fn done_if(was_handled: bool) -> Self {
        if was_handled { Self::Done } else { Self::Ignored }
    }
}

#[derive(Default)]
pub struct Screens {
    overview: overview::Overview,
    pub findings: findings::Findings,
    ops: ops::Ops,
    pub source: source::Source,
    memory: memory::Memory,
    pub timeline: timeline::Timeline,
    pub graph: graph::Graph,
    processes: processes::Processes,
    layers: layers::Layers,
    pub inspector: inspector::Inspector,
}

impl Screens {
    pub fn get(&mut self, focus: Focus) -> &mut dyn Screen {
        match focus {
            Focus::Findings => &mut self.findings,
            Focus::Ops => &mut self.ops,
            Focus::Source => &mut self.source,
            Focus::Memory => &mut self.memory,
            Focus::Timeline => &mut self.timeline,
            Focus::Graph => &mut self.graph,
            Focus::Processes => &mut self.processes,
            Focus::Layers => &mut self.layers,
            Focus::Inspector => &mut self.inspector,
            _ => &mut self.overview,
        }
    }

    pub fn shows_one_step(&self, focus: Focus) -> bool {
        focus == Focus::Graph || focus == Focus::Timeline && self.timeline.shows_one_step()
    }
}
