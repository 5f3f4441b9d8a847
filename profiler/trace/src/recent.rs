//! A map that remembers this step and the one before.

use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::mem;

use foldhash::HashMap;

/// A map of bounded size that forgets what has gone unused for a whole generation.
///
/// Call [`GenerationalMap::age`] once a step. A step that outgrows the limit also ages the map, so its
/// contents depend on counts alone, never on a clock.
#[derive(Debug, Clone)]
pub struct GenerationalMap<K, V> {
    current: HashMap<K, V>,
    previous: HashMap<K, V>,
    limit: usize,
}

impl<K: Eq + Hash + Copy, V> GenerationalMap<K, V> {
    /// A map that holds at most `limit` entries a generation.
    pub fn new(limit: usize) -> Self {
        Self { current: HashMap::default(), previous: HashMap::default(), limit }
    }

    /// Looks `key` up, which counts as a use.
    pub fn get(&mut self, key: K) -> Option<&mut V> {
        self.make_room();
        match self.current.entry(key) {
            Entry::Occupied(entry) => Some(entry.into_mut()),
            Entry::Vacant(entry) => self.previous.remove(&key).map(|value| entry.insert(value)),
        }
    }

    /// Adds or replaces an entry.
    pub fn insert(&mut self, key: K, value: V) {
        self.make_room();
        self.current.insert(key, value);
    }

    /// Forgets one entry.
    pub fn remove(&mut self, key: K) {
        self.current.remove(&key);
        self.previous.remove(&key);
    }

    /// Starts a generation, and forgets what the one just ended did not use.
    pub fn age(&mut self) {
        mem::swap(&mut self.current, &mut self.previous);
        self.current.clear();
    }

    /// Forgets everything.
    pub fn clear(&mut self) {
        self.current.clear();
        self.previous.clear();
    }

    fn make_room(&mut self) {
        if self.current.len() >= self.limit {
            self.age();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn use_keeps_an_entry_and_a_generation_without_use_drops_it() {
        let mut map = GenerationalMap::new(100);
        map.insert("used", 1);
        map.insert("idle", 2);
        map.age();
        assert_eq!(map.get("used"), Some(&mut 1));
        map.age();
        assert_eq!(map.get("used"), Some(&mut 1));
        assert_eq!(map.get("idle"), None);
    }

    #[test]
    fn the_size_is_bounded_without_steps() {
        let mut map = GenerationalMap::new(10);
        (0..1000).for_each(|key| map.insert(key, ()));
        assert!(map.current.len() + map.previous.len() <= 20);
        assert!(map.get(999).is_some());
    }
}
