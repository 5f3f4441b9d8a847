//! Gauss-Jordan elimination with partial pivoting.
//!
//! Small matrices are eliminated side by side, one in each lane of a vector. A large or single
//! matrix is eliminated alone, with vectors along its rows. Both ways do the same arithmetic.

use super::simd::{Simd, each_vector, prefetch, splat, vectorized};
use super::{copy, scratch, threads};
use crate::call::KernelOutput;
use crate::error::{BadInput, OpError};
use crate::layout::{self, Layout};
use crate::{Tensor, lock};

const GROUP: usize = 8;

/// Past this size, a group's workspace would no longer fit the fastest caches.
const MAX_GROUPED_SIZE: usize = 48;
const _: () = assert!(MAX_GROUPED_SIZE <= u64::BITS as usize, "sets of rows are kept as bits");

/// A pivot this small relative to both its row and its column is a zero with rounding error.
const NEGLIGIBLE: f32 = 2.0 * f32::EPSILON;

/// The systems of one call. Without right-hand sides, the matrices are inverted in place.
#[derive(Clone, Copy)]
struct Systems<'a> {
    size: usize,
    matrices: &'a [f32],
    right: Option<(&'a [f32], usize)>,
}

/// The solutions for `right`, or else the inverses, as `shape`.
pub(crate) fn eliminate(
    matrices: &Tensor,
    right: Option<&Tensor>,
    shape: &[usize],
) -> Result<KernelOutput, OpError> {
    KernelOutput::dense(matrices, shape, |output, layout| {
        let (size, columns) = (shape[shape.len() - 2], shape[shape.len() - 1]);
        let square = Layout::dense(&layout::with_length(shape, shape.len() - 1, size))?;
        let matrices = copy::arranged::<f32>(matrices, &square)?;
        let right = right.map(|right| copy::arranged::<f32>(right, layout)).transpose()?;
        let systems =
            Systems { size, matrices: &matrices, right: right.as_deref().map(|it| (it, columns)) };

        let count = layout.elements() / (size * columns);
        let lanes = if count > 1 && size <= MAX_GROUPED_SIZE { GROUP } else { 1 };
        let per_thread =
            threads::items_per_thread(count.div_ceil(lanes), size * size * (size + 8) * lanes / 16)
                * lanes;
        // The workspace is sized and allocated once for the batch, with a part for each thread.
        let each = (systems.workspace_cells() * lanes).next_multiple_of(16);
        let mut workspace = scratch(count.div_ceil(per_thread) * each)?;
        let parts = output
            .host_mut::<f32>()?
            .chunks_mut(per_thread * size * columns)
            .zip(workspace.host_mut::<f32>()?.chunks_mut(each));
        let singular = std::sync::Mutex::new(Vec::new());
        threads::for_each(parts.enumerate(), |(part, (output, workspace))| {
            let first = part * per_thread;
            let found =
                match (lanes, size, systems.right) {
                    (1, ..) => {
                        vectorized!(|simd| systems.run::<_, 1>(simd, first, output, workspace))
                    }
                    // The commonest sizes get code in which every loop is unrolled.
                    (_, 2, None) => vectorized!(|simd| Systems { size: 2, right: None, ..systems }
                        .run::<_, GROUP>(simd, first, output, workspace)),
                    (_, 3, None) => vectorized!(|simd| Systems { size: 3, right: None, ..systems }
                        .run::<_, GROUP>(simd, first, output, workspace)),
                    (_, 4, None) => vectorized!(|simd| Systems { size: 4, right: None, ..systems }
                        .run::<_, GROUP>(simd, first, output, workspace)),
                    _ => {
                        vectorized!(|simd| systems.run::<_, GROUP>(simd, first, output, workspace))
                    }
                };
            lock(&singular).extend(found);
        });
        match lock(&singular).iter().min() {
            Some(&index) => Err(BadInput::Singular.to_error(index as i64, count)),
            None => Ok(()),
        }
    })
}

