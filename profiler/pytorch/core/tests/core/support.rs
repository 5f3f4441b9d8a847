//! Stand-ins for what the probe gives the core.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::{Arc, LazyLock};

use dltop_loops::SourceOutline;
use dltop_pytorch_core::*;
use dltop_trace::{
    EscapeKind, OpId, Owner, Phase, Skipped, StepCause, StepEnd, ThreadId, Timestamp,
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

/// What the core has emitted.
#[derive(Default)]
pub struct Recorded {
    pub steps: Vec<StepEnd>,
    pub skipped: Vec<Skipped>,
    pub escapes: Vec<(OpId, EscapeKind)>,
    pub live_bytes: i64,
    pub blind_spots: String,
}

impl Recorded {
    /// The steps that were not abandoned.
    pub fn whole_steps(&self) -> impl Iterator<Item = &StepEnd> {
        self.steps.iter().filter(|end| end.cause != StepCause::Abandoned)
    }
}

impl Sink for Recorded {
    fn push(&mut self, event: Event<'_>) {
        match event {
            Event::StepEnd(_, end) => self.steps.push(end),
            Event::Skipped(skipped) => self.skipped.push(skipped),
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
    pub capture: Cell<Capture>,
}

impl Switch {
    pub fn new(allow_sampling: bool) -> Self {
        Self { viewers: Viewers { joined: 0, allow_sampling }, capture: Capture::Everything.into() }
    }
}

impl Control for Switch {
    fn viewers(&self) -> Viewers {
        self.viewers
    }

    fn allocated_bytes(&self) -> u64 {
        0
    }

    fn capture(&self, capture: Capture) {
        self.capture.set(capture);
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
            {"name": "add_", "writes": [0]},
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
    TopLevelOp::new(Name::Other(name.into()), schema(name), context, None)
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
    TensorInfo { address, requires_grad: false, storage, meta: Some(meta) }
}

/// The user's script, or with a `path_in_torch` one of torch's files.
pub fn file(path_in_torch: &str, text: &str, named_line: Option<u32>) -> &'static SourceFile {
    let outline = Arc::new(SourceOutline::parse("train.py", text));
    let named_loop = named_line
        .and_then(|line| outline.loops_at(dltop_loops::Position { line, column: 0 }, "").pop());
    let owner = if path_in_torch.is_empty() { Owner::User } else { Owner::Framework };
    let (name, path_in_torch) = (format!("{path_in_torch}.py"), path_in_torch.to_owned());
    Box::leak(Box::new(SourceFile { name, path_in_torch, owner, text: None, outline, named_loop }))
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
