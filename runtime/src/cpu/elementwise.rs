//! Runs an elementwise op, or a fused pass of them, tile by tile.

use std::cell::RefCell;

use smallvec::SmallVec;

use super::simd::{Source, vectorized};
use super::stages::{self, Place, Stage, TILE, Work};
use super::walk::Walk;
use super::{formulas, threads};
use crate::error::OpError;
use crate::fusion::{Argument, Formula, Input, Program};
use crate::layout::Layout;
use crate::memory::Buffer;
use crate::{DType, Tensor};

/// The spare line keeps tiles from sharing the same sets of the cache.
#[derive(Clone)]
#[repr(C, align(64))]
struct Tile([f32; TILE], [f32; 16]);

thread_local! {
    /// They act as registers: their size does not depend on that of any tensor.
    static TILES: RefCell<Vec<Tile>> = const { RefCell::new(Vec::new()) };
}

/// Runs one formula. With `in_place`, its first argument is what `output` holds.
#[inline]
pub(crate) fn apply(
    formula: Formula,
    arguments: &[Argument<&Tensor>; 3],
    in_place: bool,
    output: &mut Buffer,
    layout: &Layout,
) -> Result<(), OpError> {
    if layout.elements() > TILE {
        return apply_in_tiles(formula, arguments, in_place, output, layout);
    }
    let mut sources = [Source::Target; 3];
    for position in usize::from(in_place)..3 {
        sources[position] = match arguments[position] {
            Argument::Constant(value) => Source::Constant(value),
            Argument::Tensor(it)
                if it.dtype() == DType::F32 && it.layout.same_layout_as(layout) =>
            {
                Source::Slice(&it.host()?[it.layout.offset()..])
            }
            _ => return apply_in_tiles(formula, arguments, in_place, output, layout),
        };
    }
    formulas::evaluate(formula, &sources, output.host_mut()?);
    Ok(())
}

fn apply_in_tiles(
    formula: Formula,
    arguments: &[Argument<&Tensor>; 3],
    in_place: bool,
    output: &mut Buffer,
    layout: &Layout,
) -> Result<(), OpError> {
    Program::of_one(formula, arguments, in_place, |program| run(program, output, layout))
}

/// Runs a pass into `output`, which has `layout`.
pub(crate) fn run(
    program: &Program<'_>,
    output: &mut Buffer,
    layout: &Layout,
) -> Result<(), OpError> {
    let mut readers = SmallVec::<[Reader<'_>; 4]>::new();
    for input in &program.inputs {
        readers.push(Reader::new(input, layout)?);
    }
    let (stages, tiles) = stages::lower(program.instructions, readers.len());
    let cost: usize = program.instructions.iter().map(|it| usize::from(it.formula.cost())).sum();
    let output = output.host_mut::<f32>()?;
    let tile_ns = (cost + 4 * readers.len()) * TILE / 40;
    let part = threads::items_per_thread(output.len().div_ceil(TILE), tile_ns) * TILE;
    threads::for_each(output.chunks_mut(part).enumerate(), |(index, output)| {
        TILES.with_borrow_mut(|own| {
            if own.len() < tiles {
                own.resize(tiles, Tile([0.0; TILE], [0.0; 16]));
            }
            for (position, output) in output.chunks_mut(TILE).enumerate() {
                run_tile(
                    &stages,
                    &readers,
                    &mut own[..tiles],
                    index * part + position * TILE,
                    output,
                );
            }
        });
    });
    Ok(())
}

/// How to read an input's elements in the result's order.
enum Reader<'a> {
    InOrder(&'a [f32]),
    Strided(&'a [f32], Walk<1>),
    Mask(&'a [u8], Walk<1>),
    Output,
}

impl<'a> Reader<'a> {
    fn new(input: &Input<'a>, result: &Layout) -> Result<Self, OpError> {
        let Input::Buffer(buffer, layout) = *input else { return Ok(Self::Output) };
        if buffer.dtype() == DType::F32 && layout.same_layout_as(result) {
            return Ok(Self::InOrder(&buffer.host()?[layout.offset()..]));
        }
        let walk = Walk::in_order([&layout.broadcast(result.shape())?], &result.memory_order());
        Ok(match buffer.dtype() {
            DType::Bool => Self::Mask(buffer.host()?, walk),
            _ => Self::Strided(buffer.host()?, walk),
        })
    }

    /// The tile from `start` on, if it can be read in place.
    fn direct(&self, start: usize) -> Option<&'a [f32; TILE]> {
        match self {
            Self::InOrder(values) => values[start..].first_chunk(),
            _ => None,
        }
    }

    fn copy(&self, start: usize, output: &[f32], tile: &mut [f32]) {
        match self {
            Self::InOrder(values) => tile.copy_from_slice(&values[start..][..tile.len()]),
            Self::Strided(values, walk) => {
                vectorized!(|_simd| walk.read(values, start, tile, |it| it));
            }
            Self::Mask(bytes, walk) => {
                vectorized!(|_simd| walk.read(bytes, start, tile, f32::from));
            }
            Self::Output => tile.copy_from_slice(output),
        }
    }
}

/// Fills `output`, which is the result from `start` on and a tile at most.
fn run_tile(
    stages: &[Stage],
    readers: &[Reader<'_>],
    tiles: &mut [Tile],
    start: usize,
    output: &mut [f32],
) {
    let (length, count) = (output.len(), tiles.len());
    // A lone formula reads each element of the output just before it writes it.
    let is_single_formula = matches!(stages, [Stage { work: Work::Formula(..), .. }]);
    let reads_target =
        |slot: usize| is_single_formula && matches!(readers.get(slot), Some(Reader::Output));
    for (slot, (reader, tile)) in readers.iter().zip(&mut *tiles).enumerate() {
        if reader.direct(start).is_none() && !reads_target(slot) {
            reader.copy(start, output, &mut tile.0[..length]);
        }
    }
    for (index, stage) in stages.iter().enumerate() {
        let (before, rest) = tiles.split_at_mut(stage.target.into());
        let Some((Tile(own, _), after)) = rest.split_first_mut() else { continue };
        let is_last = index + 1 == stages.len();
        let read = |slot: usize| match readers.get(slot).and_then(|it| it.direct(start)) {
            Some(values) => values,
            None if slot < before.len() => &before[slot].0,
            None if slot == before.len() => &[0.0; TILE],
            None => &after[slot - before.len() - 1].0,
        };
        match &stage.work {
            Work::Formula(formula, places) => {
                let sources = places.map(|place| match place {
                    Place::Tile(slot) if reads_target(slot.into()) => Source::Target,
                    Place::Tile(slot) => Source::Slice(read(slot.into())),
                    Place::Constant(value) => Source::Constant(value),
                });
                formulas::evaluate(
                    *formula,
                    &sources,
                    if is_last { output } else { &mut own[..length] },
                );
            }
            Work::Chain(first, steps) => {
                let readable: SmallVec<[_; 12]> = (0..count).map(read).collect();
                match output.first_chunk_mut() {
                    Some(output) if is_last => {
                        stages::run_chain(*first, steps, &readable, output, length);
                    }
                    _ => {
                        stages::run_chain(*first, steps, &readable, own, length);
                        if is_last {
                            output.copy_from_slice(&own[..length]);
                        }
                    }
                }
            }
        }
    }
}
