//! Runs straight-line programs of tensor ops through the core, as the probe would.
//!
//! | Statement | Does |
//! |---|---|
//! | `x = data`, `weight`, `numpy`, `large`, `gpu`, `nested` | Makes a tensor with no op |
//! | `y = OP ARGUMENT...` | Runs an op on tensors, numbers, `wrapped:NUMBER` and `generator` |
//! | `poke x`, `export x` | Writes its bytes with no op; hands out its pointer |
//! | `move x` | Gives its storage other memory with no op |
//! | `backward y` | Runs the autograd node of the op that made it |
//! | `step`, `gap`, `graph` | Ends a step; begins another recording; replays a CUDA graph |
//! | `autocast`, `compiled`, `tangents` | Turns that on, or off again |
//!
//! All calls of one op have one stack. A storage's bytes are a single number.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, Hash};

use dltop_pytorch_core::*;
use dltop_trace::{EscapeKind, OpFlags, OpId, Scalar, TensorFlags, ThreadId, ValueId};
use foldhash::fast::FixedState;

use crate::support::{self, F32, Handle, Recorded};

/// What the core made of one op.
pub struct Outcome {
    pub result: String,
    pub id: OpId,
    pub value: ValueId,
    pub flags: OpFlags,
    pub was_hashed: bool,
    pub scalars: Vec<(u8, Scalar)>,
    /// The bytes that it really gave.
    pub bytes: u64,
}

pub struct Machine {
    state: State<Handle>,
    table: StackTable,
    script: &'static SourceFile,
    variables: HashMap<String, TensorInfo>,
    bytes: HashMap<usize, u64>,
    modes: HashSet<String>,
    addresses: usize,
    pub recorded: Recorded,
    pub outcomes: Vec<Outcome>,
}

fn hash(value: impl Hash) -> u64 {
    FixedState::default().hash_one(value)
}

impl Machine {
    /// Runs statements that are parted by semicolons.
    pub fn run(program: &str) -> Self {
        let mut machine = Self {
            state: State::new(Steps::new(true, None, false)),
            table: StackTable::default(),
            script: support::file("", ""),
            variables: HashMap::new(),
            bytes: HashMap::new(),
            modes: HashSet::new(),
            addresses: 0,
            recorded: Recorded::default(),
            outcomes: Vec::new(),
        };
        machine.execute(&["step"]);
        for statement in program.split(';') {
            machine.execute(&Vec::from_iter(statement.split_whitespace()));
        }
        machine
    }

    /// Each op that repeats another, as `result=earlier result`. It ends in `?` if the repeat is in
    /// doubt, and in `!` if bytes have confirmed it. `result≠` was refuted by bytes.
    pub fn repeats(&self) -> String {
        let describe = |op: &Outcome| {
            let first = self.outcomes.iter().find(|first| first.id.as_value() == op.value)?;
            let mark = match op.flags {
                flags if flags.contains(OpFlags::REFUTED) => {
                    return Some(format!("{}≠", op.result));
                }
                flags if flags.contains(OpFlags::CONFIRMED) => "!",
                flags if flags.contains(OpFlags::DOUBTFUL) => "?",
                _ => "",
            };
            (first.id != op.id).then(|| format!("{}={}{mark}", op.result, first.result))
        };
        Vec::from_iter(self.outcomes.iter().filter_map(describe)).join(" ")
    }

    fn execute(&mut self, words: &[&str]) {
        let (state, sink) = (&mut self.state, &mut self.recorded);
        match *words {
            [] => {}
            ["poke", name] => {
                *self.bytes.get_mut(&self.variables[name].storage.address).unwrap() ^= 1;
            }
            ["move", name] => self.variables.get_mut(name).unwrap().storage.data += 1,
            ["export", name] => {
                let (storage, kind) = (self.variables[name].storage, EscapeKind::Exported);
                state.lineage.storages.escape(sink, storage, Handle::default, kind, true);
            }
            ["backward", name] => {
                let index = self.outcomes.iter().rposition(|op| op.result == name).unwrap();
                let node = AutogradNode { sequence: index as u64, thread: 0 };
                let forward = state.lineage.run_node(node, Some(0)).map(|forward| forward.id);
                assert_eq!(forward, Some(self.outcomes[index].id));
            }
            ["step"] => {
                support::end_a_step(state, sink);
            }
            ["gap"] => {
                state.begin_recording(None);
                sink.begin_stream();
            }
            ["graph"] => state.note_graph(sink, ThreadId(0)),
            [mode @ ("autocast" | "compiled" | "tangents")] => {
                if !self.modes.remove(mode) {
                    self.modes.insert(mode.to_owned());
                }
            }
            [name, "=", kind @ ("data" | "weight" | "numpy" | "large" | "gpu" | "nested")] => {
                let mut tensor =
                    self.allocate(F32, if kind == "large" { &[2048, 1024] } else { &[4, 4] });
                tensor.requires_grad = kind == "weight";
                tensor.storage.is_foreign = kind == "numpy";
                match (kind, &mut tensor.meta) {
                    ("nested", meta) => *meta = None,
                    ("gpu", Some(meta)) => meta.device = Device { kind: Device::CUDA, index: 0 },
                    _ => {}
                }
                self.variables.insert(name.to_owned(), tensor);
            }
            [name, "=", op, ref arguments @ ..] => self.call(name, op, arguments),
            _ => panic!("cannot run {words:?}"),
        }
    }

