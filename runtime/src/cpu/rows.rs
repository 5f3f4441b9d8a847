//! What several kernels do to one row of values.

use super::simd::{Lanes, Simd, Source, Vector, each_vector, each_wide_vector, splat};

/// Folds `$length` elements into one vector, with four accumulators so that no step waits for the
/// last.
macro_rules! fold {
    (
        $simd:expr, $length:expr, $start:expr,
        |$at:ident| $term:expr, |$a:ident, $b:ident| $join:expr
    ) => {{
        let (simd, length, neutral): (_, usize, f32) = ($simd, $length, $start);
        let (mut wide, mut done) = (Vector::<S, 4>::splat(simd, neutral), 0);
        while done + 4 * S::F32_LANES <= length {
            let $at = Lanes::<S, 4> { simd, start: done, short: None };
            let ($a, $b) = (wide, $term);
            wide = $join;
            done += 4 * S::F32_LANES;
        }
        let mut accumulators = wide.parts();
        each_vector!(simd, done, length, |$at| {
            let ($a, $b) = (accumulators[0], $at.padded($term, neutral));
            accumulators[0] = $join;
        });
        for (into, from) in [(0, 1), (2, 3), (0, 2)] {
            let ($a, $b) = (accumulators[into], accumulators[from]);
            accumulators[into] = $join;
        }
        accumulators[0]
    }};
}

#[inline(always)]
pub(super) fn sum<S: Simd>(simd: S, row: &[f32]) -> f32 {
    fold!(simd, row.len(), 0.0, |at| at.load(row), |a, b| a + b).sum()
}

#[inline(always)]
pub(super) fn dot<S: Simd>(simd: S, left: &[f32], right: &[f32]) -> f32 {
    let right = &right[..left.len()];
    fold!(simd, left.len(), 0.0, |at| at.load(left) * at.load(right), |a, b| a + b).sum()
}

/// The maximum of a row, ignoring NaN.
#[inline(always)]
pub(super) fn max<S: Simd>(simd: S, row: &[f32]) -> f32 {
    fold!(simd, row.len(), f32::NEG_INFINITY, |at| at.load(row), |a, b| a.at_least(b)).max_lane()
}

/// The mean, and the sum of the squared distances from it.
#[inline(always)]
pub(super) fn moments<S: Simd>(simd: S, row: &[f32]) -> (f32, f32) {
    let mean = sum(simd, row) / row.len() as f32;
    let squares = fold!(simd, row.len(), 0.0, |at| square(at.load(row) - mean), |a, b| a + b);
    (mean, squares.sum())
}

#[inline(always)]
fn square<S: Simd, const N: usize>(vector: Vector<S, N>) -> Vector<S, N> {
    vector * vector
}

/// Writes the exponential of each score's distance below `top`, times `scale`. Returns their sum.
#[inline(always)]
pub(super) fn exponentials<S: Simd>(
    simd: S,
    scores: Source<'_>,
    top: f32,
    scale: f32,
    target: &mut [f32],
) -> f32 {
    let mut total = splat(simd, 0.0);
    each_wide_vector!(simd, target.len(), |at| {
        let weights = ((at.read(scores, target) - top) * scale).exp_of_negative();
        at.store(target, weights);
        for part in at.padded(weights, 0.0).parts() {
            total = total + part;
        }
    });
    total.sum()
}

#[inline(always)]
pub(super) fn scale<S: Simd>(simd: S, row: &mut [f32], factor: f32) {
    each_wide_vector!(simd, row.len(), |at| {
        let scaled = at.load(row) * factor;
        at.store(row, scaled);
    });
}

#[inline(always)]
pub(super) fn add_to<S: Simd>(simd: S, sums: &mut [f32], terms: &[f32]) {
    let terms = &terms[..sums.len()];
    each_wide_vector!(simd, sums.len(), |at| {
        let sum = at.load(sums) + at.load(terms);
        at.store(sums, sum);
    });
}
