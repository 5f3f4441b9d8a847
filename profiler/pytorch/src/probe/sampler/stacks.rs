//! From the frames of a sample to a stack of the trace.
//!
//! Samples meet far more stacks than ops do, as in the compiler. So they have a table of their own,
//! which leaves out most of the framework's frames, and cannot fill the table that ops need.

use std::rc::Rc;

use dltop_pytorch_core::samples::{LineTable, Purpose, Span};
use dltop_pytorch_core::{IMPORTER, Position, SourceFile};
use dltop_record::Writer;
use dltop_trace::{Location, Owner, StackId};
use foldhash::HashMap;

use crate::probe::cells;
use crate::probe::process::Probe;
use crate::sys::python::Threads;

/// Past this many, all are forgotten.
const MAX_FUNCTIONS: usize = 1 << 15;
/// Past this many, a new stack is cut short at its last known caller.
const MAX_STACKS: usize = 1 << 17;

struct Function {
    number: usize,
    file: Rc<SourceFile>,
    name: String,
    lines: LineTable,
    lines_before: u32,
    purpose: Purpose,
}

/// Where a thread stands.
pub struct Located {
    pub stack: Option<StackId>,
    pub purpose: Purpose,
    /// Its innermost frame's code object and place.
    pub call: (usize, Span),
}

#[derive(Default)]
pub struct Stacks {
    files: HashMap<String, Rc<SourceFile>>,
    /// By the position of their first instructions.
    functions: HashMap<Position, Rc<Function>>,
    functions_seen: usize,
    stacks: HashMap<(Option<StackId>, usize, Span), StackId>,
    frames: Vec<(Rc<Function>, Span)>,
}

impl Stacks {
    /// `None` if a frame has proved to be torn, or the recording has ended.
    pub fn locate(
        &mut self,
        probe: &Probe,
        threads: &Threads,
        positions: &[Position],
    ) -> Option<Located> {
        self.frames.clear();
        let mut call = (0, Span::default());
        for &position in positions {
            let function = self.function(probe, threads, position)?;
            let span = function.lines.at(position.offset)?;
            call = (
                position.code,
                Span { line: span.line.wrapping_add(function.lines_before), ..span },
            );
            let is_opaque = function.purpose.contains(Purpose::COMPILING)
                || function.file.name.starts_with(IMPORTER);
            self.frames.push((function, call.1));
            if is_opaque {
                break;
            }
        }
        let purpose = Purpose::of_stack(self.frames.iter().map(|(function, _)| function.purpose));

        // Libraries write code into strings, as for a dataclass. Only a script's own string is the user's.
        let root = self.frames.first().map(|(function, _)| &function.file);
        let root = root.filter(|file| matches!(&*file.name, "<string>" | "<stdin>"));
        let owner = |file: &Rc<SourceFile>| match file.name.starts_with('<') {
            true if !root.is_some_and(|root| Rc::ptr_eq(root, file)) => Owner::Framework,
            _ => file.owner,
        };
        let is_own =
            |(function, _): &(Rc<Function>, Span)| owner(&function.file) != Owner::Framework;
        let callee = self.frames.iter().rposition(is_own).map_or(usize::MAX, |last| last + 1);
        let mut stack = None;
        for (depth, frame) in self.frames.iter().enumerate() {
            // The loader's frames show which of the user's are the dataset's.
            let is_kept = is_own(frame)
                || frame.0.purpose.intersects(Purpose::FETCHING | Purpose::STARTS_A_WORKER);
            if !is_kept && depth != callee && depth + 1 != self.frames.len() {
                continue;
            }
            let (function, span) = (&frame.0, frame.1);
            let key = (stack, function.number, span);
            if !self.stacks.contains_key(&key) && self.stacks.len() < MAX_STACKS {
                let file = (&*function.file, owner(&function.file));
                let define =
                    |writer: &mut _| define_frame(writer, stack, file, &function.name, span);
                self.stacks.insert(key, probe.recorder.write(define)?);
            }
            let Some(&known) = self.stacks.get(&key) else { break };
            stack = Some(known);
        }
        Some(Located { stack, purpose, call })
    }

    fn function(
        &mut self,
        probe: &Probe,
        threads: &Threads,
        position: Position,
    ) -> Option<Rc<Function>> {
        let start = Position { offset: 0, ..position };
        if let Some(known) = self.functions.get(&start) {
            return Some(known.clone());
        }
        if self.functions.len() == MAX_FUNCTIONS {
            self.functions.clear();
            self.files.clear();
        }
        let code = threads.code(position)?;
        let cell = cells::lock().find(position.line_table, &code.file);
        let name = cell.as_ref().map_or(&code.file, |cell| &cell.name);
        let load = || Rc::new(probe.host.sources.load_text(name, cell.as_deref()));
        let file = self.files.entry(name.clone()).or_insert_with(load).clone();
        self.functions_seen += 1;
        let function = Rc::new(Function {
            number: self.functions_seen,
            purpose: Purpose::of(&file, &code.function),
            file,
            name: code.function,
            lines: code.lines,
            lines_before: cell.map_or(0, |cell| cell.lines_before),
        });
        self.functions.insert(start, function.clone());
        Some(function)
    }
}

/// The stack made of a frame on top of `caller`.
pub fn define_frame(
    writer: &mut Writer,
    caller: Option<StackId>,
    (source, owner): (&SourceFile, Owner),
    function: &str,
    Span { line, column, end_column }: Span,
) -> StackId {
    let (file, function) = (writer.name(&source.name), Some(writer.name(function)));
    if let Some(text) = &source.text {
        writer.source(file, text.clone());
    }
    writer.stack(caller, Location { file, function, line, column, end_column, owner })
}
