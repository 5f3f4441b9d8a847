//! Python call stacks, with the loops that each frame is running.
//!
//! The table of stacks is bounded and lives as long as the process, so its entries are leaked. That
//! makes a stack a `Copy` value that any thread can follow without a lock.

use std::hash::{Hash, Hasher};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use dltop_loops::{ForStatement, Loop, SourceOutline};
use dltop_trace::Owner;
use foldhash::HashMap;

/// The prefix of the file names of Python's import machinery.
pub const IMPORTER: &str = "<frozen importlib";

/// Code that is generated at run time can make new stacks without end.
const MAX_NODES: usize = 1 << 19;

/// The instruction that a frame is at. A freed code object's address may be reused, so the key also
/// holds some of the object's fields.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Position {
    /// The address of the code object.
    pub code: usize,
    /// The instruction, in bytes from the start of the code.
    pub offset: i32,
    /// `co_firstlineno`.
    pub first_line: u32,
    /// The address of `co_filename`.
    pub file: usize,
    /// The address of `co_name`.
    pub name: usize,
    /// The address of the line table.
    pub line_table: usize,
}

/// A [`Position`] as a place in the source.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Description {
    /// The file, as Python names it.
    pub file: String,
    /// The function.
    pub function: String,
    /// The line, from 1.
    pub line: u32,
    /// The column at which the expression starts, from 1; 0 when unknown.
    pub column: u32,
    /// The column just past it; 0 when unknown or on a later line.
    pub end_column: u32,
}

/// A source file that has been read and parsed.
pub struct SourceFile {
    /// Its path in the trace.
    pub name: String,
    /// Its path from torch's folder, or empty if it is not in there.
    pub path_in_torch: String,
    /// Whose code it is.
    pub owner: Owner,
    /// Its text, if the trace is to carry that.
    pub text: Option<Arc<str>>,
    /// Its loops.
    pub outline: Arc<SourceOutline>,
}

/// A call stack: its innermost frame, linked to the callers.
pub struct Stack {
    /// Stacks are numbered from 0, in the order of their creation.
    pub number: u32,
    /// The rest of the stack.
    pub caller: Option<&'static Stack>,
    /// The innermost frame's file.
    pub file: &'static SourceFile,
    /// The innermost frame's place in that file.
    pub place: Description,
}

impl PartialEq for Stack {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self, other)
    }
}

impl Eq for Stack {}

impl Hash for Stack {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.number.hash(hasher);
    }
}

bitflags::bitflags! {
    /// What a frame, or any of its callers, is doing.
    #[derive(Clone, Copy, Default)]
    pub struct FrameFlags: u16 {
        /// Importing a module or constructing an object.
        const SETTING_UP = 1;
        /// Calling an `nn.Module`.
        const CALLING_A_MODULE = 1 << 1;
        /// Running under activation checkpointing.
        const CHECKPOINTING = 1 << 2;
        /// Calling `backward` or `grad`.
        const STARTING_BACKWARD = 1 << 3;
        /// Running in a `try`. Only the innermost frame outside the framework counts.
        const CATCHING_ERRORS = 1 << 4;
        /// Making a `DataLoader`'s batch.
        const FETCHING = 1 << 5;
        /// Running a loop outside the framework. Only those from the handler's frame on count.
        const LOOPING = 1 << 6;
        /// Starting a thread, or running a loop that is not torch's or the program's own. The
        /// next function that is either is a handler.
        const DISPATCHING = 1 << 7;
        /// Running a task of `asyncio`.
        const IN_A_TASK = 1 << 8;
        /// Running code that has no source, outside every loop.
        const WITHOUT_SOURCE = 1 << 9;
        /// Running the `setUp` or `tearDown` of a `unittest` case, which pytest counts as the test's.
        const IN_A_FIXTURE = 1 << 10;
        /// Making a tensor's deep copy.
        const DEEP_COPYING = 1 << 11;
        /// Running the thread on which a `DataLoader` pins its batches.
        const PINNING = 1 << 12;
    }
}

/// One instruction, as one chain of callers reaches it. Instructions of one expression share a stack.
pub struct Node {
    /// The instruction.
    pub position: Position,
    /// The stack that ends here.
    pub stack: &'static Stack,
    /// Whose code it is.
    pub owner: Owner,
    /// What the frames up to here are doing.
    pub flags: FrameFlags,
    /// Whether an op has been seen to start with this as the innermost frame.
    pub has_run_an_op: AtomicBool,
    /// The depth of the frame that a server, a thread pool or a test runner has called.
    pub(crate) handler: Option<usize>,
    depth: usize,
    /// The loops that this frame is running, outermost first.
    pub(crate) loops: Vec<Loop>,
    pub(crate) for_statements: Vec<ForStatement>,
}

