//! What a source of events writes through.

use std::sync::Arc;

use dltop_trace::{
    Alloc, BlindSpot, InnerOp, LayoutId, Location, NameId, Op, OpId, Process, Range, Record,
    Scalar, StackId, TensorType, ThreadId,
};

use crate::Limits;
use crate::dictionary::Dictionary;
use crate::stream::{Sealed, Stream};

/// Appends records to memory, with the definitions that they need.
///
/// [`NameId`]s and [`StackId`]s hold for the life of the recorder. A [`LayoutId`] holds only within
/// the call of [`Recorder::write`](crate::Recorder::write) that obtained it.
pub struct Writer {
    process: Process,
    revise: fn(&mut Process),
    dictionary: Dictionary,
    /// The definitions that each segment repeats, whether or not an event refers to them.
    lasting: Vec<Record>,
    stream: Stream,
    epoch: u64,
    ops: u64,
    pub(crate) progress: Progress,
    pub(crate) named_step: Option<String>,
}

/// The step that the next op is in, and what it has allocated, for breakpoints to test.
#[derive(Clone, Copy, Default)]
pub(crate) struct Progress {
    step: Option<u64>,
    /// The step that the latest ones will probably be joined into.
    likely_step: Option<u64>,
    /// Counts the beginnings of steps, whose indices may repeat.
    pub steps_marked: u64,
    pub allocated_bytes: u64,
}

impl Progress {
    pub fn step(&self) -> Option<u64> {
        self.likely_step.or(self.step)
    }

    fn follow(&mut self, event: &Record) {
        match event {
            Record::StepBegin(begin) => {
                self.step = Some(begin.index);
                self.steps_marked += u64::from(self.likely_step.is_none());
            }
            Record::StepDoubts(doubts) => self.likely_step = doubts.likely,
            Record::StepRevision(revision) => {
                self.step = self.step.and(Some(revision.from));
                self.likely_step.take_if(|step| *step >= revision.from);
            }
            Record::StepEnd(_) | Record::Skipped(_) => self.step = None,
            _ => {}
        }
    }
}

impl Writer {
    /// Counts the recordings begun, from 1. When it has changed, what happened in between was not
    /// seen, and every identity must start afresh.
    #[inline]
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// The number that stands for `text`.
    pub fn name(&mut self, text: &str) -> NameId {
        self.dictionary.name(text)
    }

    /// The stack made of a frame at `location` on top of `caller`.
    pub fn stack(&mut self, caller: Option<StackId>, location: Location) -> StackId {
        self.dictionary.stack(caller, location)
    }

    /// Supplies the text of a file. Do so before emitting the first stack that has a frame in it.
    pub fn source(&mut self, file: NameId, text: Arc<str>) {
        self.dictionary.source(file, text);
    }

    /// The number that stands for a tensor's type.
    pub fn layout(&mut self, tensor: &TensorType) -> LayoutId {
        self.dictionary.layout(tensor, &mut self.stream.definitions)
    }

    /// The next id, for an op or for a value from outside. Take an op's after those of its inputs.
    pub fn next_op(&mut self) -> OpId {
        self.ops += 1;
        OpId(self.ops)
    }

    /// Names something that cannot be seen. Each sentence is recorded once a segment.
    pub fn blind_spot(&mut self, sentence: &str) {
        let is_it =
            |known: &Record| matches!(known, Record::BlindSpot(it) if *it.text == *sentence);
        if !self.lasting.iter().any(is_it) {
            self.define(BlindSpot { text: sentence.into() }.into());
        }
    }

    pub(crate) fn define(&mut self, definition: Record) {
        self.lasting.push(definition.clone());
        self.stream.definitions.push(definition);
    }

    /// Begins a segment if [`Config::revise`](crate::Config::revise) changes what the last one said.
    pub fn revise_process(&mut self) {
        let before = self.process.clone();
        (self.revise)(&mut self.process);
        if self.process != before {
            self.begin_segment();
        }
    }

    /// The `FILE:LINE` of the loop or function whose passes are this recording's steps, if the user
    /// has named one.
    pub fn named_step(&self) -> Option<&str> {
        self.named_step.as_deref()
    }

