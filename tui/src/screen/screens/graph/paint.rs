//! Draws the boxes and the wires of a graph.

use std::collections::HashMap;

use dltop_analysis::text;
use dltop_explore::{Cut, Item, Kind, StepView};
use dltop_trace::Phase;
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, BorderType};

use super::layout::{self, BOX_HEIGHT, Drawing};
use crate::screen::canvas::Canvas;
use crate::screen::keys::Command;
use crate::screen::theme;

const MIN_BOX_WIDTH: i32 = 22;

const UP: u8 = 1;
const DOWN: u8 = 2;
const LEFT: u8 = 4;
const RIGHT: u8 = 8;
/// The character for a cell, indexed by the directions in which a wire leaves it.
const JOINTS: [char; 16] =
    [' ', '│', '│', '│', '─', '╯', '╮', '┤', '─', '╰', '╭', '├', '─', '┴', '┬', '┼'];

/// The text of a box: on its top edge, inside it, and on its bottom edge.
struct Label {
    title: Line<'static>,
    result: Line<'static>,
    time: Line<'static>,
    bytes: Line<'static>,
}

/// `scroll` is the point of the drawing at the area's top left. It follows the selected box.
pub fn draw(
    canvas: &mut Canvas<'_>,
    area: Rect,
    step: &StepView,
    cut: &Cut,
    selected: usize,
    scroll: &mut (i32, i32),
) -> Drawing {
    let (room, height) = (i32::from(area.width), i32::from(area.height));
    let labels: Vec<_> = (0..cut.items.len()).map(|at| label(step, cut, at)).collect();
    let needs = |label: &Label| label.title.width().max(label.result.width()) as i32 + 4;
    let widest = labels.iter().map(needs).max().unwrap_or(0).max(MIN_BOX_WIDTH);
    let width = widest.min((room - 8) / 2).max(MIN_BOX_WIDTH);
    let drawing = layout::arrange(cut.items.len(), &cut.edges, width, room);

    let (x, y) = drawing.boxes[selected];
    let margin = (height - BOX_HEIGHT).clamp(0, 8) / 2;
    scroll.0 = scroll.0.max(x + width - room).min(x).min(drawing.width - room).max(0);
    scroll.1 = scroll
        .1
        .max(y + BOX_HEIGHT + margin - height)
        .min(y - margin)
        .min(drawing.height - height)
        .max(0);
    let on_screen = |(x, y): (i32, i32)| {
        let x = u16::try_from(x - scroll.0).ok()?;
        let y = u16::try_from(y - scroll.1).ok()?;
        (x < area.width && y < area.height).then(|| (area.x + x, area.y + y))
    };

    for (at, (label, &(x, y))) in labels.into_iter().zip(&drawing.boxes).enumerate() {
        if !(scroll.1 - BOX_HEIGHT..scroll.1 + height).contains(&y) {
            continue;
        }
        let picture = render_box(label, step, cut.items[at], at == selected, width as u16);
        let mut covered = None::<Rect>;
        for cell in picture.area.positions() {
            let Some(target) = on_screen((x + i32::from(cell.x), y + i32::from(cell.y))) else {
                continue;
            };
            canvas.buffer[target] = picture[cell].clone();
            let one = Rect::new(target.0, target.1, 1, 1);
            covered = Some(covered.map_or(one, |covered| covered.union(one)));
        }
        if let Some(covered) = covered {
            canvas.button(covered, Command::Row(at));
        }
    }
    for (point, (joint, is_highlighted)) in wires(&drawing, cut, selected) {
        let Some(cell) = on_screen(point).map(|target| &mut canvas.buffer[target]) else {
            continue;
        };
        if joint != '┬' || cell.symbol() == " " {
            cell.set_char(joint).set_style(if is_highlighted {
                Style::new().fg(theme::ACCENT)
            } else {
                Style::new().dim()
            });
        } else {
            cell.set_char(if cell.symbol() == "━" { '┯' } else { joint });
        }
    }
    drawing
}

fn label(step: &StepView, cut: &Cut, at: usize) -> Label {
    let node = match cut.items[at] {
        Item::Node(node) | Item::External(node) => &step.graph.nodes[node],
        Item::Earlier { op, input, others } => {
            let input = &step.trace.ops[op].inputs[input];
            let title = match input.from.map(|from| step.trace.ops[from].phase) {
                Some(Phase::Optimizer) => " from the optimiser ",
                Some(_) => " from the step before ",
                None => " from earlier ",
            };
            let more = if others > 0 { format!(" and {others} more") } else { String::new() };
            let result = format!("{}{more}", input.tensor.text).into();
            return Label {
                title: title.into(),
                result,
                time: Line::default(),
                bytes: Line::default(),
            };
        }
    };
    let mut title = Line::from(if node.kind == Kind::Site { " " } else { " ▸ " });
    title.push_span(Span::from(format!("{} ", node.title)).bold());
    title.extend((node.times > 1).then(|| format!("×{} ", node.times).fg(theme::ACCENT)));
    let result =
        step.trace.ops[node.last].outputs.first().map(|(tensor, _)| tensor.text.to_string());
    let result = match (node.kind, result) {
        (Kind::Site, result) => result.unwrap_or_default(),
        (Kind::Phase | Kind::Batch, _) | (_, None) => text::plural(node.ops as u64, "op"),
        (_, Some(result)) => result,
    };
    let mut result = Line::from(result);
    for (mark, count) in node.marks() {
        let (sign, colour) = theme::mark(mark);
        result.spans.insert(0, format!("{sign}{count} ").fg(colour).bold());
    }
    result.extend(cut.carried.contains(&at).then(|| " ↑loop".dim()));
    let corner = |amount: u64, write: fn(f64) -> String| {
        if amount > 0 { write(amount as f64).into() } else { Line::default() }
    };
    Label {
        title,
        result,
        time: corner(node.duration_ns, text::duration),
        bytes: corner(node.bytes, text::bytes),
    }
}

