//! A runtime's optimisations, and what the steps cost under each setting of them.

use dltop_analysis::profile::Setting;
use dltop_analysis::{ProcessSummary, text};
use ratatui::style::Stylize;
use ratatui::text::Line;

use super::Contents;
use crate::screen::model::Model;
use crate::screen::theme;

const SETTINGS_SHOWN: usize = 4;

pub(super) fn contents(model: &Model) -> Contents {
    let Some(process) = model.process() else { return Contents::default() };
    let row = |(name, &is_on): (_, &bool)| {
        let state = if is_on { "[on ] ".fg(theme::GOOD) } else { "[off] ".fg(theme::WASTED) };
        vec![Line::from(vec![state, format!("{name}").into()])]
    };
    let heading = format!(
        "{:<7}{:>6}{:>9}{:>8}{:>8}{:>10}  off",
        "", "steps", "a step", "change", "allocs", "bytes"
    );
    let mut notes = vec![Line::default(), heading.bold().into()];
    let settings = &process.profile.settings;
    for (at, setting) in
        settings.iter().enumerate().skip(settings.len().saturating_sub(SETTINGS_SHOWN))
    {
        let when = if at + 1 == settings.len() { "now" } else { "before" };
        notes.push(figures(when, setting, at.checked_sub(1).map(|at| &settings[at])));
    }
    notes.resize(SETTINGS_SHOWN + 2, Line::default());
    Contents { rows: process.switches.iter().map(row).collect(), notes }
}

fn figures(when: &str, setting: &Setting, before: Option<&Setting>) -> Line<'static> {
    let time = |setting: &Setting| setting.steps.per_step(setting.steps.figures.duration_ns);
    let (steps, sum) = (setting.steps, setting.steps.figures);
    if steps.steps == 0 {
        return format!("{when:<7}waiting for a whole step").into();
    }
    let change =
        before.map(|before| format!("{:+.0}%", (time(setting) / time(before) - 1.0) * 100.0));
    let off: Vec<_> =
        setting.switches.iter().filter(|(_, on)| !**on).map(|(name, _)| &**name).collect();
    let line = format!(
        "{when:<7}{:>6}{:>9}{:>8}{:>8}{:>10}  {}",
        theme::count(steps.steps as f64),
        text::duration(time(setting)),
        change.unwrap_or_default(),
        text::count(steps.per_step(sum.allocations)),
        text::bytes(steps.per_step(sum.allocated_bytes)),
        match off.len() {
            0 => "none".to_owned(),
            all if all == setting.switches.len() => "all".to_owned(),
            _ => off.join(","),
        },
    );
    line.into()
}

/// Returns the list of optimisations to have on after flipping the switch in `row`. With no row, it
/// is none of them if any is on, and otherwise all.
pub(super) fn setting(process: &ProcessSummary, row: Option<usize>) -> String {
    let is_any_on = process.switches.values().any(|&on| on);
    let will_be_on = |&(at, (_, &is_on)): &(usize, (_, &bool))| match row {
        Some(row) => is_on != (at == row),
        None => !is_any_on,
    };
    let on = process.switches.iter().enumerate().filter(will_be_on);
    let names: Vec<_> = on.map(|(_, (name, _))| &**name).collect();
    if names.is_empty() { "none".to_owned() } else { names.join(",") }
}
