//! Each elementwise formula, over slices.

use super::simd::{Source, Vector, each_wide_vector, vectorized};
use crate::fusion::Formula;

/// A partial vector costs more than a few sums or products, whose bits are the same either way.
const MIN_LENGTH_FOR_VECTORS: usize = 8;

/// Fills `target` from the elements at the same places of `sources`.
#[inline]
pub(super) fn evaluate(formula: Formula, sources: &[Source<'_>; 3], target: &mut [f32]) {
    match formula {
        _ if target.len() >= MIN_LENGTH_FOR_VECTORS => by_vectors(formula, sources, target),
        Formula::Add => one_by_one(sources, target, |x, y| x + y),
        Formula::Sub => one_by_one(sources, target, |x, y| x - y),
        Formula::Mul => one_by_one(sources, target, |x, y| x * y),
        _ => by_vectors(formula, sources, target),
    }
}

fn by_vectors(formula: Formula, sources: &[Source<'_>; 3], target: &mut [f32]) {
    vectorized!(|simd| {
        let sources = *sources;
        macro_rules! map {
            (|$($name:ident),+| $body:expr) => {{
                let [$($name,)+ ..] = sources;
                each_wide_vector!(simd, target.len(), |at| {
                    $(let $name = at.read($name, target);)+
                    let result = $body;
                    at.store(target, result);
                })
            }};
        }
        match formula {
            Formula::Add => map!(|x, y| x + y),
            Formula::Sub => map!(|x, y| x - y),
            Formula::Mul => map!(|x, y| x * y),
            Formula::Div => map!(|x, y| x / y),
            Formula::Maximum => map!(|x, y| y.equal(y).select(x.at_least(y), y)),
            Formula::Minimum => map!(|x, y| y.equal(y).select(x.at_most(y), y)),
            Formula::AtLeast => map!(|x, y| x.greater_equal(y).select(1.0, 0.0)),
            Formula::Above => map!(|x, y| x.equal(y).select(0.5, x.greater(y).select(1.0, 0.0))),
            Formula::Select => map!(|x, y, z| x.equal(0.0).select(z, y)),
            Formula::Abs => map!(|x| x.abs()),
            Formula::Sign => map!(|x| x.greater(0.0).select(1.0, x.less(0.0).select(-1.0, 0.0))),
            Formula::Sqrt => map!(|x| x.sqrt()),
            Formula::Exp => map!(|x| x.exp()),
            Formula::Log => map!(|x| x.log()),
            Formula::Tanh => map!(|x| x.tanh()),
            Formula::Sigmoid => map!(|x| x.sigmoid()),
            Formula::Relu => map!(|x| x.at_least(0.0)),
            Formula::Gelu => map!(|x| x * x.normal_distribution().0),
            Formula::TanhBackward => map!(|x, y| x * y.mul_add(y * -1.0, 1.0)),
            Formula::SigmoidBackward => map!(|x, y| x * y * (Vector::splat(simd, 1.0) - y)),
            Formula::ReluBackward => map!(|x, y| y.equal(0.0).select(0.0, x)),
            Formula::GeluBackward => map!(|x, y| {
                let (probability, density) = y.normal_distribution();
                x * y.mul_add(density, probability)
            }),
            Formula::Pow => one_by_one(&sources, target, f32::powf),
            Formula::Sin => one_by_one(&sources, target, |x, _| x.sin()),
            Formula::Cos => one_by_one(&sources, target, |x, _| x.cos()),
        }
    });
}

#[inline]
fn one_by_one(sources: &[Source<'_>; 3], target: &mut [f32], function: impl Fn(f32, f32) -> f32) {
    // Every processor has vectors of four, and a store of one is quicker to read back than four.
    let (fours, rest) = target.as_chunks_mut::<4>();
    for (index, four) in fours.iter_mut().enumerate() {
        apply(sources, index * 4, four, &function);
    }
    for (index, one) in rest.iter_mut().enumerate() {
        apply(sources, fours.len() * 4 + index, std::array::from_mut(one), &function);
    }
}

#[inline(always)]
fn apply<const N: usize>(
    sources: &[Source<'_>; 3],
    start: usize,
    target: &mut [f32; N],
    function: impl Fn(f32, f32) -> f32,
) {
    let read = |source: &Source<'_>| match *source {
        Source::Slice(values) => values[start..][..N].as_chunks().0[0],
        Source::Constant(value) => [value; N],
        Source::Target => *target,
    };
    let (x, y) = (read(&sources[0]), read(&sources[1]));
    *target = std::array::from_fn(|at| function(x[at], y[at]));
}
