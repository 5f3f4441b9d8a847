//! The spans of a program that does not use the runtime, recorded as its ops.
//!
//! Spans nest as they are entered on a thread, and not by their `tracing` parents: a candle model
//! makes its spans as it loads, and enters them in every forward pass.

mod counter;
mod recurrence;
mod steps;

use std::cell::RefCell;

use dltop_record::{Writer, thread_id};
use dltop_trace::{NameId, Nested, Op, StackId, Timestamp};
use foldhash::HashMap;
use tracing::Metadata;
use tracing::callsite::Identifier;
use tracing::span::Id;

use crate::bare_op::bare_op;
use crate::stacks::Stacks;
pub(crate) use steps::{STEP, Steps};

/// Recursion makes new paths without end. Past either bound, a span counts as an outermost one.
const MAX_PATHS: usize = 1 << 14;
const MAX_DEPTH: usize = 64;

thread_local! {
    /// The spans that this thread is in, the outermost first. They are kept while nobody watches
    /// too, so that a viewer who attaches sees the right nesting.
    static ENTERED: RefCell<Vec<Entered>> = const { RefCell::new(Vec::new()) };
}

/// One entry of a thread into a span.
pub(crate) struct Entered {
    pub id: Id,
    pub metadata: &'static Metadata<'static>,
    /// The epoch of the recording that saw it, and when.
    pub seen: Option<(u64, Timestamp)>,
    nested_ns: u64,
}

/// Notes an entry. `see` is told whether it is the thread's outermost, and returns its `seen`.
pub(crate) fn enter(
    id: &Id,
    metadata: &'static Metadata<'static>,
    see: impl FnOnce(bool) -> Option<(u64, Timestamp)>,
) {
    // This fails only while the thread is ending.
    let _ = ENTERED.try_with(|entered| {
        let seen = see(entered.borrow().is_empty());
        entered.borrow_mut().push(Entered { id: id.clone(), metadata, seen, nested_ns: 0 });
    });
}

/// Calls `record` with the entry that ends, and those around it. Guards may be dropped in any order.
pub(crate) fn exit(id: &Id, record: impl FnOnce(&Entered, &mut [Entered])) {
    let _ = ENTERED.try_with(|entered| {
        let mut entered = entered.borrow_mut();
        if let Some(depth) = entered.iter().rposition(|each| each.id == *id) {
            let ended = entered.remove(depth);
            record(&ended, &mut entered[..depth]);
        }
    });
}

/// A span, as one chain of spans reaches it.
struct Path {
    name: NameId,
    /// The names from the outermost span's to its own, with dots between.
    text: String,
    scope: NameId,
    /// A frame for each of those spans, at the line that made it.
    stack: StackId,
}

#[derive(Default)]
pub(crate) struct Paths {
    all: Vec<Path>,
    /// A position in `all`, by that of the path around it.
    positions: HashMap<(Option<usize>, Identifier), usize>,
}

impl Paths {
    /// Writes an entry that has lasted from `start` until `end` as an op.
    pub fn write(
        &mut self,
        writer: &mut Writer,
        stacks: &mut Stacks,
        ended: &Entered,
        enclosing: &mut [Entered],
        (start, end): (Timestamp, Timestamp),
    ) {
        let duration_ns = end.ns_since(start);
        if let Some(parent) = enclosing.last_mut() {
            parent.nested_ns += duration_ns;
        }
        let mut outer = None;
        if enclosing.len() < MAX_DEPTH {
            for span in &*enclosing {
                outer = Some(self.find(writer, stacks, outer, span));
            }
        }
        let position = self.find(writer, stacks, outer, ended);
        let Path { name, scope, stack, .. } = self.all[position];
        if ended.nested_ns > 0 {
            writer.emit(Nested { duration_ns: ended.nested_ns });
        }
        let op = bare_op(writer, name, thread_id(), (start, duration_ns));
        writer.emit(Op { stack: Some(stack), scope: Some(scope), ..op });
    }

    fn find(
        &mut self,
        writer: &mut Writer,
        stacks: &mut Stacks,
        outer: Option<usize>,
        span: &Entered,
    ) -> usize {
        let key = (outer, span.metadata.callsite());
        if let Some(&position) = self.positions.get(&key) {
            return position;
        }
        if outer.is_some() && self.all.len() >= MAX_PATHS {
            return self.find(writer, stacks, None, span);
        }
        let (outer, name) = (outer.map(|outer| &self.all[outer]), span.metadata.name());
        let text = outer.map_or_else(|| name.to_owned(), |outer| format!("{}.{name}", outer.text));
        let (file, line) = (span.metadata.file(), span.metadata.line());
        let location = stacks.location(writer, file.unwrap_or("?"), line.unwrap_or(0), 0);
        let stack = writer.stack(outer.map(|outer| outer.stack), location);
        self.all.push(Path { name: writer.name(name), scope: writer.name(&text), text, stack });
        self.positions.insert(key, self.all.len() - 1);
        self.all.len() - 1
    }
}