impl Node {
    /// Works out whether this frame calls handlers, or is one.
    fn follow_dispatch(&mut self, callers: FrameFlags) {
        let Stack { file, place, .. } = self.stack;
        if callers.intersects(FrameFlags::CALLING_A_MODULE | FrameFlags::FETCHING) {
            return;
        }
        let is_own = file.owner != Owner::Framework;
        if is_own || self.flags.contains(FrameFlags::CALLING_A_MODULE) {
            self.flags.remove(FrameFlags::DISPATCHING);
            let is_dispatched = callers.contains(FrameFlags::DISPATCHING)
                && !(self.handler.is_some() && callers.contains(FrameFlags::LOOPING));
            if is_dispatched && place.function == "<module>" {
                // A notebook's cell is a script, and no request.
                self.handler = None;
                // One that awaits leaves the stack in the middle of its steps, as any task does.
                let has = |word| file.text.as_ref().is_some_and(|text| text.contains(word));
                if !has("await ") && !has("async ") {
                    self.flags.remove(FrameFlags::IN_A_TASK);
                }
            } else if is_dispatched {
                self.handler = Some(self.depth);
                self.flags.remove(FrameFlags::LOOPING);
            }
            if is_own && file.text.is_none() && !self.flags.contains(FrameFlags::LOOPING) {
                self.flags |= FrameFlags::WITHOUT_SOURCE;
            }
            if is_own && !self.loops.is_empty() {
                self.flags |= FrameFlags::LOOPING;
            }
        } else if file.path_in_torch.is_empty() {
            if !self.loops.is_empty() || place.function == "_bootstrap_inner" {
                self.flags |= FrameFlags::DISPATCHING;
            }
            if place.file.contains("/asyncio/") {
                self.flags |= FrameFlags::IN_A_TASK;
            }
            if place.file.contains("/multiprocessing/") {
                // A spawned process starts as `python -c`.
                self.flags.remove(FrameFlags::WITHOUT_SOURCE);
            }
        } else if file.path_in_torch.starts_with("/nn/parallel/") {
            // Its threads run the parts of one call.
            self.flags.remove(FrameFlags::DISPATCHING);
        }
    }
}

/// Every stack that the process has been seen to have.
#[derive(Default)]
pub struct StackTable {
    nodes: HashMap<(Option<u32>, Position), &'static Node>,
    stacks: HashMap<(Option<u32>, &'static Description), &'static Stack>,
}

impl StackTable {
    /// Extends `nodes`, which match the first of `positions`, by as many as are known.
    pub fn extend(&self, nodes: &mut Vec<&'static Node>, positions: &[Position]) {
        for &position in &positions[nodes.len()..] {
            let caller = nodes.last().map(|node| node.stack.number);
            let Some(node) = self.nodes.get(&(caller, position)) else { return };
            nodes.push(node);
        }
    }

    /// Whether no more nodes may be inserted.
    pub fn is_full(&self) -> bool {
        self.nodes.len() >= MAX_NODES
    }

    /// The stack of a frame on top of `caller`. No thread need ever have been there.
    pub fn stack(
        &mut self,
        caller: Option<&'static Stack>,
        file: &'static SourceFile,
        place: &Description,
    ) -> &'static Stack {
        let caller_number = caller.map(|stack| stack.number);
        if let Some(known) = self.stacks.get(&(caller_number, place)).copied() {
            return known;
        }
        let (number, place) = (self.stacks.len() as u32, place.clone());
        let stack = &*Box::leak(Box::new(Stack { number, caller, file, place }));
        self.stacks.insert((caller_number, &stack.place), stack);
        stack
    }

    /// Adds the node for a frame that `caller` has called, unless another thread has by now.
    pub fn insert(
        &mut self,
        caller: Option<&Node>,
        position: Position,
        place: Description,
        file: &'static SourceFile,
    ) {
        let caller_number = caller.map(|node| node.stack.number);
        if self.nodes.contains_key(&(caller_number, position)) {
            return;
        }
        let at = dltop_loops::Position { line: place.line, column: place.column };
        let mut flags = caller.map(|node| node.flags).unwrap_or_default();
        if place.file.starts_with(IMPORTER) || place.function == "__init__" {
            flags |= FrameFlags::SETTING_UP;
        }
        flags |= match (&*file.path_in_torch, &*place.function) {
            ("/nn/modules/module.py", "_wrapped_call_impl") => FrameFlags::CALLING_A_MODULE,
            ("/_tensor.py", "__deepcopy__") => FrameFlags::DEEP_COPYING,
            ("/utils/checkpoint.py", _) => FrameFlags::CHECKPOINTING,
            ("", "_callSetUp" | "_callTearDown" | "_callCleanup") => FrameFlags::IN_A_FIXTURE,
            ("/autograd/__init__.py", _) => FrameFlags::STARTING_BACKWARD,
            ("/utils/data/dataloader.py", "__next__") => FrameFlags::FETCHING,
            ("/utils/data/_utils/pin_memory.py", "_pin_memory_loop") => FrameFlags::PINNING,
            _ => FrameFlags::empty(),
        };
        if file.owner != Owner::Framework {
            flags.set(FrameFlags::CATCHING_ERRORS, file.outline.catches_errors_at(at));
        }
        let loops = file.outline.loops_at(at, &place.function);
        let for_statements = file.outline.for_statements_at(at);
        let stack = self.stack(caller.map(|node| node.stack), file, &place);
        let depth = caller.map_or(0, |node| node.depth + 1);
        let (owner, handler) = (file.owner, caller.and_then(|node| node.handler));
        let has_run_an_op = AtomicBool::new(false);
        let mut node = Node {
            position,
            stack,
            owner,
            flags,
            has_run_an_op,
            handler,
            depth,
            loops,
            for_statements,
        };
        node.follow_dispatch(caller.map(|node| node.flags).unwrap_or_default());
        self.nodes.insert((caller_number, position), Box::leak(Box::new(node)));
    }
}
