//! The rows of the Layers screen: the module tree, or the layers in the order of a figure.

use std::collections::BTreeSet;
use std::sync::Arc;

use dltop_analysis::training::{Metric, Training, Unusual};

use crate::screen::widgets::Sort;

pub const NAME: usize = 0;
pub const UNUSUAL: usize = 1;
pub const FIRST_METRIC: usize = 2;

pub struct Row {
    pub layer: usize,
    /// Its depth, in the tree. A sorted list has whole paths.
    pub depth: Option<usize>,
    pub has_children: bool,
    /// What stands out in it, or most in the layers that it hides.
    pub unusual: Option<Unusual>,
}

pub struct Listing<'a> {
    pub training: &'a Training,
    pub unusual: Vec<Option<Unusual>>,
    children: Vec<Vec<usize>>,
}

impl<'a> Listing<'a> {
    pub fn new(training: &'a Training) -> Self {
        let mut children = vec![Vec::new(); training.layers.len()];
        for (position, layer) in training.layers.iter().enumerate() {
            layer.parent.inspect(|&parent| children[parent].push(position));
        }
        children.iter_mut().for_each(|it| training.sort_as_they_run(it));
        Self { training, unusual: training.unusual(), children }
    }

    /// The layer that is most worth a look, if any is.
    pub fn most_unusual(&self) -> Option<(usize, Unusual)> {
        let notable = self
            .unusual
            .iter()
            .enumerate()
            .filter_map(|(at, it)| Some((at, it.filter(Unusual::is_notable)?)));
        notable.rev().max_by(|a, b| a.1.score.total_cmp(&b.1.score))
    }

    pub fn tree(&self, folded: &BTreeSet<Arc<str>>) -> Vec<Row> {
        let layers = &self.training.layers;
        let roots = (0..layers.len())
            .rev()
            .filter(|&it| layers[it].parent.is_none() && self.has_figures(it));
        let (mut rows, mut pending) = (Vec::new(), Vec::from_iter(roots.map(|root| (root, 0))));
        while let Some((layer, depth)) = pending.pop() {
            let is_folded = folded.contains(&layers[layer].name);
            let unusual = if is_folded { self.within(layer) } else { self.unusual[layer] };
            rows.push(Row {
                layer,
                depth: Some(depth),
                has_children: !self.children[layer].is_empty(),
                unusual,
            });
            pending.extend(
                self.children[layer]
                    .iter()
                    .rev()
                    .filter(|_| !is_folded)
                    .map(|&child| (child, depth + 1)),
            );
        }
        rows
    }

    /// The layers that `is_wanted`, in the order of `sort`. Under a figure, containers are left out.
    pub fn list(&self, sort: Sort, is_wanted: impl Fn(&str) -> bool) -> Vec<Row> {
        let mut rows = self.tree(&BTreeSet::new());
        rows.retain(|row| {
            let layer = &self.training.layers[row.layer];
            (layer.is_end || sort.column == NAME) && is_wanted(&layer.name)
        });
        rows.iter_mut().for_each(|row| (row.depth, row.has_children) = (None, false));
        let key = |row: &Row| match sort.column {
            NAME => None,
            UNUSUAL => row.unusual.map(|it| it.score),
            column => self.training.layers[row.layer]
                .series(Metric::ALL[column - FIRST_METRIC])
                .last()
                .map(f32::abs),
        };
        rows.sort_by(|a, b| key(b).unwrap_or(-1.0).total_cmp(&key(a).unwrap_or(-1.0)));
        if sort.is_reversed {
            rows.reverse();
        }
        rows
    }

    fn has_figures(&self, layer: usize) -> bool {
        Metric::ALL.into_iter().any(|it| self.training.layers[layer].series(it).last().is_some())
            || self.children[layer].iter().any(|&child| self.has_figures(child))
    }

    fn within(&self, layer: usize) -> Option<Unusual> {
        let inner = self.children[layer].iter().filter_map(|&child| self.within(child));
        inner.chain(self.unusual[layer]).max_by(|a, b| a.score.total_cmp(&b.score))
    }
}
