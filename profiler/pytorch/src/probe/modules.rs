//! Names the module that an op runs in by its path of attributes: `Bert.encoder.layer.3.attention`.
//!
//! Attributes can be read only with the GIL, which an op does not hold. So paths are worked out as
//! modules are called, for as long as new ones turn up, and an op only looks its own up.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use dltop_pytorch_core::CallPath;
use foldhash::HashMap;
use foldhash::fast::FixedState;

use super::lock::lock;
use crate::sys::Frames;
use crate::sys::python::{Gil, Object};

/// How many calls are looked at after the last new module.
const CALLS_AFTER_A_NEW_MODULE: u32 = 2048;
/// How many descendants a module is looked for among.
const MAX_SEARCHED: usize = 4096;
/// Modules that are constructed in each step would otherwise fill the table.
const MAX_PATHS: usize = 1 << 16;

#[derive(Default)]
pub struct Modules {
    /// By the hash of the chain of modules. No other lock is taken while this is held.
    paths: Mutex<HashMap<u64, Path>>,
    calls_without_news: AtomicU32,
}

struct Path {
    name: Arc<str>,
    /// Whether the name has attributes, and not only classes.
    has_attributes: bool,
}

impl Modules {
    /// Whether the call of a module that is starting should be looked at.
    pub fn wants_call(&self) -> bool {
        let calls = self.calls_without_news.load(Relaxed);
        // Callers hold the GIL, and it does no harm if an op overwrites the count.
        self.calls_without_news.store(calls.saturating_add(1), Relaxed);
        calls < CALLS_AFTER_A_NEW_MODULE
    }

    /// Gives `path` its module. One that has not been seen with the GIL is named by classes.
    pub fn name(&self, frames: Frames<'_>, path: &mut CallPath) {
        let hash = hash_chain(frames);
        if path.modules == hash {
            return;
        }
        path.modules = hash;
        path.module = frames.modules().last().map_or(0, Object::address);
        path.scope = (hash != 0).then(|| {
            let known = lock(&self.paths).get(&hash).map(|path| path.name.clone());
            known.unwrap_or_else(|| {
                let classes: Vec<_> = frames.modules().map(Object::class_name).collect();
                self.insert(hash, &classes.join("."), false)
            })
        });
    }

    /// Works out the path of the module that is being called.
    pub fn learn<'a>(&self, frames: Frames<'a>, gil: Gil<'a>) {
        let hash = hash_chain(frames);
        if lock(&self.paths).get(&hash).is_some_and(|path| path.has_attributes) {
            return;
        }
        let mut chain = frames.modules();
        let Some(mut parent) = chain.next() else { return };
        let mut name = parent.class_name();
        for module in chain {
            if module.address() != parent.address() {
                let attributes = find(gil, parent, module).unwrap_or_else(|| module.class_name());
                name = format!("{name}.{attributes}");
            }
            parent = module;
        }
        self.insert(hash, &name, true);
    }

    fn insert(&self, hash: u64, name: &str, has_attributes: bool) -> Arc<str> {
        self.calls_without_news.store(0, Relaxed);
        let name = Arc::<str>::from(name);
        let mut paths = lock(&self.paths);
        if paths.len() == MAX_PATHS {
            paths.clear();
        }
        paths.insert(hash, Path { name: name.clone(), has_attributes });
        name
    }
}

/// Tells apart chains of modules, each called by the one before. It is 0 for none.
fn hash_chain(frames: Frames<'_>) -> u64 {
    frames.modules().fold(0, |hash, module| {
        FixedState::default().hash_one((hash, module.address(), module.class()))
    })
}

/// The attributes that lead from one module to another. Containers such as `ModuleList` lie between
/// without being called.
fn find<'a>(gil: Gil<'a>, parent: Object<'a>, wanted: Object<'_>) -> Option<String> {
    let mut pending = VecDeque::from(parent.children(gil));
    for _ in 0..MAX_SEARCHED {
        let (path, module) = pending.pop_front()?;
        if module.address() == wanted.address() {
            return Some(path);
        }
        let children = module.children(gil).into_iter();
        pending.extend(children.map(|(name, child)| (format!("{path}.{name}"), child)));
    }
    None
}
