//! The Findings screen: the list, and the selected one in full.

use dltop_analysis::{Finding, text};
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Paragraph, Row, Table, Wrap};
use unicode_width::UnicodeWidthStr;

use super::app::App;
use super::{ansi, theme};

/// No finding needs more rows than this.
const DETAIL_ROWS: u16 = 400;

pub fn draw(frame: &mut Frame, area: Rect, app: &mut App) {
    let Some(finding) = app.selected_finding().cloned() else {
        return list(frame, area, app, "Findings");
    };
    let rows = app.findings().len().min(usize::from(area.height / 4)).max(1) as u16;
    let [top, bottom] = Layout::vertical([Length(rows + 2), Fill(1)]).areas(area);
    list(frame, top, app, "Findings");
    detail(frame, bottom, &finding, &mut app.detail_scroll);
}

pub fn list(frame: &mut Frame, area: Rect, app: &mut App, title: &str) {
    let findings = app.findings();
    let mut panel = theme::panel(title);
    if let hidden @ 1.. = app.summary.findings.len() - findings.len() {
        let why = if app.filter.is_empty() { "under 1% (a)" } else { "hidden" };
        panel = panel.title(theme::corner(format!("{hidden} {why}")).fg(Color::DarkGray));
    }
    if findings.is_empty() {
        let message = match app.summary.totals.ops {
            0 if app.is_over => dltop_report::phrases::NO_OPS,
            0 => "waiting for the first op",
            _ if !app.filter.is_empty() => "no finding matches the filter",
            _ if app.summary.steps() == 0 && !app.is_over => "waiting for the first step to end",
            _ => "nothing worth hoisting",
        };
        return frame
            .render_widget(Paragraph::new(message).wrap(Wrap::default()).block(panel), area);
    }
    let widest = |width: fn(&Finding) -> usize| {
        Length(findings.iter().map(|finding| width(finding)).max().unwrap_or(0).min(40) as u16)
    };
    let widths = [
        Length(5),
        widest(|finding| finding.rule.name().len()),
        widest(|finding| finding.site().place.to_string().width()),
        Fill(1),
    ];
    let rows: Vec<_> = findings.iter().map(|finding| row(finding)).collect();
    let table = Table::new(rows, widths).column_spacing(2).block(panel).highlight_symbol("> ");
    let table = table.row_highlight_style(ratatui::style::Style::new().bold());
    app.finding_rows.selected_mut().get_or_insert(0);
    frame.render_stateful_widget(table, area, &mut app.finding_rows);
}

fn row(finding: &Finding) -> Row<'static> {
    let site = finding.site();
    let colour = if finding.is_absorbed() || finding.is_deliberate() {
        theme::ABSORBED
    } else {
        theme::WASTED
    };
    let mut advice =
        Line::from(format!("{} ×{}: {}", site.op, text::count(site.calls), finding.hint()));
    if finding.is_absorbed() {
        advice.push_span(" (absorbed)".fg(Color::DarkGray));
    }
    Row::new([
        Line::from(text::percent(finding.weight())).fg(colour).right_aligned(),
        Line::from(finding.rule.name()),
        Line::from(site.place.to_string()).fg(theme::ACCENT),
        advice,
    ])
}

fn detail(frame: &mut Frame, area: Rect, finding: &Finding, scroll: &mut usize) {
    let mut panel = theme::panel(finding.scope.as_deref().unwrap_or("Detail"));
    let inner = panel.inner(area);
    let mut style = dltop_report::Style::default();
    (style.colour, style.short_paths, style.width) = (true, true, inner.width.into());
    let mut page = dltop_report::finding(finding, style) + "\n\nCall stack, innermost first";
    for place in finding.stack.iter().rev() {
        page += &format!("\n  {place}  {}", place.function.as_deref().unwrap_or_default());
    }
    let mut emulator = ansi::emulator(DETAIL_ROWS, inner.width);
    ansi::write(&mut emulator, page.as_bytes());
    let last_view = (emulator.screen().cursor_position().0 + 1).saturating_sub(inner.height);
    *scroll = (*scroll).min(last_view.into());
    if *scroll < last_view.into() {
        panel = panel.title_bottom(theme::corner("page down for more".to_owned()));
    }
    frame.render_widget(panel, area);
    frame.render_widget(
        ansi::Emulated { screen: emulator.screen(), first_row: *scroll as u16 },
        inner,
    );
}
