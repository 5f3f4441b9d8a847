//! Every op's gradient against finite differences.

use dltop_runtime::{Generator, Result, Tensor, no_grad};

use crate::cases::{CASES, weights_for};

const STEP: f32 = 1.0 / 128.0;
const PLACES: usize = 6;

#[test]
fn gradients_agree_with_finite_differences() -> Result<()> {
    let mut generator = Generator::new(2);
    for case in CASES {
        let inputs = case.inputs()?;
        let result = (case.run)(&inputs)?;
        if !result.requires_grad() {
            continue;
        }
        let weights = weights_for(&result)?;
        let gradients = result.mul(&weights)?.sum()?.backward()?;
        for (which, input) in inputs.iter().enumerate() {
            let slopes = gradients.get(input).unwrap().to_vec::<f32>()?;
            for at in (0..PLACES).map(|_| generator.below(slopes.len())) {
                // Subtracting before summing keeps a large result's rounding out of the difference.
                let slope_over = |step: f32| -> Result<f32> {
                    let (mut inputs, mut values) = (inputs.clone(), input.to_vec::<f32>()?);
                    values[at] += step;
                    inputs[which] = Tensor::from_slice(&values, input.shape())?;
                    no_grad(|| {
                        Ok((((case.run)(&inputs) - &result) * &weights)?.sum()?.item()? / step)
                    })
                };
                let (above, below) = (slope_over(STEP)?, slope_over(-STEP)?);
                // Beside a kink, only one side is right.
                let is_close =
                    |expected: f32| (slopes[at] - expected).abs() < 0.02 * (1.0 + expected.abs());
                assert!(
                    [(above + below) / 2.0, above, below].into_iter().any(is_close),
                    "{}: input {which}[{at}] has the slope {}, not {below} to {above}",
                    case.python,
                    slopes[at],
                );
            }
        }
    }
    Ok(())
}
