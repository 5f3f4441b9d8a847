//! The matrix product for AVX2 and AVX-512: a block of the right factor is packed to stay in the L2
//! cache, and tiles of sums stay in registers.
//!
//! Every path here adds an element's products in the same order, so the choice changes no bit.

mod block;
mod copy;
mod tiles;

use std::cell::RefCell;

use pulp::x86::V3;

use super::matrix::{Base, Matrix, Target};
use copy::copy_matrix;

/// The rows of a tile, and its columns: two registers of AVX2, or of AVX-512.
const HEIGHT: usize = 6;
const NARROW: usize = 16;
const WIDE: usize = 32;
const DEPTH: usize = 256;
/// The values in a packed block: half of a 512 KiB cache.
const BLOCK: usize = 64 << 10;

#[repr(C, align(64))]
struct Workspace([f32; BLOCK + HEIGHT * DEPTH]);

// SAFETY: it holds nothing but floats, for which zeros are valid.
unsafe impl bytemuck::Zeroable for Workspace {}

thread_local! {
    /// Its size follows the caches, and does not depend on that of any tensor.
    static WORKSPACE: RefCell<Box<Workspace>> = RefCell::new(bytemuck::zeroed_box());
}

/// Room for a strip of the left factor, and for a block of the right one.
struct Packs<'a> {
    left: &'a mut [f32],
    right: &'a mut [f32],
}

/// No size may be 0.
pub(super) fn multiply(
    _: V3,
    target: Target<'_>,
    base: Base<'_>,
    left: Matrix<'_>,
    right: Matrix<'_>,
) {
    let method = if pays_to_transpose(left, right) { as_transposes } else { in_blocks };
    WORKSPACE.with_borrow_mut(|workspace| {
        let (block, strip) = workspace.0.split_at_mut(BLOCK);
        // SAFETY: a `V3` exists only on a processor that has AVX2 and FMA.
        unsafe { method(Packs { left: strip, right: block }, target, base, left, right) }
    });
}

/// Packing a right factor with dense columns means transposing it, which few rows do not repay. It
/// is then cheaper to transpose those rows and the result, if they nearly fill the tiles.
fn pays_to_transpose(left: Matrix<'_>, right: Matrix<'_>) -> bool {
    let ([m, k], n) = (left.size, right.size[1]);
    let padded = m.next_multiple_of(NARROW);
    right.strides[0] == 1
        && padded <= (m + NARROW / 4).min(4 * NARROW)
        && 2 * padded * (k + n) <= k.saturating_mul(n)
}

/// Multiplies the transposes in the other order, and transposes the result.
#[target_feature(enable = "avx2,fma")]
fn as_transposes(
    packs: Packs<'_>,
    target: Target<'_>,
    base: Base<'_>,
    left: Matrix<'_>,
    right: Matrix<'_>,
) {
    let (m, n) = (left.size[0], right.size[1]);
    let (block, sums) = packs.right.split_at_mut(m.next_multiple_of(WIDE) * DEPTH);
    let breadth = sums.len() / 2 / m;
    for column in (0..n).step_by(breadth) {
        let size = [breadth.min(n - column), m];
        let values = &mut target.values[column..];
        let terms = match base {
            Base::Zero => None,
            Base::Row(row) => Some(Matrix { values: &row[column..], size, strides: [1, 0] }),
            Base::Target => Some(Matrix { values, size, strides: [1, target.stride] }),
        };
        if let Some(terms) = terms {
            copy_matrix(terms, Target { values: sums, stride: m });
        }
        in_blocks(
            Packs { left: packs.left, right: block },
            Target { values: sums, stride: m },
            terms.map_or(Base::Zero, |_| Base::Target),
            right.columns(column, size[0]).transposed(),
            left.transposed(),
        );
        copy_matrix(Matrix::dense(sums, size).transposed(), Target { values, ..target });
    }
}

#[target_feature(enable = "avx2,fma")]
fn in_blocks(
    packs: Packs<'_>,
    target: Target<'_>,
    base: Base<'_>,
    left: Matrix<'_>,
    right: Matrix<'_>,
) {
    let is_wide = right.size[1] > NARROW && is_x86_feature_detected!("avx512f");
    let method = if is_wide { in_tiles::<WIDE> } else { in_tiles::<NARROW> };
    // SAFETY: wide tiles are chosen only with AVX-512.
    unsafe { method(packs, target, base, left, right) }
}

/// # Safety
///
/// As for [`block::multiply`].
#[target_feature(enable = "avx2,fma")]
unsafe fn in_tiles<const WIDTH: usize>(
    mut packs: Packs<'_>,
    target: Target<'_>,
    base: Base<'_>,
    left: Matrix<'_>,
    right: Matrix<'_>,
) {
    let (k, n) = (left.size[1], right.size[1]);
    let depth = equal_parts(k, DEPTH);
    let breadth = equal_parts(n.div_ceil(WIDTH), packs.right.len() / WIDTH / depth) * WIDTH;
    for column in (0..n).step_by(breadth) {
        for level in (0..k).step_by(depth) {
            let depth = depth.min(k - level);
            // SAFETY: as the caller promises.
            unsafe {
                block::multiply::<WIDTH>(
                    &mut packs,
                    Target { values: &mut target.values[column..], ..target },
                    if level > 0 { Base::Target } else { base.starting_at(column) },
                    left.columns(level, depth),
                    right.rows(level, depth).columns(column, breadth.min(n - column)),
                );
            }
        }
    }
}

/// The length of the fewest equal parts of `whole` that are at most `limit` long.
fn equal_parts(whole: usize, limit: usize) -> usize {
    if whole <= limit { whole } else { whole.div_ceil(whole.div_ceil(limit)) }
}
