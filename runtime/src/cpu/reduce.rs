//! Sums.

use std::ops::Range;

use super::rows;
use super::simd::vectorized;
use super::walk::{Run, Walk};
use crate::error::OpError;
use crate::layout::Layout;
use crate::memory::Buffer;
use crate::{DType, Tensor};

/// A long run is summed in parts of this many, whose sums are added in double precision.
const PART: usize = 4096;
/// Sums that run side by side take about this many terms each in single precision.
const ROWS: usize = 1024;

/// Sums `input` into `sums`. `spread` gives each element's place there.
pub(crate) fn sum(input: &Tensor, sums: &mut Buffer, spread: &Layout) -> Result<(), OpError> {
    if input.dtype() != DType::I64 {
        sums.host_mut()?.fill(0.0_f32);
        return add_into(input, sums, spread);
    }
    let (sums, terms) = (sums.host_mut::<i64>()?, input.host::<i64>()?);
    sums.fill(0);
    Walk::new([&input.layout, spread])
        .places(|[from, to]| sums[to] = sums[to].wrapping_add(terms[from]));
    Ok(())
}

/// Adds each element of `input` to the place of `sums` that `places` gives it.
pub(crate) fn add_into(input: &Tensor, sums: &mut Buffer, places: &Layout) -> Result<(), OpError> {
    let (sums, terms) = (sums.host_mut::<f32>()?, input.host::<f32>()?);
    let walk = Walk::new([&input.layout, places]);
    // The sums that have grown since the last carry, and how often in all.
    let mut first = usize::MAX;
    let mut end = 0_usize;
    let mut added = 0;
    let mut totals = Vec::new();
    vectorized!(|simd| walk.runs(
        #[inline(always)]
        |Run { starts, strides, length }| {
            if added / ROWS > end.saturating_sub(first) {
                carry(sums, first..end, &mut totals);
                first = usize::MAX;
                end = 0;
                added = 0;
            }
            first = first.min(starts[1]);
            end = end.max(starts[1] + (length - 1) * strides[1] + 1);
            added += if strides[1] == 0 { 1 } else { length };
            let (terms, sums) = (&terms[starts[0]..], &mut sums[starts[1]..]);
            match strides {
                [1, 1] => rows::add_to(simd, &mut sums[..length], terms),
                [1, 0] => {
                    let mut total = f64::from(sums[0]);
                    for part in terms[..length].chunks(PART) {
                        total += f64::from(rows::sum(simd, part));
                    }
                    sums[0] = total as f32;
                }
                [from, 0] => {
                    sums[0] +=
                        (0..length).map(|at| f64::from(terms[at * from])).sum::<f64>() as f32;
                }
                [from, to] => (0..length).for_each(|at| sums[at * to] += terms[at * from]),
            }
        }
    ));
    for (sum, total) in sums.iter_mut().zip(totals) {
        *sum = (total + f64::from(*sum)) as f32;
    }
    Ok(())
}

/// Moves running sums into totals of double precision, before they grow too large for their terms.
#[cold]
fn carry(sums: &mut [f32], grown: Range<usize>, totals: &mut Vec<f64>) {
    totals.resize(sums.len(), 0.0);
    grown.for_each(|at| totals[at] += f64::from(std::mem::take(&mut sums[at])));
}
