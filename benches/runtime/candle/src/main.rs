//! The `dispatch` row on candle. `benches/runtime/compare.py` describes what it reads and prints.

use std::error::Error;
use std::io;
use std::time::Instant;

use candle_core::{Device, Tensor, Var};

fn step(start: &Var, factor: &Var) -> candle_core::Result<Tensor> {
    let mut value = start.as_tensor().clone();
    for _ in 0..1000 {
        value = value.mul(factor)?;
    }
    let gradients = value.sum_all()?.backward()?;
    gradients.get(factor).cloned().ok_or_else(|| candle_core::Error::msg("no gradient"))
}

fn main() -> Result<(), Box<dyn Error>> {
    let start = Var::new(&[1.0_f32, 2.0, 3.0, 4.0], &Device::Cpu)?;
    let factor = Var::new(&[1.001_f32, 0.999, 1.0005, 1.0], &Device::Cpu)?;
    let samples = (0..3).map(|_| step(&start, &factor)?.to_vec1::<f32>());
    println!("{:?}", samples.collect::<candle_core::Result<Vec<_>>>()?.concat());
    for line in io::stdin().lines() {
        let passes: u32 = line?.parse()?;
        let started = Instant::now();
        for _ in 0..passes {
            step(&start, &factor)?;
        }
        println!("{}", started.elapsed().as_secs_f64() / f64::from(passes));
    }
    Ok(())
}
