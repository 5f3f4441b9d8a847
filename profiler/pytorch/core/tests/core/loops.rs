//! Runs Python programs of nested loops through the core, on a simulated clock.
//!
//! | Line | Does |
//! |---|---|
//! | `for _ in range(N):` | Loops. Over `stream(N)`, its iterator cannot be read |
//! | `if every(N):`, `if after(N):`, `if once(N):` | Runs in every Nth pass of its loop; after N runs; only the next time |
//! | `with request(T):` | Runs as a handler on thread T, which then returns. `with thread(T):` does not |
//! | `with requests(N):` | Runs as a handler on N threads, which then all return |
//! | `with test(N):`, `with fixture(N):` | Runs as that part of a test |
//! | `zeros()`, `compute()` | An op that only makes a tensor; one that computes |
//! | `model()` | [`MODEL_OPS`] ops in an `nn.Module`, whose result the next backward pass reads |
//! | `teacher()`, `infer()` | The same with gradients off; and with a result that nothing reads |
//! | `phase()` | `model()`, `backward()` and `optimizer()` in an even pass of the loop around its own, and otherwise `infer()` |
//! | `functional()` | `infer()` with no module |
//! | `metric()` | A module that has no weights |
//! | `fetch()`, `backward()`, `optimizer()` | What they say |
//! | `by_hand()` | An op that adds a gradient to a weight's `.data` |
//! | `stall()` | Loses 20 ms, as on a busy machine |
//! | `attach()`, `viewer()` | A new recording begins; another viewer joins |

use std::collections::HashMap;
use std::mem;

use dltop_pytorch_core::*;
use dltop_trace::{Owner, Phase, StepCause, TensorFlags, ThreadId, Timestamp};

use crate::support::{self, F32, Handle, Recorded, Step, Switch};

pub const MODEL_OPS: u64 = 16;

/// The lines of torch's file from this one on are in a function that is no module's.
const IN_A_HELPER: u32 = 100;

/// The addresses of the program's tensors.
const WEIGHT: usize = 8;
const LOSS: usize = 16;
const GRADIENT: usize = 24;
const SCRATCH: usize = 32;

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

#[derive(Default)]
struct Thread {
    path: CallPath,
    /// For each loop that is running, its pass, and whether that can be read.
    passes: Vec<(i64, bool)>,
    /// The script as a handler sees it, with none of the loops around the handler.
    handler: Option<&'static SourceFile>,
    /// Between windows, when its iterators were last read, and whether they are now.
    last_reading_ns: u64,
    reading_interval_ns: u64,
    skips_reading: bool,
}

pub struct Machine {
    settings: Settings,
    source: String,
    pub state: State<Handle>,
    pub recorded: Recorded,
    switch: Switch,
    table: StackTable,
    thread: Thread,
    other_threads: HashMap<u32, Thread>,
    handlers: HashMap<u32, &'static SourceFile>,
    script: &'static SourceFile,
    module: &'static SourceFile,
    server: &'static SourceFile,
    /// How often each line has run.
    runs: HashMap<u32, i64>,
    line: u32,
    pub time_ns: u64,
    pub overhead_ns: u64,
    ops: u64,
}

impl Machine {
    pub fn run(source: &str, settings: Settings) -> Self {
        let named = settings.named_line.map(|line| NamedStep { file: "train.py".to_owned(), line });
        let mut machine = Self {
            settings,
            source: source.to_owned(),
            state: State::new(Steps::new(!settings.is_worker, named, false)),
            recorded: Recorded::default(),
            switch: Switch::new(settings.allow_sampling),
            table: StackTable::default(),
            thread: Thread::default(),
            other_threads: HashMap::new(),
            handlers: HashMap::new(),
            script: support::file("", if settings.has_source { source } else { "" }),
            module: support::file("/nn/modules/module.py", ""),
            server: support::file_of(Owner::Framework, "", "while True:\n    handle()\n"),
            runs: HashMap::new(),
            line: 0,
            time_ns: 0,
            overhead_ns: 0,
            ops: 0,
        };
        machine.block(&Vec::from_iter(source.lines().zip(1..)));
        machine.state.steps.leave_all(machine.now().time);
        machine.mark_steps();
        machine
    }

