//! A program as stages, each of which goes over one tile of elements.
//!
//! Sums and products that follow each other form one stage, whose running values stay in registers.
//! Any other formula is a stage of its own, and leaves its results in a tile in the L1 cache.

use smallvec::SmallVec;

use super::simd::{Lanes, Simd, splat, vectorized};
use crate::fusion::{Formula, Instruction, Value};

/// The elements in a tile.
pub(super) const TILE: usize = 1152;

/// The vectors that a chain keeps in flight: as many as fit in registers, as each step has
/// a dispatch to pay for.
const IN_FLIGHT: usize = 12;

/// The number of a tile. The program's inputs come first.
pub(super) type Slot = u16;

#[derive(Clone, Copy)]
pub(super) enum Place {
    Tile(Slot),
    Constant(f32),
}

/// What is done to the running value. Constants are bits, so that equal steps do the same.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Step {
    Add(Slot),
    Sub(Slot),
    SubFrom(Slot),
    Mul(Slot),
    /// Two steps with two roundings, and one dispatch.
    MulThenAdd(Slot, Slot),
    AddConstant(u32),
    MulConstant(u32),
}

pub(super) enum Work {
    Formula(Formula, [Place; 3]),
    /// The first value, and each step with the number of times in a row that it is taken.
    Chain(Slot, Vec<(Step, u16)>),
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
    let mut free = SmallVec::<[Slot; 8]>::new();
    let mut freed = SmallVec::<[Slot; 8]>::new();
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
                work: begin(instruction.formula, places, instructions.get(position + 1)),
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
    for stage in &mut stages {
        // A loop in the program becomes one here, with no dispatch inside it.
        if let Work::Chain(_, steps) = &mut stage.work {
            steps.dedup_by(|next, (step, times)| (next.0 == *step).then(|| *times += 1).is_some());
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

/// A chain of one step would be slower than its formula.
fn begin(formula: Formula, places: [Place; 3], next: Option<&Instruction>) -> Work {
    if let [Place::Tile(first), ..] | [_, Place::Tile(first), _] = places
        && next.is_some_and(|it| matches!(it.formula, Formula::Add | Formula::Sub | Formula::Mul))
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
fn extend(
    steps: &mut Vec<(Step, u16)>,
    running: Slot,
    formula: Formula,
    places: [Place; 3],
) -> bool {
    let is_running = |place| matches!(place, Place::Tile(slot) if slot == running);
    let (other, reversed) = match (is_running(places[0]), is_running(places[1])) {
        (true, false) => (places[1], false),
        (false, true) => (places[0], true),
        _ => return false,
    };
    let step = match (formula, other) {
        // Negating it would change the sign of the result.
        (_, Place::Constant(term)) if term.is_nan() => return false,
        (Formula::Add, Place::Tile(term)) => match steps.last() {
            Some(&(Step::Mul(factor), _)) => {
                steps.pop();
                Step::MulThenAdd(factor, term)
            }
            _ => Step::Add(term),
        },
        (Formula::Mul, Place::Tile(factor)) => Step::Mul(factor),
        (Formula::Sub, Place::Tile(term)) if reversed => Step::SubFrom(term),
        (Formula::Sub, Place::Tile(term)) => Step::Sub(term),
        (Formula::Add, Place::Constant(term)) => Step::AddConstant(term.to_bits()),
        (Formula::Mul, Place::Constant(factor)) => Step::MulConstant(factor.to_bits()),
        (Formula::Sub, Place::Constant(term)) if reversed => {
            steps.push((Step::MulConstant((-1.0_f32).to_bits()), 1));
            Step::AddConstant(term.to_bits())
        }
        (Formula::Sub, Place::Constant(term)) => Step::AddConstant((-term).to_bits()),
        _ => return false,
    };
    steps.push((step, 1));
    true
}

/// Runs a chain over at least the first `length` elements of its tiles.
pub(super) fn run_chain(
    first: Slot,
    steps: &[(Step, u16)],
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
    steps: &[(Step, u16)],
    tiles: &[&[f32; TILE]],
    target: &mut [f32; TILE],
    length: usize,
) {
    let width = IN_FLIGHT * S::F32_LANES;
    for block in 0..length.div_ceil(width).min(TILE / width) {
        let mut running = [splat(simd, 0.0); IN_FLIGHT];
        macro_rules! each {
            ($times:expr, |$value:pat_param $(, $slot:ident)*| $body:expr) => {{
                $(let $slot = &tiles[usize::from($slot)][block * width..][..width];)*
                for _ in 0..$times {
                    // Hoisting the loads would push the running values out of their registers.
                    std::hint::black_box(());
                    for (_index, running) in running.iter_mut().enumerate() {
                        $(let $slot = Lanes::whole(simd, _index * S::F32_LANES).load($slot);)*
                        let $value = *running;
                        *running = $body;
                    }
                }
            }};
        }
        each!(1, |_, first| first);
        for &(step, times) in steps {
            match step {
                Step::Add(term) => each!(times, |value, term| value + term),
                Step::Sub(term) => each!(times, |value, term| value - term),
                Step::SubFrom(term) => each!(times, |value, term| term - value),
                Step::Mul(factor) => each!(times, |value, factor| value * factor),
                Step::MulThenAdd(factor, term) => {
                    each!(times, |value, factor, term| value * factor + term);
                }
                Step::AddConstant(term) => each!(times, |value| value + f32::from_bits(term)),
                Step::MulConstant(factor) => each!(times, |value| value * f32::from_bits(factor)),
            }
        }
        for (index, value) in running.into_iter().enumerate() {
            Lanes::whole(simd, block * width + index * S::F32_LANES).store(target, value);
        }
    }
}
