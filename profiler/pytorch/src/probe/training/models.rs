//! The program's models: their names, their layers and their modes.

use std::sync::Arc;

use dltop_trace::ModeFlags;
use foldhash::{HashMap, HashSet};

use crate::sys::python::{Gil, Named, Object, Weak};

/// Further models, and further modules of one, are left out.
const MAX_MODELS: usize = 64;
const MAX_MODULES: usize = 1 << 13;
/// A program may construct a model in every step. Past the first, one in so many calls is looked at.
const FREE_DISCOVERIES: u64 = 64;
const CALLS_FOR_A_DISCOVERY: u64 = 64;
/// These stand for the module inside them, so they add nothing to its path.
const WRAPPED: [&str; 4] =
    ["module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"];

/// A module that lies in no other. It may never be called itself, as a `ModuleList` is not.
pub struct Root {
    pub name: Arc<str>,
    pub module: Weak,
}

pub struct Layer {
    pub name: Arc<str>,
    /// Its address, or 0.
    pub parent: usize,
    pub is_leaf: bool,
}

/// A module that is called from outside any other.
pub struct Model {
    pub name: Arc<str>,
    module: Weak,
    /// Each of these is kept without gradients, and with them.
    pub calls: [u64; 2],
    last_mode: [Option<bool>; 2],
    /// Its calls with no gradients since the backward pass with that number.
    row: (u64, u64),
    /// What its layers do in evaluation mode, and in training mode.
    flags: [Option<ModeFlags>; 2],
}

#[derive(Default)]
pub struct Models {
    pub roots: Vec<Root>,
    /// Both are by the module's address.
    pub layers: HashMap<usize, Layer>,
    pub called: HashMap<usize, Model>,
    calls: u64,
    discoveries: u64,
}

/// A module as [`walk`] finds it.
pub struct Found<'a> {
    pub name: Arc<str>,
    pub module: Object<'a>,
    parent: usize,
    is_leaf: bool,
}

/// A module and all that are in it, each once and after its parent.
pub fn walk<'a>(gil: Gil<'a>, name: Arc<str>, root: Object<'a>) -> Vec<Found<'a>> {
    let (mut found, mut seen, mut pending) =
        (Vec::new(), HashSet::default(), vec![(name, root, 0)]);
    // These come last, since a list may only repeat modules that have a place in the tree.
    let (mut listed, class) = (Vec::new(), Object::module_class(gil));
    while let Some((name, module, parent)) =
        pending.pop().or_else(|| listed.pop()).filter(|_| found.len() < MAX_MODULES)
    {
        if !seen.insert(module.address()) {
            continue;
        }
        let children = module.children(gil);
        let in_lists = class.map(|class| module.listed_modules(gil, class)).unwrap_or_default();
        let is_leaf = children.is_empty() && in_lists.is_empty();
        listed.extend(
            in_lists
                .into_iter()
                .rev()
                .map(|(key, it)| (format!("{name}.{key}").into(), it, module.address())),
        );
        let is_wrapper = matches!(&children[..], [(only, _)] if WRAPPED.contains(&only.as_str()));
        pending.extend(children.into_iter().rev().map(|(key, child)| {
            let path = if is_wrapper { name.clone() } else { format!("{name}.{key}").into() };
            (path, child, module.address())
        }));
        found.push(Found { name, module, parent, is_leaf });
    }
    found
}