    fn block(&mut self, mut lines: &[(&str, u32)]) {
        let indent = |text: &str| text.len() - text.trim_start().len();
        while let [(text, line), rest @ ..] = lines {
            let length = rest.iter().take_while(|(inner, _)| indent(inner) > indent(text)).count();
            let body;
            (body, lines) = rest.split_at(length);
            match text
                .trim()
                .strip_suffix("):")
                .and_then(|it| it.rsplit_once(' ')?.1.split_once('('))
            {
                Some((kind, number)) => self.compound(kind, number.parse().unwrap(), *line, body),
                None => {
                    self.line = *line;
                    self.statement(text.trim());
                }
            }
        }
    }

    fn compound(&mut self, kind: &str, number: i64, line: u32, body: &[(&str, u32)]) {
        let runs = *self.runs.entry(line).and_modify(|runs| *runs += 1).or_default();
        match kind {
            "range" | "stream" => (0..number).for_each(|pass| {
                self.thread.passes.push((pass, kind == "range"));
                self.block(body);
                self.thread.passes.pop();
            }),
            "every" if self.thread.passes.last().unwrap().0 % number == 0 => self.block(body),
            "after" if runs >= number => self.block(body),
            "once" if runs == number => self.block(body),
            "every" | "after" | "once" => {}
            "request" | "thread" => self.on_thread(number as u32, kind == "request", body),
            "requests" => {
                (1..=number as u32).for_each(|thread| self.on_thread(thread, false, body));
                self.state.steps.leave_all(self.now().time);
                self.mark_steps();
            }
            "test" | "fixture" => {
                let name = format!("test_{number}").into();
                self.test_phase(Some(if kind == "test" {
                    TestPhase::Test(name)
                } else {
                    TestPhase::Fixture
                }));
                self.on_thread(1, false, body);
                self.test_phase(None);
            }
            _ => panic!("cannot run {kind}"),
        }
    }

    fn on_thread(&mut self, number: u32, returns: bool, body: &[(&str, u32)]) {
        let margin = body[0].0.len() - body[0].0.trim_start().len();
        let text = |(text, line): (&str, u32)| match body.iter().any(|(_, it)| *it == line) {
            true => format!("{}\n", &text[margin..]),
            false => "\n".to_owned(),
        };
        let new = || support::file("", &self.source.lines().zip(1..).map(text).collect::<String>());
        let mut thread = self.other_threads.remove(&number).unwrap_or_default();
        thread.path.thread = ThreadId(number);
        thread.handler = Some(*self.handlers.entry(body[0].1).or_insert_with(new));
        let caller = mem::replace(&mut self.thread, thread);
        self.block(body);
        if returns {
            let Now { thread, time } = self.now();
            self.state.steps.leave(thread, time, time);
            self.mark_steps();
        }
        self.other_threads.insert(number, mem::replace(&mut self.thread, caller));
    }

    fn test_phase(&mut self, phase: Option<TestPhase>) {
        let now = self.now();
        self.state.begin_test_phase(&mut self.recorded, &self.switch, phase, false, now);
    }

