//! What a program reports: its metrics, and which of its optimisations are on.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use crate::timeline;

/// Further metrics, and further switches, are left out.
const MAX_NAMES: usize = 32;

#[derive(Clone, Default)]
pub(super) struct Reported {
    metrics: BTreeMap<Arc<str>, VecDeque<f64>>,
    pub switches: BTreeMap<Arc<str>, bool>,
}

impl Reported {
    pub fn metric(&mut self, name: Arc<str>, value: f64) {
        if has_room(&self.metrics, &name) {
            timeline::append(self.metrics.entry(name).or_default(), value);
        }
    }

    pub fn switch(&mut self, name: Arc<str>, is_on: bool) {
        if has_room(&self.switches, &name) {
            self.switches.insert(name, is_on);
        }
    }

    /// The latest values of each metric.
    pub fn metrics(&self) -> Vec<(Arc<str>, Vec<f64>)> {
        self.metrics.iter().map(|(name, values)| (name.clone(), values.clone().into())).collect()
    }
}

fn has_room<V>(known: &BTreeMap<Arc<str>, V>, name: &str) -> bool {
    known.len() < MAX_NAMES || known.contains_key(name)
}