impl Systems<'_> {
    /// The cells in a row of the workspace: the matrix's, the right-hand sides', and last the row's
    /// largest magnitude.
    #[inline(always)]
    fn width(&self) -> usize {
        self.size + self.right.map_or(0, |(_, columns)| columns) + 1
    }

    /// The rows, then each column's largest magnitude, then the row that each step swapped in.
    #[inline(always)]
    fn workspace_cells(&self) -> usize {
        self.size * (self.width() + 2)
    }

    /// Fills `output` for the systems from `first` on, or finds the first that is singular. A cell
    /// holds one number for each of `L` systems.
    #[inline(always)]
    fn run<S: Simd, const L: usize>(
        self,
        simd: S,
        first: usize,
        output: &mut [f32],
        workspace: &mut [f32],
    ) -> Option<usize> {
        let (size, width) = (self.size, self.width());
        let columns = self.right.map_or(size, |(_, columns)| columns);
        let cells = &mut workspace.as_chunks_mut::<L>().0[..self.workspace_cells()];
        let (rows, rest) = cells.split_at_mut(size * width);
        let (scales, swaps) = rest.split_at_mut(size);
        for (group, output) in output.chunks_mut(L * size * columns).enumerate() {
            let first = first + group * L;
            let count = output.len() / (size * columns);
            self.load(first, count, rows);
            self.measure(simd, rows, scales);
            let mut margins = [1.0; L];
            for step in 0..size {
                // The next group's matrices and this one's results are prefetched during the
                // arithmetic.
                prefetch(self.matrices, ((first + L) * size + step * L) * size, L * size);
                prefetch(output, step * L * columns, L * columns);
                swaps[step] = self.swap_in_pivot(simd, step, rows);
                self.clear_column(simd, step, rows, &scales[step], &mut margins);
            }
            if let Some(lane) = margins.iter().position(|&margin| margin == 0.0) {
                return Some(first + lane);
            }
            if self.right.is_none() {
                self.find_columns(simd, swaps, scales);
            }
            for (lane, result) in output.chunks_exact_mut(size * columns).enumerate().take(L) {
                self.store(lane, rows, scales, result);
            }
        }
        None
    }

    /// Lanes past `count` repeat the last system.
    #[inline(always)]
    fn load<const L: usize>(&self, first: usize, count: usize, rows: &mut [[f32; L]]) {
        let (size, width) = (self.size, self.width());
        for (start, (values, columns)) in [(0, Some((self.matrices, size))), (size, self.right)]
            .into_iter()
            .filter_map(|(start, it)| Some((start, it?)))
        {
            let each = size * columns;
            let systems: [&[f32]; L] =
                std::array::from_fn(|lane| &values[(first + lane.min(count - 1)) * each..][..each]);
            for row in 0..size {
                for column in 0..columns {
                    rows[row * width + start + column] =
                        std::array::from_fn(|lane| systems[lane][row * columns + column]);
                }
            }
        }
    }

    /// Writes one lane's result. `places` says where each column of an inverse lies.
    #[inline(always)]
    fn store<const L: usize>(
        &self,
        lane: usize,
        rows: &[[f32; L]],
        places: &[[f32; L]],
        result: &mut [f32],
    ) {
        let (size, width) = (self.size, self.width());
        let columns = self.right.map_or(size, |(_, columns)| columns);
        let place = |column: usize| match self.right {
            Some(_) => size + column,
            None => (places[column][lane] as i32 as usize).min(size - 1),
        };
        // With the lane fixed, a cell is one value at a known distance from the row before.
        let values = &rows.as_flattened()[lane..];
        for column in 0..columns {
            let (from, to) = (&values[place(column) * L..], &mut result[column..]);
            let from = &from[..=(size - 1) * width * L];
            let to = &mut to[..=(size - 1) * columns];
            for row in 0..size {
                to[row * columns] = from[row * width * L];
            }
        }
    }

    #[inline(always)]
    fn measure<S: Simd, const L: usize>(
        &self,
        simd: S,
        rows: &mut [[f32; L]],
        scales: &mut [[f32; L]],
    ) {
        scales.fill([0.0; L]);
        for row in rows.chunks_exact_mut(self.width()) {
            each_vector!(simd, L, |at| {
                let mut row_max = splat(simd, 0.0);
                for (cell, scale) in row.iter().zip(&mut *scales) {
                    let magnitude = at.load(cell).abs();
                    let in_column = at.load(scale).at_least(magnitude);
                    at.store(scale, in_column);
                    row_max = row_max.at_least(magnitude);
                }
                at.store(&mut row[self.width() - 1], row_max);
            });
        }
    }

    /// Swaps in the row with the largest magnitude in this step's column. Returns its index.
    #[inline(always)]
    fn swap_in_pivot<S: Simd, const L: usize>(
        &self,
        simd: S,
        step: usize,
        rows: &mut [[f32; L]],
    ) -> [f32; L] {
        let (width, mut chosen) = (self.width(), [0.0; L]);
        each_vector!(simd, L, |at| {
            let mut best = at.load(&rows[step * width + step]).abs();
            let mut best_row = splat(simd, step as f32);
            for row in step + 1..self.size {
                let magnitude = at.load(&rows[row * width + step]).abs();
                best_row = magnitude.greater(best).select(row as f32, best_row);
                best = best.at_least(magnitude);
            }
            at.store(&mut chosen, best_row);
        });
        self.exchange(simd, rows, width, step, &chosen);
        chosen
    }

    /// An inverse is built in the columns that elimination frees, so swapped rows swap its columns.
    /// Finds where each column has ended up.
    #[inline(always)]
    fn find_columns<S: Simd, const L: usize>(
        &self,
        simd: S,
        swaps: &[[f32; L]],
        columns: &mut [[f32; L]],
    ) {
        for (position, column) in columns.iter_mut().enumerate() {
            *column = [position as f32; L];
        }
        for step in (0..self.size).rev() {
            self.exchange(simd, columns, 1, step, &swaps[step]);
        }
    }

    /// In each lane, swaps row `own` with the later one that `others` names.
    #[inline(always)]
    fn exchange<S: Simd, const L: usize>(
        &self,
        simd: S,
        rows: &mut [[f32; L]],
        width: usize,
        own: usize,
        others: &[f32; L],
    ) {
        let (own_row, later) = rows[own * width..].split_at_mut(width);
        macro_rules! swap_with {
            ($row:expr) => {{
                let other_row = &mut later[($row - own - 1) * width..][..width];
                each_vector!(simd, L, |at| {
                    let swaps = at.load(others).equal($row as f32).swapper();
                    for (own, other) in own_row.iter_mut().zip(&mut *other_row) {
                        let (first, second) = swaps.swap(at.load(own), at.load(other));
                        at.store(own, first);
                        at.store(other, second);
                    }
                });
            }};
        }
        if L == 1 {
            if let Some(row) = (others[0] as usize).checked_sub(own + 1) {
                own_row.swap_with_slice(&mut later[row * width..][..width]);
            }
        } else if self.size <= 4 || width == 1 {
            for row in own + 1..self.size {
                swap_with!(row);
            }
        } else {
            // Most rows of a larger matrix are named by no lane.
            let mut named =
                others.iter().fold(0_u64, |named, &row| named | 1 << (row as i32)) & !(1 << own);
            while named != 0 {
                swap_with!(named.trailing_zeros() as usize);
                named &= named - 1;
            }
        }
    }

    /// Scales the pivot's row and subtracts it from every other row. A singular lane's margin
    /// becomes 0.
    #[inline(always)]
    fn clear_column<S: Simd, const L: usize>(
        &self,
        simd: S,
        step: usize,
        rows: &mut [[f32; L]],
        scale: &[f32; L],
        margins: &mut [f32; L],
    ) {
        let width = self.width();
        let (above, rest) = rows.split_at_mut(step * width);
        let (pivot_row, below) = rest.split_at_mut(width);
        let mut factors = [0.0; L];
        each_vector!(simd, L, |at| {
            let pivot = at.load(&pivot_row[step]);
            let threshold =
                at.load(scale).at_most(at.load(&pivot_row[width - 1])).at_most(f32::MAX)
                    * NEGLIGIBLE;
            let margin = threshold.greater_equal(pivot.abs()).select(0.0, at.load(margins));
            at.store(margins, margin);
            at.store(&mut factors, pivot.recip());
        });
        // A solution never reads the columns that are done.
        let live = if self.right.is_some() { step } else { 0 }..width - 1;
        pivot_row[step] = [1.0; L];
        for cell in &mut pivot_row[live.clone()] {
            *cell = std::array::from_fn(|lane| cell[lane] * factors[lane]);
        }
        for others in [above, below] {
            for row in others.chunks_exact_mut(width) {
                let factors = std::mem::replace(&mut row[step], [0.0; L]);
                subtract_multiple(simd, &mut row[live.clone()], &pivot_row[live.clone()], &factors);
            }
        }
    }
}

#[inline(always)]
fn subtract_multiple<S: Simd, const L: usize>(
    simd: S,
    row: &mut [[f32; L]],
    pivot_row: &[[f32; L]],
    factors: &[f32; L],
) {
    if L == 1 {
        let row = row.as_flattened_mut();
        let pivot_row = pivot_row.as_flattened();
        each_vector!(simd, row.len(), |at| {
            let rest = at.load(pivot_row).mul_add(-factors[0], at.load(row));
            at.store(row, rest);
        });
    } else {
        each_vector!(simd, L, |at| {
            let factors = at.load(factors) * -1.0;
            macro_rules! subtract {
                ($cells:expr, $pivots:expr) => {
                    for (cell, pivot) in $cells.iter_mut().zip($pivots) {
                        let rest = at.load(pivot).mul_add(factors, at.load(cell));
                        at.store(cell, rest);
                    }
                };
            }
            // A row is short, so its loop would cost as much as its arithmetic.
            let (eights, rest) = row.as_chunks_mut::<8>();
            let pivots = pivot_row.as_chunks::<8>();
            for (cells, pivots) in eights.iter_mut().zip(pivots.0) {
                subtract!(cells, pivots);
            }
            subtract!(rest, pivots.1);
        });
    }
}
