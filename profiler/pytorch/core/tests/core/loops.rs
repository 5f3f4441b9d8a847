//! Runs Python programs of nested loops through the core, on a simulated clock.
//!
//! | Line | Does |
//! |---|---|
//! | `for _ in range(N):` | Loops. Over `stream(N)`, its iterator cannot be read |
//! | `zeros()`, `compute()` | An op that only makes a tensor; one that computes |
//! | `model()` | [`MODEL_OPS`] ops in an `nn.Module` |
//! | `fetch()`, `backward()`, `optimizer()` | What they say |
//! | `by_hand()` | An op that updates a weight with gradients off |
//! | `background()` | An op in a loop on another thread |
//! | `attach()`, `viewer()` | A new recording begins; another viewer joins |

use dltop_pytorch_core::*;
use dltop_trace::{TensorFlags, ThreadId, Timestamp};

use crate::support::{self, F32, Handle, Recorded, Switch};

pub const MODEL_OPS: u64 = 16;

#[derive(Clone, Copy)]
pub struct Settings {
    pub allow_sampling: bool,
    /// What each op takes, and what recording it costs.
    pub op_ns: u64,
    pub cost_ns: u64,
    /// The line of `--step`.
    pub named_line: Option<u32>,
    pub has_source: bool,
    pub is_worker: bool,
}

pub const PLAIN: Settings = Settings {
    allow_sampling: false,
    op_ns: 10_000,
    cost_ns: 2_000,
    named_line: None,
    has_source: true,
    is_worker: false,
};

pub struct Machine {
    settings: Settings,
    pub state: State<Handle>,
    pub recorded: Recorded,
    switch: Switch,
    table: StackTable,
    path: CallPath,
    script: &'static SourceFile,
    module: &'static SourceFile,
    background: &'static SourceFile,
    /// For each loop that is running, its pass, if that can be read.
    passes: Vec<Option<i64>>,
    line: u32,
    pub time_ns: u64,
    pub overhead_ns: u64,
    ops: u64,
}

impl Machine {
    pub fn run(source: &str, settings: Settings) -> Self {
        let text = if settings.has_source { source } else { "" };
        let mut machine = Self {
            settings,
            state: State::new(Steps::new(!settings.is_worker, settings.named_line.is_some())),
            recorded: Recorded::default(),
            switch: Switch::new(settings.allow_sampling),
            table: StackTable::default(),
            path: CallPath::default(),
            script: support::file("", text, settings.named_line),
            module: support::file("/nn/modules/module.py", "", None),
            background: support::file("", "while True:\n    compute()\n", None),
            passes: Vec::new(),
            line: 0,
            time_ns: 0,
            overhead_ns: 0,
            ops: 0,
        };
        machine.block(&Vec::from_iter(source.lines().zip(1..)));
        let Self { state, recorded, switch, time_ns, .. } = &mut machine;
        state.finish_pause(recorded, switch);
        state.steps.finish_loop();
        state.mark_steps(recorded, switch, false, None, support::at(*time_ns));
        machine
    }

    fn block(&mut self, mut lines: &[(&str, u32)]) {
        let indent = |text: &str| text.len() - text.trim_start().len();
        while let [(text, line), rest @ ..] = lines {
            let body = rest.iter().take_while(|(inner, _)| indent(inner) > indent(text)).count();
            lines = &rest[body..];
            let Some((kind, count)) =
                text.trim().strip_suffix("):").and_then(|it| it.split_once('('))
            else {
                self.line = *line;
                self.statement(text.trim());
                continue;
            };
            for pass in 0..count.parse().unwrap() {
                self.passes.push(kind.ends_with("range").then_some(pass));
                self.block(&rest[..body]);
                self.passes.pop();
            }
        }
    }

    fn statement(&mut self, text: &str) {
        match text {
            "zeros()" => self.op("empty", None),
            "compute()" => self.op("exp", None),
            "by_hand()" => self.op("add_", None),
            "model()" => (1..=MODEL_OPS).for_each(|line| self.op("exp", Some(line as u32))),
            "fetch()" => self.range(Observation::Other, Some(StepMarker::Batch)),
            "backward()" => self.range(Observation::Backward, None),
            "optimizer()" => {
                self.range(Observation::OptimizerStep, Some(StepMarker::OptimizerStep));
                if self.is_capturing() {
                    let boundary = self.state.steps.optimizer_ended(self.now());
                    self.mark_steps(boundary);
                }
            }
            "background()" => {
                let mut path = CallPath::default();
                path.thread = ThreadId(1);
                support::move_to(&mut self.table, &mut path, &[(self.background, "work", 2)]);
                let name = Name::Other("exp".into());
                let boundary =
                    self.state.steps.observe(&path, Observation::Op(&name), self.now().time);
                self.mark_steps(boundary);
            }
            "attach()" => {
                self.state.begin_recording();
                self.recorded = Recorded::default();
            }
            "viewer()" => self.switch.viewers.joined += 1,
            _ => panic!("cannot run {text}"),
        }
    }

