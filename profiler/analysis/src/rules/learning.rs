//! What the rules on faults of training have in common.

use std::sync::Arc;

use dltop_trace::{Capabilities, StackId};

use super::{Category, FindingBuilder, Needs, Page, Rule, Spec};
use crate::finding::Details;
use crate::graph::SiteKey;
use crate::training::Training;
use crate::{Evidence, Finding, Place, Site};

/// So many names are spelt out.
const MAX_NAMES: usize = 3;

pub(super) const SAVING: &str = "None: it is a fault and not waste, so it ranks first, and fails a check that names no threshold.";

/// The details of a fault that began in some step.
pub(super) trait Onset: Details {
    fn first_step(&self) -> Option<u64>;
}

/// Implements [`Onset`] for a struct that has the field `first_step`.
macro_rules! has_onset {
    ($details:ty) => {
        impl crate::rules::learning::Onset for $details {
            fn first_step(&self) -> Option<u64> {
                self.first_step.into()
            }
        }
    };
}
pub(super) use has_onset;

impl Spec {
    pub(super) const fn of_training(page: Page, subject: &'static str) -> Self {
        Self {
            category: Category::Fault,
            needs: Needs::empty(),
            subject,
            counts_calls: false,
            ..Self::new(page)
        }
    }
}

/// A fault whose first line is the innermost of `callers`, with those of `others` beside it.
pub(super) fn fault(
    rule: Rule,
    (steps, details): (u64, impl Onset),
    callers: &[Place],
    others: &[&[Place]],
    (pid, capabilities): (u32, Capabilities),
) -> Option<Finding> {
    let mut sites: Vec<Site> = Vec::new();
    callers.last()?;
    for place in [callers].iter().chain(others).filter_map(|places| places.last()) {
        if !sites.iter().any(|site| site.place.same_line(place)) {
            sites.push(Site { op: None, redundant: 0.0, ..Site::of_cause(place.clone(), "") });
        }
    }
    let (first_step, evidence) = (details.first_step(), Evidence::new(steps, details));
    Some(Finding {
        first_step,
        ..Finding::new(rule, evidence, sites, callers.to_vec(), pid, capabilities)
    })
}

impl FindingBuilder<'_> {
    /// Notes that a rule can find nothing, if the source says nothing of training.
    pub(super) fn require_training(&mut self, rule: Rule) {
        if !self.scale.capabilities.contains(Capabilities::TRAINING) {
            self.unchecked.push((rule, "the trace shows nothing of losses, weights and batches"));
        }
    }

    pub(super) fn callers(&self, stack: Option<StackId>) -> Vec<Place> {
        stack.map(|stack| self.definitions.own_places(stack)).unwrap_or_default()
    }

    /// See [`fault`]. The graph shows `ops` for it.
    pub(super) fn fault(
        &self,
        rule: Rule,
        evidence: (u64, impl Onset),
        lines: &[&[Place]],
        ops: impl IntoIterator<Item = SiteKey>,
    ) -> Option<Finding> {
        let first = lines.iter().position(|callers| !callers.is_empty())?;
        let process = (self.scale.pid, self.scale.capabilities);
        let mut finding = fault(rule, evidence, lines[first], &lines[first + 1..], process)?;
        finding.set_keys(ops);
        Some(finding)
    }
}

impl Training {
    /// The sites of the ops of some parameters' layers.
    pub(super) fn sites_of(&self, parameters: &[usize]) -> Vec<SiteKey> {
        let site = |&it: &usize| {
            self.outwards(self.parameters[it].layer).find_map(|it| self.layers[it].site)
        };
        parameters.iter().filter_map(site).collect()
    }

    /// The paths of the outermost modules whose parameters are all among these, and of the other parameters.
    pub(super) fn paths_of(&self, parameters: &[usize]) -> Vec<Arc<str>> {
        let mut is_listed = vec![false; self.parameters.len()];
        parameters.iter().for_each(|&it| is_listed[it] = true);
        let is_whole: Vec<_> =
            self.layers.iter().map(|it| it.parameters.iter().all(|&it| is_listed[it])).collect();
        let mut paths: Vec<Arc<str>> = Vec::new();
        for parameter in parameters.iter().map(|&it| &self.parameters[it]) {
            let module = self.outwards(parameter.layer).take_while(|&it| is_whole[it]).last();
            let path = module.map_or(&parameter.name, |it| &self.layers[it].name);
            if !paths.contains(path) {
                paths.push(path.clone());
            }
        }
        paths
    }

    pub(super) fn names_of(&self, parameters: &[usize]) -> Vec<Arc<str>> {
        parameters.iter().map(|&it| self.parameters[it].name.clone()).collect()
    }
}

/// `` `a`, `b`, `c` and 4 more ``.
pub(super) fn listed(names: &[Arc<str>]) -> String {
    let mut words: Vec<_> = names.iter().take(MAX_NAMES).map(|name| format!("`{name}`")).collect();
    words.extend((names.len() > MAX_NAMES).then(|| format!("{} more", names.len() - MAX_NAMES)));
    match words.split_last() {
        Some((last, [])) => last.clone(),
        Some((last, rest)) => format!("{} and {last}", rest.join(", ")),
        None => "some parameters".to_owned(),
    }
}
