//! Keeps a dataset of a million files from filling the trace's table of names.

use std::hash::BuildHasher;

use dltop_trace::GenerationalMap;
use foldhash::HashSet;
use foldhash::fast::FixedState;

/// Past this many files, one is recorded only if it is loaded again soon.
const MAX_FIRST_LOADS: usize = 1 << 12;
/// Past this many, no new one is.
const MAX_FILES: usize = 1 << 15;

/// It holds the hashes of paths.
pub struct FileNames {
    admitted: HashSet<u64>,
    recent: GenerationalMap<u64, ()>,
}

impl Default for FileNames {
    fn default() -> Self {
        Self { admitted: HashSet::default(), recent: GenerationalMap::new(MAX_FIRST_LOADS) }
    }
}

impl FileNames {
    /// Whether a load of this file is recorded.
    pub fn admits(&mut self, path: &str) -> bool {
        let hash = FixedState::default().hash_one(path);
        let limit = if self.recent.get(hash).is_some() { MAX_FILES } else { MAX_FIRST_LOADS };
        if self.admitted.len() < limit {
            self.admitted.insert(hash);
        }
        self.recent.insert(hash, ());
        self.admitted.contains(&hash)
    }
}
