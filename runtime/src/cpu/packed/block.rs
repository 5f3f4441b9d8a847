//! The product with one block of the right factor, a strip of rows at a time.
//!
//! Unless a factor has to be transposed, the first tile that reads a value also packs it, so that
//! the copying hides behind the products.

use pulp::x86::V3;

use super::super::simd::each_vector;
use super::copy::copy_matrix;
use super::tiles::{Extra, Grid, Tiles};
use super::{Base, HEIGHT, Matrix, Packs, Target};

/// A factor that spans no more values than this is read in place, without packing.
const MAX_UNPACKED_VALUES: usize = 4 << 10;
/// Up to this many rows do not repay the stores that pack a right factor with dense rows.
const MAX_UNPACKED_ROWS: usize = 3 * HEIGHT;

/// # Safety
///
/// Wide tiles need a processor that has AVX-512.
#[target_feature(enable = "avx2,fma")]
pub(super) unsafe fn multiply<const WIDTH: usize>(
    packs: &mut Packs<'_>,
    target: Target<'_>,
    base: Base<'_>,
    left: Matrix<'_>,
    right: Matrix<'_>,
) {
    let ([m, depth], [down, across], width) = (left.size, left.strides, right.size[1]);
    assert!(left.is_in_bounds() && right.is_in_bounds() && right.size[0] == depth);
    assert!(
        Matrix { values: target.values, size: [m, width], strides: [target.stride, 1] }
            .is_in_bounds()
    );
    assert!(!matches!(base, Base::Row(row) if row.len() < width));
    let (whole, edge) = (width / WIDTH, width % WIDTH);
    // The columns that the first strip reads in place.
    let direct = if right.strides[1] == 1 { width - edge } else { 0 };
    let pack = &mut packs.right[..depth * width.next_multiple_of(WIDTH)];
    pack_panels::<WIDTH>(right.columns(direct, width - direct), &mut pack[direct * depth..]);
    let pack = pack.as_mut_ptr();
    let packed = Grid::new(pack, [WIDTH, depth * WIDTH]);
    let last_panel = pack.wrapping_add(whole * depth * WIDTH);
    let in_place = Grid::new(right.values.as_ptr(), [right.strides[0], WIDTH]);
    let left_pack = packs.left[..depth * HEIGHT].as_mut_ptr();

    let is_large = direct > 0 && depth * right.strides[0] > MAX_UNPACKED_VALUES;
    let packs_right = is_large && m > MAX_UNPACKED_ROWS;
    let packs_left = down == 1 && depth * across > MAX_UNPACKED_VALUES && whole > 2;
    let prefetches_rows = across == 1 && m * depth > MAX_UNPACKED_VALUES;
    let mut row = 0;
    while row < m {
        let rows = strip_height(m - row);
        let factors = left.values.as_ptr().wrapping_add(row * down);
        let corner = target.values.as_mut_ptr().wrapping_add(row * target.stride);
        let corner = Grid::new(corner, [target.stride, WIDTH]);
        let mut tiles = Tiles::<WIDTH> {
            depth,
            left: Grid::new(factors, left.strides),
            right: if direct > 0 && !packs_right { in_place } else { packed },
            places: packed,
            terms: match base {
                Base::Zero => Grid::NONE,
                Base::Row(row) => Grid::new(row.as_ptr(), [0, WIDTH]),
                Base::Target => corner,
            },
            target: corner,
        };
        // SAFETY: the assertions cover both factors, the target and the terms, and the slicing
        // above covers the packs. Each branch runs `whole` tiles, and `right` is read in place only
        // for those, and only if its rows are dense. The tile at the edge writes to `sums`.
        unsafe {
            if row == 0 && packs_right {
                tiles.right = in_place;
                tiles.run(rows, Extra::KeepRight, whole);
            } else if row == 0 && is_large {
                tiles.places =
                    Grid::new(right.values.as_ptr().wrapping_add(WIDTH), [right.strides[0], WIDTH]);
                tiles.run(rows, Extra::Prefetch, whole);
            } else if packs_left && rows >= 4 {
                tiles.places = Grid::new(left_pack, [HEIGHT, 0]);
                tiles.run(rows, Extra::KeepLeft, 1);
                tiles.left = Grid::new(left_pack, [1, HEIGHT]);
                // The next strip's last row lies in the lines that this one has not touched.
                tiles.places = Grid::new(factors.wrapping_add(rows + HEIGHT - 1), [across, 0]);
                tiles.run(rows, Extra::Prefetch, 1);
                tiles.run(rows, Extra::Nothing, whole - 2);
            } else if prefetches_rows {
                // One tile can fetch all of the next strip, if its rows follow each other.
                let (count, step) = if down == depth { (1, HEIGHT) } else { (HEIGHT, 1) };
                tiles.places = Grid::new(factors.wrapping_add(rows * down), [step, down]);
                tiles.run(rows, Extra::Prefetch, count.min(whole));
                tiles.run(rows, Extra::Nothing, whole.saturating_sub(count));
            } else {
                tiles.run(rows, Extra::Nothing, whole);
            }
            if edge > 0 {
                let mut sums = [[0.0; WIDTH]; HEIGHT];
                tiles.right = Grid::new(last_panel, [WIDTH, 0]);
                tiles.terms = Grid::NONE;
                tiles.target = Grid::new(sums.as_mut_ptr().cast(), [WIDTH, 0]);
                tiles.run(rows, Extra::Nothing, 1);
                for (row, sums) in (row..row + rows).zip(&sums) {
                    let values = &mut target.values[row * target.stride + width - edge..][..edge];
                    finish_row(values, base.starting_at(width - edge), sums);
                }
            }
        }
        row += rows;
    }
}

/// A tile of fewer than four rows would leave the multipliers waiting.
fn strip_height(rows_left: usize) -> usize {
    match rows_left {
        ..=HEIGHT => rows_left,
        7 | 8 | 13 | 14 => 4,
        9 | 10 | 15 => 5,
        _ => HEIGHT,
    }
}

/// Writes each `WIDTH` columns of `block` as a dense matrix. Zeros fill up the last one.
#[target_feature(enable = "avx2,fma")]
fn pack_panels<const WIDTH: usize>(block: Matrix<'_>, pack: &mut [f32]) {
    let [depth, width] = block.size;
    for column in (0..width).step_by(WIDTH) {
        let values = &mut pack[column * depth..][..depth * WIDTH];
        let columns = WIDTH.min(width - column);
        if columns < WIDTH {
            values.fill(0.0);
        }
        copy_matrix(block.columns(column, columns), Target { values, stride: WIDTH });
    }
}

#[inline]
#[target_feature(enable = "avx2,fma")]
fn finish_row(values: &mut [f32], base: Base<'_>, sums: &[f32]) {
    // SAFETY: the way into this module is `packed::multiply`, which takes a `V3`.
    let simd = unsafe { V3::new_unchecked() };
    each_vector!(simd, values.len(), |at| {
        let sum = match base {
            Base::Zero => at.load(sums),
            Base::Row(row) => at.load(sums) + at.load(row),
            Base::Target => at.load(sums) + at.load(values),
        };
        at.store(values, sum);
    });
}
