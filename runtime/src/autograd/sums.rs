//! The gradients that a backward pass has yet to propagate.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use super::Node;
use crate::{Result, Tensor};

/// The gradients accumulated so far, in the order of their nodes' serial numbers.
///
/// Nearly all the work is on the newest few, for which a list is faster than a tree.
pub(crate) struct PendingGrads<'a> {
    newest: Vec<(&'a Node, Tensor)>,
    older: BTreeMap<u64, (&'a Node, Tensor)>,
}

impl<'a> PendingGrads<'a> {
    const MAX_NEWEST: usize = 64;

    pub(super) fn new(root: &'a Node, seed: Tensor) -> Self {
        Self { newest: vec![(root, seed)], older: BTreeMap::new() }
    }

    #[inline(always)]
    pub(super) fn add(&mut self, node: &'a Node, grad: Tensor) -> Result<()> {
        match self.position(node) {
            Some(Ok(position)) => self.newest[position].1.accumulate(grad)?,
            Some(Err(position)) => self.newest.insert(position, (node, grad)),
            None => match self.older.entry(node.serial) {
                Entry::Vacant(entry) => _ = entry.insert((node, grad)),
                Entry::Occupied(entry) => entry.into_mut().1.accumulate(grad)?,
            },
        }
        if self.newest.len() > Self::MAX_NEWEST {
            let oldest = self.newest.drain(..Self::MAX_NEWEST / 2);
            self.older.extend(oldest.map(|sum| (sum.0.serial, sum)));
        }
        Ok(())
    }

    pub(super) fn take(&mut self, node: &Node) -> Option<Tensor> {
        Some(match self.position(node) {
            Some(found) => self.newest.remove(found.ok()?).1,
            None => self.older.remove(&node.serial)?.1,
        })
    }

    #[inline]
    pub(super) fn take_newest(&mut self) -> Option<(&'a Node, Tensor)> {
        self.newest.pop().or_else(|| Some(self.older.pop_last()?.1))
    }

    /// Where a node is or would go among the newest, unless it belongs with the older.
    #[inline]
    fn position(&self, node: &Node) -> Option<Result<usize, usize>> {
        let is_newer = self.older.last_key_value().is_none_or(|(&last, _)| last < node.serial);
        is_newer.then(|| self.newest.binary_search_by_key(&node.serial, |sum| sum.0.serial))
    }
}
