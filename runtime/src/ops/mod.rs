//! The ops. Each file holds one family: its methods, its kernels and its gradients.

mod concat;
mod elementwise;
mod embedding;
mod matmul;
mod reduce;
mod softmax;
mod view;

use crate::error::Refusal;

/// Checks that every index picks one of `limit` things.
fn check_indices(indices: &[i64], limit: usize) -> Result<(), Refusal> {
    match indices.iter().find(|&&index| !(0..limit as i64).contains(&index)) {
        Some(index) => Err(format!("index {index} is not in 0..{limit}")),
        None => Ok(()),
    }
}
