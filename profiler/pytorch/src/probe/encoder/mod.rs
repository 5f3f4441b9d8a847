//! What lies behind the seam: gives names, stacks and tensor types their numbers, and writes records.
//!
//! It sees only [`Event`]s. It runs on the thread that made them, under the probe's lock: an encoded
//! record is far smaller than an event, so a queue to another thread would crowd the caches more.

mod file_names;
mod layouts;

use dltop_pytorch_core::{CompilerEvent, Event, Name, Sink, Stack, TopLevelOp, TrainingEvent};
use dltop_record::Writer;
use dltop_trace::{
    Cast, Content, CountedSteps, DeviceWait, InnerOp, Input, Kernel, Launcher, Load, Location,
    LoopEntry, Mark, NameId, Op, OpFlags, Output, Range, StackId, StepEnd, TensorFlags, Test,
};
use smallvec::SmallVec;

use file_names::FileNames;
use layouts::Layouts;

/// The numbers that the writer has given so far.
#[derive(Default)]
pub struct Tables {
    /// By the number of the built-in op.
    names: Vec<Option<NameId>>,
    /// By the core's number for the stack.
    stacks: Vec<Option<StackId>>,
    layouts: Layouts,
    file_names: FileNames,
}

pub struct Encoder<'a> {
    writer: &'a mut Writer,
    tables: &'a mut Tables,
}

impl Sink for Encoder<'_> {
    // Most callers know the variant, so the match disappears.
    #[inline(always)]
    fn push(&mut self, event: Event<'_>) {
        match event {
            Event::Op(op) => self.op(op, |_, _| {}),
            Event::InnerOp(name, op) => {
                let name = self.name(&name);
                self.writer.emit(InnerOp { name, ..op });
            }
            Event::Kernel(name, caller, kernel) => {
                let name = self.name(&name);
                let launcher = caller.map(|it| Launcher {
                    name: self.writer.name(it.name),
                    stack: it.stack.map(|stack| self.stack(stack)),
                    phase: it.phase,
                });
                self.writer.emit(Kernel { name, launcher, ..kernel });
            }
            Event::DeviceWait(name, wait) => {
                let name = self.writer.name(name);
                self.writer.emit(DeviceWait { name, ..wait });
            }
            Event::QueueMark(mark) => self.writer.emit(mark),
            Event::GpuReading(reading) => self.writer.emit(reading),
            Event::Range { name, thread, kind, start, duration_ns } => {
                let name = self.writer.name(&name);
                self.writer.emit(Range { name, thread, kind, start, duration_ns });
            }
            Event::Mark { thread, stack, kind } => {
                let stack = stack.map(|stack| self.stack(stack));
                self.writer.emit(Mark { thread, stack, kind });
            }
            Event::LoopEntry { thread, stack, line } => {
                let stack = self.stack(stack);
                self.writer.emit(LoopEntry { thread, stack, line });
            }
            Event::StepEnd(stack, end) => {
                let stack = stack.map(|stack| self.stack(stack));
                self.writer.emit(StepEnd { stack, ..end });
            }
            Event::CountedSteps(stack, counted) => {
                let stack = stack.map(|stack| self.stack(stack));
                self.writer.emit(CountedSteps { stack, ..counted });
            }
            Event::Test(name, time) => {
                let name = name.map(|name| self.writer.name(&name));
                self.writer.emit(Test { name, time });
            }
            Event::Compiler(event) => self.compiler(event),
            Event::StepDoubts(doubts) => self.writer.emit(doubts),
            Event::StepRevision(revision) => self.writer.emit(revision),
            Event::Load { path, stack, load } => {
                if self.tables.file_names.admits(path) {
                    let (resource, stack) =
                        (self.writer.name(path), stack.map(|it| self.stack(it)));
                    self.writer.emit(Load { resource, stack, ..*load });
                }
            }
            Event::StepBegin(begin) => self.writer.emit(begin),
            Event::Skipped(skipped) => self.writer.emit(skipped),
            Event::Collection(collection) => self.writer.emit(collection),
            Event::Escape(escape) => self.writer.emit(escape),
            Event::Alloc(alloc) => self.writer.emit(alloc),
            Event::Free(free) => self.writer.emit(free),
            Event::Gauges(gauges) => self.writer.emit(gauges),
            Event::Holding(module, holding) => {
                let module = module.map(|module| self.writer.name(&module));
                self.writer.emit(dltop_trace::Holding { module, ..holding });
            }
            Event::BackwardEnd(end) => self.writer.emit(end),
            Event::Collected(collected) => self.writer.emit(collected),
            Event::Exit(exit) => self.writer.emit(exit),
            Event::Resident(resident) => self.writer.emit(resident),
            Event::FailedAlloc(stack, failed) => {
                let stack = stack.map(|stack| self.stack(stack));
                self.writer.emit(dltop_trace::FailedAlloc { stack, ..failed });
            }
            Event::Training(event) => self.training(*event),
            Event::BlindSpot(sentence) => self.writer.blind_spot(&sentence),
        }
    }
}

impl<'a> Encoder<'a> {
    pub fn new(writer: &'a mut Writer, tables: &'a mut Tables) -> Self {
        Self { writer, tables }
    }

