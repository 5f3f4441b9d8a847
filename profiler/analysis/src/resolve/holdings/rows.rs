//! Gives each holder of memory a row.

use dltop_trace::{NameId, StackId};
use foldhash::HashMap;

use super::levels::Levels;
use crate::Definitions;
use crate::memory::{Holder, Provenance};

/// Past this many, new holders have neither line nor module.
const MAX_ROWS: usize = 1 << 16;
const MAX_SHORTCUTS: usize = 1 << 18;

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub stack: Option<StackId>,
    pub module: Option<NameId>,
    pub provenance: Provenance,
    pub is_on_device: bool,
}

#[derive(Default)]
pub(super) struct Rows {
    /// The first key of each row.
    keys: Vec<Key>,
    by_key: HashMap<Key, u32>,
    /// The same with the file and the line in place of the stack. Many stacks end in one line.
    by_line: HashMap<(Option<(NameId, u32)>, Key), u32>,
}

impl Rows {
    pub fn key(&self, row: u32) -> Key {
        self.keys[row as usize]
    }

    #[inline]
    pub fn find(&mut self, key: Key, levels: &mut Levels, definitions: &Definitions) -> u32 {
        match self.by_key.get(&key) {
            Some(&row) => row,
            None => self.add(key, levels, definitions),
        }
    }

    #[cold]
    fn add(&mut self, asked: Key, levels: &mut Levels, definitions: &Definitions) -> u32 {
        let line_of = |key: Key| {
            let location = definitions.own_location(key.stack);
            (location.map(|at| (at.file, at.line)), Key { stack: None, ..key })
        };
        let has_room = self.keys.len() < MAX_ROWS || self.by_line.contains_key(&line_of(asked));
        let key = if has_room { asked } else { Key { stack: None, module: None, ..asked } };
        let row = *self.by_line.entry(line_of(key)).or_insert_with(|| {
            self.keys.push(key);
            levels.add_row(Holder {
                place: definitions.own_location(key.stack).map(|at| definitions.place(&at)),
                module: key.module.map(|module| definitions.name(module)),
                provenance: key.provenance,
                is_on_device: key.is_on_device,
            })
        });
        if self.by_key.len() == MAX_SHORTCUTS {
            self.by_key.clear();
        }
        self.by_key.insert(asked, row);
        row
    }
}