    /// A tensor whose bytes equal no other's.
    fn allocate(&mut self, dtype: &str, shape: &[u64]) -> TensorInfo {
        self.addresses += 1 << 32;
        self.bytes.insert(self.addresses, hash(self.addresses));
        support::tensor(self.addresses, dtype, shape)
    }

    fn digest(&self, tensor: &TensorInfo) -> Digest {
        let meta = tensor.meta.as_ref().unwrap();
        let hash = self.bytes[&tensor.storage.address];
        Digest { span: meta.span(), is_on_host: meta.device.is_cpu(), hash }
    }

    fn call(&mut self, result: &str, name: &str, words: &[&str]) {
        let sequence = self.outcomes.len() as u64;
        let mut op = support::op(name, |context| {
            context.modes.cpu_autocast = self.modes.contains("autocast").then_some(15);
            context.in_compiled_region = self.modes.contains("compiled");
            context.has_tangents = self.modes.contains("tangents");
            context.first_node = sequence;
        });
        let (schema, is_zero) = (support::schema(name), |&at: &usize| words[at] == "0");
        let mut bytes = hash((name, self.modes.contains("autocast")));
        if schema.is_random(is_zero) {
            op.set_impure();
            bytes = hash(sequence);
        }
        for (position, &word) in words.iter().enumerate() {
            let access = schema.access(position, is_zero);
            if let Some(tensor) = self.variables.get(word) {
                let strides = tensor.meta.as_ref().map(|meta| meta.strides.clone());
                bytes = hash((bytes, self.bytes[&tensor.storage.address], strides));
                op.add_tensor(position, tensor.clone(), access, |_| None);
                continue;
            }
            bytes = hash((bytes, word));
            if let Some(number) = word.strip_prefix("wrapped:") {
                let bits = number.parse::<f64>().unwrap().to_ne_bytes();
                let tensor = self.allocate("f64", &[]);
                op.add_tensor(position, tensor, TensorFlags::empty(), |_| Some(&bits));
            } else if word == "generator" {
                op.add_constant(position, Constant::Other);
            } else {
                let float = || Scalar::Float(word.parse().unwrap());
                let scalar = word.parse().map_or_else(|_| float(), Scalar::Int);
                op.add_constant(position, Constant::Scalar(scalar));
            }
        }
        self.start(&mut op, name);

        let made = self.compute(&op, bytes);
        op.add_result(made.clone());
        op.finish_results();
        if op.input_digest.is_some() && !op.flags.contains(OpFlags::VIEW) {
            op.result_digest = Some(self.digest(&made));
        }
        let next_node = AutogradNode { sequence: sequence + 1, thread: 0 };
        self.state.end_op(&mut self.recorded, &mut op, next_node, |_| Handle::default());
        self.outcomes.push(Outcome {
            result: result.to_owned(),
            id: op.id,
            value: op.value,
            flags: op.flags,
            was_hashed: op.result_digest.is_some(),
            scalars: op.scalars.to_vec(),
            bytes: self.bytes[&made.storage.address],
        });
        self.variables.insert(result.to_owned(), made);
    }

    fn start(&mut self, op: &mut TopLevelOp, name: &str) {
        let mut path = CallPath::default();
        let line = hash(name) as u16;
        support::move_to(&mut self.table, &mut path, &[(self.script, "main", line.into())]);
        self.state.place_op(op, &path, None);
        self.state.start_op(&mut self.recorded, op, &path, |_| Handle::default());
        for index in 0..op.arguments.len() {
            let argument = &mut op.arguments[index];
            if argument.digest.take().is_some_and(|it| it != self.digest(&argument.tensor)) {
                self.state.lineage.note_stale(&mut self.recorded, op, index);
            }
        }
        op.finish_arguments();
        if op.wants_check {
            let shared = op.arguments.iter().filter(|argument| argument.is_shared);
            let digests = shared.map(|argument| self.digest(&argument.tensor));
            op.input_digest = Some(digests.fold(InputDigest::default(), |all, it| all.with(&it)));
        }
    }

    /// Does what the kernel would, and returns its result.
    fn compute(&mut self, op: &TopLevelOp, mut bytes: u64) -> TensorInfo {
        for written in op.arguments.iter().filter(|argument| argument.is_written()) {
            self.bytes.insert(written.tensor.storage.address, bytes);
        }
        let mut result = self.allocate(F32, &[4, 4]);
        let Some(first) = op.arguments.first().map(|argument| &argument.tensor) else {
            return result;
        };
        match op.name.text() {
            "add_" => return first.clone(),
            "t" => {
                let mut view = TensorInfo { address: result.address, ..first.clone() };
                view.meta.as_mut().unwrap().strides.reverse();
                return view;
            }
            "clone" => bytes = self.bytes[&first.storage.address],
            _ => {}
        }
        if let Some(meta) = &first.meta {
            result.storage.capacity = meta.bytes() as usize;
            result.meta = Some(meta.clone());
        }
        result.requires_grad = op.arguments.iter().any(|argument| argument.tensor.requires_grad);
        self.bytes.insert(result.storage.address, bytes);
        result
    }
}
