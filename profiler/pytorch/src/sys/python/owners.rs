//! Finds the tensors that modules and optimisers own. It runs none of the program's code.

use std::ffi::CStr;

use super::frames::Frames;
use super::objects::{Gil, Object, Objects};
use crate::sys::Tensor;

/// How deep in lists and dicts an optimiser's state is looked for.
const MAX_DEPTH: usize = 3;
/// How far out the frame of an optimiser's `step` is looked for.
const MAX_FRAMES: usize = 12;

impl<'a> Object<'a> {
    pub fn parameters(self, gil: Gil<'a>) -> Vec<Tensor<'a>> {
        self.tensors_in(gil, c"_parameters")
    }

    pub fn buffers(self, gil: Gil<'a>) -> Vec<Tensor<'a>> {
        self.tensors_in(gil, c"_buffers")
    }

    /// The tensors that an optimiser updates.
    pub fn updated(self, gil: Gil<'a>) -> Vec<Tensor<'a>> {
        let mut found = Vec::new();
        for group in self.field(gil, c"param_groups").into_iter().flat_map(|it| it.items(gil)) {
            if let Some(parameters) = group.entry(gil, c"params") {
                parameters.find_tensors(gil, 1, &mut found);
            }
        }
        found
    }

    /// The tensors of an optimiser's state, each list with the parameter that it serves.
    pub fn state(self, gil: Gil<'a>) -> Vec<(Option<Tensor<'a>>, Vec<Tensor<'a>>)> {
        let entries = self.field(gil, c"state").into_iter().flat_map(|state| state.pairs(gil));
        let of_entry = |(key, value): (Self, Self)| {
            let mut found = Vec::new();
            value.find_tensors(gil, MAX_DEPTH, &mut found);
            (key.tensor(gil), found)
        };
        entries.map(of_entry).collect()
    }

    fn tensors_in(self, gil: Gil<'a>, name: &CStr) -> Vec<Tensor<'a>> {
        let pairs = self.field(gil, name).into_iter().flat_map(|table| table.pairs(gil));
        pairs.filter_map(|(_, value)| value.tensor(gil)).collect()
    }

    pub(super) fn find_tensors(self, gil: Gil<'a>, depth: usize, found: &mut Vec<Tensor<'a>>) {
        let mut inner = self.items(gil);
        inner.extend(self.pairs(gil).into_iter().map(|(_, value)| value));
        if inner.is_empty() {
            found.extend(self.tensor(gil));
        } else if depth > 0 {
            inner.into_iter().for_each(|it| it.find_tensors(gil, depth - 1, found));
        }
    }

    pub(super) fn tensor(self, gil: Gil<'a>) -> Option<Tensor<'a>> {
        Objects::get()?.tensor(gil, self)
    }
}

impl<'a> Frames<'a> {
    /// The optimiser whose `step` is running. Torch wraps that method of every subclass.
    pub fn optimizer(self, gil: Gil<'a>) -> Option<Object<'a>> {
        let mut depths = (0..self.positions().len()).rev().take(MAX_FRAMES);
        self.local(gil, depths.find(|&depth| self.is_updating(depth))?, "self")
    }

    pub(super) fn is_updating(self, depth: usize) -> bool {
        self.runs(depth, "wrapper", "/optim/optimizer.py")
    }
}

/// Lends `body` every tensor that has an object in Python. It looks at all of the program's objects.
pub fn with_every_tensor(gil: Gil<'_>, body: impl FnOnce(Vec<Tensor<'_>>)) {
    Object::with_all_tracked(gil, |gil, objects| {
        body(objects.into_iter().filter_map(|object| object.tensor(gil)).collect());
    });
}
