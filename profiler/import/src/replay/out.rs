//! Writes records, each after the definitions that it needs.

use dltop_trace::{
    Frame, Layout, LayoutId, Location, Name, NameId, OpId, Record, StackId, TensorType, Timestamp,
};
use foldhash::HashMap;

use crate::texts::StringTable;

/// Past this many frames, an op with a new stack gets no stack.
const MAX_FRAMES: usize = 1 << 19;

pub(super) struct RecordWriter<'a> {
    sink: &'a mut dyn FnMut(Record),
    pub names: StringTable,
    is_defined: Vec<bool>,
    frames: Vec<Frame>,
    stacks: HashMap<(Option<StackId>, Location, u64), StackId>,
    layouts: HashMap<TensorType, LayoutId>,
    last_op: u64,
    is_timed: bool,
}

impl<'a> RecordWriter<'a> {
    pub fn new(sink: &'a mut dyn FnMut(Record), names: StringTable, is_timed: bool) -> Self {
        Self {
            sink,
            names,
            is_defined: Vec::new(),
            frames: Vec::new(),
            stacks: HashMap::default(),
            layouts: HashMap::default(),
            last_op: 0,
            is_timed,
        }
    }

    #[inline]
    pub fn emit(&mut self, record: impl Into<Record>) {
        (self.sink)(record.into());
    }

    pub fn time(&self, time: u64) -> Timestamp {
        Timestamp(self.duration(time))
    }

    pub fn duration(&self, duration: u64) -> u64 {
        if self.is_timed { duration } else { 0 }
    }

    pub fn next_op(&mut self) -> OpId {
        self.last_op += 1;
        OpId(self.last_op)
    }

    #[inline]
    pub fn name(&mut self, number: u32) -> NameId {
        let index = number as usize;
        if self.is_defined.get(index) != Some(&true) {
            self.is_defined.resize(self.is_defined.len().max(index + 1), false);
            self.is_defined[index] = true;
            self.emit(Name { id: NameId(number), text: self.names.get(number).clone() });
        }
        NameId(number)
    }

    pub fn text(&mut self, text: &str) -> NameId {
        let number = self.names.number(text);
        self.name(number)
    }

    /// Stacks that differ only in their `variant` look the same, and are different sites.
    pub fn stack(
        &mut self,
        caller: Option<StackId>,
        location: Location,
        variant: u64,
    ) -> Option<StackId> {
        if let Some(&known) = self.stacks.get(&(caller, location, variant)) {
            return Some(known);
        }
        if self.frames.len() >= MAX_FRAMES {
            return None;
        }
        let id = StackId(self.frames.len() as u32);
        self.stacks.insert((caller, location, variant), id);
        self.frames.push(Frame { id, caller, location });
        self.emit(Frame { id, caller, location });
        Some(id)
    }

    pub fn variant(&mut self, stack: StackId, variant: u64) -> Option<StackId> {
        let Frame { caller, location, .. } = self.frames[stack.0 as usize];
        self.stack(caller, location, variant)
    }

    pub fn layout(&mut self, tensor: TensorType) -> LayoutId {
        let id = LayoutId(self.layouts.len() as u32);
        *self.layouts.entry(tensor).or_insert_with_key(|tensor| {
            (self.sink)(Layout { id, tensor: tensor.clone() }.into());
            id
        })
    }
}
