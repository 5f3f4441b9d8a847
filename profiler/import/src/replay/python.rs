//! Call stacks, from the Python calls that are in progress.
//!
//! An event names a function's first line. Newer traces also say which line made each call.

use dltop_trace::{Location, NameId, Owner, StackId};
use foldhash::HashMap;

use super::out::RecordWriter;

const MAX_STACK_DEPTH: usize = 4096;
const MAX_SCOPE_BYTES: usize = 512;

/// Paths are relative to their `sys.path` entry, so installed code is recognised only by name.
const FRAMEWORK: [&str; 16] = [
    "torch/",
    "jax/",
    "tensorflow/",
    "<",
    "asyncio/",
    "concurrent/",
    "multiprocessing/",
    "importlib/",
    "contextlib.py",
    "functools.py",
    "threading.py",
    "runpy.py",
    "typing.py",
    "copy.py",
    "queue.py",
    "_ops.py",
];
const LIBRARIES: [&str; 14] = [
    "transformers/",
    "timm/",
    "torchvision/",
    "diffusers/",
    "accelerate/",
    "deepspeed/",
    "lightning/",
    "pytorch_lightning/",
    "vllm/",
    "sglang/",
    "triton/",
    "numpy/",
    "apex/",
    "peft/",
];

#[derive(Clone, Copy)]
enum Callee {
    Function(Location),
    Module(u32),
    BuiltIn,
}

/// Caches the parsed names of calls.
#[derive(Default)]
pub(super) struct Callees {
    by_name: HashMap<u32, Callee>,
    /// The file and line in each `file:line`.
    callers: HashMap<u32, Option<(NameId, u32)>>,
    scopes: HashMap<(u32, u32), u32>,
}

/// A thread's current stack and module.
#[derive(Clone, Copy, Default)]
pub(super) struct Position {
    pub stack: Option<StackId>,
    /// Whether a frame of that stack is outside the framework.
    pub has_non_framework_frame: bool,
    /// The path of the modules being called.
    pub scope: Option<u32>,
}

struct Call {
    end: u64,
    name: u32,
    called_from: u32,
    /// Its caller's position, once an op has needed it.
    caller: Option<Position>,
}

#[derive(Default)]
pub(super) struct Calls(Vec<Call>);

impl Calls {
    pub fn push(&mut self, start: u64, end: u64, name: u32, called_from: u32) {
        self.pop_ended(start);
        if self.0.len() < MAX_STACK_DEPTH {
            self.0.push(Call { end, name, called_from, caller: None });
        }
    }

    pub fn position(
        &mut self,
        time: u64,
        callees: &mut Callees,
        out: &mut RecordWriter<'_>,
    ) -> Position {
        self.pop_ended(time);
        let known = self.0.iter().rposition(|call| call.caller.is_some()).unwrap_or(0);
        let mut position = self.0.get(known).and_then(|call| call.caller).unwrap_or_default();
        for index in known..self.0.len() {
            self.0[index].caller = Some(position);
            let called_from = self.0.get(index + 1).map(|next| next.called_from);
            position = callees.enter(position, self.0[index].name, called_from, out);
        }
        position
    }

    fn pop_ended(&mut self, time: u64) {
        while self.0.pop_if(|call| call.end <= time).is_some() {}
    }
}

impl Callees {
    fn enter(
        &mut self,
        outer: Position,
        name: u32,
        next_from: Option<u32>,
        out: &mut RecordWriter<'_>,
    ) -> Position {
        match *self.by_name.entry(name).or_insert_with(|| callee(name, out)) {
            Callee::BuiltIn => outer,
            Callee::Module(module) => {
                let join = |outer: u32| {
                    *self.scopes.entry((outer, module)).or_insert_with(|| {
                        let path = format!("{}.{}", out.names.get(outer), out.names.get(module));
                        if path.len() > MAX_SCOPE_BYTES { outer } else { out.names.number(&path) }
                    })
                };
                Position { scope: Some(outer.scope.map_or(module, join)), ..outer }
            }
            Callee::Function(mut location) => {
                let caller = next_from.and_then(|from| {
                    *self.callers.entry(from).or_insert_with(|| caller(from, out))
                });
                if let Some((_, line)) = caller.filter(|(file, _)| *file == location.file) {
                    location.line = line;
                }
                let has_non_framework_frame =
                    outer.has_non_framework_frame || location.owner != Owner::Framework;
                Position {
                    stack: out.stack(outer.stack, location, 0),
                    has_non_framework_frame,
                    ..outer
                }
            }
        }
    }
}

/// Reads `train.py(12): forward` and `nn.Module: Linear_0`, or XLA's `$train.py:12 forward`.
fn callee(name: u32, out: &mut RecordWriter<'_>) -> Callee {
    let name = out.names.get(name).clone();
    if let Some(module) = name.strip_prefix("nn.Module: ") {
        return Callee::Module(out.names.number(module));
    }
    let parts = match name.strip_prefix('$') {
        Some(name) => {
            name.rsplit_once(' ').and_then(|(at, function)| Some((at.rsplit_once(':')?, function)))
        }
        None => {
            name.split_once("): ").and_then(|(at, function)| Some((at.rsplit_once('(')?, function)))
        }
    };
    let Some(((file, line), function)) = parts else { return Callee::BuiltIn };
    Callee::Function(Location {
        file: out.text(file),
        function: Some(out.text(function)),
        line: line.parse().unwrap_or(0),
        column: 0,
        end_column: 0,
        owner: owner(file),
    })
}

fn caller(text: u32, out: &mut RecordWriter<'_>) -> Option<(NameId, u32)> {
    let text = out.names.get(text).clone();
    let (file, line) = text.rsplit_once(':')?;
    Some((NameId(out.names.number(file)), line.parse().ok()?))
}

fn owner(path: &str) -> Owner {
    let installed = path.rsplit_once("-packages/").map(|(_, inner)| inner);
    let starts =
        |prefixes: &[&str]| prefixes.iter().any(|it| installed.unwrap_or(path).starts_with(it));
    let is_interactive = ["<string>", "<stdin>", "<ipython"].iter().any(|it| path.starts_with(it));
    let is_standard = installed.is_none() && path.contains("/lib/python3");
    if starts(&FRAMEWORK) && !is_interactive || is_standard || path.contains("/torchinductor_") {
        Owner::Framework
    } else if installed.is_some() || starts(&LIBRARIES) {
        Owner::Library
    } else {
        Owner::User
    }
}
