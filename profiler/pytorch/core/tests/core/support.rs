//! Stand-ins for what the probe gives the core.

use std::cell::Cell;
use std::mem::replace;
use std::rc::Rc;
use std::sync::{Arc, LazyLock};

use dltop_loops::SourceOutline;
use dltop_pytorch_core::*;
use dltop_trace::{
    ActivityId, EscapeKind, OpId, Owner, Phase, StepCause, StepRevision, ThreadId, Timestamp,
};
use proptest::test_runner::{Config, RngSeed};

pub const F32: &str = "f32";
pub const CPU: Device = Device { kind: Device::CPU, index: -1 };

/// A weak reference, which the test kills.
#[derive(Clone, Default)]
pub struct Handle(pub Rc<Cell<bool>>);

impl WeakHandle for Handle {
    fn is_dead(&self) -> bool {
        self.0.get()
    }
}

/// A step that stands.
#[derive(Clone, Copy)]
pub struct Step {
    pub activity: ActivityId,
    pub cause: StepCause,
    /// The line of its loop, or 0.
    pub line: u32,
    pub is_captured: bool,
    pub duration_ns: Option<u64>,
    pub overhead_ns: u64,
}

/// What the core has emitted.
#[derive(Default)]
pub struct Recorded {
    pub steps: Vec<Step>,
    is_open: bool,
    doubts: Vec<u64>,
    /// Whether steps have been joined to what is no step, as only a gap may cause.
    pub has_joined_outside: bool,
    pub tests: Vec<Option<Arc<str>>>,
    pub escapes: Vec<(OpId, EscapeKind)>,
    pub live_bytes: i64,
    pub blind_spots: String,
}

impl Recorded {
    pub fn begin_stream(&mut self) {
        self.steps.clear();
        self.doubts.clear();
        self.is_open = false;
    }
}

impl Sink for Recorded {
    /// It also checks what readers of the trace rely on.
    fn push(&mut self, event: Event<'_>) {
        match event {
            Event::StepBegin(begin) => {
                assert!(!replace(&mut self.is_open, true), "a step begins inside another");
                assert_eq!(begin.index, self.steps.len() as u64);
            }
            Event::StepEnd(_, end) => {
                assert!(replace(&mut self.is_open, false), "a step ends that has not begun");
                self.steps.extend(end.activity.map(|activity| Step {
                    activity,
                    cause: end.cause,
                    line: end.loop_line.unwrap_or(0),
                    is_captured: true,
                    duration_ns: end.start.map(|start| end.time.ns_since(start) - end.overhead_ns),
                    overhead_ns: end.overhead_ns,
                }));
            }
            Event::CountedSteps(_, counted) => {
                let step = Step {
                    activity: counted.activity,
                    cause: counted.cause,
                    line: counted.loop_line.unwrap_or(0),
                    is_captured: false,
                    duration_ns: counted.duration_ns.map(|all| all / counted.steps),
                    overhead_ns: 0,
                };
                self.steps.extend(std::iter::repeat_n(step, counted.steps as usize));
            }
            Event::StepDoubts(doubts) => {
                let mut new = doubts.from.iter().filter(|from| !self.doubts.contains(from));
                assert!(
                    new.all(|&from| from + u64::from(self.is_open) >= self.steps.len() as u64
                        || self.steps[from as usize..].iter().all(|it| !it.is_captured)),
                    "a doubt comes too late"
                );
                self.doubts = doubts.from;
            }
            Event::StepRevision(StepRevision { from, joins }) => {
                let is_idle = from == self.steps.len() as u64;
                assert!(
                    !joins || is_idle || self.doubts.contains(&from),
                    "step {from} was not in doubt"
                );
                self.has_joined_outside |= joins && !self.is_open;
                self.doubts.retain(|other| *other < from);
                self.steps.truncate(from as usize);
            }
            Event::Skipped(_) => self.is_open = false,
            Event::Test(name, _) => {
                assert!(!self.is_open, "a step lies across the edge of a test");
                self.tests.push(name);
            }
            Event::Escape(escape) => self.escapes.push((escape.producer, escape.kind)),
            Event::Alloc(alloc) => self.live_bytes += alloc.bytes as i64,
            Event::Free(free) => self.live_bytes -= free.bytes as i64,
            Event::BlindSpot(sentence) => self.blind_spots += &sentence,
            _ => {}
        }
    }
}

pub struct Switch {
    pub viewers: Viewers,
    pub is_capturing: Cell<bool>,
}

impl Switch {
    pub fn new(allow_sampling: bool) -> Self {
        Self { viewers: Viewers { joined: 0, allow_sampling }, is_capturing: true.into() }
    }
}

impl Control for Switch {
    fn viewers(&self) -> Viewers {
        self.viewers
    }

    fn allocated_bytes(&self) -> u64 {
        0
    }

    fn capture(&self, is_on: bool) {
        self.is_capturing.set(is_on);
    }
}

pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(19), failure_persistence: None, ..Config::default() }
}

pub fn at(nanoseconds: u64) -> Now {
    Now { thread: ThreadId(0), time: Timestamp(nanoseconds) }
}

/// The schema of an op, in the form that the Python side sends.
pub fn schema(op: &str) -> &'static Schema {
    static SCHEMAS: LazyLock<Vec<Schema>> = LazyLock::new(|| {
        let schemas = r#"[
            {"name": "exp"}, {"name": "sin"}, {"name": "add"},
            {"name": "add_", "writes": [0], "arithmetic": "sum"},
            {"name": "linear", "arithmetic": "product"},
            {"name": "dropout", "random_unless": [1]},
            {"name": "batch_norm", "updates": {"arguments": [1], "unless": [2]}},
            {"name": "clone", "kind": "copy"},
            {"name": "t", "kind": "view"},
            {"name": "empty", "kind": "uninitialised"},
            {"name": "custom", "kind": "unknown"}
        ]"#;
        serde_json::from_str(schemas).unwrap()
    });
    SCHEMAS.iter().find(|schema| schema.name == op).unwrap_or_else(|| panic!("no op {op}"))
}

/// An op of the forward pass, with no arguments yet.
pub fn op(name: &str, change: impl FnOnce(&mut OpContext)) -> TopLevelOp {
    let mut context = OpContext {
        thread: ThreadId(0),
        phase: Phase::Forward,
        modes: Modes { grad: true, ..Modes::default() },
        in_compiled_region: false,
        in_custom_function: false,
        has_tangents: false,
        first_node: 0,
    };
    change(&mut context);
    let mut op = TopLevelOp::default();
    op.begin(Name::Other(name.into()), schema(name), context);
    op
}

/// A contiguous tensor that fills its storage, whose memory is at the storage's own address.
pub fn tensor(address: usize, dtype: &str, shape: &[u64]) -> TensorInfo {
    static DTYPES: LazyLock<[DType; 2]> = LazyLock::new(|| {
        [(F32, 4), ("f64", 8)].map(|(name, bytes)| DType {
            number: bytes.into(),
            bytes,
            name: name.into(),
        })
    });
    let meta = TensorMeta {
        dtype: DTYPES.iter().find(|each| each.name == dtype).unwrap(),
        device: CPU,
        offset: 0,
        shape: shape.into(),
        strides: (1..=shape.len())
            .map(|axis| shape[axis..].iter().product::<u64>() as i64)
            .collect(),
    };
    let capacity = meta.bytes() as usize;
    let storage = StorageInfo { address, data: address, capacity, is_foreign: false };
    TensorInfo { address, requires_grad: false, is_sparse: false, storage, meta: Some(meta) }
}

/// The user's script, or with a `path_in_torch` one of torch's files.
pub fn file(path_in_torch: &str, text: &str) -> &'static SourceFile {
    let owner = if path_in_torch.is_empty() { Owner::User } else { Owner::Framework };
    file_of(owner, path_in_torch, text)
}

pub fn file_of(owner: Owner, path_in_torch: &str, text: &str) -> &'static SourceFile {
    let outline = Arc::new(SourceOutline::parse("train.py", text));
    let (name, path_in_torch) = ("train.py".to_owned(), path_in_torch.to_owned());
    let text = (!text.is_empty()).then(|| text.into());
    Box::leak(Box::new(SourceFile { name, path_in_torch, owner, text, outline }))
}

/// Moves a thread to these frames, outermost first: each a file, a function and a line.
pub fn move_to(
    table: &mut StackTable,
    path: &mut CallPath,
    frames: &[(&'static SourceFile, &str, u32)],
) {
    let position = |&(file, _, line): &(&SourceFile, &str, u32)| Position {
        code: std::ptr::from_ref(file).addr(),
        offset: line as i32,
        ..Position::default()
    };
    let positions: Vec<_> = frames.iter().map(position).collect();
    path.keep_matching(&positions);
    while let Some(&(file, function, line)) = frames.get(path.nodes.len()) {
        let (name, function) = (file.name.clone(), function.to_owned());
        let place = Description { file: name, function, line, ..Description::default() };
        table.insert(path.nodes.last().copied(), positions[path.nodes.len()], place, file);
        table.extend(&mut path.nodes, &positions);
    }
}

/// Runs an optimiser in no loop, which ends a step and begins the next.
pub fn end_a_step(state: &mut State<Handle>, sink: &mut Recorded) {
    let mut path = CallPath::default();
    move_to(&mut StackTable::default(), &mut path, &[(file("", "step()"), "<module>", 1)]);
    state.steps.observe(&path, Observation::OptimizerStep, Timestamp(0));
    state.steps.optimizer_ended(&path, Timestamp(0));
    state.mark_steps(sink, &Switch::new(false), false, at(0));
}
