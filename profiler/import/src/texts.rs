//! Interns the strings of a trace, so that its events can be small.

use std::hash::Hash;
use std::sync::Arc;

use foldhash::HashMap;

/// The number of the empty string.
pub(crate) const NONE: u32 = 0;
const OVERFLOW: u32 = 1;
const MAX_STRING_BYTES: usize = 64 << 10;
/// Some programs never repeat a name or a shape.
const MAX_TOTAL_BYTES: usize = 64 << 20;
const BYTES_PER_ENTRY: usize = 64;

#[derive(Clone)]
pub(crate) struct StringTable {
    numbers: HashMap<Arc<str>, u32>,
    all: Vec<Arc<str>>,
    bytes: usize,
    pub has_overflowed: bool,
}

impl Default for StringTable {
    fn default() -> Self {
        let mut texts =
            Self { numbers: HashMap::default(), all: Vec::new(), bytes: 0, has_overflowed: false };
        let numbers = ["", "(too many names)"].map(|text| texts.number(text));
        debug_assert_eq!(numbers, [NONE, OVERFLOW]);
        texts
    }
}

impl StringTable {
    pub fn number(&mut self, text: &str) -> u32 {
        let text = &text[..text.floor_char_boundary(MAX_STRING_BYTES)];
        if let Some(&number) = self.numbers.get(text) {
            return number;
        }
        if self.bytes > MAX_TOTAL_BYTES {
            self.has_overflowed = true;
            return OVERFLOW;
        }
        self.bytes += text.len() + BYTES_PER_ENTRY;
        let (number, text) = (self.all.len() as u32, Arc::<str>::from(text));
        self.numbers.insert(text.clone(), number);
        self.all.push(text);
        number
    }

    pub fn any_starts_with(&self, prefix: &str) -> bool {
        self.all.iter().any(|text| text.starts_with(prefix))
    }

    pub fn get(&self, number: u32) -> &Arc<str> {
        &self.all[number as usize]
    }
}

/// Interns the borrowed keys of one piece. They are renumbered when the piece is collected.
pub(crate) struct LocalInterner<K> {
    numbers: HashMap<K, u32>,
    pub all: Vec<K>,
}

impl<K> Default for LocalInterner<K> {
    fn default() -> Self {
        Self { numbers: HashMap::default(), all: Vec::new() }
    }
}

impl<K: Copy + Eq + Hash> LocalInterner<K> {
    pub fn number(&mut self, key: K) -> u32 {
        *self.numbers.entry(key).or_insert_with(|| {
            self.all.push(key);
            self.all.len() as u32 - 1
        })
    }
}