impl Models {
    pub fn knows<'a>(&mut self, gil: Gil<'a>, module: Object<'a>) -> bool {
        self.calls += 1;
        // A live object at the same address is the same object.
        self.called.get(&module.address()).is_some_and(|model| model.module.get(gil).is_some())
    }

    /// Adds a module that is being called. Returns its root, if that is new.
    pub fn discover<'a>(
        &mut self,
        gil: Gil<'a>,
        module: Object<'a>,
        owner: impl FnOnce() -> Option<Named<'a>>,
    ) -> Option<(Arc<str>, Object<'a>)> {
        let is_affordable =
            self.discoveries < FREE_DISCOVERIES + self.calls / CALLS_FOR_A_DISCOVERY;
        if !is_affordable
            || module.children(gil).is_empty()
                && module.parameters(gil).is_empty()
                && !module.drops_elements(gil)
        {
            return None;
        }
        self.discoveries += 1;
        self.refresh(gil);
        let mut new_root = None;
        if !self.layers.contains_key(&module.address()) && self.roots.len() < MAX_MODELS {
            let root = owner().unwrap_or_else(|| Named { name: module.class_name(), module });
            let is_free = |name: &String| self.roots.iter().all(|root| *root.name != **name);
            let numbered = (2..).map(|number| format!("{}#{number}", root.name));
            let name: Arc<str> =
                std::iter::once(root.name.clone()).chain(numbered).find(is_free)?.into();
            self.roots.push(Root { name: name.clone(), module: root.module.downgrade(gil)? });
            self.refresh(gil);
            new_root = Some((name, root.module));
        }
        let name = self.layers.get(&module.address())?.name.clone();
        let (calls, last_mode, row, flags) = Default::default();
        let model = Model { name, module: module.downgrade(gil)?, calls, last_mode, row, flags };
        self.called.insert(module.address(), model);
        new_root
    }

    /// Forgets the dead, and lists the layers anew, as the program may have changed them. Returns each
    /// root's name and modules. A module that two have counts for the first.
    pub fn refresh<'a>(&mut self, gil: Gil<'a>) -> Vec<(Arc<str>, Vec<Found<'a>>)> {
        self.roots
            .extract_if(.., |root| root.module.get(gil).is_none())
            .for_each(|it| it.module.release(gil));
        self.called
            .extract_if(|_, model| model.module.get(gil).is_none())
            .for_each(|(_, it)| it.module.release(gil));
        self.called.values_mut().for_each(|model| model.flags = [None; 2]);
        self.layers.clear();
        let mut trees = Vec::new();
        for root in &self.roots {
            let mut found =
                root.module.get(gil).map(|it| walk(gil, root.name.clone(), it)).unwrap_or_default();
            found.retain(|it| !self.layers.contains_key(&it.module.address()));
            for Found { name, module, parent, is_leaf } in &found {
                self.layers.insert(
                    module.address(),
                    Layer { name: name.clone(), parent: *parent, is_leaf: *is_leaf },
                );
            }
            trees.push((root.name.clone(), found));
        }
        trees
    }
}

impl Model {
    /// Counts a call, and returns its mode if that is news. `backward_passes` counts those so far.
    pub fn note_call<'a>(
        &mut self,
        gil: Gil<'a>,
        module: Object<'a>,
        has_gradients: bool,
        backward_passes: u64,
    ) -> Option<ModeFlags> {
        let (is_training, slot) = (module.is_training(gil), usize::from(has_gradients));
        self.calls[slot] += 1;
        let has_changed = self.last_mode[slot].replace(is_training) != Some(is_training);
        let goes_on = !has_changed && self.row.0 == backward_passes;
        self.row = (
            backward_passes,
            if has_gradients {
                0
            } else if goes_on {
                self.row.1 + 1
            } else {
                1
            },
        );
        let is_in_a_row = self.row.1 == 3 && is_training;
        (has_changed || is_in_a_row).then(|| {
            let mut flags = *self.flags[usize::from(is_training)]
                .get_or_insert_with(|| mode_of_layers(gil, module));
            flags.set(ModeFlags::GRADIENTS, has_gradients);
            flags.set(ModeFlags::TRAINING, is_training);
            flags.set(ModeFlags::IN_A_ROW, is_in_a_row);
            flags
        })
    }
}

fn mode_of_layers<'a>(gil: Gil<'a>, model: Object<'a>) -> ModeFlags {
    let mut flags = ModeFlags::empty();
    for Found { module, .. } in walk(gil, "".into(), model) {
        for (applies, has, does) in [
            (module.drops_elements(gil), ModeFlags::HAS_DROPOUT, ModeFlags::DROPS),
            (
                module.has_running_statistics(gil),
                ModeFlags::HAS_STATISTICS,
                ModeFlags::MOVES_STATISTICS,
            ),
        ] {
            if applies {
                flags |= if module.is_training(gil) { has | does } else { has };
            }
        }
    }
    flags
}
