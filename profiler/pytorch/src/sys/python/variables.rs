//! Finds the name by which the program knows a module.

use std::collections::VecDeque;

use super::frames::Frames;
use super::objects::{Gil, Object};

/// How many modules and items are looked at in one search.
const MAX_SEARCHED: usize = 1 << 14;
/// A longer list holds data, and no models.
const MAX_ITEMS: usize = 256;

/// A module that a variable leads to.
pub struct Named<'a> {
    pub name: String,
    pub module: Object<'a>,
}

impl<'a> Object<'a> {
    /// `torch.nn.Module`.
    pub fn module_class(gil: Gil<'a>) -> Option<Self> {
        Self::module(gil, c"torch.nn.modules.module")?.field(gil, c"Module")
    }

    /// The modules in a module's plain lists, which torch does not count as its children.
    pub fn listed_modules(self, gil: Gil<'a>, module_class: Self) -> Vec<(String, Self)> {
        let fields = self.fields(gil).map(|it| it.pairs(gil)).unwrap_or_default();
        let mut found = Vec::new();
        for (key, list) in
            fields.into_iter().filter(|(_, it)| it.length(gil).is_some_and(|it| it <= MAX_ITEMS))
        {
            let modules = list
                .items(gil)
                .into_iter()
                .enumerate()
                .filter(|(_, it)| it.is_instance(gil, module_class));
            let name = || key.characters(gil).into_iter().flatten().collect::<String>();
            found.extend(modules.map(|(index, module)| (format!("{}.{index}", name()), module)));
        }
        found
    }
}

impl<'a> Frames<'a> {
    /// Whether a module's `__init__` is running.
    pub fn is_constructing_a_module(self, gil: Gil<'a>) -> bool {
        let Some(class) = Object::module_class(gil) else { return false };
        (0..self.positions().len()).filter(|&depth| self.runs(depth, "__init__", "")).any(|depth| {
            self.local(gil, depth, "self").is_some_and(|it| it.is_instance(gil, class))
        })
    }

    /// The outermost module that is `wanted` or has it, among the variables of `__main__` and of the
    /// frames at `depths`. A container's name is better than that of a loop's variable.
    pub fn owner_of(
        self,
        gil: Gil<'a>,
        wanted: Object<'a>,
        depths: impl Iterator<Item = usize>,
    ) -> Option<Named<'a>> {
        let class = Object::module_class(gil)?;
        let globals = Object::module(gil, c"__main__").and_then(|main| main.fields(gil));
        let mut variables = globals.map(|it| entries(gil, it)).unwrap_or_default();
        variables.extend(depths.flat_map(|depth| self.locals(gil, depth)));
        let mut candidates = Vec::new();
        // A notebook keeps its latest results under such names.
        for (name, value) in variables.into_iter().filter(|(name, _)| !name.starts_with('_')) {
            if value.is_instance(gil, class) {
                let name = if name == "self" { value.class_name() } else { name };
                candidates.push((0, Named { name, module: value }));
                continue;
            }
            let (prefix, held) = match name.as_str() {
                "self" => (String::new(), value.fields(gil)),
                _ => (name + ".", Some(value)),
            };
            let items = held.into_iter().flat_map(|it| entries(gil, it));
            for (key, module) in items.filter(|(_, item)| item.is_instance(gil, class)) {
                let nesting = usize::from(!prefix.is_empty());
                candidates.push((nesting, Named { name: format!("{prefix}{key}"), module }));
            }
        }
        let mut left = MAX_SEARCHED;
        let with_depth = |(nesting, named): (usize, Named<'a>)| {
            Some(((depth_in(gil, named.module, wanted, &mut left)?, nesting), named))
        };
        let found: Vec<_> = candidates.into_iter().filter_map(with_depth).collect();
        found.into_iter().rev().max_by_key(|(depth, _)| *depth).map(|(_, named)| named)
    }
}

/// What a dict holds under strings, or a short list under its indices.
fn entries<'a>(gil: Gil<'a>, container: Object<'a>) -> Vec<(String, Object<'a>)> {
    let is_short = container.length(gil).is_some_and(|length| length <= MAX_ITEMS);
    let items = if is_short { container.items(gil) } else { Vec::new() };
    let pairs = container.first_pairs(gil, MAX_SEARCHED).into_iter();
    let named = pairs.filter_map(|(key, value)| Some((key.characters(gil)?.collect(), value)));
    named
        .chain(items.into_iter().enumerate().map(|(index, item)| (index.to_string(), item)))
        .collect()
}

fn depth_in<'a>(
    gil: Gil<'a>,
    root: Object<'a>,
    wanted: Object<'a>,
    left: &mut usize,
) -> Option<usize> {
    let mut pending = VecDeque::from([(0, root)]);
    loop {
        let (depth, module) = pending.pop_front()?;
        if module.address() == wanted.address() {
            return Some(depth);
        }
        *left = left.checked_sub(1)?;
        pending.extend(module.children(gil).into_iter().map(|(_, child)| (depth + 1, child)));
    }
}
