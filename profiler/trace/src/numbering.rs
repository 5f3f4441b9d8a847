//! Numbers the names and stacks of a stream that has one segment.

use foldhash::HashMap;

use crate::{Frame, Location, Name, NameId, Record, StackId};

/// Each method gives `define` the definition of what it has not met before.
#[derive(Default)]
pub struct Numbering {
    names: HashMap<String, NameId>,
    stacks: HashMap<(Option<StackId>, Location), StackId>,
}

impl Numbering {
    /// The number of a name.
    pub fn name(&mut self, text: &str, define: impl FnOnce(Record)) -> NameId {
        if let Some(&id) = self.names.get(text) {
            return id;
        }
        let id = NameId(self.names.len() as u32);
        self.names.insert(text.to_owned(), id);
        define(Name { id, text: text.into() }.into());
        id
    }

    /// The number of the stack that is a frame on top of `caller`.
    pub fn stack(
        &mut self,
        caller: Option<StackId>,
        location: Location,
        define: impl FnOnce(Record),
    ) -> StackId {
        let id = StackId(self.stacks.len() as u32);
        *self.stacks.entry((caller, location)).or_insert_with(|| {
            define(Frame { id, caller, location }.into());
            id
        })
    }

    /// Whether it has met a name.
    pub fn has_name(&self, text: &str) -> bool {
        self.names.contains_key(text)
    }

    /// Whether it has met no name.
    pub fn is_empty(&self) -> bool {
        self.names.is_empty()
    }
}
