//! Costs under nested headings.

use std::hash::Hash;
use std::sync::Arc;

use dltop_analysis::Place;
use dltop_analysis::profile::Cost;
use dltop_trace::{Phase, TimeKind};
use foldhash::HashMap;

/// Costs under nested headings. The first branch is the root, and each comes after its parent.
#[derive(Debug)]
pub struct Tree {
    /// The headings.
    pub branches: Vec<Branch>,
    positions: HashMap<u64, usize>,
}

/// A heading, with all that falls under it.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Branch {
    /// Identifies the branch, here and in a later tree of the same run.
    pub key: u64,
    /// Its name.
    pub label: Arc<str>,
    /// A second line of text, such as the source of its line.
    pub note: Arc<str>,
    /// The line that it stands for, or its costliest.
    pub place: Option<Place>,
    /// The part of a step that it belongs to, in a tree that keeps them apart.
    pub phase: Option<Phase>,
    /// For sampled time, its kind.
    pub kind: Option<TimeKind>,
    /// Whether it is an op.
    pub is_op: bool,
    /// What it cost.
    pub cost: Cost,
    /// The position of its parent.
    pub parent: usize,
    /// The positions of its children, the longest first.
    pub children: Vec<usize>,
}

impl Default for Tree {
    fn default() -> Self {
        let root = Branch { label: "all".into(), ..Branch::default() };
        Self { branches: vec![root], positions: HashMap::default() }
    }
}

impl Tree {
    /// What everything cost.
    pub fn whole(&self) -> &Cost {
        &self.branches[0].cost
    }

    /// The child of `parent` that has this name. If there is none yet, `describe` makes it.
    pub(crate) fn child(
        &mut self,
        parent: usize,
        name: impl Hash,
        describe: impl FnOnce() -> Branch,
    ) -> usize {
        let key = crate::key(self.branches[parent].key, name);
        *self.positions.entry(key).or_insert_with(|| {
            let position = self.branches.len();
            self.branches[parent].children.push(position);
            let branch = describe();
            let phase = branch.phase.or(self.branches[parent].phase);
            self.branches.push(Branch { key, parent, phase, ..branch });
            position
        })
    }

    pub(crate) fn heading(&mut self, parent: usize, label: &str) -> usize {
        self.child(parent, label, || Branch { label: label.into(), ..Branch::default() })
    }

    pub(crate) fn op(&mut self, parent: usize, op: &Arc<str>) -> usize {
        let describe = || Branch { label: op.clone(), is_op: true, ..Branch::default() };
        self.child(parent, (op, "op"), describe)
    }

    pub(crate) fn line(&mut self, parent: usize, place: &Place) -> usize {
        self.child(parent, (&place.file, place.line), || Branch {
            label: place.to_string().into(),
            note: place.text().map(str::trim).or(place.function.as_deref()).unwrap_or("").into(),
            place: Some(place.clone()),
            ..Branch::default()
        })
    }

    /// Adds each branch's cost to its parent's.
    pub(crate) fn sum_up(&mut self) {
        for position in (1..self.branches.len()).rev() {
            let (before, rest) = self.branches.split_at_mut(position);
            before[rest[0].parent].cost.add(&rest[0].cost);
        }
    }

    /// Puts children in order, and gives a branch with no line that of its longest child.
    pub(crate) fn order(&mut self) {
        for position in (0..self.branches.len()).rev() {
            let (branch, rest) = self.branches[position..].split_at_mut(1);
            let (branch, child) = (&mut branch[0], |at: usize| &rest[at - position - 1]);
            branch.children.sort_by(|&a, &b| {
                let (a, b) = (child(a), child(b));
                b.cost.total_ns.cmp(&a.cost.total_ns).then_with(|| a.label.cmp(&b.label))
            });
            if branch.place.is_none() {
                branch.place = branch.children.first().and_then(|&at| child(at).place.clone());
            }
        }
    }
}