    /// Appends an event.
    #[inline(always)]
    pub fn emit(&mut self, event: impl Into<Record>) {
        match &event.into() {
            Record::Op(op) => self.op(op),
            Record::InnerOp(op) => self.inner_op(op),
            Record::Range(range) => self.range(range),
            Record::Alloc(alloc) => self.alloc(alloc),
            Record::Free(free) => self.stream.append(|events| events.push_free(free)),
            event => self.append(event),
        }
    }

    /// [`Writer::emit`] for an op, which need not be moved.
    pub fn op(&mut self, op: &Op) {
        self.define_for([Some(op.name), op.scope], op.stack);
        self.progress.allocated_bytes = 0;
        self.stream.append(|events| events.push_op(op));
    }

    /// [`Writer::emit`] for [`Scalars`](dltop_trace::Scalars).
    #[inline]
    pub fn scalars(&mut self, thread: ThreadId, values: &[(u8, Scalar)]) {
        self.stream.append(|events| events.push_scalars(thread, values));
    }

    fn inner_op(&mut self, op: &InnerOp) {
        self.define_for([Some(op.name), None], None);
        self.stream.append(|events| events.push_inner_op(op));
    }

    fn range(&mut self, range: &Range) {
        self.define_for([Some(range.name), None], None);
        self.stream.append(|events| events.push_range(range));
    }

    fn alloc(&mut self, alloc: &Alloc) {
        self.progress.allocated_bytes += alloc.bytes;
        self.stream.append(|events| events.push_alloc(alloc));
    }

    /// Changes with each segment. A [`LayoutId`] holds for as long as this stays the same.
    #[inline]
    pub fn generation(&self) -> u64 {
        self.dictionary.generation
    }

    fn append(&mut self, event: &Record) {
        let (names, stack) = event.references();
        self.define_for(names, stack);
        self.progress.follow(event);
        self.stream.push(event);
    }

    /// Defines in this segment what an event refers to.
    #[inline(always)]
    fn define_for(&mut self, names: [Option<NameId>; 2], stack: Option<StackId>) {
        let Stream { definitions, sources, .. } = &mut self.stream;
        for name in names {
            name.inspect(|&name| self.dictionary.define_name(name, definitions));
        }
        stack.inspect(|&stack| self.dictionary.define_stack(stack, definitions, sources));
    }

    pub(crate) fn new(process: Process, revise: fn(&mut Process), limits: Limits) -> Self {
        Self {
            process,
            revise,
            dictionary: Dictionary::default(),
            lasting: Vec::new(),
            stream: Stream::new(limits),
            epoch: 0,
            ops: 0,
            progress: Progress::default(),
            named_step: None,
        }
    }

    pub(crate) fn text(&self, name: NameId) -> &str {
        self.dictionary.text(name).unwrap_or_default()
    }

    /// The frames of a stack, innermost first.
    pub(crate) fn frames(&self, stack: Option<StackId>) -> impl Iterator<Item = Location> {
        let frame = |stack: Option<StackId>| self.dictionary.frame(stack?);
        std::iter::successors(frame(stack), move |it| frame(it.caller)).map(|it| it.location)
    }

    pub(crate) fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Each call of [`Recorder::write`](crate::Recorder::write) starts with this. It ends the life of
    /// every [`LayoutId`].
    #[inline]
    pub fn begin_segment_if_full(&mut self) {
        if self.stream.wants_new_segment(self.dictionary.layouts()) {
            self.begin_segment();
        }
    }

    pub(crate) fn begin_stream(&mut self, limits: Limits) {
        self.epoch += 1;
        self.progress =
            Progress { steps_marked: self.progress.steps_marked, ..Progress::default() };
        self.stream = Stream::new(limits);
        self.open_segment();
    }

    #[cold]
    pub(crate) fn begin_segment(&mut self) {
        self.stream.begin_segment();
        self.open_segment();
    }

    pub(crate) fn drain(&mut self) -> Vec<Sealed> {
        self.stream.drain()
    }

    fn open_segment(&mut self) {
        self.dictionary.begin_segment();
        (self.revise)(&mut self.process);
        self.stream.definitions.push(self.process.clone().into());
        for definition in &self.lasting {
            self.stream.definitions.push(definition.clone());
        }
    }
}
