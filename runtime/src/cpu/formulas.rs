//! Each elementwise formula, over slices.

use super::simd::{Source, each_vector, splat, vectorized};
use crate::fusion::Formula;

/// Fills `target` from the elements at the same places of `sources`.
pub(super) fn evaluate(formula: Formula, sources: &[Source<'_>; 3], target: &mut [f32]) {
    vectorized!(|simd| {
        let sources = *sources;
        macro_rules! map {
            (|$($name:ident),+| $body:expr) => {{
                let [$($name,)+ ..] = sources;
                each_vector!(simd, target.len(), |at| {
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
            Formula::SigmoidBackward => map!(|x, y| x * y * (splat(simd, 1.0) - y)),
            Formula::ReluBackward => map!(|x, y| y.equal(0.0).select(0.0, x)),
            Formula::GeluBackward => map!(|x, y| {
                let (probability, density) = y.normal_distribution();
                x * y.mul_add(density, probability)
            }),
            Formula::Pow => one_by_one(sources, target, f32::powf),
            Formula::Sin => one_by_one(sources, target, |x, _| x.sin()),
            Formula::Cos => one_by_one(sources, target, |x, _| x.cos()),
        }
    });
}

/// For the functions that are left to the system's library.
#[inline(never)]
fn one_by_one(sources: [Source<'_>; 3], target: &mut [f32], function: fn(f32, f32) -> f32) {
    for (at, place) in target.iter_mut().enumerate() {
        let [x, y, _] = sources.map(|source| match source {
            Source::Slice(values) => values[at],
            Source::Constant(value) => value,
            Source::Target => *place,
        });
        *place = function(x, y);
    }
}
