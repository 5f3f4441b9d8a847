//! Copies of strided matrices.

use std::arch::x86_64::*;

use super::{Matrix, Target};

#[target_feature(enable = "avx2,fma")]
pub(super) fn copy_matrix(source: Matrix<'_>, target: Target<'_>) {
    let [rows, columns] = source.size;
    // The rows and columns that are transposed in vectors.
    let done = if source.strides[0] == 1 { [rows / 4 * 4, columns / 8 * 8] } else { [0, 0] };
    for column in (0..done[1]).step_by(8) {
        let target = Target { values: &mut target.values[column..], ..target };
        transpose(source.transposed().rows(column, 8), target);
    }
    for row in if done[1] == columns { done[0] } else { 0 }..rows {
        for column in if row < done[0] { done[1] } else { 0 }..columns {
            target.values[row * target.stride + column] = source.at(row, column);
        }
    }
}

/// Writes the columns of eight dense rows as rows of `target`, for as many as come in fours.
#[inline]
#[target_feature(enable = "avx2,fma")]
fn transpose(rows: Matrix<'_>, target: Target<'_>) {
    let written =
        Matrix { values: target.values, strides: [target.stride, 1], ..rows.transposed() };
    assert!(
        rows.size[0] == 8 && rows.strides[1] == 1 && rows.is_in_bounds() && written.is_in_bounds()
    );
    for group in 0..rows.size[1] / 4 {
        // SAFETY: by the assertion, each of the rows has four values from this group's first on,
        // and the target has a row of eight for each of them.
        unsafe {
            let [a, b, c, d] = [0, 1, 2, 3].map(|row| {
                let low = rows.values.as_ptr().add(row * rows.strides[0] + group * 4);
                _mm256_loadu2_m128(low.add(4 * rows.strides[0]), low)
            });
            let pairs = [
                (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d)),
                (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d)),
            ];
            for (at, (ab, cd)) in pairs.into_iter().enumerate() {
                let place = target.values.as_mut_ptr().add((group * 4 + 2 * at) * target.stride);
                _mm256_storeu_ps(place, _mm256_shuffle_ps::<0x44>(ab, cd));
                _mm256_storeu_ps(place.add(target.stride), _mm256_shuffle_ps::<0xee>(ab, cd));
            }
        }
    }
}
