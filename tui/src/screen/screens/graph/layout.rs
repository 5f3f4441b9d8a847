//! Places boxes in layers from the top down, and routes the wires between them.
//!
//! Layout crates size a drawing to its graph. Here the terminal's width bounds each layer, and all
//! wires from one box share a lane, which keeps a residual or a mask to one line.

use std::collections::BTreeMap;

use crate::screen::keys::Command;

pub const BOX_HEIGHT: i32 = 3;
const GAP: i32 = 2;
/// The room that the boxes of a layer leave for wires to pass.
const LANES: i32 = 4;

#[derive(Default)]
pub struct Drawing {
    /// The top left corner of each box.
    pub boxes: Vec<(i32, i32)>,
    /// The boxes of each layer, from the left.
    pub layers: Vec<Vec<usize>>,
    /// For each edge, the points at which its wire starts, turns and ends.
    pub wires: Vec<Vec<(i32, i32)>>,
    pub width: i32,
    pub height: i32,
}

impl Drawing {
    /// The box that a move leads to from the `selected` one.
    pub(super) fn neighbour(&self, selected: usize, command: Command) -> Option<usize> {
        let Self { layers, boxes, .. } = self;
        let level = layers.iter().position(|layer| layer.contains(&selected))?;
        let column = layers[level].iter().position(|&at| at == selected)?;
        let by: isize = match command {
            Command::Left => return Some(layers[level][column.saturating_sub(1)]),
            Command::Right => {
                return Some(*layers[level].get(column + 1).unwrap_or(&selected));
            }
            Command::Row(position) => return Some(position),
            Command::Up => -1,
            Command::Down => 1,
            Command::Wheel(turns) => turns.into(),
            Command::PageUp => -5,
            Command::PageDown => 5,
            Command::Top => isize::MIN,
            Command::Bottom => isize::MAX,
            _ => return None,
        };
        let layer = &layers[level.saturating_add_signed(by).min(layers.len() - 1)];
        layer.iter().copied().min_by_key(|&at| (boxes[at].0 - boxes[selected].0).abs())
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Slot {
    Box(usize),
    /// The wires from this box pass through the layer.
    Lane(usize),
}

/// Lays out `count` boxes, each `width` wide, in `room` columns. Every edge must lead to a later
/// box.
pub fn arrange(count: usize, edges: &[(usize, usize)], width: i32, room: i32) -> Drawing {
    let layer = layers(count, edges, ((room - LANES) / (width + GAP)).max(1) as usize);
    let depth = layer.iter().max().map_or(0, |last| last + 1);
    let mut drawing = Drawing {
        boxes: vec![(0, 0); count],
        wires: vec![Vec::new(); edges.len()],
        ..Drawing::default()
    };
    // The column at which each box's wires leave the layer above.
    let mut exits = BTreeMap::<usize, i32>::new();
    for level in 0..depth {
        let crossing = || {
            edges
                .iter()
                .enumerate()
                .filter(|(_, (from, to))| layer[*from] < level && level <= layer[*to])
        };
        let mut wanted = BTreeMap::new();
        for (_, &(from, to)) in crossing() {
            let (slot, weight) = match (layer[to] == level, layer[from] + 1 == level) {
                (true, true) => (Slot::Box(to), 1000.0),
                (true, false) => (Slot::Box(to), 1.0),
                (false, _) => (Slot::Lane(from), 1.0),
            };
            let (sum, weights): &mut (f64, f64) = wanted.entry(slot).or_default();
            *sum += f64::from(exits[&from]) * weight;
            *weights += weight;
        }
        for at in (0..count).filter(|&at| layer[at] == level) {
            wanted.entry(Slot::Box(at)).or_insert((f64::from(room / 2), 1.0));
        }
        let wanted =
            wanted.into_iter().map(|(slot, (sum, weights))| (slot, sum / weights)).collect();
        let mut places = pack(wanted, width, room);
        for (slot, x) in &mut places {
            // A lane beneath another box's exit would run into that box's wire.
            if let Slot::Lane(from) = *slot {
                *x += i32::from(exits.iter().any(|(&other, exit)| other != from && exit == x));
            }
        }
        let place = |slot| places.iter().find(|(each, _)| *each == slot).map_or(0, |(_, x)| *x);

        let mut entries = Vec::<(usize, usize, i32)>::new();
        let mut order: Vec<_> = crossing().collect();
        order
            .sort_by_key(|(_, (from, to))| (exits[from] - place(Slot::Box(*to)) - width / 2).abs());
        for (edge, &(from, to)) in order {
            let (left, exit) = (place(Slot::Box(to)), exits[&from]);
            let is_free = |x: &i32| {
                exits.iter().all(|(&other, exit)| other == from || exit != x)
                    && entries.iter().all(|&(_, _, taken)| (taken - x).abs() >= 2)
            };
            let port =
                || (left + 2..left + width - 2).filter(is_free).min_by_key(|x| (x - exit).abs());
            let x = if layer[to] == level {
                port().unwrap_or(left + 1)
            } else {
                place(Slot::Lane(from))
            };
            entries.push((edge, from, x));
        }
        let tracks = tracks(&exits, &entries);
        let top = drawing.height
            + tracks.values().max().map_or(0, |last| last + 1)
            + i32::from(!entries.is_empty());
        for &(edge, from, x) in &entries {
            let (exit, wire) = (exits[&from], &mut drawing.wires[edge]);
            wire.extend(wire.is_empty().then_some((exit, drawing.height - 1)));
            wire.extend(
                tracks
                    .get(&from)
                    .into_iter()
                    .flat_map(|track| [exit, x].map(|x| (x, drawing.height + track))),
            );
            wire.push((x, top - 1));
        }

        exits.clear();
        drawing.layers.push(Vec::new());
        for (slot, x) in places {
            match slot {
                Slot::Lane(from) => _ = exits.insert(from, x),
                Slot::Box(at) => {
                    exits.extend(
                        edges.iter().any(|&(from, _)| from == at).then_some((at, x + width / 2)),
                    );
                    drawing.boxes[at] = (x, top);
                    drawing.layers[level].push(at);
                }
            }
            drawing.width =
                drawing.width.max(x + if matches!(slot, Slot::Box(_)) { width } else { 1 });
        }
        drawing.height = top + BOX_HEIGHT;
    }
    drawing
}

/// The layer of each box: beneath all of its producers, with at most `max_per_layer` in each.
fn layers(count: usize, edges: &[(usize, usize)], max_per_layer: usize) -> Vec<usize> {
    let producers =
        |at: usize| edges.iter().filter(move |(_, to)| *to == at).map(|&(from, _)| from);
    let beneath = |at: usize, layer: &[usize]| producers(at).map(|from| layer[from] + 1).max();
    let mut highest = Vec::new();
    (0..count).for_each(|at| highest.push(beneath(at, &highest).unwrap_or(0)));
    let (mut layer, mut filled) = (Vec::new(), vec![0; 2 * count + 1]);
    for at in 0..count {
        // A box with no producer goes just above its first reader, or else beside the last box.
        let above_readers =
            edges.iter().filter(|(from, _)| *from == at).map(|&(_, to)| highest[to] - 1).min();
        let wanted = beneath(at, &layer).or(above_readers).or(layer.last().copied()).unwrap_or(0);
        let free =
            (wanted..filled.len()).find(|&level| filled[level] < max_per_layer).unwrap_or(wanted);
        if let Some(boxes) = filled.get_mut(free) {
            *boxes += 1;
        }
        layer.push(free);
    }
    layer
}

/// Adjacent slots that touch, and so move together.
struct Run {
    /// The weighted sum of the shifts that the slots want.
    weighted_shift: f64,
    weight: f64,
    slots: usize,
}

impl Run {
    fn shift(&self) -> f64 {
        self.weighted_shift / self.weight
    }
}

/// The left edge of each slot, from the left, each as near its wanted centre as the others allow.
fn pack(mut slots: Vec<(Slot, f64)>, width: i32, room: i32) -> Vec<(Slot, i32)> {
    slots.sort_by(|a, b| a.1.total_cmp(&b.1).then(a.0.cmp(&b.0)));
    // Lanes give way to boxes.
    let size = |slot| if matches!(slot, Slot::Box(_)) { (width, 1.0) } else { (1, 1e-4) };
    let (mut offsets, mut length) = (Vec::new(), 0);
    let mut runs = Vec::<Run>::new();
    for &(slot, centre) in &slots {
        let (size, weight) = size(slot);
        let weighted_shift = (centre - f64::from(size / 2 + length)) * weight;
        let mut run = Run { weighted_shift, weight, slots: 1 };
        while let Some(last) = runs.pop_if(|last| last.shift() > run.shift()) {
            run.weighted_shift += last.weighted_shift;
            run.weight += last.weight;
            run.slots += last.slots;
        }
        runs.push(run);
        offsets.push(length);
        length += size + GAP;
    }
    let shift = |run: &Run| {
        std::iter::repeat_n((run.shift().round() as i32).min(room - length + GAP).max(0), run.slots)
    };
    let lefts = runs.iter().flat_map(shift).zip(offsets).map(|(shift, offset)| shift + offset);
    slots.into_iter().map(|(slot, _)| slot).zip(lefts).collect()
}

/// For each box whose wires must move sideways, the row of the gap in which they do.
fn tracks(exits: &BTreeMap<usize, i32>, entries: &[(usize, usize, i32)]) -> BTreeMap<usize, i32> {
    let mut tracks = BTreeMap::new();
    let mut taken = Vec::<(i32, i32, i32)>::new();
    for (&from, &exit) in exits {
        let ends = entries.iter().filter(|(_, each, _)| *each == from).map(|&(.., x)| x);
        let (left, right) = ends.fold((exit, exit), |(left, right), x| (left.min(x), right.max(x)));
        let is_free = |&track: &i32| {
            taken.iter().all(|&(other, start, end)| other != track || end < left || right < start)
        };
        if left < right
            && let Some(track) = (0..=taken.len() as i32).find(is_free)
        {
            tracks.insert(from, track);
            taken.push((track, left, right));
        }
    }
    tracks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_wire_joins_its_boxes_and_passes_through_none() {
        let mut state = 1_u64;
        let mut random = |below: usize| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
            (state >> 33) as usize % below
        };
        for _ in 0..300 {
            let (count, width) = (1 + random(14), 24);
            let mut edges: Vec<_> =
                (0..random(20)).map(|_| (random(count), random(count))).collect();
            edges.retain(|(from, to)| from < to);
            let drawing = arrange(count, &edges, width, 76);
            let holder = |(x, y): (i32, i32)| {
                let holds = |&(left, top): &(i32, i32)| {
                    (left..left + width).contains(&x) && (top..top + BOX_HEIGHT).contains(&y)
                };
                drawing.boxes.iter().position(holds)
            };
            assert!((0..count).all(|at| holder(drawing.boxes[at]) == Some(at)), "{edges:?}");
            for (wire, &(from, to)) in drawing.wires.iter().zip(&edges) {
                let (x, y) = wire[wire.len() - 1];
                assert_eq!(
                    (holder(wire[0]), holder((x, y + 1))),
                    (Some(from), Some(to)),
                    "{edges:?}"
                );
                for (&(x0, y0), &(x1, y1)) in wire.iter().zip(&wire[1..]) {
                    assert!(x0 == x1 || y0 == y1, "{edges:?}");
                    let mut cells =
                        (x0.min(x1)..=x0.max(x1)).flat_map(|x| (y0..=y1).map(move |y| (x, y)));
                    assert!(
                        cells.all(|cell| cell == wire[0] || holder(cell).is_none()),
                        "{edges:?}"
                    );
                }
            }
        }
    }
}
