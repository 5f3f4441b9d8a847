//! A program as stages, each of which goes over one tile of elements.
//!
//! Sums and products that follow each other form one stage, whose running values stay in registers.
//! Any other formula is a stage of its own, and leaves its results in a tile in the nearest cache.

use smallvec::SmallVec;

use super::simd::{Lanes, Simd, splat, vectorized};
use crate::fusion::{Formula, Instruction, Value};

/// The elements in a tile.
pub(super) const TILE: usize = 1024;

/// The vectors that a chain keeps in flight: enough to hide the latency of each step.
const IN_FLIGHT: usize = 8;

/// The number of a tile. The program's inputs come first.
pub(super) type Slot = u16;

#[derive(Clone, Copy)]
pub(super) enum Place {
    Tile(Slot),
    Constant(f32),
}

/// What is done to the running value.
#[derive(Clone, Copy)]
pub(super) enum Step {
    Add(Slot),
    Sub(Slot),
    SubFrom(Slot),
    Mul(Slot),
    /// Two steps with two roundings, and one dispatch.
    MulThenAdd(Slot, Slot),
    AddConstant(f32),
    MulConstant(f32),
}

pub(super) enum Work {
    Formula(Formula, [Place; 3]),
    Chain(Slot, Vec<Step>),
}

pub(super) struct Stage {
    pub work: Work,
    /// Never a tile that it reads.
    pub target: Slot,
}

/// The stages of `instructions`, and the number of tiles that they need.
pub(super) fn lower(instructions: &[Instruction], inputs: usize) -> (SmallVec<[Stage; 4]>, usize) {
    // For each result, the last instruction that reads it, and then the tile that holds it.
    let mut results: SmallVec<[(usize, Slot); 8]> = SmallVec::from_elem((0, 0), instructions.len());
    for (reader, instruction) in instructions.iter().enumerate() {
        earlier_results(instruction).for_each(|result| results[result].0 = reader);
    }
    let (mut stages, mut tiles) = (SmallVec::<[Stage; 4]>::new(), inputs);
    // A tile that a stage reads for the last time is free from the next stage on.
    let (mut free, mut freed) = (SmallVec::<[Slot; 8]>::new(), SmallVec::<[Slot; 8]>::new());
    for (position, instruction) in instructions.iter().enumerate() {
        let places = instruction.arguments.map(|value| match value {
            Value::Input(input) => Place::Tile(input),
            Value::Result(result) => Place::Tile(results[usize::from(result)].1),
            Value::Constant(constant) => Place::Constant(constant),
        });
        let is_only_reader = position > 0 && results[position - 1].0 == position;
        let extended = match stages.last_mut() {
            Some(Stage { work: Work::Chain(_, steps), target }) if is_only_reader => {
                extend(steps, *target, instruction.formula, places).then_some(*target)
            }
            _ => None,
        };
        results[position].1 = extended.unwrap_or_else(|| {
            free.append(&mut freed);
            let target = free.pop().unwrap_or(tiles as Slot);
            tiles = tiles.max(usize::from(target) + 1);
            stages.push(Stage {
                work: begin(instruction.formula, places, instructions.len()),
                target,
            });
            target
        });
        for (last_reader, slot) in earlier_results(instruction).map(|result| results[result]) {
            if last_reader == position && extended != Some(slot) && !freed.contains(&slot) {
                freed.push(slot);
            }
        }
    }
    (stages, tiles)
}

fn earlier_results(instruction: &Instruction) -> impl Iterator<Item = usize> {
    instruction.arguments.iter().filter_map(|value| match value {
        Value::Result(result) => Some(usize::from(*result)),
        _ => None,
    })
}

fn begin(formula: Formula, places: [Place; 3], instructions: usize) -> Work {
    if let [Place::Tile(first), ..] | [_, Place::Tile(first), _] = places
        && instructions > 1
    {
        let mut steps = Vec::new();
        if extend(&mut steps, first, formula, places) {
            return Work::Chain(first, steps);
        }
    }
    Work::Formula(formula, places)
}

/// Adds the steps for `formula`, if it is one for a chain and exactly one of its arguments is the
/// running value. Each rewriting here is exact.
fn extend(steps: &mut Vec<Step>, running: Slot, formula: Formula, places: [Place; 3]) -> bool {
    let is_running = |place| matches!(place, Place::Tile(slot) if slot == running);
    let (other, reversed) = match (is_running(places[0]), is_running(places[1])) {
        (true, false) => (places[1], false),
        (false, true) => (places[0], true),
        _ => return false,
    };
    match (formula, other, steps.last_mut()) {
        (Formula::Add, Place::Tile(term), Some(last @ &mut Step::Mul(factor))) => {
            *last = Step::MulThenAdd(factor, term);
        }
        (Formula::Add, Place::Tile(slot), _) => steps.push(Step::Add(slot)),
        (Formula::Mul, Place::Tile(slot), _) => steps.push(Step::Mul(slot)),
        (Formula::Sub, Place::Tile(slot), _) if reversed => steps.push(Step::SubFrom(slot)),
        (Formula::Sub, Place::Tile(slot), _) => steps.push(Step::Sub(slot)),
        (Formula::Add, Place::Constant(term), _) => steps.push(Step::AddConstant(term)),
        (Formula::Mul, Place::Constant(factor), _) => steps.push(Step::MulConstant(factor)),
        (Formula::Sub, Place::Constant(term), _) if reversed => {
            steps.extend([Step::MulConstant(-1.0), Step::AddConstant(term)]);
        }
        (Formula::Sub, Place::Constant(term), _) => steps.push(Step::AddConstant(-term)),
        _ => return false,
    }
    true
}

/// Runs a chain over at least the first `length` elements of its tiles.
pub(super) fn run_chain(
    first: Slot,
    steps: &[Step],
    tiles: &[&[f32; TILE]],
    target: &mut [f32; TILE],
    length: usize,
) {
    vectorized!(|simd| chain(simd, first, steps, tiles, target, length));
}

#[inline(always)]
fn chain<S: Simd>(
    simd: S,
    first: Slot,
    steps: &[Step],
    tiles: &[&[f32; TILE]],
    target: &mut [f32; TILE],
    length: usize,
) {
    let width = IN_FLIGHT * S::F32_LANES;
    for block in 0..length.div_ceil(width).min(TILE / width) {
        let mut running = [splat(simd, 0.0); IN_FLIGHT];
        macro_rules! each {
            (|$value:pat_param $(, $slot:ident)*| $body:expr) => {{
                $(let $slot = &tiles[usize::from($slot)][block * width..][..width];)*
                for (_index, running) in running.iter_mut().enumerate() {
                    $(let $slot = Lanes::whole(simd, _index * S::F32_LANES).load($slot);)*
                    let $value = *running;
                    *running = $body;
                }
            }};
        }
        each!(|_, first| first);
        for step in steps {
            match *step {
                Step::Add(term) => each!(|value, term| value + term),
                Step::Sub(term) => each!(|value, term| value - term),
                Step::SubFrom(term) => each!(|value, term| term - value),
                Step::Mul(factor) => each!(|value, factor| value * factor),
                Step::MulThenAdd(factor, term) => {
                    each!(|value, factor, term| value * factor + term)
                }
                Step::AddConstant(term) => each!(|value| value + term),
                Step::MulConstant(factor) => each!(|value| value * factor),
            }
        }
        for (index, value) in running.into_iter().enumerate() {
            Lanes::whole(simd, block * width + index * S::F32_LANES).store(target, value);
        }
    }
}
