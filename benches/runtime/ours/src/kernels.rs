//! The workloads that time one kernel, or the cost of calling one.

use dltop_runtime::{Result, Tensor};

use crate::{Pass, bits, values};

pub fn inverse(size: usize) -> Result<Pass> {
    // Well conditioned, and each with its rows in another order, so that each pivots differently.
    let shape = [10_000, size, size];
    let matrices = (values(1, &shape, 1.0) + (Tensor::eye(size)? * (size as f32 + 1.0))?)?;
    let keys: Vec<i64> = bits(2, &shape[..2]).map(|key| -i64::from(key)).collect();
    let (_, shuffles) = Tensor::from_slice(&keys, &[10_000, size, 1])?.top_k(size, 1)?;
    let matrices = matrices.gather(1, &shuffles.broadcast_to(&shape)?)?;
    Ok(Box::new(move || matrices.inverse()))
}

pub fn fma(side: usize) -> Result<Pass> {
    let field = |seed| values(seed, &[side; 3], 1.0);
    let (start, b, c) = (field(1)?, field(2)?, field(3)?);
    Ok(Box::new(move || computed((0..100).try_fold(start.clone(), |a, _| &a * &b + &c)?)))
}

pub fn tanh(side: usize) -> Result<Pass> {
    let start = values(1, &[side; 3], 2.0)?;
    Ok(Box::new(move || computed((0..100).try_fold(start.clone(), |a, _| a.tanh())?)))
}

pub fn softmax(shape: [usize; 2]) -> Result<Pass> {
    let scores = values(1, &shape, 4.0)?;
    Ok(Box::new(move || scores.softmax()))
}

pub fn batch_norm() -> Result<Pass> {
    let images = values(1, &[32, 64, 32, 32], 2.0)?;
    let (weight, bias) = (values(2, &[64], 1.0)?, values(3, &[64], 1.0)?);
    Ok(Box::new(move || Ok(images.batch_norm(&weight, &bias, 1e-5)?.0)))
}

pub fn matmul() -> Result<Pass> {
    let (left, right) = (values(1, &[1024; 2], 1.0)?, values(2, &[1024; 2], 1.0)?);
    Ok(Box::new(move || left.matmul(&right)))
}

pub fn dispatch() -> Result<Pass> {
    let start = Tensor::from_slice(&[1.0_f32, 2.0, 3.0, 4.0], &[4])?.trainable()?;
    let factor = Tensor::from_slice(&[1.001_f32, 0.999, 1.0005, 1.0], &[4])?.trainable()?;
    Ok(Box::new(move || {
        let product = (0..1000).try_fold(start.clone(), |value, _| value.mul(&factor))?;
        Ok(product.sum()?.backward()?.get(&factor).expect("the product depends on it").clone())
    }))
}

/// Reads one element, which makes the runtime compute all of a deferred result.
fn computed(result: Tensor) -> Result<Tensor> {
    result.flatten_from(0)?.narrow(0, 0, 1)?.item()?;
    Ok(result)
}
