//! The op to inspect, in one form whether it comes from a paused program or from a trace.

use dltop_analysis::{Place, Tensor, TracedOp, text};
use dltop_explore::compare::arguments;
use dltop_trace::debug::{Paused, Reason, TensorReport};
use dltop_trace::{Cause, OpId, Owner, Phase, Slot};
use ratatui::text::Line;

use crate::screen::model::Model;
use crate::screen::names;

pub struct InspectedOp {
    pub op: OpId,
    pub name: String,
    pub title: String,
    /// Its step, phase, module and arguments.
    pub context: String,
    pub place: Option<Place>,
    pub warnings: Vec<String>,
    pub tensors: Vec<TensorReport>,
    pub stack: Vec<Line<'static>>,
    /// The process that is paused at it, if one is.
    pub pid: Option<u32>,
}

impl InspectedOp {
    pub fn of(model: &Model) -> Option<Self> {
        let step = model.step().ok();
        let traced =
            step.and_then(|(_, step)| Some(&step.trace.ops[step.trace.position(model.op?)?]));
        match model.paused().filter(|(_, paused)| traced.is_none() || model.op == Some(paused.op)) {
            Some((pid, paused)) => {
                let mut subject = Self::paused(pid, paused, traced);
                let own =
                    model.summary.processes.iter().find(|process| process.stream == paused.stream);
                if model.summary.processes.len() > 1
                    && let Some(process) = own
                {
                    subject.title += &format!(", in {}", names::process(process));
                }
                Some(subject)
            }
            None if model.is_running() && model.pinned.is_none() => None,
            None => Some(Self::recorded(traced?, step?.0.step)),
        }
    }

    fn paused(pid: u32, paused: &Paused, traced: Option<&TracedOp>) -> Self {
        let name = text::harmless(dltop_frameworks::ops::short_name(&paused.name));
        let why = match &paused.reason {
            Reason::Breakpoint(breakpoint) => format!(", at the breakpoint {breakpoint}"),
            _ => String::new(),
        };
        let frame = |frame: &dltop_trace::debug::StackFrame| {
            let file = frame.file.rsplit('/').next().unwrap_or_default();
            let line =
                format!("{file}:{}  {}", frame.line, frame.function.as_deref().unwrap_or_default());
            Line::from(text::harmless(&line))
        };
        let scalars = traced.filter(|op| op.id == paused.op).map(arguments).unwrap_or_default();
        let causes = causes(paused.nan, paused.inf);
        Self {
            op: paused.op,
            title: format!("Paused after {name}{why}"),
            name,
            context: text::harmless(&context(
                paused.step,
                paused.phase,
                traced.and_then(|op| op.module.as_deref()).or(paused.module.as_deref()),
                scalars,
            )),
            place: traced.and_then(TracedOp::place).cloned(),
            warnings: causes.chain(paused.warning.as_deref().map(text::harmless)).collect(),
            tensors: paused.inputs.iter().chain(&paused.outputs).cloned().collect(),
            stack: paused
                .stack
                .iter()
                .filter(|frame| frame.owner != Owner::Framework)
                .map(frame)
                .collect(),
            pid: Some(pid),
        }
    }

    fn recorded(op: &TracedOp, step: Option<u64>) -> Self {
        let why = match op.measured {
            Some(_) => {
                "A trace holds statistics, and no values. Those can be read while a program is paused."
            }
            None => {
                "No statistics were recorded here: that takes --watch nan. Values can be read while a program is paused."
            }
        };
        let report = |slot: Slot, tensor: &Tensor| TensorReport {
            slot,
            dtype: tensor.text.split('[').next().unwrap_or_default().to_owned(),
            device: String::new(),
            shape: tensor.shape.to_vec(),
            strides: tensor.strides.to_vec(),
            statistics: op.measured.as_ref().and_then(|measured| measured.of(slot).copied()),
            histogram: Vec::new(),
            unreadable: Some(why.to_owned()),
        };
        let inputs = || op.inputs.iter().zip(0..).map(|(input, at)| (at, &*input.tensor));
        let mut tensors: Vec<_> =
            inputs().map(|(at, tensor)| report(Slot::Input(at), tensor)).collect();
        tensors.extend(
            op.outputs.iter().zip(0..).map(|((tensor, _), at)| report(Slot::Output(at), tensor)),
        );
        let written = inputs().map(|(at, tensor)| report(Slot::Written(at), tensor));
        tensors.extend(written.filter(|report| report.statistics.is_some()));
        let frames = op.frames.iter().rev().map(|frame| &frame.place);
        let scalars = arguments(op);
        let (nan, inf) = op.measured.as_ref().map(|measured| (measured.nan, measured.inf)).unzip();
        Self {
            op: op.id,
            name: op.short_name().to_owned(),
            title: format!("{}, as recorded", op.short_name()),
            context: context(step, op.phase, op.module.as_deref(), scalars),
            place: op.place().cloned(),
            warnings: causes(nan, inf).collect(),
            tensors,
            stack: frames
                .map(|at| format!("{at}  {}", at.function.as_deref().unwrap_or_default()).into())
                .collect(),
            pid: None,
        }
    }
}

pub fn slot_name(slot: Slot) -> String {
    match slot {
        Slot::Input(at) => format!("input {}", at + 1),
        Slot::Output(at) => format!("output {}", at + 1),
        Slot::Written(at) => format!("wrote {}", at + 1),
    }
}

fn context(step: Option<u64>, phase: Phase, module: Option<&str>, scalars: String) -> String {
    let mut parts = vec![step.map_or("outside steps".to_owned(), |step| format!("step {step}"))];
    parts.push(dltop_explore::phase_name(phase).to_owned());
    parts.extend(module.map(|module| format!("in {module}")));
    if !scalars.is_empty() {
        parts.push(format!("with {scalars}"));
    }
    parts.join(", ")
}

fn causes(nan: Option<Cause>, inf: Option<Cause>) -> impl Iterator<Item = String> {
    let sentence = |(what, cause): (&str, Option<Cause>)| {
        let origin = match cause? {
            Cause::Computed | Cause::AtZero => "begins here: no input had one",
            Cause::Passed => "was in an input already",
            Cause::Data => "came in with the data",
            Cause::Earlier | Cause::Unseen => "came from where dltop did not see",
            Cause::Uninitialised => "is left over in memory that nothing has written",
            Cause::Scaled => "is in a scaled gradient, which the scaler expects",
            Cause::Applied => "has now been written into the weights",
            _ => return None,
        };
        Some(format!("The {what} {origin}."))
    };
    [("NaN", nan), ("Inf", inf)].into_iter().filter_map(sentence)
}