    /// Counts the recordings that have begun.
    pub fn epoch(&self) -> u64 {
        self.writer.epoch()
    }

    #[inline]
    pub fn name(&mut self, name: &Name) -> NameId {
        match name {
            Name::Other(text) => self.writer.name(text),
            Name::BuiltIn(number, text) => {
                let known = self.tables.names.get(*number as usize).copied().flatten();
                known.unwrap_or_else(|| self.define_name(*number, text))
            }
        }
    }

    #[cold]
    fn define_name(&mut self, number: u32, text: &str) -> NameId {
        *slot(&mut self.tables.names, number).insert(self.writer.name(text))
    }

    /// Any event, through one copy of the code.
    #[inline(never)]
    pub fn push_any(&mut self, event: Event<'_>) {
        self.push(event);
    }

    /// Writes an op's records. The debugger must see the op's own before it is written, as `examine`.
    pub fn op(&mut self, op: &TopLevelOp, examine: impl FnOnce(&mut Writer, &Op)) {
        let TopLevelOp { id, value, flags, forward, start, duration_ns, .. } = *op;
        let (thread, phase) = (op.context.thread, op.context.phase);
        let (mut inputs, mut outputs) = (SmallVec::new(), SmallVec::new());
        for (argument, meta) in op.inputs() {
            inputs.push(Input {
                producer: argument.contents.producer,
                output: argument.contents.output,
                value: argument.contents.value,
                layout: self.tables.layouts.of(self.writer, meta),
                offset: meta.offset,
                flags: argument.flags,
            });
        }
        for result in &op.results {
            let Some(meta) = &result.tensor.meta else { continue };
            let mut flags = TensorFlags::empty();
            let is_written = result.alias_of.is_some_and(|index| op.arguments[index].is_written());
            flags.set(TensorFlags::WRITTEN, is_written);
            flags.set(TensorFlags::REQUIRES_GRAD, result.tensor.requires_grad);
            outputs.push(Output { layout: self.tables.layouts.of(self.writer, meta), flags });
        }
        if !flags.contains(OpFlags::VIEW) {
            if !op.scalars.is_empty() {
                self.writer.scalars(thread, &op.scalars);
            }
            for ((argument, _), input) in op.inputs().zip(0..).filter(|((it, _), _)| it.cast_ns > 0)
            {
                self.writer.emit(Cast { thread, input, duration_ns: argument.cast_ns });
            }
        }
        if !op.facts.is_empty() {
            self.writer.emit(Content { op: id, facts: op.facts.clone() });
        }
        let name = self.name(&op.name);
        let record = Op {
            id,
            name,
            thread,
            stack: op.stack.map(|stack| self.stack(stack)),
            scope: op.scope.as_deref().map(|scope| self.writer.name(scope)),
            phase,
            flags,
            value,
            forward,
            inputs,
            outputs,
            start,
            duration_ns,
        };
        examine(self.writer, &record);
        self.writer.op(&record);
    }

    fn training(&mut self, TrainingEvent { mut record, names, stack }: TrainingEvent) {
        let names = names.map(|name| name.map(|name| self.writer.name(&name)));
        record.set_training_references(names, stack.map(|stack| self.stack(stack)));
        self.writer.emit(record);
    }

    fn compiler(&mut self, event: CompilerEvent) {
        macro_rules! emit {
            ($stack:ident, $record:ident) => {{
                $record.stack = self.stack($stack);
                self.writer.emit($record);
            }};
        }
        match event {
            CompilerEvent::Compilation(stack, mut record) => emit!(stack, record),
            CompilerEvent::Lines(stack, mut record) => emit!(stack, record),
            CompilerEvent::GraphBreak(stack, mut record) => emit!(stack, record),
            CompilerEvent::Call(stack, mut record) => emit!(stack, record),
        }
    }

    #[inline]
    pub fn stack(&mut self, stack: &'static Stack) -> StackId {
        let known = self.tables.stacks.get(stack.number as usize).copied().flatten();
        known.unwrap_or_else(|| self.define_stack(stack))
    }

    #[cold]
    fn define_stack(&mut self, stack: &'static Stack) -> StackId {
        let frames: Vec<_> = std::iter::successors(Some(stack), |stack| stack.caller).collect();
        let mut caller = None;
        for Stack { number, file, place, .. } in frames.into_iter().rev() {
            caller = Some(*slot(&mut self.tables.stacks, *number).get_or_insert_with(|| {
                let location = Location {
                    file: self.writer.name(&file.name),
                    function: Some(self.writer.name(&place.function)),
                    line: place.line,
                    column: place.column,
                    end_column: place.end_column,
                    owner: file.owner,
                };
                if let Some(text) = &file.text {
                    self.writer.source(location.file, text.clone());
                }
                self.writer.stack(caller, location)
            }));
        }
        caller.unwrap_or_default()
    }
}

#[inline]
fn slot<T: Clone>(table: &mut Vec<Option<T>>, number: u32) -> &mut Option<T> {
    if table.len() <= number as usize {
        table.resize(number as usize + 1, None);
    }
    &mut table[number as usize]
}
