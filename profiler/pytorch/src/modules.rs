//! Names the module that an op runs in by its path of attributes: `Bert.encoder.layer.3.attention`.
//!
//! Attributes can be read only with the GIL, which an op does not hold. So paths are worked out as
//! modules are called, for as long as new ones turn up, and an op only looks its own up.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU32, Ordering};

use dltop_record::Writer;
use dltop_trace::NameId;
use foldhash::HashMap;
use foldhash::fast::FixedState;

use crate::python::Python;

/// The calls that are looked at after the last new module.
const PATIENCE: u32 = 2048;
/// The descendants among which a module is looked for.
const MOST_SEARCHED: usize = 4096;
/// Modules that are made anew in each step would otherwise fill the table.
const MOST_PATHS: usize = 1 << 16;

static CALLS_TO_LOOK_AT: AtomicU32 = AtomicU32::new(PATIENCE);

/// Whether the call of a module that is starting should be looked at.
pub fn are_wanted() -> bool {
    let left = CALLS_TO_LOOK_AT.load(Ordering::Relaxed);
    // Callers hold the GIL, and a count that an op overwrites is none the worse.
    CALLS_TO_LOOK_AT.store(left.saturating_sub(1), Ordering::Relaxed);
    left > 0
}

#[derive(Default)]
pub struct Modules {
    /// By [`digest`], with whether the name has attributes and not only classes.
    paths: HashMap<u64, (NameId, bool)>,
}

/// Tells apart chains of modules, each called by the one before. It is 0 for none.
pub fn digest(python: &Python, chain: &[usize]) -> u64 {
    chain.iter().fold(0, |digest, &module| {
        FixedState::default().hash_one((digest, module, python.class(module)))
    })
}

impl Modules {
    /// The name of a chain. One that has not been seen with the GIL goes by its classes.
    pub fn name(
        &mut self,
        writer: &mut Writer,
        python: &Python,
        chain: &[usize],
        digest: u64,
    ) -> NameId {
        if let Some(&(name, _)) = self.paths.get(&digest) {
            return name;
        }
        let classes: Vec<_> = chain.iter().map(|&module| python.class_name(module)).collect();
        self.insert(digest, writer.name(&classes.join(".")), false)
    }

    pub fn learn(
        &mut self,
        writer: &mut Writer,
        python: &Python,
        chain: &[usize],
        children: impl Fn(usize) -> Vec<(String, usize)>,
    ) {
        let digest = digest(python, chain);
        let Some(&root) =
            chain.first().filter(|_| !matches!(self.paths.get(&digest), Some((_, true))))
        else {
            return;
        };
        let mut path = python.class_name(root);
        for pair in chain.windows(2).filter(|pair| pair[0] != pair[1]) {
            path = format!(
                "{path}.{}",
                find(pair[0], pair[1], &children).unwrap_or_else(|| python.class_name(pair[1]))
            );
        }
        self.insert(digest, writer.name(&path), true);
    }

    fn insert(&mut self, digest: u64, name: NameId, has_attributes: bool) -> NameId {
        CALLS_TO_LOOK_AT.store(PATIENCE, Ordering::Relaxed);
        if self.paths.len() == MOST_PATHS {
            self.paths.clear();
        }
        self.paths.insert(digest, (name, has_attributes));
        name
    }
}

/// The attributes that lead from one module to another. Containers such as `ModuleList` lie between
/// without being called.
fn find(
    parent: usize,
    wanted: usize,
    children: impl Fn(usize) -> Vec<(String, usize)>,
) -> Option<String> {
    let mut pending = VecDeque::from(children(parent));
    for _ in 0..MOST_SEARCHED {
        let (path, module) = pending.pop_front()?;
        if module == wanted {
            return Some(path);
        }
        pending.extend(
            children(module).into_iter().map(|(name, child)| (format!("{path}.{name}"), child)),
        );
    }
    None
}
