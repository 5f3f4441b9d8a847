//! Numbers names, stacks and layouts, and defines each in the segments that use it.

use std::sync::Arc;

use dltop_trace::format::Batch;
use dltop_trace::{Frame, Layout, LayoutId, Location, Name, NameId, Source, StackId, TensorType};
use foldhash::HashMap;

/// Programs that put a counter in a range's name would otherwise grow the table for ever.
const MAX_NAMES: usize = 1 << 18;
const MAX_NAME_BYTES: usize = 4096;
const OVERFLOW_NAME: &str = "(too many names)";

/// Names and stacks keep their numbers for the life of the process, so callers may cache them.
#[derive(Default)]
pub(crate) struct Dictionary {
    name_ids: HashMap<Arc<str>, NameId>,
    names: Vec<Entry<Arc<str>>>,
    stack_ids: HashMap<(Option<StackId>, Location), StackId>,
    frames: Vec<Entry<Frame>>,
    sources: HashMap<NameId, Entry<Arc<str>>>,
    /// Emptied with each segment, since some programs never repeat a shape.
    layouts: HashMap<TensorType, LayoutId>,
    /// Counts the segments begun, in all streams.
    pub generation: u64,
}

struct Entry<T> {
    value: T,
    /// The last generation that has its definition.
    defined_in: u64,
}

impl<T> Entry<T> {
    fn new(value: T) -> Self {
        Self { value, defined_in: 0 }
    }

    /// The value, if `generation` has not had its definition yet.
    fn take_for(&mut self, generation: u64) -> Option<&T> {
        (std::mem::replace(&mut self.defined_in, generation) != generation).then_some(&self.value)
    }
}

impl Dictionary {
    pub fn begin_segment(&mut self) {
        self.generation += 1;
        self.layouts.clear();
    }

    pub fn name(&mut self, text: &str) -> NameId {
        let text = &text[..text.floor_char_boundary(MAX_NAME_BYTES)];
        if let Some(&id) = self.name_ids.get(text) {
            return id;
        }
        if self.names.len() >= MAX_NAMES && text != OVERFLOW_NAME {
            return self.name(OVERFLOW_NAME);
        }
        let (id, text) = (NameId(self.names.len() as u32), Arc::<str>::from(text));
        self.name_ids.insert(text.clone(), id);
        self.names.push(Entry::new(text));
        id
    }

    pub fn stack(&mut self, caller: Option<StackId>, location: Location) -> StackId {
        *self.stack_ids.entry((caller, location)).or_insert_with(|| {
            let id = StackId(self.frames.len() as u32);
            self.frames.push(Entry::new(Frame { id, caller, location }));
            id
        })
    }

    pub fn text(&self, id: NameId) -> Option<&str> {
        self.names.get(id.0 as usize).map(|entry| &*entry.value)
    }

    pub fn frame(&self, id: StackId) -> Option<Frame> {
        self.frames.get(id.0 as usize).map(|entry| entry.value)
    }

    pub fn source(&mut self, file: NameId, text: Arc<str>) {
        self.sources.entry(file).or_insert(Entry::new(text));
    }

    pub fn layout(&mut self, tensor: &TensorType, out: &mut Batch) -> LayoutId {
        if let Some(&id) = self.layouts.get(tensor) {
            return id;
        }
        let id = LayoutId(self.layouts.len() as u32);
        self.define_name(tensor.dtype, out);
        self.define_name(tensor.device, out);
        self.layouts.insert(tensor.clone(), id);
        out.push(Layout { id, tensor: tensor.clone() }.into());
        id
    }

    /// How many the segment has.
    #[inline]
    pub fn layouts(&self) -> usize {
        self.layouts.len()
    }

    #[inline]
    pub fn define_name(&mut self, id: NameId, out: &mut Batch) {
        if self.names.get(id.0 as usize).is_some_and(|it| it.defined_in != self.generation) {
            self.write_name(id, out);
        }
    }

    #[cold]
    fn write_name(&mut self, id: NameId, out: &mut Batch) {
        let entry = self.names.get_mut(id.0 as usize);
        if let Some(text) = entry.and_then(|entry| entry.take_for(self.generation)) {
            out.push(Name { id, text: text.clone() }.into());
        }
    }

    /// Defines the frames of a stack that the segment lacks, callers first, with their source.
    #[inline]
    pub fn define_stack(&mut self, id: StackId, out: &mut Batch, sources: &mut Batch) {
        if self.frames.get(id.0 as usize).is_some_and(|it| it.defined_in != self.generation) {
            self.write_stack(id, out, sources);
        }
    }

    #[cold]
    fn write_stack(&mut self, id: StackId, out: &mut Batch, sources: &mut Batch) {
        let mut missing = Vec::new();
        let mut next = Some(id);
        while let Some(&frame) =
            next.and_then(|id| self.frames.get_mut(id.0 as usize)?.take_for(self.generation))
        {
            missing.push(frame);
            next = frame.caller;
        }
        for frame in missing.into_iter().rev() {
            let Location { file, function, .. } = frame.location;
            for name in [file].into_iter().chain(function) {
                self.define_name(name, out);
            }
            let source = self.sources.get_mut(&file);
            if let Some(text) = source.and_then(|entry| entry.take_for(self.generation)) {
                sources.push(Source { file, text: text.clone() }.into());
            }
            out.push(frame.into());
        }
    }
}