    fn statement(&mut self, text: &str) {
        match text {
            "zeros()" => self.op("empty", &[], SCRATCH, None, |_| {}),
            "compute()" => self.op("exp", &[SCRATCH], SCRATCH + 1, None, |_| {}),
            "model()" => self.model(true, LOSS),
            "teacher()" => self.model(false, LOSS),
            "infer()" => self.model(false, SCRATCH),
            "phase()" if self.thread.passes.iter().nth_back(1).unwrap().0 % 2 == 1 => {
                self.statement("infer()");
            }
            "phase()" => ["model()", "backward()", "optimizer()"]
                .into_iter()
                .for_each(|it| self.statement(it)),
            "functional()" => {
                self.op("linear", &[WEIGHT], SCRATCH, None, |it| it.modes.grad = false);
                for line in 1..MODEL_OPS as u32 {
                    self.op("exp", &[SCRATCH], SCRATCH + 1, Some(IN_A_HELPER + line), |_| {});
                }
            }
            "metric()" => {
                self.observe(Observation::ModuleCall { has_grad: true }, Some(1));
                self.op("exp", &[SCRATCH], SCRATCH + 1, Some(2), |_| {});
            }
            "by_hand()" => self.op("add_", &[WEIGHT + 1, GRADIENT], WEIGHT, None, |_| {}),
            "fetch()" => self.observe(Observation::Fetch, None),
            "backward()" => {
                self.observe(Observation::Backward, None);
                self.op("exp", &[LOSS], GRADIENT, None, |it| it.phase = Phase::Backward);
                self.op("empty", &[], LOSS, None, |it| it.phase = Phase::Backward);
            }
            "optimizer()" => {
                self.observe(Observation::OptimizerStep, None);
                let time = self.now().time;
                self.state.steps.optimizer_ended(&self.thread.path, time);
                self.mark_steps();
            }
            "attach()" => {
                self.state.begin_recording(None);
                self.recorded.begin_stream();
            }
            "stall()" => self.time_ns += 20_000_000,
            "viewer()" => self.switch.viewers.joined += 1,
            _ => panic!("cannot run {text}"),
        }
    }

    fn model(&mut self, has_grad: bool, result: usize) {
        self.observe(Observation::ModuleCall { has_grad }, Some(1));
        for line in 2..MODEL_OPS as u32 + 2 {
            self.op("linear", &[WEIGHT, result], result, Some(line), |it| it.modes.grad = has_grad);
        }
    }

    fn now(&self) -> Now {
        Now { thread: self.thread.path.thread, time: Timestamp(self.time_ns) }
    }

    fn move_to(&mut self, line_in_module: Option<u32>) {
        let Thread { path, passes, handler, skips_reading, .. } = &mut self.thread;
        let mut frames = match *handler {
            Some(file) => vec![(self.server, "serve", 2), (file, "handle", self.line)],
            None => vec![(self.script, "<module>", self.line)],
        };
        let is_in_module = line_in_module.is_some_and(|line| line < IN_A_HELPER);
        let function = if is_in_module { "_wrapped_call_impl" } else { "helper" };
        frames.extend(line_in_module.map(|line| (self.module, function, line)));
        support::move_to(&mut self.table, path, &frames);
        path.modules = is_in_module.into();
        path.follow_loops(|_, beneath| {
            Some(passes[beneath.iterators]).filter(|it| it.1 && !*skips_reading).map(|it| it.0)
        });
    }

    fn mark_steps(&mut self) {
        let now = self.now();
        self.state.mark_steps(&mut self.recorded, &self.switch, false, now);
    }

    fn observe(&mut self, observation: Observation<'_>, line_in_module: Option<u32>) {
        let (is_paused, thread) = (!self.switch.is_capturing.get(), &mut self.thread);
        thread.skips_reading = is_paused
            && observation != Observation::Sample
            && self.time_ns - thread.last_reading_ns < thread.reading_interval_ns;
        self.move_to(line_in_module);
        if !mem::take(&mut self.thread.skips_reading) {
            self.thread.last_reading_ns = self.time_ns;
        }
        let now = self.now();
        let boundary = self.state.steps.observe(&self.thread.path, observation, now.time);
        let interval_ns = self.state.steps.reading_interval_ns(now.thread);
        self.thread.reading_interval_ns = if is_paused { interval_ns } else { 0 };
        self.state.tick(&mut self.recorded, &self.switch, now.time);
        if boundary.is_some() {
            self.mark_steps();
        }
        self.state.steps.active_until(now, 0);
    }

