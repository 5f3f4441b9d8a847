//! The steps that ran under each setting of a runtime's optimisations.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::{StepFigures, StepLoop};

const MAX_SETTINGS: usize = 16;

/// A part of a run in which no optimisation was switched.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setting {
    /// Whether each was on.
    pub switches: BTreeMap<Arc<str>, bool>,
    /// Its steps, less the one in which it began.
    pub steps: StepLoop,
}

/// Counts a step that ended under `switches`.
pub(super) fn count(
    settings: &mut Vec<Setting>,
    switches: &BTreeMap<Arc<str>, bool>,
    figures: &StepFigures,
) {
    match settings.last_mut() {
        Some(latest) if latest.switches == *switches => {
            latest.steps.steps += 1;
            latest.steps.figures.add(figures);
        }
        _ if switches.is_empty() => {}
        _ => {
            settings.pop_if(|latest| latest.steps.steps == 0);
            settings.drain(..(settings.len() + 1).saturating_sub(MAX_SETTINGS));
            settings.push(Setting { switches: switches.clone(), steps: StepLoop::default() });
        }
    }
}
