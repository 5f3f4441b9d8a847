//! Sums. Their order depends on the shapes and strides alone, so each run gives the same bits.

use super::launch::{Grid, Source, THREADS, WARP};
use super::map::Map;
use super::view::View;
use super::walk::Walk;
use crate::error::OpError;
use crate::layout::Layout;
use crate::memory::Buffer;
use crate::{DType, Tensor};

static SUM: Source = Source(include_str!("kernels/sum.cu"));

/// A sum is cut into parts when a thread would add up more terms than this. That keeps the GPU
/// busy, and a running total from growing too large for its terms.
const TERMS_PER_THREAD: usize = 128;

/// Sums `input` into `sums`. `spread` gives each element's place there.
pub(crate) fn sum(input: &Tensor, sums: &mut Buffer, spread: &Layout) -> Result<(), OpError> {
    if input.elements() == 0 {
        return super::copy::fill(sums, 0.0);
    }
    divided_sum(&View::of(input)?, &View::new(sums, spread)?, 1.0)
}

/// Adds each element of `input` to the place of `sums` that `places` gives it, and it alone.
pub(crate) fn add_into(input: &Tensor, sums: &mut Buffer, places: &Layout) -> Result<(), OpError> {
    Map::new("add_into", &[&View::new(sums, places)?, &View::of(input)?]).run("v0 += v1;")
}

/// Sums `terms` over the axes along which `sums` is broadcast. Sums of values are then divided.
pub(super) fn divided_sum(terms: &View<'_>, sums: &View<'_>, divisor: f32) -> Result<(), OpError> {
    if sums.layout.elements() == 0 {
        return Ok(());
    }
    let sums = sums.broadcast(terms.shape())?;
    let is_summed = |axis: &usize| sums.layout.strides()[*axis] == 0;
    let (summed, kept): (Vec<_>, Vec<_>) = (0..terms.shape().len()).partition(is_summed);
    let firsts = terms.select(kept.iter().copied());
    let sums = sums.select(kept);
    let along = terms.layout.select(summed);
    let across = Walk::new([&firsts.layout, &sums.layout])?;
    let along = Walk::new([&along])?;

    // Neighbouring threads should read neighbouring elements: of one sum, or of sums side by side.
    let side_by_side = across.first_step().is_some_and(|step| Some(step) < along.first_step());
    let widest = if side_by_side { across.elements.next_power_of_two().min(WARP) } else { 1 };
    let team = (along.elements / 4).next_power_of_two().min(THREADS / widest);
    let parts = along.elements.div_ceil(team * TERMS_PER_THREAD).max(1);
    let grid = Grid { blocks: across.elements.div_ceil(THREADS / team) * parts, threads: THREADS };
    let name = if terms.dtype == DType::I64 { "sum_indices" } else { "sum_values" };
    let launch = |across: &Walk<'_>, sums: &View<'_>, divisor: f32| {
        SUM.launch(
            name,
            grid,
            &[across, &along, terms, sums, &team, &side_by_side, &parts, &divisor],
        )
    };
    if parts == 1 {
        return launch(&across, &sums, divisor);
    }
    let partial = View::workspace(terms.dtype, Layout::dense(&[&[parts], sums.shape()].concat())?)?;
    let first_part = partial.layout.select(1..partial.shape().len());
    launch(&Walk::new([&firsts.layout, &first_part])?, &partial, 1.0)?;
    divided_sum(&partial, &sums, divisor)
}