    fn op(
        &mut self,
        name: &str,
        inputs: &[usize],
        result: usize,
        line_in_module: Option<u32>,
        change: impl FnOnce(&mut OpContext),
    ) {
        let mut op = support::op(name, change);
        let is_backward = op.context.phase == Phase::Backward;
        self.ops += u64::from(!is_backward && !self.switch.is_capturing.get());
        if self.switch.is_capturing.get() {
            op.context.thread = self.thread.path.thread;
            for &address in inputs {
                // The address after a weight's is its `.data`.
                let mut input = support::tensor(address & !1, F32, &[4]);
                input.requires_grad = address == WEIGHT;
                let access =
                    if address == WEIGHT + 1 { TensorFlags::WRITTEN } else { TensorFlags::empty() };
                op.add_tensor(0, input, access, |_| None);
            }
            self.record(op, result, line_in_module);
        } else if !is_backward && self.ops.is_multiple_of(ONE_OP_IN.into()) {
            let (mut path, time) = (CallPath::default(), self.now().time);
            path.thread = self.thread.path.thread;
            // As in the probe, a sample that is not wanted leaves the thread's own path alone.
            mem::swap(&mut path, &mut self.thread.path);
            self.move_to(line_in_module);
            mem::swap(&mut path, &mut self.thread.path);
            match self.state.steps.wants_sample(&path) {
                true => self.observe(Observation::Sample, line_in_module),
                false => self.state.tick(&mut self.recorded, &self.switch, time),
            }
        }
        self.time_ns += self.settings.op_ns;
    }

    fn record(&mut self, mut op: TopLevelOp, result: usize, line_in_module: Option<u32>) {
        op.start = Timestamp(self.time_ns);
        self.move_to(line_in_module);
        if self.state.place_op(&mut op, &self.thread.path, None).is_some() {
            self.mark_steps();
        }
        if !self.state.is_in_window(&op) {
            return;
        }
        let (state, sink) = (&mut self.state, &mut self.recorded);
        state.start_op(sink, &mut op, &self.thread.path, |_| Handle::default());
        op.finish_arguments();
        op.add_result(support::tensor(result, F32, &[4]));
        // Results at their inputs' addresses stand for new tensors.
        op.results[0].alias_of.take_if(|_| result != WEIGHT);
        op.finish_results();
        state.end_op(sink, &mut op, AutogradNode { sequence: 0, thread: 0 }, |_| Handle::default());

        let Settings { op_ns, cost_ns, .. } = self.settings;
        let cost_ns = if op.context.phase == Phase::Backward { 0 } else { cost_ns };
        let end = Now { thread: op.context.thread, time: Timestamp(self.time_ns + op_ns) };
        state.steps.active_until(end, cost_ns);
        state.count_ops(sink, &self.switch, 1, cost_ns, end);
        self.time_ns += cost_ns;
        self.overhead_ns += cost_ns;
    }

    /// Each activity as `kind@line×steps`, in the order of their first steps.
    pub fn activities(&self) -> String {
        let mut all = Vec::<(Step, u64)>::new();
        for step in &self.recorded.steps {
            match all.iter_mut().find(|(last, _)| last.activity == step.activity) {
                Some((last, steps)) => (*last, *steps) = (*step, *steps + 1),
                None => all.push((*step, 1)),
            }
        }
        let text = |(step, steps): &(Step, u64)| {
            let kind = match step.cause {
                StepCause::Optimizer => "training",
                StepCause::Loop => "inference",
                StepCause::Call => "requests",
                StepCause::Test => "test",
                _ => "bare",
            };
            format!("{kind}@{}×{steps}", step.line)
        };
        all.iter().map(text).collect::<Vec<_>>().join(" ")
    }
}
