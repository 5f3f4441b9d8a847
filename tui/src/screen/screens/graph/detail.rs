//! The panel that describes the selected box of a graph.

use dltop_analysis::text;
use dltop_explore::{Kind, Mark, Node, ROOT, StepView, compare};
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::Line;

use crate::screen::canvas::Canvas;
use crate::screen::model::Model;
use crate::screen::theme;

/// Tensors or readers beyond this many are counted, not listed.
const MAX_LISTED: usize = 6;
const MAX_CHILDREN: usize = 12;

/// `selection` is a node and, if the node is a call site, one of its calls.
pub fn draw(
    canvas: &mut Canvas<'_>,
    area: Rect,
    step: &StepView,
    selection: (Option<usize>, Option<usize>),
    model: &Model,
) {
    let (Some(node), op) = selection else {
        let inner = canvas.panel(theme::panel("An input"), area);
        return canvas.message("No op of this step made it.", inner);
    };
    let node = &step.graph.nodes[node];
    let call = op.map(|op| &step.trace.ops[op]);
    let place = call.and_then(|call| call.place()).or(node.place.as_ref());
    let mut lines: Vec<_> =
        place.map(|place| Line::from(place.to_string()).fg(theme::ACCENT)).into_iter().collect();
    let code = place.and_then(|place| Some(model.listings.get(place)?.statement(place.line)));
    match (lines.first_mut(), code) {
        (Some(first), Some(code)) if area.width > 70 => {
            *first = [vec![first.to_string().fg(theme::ACCENT), "  ".into()], code.spans]
                .concat()
                .into();
        }
        (_, code) => lines.extend(code),
    }
    lines.extend(op.map_or_else(|| describe_group(step, node), |op| describe_call(step, node, op)));
    let inner = canvas.panel(
        theme::panel(
            call.filter(|call| call.is_view()).map_or(&*node.title, |view| view.short_name()),
        ),
        area,
    );
    canvas
        .select(place, lines.iter().fold(node.title.clone(), |all, line| format!("{all}\n{line}")));
    canvas.drawn.op = Some(call.unwrap_or(&step.trace.ops[node.first]).id);
    canvas.lines(lines, inner);
}

/// An op and where it ran: `linear at model.py:12`.
pub fn name(step: &StepView, op: usize) -> String {
    let call = &step.trace.ops[op];
    let when = if op < step.trace.first { ", a step earlier" } else { "" };
    let place = call.place().map(ToString::to_string).or(call.module.as_deref().map(str::to_owned));
    format!(
        "{}{}{when}",
        call.short_name(),
        place.map(|place| format!(" at {place}")).unwrap_or_default()
    )
}

/// Describes a module, a function or a loop.
fn describe_group(step: &StepView, node: &Node) -> Vec<Line<'static>> {
    let whole_ns = step.graph.nodes[ROOT].duration_ns;
    let share = |node: &Node| text::percent(theme::share(node.duration_ns, whole_ns));
    let time = text::duration(node.duration_ns as f64);
    let bytes = text::bytes(node.bytes as f64);
    let mut lines = vec![
        Line::from(format!("{time}, {} of the time in ops", share(node))),
        format!("{}, with {bytes} of results", text::plural(node.ops as u64, "op")).into(),
    ];
    lines.extend(marks(node));
    lines.extend([Line::default(), "holds".bold().into()]);
    let mut children: Vec<_> = node.children.iter().map(|&at| &step.graph.nodes[at]).collect();
    children.sort_by_key(|child| !child.duration_ns);
    lines.extend(
        children
            .iter()
            .take(MAX_CHILDREN)
            .map(|child| format!("{:>5} {}", share(child), child.title).into()),
    );
    lines
}

/// Describes the call `op`. `node` is its call site, unless it is a view, which has no node.
fn describe_call(step: &StepView, node: &Node, op: usize) -> Vec<Line<'static>> {
    let call = &step.trace.ops[op];
    let mut figures = format!(
        "{}, {}",
        text::duration(call.duration_ns as f64),
        text::bytes(call.bytes() as f64)
    );
    if let (Some(at), 2..) = (node.calls.iter().position(|&each| each == op), node.calls.len()) {
        figures = format!("call {} of {}: {figures}", at + 1, node.calls.len());
    } else if call.is_view() && node.kind == Kind::Site {
        figures = format!("`{}` is a view, so it has no box", call.short_name());
    }
    let mut lines = vec![Line::from(figures)];
    let remark = |mark: Mark| {
        let words = match (mark, step.original(op), step.fused_into(op)) {
            (Mark::Repeat, Some(first), _) => format!("repeats {} (R)", name(step, first)),
            (Mark::CacheHit, Some(first), _) => {
                format!("the cache had it from {} (R)", name(step, first))
            }
            (Mark::Fused, _, Some(pass)) => format!("fused into {}", name(step, pass)),
            _ => mark.name().to_owned(),
        };
        Line::from(format!("{} {words}", theme::mark(mark).0)).fg(theme::mark(mark).1)
    };
    lines.extend(step.marks[op].map(remark));
    if let Some(measured) = &call.measured {
        let (nans, infs) = measured.results().fold((0, 0), |(nans, infs), it| {
            (it.nans.saturating_add(nans), it.infs().saturating_add(infs))
        });
        if nans > 0 || infs > 0 {
            lines.push(
                format!("{nans} NaN and {infs} Inf in its result (i)").fg(theme::WASTED).into(),
            );
        }
    }
    let mut list = |heading: &str, rows: Vec<Line<'static>>| {
        let hidden = rows.len().saturating_sub(MAX_LISTED);
        let more = (hidden > 0).then(|| format!("and {hidden} more").dim().into());
        let headings = [heading].into_iter().chain(std::iter::repeat(""));
        for (mut row, heading) in rows.into_iter().take(MAX_LISTED).chain(more).zip(headings) {
            row.spans.insert(0, format!("{heading:<8}").bold());
            lines.push(row);
        }
    };
    let input = |input: &dltop_analysis::resolve::Operand| {
        let from = input.from.map_or("outside", |from| step.trace.ops[from].short_name());
        Line::from(vec![input.tensor.text.to_string().into(), format!(" ← {from}").dim()])
    };
    let others = |ops: &[usize]| ops.iter().map(|&op| Line::from(name(step, op))).collect();
    list("reads", call.inputs.iter().map(input).collect());
    list(
        "with",
        call.scalars.first().map(|_| compare::arguments(call).into()).into_iter().collect(),
    );
    list("gives", call.outputs.iter().map(|(tensor, _)| tensor.text.to_string().into()).collect());
    list("read by", others(step.readers(op)));
    list(
        if call.forward_position.is_some() { "forward" } else { "grad" },
        others(step.counterparts(op)),
    );
    list("module", call.module.iter().map(|scope| scope.to_string().into()).collect());
    let frames = call.frames.iter().rev();
    let frames = frames.filter(|frame| !frame.place.only_forwards());
    list("stack", frames.map(|frame| frame.place.to_string().into()).collect());
    lines
}

fn marks(node: &Node) -> impl Iterator<Item = Line<'static>> {
    node.marks().map(|(mark, count)| {
        let (sign, colour) = theme::mark(mark);
        Line::from(format!("{sign} {}: {}", mark.name(), text::plural(count as u64, "op")))
            .fg(colour)
    })
}
