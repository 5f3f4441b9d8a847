//! How a process's time divides among its activities and its set-up.

use dltop_analysis::{Activity, ProcessSummary, text};
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::Line;

use crate::screen::canvas::Canvas;
use crate::screen::keys::{Command, Focus};
use crate::screen::model::Model;
use crate::screen::theme;
use crate::screen::widgets::ActivityRow;

/// From this height of the screen on, the list has a border, and so at least this many rows.
const TALL: u16 = 28;
const MIN_BORDERED: u16 = 5;

/// The rows that it wants of a screen with `height`.
pub fn height(process: &ProcessSummary, height: u16) -> u16 {
    match process.activities.len() {
        count @ ..=1 => count as u16,
        count => (count + 1).min((height / 6).max(3).into()) as u16 + 2 * u16::from(height >= TALL),
    }
}

pub fn draw(canvas: &mut Canvas<'_>, area: Rect, process: &ProcessSummary, model: &Model) {
    match &process.activities[..] {
        _ if area.is_empty() => {}
        [only] => canvas.line(one(only, process, model, area.width), area),
        _ => several(canvas, area, process, model),
    }
}

fn one(activity: &Activity, process: &ProcessSummary, model: &Model, width: u16) -> Line<'static> {
    let process = model.view.widened(process);
    let row = ActivityRow::of(activity, process);
    let part = |time_ns: u64| {
        let share = text::percent(process.share_of_run(time_ns));
        format!("{share} ({})", text::duration(time_ns as f64))
    };
    let mut line = Line::from(vec![format!(" {} ", row.kind).bold(), row.place.fg(theme::ACCENT)]);
    let last = match model.view.picked() {
        Some(_) => "esc shows all".to_owned(),
        None if row.total_ns > 0 => format!("set-up {}", part(process.set_up_ns)),
        None => String::new(),
    };
    let share = (row.total_ns > 0).then(|| format!("{} of the run", part(row.total_ns)));
    for fact in [row.percentiles, share.unwrap_or_default(), last] {
        if !fact.is_empty() && line.width() + fact.chars().count() + 2 <= width.into() {
            line.push_span(format!("  {fact}"));
        }
    }
    line
}

fn several(canvas: &mut Canvas<'_>, area: Rect, process: &ProcessSummary, model: &Model) {
    let inner = match area.height >= MIN_BORDERED {
        true => canvas.panel(theme::panel("Activities").title(theme::corner("A picks one")), area),
        false => Rect { x: area.x + 1, width: area.width - 2, ..area },
    };
    let main = model.view.subject(process).map(|activity| activity.id);
    let mut listed: Vec<_> = process.activities.iter().collect();
    listed.sort_by_key(|activity| (Some(activity.id) != main, !activity.total_ns));
    let room = usize::from(inner.height) - 1;
    let rest = listed.split_off(if listed.len() > room { room.max(1) - 1 } else { listed.len() });

    let mut rows: Vec<_> = listed.iter().map(|it| ActivityRow::of(it, process)).collect();
    let mut clicks: Vec<_> =
        listed.iter().map(|it| Command::Only((process.stream, it.id))).collect();
    if !rest.is_empty() {
        let sum =
            |of: fn(&Activity) -> u64| rest.iter().fold(0, |sum, it| of(it).saturating_add(sum));
        let others = ActivityRow::part("others", sum(|it| it.total_ns), process);
        let place = format!("{} more", rest.len());
        rows.push(ActivityRow { place, steps: sum(|it| it.steps), ..others });
        clicks.push(Command::Show(Focus::Activities));
    }
    rows.push(ActivityRow::part("set-up", process.set_up_ns, process));
    ActivityRow::table(&rows.iter().collect::<Vec<_>>(), canvas, inner, None);
    if model.can_pick() {
        inner.rows().zip(clicks).for_each(|(row, click)| canvas.button(row, click));
    }
}
