//! The list of findings, which the Overview shows too.

use dltop_analysis::{Finding, text};
use dltop_trace::Capabilities;
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};

use crate::screen::canvas::Canvas;
use crate::screen::keys::Command;
use crate::screen::model::Model;
use crate::screen::screens::{Outcome, Target};
use crate::screen::widgets::{Column, Cursor, Table};
use crate::screen::{names, theme};

/// From this width on, a row says in full what its share is of.
const WIDE: u16 = 100;

#[derive(Default)]
pub struct List {
    pub cursor: Cursor,
    /// The finding that the selection stays with when the ranking changes.
    pub followed: Option<Finding>,
}

impl List {
    pub fn selected<'a>(&self, model: &'a Model) -> Option<&'a Finding> {
        model.findings().get(self.cursor.selected).copied()
    }

    pub fn draw(
        &mut self,
        canvas: &mut Canvas<'_>,
        area: Rect,
        model: &Model,
        title: &str,
        is_active: bool,
    ) {
        let findings = model.findings();
        let mut panel = theme::panel(title);
        if let hidden @ 1.. = model.all_findings().len() - findings.len() {
            let why = if model.filter.is_empty() { "under 3% (a)" } else { "hidden" };
            panel = panel.title(theme::corner(format!("{hidden} {why}")));
        }
        let inner = canvas.panel(panel, area);
        if findings.is_empty() {
            return canvas.message(&why_none(model), inner);
        }
        // Findings that are alike share a line, so the row that is selected is tried first.
        let is_followed = |at: &usize| {
            findings.get(*at).zip(self.followed.as_ref()).is_some_and(|(new, old)| new.is_like(old))
        };
        let followed =
            [self.cursor.selected].into_iter().chain(0..findings.len()).find(is_followed);
        self.cursor.selected = followed.unwrap_or(self.cursor.selected);

        let widest = |text: fn(&Finding) -> String| {
            findings.iter().map(|each| Span::from(text(each)).width()).max().unwrap_or(0) as u16 + 1
        };
        let rule = widest(|finding| finding.rule.name().to_owned());
        let place = widest(|finding| finding.site().place.to_string());
        let share_of = if inner.width >= WIDE { of_a_step } else { of_a_kind };
        let whole = widest(share_of) - 1;
        let mut columns = vec![
            Column::figure("", 5, u8::MAX),
            Column::text("", whole, u8::MAX),
            Column::text("", rule, u8::MAX),
        ];
        if inner.width >= 6 + whole + rule + place.min(32) + 24 {
            columns.extend([Column::text("", place.min(32), u8::MAX), Column::filling("", 0)]);
        } else {
            columns.push(Column::filling("", 0));
        }
        let cursor = is_active.then_some(&mut self.cursor);
        Table { columns: &columns, rows: findings.len(), sort: None, cursor }.draw(
            canvas,
            inner,
            |row, column, _| match column {
                1 => share_of(findings[row]).dim().into(),
                _ => cell(findings[row], column),
            },
        );
        if is_active && let Some(finding) = self.selected(model) {
            let text = dltop_report::finding(finding, dltop_report::Style::default());
            canvas.select(Some(&finding.site().place), text);
        }
    }

    /// `open` says where Enter leads.
    pub fn act(
        &mut self,
        command: Command,
        model: &Model,
        open: fn(&Finding) -> Target,
    ) -> Outcome {
        let selected = self.selected(model);
        match self.cursor.second_click(command) {
            Command::Open => Outcome::go(selected.map(open), "there is no finding"),
            Command::Dataflow => {
                let target = selected.map(|finding| Target::OpsOf(finding.clone().into()));
                Outcome::go(target, "there is no finding")
            }
            _ => {
                let has_moved = self.cursor.act(command);
                self.followed = self.selected(model).cloned();
                Outcome::done_if(has_moved)
            }
        }
    }
}

fn why_none(model: &Model) -> String {
    let why = match model.summary.totals.ops {
        0 => model.why_no_ops(),
        _ if !model.filter.is_empty() => "No finding matches the filter.",
        _ if model.summary.steps() == 0 && !model.is_over() => {
            "No loop or request has made a step yet. dltop is watching."
        }
        _ if !model
            .processes()
            .any(|process| process.capabilities.contains(Capabilities::IDENTITY)) =>
        {
            "No finding, but this trace cannot show repeats."
        }
        _ => return dltop_report::phrases::no_findings(&model.summary) + ".",
    };
    why.to_owned()
}

/// What a finding's share is of, where there are several activities: `of a training step`.
fn of_a_step(finding: &Finding) -> String {
    let kind = finding.activity_kind.filter(|_| finding.has_cost());
    kind.map(|_| format!("of {}", names::a_step(kind))).unwrap_or_default()
}

fn of_a_kind(finding: &Finding) -> String {
    let kind = finding.activity_kind.filter(|_| finding.has_cost());
    kind.map(|kind| kind.to_string()).unwrap_or_default()
}

fn cell(finding: &Finding, column: usize) -> Line<'static> {
    let site = finding.site();
    let is_harmless = finding.is_absorbed() || finding.is_deliberate();
    match column {
        0 if finding.rule.is_fault() => finding.rule.subject().fg(theme::WASTED).into(),
        0 if !finding.has_cost() => "?".fg(theme::WASTED).into(),
        0 => text::percent(finding.activity_share.max(finding.memory_share))
            .fg(if is_harmless { theme::ABSORBED } else { theme::WASTED })
            .into(),
        2 => finding.rule.name().into(),
        3 => site.place.to_string().fg(theme::ACCENT).into(),
        _ => {
            let absorbed = if finding.is_absorbed() { " (absorbed)" } else { "" };
            let calls = text::count(site.calls);
            let hint = finding.advice().hint;
            let advice =
                if site.calls > 0.0 { format!("{} ×{calls}: {hint}", finding.op()) } else { hint };
            let tests = match &finding.tests[..] {
                [] => String::new(),
                [only] => format!("{}  ", names::test(only)),
                [first, rest @ ..] => format!("{} +{}  ", names::test(first), rest.len()),
            };
            Line::from(vec![tests.bold(), advice.into(), absorbed.dim()])
        }
    }
}
