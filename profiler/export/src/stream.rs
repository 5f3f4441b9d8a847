//! One process as an export shows it.

use std::sync::Arc;

use dltop_analysis::resolve::{Context, Event, ResolvedOp};
use dltop_trace::{Capabilities, NameId, Phase, Process, StreamId};
use foldhash::HashMap;

use crate::Survey;

pub(crate) struct Stream {
    /// Counts the processes of the trace from 0, as those of several machines may share a pid.
    pub number: u64,
    pub pid: u32,
    pub rank: Option<u32>,
    pub is_timed: bool,
    /// How long after the trace's first process it began.
    pub offset_ns: u64,
    /// The step under way, by the index that the report gives it.
    pub step: Option<u64>,
    /// Whether that step goes on after the next end, as it has been joined from several.
    pub step_goes_on: bool,
    id: StreamId,
    steps_begun: u64,
    /// Without the private names in them.
    names: HashMap<NameId, Arc<str>>,
}

impl Stream {
    pub fn new(number: u64, id: StreamId, process: &Process, survey: &Survey) -> Self {
        let origin = survey.started_unix_ns.unwrap_or(u64::MAX);
        Self {
            number,
            pid: process.pid,
            rank: process.rank,
            is_timed: !process.capabilities.contains(Capabilities::UNTIMED),
            offset_ns: process.started_unix_ns.saturating_sub(origin),
            step: None,
            step_goes_on: false,
            id,
            steps_begun: 0,
            names: HashMap::default(),
        }
    }

    pub fn before(&mut self, event: &Event, context: &Context, survey: &Survey) {
        match event {
            Event::Name(name) => _ = self.names.insert(name.id, survey.clean(&name.text)),
            Event::StepBegan(_) => {
                self.steps_begun += 1;
                let steps = survey.steps.get(&self.id).zip(context.step);
                self.step = steps.and_then(|(steps, index)| steps.index(self.steps_begun, index));
                self.step_goes_on = steps.is_some_and(|(steps, _)| steps.goes_on(self.steps_begun));
            }
            _ => {}
        }
    }

    pub fn after(&mut self, event: &Event) {
        match event {
            Event::StepEnded(_) | Event::StepAbandoned if !self.step_goes_on => self.step = None,
            Event::Ended(_) => self.names = HashMap::default(),
            _ => {}
        }
    }

    pub fn title(&self) -> String {
        self.rank.map_or_else(|| format!("process {}", self.pid), |rank| format!("rank {rank}"))
    }

    pub fn name(&self, id: NameId) -> &str {
        self.names.get(&id).map_or("?", |name| name)
    }
}

/// `f32[8, 64], f32[64]`
pub(crate) fn input_types(op: &ResolvedOp) -> String {
    op.inputs.iter().map(|input| &*input.tensor.text).collect::<Vec<_>>().join(", ")
}

pub(crate) fn output_types(op: &ResolvedOp) -> String {
    op.outputs.iter().map(|(tensor, _)| &*tensor.text).collect::<Vec<_>>().join(", ")
}

pub(crate) fn phase(phase: Phase) -> &'static str {
    match phase {
        Phase::Backward => "backward",
        Phase::Optimizer => "optimizer",
        Phase::Input => "input",
        _ => "forward",
    }
}