fn render_box(label: Label, step: &StepView, item: Item, is_selected: bool, width: u16) -> Buffer {
    let area = Rect::new(0, 0, width, BOX_HEIGHT as u16);
    let mut buffer = Buffer::empty(area);
    let mut canvas = Canvas { buffer: &mut buffer, drawn: Default::default() };
    let phase = item.node().map(|node| step.trace.ops[step.graph.nodes[node].first].phase);
    let (kind, style) = match (item, phase) {
        _ if is_selected => (BorderType::Thick, Style::new().fg(theme::ACCENT)),
        (Item::Node(_), Some(phase)) => (BorderType::Rounded, Style::new().fg(theme::phase(phase))),
        _ => (BorderType::LightDoubleDashed, Style::new().dim()),
    };
    canvas.render(Block::bordered().border_type(kind).border_style(style), area);
    let Label { mut title, result, time, bytes } = label;
    shorten(&mut title, usize::from(width) - 2);
    let plain = Style::reset();
    let mut put = |line: Line<'_>, x: u16, y: u16, room: u16| {
        let cells = Rect::new(x, y, room.min(line.width() as u16), 1);
        canvas.buffer.set_style(cells, plain);
        canvas.line(line, cells);
    };
    put(title, 1, 0, width - 2);
    put(result, 2, 1, width - 4);
    let half = width / 2 - 2;
    put(time, 2, 2, half);
    put(bytes.clone(), width - 2 - (bytes.width() as u16).min(half - 1), 2, half - 1);
    buffer
}

/// Truncates a title at its start, because its end names the op and counts its calls.
fn shorten(title: &mut Line<'_>, room: usize) {
    let mut excess = title.width().saturating_sub(room);
    if excess == 0 {
        return;
    }
    let Some(name) = title.spans.get_mut(1) else { return };
    excess += 1;
    let rest = name.content.trim_start_matches(|character: char| {
        let is_dropped = excess > 0;
        excess =
            excess.saturating_sub(unicode_width::UnicodeWidthChar::width(character).unwrap_or(0));
        is_dropped
    });
    name.content = format!("…{rest}").into();
}

struct WireCell {
    directions: u8,
    /// The box that the wire comes from.
    from: usize,
    is_highlighted: bool,
}

/// The character for each cell of a wire, and whether the wire touches the selected box.
fn wires(drawing: &Drawing, cut: &Cut, selected: usize) -> HashMap<(i32, i32), (char, bool)> {
    let mut cells = HashMap::new();
    let mut ends = Vec::new();
    for (wire, &(from, to)) in drawing.wires.iter().zip(&cut.edges) {
        let is_highlighted = from == selected || to == selected;
        let mut own = HashMap::<_, u8>::new();
        for (&(mut at), &goal) in wire.iter().zip(&wire[1..]) {
            while at != goal {
                let next = (at.0 + (goal.0 - at.0).signum(), at.1 + (goal.1 - at.1).signum());
                let (out, back) = match next.0 - at.0 {
                    0 => (DOWN, UP),
                    1 => (RIGHT, LEFT),
                    _ => (LEFT, RIGHT),
                };
                *own.entry(at).or_default() |= out;
                *own.entry(next).or_default() |= back;
                at = next;
            }
        }
        for (point, directions) in own {
            let cell = cells.entry(point).or_insert(WireCell {
                directions: 0,
                from,
                is_highlighted: false,
            });
            // Where two boxes' wires cross, the one going down passes over.
            if cell.from == from {
                cell.directions |= directions;
                cell.is_highlighted |= is_highlighted;
            } else if directions & DOWN != 0 {
                *cell = WireCell { directions, from, is_highlighted };
            }
        }
        ends.extend([
            (wire[0], ('┬', is_highlighted)),
            (wire[wire.len() - 1], ('▼', is_highlighted)),
        ]);
    }
    let joints = cells
        .into_iter()
        .map(|(point, cell)| (point, (JOINTS[usize::from(cell.directions)], cell.is_highlighted)));
    joints.chain(ends).collect()
}
