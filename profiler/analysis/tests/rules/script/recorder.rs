//! Collects the records of a script.

use std::cell::RefCell;
use std::collections::HashMap;
use std::panic;

use dltop_trace::{
    Capabilities, End, Frame, Layout, LayoutId, Location, Name, NameId, OpId, Owner, Process,
    Record, Role, Source, StackId, StalledCall, StreamId, TensorType, ThreadId, Timestamp, ValueId,
};

pub const THREAD: ThreadId = ThreadId(0);

thread_local! {
    /// The processes that are running, each after its parent.
    static RUNNING: RefCell<Vec<Recorder>> = const { RefCell::new(Vec::new()) };
    /// The records of the processes that have ended.
    static ENDED: RefCell<Vec<Vec<Record>>> = const { RefCell::new(Vec::new()) };
}

/// The state of one process.
pub struct Recorder {
    pub process: Process,
    pub finished_steps: u64,
    /// Its collective calls so far.
    pub calls: Vec<StalledCall>,
    /// Whether its stream is left without an end.
    pub goes_on: bool,
    /// The stack of the call under way.
    pub caller: Option<StackId>,
    /// The value that each op with each list of arguments has computed.
    pub values: HashMap<String, ValueId>,
    pub gpu: Option<super::gpu::Gpu>,
    source: Source,
    file: String,
    records: Vec<Record>,
    now_ns: u64,
    last_id: u64,
    names: HashMap<String, NameId>,
    stacks: HashMap<(Option<StackId>, Location), StackId>,
    layouts: HashMap<Vec<u64>, LayoutId>,
}

/// Runs a script that lies in `file`, and returns the records of all its processes.
pub fn record(file: &str, source: &str, script: impl FnOnce()) -> Vec<(StreamId, Record)> {
    ENDED.take();
    run(Recorder::new(Role::Main, 0, file, source), script);
    let mut all = Vec::new();
    for (mut records, number) in ENDED.take().into_iter().zip(1..) {
        if let Record::Process(process) = &mut records[0] {
            process.pid = number;
        }
        all.extend(records.into_iter().map(|record| (StreamId(number.into()), record)));
    }
    all
}

/// Runs a script in a new process, which the present one waits for.
pub fn record_child(role: Role, script: impl FnOnce()) {
    let child =
        with(|parent| Recorder::new(role, parent.now_ns, &parent.file, &parent.source.text));
    let duration_ns = run(child, script);
    with(|parent| parent.spend(duration_ns + 1));
}

/// Returns how long the process ran.
fn run(recorder: Recorder, script: impl FnOnce()) -> u64 {
    RUNNING.with_borrow_mut(|running| running.push(recorder));
    script();
    let mut recorder = RUNNING.with_borrow_mut(Vec::pop).unwrap();
    recorder.records.extend(recorder.gpu.take().into_iter().flat_map(|gpu| gpu.records));
    if !recorder.goes_on {
        recorder.push(End { failure: None, time: recorder.now() });
    }
    recorder.records.splice(..0, [recorder.process.into(), recorder.source.into()]);
    ENDED.with_borrow_mut(|ended| ended.push(recorder.records));
    recorder.now_ns
}

/// Uses the recorder of the process that is running.
pub fn with<T>(action: impl FnOnce(&mut Recorder) -> T) -> T {
    RUNNING.with_borrow_mut(|running| action(running.last_mut().expect("a script is running")))
}

impl Recorder {
    fn new(role: Role, started_unix_ns: u64, file: &str, source: &str) -> Self {
        let capabilities = Capabilities::IDENTITY
            | Capabilities::ALLOCATIONS
            | Capabilities::WHOLE_STACKS
            | Capabilities::CONTENT
            | Capabilities::TRAINING
            | Capabilities::EVERY_READ;
        let mut recorder = Self {
            process: Process {
                pid: 0,
                rank: None,
                role,
                command: Vec::new(),
                framework: "script".to_owned(),
                started_unix_ns,
                capabilities,
            },
            finished_steps: 0,
            calls: Vec::new(),
            goes_on: false,
            caller: None,
            gpu: None,
            values: HashMap::new(),
            source: Source { file: NameId(0), text: source.into() },
            file: file.to_owned(),
            records: Vec::new(),
            now_ns: 0,
            last_id: 0,
            names: HashMap::new(),
            stacks: HashMap::new(),
            layouts: HashMap::new(),
        };
        recorder.source.file = recorder.name(file);
        recorder
    }

    pub fn push(&mut self, record: impl Into<Record>) {
        self.records.push(record.into());
    }

    pub fn now(&self) -> Timestamp {
        Timestamp(self.now_ns)
    }

    /// Moves the clock on, and returns the time before.
    pub fn spend(&mut self, duration_ns: u64) -> Timestamp {
        let start = self.now();
        self.now_ns += duration_ns;
        start
    }

    /// A new number for an op or a block.
    pub fn next_id(&mut self) -> OpId {
        self.last_id += 1;
        OpId(self.last_id)
    }

    pub fn name(&mut self, text: &str) -> NameId {
        let new = NameId(self.names.len() as u32);
        let id = *self.names.entry(text.to_owned()).or_insert(new);
        if id == new {
            self.push(Name { id, text: text.into() });
        }
        id
    }

    pub fn stack(&mut self, at: &panic::Location<'_>) -> StackId {
        self.stack_at(at.line(), at.column())
    }

    pub fn stack_at(&mut self, line: u32, column: u32) -> StackId {
        let file = self.source.file;
        let location =
            Location { file, function: None, line, column, end_column: 0, owner: Owner::User };
        let new = StackId(self.stacks.len() as u32);
        let id = *self.stacks.entry((self.caller, location)).or_insert(new);
        if id == new {
            self.push(Frame { id, caller: self.caller, location });
        }
        id
    }

    /// The layout of a contiguous `f32` tensor on the CPU, or the GPU if there is one.
    pub fn layout(&mut self, shape: &[u64]) -> LayoutId {
        let new = LayoutId(self.layouts.len() as u32);
        let id = *self.layouts.entry(shape.to_vec()).or_insert(new);
        if id == new {
            let stride = |axis: usize| shape[axis + 1..].iter().product::<u64>() as i64;
            let tensor = TensorType {
                dtype: self.name("f32"),
                element_bytes: 4,
                device: self.name(if self.gpu.is_some() { "cuda:0" } else { "cpu" }),
                shape: shape.into(),
                strides: (0..shape.len()).map(stride).collect(),
            };
            self.push(Layout { id, tensor });
        }
        id
    }
}