    fn now(&self) -> Now {
        support::at(self.time_ns)
    }

    fn is_capturing(&self) -> bool {
        self.switch.capture.get() == Capture::Everything
    }

    fn move_to(&mut self, line_in_module: Option<u32>) {
        let mut frames = vec![(self.script, "<module>", self.line)];
        frames.extend(line_in_module.map(|line| (self.module, "_wrapped_call_impl", line)));
        support::move_to(&mut self.table, &mut self.path, &frames);
        self.path.modules = line_in_module.is_some().into();
        self.path.follow_loops(|_, beneath| self.passes[beneath.iterators]);
    }

    fn read_loop(&mut self, level: Level) -> LoopReading {
        self.move_to(None);
        let progress = self.path.progress(level, |_, beneath| self.passes[beneath.iterators]);
        LoopReading { level, progress }
    }

    fn mark_steps(&mut self, boundary: Option<StepBoundary>) {
        let Some(StepBoundary { step_loop }) = boundary else { return };
        let read = |_, beneath: dltop_loops::Held| self.passes[beneath.iterators];
        let reading =
            step_loop.map(|level| LoopReading { level, progress: self.path.progress(level, read) });
        let now = self.now();
        self.state.mark_steps(&mut self.recorded, &self.switch, false, reading, now);
    }

    fn tick(&mut self, tick: Tick) {
        let now = self.now();
        let reading = self.state.loop_to_read(&self.switch, now).map(|level| self.read_loop(level));
        self.state.tick(&mut self.recorded, &self.switch, tick, reading, now.time);
    }

    fn range(&mut self, observation: Observation<'_>, marker: Option<StepMarker>) {
        if !self.is_capturing() && marker.is_some() {
            self.tick(Tick::Range(marker));
        }
        if self.is_capturing() {
            self.move_to(None);
            let now = self.now();
            let boundary = self.state.steps.observe(&self.path, observation, now.time);
            self.mark_steps(boundary);
            if let Some(marker) = marker {
                self.state.step_marker(&mut self.recorded, marker, false, now.time);
            }
            self.state.steps.active_until(now, 0);
        }
    }

    fn op(&mut self, name: &str, line_in_module: Option<u32>) {
        self.ops += 1;
        if self.is_capturing() {
            self.record(name, line_in_module);
        } else if self.ops.is_multiple_of(ONE_OP_IN.into()) {
            self.tick(Tick::Op);
        }
        self.time_ns += self.settings.op_ns;
    }

    fn record(&mut self, name: &str, line_in_module: Option<u32>) {
        let is_update = name == "add_";
        let mut op = support::op(name, |context| context.modes.grad = !is_update);
        op.start = Timestamp(self.time_ns);
        let mut input = support::tensor(8, F32, &[4]);
        input.requires_grad = is_update;
        let access = if is_update { TensorFlags::WRITTEN } else { TensorFlags::empty() };
        op.add_tensor(0, input, access, |_| None);
        self.move_to(line_in_module);
        let boundary = self.state.place_op(&mut op, &self.path, None);
        self.mark_steps(boundary);
        if !self.is_capturing() {
            return;
        }
        let (state, sink) = (&mut self.state, &mut self.recorded);
        state.start_op(sink, &mut op, &self.path, |_| Handle::default());
        op.finish_arguments();
        op.add_result(support::tensor(16, F32, &[4]));
        op.finish_results();
        state.end_op(sink, &mut op, AutogradNode { sequence: 0, thread: 0 }, |_| Handle::default());

        let Settings { op_ns, cost_ns, .. } = self.settings;
        let end = support::at(self.time_ns + op_ns);
        state.steps.active_until(end, cost_ns);
        state.count_ops(sink, &self.switch, 1, cost_ns, end);
        self.time_ns += cost_ns;
        self.overhead_ns += cost_ns;
    }
}
