//! What the slowest step did that a usual one does not.

use dltop_analysis::text;
use dltop_analysis::time::Excess;

use super::Dialog;
use crate::screen::model::Model;
use crate::screen::screens::Target;

const MAX_LINES: usize = 10;

impl Dialog {
    pub fn of_the_slowest_step(model: &Model) -> Option<Self> {
        let account = model.process()?.main_time()?;
        let slowest = account.slowest.as_ref()?;
        let line = |&Excess { place, what, slowest_ns, usual_ns, .. }: &Excess<'_>| {
            let [more, usual] = [slowest_ns - usual_ns, usual_ns].map(text::duration);
            let at = place.map(|place| format!(" at {place}")).unwrap_or_default();
            (
                format!("{more} more: {what}{at}, against the others' mean of {usual}"),
                place.cloned().map(Target::Line),
            )
        };
        let mut excess = account.excess();
        excess.retain(|line| line.slowest_ns - line.usual_ns >= slowest.time.wall_ns / 100.0);
        let mut choices: Vec<_> = excess.iter().take(MAX_LINES).map(line).collect();
        choices
            .push(("Show the step on the Timeline".to_owned(), Some(Target::Step(slowest.index))));
        let [time, usual] =
            [slowest.time.wall_ns, model.process()?.usual_step_ns()?].map(text::duration);
        Some(Self::choice(
            format!("Step {} took {time}, and a usual one {usual}", slowest.index),
            choices,
        ))
    }
}
